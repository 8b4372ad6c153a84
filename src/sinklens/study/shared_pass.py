"""The analyses of a study that share one pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sinklens.analysis.arm import Arm
from sinklens.analysis.attention import Attention
from sinklens.analysis.displacement import Displacement
from sinklens.analysis.inputs import check_layers
from sinklens.analysis.measurement import N_EXAMPLES, Measurement
from sinklens.analysis.mlp import MlpActivations
from sinklens.analysis.outputs import Outputs
from sinklens.analysis.sinks import Sinks
from sinklens.models.batches import carried_bytes, pass_need
from sinklens.models.blocks import Model
from sinklens.models.memory import Budget
from sinklens.models.passes import run_pass
from sinklens.prompts.pairs import Pair, check_answer_fits
from sinklens.study.settings import Study
from sinklens.study.task import Results, Task

# Chunks that share a sweep finish together, so this bounds what an interruption can lose.
_MOST_CHUNKS_AT_ONCE = 8
_RESULT_OF = {
    "attention": "attention",
    "displacement": "displacement",
    "sinks": "sinks",
    "mlp": "mlp",
    "behaviour": "outputs",
}


def arm_of(study: Study) -> Arm | None:
    wanted = study.arm.enabled and {"mlp", "behaviour"} & set(study.analyses)
    return Arm(**study.arm.model_dump(exclude={"enabled"})) if wanted else None


def pass_tasks(study: Study, cfg: Any, budget: Budget, pairs: list[Pair]) -> list[Task]:
    names = [_RESULT_OF[name] for name in study.analyses if name in _RESULT_OF]
    if not names:
        return []
    if arm := arm_of(study):
        check_layers(cfg, arm.layer)
    unembeds = "outputs" in names
    for pair in pairs if unembeds else ():
        check_answer_fits(cfg, pair)
    n_conditions = len({"plain", "filled", study.baseline, *study.controls}) + bool(arm)
    n_layers = cfg.n_layers if unembeds else check_layers(cfg, study.layers)[-1] + 1
    need = pass_need(cfg, pairs, n_layers, n_conditions, unembeds, whole=bool(arm))
    at_once = 1
    if budget.spare(need.resident) < 0:
        per_chunk = carried_bytes(cfg, pairs[: study.chunk_size], n_conditions)
        at_once = min(max(budget.spare(need.least) // per_chunk, 1), _MOST_CHUNKS_AT_ONCE)
    compute = partial(_measure, study, names)
    return [Task("pass", names, pairs, study.chunk_size, need, compute, chunks_at_once=at_once)]


def _measure(study: Study, names: list[str], model: Model, pairs: list[Pair]) -> Results:
    n_examples = min(N_EXAMPLES, study.chunk_size) if pairs[0].index == 0 else 0
    layers, controls, arm = study.layers, study.controls, arm_of(study)
    makers: dict[str, Callable[[], Measurement]] = {
        "attention": lambda: Attention(model, pairs, layers, controls, n_examples),
        "displacement": lambda: Displacement(
            model, pairs, layers, study.baseline, controls, n_examples
        ),
        "sinks": lambda: Sinks(model, pairs, layers, controls),
        "mlp": lambda: MlpActivations(model, pairs, layers, controls, arm, study.mlp.scope),
        "outputs": lambda: Outputs(model, pairs, controls, arm),
    }
    measurements = {name: makers[name]() for name in names}
    run_pass(model, pairs, list(measurements.values()), study.chunk_size, progress=True)
    return {name: measurement.dataset() for name, measurement in measurements.items()}
