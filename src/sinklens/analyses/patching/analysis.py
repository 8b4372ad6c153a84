"""Patching in a study. It costs far more per prompt than the shared pass, so it takes fewer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import xarray as xr
from pydantic import Field, NonNegativeInt, PositiveInt

from sinklens.analyses.base.declaration import Analysis, ResultSpec
from sinklens.analyses.base.settings import AnalysisSettings, Unkeyed
from sinklens.analyses.base.tasks import Job, Results, Task
from sinklens.analyses.patching.aligned import Alignment
from sinklens.analyses.patching.experiment import NEEDS_A_FILLER, can_score_answers, prompt_digest
from sinklens.analyses.patching.filler import (
    ABLATIONS,
    FILLER_KV_HEADS,
    FILLER_PATCHING,
    FILLER_SEGMENTS,
    HIDING,
    TRANSPLANT,
    check_donors,
    filler_axes,
    hide_filler,
    neighbours,
    patch_filler,
)
from sinklens.analyses.patching.heads import HEAD_PATCHING, METHODS, patch_heads
from sinklens.analyses.patching.sets import HEAD_SET, TOP_HEADS, patch_top_heads
from sinklens.engine.sizing import patching_need
from sinklens.errors import SinklensError, check_choice, warn
from sinklens.models.model import Model
from sinklens.models.parts import Part, missing_part, require
from sinklens.prompts.fillers import Filler, filler_named, other_than
from sinklens.prompts.pairs import Pair


class Settings(AnalysisSettings):
    limit: Unkeyed[PositiveInt] = 8
    site: str = "z"
    method: str = "exact"
    direction: str = "plain_to_filled"
    confirm: NonNegativeInt = 0
    n_random: NonNegativeInt = 3
    sizes: tuple[PositiveInt, ...] | None = Field(None, min_length=1)
    donor: str | None = None
    filler_sites: tuple[str, ...] = ("resid", "kv")
    segments: NonNegativeInt = 3
    # These three only add results.
    top_heads: Unkeyed[bool] = True
    kv_heads: Unkeyed[bool] = False
    hide: Unkeyed[bool] = False
    # The function's name and its file's digest are part of the identity, and its folder is not.
    metric: Unkeyed[str | None] = None
    batch_size: Unkeyed[PositiveInt | None] = None


class _Planner:
    """Makes the tasks of one study's patching, which share their prompts and their metrics."""

    def __init__(self, job: Job) -> None:
        self.job, self.cfg = job, job.cfg
        self.settings: Settings = job.settings
        self.pairs = job.pairs[: self.settings.limit]
        self.n_layers = len(job.layers or range(self.cfg.n_layers))
        # The top heads are scored on as many further prompts.
        all_used = job.pairs[: 2 * self.settings.limit]
        self.n_tokens = max(len(pair.filled_ids) for pair in all_used)
        answers = can_score_answers(self.cfg.n_ctx, all_used)
        self.options: dict[str, Any] = {"answers": answers, "batch_size": self.settings.batch_size}
        self.decided_by: dict[str, Any] = {"answers scored": answers}
        if metric := self.settings.metric:
            self.options["metric"], digests = job.load_function(metric)
            self.decided_by |= digests | {"patching.metric": metric.rpartition(":")[2]}

    def task(
        self, spec: ResultSpec, compute: Callable[..., xr.Dataset], n_patches: int | float
    ) -> Task:
        """Make the task of one result, in chunks of one prompt."""
        sites = [self.settings.site, *self.settings.filler_sites]
        need = patching_need(self.cfg, self.n_tokens, sites, False, self.settings.batch_size)
        # On average, a patch takes the tokens after the filler through half of the blocks.
        n_after = sum(len(pair.question + pair.answer_inputs) for pair in self.pairs)
        cost = n_patches * n_after * self.cfg.n_layers / 2
        compute = partial(compute, layers=self.job.layers, **self.options)
        task = self.job.task(
            compute, need, cost, self.pairs, result=spec.name, decided_by=self.decided_by
        )
        return replace(task, chunk_size=1)

    def heads(self) -> Task:
        settings = self.settings
        Alignment(settings.site, settings.direction)
        check_choice("method", settings.method, METHODS)
        method = settings.model_dump(include={"site", "method", "direction", "confirm"})
        compute = partial(patch_heads, **method)
        if settings.method == "exact":
            return self.task(HEAD_PATCHING, compute, self.n_layers * self.cfg.n_heads)
        # Which estimates to confirm is decided over all the prompts, so they share a chunk.
        return replace(
            self.task(HEAD_PATCHING, compute, n_patches=30),
            chunk_size=None if settings.confirm else self.job.chunk_size,
            need=patching_need(self.cfg, self.n_tokens, [settings.site], gradients=True),
        )

    def top_heads(self, heads: Task) -> list[Task]:
        """Score the heads that some prompts ranked on as many others, if there are any."""
        pairs, sizes, n_random = self.job.pairs, self.settings.sizes, self.settings.n_random
        n_ranking = min(self.settings.limit, len(pairs) // 2)
        seen = {prompt_digest(pair) for pair in pairs[:n_ranking]}
        unseen = [pair for pair in pairs[n_ranking:] if prompt_digest(pair) not in seen]

        def compute(model: Model, chunk: list[Pair], _: object, earlier: Results) -> Results:
            ranking = earlier[HEAD_PATCHING.name].isel(prompt=slice(n_ranking))
            ranking = ranking.assign_attrs(model=model.cfg.model_name)
            together = patch_top_heads(
                model, chunk, ranking, sizes=sizes, n_random=n_random, **self.options
            )
            return {TOP_HEADS.name: together}

        if not (scoring := unseen[:n_ranking]):
            return []
        n_sizes = len(sizes) if sizes else 15
        task = self.task(TOP_HEADS, patch_top_heads, n_patches=n_sizes * (1 + n_random))
        return [replace(task, compute=compute, pairs=scoring, chunk_size=None, after=heads)]

    def filler_sites(self) -> list[Task]:
        sites = list(self.settings.filler_sites)
        if "kv" in sites and (obstacle := missing_part(self.job.checkpoint, [Part.KEYS])):
            if "filler_sites" in self.settings.model_fields_set:
                require(self.job.checkpoint, [Part.KEYS], "patching of keys")
            warn(f"Skipping patching of keys for {self.cfg.model_name}: {obstacle}.")
            sites = ["resid", "v"]
        return [self._of_filler(FILLER_PATCHING, self.pairs, len(sites), sites)] if sites else []

    def filler_segments(self) -> list[Task]:
        """Every prompt gets as many segments, whichever prompts the run has now or later."""
        n_segments = self.settings.segments
        if self.job.filler.n_tokens is not None:
            n_segments = min(n_segments, self.job.filler.n_tokens)
        pairs = [pair for pair in self.pairs if len(pair.fillers["filled"]) >= n_segments]
        if len(pairs) < len(self.pairs):
            warn(
                f"The filler of {len(self.pairs) - len(pairs)} prompts has fewer than "
                f"{n_segments} tokens, so they are left out where it is patched by segment."
            )
        if n_segments < 2 or not pairs:
            return []
        return [self._of_filler(FILLER_SEGMENTS, pairs, n_segments, "resid", segments=n_segments)]

    def filler_kv_heads(self) -> Task:
        return self._of_filler(FILLER_KV_HEADS, self.pairs, 1, "kv", heads="each")

    def _of_filler(
        self,
        spec: ResultSpec,
        pairs: Sequence[Pair],
        n_per_layer: int,
        site: str | Sequence[str],
        heads: str | None = None,
        segments: int | None = None,
    ) -> Task:
        filler_axes(self.cfg, pairs, site, self.job.layers, heads, segments)
        donor = self._donor()
        if isinstance(donor, list):
            check_donors(pairs, [donor[pair.index] for pair in pairs])

        def compute(model: Model, chunk: list[Pair], **options: Any) -> xr.Dataset:
            donors = [donor[pair.index] for pair in chunk] if isinstance(donor, list) else donor
            return patch_filler(
                model, chunk, donors, site, heads=heads, segments=segments, **options
            )

        return replace(self.task(spec, compute, 1.6 * self.n_layers * n_per_layer), pairs=pairs)

    def _donor(self) -> Filler | str | list[Pair]:
        donor = self.settings.donor
        if donor is None:
            return other_than(self.job.filler, self.pairs[0].tokenizer)
        if donor == TRANSPLANT:
            return neighbours(self.job.pairs)
        if donor in ABLATIONS:
            return donor
        return filler_named(donor, self.job.filler.seed + 1, [*ABLATIONS, TRANSPLANT])


def _plan(job: Job) -> list[Task]:
    if not job.pairs[0].fillers["filled"]:
        raise SinklensError(NEEDS_A_FILLER)
    planner = _Planner(job)
    heads = planner.heads()
    tasks = [heads, *planner.filler_sites(), *planner.filler_segments()]
    if planner.settings.kv_heads:
        tasks.append(planner.filler_kv_heads())
    if planner.settings.hide:
        tasks.append(planner.task(HIDING, hide_filler, planner.n_layers * job.cfg.n_heads))
    if planner.settings.top_heads:
        tasks += planner.top_heads(heads)
    return tasks


PATCHING = Analysis(
    **vars(HEAD_PATCHING),
    settings=Settings,
    plan=_plan,
    further_results=[
        TOP_HEADS,
        HEAD_SET,
        FILLER_PATCHING,
        FILLER_SEGMENTS,
        FILLER_KV_HEADS,
        HIDING,
    ],
)
