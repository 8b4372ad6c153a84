"""A corpus as tokens, cut into pieces of one length. Only what is asked for is tokenised."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from sinklens.errors import SinklensError
from sinklens.prompts.chat import ChatFormat
from sinklens.prompts.continuation import encode_continuation
from sinklens.prompts.reading.tables import option
from sinklens.prompts.reading.texts import Conversation, Document
from sinklens.prompts.tokens import encode_text, special_tokens

# A chat model's EOS ends a turn, so the token that ended its documents is looked for by name.
_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")
_CHARACTERS_AT_ONCE, _CHARACTERS_AROUND_CUT = 8192, 256
_TOKENS_PER_TURN = 512
# Each document that waits for its next turn may hold a file open.
_MOST_WAITING = 128


def end_of_text(tokenizer: Any) -> int | None:
    """Return the token that stands between documents, if the tokenizer has one."""
    special = special_tokens(tokenizer)
    return next((special[name] for name in _END_OF_TEXT if name in special), tokenizer.eos_token_id)


def pieces_of(
    tokenizer: Any, documents: Iterable[Document], length: int, drops_bos: bool
) -> Iterator[list[int]]:
    """Yield the pieces of `length` tokens of the joined documents, and then what is left over.

    So that the first pieces are not all of one long document, one that has given 512 tokens waits
    at the end of a piece until later ones have had their turn. The order is the same however many
    pieces are taken. With `drops_bos`, a conversation loses the BOS that its template writes.
    """
    end = end_of_text(tokenizer)
    separator = encode_text(tokenizer, "\n\n") if end is None else (end,)
    waiting: list[Iterator[int]] = []
    piece: list[int] = []
    needs_separator = False
    for document in documents:
        if isinstance(document, Conversation):
            ids = iter(_conversation_ids(tokenizer, document, drops_bos))
        else:
            ids = _text_ids(tokenizer, document, end)
        if (first := next(ids, None)) is None:
            continue
        ids = chain(separator if needs_separator else (), [first], ids)
        for n_given, token in enumerate(ids, 1):
            piece.append(token)
            needs_separator = token != end
            if len(piece) == length:
                yield piece
                piece = []
                if n_given >= _TOKENS_PER_TURN:
                    waiting.append(ids)
                    needs_separator = False
                    break
        if len(waiting) == _MOST_WAITING:
            yield from _in_turns(waiting, length)
            waiting = []
    yield from _in_turns(waiting, length)
    yield piece


def _in_turns(documents: list[Iterator[int]], length: int) -> Iterator[list[int]]:
    """Yield a piece of each document in turn, until none can fill one."""
    while documents:
        unfinished = []
        for ids in documents:
            if len(piece := list(islice(ids, length))) == length:
                yield piece
                unfinished.append(ids)
        documents = unfinished


def _conversation_ids(tokenizer: Any, chat: Conversation, drops_bos: bool) -> tuple[int, ...]:
    if not tokenizer.chat_template:
        raise SinklensError(
            f"There is a conversation in {chat.origin}, and this model has no chat template to "
            f"write it in. Use a chat model, or choose a column of text with {option('column')}."
        )
    try:
        text = ChatFormat(tokenizer, {}).render(chat.turns, asks_for_reply=False)
    except SinklensError as error:
        raise SinklensError(
            f"This model's chat template refuses the conversation in {chat.origin} "
            f"({error.__cause__}). Correct it or remove it."
        ) from error
    ids = encode_text(tokenizer, text, special=True)
    # SmolLM2's BOS opens every turn, and the first turn needs it as the others do.
    if drops_bos and ids[:1] == (tokenizer.bos_token_id,) and ids[0] not in ids[1:]:
        return ids[1:]
    return ids


def _text_ids(tokenizer: Any, parts: Iterable[str], end: int | None) -> Iterator[int]:
    """Yield the ids that the whole text would get, with the end of a text as its one token."""
    # Corpora are published with GPT-2's spelling of that token, whatever model reads them.
    spellings = [] if end is None else [_END_OF_TEXT[0], tokenizer.convert_ids_to_tokens(end)]
    mark = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
    pending, encode = "", encode_text
    for part in parts:
        for start in range(0, len(part), _CHARACTERS_AT_ONCE):
            *ended, pending = mark.split(pending + part[start : start + _CHARACTERS_AT_ONCE])
            for text in ended:
                assert end is not None
                yield from (*encode(tokenizer, text), end)
                encode = encode_text
            if len(pending) >= _CHARACTERS_AT_ONCE and (cut := _harmless_cut(tokenizer, pending)):
                yield from encode(tokenizer, pending[:cut])
                pending, encode = pending[cut:], encode_continuation
    yield from encode(tokenizer, pending)


def _harmless_cut(tokenizer: Any, text: str) -> int | None:
    """Find a place near the text's end where a cut changes none of the tokens around it."""
    margin = _CHARACTERS_AROUND_CUT
    nearby = text[-3 * margin :]
    whole = encode_text(tokenizer, nearby)
    for cut in range(2 * margin, margin, -1):
        before, after = nearby[:cut], nearby[cut:]
        if encode_text(tokenizer, before) + encode_continuation(tokenizer, after) == whole:
            return len(text) - len(after)
    return None
