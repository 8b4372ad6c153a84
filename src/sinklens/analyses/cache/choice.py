"""Choosing the smallest cache that stays within a tolerance."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from sinklens.analyses.cache.facts import Quiz
from sinklens.analyses.cache.trials import TrimmedCache, chance_of_recall, losses
from sinklens.models.config import patternless
from sinklens.models.model import Model, window_of
from sinklens.progress import stages

# The number of windowed heads is found to within this share of them.
_N_STEPS = 32
# A model with less chance than this recalls nothing, so there is no recall to keep.
_LEAST_CHANCE = 0.01


def keys_held(model: Model, n_tokens: int) -> Float[np.ndarray, " layer"]:
    """Count the keys that a whole cache holds of so many tokens, for one head of each layer."""
    layers = range(model.cfg.n_layers)
    held = np.minimum([window_of(model, layer) or np.inf for layer in layers], float(n_tokens))
    held[list(patternless(model.cfg))] = 0
    return held


@dataclass(frozen=True)
class Ranking:
    """The order in which heads are windowed, from which a cache of any size is made.

    Attributes:
        importance: The lowest is windowed first.
        held: `keys_held` at the longest context that matters.
        first: How many first tokens a windowed head keeps.
    """

    importance: Float[np.ndarray, "layer kv_head"]
    held: Float[np.ndarray, " layer"]
    first: int

    def n_heads(self, n_keys: int) -> int:
        """Count the heads in which this window saves anything."""
        return int(self._saves(n_keys).sum())

    def _saves(self, n_keys: int) -> np.ndarray:
        return np.broadcast_to(self.held[:, None] > n_keys + self.first, self.importance.shape)

    def places(self, n_keys: int) -> Int[np.ndarray, "layer kv_head"]:
        """Return each head's place in the order. Heads with nothing to save come last."""
        keys = np.where(self._saves(n_keys), self.importance, np.inf)
        return keys.argsort(None, kind="stable").argsort().reshape(keys.shape)

    def cache(self, name: str, selection: str, n_keys: int, n_windowed: int) -> TrimmedCache:
        return TrimmedCache(name, selection, n_keys, self.first, self.places(n_keys) < n_windowed)


def choose_plan(
    model: Model,
    ranking: Ranking,
    quizzes: Sequence[Quiz],
    sizes: Sequence[int],
    tolerance: float,
    least_recall: float,
) -> TrimmedCache:
    """Return the smallest cache that passes on these quizzes and on their windows.

    A cache passes if it raises the perplexity by at most `tolerance`, and keeps `least_recall` of
    the whole cache's chance of recall. Sizes are compared at the ranking's context. For each
    window size, the number of heads is found by bisection.
    """
    windows = [quiz.window for quiz in quizzes]
    held = ranking.held
    best = ranking.cache("plan", "plan", max(sizes), 0)

    def measure(cache: TrimmedCache, most_loss: float) -> tuple[float, float]:
        """Return the loss and, unless that is too high already, the chance of recall."""
        loss, chance = losses(model, windows, [cache]).mean(), 0.0
        if loss <= most_loss:
            chance = chance_of_recall(model, quizzes, cache)
        next_trial()
        return loss, chance

    def fails(cache: TrimmedCache) -> bool:
        loss, chance = measure(cache, most_loss)
        return bool(loss > most_loss or chance < least_chance)

    with stages(*[1] * (2 + 4 * len(sizes))) as next_trial:
        plain_loss, plain_chance = measure(best, np.inf)
        least_chance = least_recall * plain_chance if plain_chance >= _LEAST_CHANCE else 0
        most_loss = plain_loss + np.log1p(tolerance)
        for n_keys in sorted(sizes, reverse=True):
            counts = np.linspace(0, ranking.n_heads(n_keys), _N_STEPS + 1).round().astype(int)
            caches = [
                ranking.cache("plan", "plan", n_keys, count) for count in np.unique(counts).tolist()
            ]
            smaller = [cache for cache in caches if cache.n_entries(held) < best.n_entries(held)]
            # A smaller window seldom beats the best so far, which one trial shows.
            if smaller and best.windowed.any() and fails(smaller[0]):
                continue
            if n_passing := bisect_left(smaller, True, key=fails):
                best = smaller[n_passing - 1]
    return best
