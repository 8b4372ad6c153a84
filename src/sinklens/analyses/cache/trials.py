"""Trying trimmed caches: the loss on windows of text, and the recall of facts stated in them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from torch import Tensor

from sinklens.analyses.base.conditions import Condition, keep_window
from sinklens.analyses.base.measuring import run_under
from sinklens.analyses.cache.facts import Quiz
from sinklens.analyses.loss import losses_under
from sinklens.engine.passes import Observer
from sinklens.models.devices import at_least_single
from sinklens.models.model import Model
from sinklens.progress import steps
from sinklens.prompts.pairs import Pair

CACHES_AT_ONCE = 8
"""How many caches share a pass, and with it the tokens that come before any key is lost."""


@dataclass(frozen=True, eq=False)
class TrimmedCache:
    """A KV cache in which some heads hold only their last `n_keys` keys and the `first`.

    Attributes:
        name: Its label along the result's `condition`.
        selection: How its heads were chosen, as `cache_selection` in a result has it.
        windowed: Those heads.
    """

    name: str
    selection: str
    n_keys: int
    first: int
    windowed: Bool[np.ndarray, "layer kv_head"]

    def as_condition(self) -> Condition:
        if not self.windowed.any():
            return Condition(self.name, tokens_of="plain")
        return keep_window(self.n_keys, self.first, self.name, heads=self.windowed)

    def n_entries(self, held: Float[np.ndarray, " layer"]) -> float:
        """Count the keys in it, given how many a whole cache holds for a head of each layer."""
        when_windowed = np.minimum(held, self.n_keys + self.first)
        return float(np.where(self.windowed, when_windowed[:, None], held[:, None]).sum())


def losses(
    model: Model, windows: Sequence[Pair], caches: Sequence[TrimmedCache]
) -> Float[np.ndarray, "window cache"]:
    """Return each window's loss with each cache, as `measure_loss` gives it."""
    return np.hstack([losses_under(model, windows, group) for group in _in_groups(caches)])


def recalled(
    model: Model, quizzes: Sequence[Quiz], caches: Sequence[TrimmedCache]
) -> Float[np.ndarray, "quiz fact cache"]:
    """Return 1 where greedy decoding gives a fact's whole answer, and 0 where it does not.

    A quiz that has fewer facts than another has NaN for the rest.
    """
    return _quizzed(model, quizzes, caches).is_recalled


def chance_of_recall(model: Model, quizzes: Sequence[Quiz], cache: TrimmedCache) -> float:
    """Return the mean probability of a fact's whole answer, which falls before recall does."""
    return float(np.nanmean(_quizzed(model, quizzes, [cache]).probabilities))


def _quizzed(model: Model, quizzes: Sequence[Quiz], caches: Sequence[TrimmedCache]) -> "_Recall":
    observer = _Recall(quizzes, caches)
    for group in _in_groups(caches):
        run_under(model, [quiz.as_pair() for quiz in quizzes], group, observer)
    return observer


def _in_groups(caches: Sequence[TrimmedCache]) -> Iterator[list[Condition]]:
    for start in steps(range(0, len(caches), CACHES_AT_ONCE)):
        yield [cache.as_condition() for cache in caches[start : start + CACHES_AT_ONCE]]


class _Recall(Observer):
    reads_output = True

    def __init__(self, quizzes: Sequence[Quiz], caches: Sequence[TrimmedCache]) -> None:
        self.quizzes, self.names = quizzes, [cache.name for cache in caches]
        n_facts = max(len(quiz.answers) for quiz in quizzes)
        self.is_recalled = np.full((len(quizzes), n_facts, len(caches)), np.nan)
        self.probabilities = self.is_recalled.copy()

    def read_output(self, row: int, logits: Mapping[str, Tensor]) -> None:
        quiz = self.quizzes[row]
        start = quiz.answers[0].start
        for name, of_cache in logits.items():
            # The first row is the last prompt token's, which the answer's rows repeat.
            predicted = at_least_single(of_cache[1:]).softmax(-1)
            is_greedy = np.equal(predicted.argmax(-1).tolist(), quiz.ids[start:])
            of_gold = predicted[range(len(predicted)), list(quiz.ids[start:])].numpy(force=True)
            for fact, answer in enumerate(quiz.answers):
                cell = row, fact, self.names.index(name)
                tokens = slice(answer.start - start, answer.stop - start)
                self.is_recalled[cell] = is_greedy[tokens].all()
                self.probabilities[cell] = of_gold[tokens].prod()
