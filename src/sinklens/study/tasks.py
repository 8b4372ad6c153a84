"""The tasks that a study's analyses need."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sinklens.analysis.attention import Attention
from sinklens.analysis.census.circuits import census_need
from sinklens.analysis.census.heads import classify_heads
from sinklens.analysis.census.relations import score_relations
from sinklens.analysis.displacement import Displacement
from sinklens.analysis.inputs import check_layers
from sinklens.analysis.measurement import N_EXAMPLES, Measurement
from sinklens.models.batches import carried_bytes, pass_need
from sinklens.models.blocks import Model
from sinklens.models.memory import Budget
from sinklens.models.passes import run_pass
from sinklens.prompts.pairs import Pair
from sinklens.prompts.relations import Relation
from sinklens.study.patching import patching_tasks
from sinklens.study.settings import Study
from sinklens.study.task import Results, Task

# Chunks that share a sweep finish together, so this bounds what an interruption can lose.
_MOST_CHUNKS_AT_ONCE = 8


def plan_tasks(
    study: Study, cfg: Any, budget: Budget, pairs: list[Pair], relations: list[Relation]
) -> list[Task]:
    tasks = []
    if shared := [name for name in study.analyses if name in _MEASUREMENTS]:
        tasks.append(_pass_task(study, shared, cfg, budget, pairs))
    if "census" in study.analyses:
        results = ["census", "relations", *["responses"] * ("attention" in shared)]
        compute = partial(_census, study, relations)
        tasks.append(Task("census", results, [], 1, census_need(cfg), compute))
    if "patching" in study.analyses:
        tasks += patching_tasks(study, cfg, pairs)
    return tasks


def _pass_task(study: Study, names: list[str], cfg: Any, budget: Budget, pairs: list[Pair]) -> Task:
    n_conditions = len({"plain", "filled", study.baseline, *study.controls})
    need = pass_need(cfg, pairs, check_layers(cfg, study.layers)[-1] + 1, n_conditions)
    at_once = 1
    if budget.spare(need.resident) < 0:
        fitting = budget.spare(need.least) // carried_bytes(
            cfg, pairs[: study.chunk_size], n_conditions
        )
        at_once = min(max(fitting, 1), _MOST_CHUNKS_AT_ONCE)
    compute = partial(_shared_pass, study, names)
    return Task("pass", names, pairs, study.chunk_size, need, compute, chunks_at_once=at_once)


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
