"""The work that a study's analyses need, cut into fixed chunks of prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import xarray as xr

from sinklens.analysis.attention import Attention
from sinklens.analysis.census.heads import classify_heads
from sinklens.analysis.census.relations import score_relations
from sinklens.analysis.displacement import Displacement
from sinklens.analysis.measurement import N_EXAMPLES, Measurement
from sinklens.models.blocks import Model
from sinklens.models.passes import run_pass
from sinklens.prompts.pairs import Pair
from sinklens.prompts.relations import Relation
from sinklens.study.chunks import chunk_name
from sinklens.study.settings import Study

Results = dict[str, xr.Dataset]


@dataclass(frozen=True)
class Task:
    name: str
    results: Sequence[str]
    chunks: dict[str, list[Pair]]
    compute: Callable[[Model, list[Pair]], Results]


def plan_tasks(study: Study, pairs: list[Pair], relations: list[Relation]) -> list[Task]:
    tasks = []
    if shared := [name for name in study.analyses if name in _MEASUREMENTS]:
        chunks = _cut("pass", pairs, study.chunk_size)
        tasks.append(Task("pass", shared, chunks, partial(_shared_pass, study, shared)))
    if "census" in study.analyses:
        results = ["census", "relations", *["responses"] * ("attention" in shared)]
        chunks = {chunk_name("census", 0): []}
        tasks.append(Task("census", results, chunks, partial(_census, study, relations)))
    return tasks


def _cut(task: str, pairs: list[Pair], size: int) -> dict[str, list[Pair]]:
    starts = range(0, len(pairs), size)
    return {chunk_name(task, start // size): pairs[start : start + size] for start in starts}


_MEASUREMENTS: dict[str, Callable[[Study, Model, list[Pair], int], Measurement]] = {
    "attention": lambda study, model, pairs, n_examples: Attention(
        model, pairs, study.layers, study.controls, n_examples
    ),
    "displacement": lambda study, model, pairs, n_examples: Displacement(
        model, pairs, study.layers, study.baseline, study.controls, n_examples
    ),
}


def _shared_pass(study: Study, names: list[str], model: Model, pairs: list[Pair]) -> Results:
    n_examples = min(N_EXAMPLES, study.chunk_size) if pairs[0].index == 0 else 0
    measurements = {name: _MEASUREMENTS[name](study, model, pairs, n_examples) for name in names}
    run_pass(model, pairs, list(measurements.values()), study.chunk_size, progress=True)
    return {name: measurement.dataset() for name, measurement in measurements.items()}


def _census(study: Study, relations: list[Relation], model: Model, _: list[Pair]) -> Results:
    options = study.census.model_dump()
    return {
        "census": classify_heads(model, study.layers, progress=True),
        "relations": score_relations(model, relations, study.layers, **options, progress=True),
    }
