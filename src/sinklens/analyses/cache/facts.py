"""Facts that are stated early in a window of text, and asked for at its end.

The loss on ordinary text hardly notices when retrieval breaks, so recall is measured by itself.
Every answer is drawn at random, so that a model can only have it from the window.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from random import Random
from typing import Any

from sinklens.prompts.answers import Answer
from sinklens.prompts.continuation import encode_continuation
from sinklens.prompts.pairs import Pair
from sinklens.prompts.windows import with_tokens

# These stay the text's own, since the first token is often the sink.
_FEWEST_LEADING = 4
_THINGS = ("lantern", "walnut", "violin", "compass", "saddle", "marble", "kettle", "feather")
_COLOURS = ("amber", "purple", "silver", "crimson", "yellow", "turquoise", "ivory", "orange")


def _code(draws: Random) -> str:
    return str(draws.randrange(1000, 100_000))


def _name(draws: Random) -> str:
    syllables = (draws.choice("bdfgklmnprstvz") + draws.choice("aeiou") for _ in range(3))
    return "".join(syllables).capitalize()


def _thing(draws: Random) -> str:
    return f"{draws.choice(_COLOURS)} {draws.choice(_THINGS)}"


Wording = tuple[str, Callable[[Random], str]]
"""The words that lead up to an answer, both where it is stated and where it is asked for."""

RANKING_WORDINGS: Sequence[Wording] = (
    ("The door code is", _code),
    ("Her horse is called", _name),
    ("The prize is a", _thing),
    ("The ticket number is", _code),
    ("The new clerk is", _name),
    ("They hid the", _thing),
    ("Write down the key:", _code),
    ("The village is named", _name),
)
JUDGING_WORDINGS: Sequence[Wording] = (
    ("The safe opens with", _code),
    ("The ship was named", _name),
    ("The parcel holds a", _thing),
    ("His locker has number", _code),
    ("Our password is", _name),
    ("She left behind one", _thing),
)


@dataclass(frozen=True)
class Quiz:
    """A window with facts in it, which is as long as the window was.

    Attributes:
        ids: Its tokens: text and statements, and then every statement once more.
        answers: The positions of each fact's answer, where it is asked for.
        distances: How many tokens earlier each answer was stated.
    """

    window: Pair
    ids: tuple[int, ...]
    answers: Sequence[range]
    distances: Sequence[int]

    def as_pair(self) -> Pair:
        """Return it as a prompt whose gold answer is all from the first fact's answer on."""
        start = self.answers[0].start
        prompt = with_tokens(self.window, self.ids[:start])
        return replace(prompt, answer=Answer((), self.ids[start:]))


def make_quiz(
    window: Pair, wordings: Sequence[Wording], n_facts: int, n_keys: int, first: int, seed: str
) -> Quiz | None:
    """Spread up to `n_facts` facts over the part of a window that a trimmed cache has lost.

    That part lies after the `first` tokens, and at least `n_keys` before every question. There is
    no quiz where not even one fact fits.
    """
    draws, text = Random(f"{seed} {window.index}"), window.plain_ids
    facts = [
        _tokens_of(window.tokenizer, cue, draw_answer(draws))
        for cue, draw_answer in draws.sample(wordings, n_facts)
    ]
    n_leading = max(first, _FEWEST_LEADING)
    while facts:
        statements = [cue + answer + stop for cue, answer, stop in facts]
        n_text = len(text) - 2 * sum(map(len, statements))
        if n_text - n_keys >= n_leading:
            break
        facts.pop()
    else:
        return None

    # Each fact falls in its own part of the room, so that a few windows cover every depth.
    room, ids, n_taken, stated_at = n_text - n_keys - n_leading, [], 0, []
    for index, statement in enumerate(statements):
        cut = n_leading + int(room * (index + draws.random()) / len(facts))
        ids += text[n_taken:cut]
        stated_at.append(len(ids))
        ids += statement
        n_taken = cut
    ids += text[n_taken:n_text]

    asked = draws.sample(range(len(facts)), len(facts))
    asked_at = accumulate((len(statements[index]) for index in asked), initial=len(ids))
    answers, distances = [], []
    for index, start in zip(asked, asked_at, strict=False):
        cue, answer, _ = facts[index]
        ids += statements[index]
        answers.append(range(start + len(cue), start + len(cue) + len(answer)))
        distances.append(start - stated_at[index])
    return Quiz(window, tuple(ids), answers, distances)


def _tokens_of(tokenizer: Any, cue: str, answer: str) -> tuple[list[int], list[int], list[int]]:
    """Return the tokens of a statement's cue, its answer and its full stop."""
    parts = (list(encode_continuation(tokenizer, text)) for text in (f" {cue}", f" {answer}", "."))
    return next(parts), next(parts), next(parts)
