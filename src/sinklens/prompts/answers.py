"""The tokens of a gold answer, whose log-probability is read."""

from dataclasses import dataclass
from typing import Any

from sinklens.prompts.grading import final_result
from sinklens.prompts.tokens import encode_text, n_shared

BOXED = "The answer is \\boxed{"


@dataclass(frozen=True)
class Answer:
    """`The answer is \\boxed{42}` after the prompt. Only `42}` is scored: 421 does not match."""

    lead_in: tuple[int, ...]
    scored: tuple[int, ...]

    @property
    def inputs(self) -> tuple[int, ...]:
        """What the model must read in order to predict every scored token."""
        return self.lead_in + self.scored[:-1]


def encode_answer(tokenizer: Any, answer: str | None, space: bool, boxed: bool) -> Answer | None:
    """The tokens that the whole sentence gets, scored from the first that holds part of the answer.

    `space` says whether a space goes between prompt and answer.
    """
    if not (result := final_result(answer or "")):
        return None
    lead_in, ending = " " * space + BOXED * boxed, "}" * boxed
    ids = encode_text(tokenizer, lead_in + result + ending)
    # The brace often merges with the answer's first character, as in "{\\".
    n_unscored = n_shared([ids, encode_text(tokenizer, lead_in)])
    return Answer(ids[:n_unscored], ids[n_unscored:])


def read_positions(answer: Answer | None) -> list[int]:
    """From the end of prompt and answer: the last prompt token, then the answer's predictors."""
    return [-1] if answer is None else [-1 - len(answer.inputs), *range(-len(answer.scored), 0)]
