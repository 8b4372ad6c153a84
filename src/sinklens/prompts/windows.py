"""Windows of a corpus, as pairs with no filler, so that they go wherever pairs do."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from numbers import Integral
from typing import Any

from sinklens.errors import DoesNotFit, SinklensError, warn
from sinklens.prompts.corpus_tokens import pieces_of
from sinklens.prompts.pairs import CONTROLS, Pair, check_fits, fingerprint
from sinklens.prompts.prompt import Prompt
from sinklens.prompts.reading.texts import Corpus, CorpusText, corpus_of_rows, open_corpus
from sinklens.prompts.tokens import adds_bos, decode, storable, tokenizer_of

DEFAULT_TOKENS = 256
_NO_FILLERS = dict.fromkeys(("plain", "filled", "arm", *CONTROLS), ())


def make_windows(
    model: Any,
    text: str | os.PathLike[str] | Iterable[Any] | Corpus | None = None,
    n_tokens: int | None = None,
    bos: bool | None = None,
    *,
    limit: int | None = None,
) -> list[Pair]:
    """Cut a corpus into windows of `n_tokens`, reading only as much of it as they need.

    Documents are joined by the model's end-of-text token, and long ones take turns. What does not
    fill a window is dropped. Analyses take all of a window but its first token as its question.

    Args:
        model: What `load_model` gives. Its tokenizer is used.
        text: The text itself, a list of documents or conversations, a `datasets.Dataset`, or a
            `Path` that `read_text` could read. By default, the embedded text.
        n_tokens: A window's length. By default 256, or the context or the whole text if shorter.
        bos: Whether a window starts with the BOS. It then lacks the last token of its piece. By
            default it does if the tokenizer puts a BOS before a text.
        limit: The most windows to make.
    """
    tokenizer = tokenizer_of(model)
    if n_tokens is not None and not (
        isinstance(n_tokens, Integral) and 2 <= n_tokens <= model.cfg.n_ctx
    ):
        raise SinklensError(
            f"A window of {n_tokens!r} tokens is too short, or past the model's context of "
            f"{model.cfg.n_ctx:,}. Choose another n_tokens (--window-tokens)."
        )
    if limit is not None and not (isinstance(limit, Integral) and limit > 0):
        raise SinklensError(f"limit counts windows, so give it as 1 or more; got {limit!r}.")
    corpus = _as_corpus(text)
    length = int(n_tokens or min(DEFAULT_TOKENS, model.cfg.n_ctx))
    pieces = list(islice(pieces_of(tokenizer, corpus.documents, length, bos is False), limit))
    if not any(decode(tokenizer, piece).strip() for piece in pieces):
        raise SinklensError(f"The text is empty, in {corpus.description}. Give a few paragraphs.")
    if n_tokens is None:
        length = max(len(pieces[0]), 2)
    if len(pieces[0]) < length:
        raise SinklensError(
            f"The text has {len(pieces[0]):,} tokens, which do not fill one window of {length:,}. "
            "Give a longer text, or a smaller n_tokens (--window-tokens)."
        )
    first = _first_token(tokenizer, bos)
    settings: dict[str, str | int] = {
        "filler_tokens": 0,
        "window_tokens": length,
        "bos": "no" if first is None else "yes",
        "prompt_set": corpus.description,
        # It names no count, so that it holds for the windows that a larger limit adds.
        "text_read": f"{corpus.description}, from the start",
    }
    windows = []
    for index, piece in enumerate(piece for piece in pieces if len(piece) == length):
        # A chat template may have written the BOS already.
        tokens = tuple(piece) if first in (None, piece[0]) else (first, *piece[:-1])
        shown = decode(tokenizer, tokens if first is None else tokens[1:])
        window = Pair(
            index=index,
            prompt=Prompt(storable(shown), origin=f"window {index}"),
            prefix=tokens[:1],
            question=tokens[1:],
            fillers=_NO_FILLERS,
            settings=settings,
            decoded=fingerprint(tokenizer, tokens[1:]),
            answer=None,
            tokenizer=tokenizer,
            asked=range(1, length),
        )
        check_fits(model.cfg, window)
        windows.append(window)
    return windows


def with_tokens(window: Pair, ids: Sequence[int]) -> Pair:
    """Return a window with these tokens in place of its own."""
    first, *later = ids
    decoded = fingerprint(window.tokenizer, later)
    return replace(window, prefix=(first,), question=tuple(later), decoded=decoded)


def split_windows(windows: Sequence[Pair]) -> tuple[Sequence[Pair], Sequence[Pair]]:
    """Return the first third of the windows, which make a plan, and the rest, which judge it."""
    if len(windows) < 2:
        raise DoesNotFit(
            "A plan is made on some windows and judged on others, and there is only one. Give a "
            "larger limit, a longer text, or a smaller n_tokens (--window-tokens)."
        )
    n_first = max(round(len(windows) / 3), 1)
    return windows[:n_first], windows[n_first:]


def are_windows(pairs: Iterable[Pair]) -> bool:
    return all("window_tokens" in pair.settings for pair in pairs)


def _first_token(tokenizer: Any, bos: bool | None) -> Any:
    """Return the BOS if the windows are to start with it, or else None."""
    if bos is None:
        bos = adds_bos(tokenizer)
    elif bos and tokenizer.bos_token_id is None:
        warn("This model's tokenizer has no BOS, so the windows start without one.")
    return tokenizer.bos_token_id if bos else None


def _as_corpus(text: object) -> Corpus:
    if isinstance(text, Corpus):
        return text
    if isinstance(text, CorpusText):
        return text.corpus
    if text is None or isinstance(text, os.PathLike) or hasattr(text, "column_names"):
        return open_corpus(text)
    if isinstance(text, str):
        if os.path.isfile(text):  # noqa: PTH113 (Path's raises on long texts)
            raise SinklensError(f"Pass the text itself, or Path({text!r}) to read that file.")
        return Corpus([[text]], "the given text")
    if not isinstance(text, Iterable) or isinstance(text, Mapping):
        raise SinklensError("Give the text as a string, a list of strings or a Path.")
    return corpus_of_rows(text, "the given list")
