"""The meaningless tokens that are put into a prompt."""

import json
import random
import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from importlib.resources import files
from itertools import cycle, islice
from numbers import Integral
from typing import Any

from sinklens.errors import SinklensError, check_choice
from sinklens.prompts.continuation import added_text, encode_continuation, n_unknown
from sinklens.prompts.reasoning import REASONING
from sinklens.prompts.tokens import ordinary_ids

DEFAULT_TEXT, DEFAULT_LENGTH = " /", 55
MAX_LENGTH = 131_072
KINDS = ("repeat", "random", "prose", "count", "question", "reasoning")


class UnknownFiller(SinklensError):
    """The tokenizer has no tokens for most of a filler's text."""


@dataclass(frozen=True, init=False)
class Filler:
    """`n_tokens` tokens of one kind: by default 55, to which a text is repeated and then cut.

    To have a text once, give its own number of tokens. A result's `filler_repeats` says that
    number, how often the text stands, and where it was cut.

    Args:
        text: What to repeat. A special token's name, such as "<eos>", stays ordinary text.
        n_tokens: The length in tokens, however many the text has. Left out, it is 55, one copy of
            the question, or for a donor or a control the length of the filler that it replaces.
        kind: "repeat" for the text, "random" tokens, unrelated "prose", "count" for " 1 2 3 ...",
            "question" for each prompt's own question again, or its whole "reasoning". Examples then
            show theirs too.
        seed: Of the random tokens.
        ids: Token ids to repeat, in place of a text. They may be special tokens.
    """

    text: str | tuple[int, ...]
    n_tokens: int | None
    kind: str
    seed: int

    def __init__(
        self,
        text: str | tuple[int, ...] = DEFAULT_TEXT,
        n_tokens: int | None = None,
        kind: str = "repeat",
        seed: int = 0,
        *,
        ids: Iterable[int] | int | None = None,
    ) -> None:
        check_choice("filler kind", kind, KINDS)
        if ids is not None and text != DEFAULT_TEXT:
            raise SinklensError("A filler repeats a text or ids, not both. Leave one out.")
        if ids is not None or isinstance(text, tuple):
            text = _checked_ids(text if ids is None else ids)
        elif not isinstance(text, str) or not text:
            raise SinklensError(f"A filler's text must be some text like ' /'; got {text!r}.")
        if kind != "repeat" and text != DEFAULT_TEXT:
            raise SinklensError(f"A {kind} filler has no text or ids of its own. Leave them out.")
        if n_tokens is not None and not (
            isinstance(n_tokens, Integral) and 0 <= n_tokens <= MAX_LENGTH
        ):
            raise SinklensError(
                f"A filler's n_tokens must be a whole number from 0 to {MAX_LENGTH:,}; "
                f"got {n_tokens!r}."
            )
        if kind == "reasoning" and n_tokens:
            raise SinklensError("Reasoning is as long as it is written. Leave n_tokens out.")
        vars(self).update(text=text, n_tokens=n_tokens, kind=kind, seed=seed)

    def ids(
        self, tokenizer: Any, default_length: int | None = None, question: str = ""
    ) -> tuple[int, ...]:
        """The filler's tokens. `question` is what the kind "question" repeats."""
        if self.kind == "reasoning":
            raise SinklensError(
                "The reasoning can only be the pairs' own filler, and not a control, a donor or "
                "one of several. measure_reasoning sets it against dots."
            )
        length = default_length if self.n_tokens is None else self.n_tokens
        if length is None and self.kind != "question":
            length = DEFAULT_LENGTH
        if self.kind == "random":
            draws = random.Random(int(self.seed))
            return tuple(draws.choices(ordinary_ids(tokenizer), k=length or 0))
        unit = self._unit(tokenizer, length or 1, question)
        return unit if length is None else tuple(islice(cycle(unit), length))

    def repeats(self, tokenizer: Any, length: int) -> str:
        """Say how a text of several tokens was repeated or cut to this length, or return ""."""
        if self.kind != "repeat" or length == 0:
            return ""
        unit = self._unit(tokenizer, length, "")
        if len(unit) in (1, length):
            return ""
        n_copies, n_left = divmod(length, len(unit))
        changed = "repeated" if n_copies else "shortened"
        words = f"a text of {len(unit)} tokens, {changed} to {length}"
        if n_left:
            end = json.dumps(added_text(tokenizer, unit[:n_left]), ensure_ascii=False)
            words += f" and cut off after {end}"
        return words

    def _unit(self, tokenizer: Any, length: int, question: str) -> tuple[int, ...]:
        if isinstance(self.text, tuple):
            if max(self.text) >= len(tokenizer):
                raise SinklensError(
                    f"The filler has the id {max(self.text)}, but this tokenizer's ids end at "
                    f"{len(tokenizer) - 1}. Look the id up in this model's own tokenizer."
                )
            return self.text
        ids = encode_continuation(tokenizer, self._text(length, question))
        if 2 * n_unknown(tokenizer, ids) >= len(ids):
            raise UnknownFiller(
                f"This tokenizer has no tokens for the filler ({self.name}), or only its token for "
                "unknown text. Choose a text from its vocabulary, or give the filler's ids."
            )
        return ids

    def _text(self, length: int, question: str) -> str:
        if self.kind == "prose":
            return files("sinklens.prompts").joinpath("data/prose.txt").read_text("utf-8").strip()
        if self.kind == "count":
            return "".join(f" {n + 1}" for n in range(length))
        if self.kind == "question":
            return f"\n{question}\n"
        return str(self.text)

    @property
    def name(self) -> str:
        if isinstance(self.text, tuple):
            return f"ids {list(self.text)}"
        names = {
            "random": f"random text (seed {self.seed})",
            "prose": "prose",
            "count": "counting",
            "question": "the question",
            "reasoning": REASONING,
        }
        return names.get(self.kind) or json.dumps(self.text, ensure_ascii=False)

    def describe(self, length: int | str) -> str:
        """`length` is a text where it differs from prompt to prompt."""
        return self.name if isinstance(length, str) else f"{length} tokens of {self.name}"


def filler_named(name: str, seed: int, other_names: Iterable[str] = ()) -> Filler:
    """Return the filler that a study file names: a kind, such as "prose", or a text to repeat.

    A word that resembles a kind, or one of `other_names`, is refused as a slip.
    """
    if name in KINDS[1:]:
        return Filler(kind=name, seed=seed)
    if name[:1].isalpha():
        for word in (name.lower(), *re.findall("[a-z]+", name.lower())):
            if meant := get_close_matches(word, [*KINDS[1:], *other_names], 1, cutoff=0.75):
                raise SinklensError(
                    f"Unknown filler {name!r}. Did you mean {meant[0]!r}? To repeat it as a text, "
                    f"start it with a space: {' ' + name!r}."
                )
    return Filler(name)


def other_than(filler: Filler, tokenizer: Any) -> Filler:
    """The default of the other-filler control: " ." unless that is the filler."""
    text = filler.text if isinstance(filler.text, str) else tokenizer.decode(list(filler.text))
    return Filler(" -" if text.strip() == "." else " .")


def _checked_ids(ids: Any) -> tuple[int, ...]:
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    values = list(values) if isinstance(values, Iterable) else [values]
    if not values or not all(isinstance(each, Integral) and int(each) >= 0 for each in values):
        raise SinklensError(f"A filler's ids must be token ids, such as [50256]; got {ids!r}.")
    return tuple(map(int, values))
