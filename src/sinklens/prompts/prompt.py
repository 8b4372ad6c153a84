"""One question, as it was written."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Prompt:
    question: str
    answer: str | None = None
    origin: str | None = field(default=None, compare=False)
    """Where it was read, such as "row 7 of questions.csv", for error messages."""


def as_json_lines(prompts: Iterable[Prompt]) -> str:
    """In ASCII, so that no terminal's encoding and no Unicode line separator can alter a line."""
    return "".join(
        json.dumps({"question": prompt.question, "answer": prompt.answer}) + "\n"
        for prompt in prompts
    )
