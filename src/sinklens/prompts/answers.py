"""A prompt's gold answer: its final result, and the tokens whose log-probability is read."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from sinklens.prompts.tokens import encode_text

_LEAD_IN = "The answer is \\boxed{"
_BOX = "\\boxed{"


@dataclass(frozen=True)
class Answer:
    """`The answer is \\boxed{42}` after the prompt. Only `42}` is scored: 421 does not match."""

    lead_in: tuple[int, ...]
    scored: tuple[int, ...]

    @property
    def inputs(self) -> tuple[int, ...]:
        """What the model must read in order to predict every scored token."""
        return self.lead_in + self.scored[:-1]


def final_result(answer: str) -> str:
    """What follows GSM8K's `####`, or else the last box's content, or else the whole text."""
    if "####" in answer:
        return answer.rpartition("####")[2].strip()
    return (last_box(answer) or answer).strip()


def last_box(text: str) -> str | None:
    _, found, rest = text.rpartition(_BOX)
    depths = accumulate(({"{": 1, "}": -1}.get(character, 0) for character in rest), initial=1)
    end = next((place for place, depth in enumerate(depths) if depth == 0), None)
    return rest[: end - 1] if found and end else None


def encode_answer(tokenizer: Any, answer: str | None, chat: bool) -> Answer | None:
    if not (result := final_result(answer or "")):
        return None
    lead_in = encode_text(tokenizer, _LEAD_IN if chat else f" {_LEAD_IN}")
    return Answer(lead_in, encode_text(tokenizer, result) + encode_text(tokenizer, "}"))


def read_positions(answer: Answer | None) -> list[int]:
    """From the end of prompt and answer: the last prompt token, then the answer's predictors."""
    return [-1] if answer is None else [-1 - len(answer.inputs), *range(-len(answer.scored), 0)]
