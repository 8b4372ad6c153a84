"""Between text and token ids, for any transformers tokenizer."""

from collections.abc import Iterable
from typing import Any

from sinklens.errors import SinklensError


def tokenizer_of(model: Any) -> Any:
    if not hasattr(model, "cfg"):
        raise SinklensError(
            f"Expected a model, got a {type(model).__name__}. Pass sinklens.load_model(name)."
        )
    if getattr(model, "tokenizer", None) is None:
        raise SinklensError(
            "This model has no tokenizer. Save one in its folder, or set model.tokenizer."
        )
    return model.tokenizer


def encode_text(tokenizer: Any, text: str) -> tuple[int, ...]:
    """Ids of a user's text. What looks like a special token stays text."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SinklensError(
            f"The text {text[:40]!a} holds half of a surrogate pair, which no tokenizer can read. "
            "Remove that character."
        ) from error
    ids = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    return tuple(ids)


def encode_markup(tokenizer: Any, text: str) -> tuple[int, ...]:
    """Ids of a chat template's own text, special tokens included."""
    return tuple(tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False))


def ordinary_ids(tokenizer: Any) -> list[int]:
    """The ids that the tokenizer has, less the special ones."""
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return sorted(set(tokenizer.get_vocab().values()) - special - set(tokenizer.all_special_ids))


def token_texts(tokenizer: Any, ids: Iterable[int]) -> list[str]:
    if tokenizer is None:
        return [f"#{index}" for index in ids]
    texts = tokenizer.batch_decode([[index] for index in ids], clean_up_tokenization_spaces=False)
    return [storable(text) or "∅" for text in texts]


def storable(text: str) -> str:
    """NUL, which netCDF cannot store, becomes its printable symbol."""
    return text.replace("\0", "␀")
