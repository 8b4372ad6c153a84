"""The one task of all the analyses that watch the shared pass."""

from collections.abc import Sequence

from sinklens.analyses.base.conditions import Condition, any_runs_whole, prepared
from sinklens.analyses.base.inputs import check_layers
from sinklens.analyses.base.interventions.arm import Arm
from sinklens.analyses.base.measurement import N_EXAMPLES, Setup
from sinklens.analyses.base.measuring import Configured, measure_together
from sinklens.analyses.base.tasks import Results, Task
from sinklens.engine.sizing import carried_bytes, pass_need
from sinklens.models.checkpoints.checkpoint import Checkpoint
from sinklens.models.memory import Budget
from sinklens.models.model import Model
from sinklens.prompts.pairs import Pair, check_answer_fits
from sinklens.study.settings.study import Study

SHARED_PASS = "pass"
# Chunks that go through the layers together finish together, so this bounds what a kill can lose.
_MOST_CHUNKS_AT_ONCE = 8


def pass_task(
    study: Study,
    analyses: Sequence[Configured],
    controls: Sequence[Condition],
    arm: Arm | None,
    checkpoint: Checkpoint,
    budget: Budget,
    pairs: list[Pair],
) -> Task:
    cfg = checkpoint.cfg
    if all("arm" in analysis.ignores for analysis, _ in analyses):
        arm = None
    reads_output = any(
        getattr(analysis.measurement, flag, False)
        for analysis, _ in analyses
        for flag in ("reads_output", "reads_loss")
    )
    with_controls = prepared(checkpoint, pairs, controls)
    if reads_output:
        for pair in with_controls:
            check_answer_fits(cfg, pair)
    names = {"plain", "filled", study.baseline, *(control.name for control in controls)}
    n_conditions = len(names | {"arm"} if arm else names)
    n_layers = cfg.n_layers if reads_output else check_layers(cfg, study.layers)[-1] + 1
    runs_whole = arm is not None or any_runs_whole(controls)
    need = pass_need(cfg, with_controls, n_layers, n_conditions, reads_output, runs_whole)
    chunks_at_once = 1
    if budget.streams(need):
        per_chunk = carried_bytes(cfg, with_controls[: study.chunk_size], n_conditions)
        chunks_at_once = min(max(budget.spare(need.least) // per_chunk, 1), _MOST_CHUNKS_AT_ONCE)
    n_examples = min(N_EXAMPLES, study.chunk_size)

    def compute(model: Model, chunk: list[Pair], wanted: Sequence[str]) -> Results:
        n_shown = n_examples if chunk[0].index == pairs[0].index else 0
        setup = Setup(model, chunk, study.layers, controls, arm, n_shown)
        chosen = [
            (analysis, settings) for analysis, settings in analyses if analysis.name in wanted
        ]
        return measure_together(setup, chosen, study.chunk_size)

    n_tokens = sum(len(pair.plain_ids) for pair in pairs) * n_conditions
    return Task(
        [analysis.name for analysis, _ in analyses],
        compute,
        need,
        cost=n_tokens * n_layers * (0.8 + len(analyses) / 6),
        pairs=pairs,
        chunk_size=study.chunk_size,
        chunks_at_once=chunks_at_once,
        n_examples=n_examples,
        label=SHARED_PASS,
    )
