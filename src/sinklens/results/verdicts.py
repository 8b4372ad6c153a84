"""The claims of Shi et al. 2025, each judged by a stated rule. The rules are sinklens's own."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from math import sqrt

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import false_discovery_control

from sinklens.errors import SinklensError
from sinklens.results.evidence import (
    Evidence,
    against_limit,
    decide,
    evidence_of,
    not_measured,
    other_conditions,
    paired_changes,
    quoted,
    quoted_controls,
)
from sinklens.results.lookup import is_result_of
from sinklens.results.noise import (
    GAIN,
    compare_accuracy,
    flips_in_words,
    floor_or_ceiling,
    one_letter_warning,
)
from sinklens.results.paired import sign_test
from sinklens.results.statistics import mean_interval, pooled, share_interval
from sinklens.results.upgrade import as_current

_LITTLE = 0.5
_AFFINE = sqrt(0.1)
_MOST_OF_THE_EFFECT = 0.5
_MOST_CUT_OFF = 0.5
_LEVEL = 0.05
_ROUNDING = 1e-6


def judge_claims(*results: xr.Dataset) -> pd.DataFrame:
    """A row per claim: its `figure`, interval and controls, and its `verdict`.

    That is "holds", "fails", "undecided" or "does not apply". A claim whose analysis is not among
    `results` is undecided, with NaN for its figure.
    """
    results = tuple(
        as_current(result) for result in results if result.attrs.get("filler_tokens") != 0
    )
    for result in results:
        if lost := [
            name
            for name in ("prompt", "layer", "head", "condition")
            if name in result.coords and name not in result.dims
        ]:
            raise SinklensError(
                f"A result has lost its {lost[0]} dimension. Select with a list: .sel(layer=[0])."
            )
    rows = [
        {"claim": claim, "figure": figure, **asdict(judge(results)), "rule": rule}
        for claim, figure, rule, judge in _CLAIMS
    ]
    return pd.DataFrame(rows)


def _little_attention(results: Sequence[xr.Dataset]) -> Evidence:
    attention = _find(results, "attention")
    if attention is None or not attention["uniform_filler_mass"].any():
        return not_measured("attention, with a filler")
    uniform = attention["uniform_filler_mass"]

    def ratio(mass: xr.DataArray, even: xr.DataArray) -> xr.Dataset:
        even = even.mean("layer")
        return mean_interval(mass.mean(("layer", "head")) / even, even)

    excess = attention["filler_mass"] - uniform
    q_values = false_discovery_control(sign_test(excess).values.ravel())
    above = (q_values < _LEVEL) & (excess.median("prompt").values.ravel() > 0)
    first = ratio(attention["filler_mass"].isel(layer=[0]), uniform.isel(layer=[0]))
    note = (
        f"In layer {attention['layer'].values[0]} alone: {quoted(first)}. Heads above uniform, at "
        f"a false discovery rate of {_LEVEL:.0%}: {above.sum()} of {above.size}."
    )
    controls = quoted_controls(attention, "filler_mass", lambda mass: ratio(mass, uniform))
    return against_limit(ratio(attention["filler_mass"], uniform), _LITTLE, False, controls, note)


def _affine(results: Sequence[xr.Dataset]) -> Evidence:
    shift = _find(
        results, "displacement", lambda each: "plain" in each["baseline"] and 0 in each["layer"]
    )
    if shift is None:
        return not_measured("displacement of layer 0 against the plain run, with a filler")
    first = shift.sel(layer=0)
    controls = quoted_controls(
        first, "affine_error", lambda error: mean_interval(error.mean("head"))
    )
    if shift.attrs["baseline"] != "plain":
        controls = "not comparable: they were measured against the position control"
    error = mean_interval(first["affine_error_by_baseline"].sel(baseline="plain").mean("head"))
    note = "Against the position control the error is 0 by construction: what is left is position."
    return against_limit(error, _AFFINE, False, controls, note)


def _activations(results: Sequence[xr.Dataset]) -> Evidence:
    mlp = _find(results, "mlp", lambda each: 0 in each["layer"])
    if mlp is None:
        return not_measured("mlp in layer 0, with a filler")
    changes = {name: paired_changes(mlp.sel(layer=[0]), name) for name in ("near_zero", "l1", "l2")}
    zeros, l1, l2 = (each.loc["filled"] for each in changes.values())
    if "first_mlp" in mlp.attrs:
        note = "This model's first MLP never sees attention, so no filler can change it."
        return replace(evidence_of("", zeros, "", note), verdict="does not apply", note=note)
    rises = {
        "the near-zero share does not fall": (-zeros.ci_high, -zeros.ci_low),
        "the mean size does not rise": (l1.ci_low, l1.ci_high),
        "the root mean square does not rise": (l2.ci_low, l2.ci_high),
    }
    failed = [part for part, (_, high) in rises.items() if high <= _ROUNDING]
    verdict = decide(all(low > _ROUNDING for low, _ in rises.values()), bool(failed))
    norms = f"Mean size: {quoted(l1, '+')}; root mean square: {quoted(l2, '+')}."
    reason = f"{', '.join(failed).capitalize()}. " if failed else ""
    note = f"{reason}{norms} Tokens: {mlp.token_scope}."
    return evidence_of(verdict, zeros, other_conditions(changes["near_zero"], "filled"), note)


def _first_layer(results: Sequence[xr.Dataset]) -> Evidence:
    def suits(swap: xr.Dataset) -> bool:
        whole = set(swap.dims) <= {"prompt", "site", "layer"} and 0 in swap["layer"]
        alone = (swap.source, swap.layers_patched) == ("donor", "one at a time")
        return (
            whole and alone and "kv" in np.atleast_1d(swap.coords.get("site", swap.attrs["site"]))
        )

    swap = _find(results, "filler_patching", suits)
    if swap is None:
        return not_measured("a swap of the filler's keys and values with a donor filler's")
    by_layer = pooled(swap.sel(site="kv") if "site" in swap.dims else swap, "projection")
    later, controls = by_layer.drop_sel(layer=0), ""
    if later["mean"].notnull().any():
        best = int(later["mean"].idxmax())
        controls = f"strongest later layer ({best}): {quoted(later.sel(layer=best))}"
    note = f"This filler against {swap.donor}, on {swap.sizes['prompt']} prompts."
    return against_limit(by_layer.sel(layer=0), _MOST_OF_THE_EFFECT, True, controls, note)


def _answers(condition: str) -> Callable[[Sequence[xr.Dataset]], Evidence]:
    def judge(results: Sequence[xr.Dataset]) -> Evidence:
        def having(variable: str) -> Callable[[xr.Dataset], bool]:
            return lambda each: (
                condition in each["condition"] and bool(each[variable].notnull().any())
            )

        aside = ""
        if (outputs := _find(results, "outputs", having("answer_logprob"))) is not None:
            change = paired_changes(outputs, "answer_logprob").loc[condition]
            aside = f" The gold answer's log-probability changes by {quoted(change, '+')} nats."
        generated = _find(results, "behaviour", having("accuracy"))
        chosen = _find(results, "choices", having("correct"))
        # Generations are the paper's own test, unless they cannot decide it.
        if generated is not None and (chosen is None or not _doubt(generated, condition)):
            chosen = generated
        if chosen is None:
            return not_measured("behaviour or choices, on prompts with answers", aside)
        changes = compare_accuracy(chosen).set_index("condition")
        own, doubt = changes.loc[condition], _doubt(chosen, condition)
        verdict = decide(own.p_value < _LEVEL and own.ci_low > 0, own.ci_high < GAIN)
        reach = f"could show a change of {100 * own.detectable:.2g} points or more"
        kind = "Multiple choice. " * (chosen is not generated)
        note = (
            f"{kind}Exact p = {own.p_value:.2g}. Plain accuracy is "
            f"{_accuracy(chosen).sel(condition='plain').mean().item():.0%}. It flips "
            f"{flips_in_words(own)}. These {own.n_prompts:.0f} prompts "
            f"{reach if own.detectable < 1 else 'are too few'}; a gain of 2 points would need "
            f"{own.prompts_needed:,.0f}.{one_letter_warning(chosen)}{doubt}{aside}"
        )
        verdict = "undecided" if doubt else verdict
        in_points = 100 * changes[["mean", "ci_low", "ci_high"]]
        return evidence_of(verdict, own, other_conditions(in_points, condition, " points"), note)

    return judge


def _accuracy(result: xr.Dataset) -> xr.DataArray:
    return result["accuracy" if "accuracy" in result else "correct"]


def _doubt(result: xr.Dataset, condition: str) -> str:
    """Why these answers cannot tell whether the condition helps, if they cannot."""
    if "finished" in result and (cut_off := 1 - result["finished"].mean().item()) > _MOST_CUT_OFF:
        return f" The token limit cut off {cut_off:.0%} of the generations."
    plain, other = (_accuracy(result).sel(condition=run, drop=True) for run in ("plain", condition))
    if "finished" not in result:
        guessing = float((1 / result["choice_logprob"].count("choice")).mean())
        if not any(share_interval(run)["ci_low"] > guessing for run in (plain, other)):
            return " Neither run does clearly better than guessing, which is a floor."
    return f" {floor_or_ceiling(plain, [other])}".rstrip()


def _find(
    results: Sequence[xr.Dataset], analysis: str, suits: Callable[[xr.Dataset], bool] = bool
) -> xr.Dataset | None:
    found = (result for result in results if is_result_of(result, analysis) and suits(result))
    return next(found, None)


_ACCURACY_RULE = (
    f"Holds if the interval is above 0 and the exact test gives p < {_LEVEL}; fails if it is below "
    f"the paper's gain of {100 * GAIN:g} points. Undecided if most generations were cut off, "
    "or at a floor or a ceiling: 2% right or less, no better than guessing, or 98% or more."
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
