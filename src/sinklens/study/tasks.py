"""The tasks that a study's analyses need."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sinklens.analysis.attention import Attention
from sinklens.analysis.census.heads import classify_heads
from sinklens.analysis.census.relations import score_relations
from sinklens.analysis.displacement import Displacement
from sinklens.analysis.measurement import N_EXAMPLES, Measurement
from sinklens.models.blocks import Model
from sinklens.models.passes import run_pass
from sinklens.prompts.pairs import Pair
from sinklens.prompts.relations import Relation
from sinklens.study.patching import patching_tasks
from sinklens.study.settings import Study
from sinklens.study.task import Results, Task


def plan_tasks(study: Study, cfg: Any, pairs: list[Pair], relations: list[Relation]) -> list[Task]:
    tasks = []
    if shared := [name for name in study.analyses if name in _MEASUREMENTS]:
        compute = partial(_shared_pass, study, shared)
        tasks.append(Task("pass", shared, pairs, study.chunk_size, compute))
    if "census" in study.analyses:
        results = ["census", "relations", *["responses"] * ("attention" in shared)]
        tasks.append(Task("census", results, [], 1, partial(_census, study, relations)))
    if "patching" in study.analyses:
        tasks += patching_tasks(study, cfg, pairs)
    return tasks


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
