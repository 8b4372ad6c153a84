"""A plan for the KV cache, with the evidence for it.

The first third of the windows rank the KV heads and choose the plan. All that is reported is then
measured on the other windows, with facts in other words.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated

import xarray as xr
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from sinklens.analyses.base.declaration import Analysis
from sinklens.analyses.base.inputs import as_list, check_windows, provenance
from sinklens.analyses.base.settings import AnalysisSettings, Unkeyed
from sinklens.analyses.base.tasks import Job, Task
from sinklens.analyses.cache import evidence
from sinklens.analyses.cache.choice import Ranking, choose_plan, keys_held
from sinklens.analyses.cache.facts import JUDGING_WORDINGS, RANKING_WORDINGS, Quiz, make_quiz
from sinklens.analyses.cache.ranking import rank_heads
from sinklens.analyses.cache.trials import CACHES_AT_ONCE
from sinklens.engine.sizing import gradient_need, pass_need
from sinklens.errors import DoesNotFit, SinklensError, warn
from sinklens.models.backend_choice import backend_for
from sinklens.models.config import ModelConfig
from sinklens.models.hooked.streaming import reserve
from sinklens.models.memory import Need
from sinklens.models.model import Model
from sinklens.models.parts import Part
from sinklens.progress import showing, stages
from sinklens.prompts.pairs import Pair
from sinklens.prompts.windows import split_windows
from sinklens.results.builder import ResultBuilder
from sinklens.results.variables import Question, Variable

N_WINDOWS = 9
_N_FACTS, _N_LONG_FACTS = 3, 6
# Sizes in bytes are those of a cache in float16 or bfloat16, as models are served.
_BYTES_PER_NUMBER = 2


class Settings(AnalysisSettings):
    """These are the arguments of `plan_cache`."""

    limit: Unkeyed[PositiveInt | None] = None
    window: Annotated[tuple[PositiveInt, ...], BeforeValidator(as_list)] = Field(
        (32, 64, 128), min_length=1
    )
    first: NonNegativeInt = 4
    tolerance: float = Field(0.05, ge=0, le=1)
    least_recall: float = Field(0.9, ge=0, le=1)
    context: PositiveInt | None = None
    seed: NonNegativeInt = 0

    def companions(self) -> tuple[str, ...]:
        """The report sets the ranking against the induction scores."""
        return ("head_scores",)


def plan_cache(
    model: Model,
    windows: Iterable[Pair],
    window: int | Iterable[int] = 64,
    first: int = 4,
    *,
    tolerance: int | float = 0.05,
    least_recall: int | float = 0.9,
    context: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> xr.Dataset:
    """Find which KV heads need the whole cache, and which do with a window and the first tokens.

    `importance` ranks the heads, and `windowed` is the plan, as `keep_window(heads=...)` takes it.
    `write_plan` writes it for kvpress. Every key keeps its position.

    Args:
        model, progress: As for `measure_attention`.
        windows: Two or more of what `make_windows` gives. Nine are enough for a first plan.
        window: How many recent keys a windowed head holds. Of several, the plan takes the one that
            gives the smallest cache at the `context`.
        first: How many of the first tokens a windowed head holds too.
        tolerance: By how much the perplexity may rise. 0.05 is 5%.
        least_recall: The share that must be left of the facts that the whole cache recalls.
        context: The tokens for which the cache's bytes are given. By default, the model's context.
        seed: For the facts, and for the random rankings.
    """
    settings = Settings.checked(
        window=window,
        first=first,
        tolerance=tolerance,
        least_recall=least_recall,
        context=context,
        seed=seed,
    )
    checked = check_windows(model, windows)
    with showing(CACHE.name, len(checked), progress):
        return _planned(model, checked, settings)


def _planned(model: Model, windows: Sequence[Pair], settings: Settings) -> xr.Dataset:
    CACHE.check(model)
    if not backend_for(model).can_gate:
        raise SinklensError(
            f"A cache cannot be planned for {model.cfg.model_name} as it was given: it has hooks, "
            "or a layout that sinklens does not know, so its own modules compute its attention. "
            "Remove the hooks, or load it with sinklens.load_model."
        )
    cfg, first, length = model.cfg, settings.first, len(windows[0].plain_ids)
    sizes = _sizes_that_fit(cfg, windows, settings)
    reserve(model, _need(cfg, windows))
    context = settings.context or cfg.n_ctx
    choosing, judging = split_windows(windows)
    with stages(8, 12, 40, 8) as next_stage:
        quizzes = _quizzes(choosing, "ranking", max(sizes), settings)
        importance = rank_heads(model, quizzes, sizes[len(sizes) // 2], first)
        ranking = Ranking(importance, keys_held(model, max(context, length)), first)

        next_stage()
        quizzes = _quizzes(choosing, "choosing", max(sizes), settings)
        plan = choose_plan(
            model, ranking, quizzes, sizes, settings.tolerance, settings.least_recall
        )

        next_stage()
        tried = sizes if sizes[1:] else [plan.n_keys // 2, 2 * plan.n_keys]
        other_sizes = [
            size for size in tried if size != plan.n_keys and 0 < size < length - first - 1
        ]
        caches = evidence.alternatives(ranking, plan, other_sizes, settings.seed)
        judged = evidence.judge(model, _quizzes(judging, "judging", plan.n_keys, settings), caches)

        next_stage()
        long_windows = evidence.joined(judging, cfg.n_ctx)
        if quizzes := _quizzes(long_windows, "judging longer", plan.n_keys, settings):
            judged = judged.merge(evidence.as_long(evidence.judge(model, quizzes, caches[:2])))

    held = keys_held(model, context)
    shares = [cache.n_entries(held) / caches[0].n_entries(held) for cache in caches]
    judged["context_share"] = ("condition", shares)
    bytes_per_key = 2 * cfg.d_head * _BYTES_PER_NUMBER
    heads = ResultBuilder(_OF_HEADS, layer=range(cfg.n_layers), kv_head=range(importance.shape[1]))
    heads.put("importance", importance)
    heads.put("place", ranking.places(plan.n_keys))
    heads.put("keys_held", held)
    attrs = provenance(model, windows) | {
        "architecture": cfg.original_architecture,
        "recent_keys": plan.n_keys,
        "first_keys": first,
        "tolerance": settings.tolerance,
        "least_recall": settings.least_recall,
        "seed": settings.seed,
        "choosing_windows": len(choosing),
        "context_tokens": context,
        "whole_bytes": int(bytes_per_key * caches[0].n_entries(held)),
        "plan_bytes": int(bytes_per_key * plan.n_entries(held)),
        "long_tokens": len(long_windows[0].plain_ids) if long_windows else 0,
    }
    result = heads.dataset({}).merge(judged).assign_attrs(attrs)
    result["windowed"] = (("layer", "kv_head"), plan.windowed)
    return CACHE.describe(result)


def _quizzes(windows: Sequence[Pair], use: str, n_keys: int, settings: Settings) -> list[Quiz]:
    """Make a quiz of each window that has room for one, for "ranking", "choosing" or "judging"."""
    wordings = RANKING_WORDINGS if use in ("ranking", "choosing") else JUDGING_WORDINGS
    n_facts = _N_LONG_FACTS if use == "judging longer" else _N_FACTS
    seed = f"{settings.seed} {use}"
    quizzes = [
        make_quiz(window, wordings, n_facts, n_keys, settings.first, seed) for window in windows
    ]
    return [quiz for quiz in quizzes if quiz]


def _sizes_that_fit(cfg: ModelConfig, windows: Sequence[Pair], settings: Settings) -> list[int]:
    """Return the window sizes beyond which every text has room for a fact, or refuse the job."""
    if (settings.context or 0) > cfg.n_ctx:
        warn(f"The context of {cfg.model_name} is {cfg.n_ctx:,} tokens, not {settings.context:,}.")
    choosing, judging = split_windows(windows)
    uses = {"ranking": choosing, "choosing": choosing, "judging": judging}
    given = sorted(set(settings.window))
    sizes = [
        size
        for size in given
        if all(len(_quizzes(some, use, size, settings)) == len(some) for use, some in uses.items())
    ]
    length = len(windows[0].plain_ids)
    if not sizes:
        raise DoesNotFit(
            f"Texts of {length} tokens have no room for a fact between the first {settings.first} "
            f"tokens and a window of {given[0]}. Give a larger n_tokens (--window-tokens), such as "
            f"{2 * (given[0] + settings.first) + 64}, or a smaller window."
        )
    if sizes != given and "window" in settings.model_fields_set:
        too_large = " and ".join(str(size) for size in given if size not in sizes)
        warn(f"Texts of {length} tokens are too short for a window of {too_large}. It is left out.")
    return sizes


def _need(cfg: ModelConfig, windows: Sequence[Pair]) -> Need:
    """Return the need of whichever step takes the most memory."""
    _, judging = split_windows(windows)
    needs = [
        gradient_need(cfg, "Ranking the KV heads", len(windows[0].plain_ids)),
        pass_need(cfg, judging, cfg.n_layers, CACHES_AT_ONCE, unembeds=True, whole=False),
    ]
    if long_windows := evidence.joined(judging, cfg.n_ctx):
        needs.append(pass_need(cfg, long_windows, cfg.n_layers, 2, unembeds=True, whole=False))
    return max(needs, key=lambda need: need.working)


def _plan(job: Job) -> list[Task]:
    settings: Settings = job.settings
    windows, attrs = job.text_windows(N_WINDOWS)
    windows = windows[: settings.limit]
    _sizes_that_fit(job.cfg, windows, settings)

    def compute(model: Model, chunk: list[Pair]) -> xr.Dataset:
        return _planned(model, chunk, settings).assign_attrs(attrs)

    cost = 24 * len(windows) * len(windows[0].plain_ids) * job.cfg.n_layers
    return [replace(job.task(compute, _need(job.cfg, windows), cost, windows), chunk_size=None)]


_HEADS = "layer kv_head"
_OF_HEADS = [
    Variable("importance", _HEADS, "fall in KL due to the head's whole cache", units="nats"),
    Variable("place", _HEADS, "place in the order in which heads are windowed", -1),
    Variable("keys_held", "layer", "keys that a head's whole cache holds of the context"),
]

CACHE = Analysis(
    name="cache",
    question=Question.CACHE,
    topic="KV cache",
    variables=[
        *_OF_HEADS,
        Variable("windowed", _HEADS, "whether the plan windows the head"),
        *evidence.VARIABLES,
        Variable(
            "context_share", "condition", "size, as a share of the whole cache of the context"
        ),
    ],
    ignores={"layers", "controls", "arm"},
    settings=Settings,
    study_keys=("window_tokens",),
    requires=(Part.KV_HEADS, Part.KV_CACHE),
    needs_alignment=False,
    plan=_plan,
)
