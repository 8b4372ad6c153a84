"""The tokens of a gold answer, whose log-probability is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from sinklens.errors import SinklensError
from sinklens.prompts.grading import final_result
from sinklens.prompts.tokens import decode, encode_text, n_shared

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


def first_token(tokenizer: Any, prompt_end: Sequence[int], answer: str) -> int:
    """The answer's first token if it came straight after the prompt, past any for a space alone."""
    space = _space_after(decode(tokenizer, prompt_end[-4:]))
    ids = encode_text(tokenizer, space + final_result(answer))
    return next((each for each in ids if decode(tokenizer, [each]).strip()), ids[0])


def _space_after(tail: str) -> str:
    return "" if tail[-1:].isspace() or tail[-1:] in "([{*" else " "


def letter_ids(tokenizer: Any, prompt_end: Sequence[int], n_choices: int) -> list[tuple[int, ...]]:
    """Each choice's letter, in the spelling that follows a prompt's last tokens.

    That is one token, or in some tokenizers a space and then the letter.
    """
    tail = decode(tokenizer, prompt_end[-4:])
    space = _space_after(tail)
    before, spellings = encode_text(tokenizer, tail), []
    for letter in ascii_uppercase[:n_choices]:
        whole = encode_text(tokenizer, tail + space + letter)
        # Where the letter would merge with the tail, it is tokenised alone.
        own = whole[len(before) :] if whole[: len(before)] == before else ()
        spellings.append(own or encode_text(tokenizer, space + letter))
    if max(map(len, spellings)) > 2 or len({each[:-1] for each in spellings} - {()}) > 1:
        raise SinklensError(
            f"After {tail!r}, this tokenizer spells the choices' letters in ways that one pass "
            "cannot score. End the template with a line break or with '('."
        )
    return spellings
