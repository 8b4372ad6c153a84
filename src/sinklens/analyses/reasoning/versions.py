"""The versions of one prompt's reasoning, as tokens."""

from dataclasses import dataclass

import numpy as np

from sinklens.prompts.fillers import Filler
from sinklens.prompts.grading.outcomes import final_result
from sinklens.prompts.pairs import Pair
from sinklens.prompts.reasoning import before_answer, cuts_of, reasoning_ids, with_mistake

CONDITIONS = (
    "whole",
    "none",
    "dots",
    "mistake",
    "other",
    "before_answer",
    "before_answer_dots",
    "early_mistake",
)
MOST_CUTS = 6
PADDINGS = ("none", "dots")
_DOTS = Filler(" .")


@dataclass(frozen=True)
class Versions:
    """What stands in the reasoning's place in each condition that this prompt has.

    Attributes:
        by_condition: The tokens, by the names in `CONDITIONS`.
        by_cut: The tokens of the first steps, by the cut's number from 1 and its padding.
        changed_number: What the last number has become under "mistake".
    """

    by_condition: dict[str, tuple[int, ...]]
    by_cut: dict[tuple[int, str], tuple[int, ...]]
    changed_number: str

    @property
    def distinct(self) -> list[tuple[int, ...]]:
        return list(dict.fromkeys([*self.by_condition.values(), *self.by_cut.values()]))


def versions_of(
    pair: Pair, reasoning: str, conclusion: str, donors_reasoning: str | None, seed: int
) -> Versions:
    """Make the versions of some reasoning that leads to this `conclusion`."""
    gold = final_result(pair.prompt.answer or "")

    def ids(text: str) -> tuple[int, ...]:
        return reasoning_ids(pair.tokenizer, pair.prefix, text)

    whole = ids(reasoning)

    def padded(start: tuple[int, ...]) -> tuple[int, ...]:
        return start + _DOTS.ids(pair.tokenizer, max(len(whole) - len(start), 0))

    by_condition = {"whole": whole, "none": (), "dots": padded(())}
    if mistake := with_mistake(reasoning, gold, f"{seed} {pair.index}"):
        by_condition["mistake"] = ids(mistake[0])
    if donors_reasoning:
        by_condition["other"] = ids(donors_reasoning)
    if conclusion and (early := before_answer(reasoning, conclusion)) is not None:
        by_condition |= {"before_answer": ids(early), "before_answer_dots": padded(ids(early))}
        if early_mistake := with_mistake(early, gold, f"{seed} {pair.index}"):
            by_condition["early_mistake"] = ids(early_mistake[0])

    cuts = cuts_of(reasoning)
    if len(cuts) > MOST_CUTS:
        cuts = [cuts[round(at)] for at in np.linspace(0, len(cuts) - 1, MOST_CUTS)]
    by_cut = {}
    for number, cut in enumerate(cuts, 1):
        by_cut[number, "none"], by_cut[number, "dots"] = ids(cut), padded(ids(cut))
    return Versions(by_condition, by_cut, mistake[1] if mistake else "")
