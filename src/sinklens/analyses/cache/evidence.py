"""The evidence for a plan: its cost and recall beside other caches', and at a greater length."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from sinklens.analyses.base.inputs import prompt_labels
from sinklens.analyses.cache.choice import Ranking, keys_held
from sinklens.analyses.cache.facts import Quiz
from sinklens.analyses.cache.trials import TrimmedCache, losses, recalled
from sinklens.models.model import Model
from sinklens.progress import stages
from sinklens.prompts.pairs import Pair
from sinklens.prompts.windows import with_tokens
from sinklens.results.builder import ResultBuilder
from sinklens.results.variables import Interval, Variable

_N_DRAWS = 3
_SHARES = (0.5, 0.75)
_N_JOINED = 4

VARIABLES = [
    Variable("selection", "condition", "how the windowed heads were chosen", ""),
    Variable("n_keys", "condition", "recent keys that a windowed head holds", -1),
    Variable("n_windowed", "condition", "windowed KV heads", -1),
    Variable("cache_share", "condition", "size, as a share of the whole cache of one window"),
    Variable("loss", "prompt condition", "loss", units="nats"),
    Variable("recall", "prompt condition", "share of facts recalled", interval=Interval.WILSON),
    Variable("recalled", "prompt fact condition", "whether the fact is recalled", summary=False),
    Variable("distance", "prompt fact", "tokens since the fact was stated", summary=False),
]


def alternatives(
    ranking: Ranking, plan: TrimmedCache, other_sizes: Sequence[int], seed: int
) -> list[TrimmedCache]:
    """Return the whole cache, the plan, and the caches to set it against, each under its name."""
    n_keys, n_windowed = plan.n_keys, int(plan.windowed.sum())
    caches = [ranking.cache("plain", "plain", n_keys, 0), plan, *_ranked(ranking, n_keys)]
    if n_windowed and plan.first:
        caches.append(replace(plan, name="plan_without_first", selection="no first", first=0))
    # Chance is tried at the plan's own size, and at the share that is farthest from it.
    n_heads, generator = ranking.n_heads(n_keys), np.random.default_rng(seed)
    counts = [round(share * n_heads) for share in _SHARES]
    counts = [n_windowed, max(counts, key=lambda count: abs(count - n_windowed))]
    for draw in range(_N_DRAWS):
        by_chance = replace(ranking, importance=generator.random(ranking.importance.shape))
        caches += [
            by_chance.cache(f"random_{draw}_on_{count}", "random", n_keys, count)
            for count in sorted(set(counts) - {0, n_heads})
        ]
    return caches + [cache for size in other_sizes for cache in _ranked(ranking, size)]


def _ranked(ranking: Ranking, n_keys: int) -> list[TrimmedCache]:
    """Return caches with this window on growing shares of the heads, and at last on all."""
    n_heads = ranking.n_heads(n_keys)
    counts = sorted({round(share * n_heads) for share in _SHARES} - {0, n_heads})
    caches = [
        ranking.cache(f"window_{n_keys}_on_{count}", "ranked", n_keys, count) for count in counts
    ]
    return [*caches, ranking.cache(f"window_{n_keys}_on_all", "all", n_keys, n_heads)]


def judge(model: Model, quizzes: Sequence[Quiz], caches: Sequence[TrimmedCache]) -> xr.Dataset:
    """Measure each cache on the quizzes' own windows, and on the quizzes.

    The first cache is the whole one, and the second is the plan.
    """
    windows = [quiz.window for quiz in quizzes]
    result = ResultBuilder(
        VARIABLES,
        prompt=prompt_labels(windows),
        fact=range(max(len(quiz.answers) for quiz in quizzes)),
        condition=[cache.name for cache in caches],
    ).ragged("fact")
    quizzed = [cache for cache in caches if _is_quizzed(cache, plan=caches[1])]
    with stages(len(caches), len(quizzed)) as next_stage:
        result.put("loss", losses(model, windows, caches))
        next_stage()
        is_recalled = recalled(model, quizzes, quizzed)

    for index, cache in enumerate(quizzed):
        result.put("recalled", is_recalled[..., index], condition=cache.name)
        result.put("recall", np.nanmean(is_recalled[..., index], axis=1), condition=cache.name)
    for prompt, quiz in zip(result.axes["prompt"], quizzes, strict=True):
        result.put("distance", quiz.distances, prompt=prompt)
    held = keys_held(model, len(windows[0].plain_ids))
    n_entries = np.array([cache.n_entries(held) for cache in caches])
    result.put("cache_share", n_entries / n_entries[0])
    result.put("selection", np.array([cache.selection for cache in caches], object))
    result.put("n_keys", [cache.n_keys for cache in caches])
    result.put("n_windowed", [cache.windowed.sum() for cache in caches])
    return result.dataset({})


def _is_quizzed(cache: TrimmedCache, plan: TrimmedCache) -> bool:
    """Whether its recall is measured. The facts lie beyond the plan's window, and no larger one."""
    if cache.selection == "random":
        return bool(cache.windowed.sum() == plan.windowed.sum())
    return (cache.n_keys, cache.first) == (plan.n_keys, plan.first)


def as_long(judged: xr.Dataset) -> xr.Dataset:
    """Put `long_` before every name, so that it can stand beside the same for shorter windows."""
    judged = judged.drop_vars(["selection", "n_keys", "n_windowed"])
    for values in judged.values():
        values.attrs["dimensions"] = " ".join(f"long_{dim}" for dim in values.dims)
    return judged.rename({name: f"long_{name}" for name in judged.variables})


def joined(windows: Sequence[Pair], n_ctx: int) -> list[Pair]:
    """Join the windows in fours, or in as many as there are and the model's context takes."""
    n_joined = min(_N_JOINED, len(windows), n_ctx // len(windows[0].plain_ids))
    if n_joined < 2:
        return []
    # Only the first keeps its BOS.
    n_dropped = int(windows[0].settings["bos"] == "yes")
    long_windows = []
    for start in range(0, len(windows) - n_joined + 1, n_joined):
        first, *later = windows[start : start + n_joined]
        later_ids = [token for window in later for token in window.plain_ids[n_dropped:]]
        long_windows.append(with_tokens(first, first.plain_ids + later_ids))
    return long_windows
