"""What goes in front of the question."""

import json
import random
from dataclasses import dataclass
from importlib.resources import files
from itertools import cycle, islice
from numbers import Integral
from typing import Any

from sinklens.errors import SinklensError, check_choice
from sinklens.prompts.tokens import encode_text, ordinary_ids

DEFAULT_LENGTH = 55
MAX_LENGTH = 131_072
KINDS = ("repeat", "random", "prose")


@dataclass(frozen=True)
class Filler:
    """`n_tokens` tokens of one kind: `text` repeated, seeded random tokens, or unrelated prose.

    The length counts tokens, however many the text has. Left out, it is 55, or for a donor the
    length of the filler that it replaces.
    """

    text: str = " /"
    n_tokens: int | None = None
    kind: str = "repeat"
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("filler kind", self.kind, KINDS)
        if not isinstance(self.text, str) or not self.text:
            raise SinklensError(f"A filler's text must be some text like ' /'; got {self.text!r}.")
        if self.kind != "repeat" and self.text != Filler.text:
            raise SinklensError(f"A {self.kind} filler has no text of its own. Leave the text out.")
        length = self.n_tokens
        if length is not None and not (isinstance(length, Integral) and 0 <= length <= MAX_LENGTH):
            raise SinklensError(
                f"A filler's n_tokens must be a whole number from 0 to {MAX_LENGTH:,}; "
                f"got {length!r}."
            )

    def ids(self, tokenizer: Any, default_length: int = DEFAULT_LENGTH) -> tuple[int, ...]:
        length = default_length if self.n_tokens is None else self.n_tokens
        if self.kind == "random":
            return tuple(random.Random(int(self.seed)).choices(ordinary_ids(tokenizer), k=length))
        unit = encode_text(tokenizer, _prose() if self.kind == "prose" else self.text)
        if not unit:
            raise SinklensError(f"The filler {self.text!r} has no tokens. Choose another text.")
        return tuple(islice(cycle(unit), length))

    @property
    def name(self) -> str:
        names = {"random": f"random text (seed {self.seed})", "prose": "prose"}
        return names.get(self.kind) or json.dumps(self.text, ensure_ascii=False)

    def describe(self, length: int) -> str:
        return f"{length} tokens of {self.name}"


def filler_named(name: str, seed: int) -> Filler:
    """As a study file writes one: "random", "prose", or a text to repeat."""
    return Filler(kind=name, seed=seed) if name in ("random", "prose") else Filler(name)


def other_than(filler: Filler) -> Filler:
    return Filler(" -" if filler.text.strip() == "." else " .")


def _prose() -> str:
    return files("sinklens.prompts").joinpath("data/prose.txt").read_text("utf-8").strip()
