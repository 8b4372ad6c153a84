"""A prompt's text, from the best source that its run has, with the filler and new sinks marked."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import xarray as xr

from sinklens.report.topic import PromptPart
from sinklens.report.viewer.tokens import PART
from sinklens.results.experiment import experiment_of
from sinklens.results.lookup import Results, is_users

Rows = Sequence[Mapping[str, Any]] | None
"""The rows of a run's prompts.jsonl, which a prompt's label indexes."""

_MAX_CHARACTERS = 8000
_ALONE = "This is the question alone: the run did not store the whole prompt."
_MARKED = "The filler is shaded red, and any new sink yellow. The plain run lacks only the filler."


class Asked(NamedTuple):
    """A prompt's question with any choices, or a window's text, and the gold answer."""

    question: str = ""
    answer: str = ""


@dataclass
class Text:
    pieces: list[tuple[str, str]] = field(default_factory=list)
    """Stretches of the prompt, each after its kind: "filler", "sink" or ""."""
    note: str = "These results do not hold the prompt's text."


def asked_in(results: Results, rows: Rows, labels: Collection[int]) -> dict[int, Asked]:
    """Return each prompt's whole question and answer, from the run's rows or else its results."""
    asked = dict.fromkeys(labels, Asked())
    built_in = [result for result in results.values() if not is_users(result)]
    for result in built_in:
        for name in {"text_tokens", "tokens"} & set(result.data_vars):
            for label, tokens in result[name].to_series().items():
                if tokens:
                    asked[label] = Asked(re.sub("\ufffd+", PART, "".join(json.loads(tokens))))
    for label in labels:
        if rows and isinstance(label, int) and 0 <= label < len(rows):
            row = rows[label]
            choices = [
                f"{chr(65 + at)}. {choice}" for at, choice in enumerate(row.get("choices") or ())
            ]
            answer = "" if row.get("answer") is None else str(row["answer"])
            asked[label] = Asked("\n".join([row["question"], *choices]), answer)
    for result in built_in:
        if "question" in result and "answer" in result:
            texts = (result[name].values.tolist() for name in ("prompt", "question", "answer"))
            for label, question, answer in zip(*texts, strict=True):
                # Only a row has the choices of a prompt that was answered in words.
                if not (rows and asked[label].question):
                    asked[label] = Asked(question, answer)
    return asked


def text_of(results: Results, asked: Asked, prompt: int, parts: Sequence[PromptPart]) -> Text:
    """Return a prompt's text. `parts` are the topics' own, which may mark tokens."""
    sinks = {place for part in parts for place in part.marked_tokens}
    text = Text()
    is_window = experiment_of(next(iter(results.values()))).sample == "window"
    if stored := _stored(results, prompt):
        before, filler, tokens = stored
        sinks = {place % len(tokens) for place in sinks}
        kinds = [("sink" if at in sinks else "", token) for at, token in enumerate(tokens)]
        after = [
            (kind, "".join(token for _, token in stretch))
            for kind, stretch in groupby(kinds, key=itemgetter(0))
        ]
        pieces = [("", before), ("filler", filler), *after]
        text.pieces = [(kind, shortened(re.sub("\ufffd+", PART, piece))) for kind, piece in pieces]
        text.note = _MARKED
    elif asked.question:
        text.pieces = [("", shortened(asked.question))]
        text.note = "" if is_window else _ALONE
        with_filler = (result.attrs for result in results.values() if "filler" in result.attrs)
        if attrs := next(with_filler, None):
            at = len(text.pieces) if attrs.get("place") == "after" else 0
            text.pieces.insert(at, ("filler", f"[filler: {attrs['filler']}]"))
    return text


def has_prompt(result: xr.Dataset | None, prompt: int) -> bool:
    return result is not None and "prompt" in result.dims and prompt in result.get_index("prompt")


def shortened(text: str) -> str:
    """Return the text with its middle cut out if it is long. The answer is at the end."""
    if len(text) <= _MAX_CHARACTERS:
        return text
    half = _MAX_CHARACTERS // 2
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters left out …] {text[-half:]}"


def _stored(results: Results, prompt: int) -> tuple[str, str, list[str]] | None:
    for result in results.values():
        if not is_users(result) and "text_tokens" in result and has_prompt(result, prompt):
            names = ("text_before", "text_filler", "text_tokens")
            before, filler, tokens = (result[name].sel(prompt=prompt).item() for name in names)
            if tokens:
                return before, filler, json.loads(tokens)
    return None
