"""Between text and token ids, for any transformers tokenizer."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import takewhile
from typing import Any

from sinklens.errors import SinklensError

# Places kept free for later use, which not every tokenizer marks as special: Gemma's <unused7>.
_RESERVED = re.compile(r"<\|.+\|>|[<\[](unused|reserved|control|extra_id|SPECIAL)_?\d+[>\]]")
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def tokenizer_of(model: Any) -> Any:
    if not hasattr(model, "cfg"):
        raise SinklensError(
            f"Expected a model, got a {type(model).__name__}. Pass sinklens.load_model(name)."
        )
    if getattr(model, "tokenizer", None) is None:
        raise SinklensError(
            "This model has no tokenizer. Save one in its folder, or for checkpoints in the folder "
            "above them, with tokenizer.save_pretrained. In Python, set model.tokenizer."
        )
    return model.tokenizer


def bos_of(model: Any) -> int | None:
    # TransformerLens gives a tokenizer without a BOS its EOS as one. Qwen was trained with none.
    if str(model.cfg.original_architecture).startswith("Qwen"):
        tokenizer = model.tokenizer
        if tokenizer.bos_token in (tokenizer.eos_token, None):
            return None
    return model.tokenizer.bos_token_id


def adds_bos(tokenizer: Any) -> bool:
    """Whether the tokenizer puts a BOS before a text when it is left to itself."""
    return tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]


def encode_text(tokenizer: Any, text: str, special: bool = False) -> tuple[int, ...]:
    """Return the ids of a text that starts a sequence. `continuation.py` has those of any other.

    What looks like a special token stays text, unless `special` is set.
    """
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SinklensError(
            f"The text {text[:40]!a} holds half of a surrogate pair, which no tokenizer can read. "
            "Remove that character."
        ) from error
    options = {"add_special_tokens": False, "split_special_tokens": not special, "verbose": False}
    return tuple(tokenizer.encode(text, **options))


def decode(tokenizer: Any, ids: Iterable[int]) -> str:
    return tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)


def n_shared(sequences: Iterable[Sequence[int]]) -> int:
    """How many first tokens the sequences have in common."""
    return sum(1 for _ in takewhile(lambda ids: len(set(ids)) == 1, zip(*sequences, strict=False)))


def special_tokens(tokenizer: Any) -> dict[str, int]:
    added = tokenizer.added_tokens_decoder.items()
    return {token.content: index for index, token in added if token.special}


def ordinary_ids(tokenizer: Any) -> list[int]:
    """The ids that stand for text: no special token, no markup and no reserved place."""
    # Pythia's added tokens are runs of spaces. Other added tokens are markup, such as <tool_call>.
    added = tokenizer.added_tokens_decoder.items()
    markup = {index for index, token in added if token.special or token.content.strip("▁ \t\n")}
    ids = {index for text, index in tokenizer.get_vocab().items() if not _RESERVED.fullmatch(text)}
    return sorted(ids - markup - set(tokenizer.all_special_ids))


def decode_each(tokenizer: Any, ids: Iterable[int]) -> list[str]:
    """Each token decoded alone. A part of a character becomes U+FFFD."""
    texts = tokenizer.batch_decode([[index] for index in ids], clean_up_tokenization_spaces=False)
    return [storable(text) or "∅" for text in texts]


def token_texts(tokenizer: Any, ids: Iterable[int]) -> list[str]:
    """Each token as it is shown: with its leading space, and a part of a character as bytes."""
    ids = list(ids)
    if tokenizer is None or not ids:
        return [f"#{index}" for index in ids]
    return list(map(_shown, decode_each(tokenizer, ids), tokenizer.convert_ids_to_tokens(ids)))


def _shown(text: str, piece: str | None) -> str:
    if piece and piece.startswith("▁"):
        # SentencePiece drops the space that a text starts with.
        return storable(piece.replace("▁", " "))
    if not piece or "\N{REPLACEMENT CHARACTER}" not in text:
        return text
    if byte := _BYTE.fullmatch(piece):
        return f"\\x{byte[1].lower()}"
    if set(piece) <= _byte_of().keys():
        return storable(bytes(map(_byte_of().__getitem__, piece)).decode(errors="backslashreplace"))
    return text


@cache
def _byte_of() -> dict[str, int]:
    """The byte behind each character of a byte-level vocabulary."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}


def storable(text: str) -> str:
    """NUL, which netCDF cannot store, becomes its printable symbol."""
    return text.replace("\0", "␀")
