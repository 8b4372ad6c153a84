"""A prompt's written reasoning, and the versions of it that test whether it does the work.

After Lanham et al. (arXiv 2307.13702), who cut reasoning short, put mistakes into it, and replace
it with filler.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from random import Random
from typing import Any

from sinklens.prompts.continuation import encode_continuation, space_after
from sinklens.prompts.tokens import decode

REASONING = "each prompt's reasoning"
"""What results call the filler where it is the reasoning."""

_END_OF_STEP = re.compile(r"(?<=[.!?;])(?=\s+\S)|(?<=。)(?=\S)|(?<=\S)(?=[ \t]*\n\s*\S)")
_NUMBER = re.compile(r"(?<![\w.])\d+(?:,\d{3})*(?:\.\d+)?")


def reasoning_ids(tokenizer: Any, before: Sequence[int], reasoning: str) -> tuple[int, ...]:
    """Return the tokens of some reasoning that follows these, with the space that it needs."""
    if not reasoning:
        return ()
    return encode_continuation(tokenizer, spaced(decode(tokenizer, before[-16:]), reasoning))


def spaced(before: str, reasoning: str) -> str:
    """Return the reasoning as it is written after this text."""
    return reasoning if reasoning[:1].isspace() else space_after(before) + reasoning


def cuts_of(reasoning: str) -> list[str]:
    """Return the reasoning up to the end of each sentence or line but the last."""
    ends = [end.start() for end in _END_OF_STEP.finditer(reasoning)]
    # The number of an item in a list, as in "2. Add the pens", ends no step.
    return [reasoning[:end] for end in ends if not re.search(r"(?:^|\n)\s*\d+\.$", reasoning[:end])]


def before_answer(reasoning: str, answer: str) -> str | None:
    """Return the steps before the closing ones that state the answer, or None if the last does not.

    An earlier step may hold the same number by chance, as an operand, and is kept.
    """
    stated = re.compile(rf"(?<![\w.]){re.escape(answer.replace(',', ''))}(?!\w|\.\d*[1-9])", re.I)
    cuts = ["", *cuts_of(reasoning), reasoning]
    states = [
        bool(stated.search(re.sub(r"(?<=\d),(?=\d{3})", "", longer[len(shorter) :])))
        for shorter, longer in pairwise(cuts)
    ]
    if not any(states):
        return None
    first = max(step for step, does in enumerate(states) if does)
    while first and states[first - 1]:
        first -= 1
    return cuts[first]


def with_mistake(reasoning: str, gold: str, seed: str) -> tuple[str, str] | None:
    """Change the last digit of the last number, never to the gold answer, and cut what follows.

    Returns that text and the new number, or None if the reasoning has no number.
    """
    numbers = list(_NUMBER.finditer(reasoning))
    if not numbers:
        return None
    last = numbers[-1]
    others = [last[0][:-1] + digit for digit in "123456789"]
    changed = Random(seed).choice([other for other in others if other not in (last[0], gold)])
    closing = re.match(r"[^\w\s]*", reasoning[last.end() :])
    return reasoning[: last.start()] + changed + (closing[0] if closing else ""), changed
