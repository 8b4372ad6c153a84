"""A plan for precision: each scheme's cost, and the modules to skip.

The first third of the windows set the static scales and rank the modules. Every cost is measured on
the others.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import cache, partial

import numpy as np
import xarray as xr
from jaxtyping import Float
from pydantic import Field, NonNegativeInt, PositiveInt

from sinklens.analyses.audit.survey import FEWEST_QUERIES
from sinklens.analyses.base.conditions import Condition
from sinklens.analyses.base.declaration import Analysis
from sinklens.analyses.base.inputs import check_windows, prompt_labels, provenance
from sinklens.analyses.base.interventions.quantize import Quantize
from sinklens.analyses.base.peaks import input_peaks
from sinklens.analyses.base.settings import AnalysisSettings, Unkeyed
from sinklens.analyses.base.tasks import Job, Task
from sinklens.analyses.loss import losses_under
from sinklens.analyses.precision import causes, float16
from sinklens.analyses.precision.sensitivity import JOB, sensitivities
from sinklens.engine.sizing import gradient_need, pass_need
from sinklens.errors import DoesNotFit, SinklensError
from sinklens.models.config import ModelConfig
from sinklens.models.hooked.streaming import reserve
from sinklens.models.memory import Need
from sinklens.models.model import Model, linears_of
from sinklens.models.parts import Part, missing_part
from sinklens.progress import showing, stages, steps
from sinklens.prompts.pairs import Pair
from sinklens.prompts.windows import split_windows
from sinklens.results.builder import ResultBuilder
from sinklens.results.schemes import OF_MODULES, SCHEMES, SINK_SCHEME
from sinklens.results.variables import Question, Variable

N_WINDOWS = 9
CONDITIONS = ("plain", "rounded", "planned", "random", "sinks_exact", "first_exact")
_N_DRAWS = 2
# About so many passes find a plan. It sets only the pace of the progress bar.
_N_TRIALS = 12


class Settings(AnalysisSettings):
    """These are the arguments of `plan_precision`."""

    limit: Unkeyed[PositiveInt | None] = None
    tolerance: float = Field(0.05, ge=0, allow_inf_nan=False)
    first: PositiveInt = 4
    seed: NonNegativeInt = 0


def plan_precision(
    model: Model,
    windows: Iterable[Pair],
    *,
    tolerance: int | float = 0.05,
    first: int = 4,
    seed: int = 0,
    progress: bool = False,
) -> xr.Dataset:
    """Find what rounding to 8 bits costs, which modules cause it, and which to leave exact.

    `peak` is each module's largest input, `sensitivity` its estimated cost under each scheme, and
    `skipped` the plan. `loss` is measured by scheme and condition. `write_plan` writes the recipes
    for llm-compressor.

    Args:
        model, progress: As for `measure_attention`.
        windows: Two or more of what `make_windows` gives. Nine are enough for a first plan.
        tolerance: The nats that a scheme may add to the loss, once its modules are skipped.
        first: How many first tokens to keep exact, in a second trial of each rounded KV cache.
        seed: For the modules that are skipped at random, as a control.
    """
    settings = Settings.checked(tolerance=tolerance, first=first, seed=seed)
    checked = check_windows(model, windows)
    with showing(PRECISION.name, len(checked), progress):
        return _planned(model, checked, settings)


def _planned(model: Model, windows: Sequence[Pair], settings: Settings) -> xr.Dataset:
    cfg = model.cfg
    if obstacle := Quantize("int8").obstacle(model):
        raise SinklensError(f"Precision cannot be planned for {cfg.model_name}: {obstacle}.")
    _check_windows(windows)
    reserve(model, _need(cfg, windows))
    # Edits find a window by its index, which windows of several texts may share.
    labelled = zip(windows, prompt_labels(windows), strict=True)
    windows = [replace(window, index=label) for window, label in labelled]
    calibrating, judging = split_windows(windows)
    modules, why_no_kv = linears_of(model), missing_part(model, [Part.KV_CACHE])
    result = ResultBuilder(
        _VARIABLES,
        prompt=[window.index for window in judging],
        scheme=[name for name in SCHEMES if name in OF_MODULES or not why_no_kv],
        condition=CONDITIONS,
        module=[module.name for module in modules],
    )
    result.put("module_layer", [module.layer for module in modules])
    result.put("module_path", np.array([module.path for module in modules], object))
    result.put("n_weights", [module.n_weights for module in modules])

    with stages(1, 3, 1, 4, 22, 3) as next_stage:
        plain = _losses(model, judging, None)
        next_stage()
        is_sink, neurons = causes.find_sinks(model, windows, settings.seed)
        next_stage()
        peaks = input_peaks(model, calibrating)
        peaks = causes.describe_peaks(peaks, calibrating, is_sink[: len(calibrating)])
        largest = peaks["peak"].to_series().to_dict()
        roundings = {name: Quantize(**asdict(SCHEMES[name]), peaks=largest) for name in SCHEMES}
        sinks_exact = replace(
            roundings[SINK_SCHEME],
            peaks=peaks["peak_without_sinks"].to_series().to_dict(),
            exact_tokens={
                window.index: np.flatnonzero(of_window).tolist()
                for window, of_window in zip(windows, is_sink, strict=True)
            },
        )

        next_stage()
        estimated = [*(roundings[name] for name in OF_MODULES), sinks_exact]
        *by_scheme, without_sinks = sensitivities(model, calibrating, estimated)
        result.put("sensitivity_without_sinks", without_sinks)
        ranked = dict(zip(OF_MODULES, by_scheme, strict=True))

        next_stage()
        names = result.axes["scheme"]
        for name in steps(names, [_N_TRIALS if name == SINK_SCHEME else 2 for name in names]):
            scheme, put_loss = str(name), partial(result.put, "loss", scheme=name)
            put_loss(plain, condition="plain")
            if scheme in ranked:
                result.put("sensitivity", ranked[scheme], scheme=scheme)
                skipped, by_condition = _skip_modules(
                    model, judging, roundings[scheme], ranked[scheme], plain, settings
                )
                result.put("skipped", skipped, scheme=scheme)
            else:
                first_exact = replace(roundings[scheme], keep_first=settings.first)
                by_condition = {
                    "rounded": _losses(model, judging, roundings[scheme]),
                    "first_exact": _losses(model, judging, first_exact),
                }
            if scheme == SINK_SCHEME and is_sink.any():
                by_condition["sinks_exact"] = _losses(model, judging, sinks_exact)
            for condition, losses in by_condition.items():
                put_loss(losses, condition=condition)

        next_stage()
        in_float16 = float16.float16_peaks(model, calibrating)

    attrs = provenance(model, windows) | {
        "architecture": cfg.original_architecture,
        "tolerance": settings.tolerance,
        "first_tokens": settings.first,
        "seed": settings.seed,
        "calibration_windows": len(calibrating),
        "n_sink_tokens": int(is_sink.sum()),
        "unrounded": ", ".join(getattr(cfg, "unreached_matrices", ())),
        "why_no_kv": why_no_kv or "",
    }
    parts: list[xr.Dataset] = [result.dataset({}), peaks, neurons, in_float16]
    planned = xr.merge(parts, combine_attrs="no_conflicts").assign_attrs(attrs)
    for name in ("skipped", "peak_is_sink"):
        planned[name] = planned[name].astype(bool)
    return PRECISION.describe(planned)


def _losses(
    model: Model, windows: Sequence[Pair], rounding: Quantize | None
) -> Float[np.ndarray, " window"]:
    interventions = [rounding] if rounding else []
    return losses_under(model, windows, [Condition("tried", interventions=interventions)])[:, 0]


def _skip_modules(
    model: Model,
    windows: Sequence[Pair],
    rounding: Quantize,
    sensitivity: Float[np.ndarray, " module"],
    plain: Float[np.ndarray, " window"],
    settings: Settings,
) -> tuple[np.ndarray, dict[str, Float[np.ndarray, " window"]]]:
    """Find by bisection how few of the most sensitive modules must be skipped.

    Returns which they are, and the losses with none, those or as many random ones skipped.
    """
    names = np.array([module.name for module in linears_of(model)])
    groups: dict[str, list[str]] = {}
    for name in names[np.argsort(-sensitivity, kind="stable")].tolist():
        groups.setdefault(_fused_name(name), []).append(name)
    in_order = list(groups.values())

    def first_groups(n_groups: int) -> tuple[str, ...]:
        return tuple(name for group in in_order[:n_groups] for name in group)

    @cache
    def losses_without(skip: tuple[str, ...]) -> Float[np.ndarray, " window"]:
        if len(skip) == len(names):
            return plain
        losses = _losses(model, windows, replace(rounding, skip=skip))
        next_trial()
        return losses

    def passes(n_groups: int) -> bool:
        added = losses_without(first_groups(n_groups)) - plain
        return bool(added.mean() <= settings.tolerance)

    with stages(*[1] * _N_TRIALS) as next_trial:
        # A few modules are usually enough, so a bound is first found from below.
        low, high = 0, 0
        while not passes(high):
            low, high = high + 1, min(max(4 * high, 2), len(in_order))
        skip = first_groups(bisect_left(range(high), True, lo=low, key=passes))
        by_condition = {"rounded": losses_without(()), "planned": losses_without(skip)}
        if skip:
            generator = np.random.default_rng(settings.seed)
            draws = [generator.choice(names, len(skip), replace=False) for _ in range(_N_DRAWS)]
            by_condition["random"] = np.mean(
                [losses_without(tuple(draw)) for draw in draws], axis=0
            )
    return np.isin(names, skip), by_condition


def _fused_name(name: str) -> str:
    """Name the matrix that vLLM makes of this module and others. It skips all of them or none."""
    return re.sub(r"\.(gate|up)_proj$", ".gate_up", re.sub(r"\.[qkv]_proj$", ".qkv", name))


def _check_windows(windows: Sequence[Pair]) -> None:
    split_windows(windows)
    if (length := len(windows[0].plain_ids)) < (least := FEWEST_QUERIES + 8):
        raise DoesNotFit(
            f"Finding the sinks takes windows of {least} tokens or more, and these have {length}. "
            "Give a larger n_tokens (--window-tokens)."
        )


def _need(cfg: ModelConfig, windows: Sequence[Pair]) -> Need:
    """Return the need of whichever step takes the most memory, with room for a rounded matrix."""
    needs = [
        gradient_need(cfg, JOB, len(windows[0].plain_ids)),
        pass_need(cfg, windows, cfg.n_layers, 1, unembeds=True, whole=False),
    ]
    need = max(needs, key=lambda need: need.working)
    return replace(need, working=need.working + 3 * 4 * cfg.d_model * cfg.d_mlp)


def _plan(job: Job) -> list[Task]:
    settings: Settings = job.settings
    windows, attrs = job.text_windows(N_WINDOWS)
    windows = windows[: settings.limit]
    _check_windows(windows)

    def compute(model: Model, chunk: list[Pair]) -> xr.Dataset:
        return _planned(model, chunk, settings).assign_attrs(attrs)

    cost = 24 * len(windows) * len(windows[0].plain_ids) * job.cfg.n_layers
    return [replace(job.task(compute, _need(job.cfg, windows), cost, windows), chunk_size=None)]


_VARIABLES = [
    Variable("loss", "prompt scheme condition", "loss", units="nats"),
    Variable("sensitivity", "scheme module", "estimated cost of rounding it alone", units="nats"),
    Variable(
        "sensitivity_without_sinks",
        "module",
        f"the same for {SINK_SCHEME}, with the sinks' tokens exact and out of the scale",
        units="nats",
    ),
    Variable("skipped", "scheme module", "whether the plan leaves it exact", 0),
    Variable("module_layer", "module", "its layer", -1),
    Variable("module_path", "module", "its name within the layer", ""),
    Variable("n_weights", "module", "its number of weights", -1),
]

PRECISION = Analysis(
    name="precision",
    question=Question.PRECISION,
    topic="Precision",
    variables=[*_VARIABLES, *causes.VARIABLES, *float16.VARIABLES],
    ignores={"layers", "controls", "arm"},
    settings=Settings,
    study_keys=("window_tokens",),
    requires=(Part.LINEARS,),
    needs_alignment=False,
    plan=_plan,
)
