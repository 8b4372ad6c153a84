"""One question, as it was written."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Prompt:
    question: str
    answer: str | None = None
    origin: str | None = field(default=None, compare=False)
    """Where it was read, such as "row 7 of questions.csv", for error messages."""
