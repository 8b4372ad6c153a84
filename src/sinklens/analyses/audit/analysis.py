"""The audit: a survey of the sinks, their neurons, and then the ablations."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import xarray as xr
from pydantic import Field, NonNegativeInt, PositiveInt

from sinklens.analyses.audit.ablations import SINK_ABLATIONS, ablate
from sinklens.analyses.audit.survey import (
    FEWEST_QUERIES,
    SURVEY_VARIABLES,
    survey_sinks,
)
from sinklens.analyses.base.declaration import Analysis, ResultSpec
from sinklens.analyses.base.inputs import as_list, check_windows, warn_if_processed
from sinklens.analyses.base.measurement import Setup
from sinklens.analyses.base.settings import AnalysisSettings, Unkeyed
from sinklens.analyses.base.tasks import Job, Results, Task
from sinklens.analyses.trace.analysis import N_NEURONS, TRACE, trace_need, traced
from sinklens.engine.sizing import pass_need
from sinklens.errors import DoesNotFit, Undefined
from sinklens.models.config import ModelConfig
from sinklens.models.model import Model
from sinklens.models.parts import missing_part
from sinklens.progress import showing, stages
from sinklens.prompts.pairs import Pair
from sinklens.prompts.windows import with_tokens
from sinklens.results.sink_audit import LEARNED, LEAST_SHARE, has_sink, main_sink, sink_shares
from sinklens.results.variables import Question

_N_CONDITIONS, _N_WATCHED = 17, 6
# The first token sees no other, so a few are enough to tell where its norm stands out.
_N_TRACED_TOKENS = 16
_OF_ABLATIONS = {"window", "first"}

SINK_NEURONS = ResultSpec(
    name="sink_neurons",
    question=Question.SINKS,
    topic="Sink audit",
    ignores={"layers", "controls", "arm", *_OF_ABLATIONS},
)


class Settings(AnalysisSettings):
    """`window` is the sliding window's size, and `first` the numbers of first tokens to keep."""

    limit: Unkeyed[PositiveInt | None] = None
    window: PositiveInt = 32
    first: tuple[PositiveInt, ...] = Field((1, 2, 4, 8), min_length=1)
    seed: NonNegativeInt = 0


def audit_sinks(
    model: Model,
    windows: Iterable[Pair],
    *,
    window: int = 32,
    first: int | Iterable[int] = (1, 2, 4, 8),
    seed: int = 0,
    progress: bool = False,
) -> dict[str, xr.Dataset]:
    """Find a model's sinks, what makes them and what breaks without them.

    The results come by name, as `load_run` gives those of `sinklens run audit`. "audit" is the
    survey. A model with a sink also gets "sink_ablations", and "sink_neurons" if that sink is the
    first token and its MLPs can be traced.

    Args:
        model, progress: As for `measure_attention`.
        windows: What `make_windows` gives. Intervals need about 6.
        window: The size of the sliding window that is tried on all heads.
        first: The numbers of first tokens that are tried beside that window.
        seed: For the controls.
    """
    settings = Settings.checked(window=window, first=as_list(first), seed=seed)
    checked = check_windows(model, windows)
    _check_length(checked, settings)
    with showing(AUDIT.name, len(checked), progress), stages(1, _N_CONDITIONS) as next_stage:
        survey = _surveyed(model, checked, settings)
        results = {AUDIT.name: survey}
        with suppress(Undefined):
            results |= first_token_neurons(model, checked[0], survey, settings.seed)
        next_stage()
        return results | _ablations(model, checked, survey, settings)


def _check_length(windows: Sequence[Pair], settings: Settings) -> None:
    length = len(windows[0].plain_ids)
    if length < (least := max(settings.window + max(settings.first) + 8, FEWEST_QUERIES + 16)):
        raise DoesNotFit(
            f"The audit needs windows of {least} tokens or more, and these have {length}. Give a "
            "longer text or a larger n_tokens (--window-tokens)."
        )


