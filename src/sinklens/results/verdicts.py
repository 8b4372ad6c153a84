"""The claims of Shi et al. 2025, each judged by a stated rule. The rules are sinklens's own."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from math import nan, sqrt

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import false_discovery_control

from sinklens.results.paired import compare_conditions, sign_test
from sinklens.results.statistics import mean_interval, pooled

_LITTLE = 0.5
_AFFINE = sqrt(0.1)
_MOST_OF_THE_EFFECT = 0.5
# The smaller of the two gains that the paper reports for Qwen2.5-Math on MATH-500.
_CLAIMED_GAIN = 0.02
_LEVEL = 0.05
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Evidence:
    verdict: str = "undecided"
    mean: float = nan
    ci_low: float = nan
    ci_high: float = nan
    controls: str = ""
    note: str = ""


def judge_claims(*results: xr.Dataset) -> pd.DataFrame:
    """A row per claim: its `figure`, interval and controls, and "holds", "fails" or "undecided".

    A claim whose analysis is not among `results` is undecided, with NaN for its figure.
    """
    rows = [
        {"claim": claim, "figure": figure, **asdict(judge(results)), "rule": rule}
        for claim, figure, rule, judge in _CLAIMS
    ]
    return pd.DataFrame(rows)


def _little_attention(results: Sequence[xr.Dataset]) -> Evidence:
    attention = _find(results, "attention")
    if attention is None or not attention["uniform_filler_mass"].any():
        return _missing("attention, with a filler")
    uniform = attention["uniform_filler_mass"]

    def ratio(mass: xr.DataArray, even: xr.DataArray) -> xr.Dataset:
        even = even.mean("layer")
        return mean_interval(mass.mean(("layer", "head")) / even, even)

    excess = attention["filler_mass"] - uniform
    q_values = false_discovery_control(sign_test(excess).values.ravel())
    above = (q_values < _LEVEL) & (excess.median("prompt").values.ravel() > 0)
    first = ratio(attention["filler_mass"].isel(layer=[0]), uniform.isel(layer=[0]))
    note = (
        f"In layer {attention['layer'].values[0]} alone: {_text(first)}. Heads above uniform, at a "
        f"false discovery rate of {_LEVEL:.0%}: {above.sum()} of {above.size}."
    )
    controls = _controls(attention, "filler_mass", lambda mass: ratio(mass, uniform))
    return _against(ratio(attention["filler_mass"], uniform), _LITTLE, False, controls, note)


def _affine(results: Sequence[xr.Dataset]) -> Evidence:
    shift = _find(
        results, "displacement", lambda each: "plain" in each["baseline"] and 0 in each["layer"]
    )
    if shift is None:
        return _missing("displacement of layer 0, against the plain run")
    first = shift.sel(layer=0)
    controls = _controls(first, "affine_error", lambda error: mean_interval(error.mean("head")))
    error = mean_interval(first["affine_error_by_baseline"].sel(baseline="plain").mean("head"))
    note = "Against the position control the error is 0 by construction: what is left is position."
    return _against(error, _AFFINE, False, controls, note)


def _activations(results: Sequence[xr.Dataset]) -> Evidence:
    mlp = _find(results, "mlp", lambda each: 0 in each["layer"])
    if mlp is None:
        return _missing("mlp, in layer 0")
    changes = {name: _changes(mlp.sel(layer=[0]), name) for name in ("near_zero", "l1", "l2")}
    zeros, l1, l2 = (each.loc["filled"] for each in changes.values())
    rises = [(-zeros.ci_high, -zeros.ci_low), (l1.ci_low, l1.ci_high), (l2.ci_low, l2.ci_high)]
    verdict = _verdict(
        holds=all(low > _ROUNDING for low, _ in rises),
        fails=any(high <= _ROUNDING for _, high in rises),
    )
    note = f"Mean size: {_text(l1, '+')}; root mean square: {_text(l2, '+')}. Tokens: {mlp.token_scope}."
    return _evidence(verdict, zeros, _others(changes["near_zero"], "filled"), note)


def _first_layer(results: Sequence[xr.Dataset]) -> Evidence:
    def suits(swap: xr.Dataset) -> bool:
        whole = set(swap.dims) <= {"prompt", "site", "layer"} and 0 in swap["layer"]
        alone = (swap.source, swap.layers_patched) == ("donor", "one at a time")
        return (
            whole and alone and "kv" in np.atleast_1d(swap["site"] if "site" in swap else swap.site)
        )

    swap = _find(results, "filler_patching", suits)
    if swap is None:
        return _missing("patching of the filler's keys and values")
    by_layer = pooled(swap.sel(site="kv") if "site" in swap.dims else swap, "projection")
    later, controls = by_layer.drop_sel(layer=0), ""
    if later["mean"].notnull().any():
        best = int(later["mean"].idxmax())
        controls = f"strongest later layer ({best}): {_text(later.sel(layer=best))}"
    note = f"The effect is that of this filler against {swap.donor}, on {swap.sizes['prompt']} prompts."
    return _against(by_layer.sel(layer=0), _MOST_OF_THE_EFFECT, True, controls, note)


def _answers(condition: str) -> Callable[[Sequence[xr.Dataset]], Evidence]:
    def judge(results: Sequence[xr.Dataset]) -> Evidence:
        def having(variable: str) -> Callable[[xr.Dataset], bool]:
            return lambda each: (
                condition in each["condition"] and bool(each[variable].notnull().any())
            )

        aside = ""
        if (outputs := _find(results, "outputs", having("answer_logprob"))) is not None:
            change = _changes(outputs, "answer_logprob").loc[condition]
            aside = f" The gold answer's log-probability changes by {_text(change, '+')} nats."
        if (behaviour := _find(results, "behaviour", having("accuracy"))) is None:
            return _missing("behaviour, on prompts with answers", aside)
        changes = _changes(behaviour, "accuracy")
        own, plain = changes.loc[condition], behaviour["accuracy"].sel(condition="plain").mean()
        verdict = _verdict(own.p_value < _LEVEL and own.ci_low > 0, own.ci_high < _CLAIMED_GAIN)
        note = (
            f"Plain accuracy {plain.item():.1%}; exact p = {own.p_value:.2g}. {own.n_prompts:.0f} "
            f"prompts could show a change of {100 * own.detectable:.0f} points or more.{aside}"
        )
        return _evidence(verdict, own, _others(changes, condition), note)

    return judge


def _find(
    results: Sequence[xr.Dataset], analysis: str, suits: Callable[[xr.Dataset], bool] = bool
) -> xr.Dataset | None:
    found = (each for each in results if each.attrs.get("analysis") == analysis and suits(each))
    return next(found, None)


def _missing(what: str, aside: str = "") -> Evidence:
    return Evidence(note=f"Not measured: it needs {what}.{aside}")


def _verdict(holds: bool | np.bool_, fails: bool | np.bool_) -> str:
    return "holds" if holds else "fails" if fails else "undecided"


def _against(summary: xr.Dataset, limit: float, above: bool, controls: str, note: str) -> Evidence:
    over, under = bool(summary["ci_low"] > limit), bool(summary["ci_high"] < limit)
    verdict = _verdict(over, under) if above else _verdict(under, over)
    return _evidence(verdict, summary, controls, note)


def _evidence(verdict: str, summary: xr.Dataset | pd.Series, controls: str, note: str) -> Evidence:
    return Evidence(verdict, *_interval(summary), controls, note)


def _interval(summary: xr.Dataset | pd.Series) -> tuple[float, float, float]:
    return float(summary["mean"]), float(summary["ci_low"]), float(summary["ci_high"])


def _text(summary: xr.Dataset | pd.Series, sign: str = "") -> str:
    mean, low, high = (f"{value:{sign}.2g}" for value in _interval(summary))
    return mean if "nan" in low else f"{mean} [{low}, {high}]"


def _changes(result: xr.Dataset, variable: str) -> pd.DataFrame:
    return compare_conditions(result, variable).set_index("condition")


def _others(changes: pd.DataFrame, condition: str) -> str:
    rows = changes.drop(index=condition).iterrows()
    return "; ".join(f"{_label(name)}: {_text(row, '+')}" for name, row in rows)


def _controls(
    result: xr.Dataset, name: str, summarise: Callable[[xr.DataArray], xr.Dataset]
) -> str:
    """The position control is left out: it hides the filler, so these are constants in it."""
    controls = result["control"].values.tolist() if "control" in result.dims else []
    return "; ".join(
        f"{_label(each)}: {_text(summarise(result[f'control_{name}'].sel(control=each)))}"
        for each in controls
        if each != "position"
    )


def _label(condition: object) -> str:
    return {"filled": "filler", "arm": "ARM"}.get(str(condition), str(condition).replace("_", " "))


_ACCURACY_RULE = (
    f"Holds if the interval is above 0 and the exact test gives p < {_LEVEL}; fails if it is below "
    f"the paper's gain of {_CLAIMED_GAIN}."
)
_CLAIMS = (
    (
        "The filler gets little attention",
        "filler mass over uniform, in the layers measured",
        f"Holds if the interval is below {_LITTLE}; fails if above.",
        _little_attention,
    ),
    (
        "The first layer's change is affine",
        "affine error in layer 0, against the plain run",
        f"Holds if the interval is below {_AFFINE:.2f}, where scale and bias miss a tenth of the "
        "squared displacement; fails if above.",
        _affine,
    ),
    (
        "Near-zero activations fall and norms rise",
        "change in the near-zero share of the first MLP",
        "Holds if the intervals of that share and of both norms lie on the claimed side of 0; "
        "fails if one of them has nothing on that side.",
        _activations,
    ),
    (
        "The effect enters at the first layer",
        "projection when layer 0's keys and values at the filler are swapped",
        f"Holds if the interval is above {_MOST_OF_THE_EFFECT}; fails if below.",
        _first_layer,
    ),
    ("Answers improve", "change in accuracy with the filler", _ACCURACY_RULE, _answers("filled")),
    ("ARM does the same", "change in accuracy with ARM", _ACCURACY_RULE, _answers("arm")),
)