def _surveyed(model: Model, windows: Sequence[Pair], settings: Settings) -> xr.Dataset:
    warn_if_processed(model, "its values and its residual stream")
    return AUDIT.describe(survey_sinks(model, windows, settings.seed))


def _ablations(
    model: Model, windows: Sequence[Pair], survey: xr.Dataset, settings: Settings
) -> Results:
    # Without a sink there is nothing to take away, and the survey says so.
    if not has_sink(survey):
        return {}
    first = sorted(set(settings.first))
    return {SINK_ABLATIONS.name: ablate(model, windows, survey, settings.window, first)}


def first_token_neurons(model: Model, window: Pair, survey: xr.Dataset, seed: int) -> Results:
    """Trace the sink at the first token to its neurons. A model with no sink gives no result."""
    if not has_sink(survey):
        return {}
    if main_sink(survey) == LEARNED:
        raise Undefined("A learned sink is a weight of its head, which no neuron makes.")
    if sink_shares(survey)[0] < LEAST_SHARE:
        raise Undefined("Only a sink at the first token is traced to neurons.")
    if reason := missing_part(model, TRACE.requires):
        raise Undefined(f"The sink cannot be traced to neurons: {reason}.")
    trace = traced(Setup(model, [_start_of(window)]), _n_neurons(model.cfg), seed)
    of_first_token = [name for name, values in trace.items() if set(values.dims) <= {"rank"}]
    return {SINK_NEURONS.name: SINK_NEURONS.describe(trace[of_first_token])}


def _n_neurons(cfg: ModelConfig) -> int:
    return min(N_NEURONS, cfg.d_mlp // 2)


def _start_of(window: Pair) -> Pair:
    return with_tokens(window, window.plain_ids[:_N_TRACED_TOKENS])


def _plan(job: Job) -> list[Task]:
    settings: Settings = job.settings
    cfg = job.cfg
    windows, attrs = job.text_windows(len(job.pairs))
    windows = windows[: settings.limit]
    _check_length(windows, settings)

    def marked(results: Results) -> Results:
        return {name: result.assign_attrs(attrs) for name, result in results.items()}

    def survey(model: Model, chunk: list[Pair]) -> xr.Dataset:
        return _surveyed(model, chunk, settings).assign_attrs(attrs)

    def neurons(model: Model, _: list[Pair], __: Sequence[str], surveyed: Results) -> Results:
        return marked(first_token_neurons(model, windows[0], surveyed["audit"], settings.seed))

    def ablations(model: Model, chunk: list[Pair], _: Sequence[str], surveyed: Results) -> Results:
        return marked(_ablations(model, chunk, surveyed["audit"], settings))

    cost = len(windows) * len(windows[0].plain_ids) * cfg.n_layers
    surveying = job.task(
        survey, pass_need(cfg, windows, cfg.n_layers, 1, False, False), cost, windows
    )
    need_of_trace = trace_need(cfg, [_start_of(windows[0])], _n_neurons(cfg))
    return [
        surveying,
        Task(
            [SINK_NEURONS.name],
            neurons,
            need_of_trace,
            cost=6 * _N_TRACED_TOKENS * cfg.n_layers,
            after=surveying,
            n_consulted=len(windows),
        ),
        Task(
            [SINK_ABLATIONS.name],
            ablations,
            pass_need(cfg, windows, cfg.n_layers, _N_WATCHED, unembeds=True, whole=False),
            cost=_N_CONDITIONS * cost,
            pairs=windows,
            # Each window is run many times, so progress is saved more often.
            chunk_size=max(job.chunk_size // 8, 1),
            after=surveying,
            n_consulted=len(windows),
        ),
    ]


AUDIT = Analysis(
    name="audit",
    question=Question.SINKS,
    topic="Sink audit",
    variables=SURVEY_VARIABLES,
    ignores={"layers", "controls", "arm", *_OF_ABLATIONS},
    settings=Settings,
    study_keys=("window_tokens",),
    method_version=2,
    needs_alignment=False,
    plan=_plan,
    further_results=[SINK_NEURONS, SINK_ABLATIONS],
)
