"""The claims of Shi et al. 2025, each judged by a stated rule. The rules are sinklens's own.

Three readings of their attention profile follow the claims. Readers say these, and the paper does
not, so they are marked and are left out of any count of its claims.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isnan, sqrt

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import false_discovery_control

from sinklens.errors import SinklensError
from sinklens.prompts.reasoning import REASONING
from sinklens.results.experiment import Experiment, experiment_of
from sinklens.results.findings import filler
from sinklens.results.findings.accuracy import guessing
from sinklens.results.findings.finding import Control, Estimate, Finding, Unit, is_built_in
from sinklens.results.lookup import Given, is_result_of, unpacked
from sinklens.results.means import is_defined
from sinklens.results.noise import (
    GAIN,
    compare_accuracy,
    flips_in_words,
    floor_or_ceiling,
    one_letter_warning,
)
from sinklens.results.paired import LEVEL, compare_conditions, paired_summary, sign_test
from sinklens.results.profile import (
    Reading,
    edge_ratio,
    filler_over_uniform,
    first_layer,
    spread_ratio,
)
from sinklens.results.statistics import mean_interval, pooled, share_interval
from sinklens.results.upgrade import as_current
from sinklens.results.wording import condition_label, count, number, p_value, percent, quote, signed

_LITTLE = 0.5
_AFFINE = sqrt(0.1)
_MOST_OF_THE_EFFECT = 0.5
_GATHERS, _FLATTER = 1.1, 0.9
_MOST_CUT_OFF = 0.5
_ROUNDING = 1e-6
# With fewer, even the whole range of the values is not a 95% interval.
_FEWEST_PROMPTS = 6
_GRID = ("filler", "place", "length")
_MEANINGFUL = ("prose", "the question", REASONING)
_EVIDENCE = {
    "attention": "attention",
    "displacement": "displacement",
    "mlp": "mlp-activations",
    "filler_patching": "patching-the-filler",
    "behaviour": "behaviour",
    "choices": "multiple-choice",
    "sweep": "sweep",
}


@dataclass(frozen=True)
class _Claim:
    """Its `judge` takes the results and the finding as yet unmeasured, and fills that in.

    `chart` is the name of its figure, where that does not open the section with its evidence.
    """

    key: str
    statement: str
    measure: str
    unit: Unit
    rule: str
    judge: Callable[[Sequence[xr.Dataset], Finding], Finding]
    chart: str = ""


def judge_claims(*results: Given) -> pd.DataFrame:
    """A row per claim: its `figure`, interval and controls, and its `verdict`.

    That is "holds", "fails", "undecided" or "does not apply". A claim whose analysis is not among
    `results` is undecided, with NaN for its figure. The paper's six claims come first. The rows
    with `is_reading` are what readers see in its attention profile, and no claims of the paper.
    """
    return pd.DataFrame(
        {
            "claim": claim.question,
            "figure": claim.measure,
            "verdict": claim.verdict or "undecided",
            **vars(claim.estimate),
            "controls": "; ".join(
                f"{control.name}: {control.estimate.in_words(claim.unit)}"
                for control in claim.controls
            ),
            "note": claim.note,
            "rule": claim.rule,
            "experiment": claim.experiment.describe() if claim.verdict else "",
            "is_reading": is_reading(claim),
        }
        for claim in claims_of(unpacked(results))
    )


def is_reading(claim: Finding) -> bool:
    """Whether this row is a reading of the paper's figure, and not one of its claims."""
    return any(claim.key == reading.key for reading in _READINGS)


def claims_of(results: Iterable[xr.Dataset]) -> list[Finding]:
    """Return a finding for every claim and reading. One that was not measured has no verdict."""
    # The claims are about meaningless tokens, which reasoning is not.
    current = [
        as_current(result)
        for result in results
        if result.attrs.get("filler_tokens") != 0 and result.attrs.get("filler") != REASONING
    ]
    for result in current:
        if lost := [
            name
            for name in ("prompt", "layer", "head", "condition")
            if name in result.coords and name not in result.dims
        ]:
            raise SinklensError(
                f"A result has lost its {lost[0]} dimension. Select with a list: .sel(layer=[0])."
            )
    found = []
    for claim in (*_CLAIMS, *_READINGS):
        unmeasured = Finding(
            key=claim.key,
            question=claim.statement,
            experiment=Experiment(),
            evidence="verdicts",
            measure=claim.measure,
            unit=claim.unit,
            rule=claim.rule,
        )
        judged = claim.judge(current, unmeasured)
        if judged.verdict and claim.chart:
            judged = replace(judged, evidence=f"{judged.evidence}&figure={claim.chart}")
        found.append(judged)
    return found


def _little_attention(results: Sequence[xr.Dataset], claim: Finding) -> Finding:
    attention = _find(results, "attention")
    if attention is None or not (attention["uniform_filler_mass"] > 0).any():
        return _needs(claim, "attention, with a filler")
    excess = attention["filler_mass"] - attention["uniform_filler_mass"]
    excess = excess.dropna("layer", how="all")
    q_values = false_discovery_control(sign_test(excess).values.ravel())
    above = (q_values < LEVEL) & (excess.median("prompt").values.ravel() > 0)
    note = (
        f"Heads above uniform, at a false discovery rate of {LEVEL:.0%}: {above.sum()} of "
        f"{above.size}."
    )
    if (layer := first_layer(attention)) is not None and attention.sizes["layer"] > 1:
        first = filler_over_uniform(attention.sel(layer=[layer]))
        note = f"In layer {layer} alone: {quote(first)}. {note}"
        claim = replace(claim, remark=f"{number(float(first['mean']))} in layer {layer} alone")
    overall = filler_over_uniform(attention)
    controls = _reading_controls(attention, filler_over_uniform)
    return _judged(claim, attention, _below(_LITTLE, overall), overall, controls, note)


def _profile_reading(
    variable: str,
    reading: Reading,
    decide: Callable[[xr.Dataset], str],
    results: Sequence[xr.Dataset],
    claim: Finding,
) -> Finding:
    """Judge a reading in the layer that the figure shows, with the other layers beside it."""
    attention = _find(results, "attention", lambda result: first_layer(result) is not None)
    if attention is None:
        return _needs(claim, "attention in the first layer, with a filler")
    if variable not in attention:
        return _needs(claim, "a new run of attention, since this result does not have the measure")
    layer = first_layer(attention)
    first = attention.sel(layer=[layer])
    if not is_defined(first, variable):
        return _needs(claim, "more of the question's tokens than that layer sees in these prompts")
    ratio, controls = reading(first, None), _reading_controls(first, reading)
    note = f"That is layer {layer}."
    beside = [f"{control.name}: {number(control.estimate.mean)}" for control in controls[:1]]
    if attention.sizes["layer"] > 1:
        overall = reading(attention, None)
        note += f" Over all layers measured: {quote(overall)}."
        beside.append(f"all layers: {number(float(overall['mean']))}")
    claim = replace(claim, remark="; ".join(beside))
    return _judged(claim, attention, decide(ratio), ratio, controls, note)


def _reading_controls(attention: xr.Dataset, reading: Reading) -> list[Control]:
    """Return a reading under each built-in control, with the position shift and prose first."""
    names = attention["control"].values.tolist() if "control" in attention.dims else []
    if reading is filler_over_uniform:
        # The position shift hides the filler, which so gets no attention by construction.
        names = [name for name in names if name != "position"]
    names.sort(key=lambda name: (name != "position", name != "prose"))
    return [
        Control(condition_label(name), Estimate.of(reading(attention, name)))
        for name in filter(is_built_in, names)
    ]


def _affine(results: Sequence[xr.Dataset], claim: Finding) -> Finding:
    shift = _find(
        results, "displacement", lambda shift: "plain" in shift["baseline"] and 0 in shift["layer"]
    )
    if shift is None:
        return _needs(claim, "displacement of layer 0 against the plain run, with a filler")
    first = shift.sel(layer=0)
    controls = _filler_controls(
        first, "affine_error", lambda error: mean_interval(error.mean("head"))
    )
    note = "Against the position control the error is 0 by construction: what is left is position."
    if controls and shift.attrs["baseline"] != "plain":
        controls = ()
        note += " The controls are not comparable: they were measured against the position control."
    error = mean_interval(first["affine_error_by_baseline"].sel(baseline="plain").mean("head"))
    return _judged(claim, shift, _below(_AFFINE, error), error, controls, note)


def _activations(results: Sequence[xr.Dataset], claim: Finding) -> Finding:
    mlp = _find(results, "mlp", lambda mlp: 0 in mlp["layer"])
    if mlp is None:
        return _needs(claim, "mlp in layer 0, with a filler")
    changes = {name: _changes(mlp.sel(layer=[0]), name) for name in ("near_zero", "l1", "l2")}
    zeros, l1, l2 = (by_condition.loc["filled"] for by_condition in changes.values())
    if "first_mlp" in mlp.attrs:
        note = "This model's first MLP never sees attention, so no filler can change it."
        return replace(_judged(claim, mlp, "", zeros), verdict="does not apply", note=note)
    rises = {
        "the near-zero share does not fall": (-zeros.ci_high, -zeros.ci_low),
        "the mean size does not rise": (l1.ci_low, l1.ci_high),
        "the root mean square does not rise": (l2.ci_low, l2.ci_high),
    }
    failed = [part for part, (_, high) in rises.items() if high <= _ROUNDING]
    verdict = _decide(all(low > _ROUNDING for low, _ in rises.values()), bool(failed))
    norms = f"Mean size: {quote(l1, signed)}; root mean square: {quote(l2, signed)}."
    reason = f"{', '.join(failed).capitalize()}. " if failed else ""
    note = f"{reason}{norms} Tokens: {mlp.token_scope}."
    controls = _other_conditions(changes["near_zero"], "filled")
    return _judged(replace(claim, remark=", ".join(failed)), mlp, verdict, zeros, controls, note)


def _first_layer(results: Sequence[xr.Dataset], claim: Finding) -> Finding:
    def suits(swap: xr.Dataset) -> bool:
        whole = set(swap.dims) <= {"prompt", "site", "layer"} and 0 in swap["layer"]
        alone = (swap.source, swap.layers_patched) == ("donor", "one at a time")
        return (
            whole and alone and "kv" in np.atleast_1d(swap.coords.get("site", swap.attrs["site"]))
        )

    swap = _find(results, "filler_patching", suits)
    if swap is None:
        return _needs(claim, "a swap of the filler's keys and values with a donor filler's")
    by_layer = pooled(swap.sel(site="kv") if "site" in swap.dims else swap, "projection")
    first, later = by_layer.sel(layer=0), by_layer.drop_sel(layer=0)
    controls = []
    if later["mean"].notnull().any():
        best = int(later["mean"].idxmax())
        strongest = Estimate.of(later.sel(layer=best))
        controls.append(Control(f"strongest later layer ({best})", strongest))
    note = f"This filler against {swap.donor}, on {swap.sizes['prompt']} prompts."
    return _judged(claim, swap, _above(_MOST_OF_THE_EFFECT, first), first, controls, note)


def _answers_improve(results: Sequence[xr.Dataset], claim: Finding) -> Finding:
    """Take the first test that decides, or else the first that was run.

    Generations and multiple choice come first, since they are the paper's own kinds of test.
    """
    tests = (partial(_answers, "filled"), _short_answers, _swept_answers)
    judged = [test(results, claim) for test in tests]
    measured = [finding for finding in judged if finding.verdict]
    decided = [finding for finding in measured if finding.verdict != "undecided"]
    return (decided or measured or judged)[0]


def _short_answers(results: Sequence[xr.Dataset], claim: Finding) -> Finding:
    """Give the verdict on whether the filler helps, so that the two never disagree."""
    found = {name: _find(results, name) for name in ("answers", "protocol")}
    given = {name: result for name, result in found.items() if result is not None}
    for helps in filler.findings(given):
        if helps.key == "helps" and helps.experiment.has_meaningless_filler:
            return replace(
                helps,
                key=claim.key,
                question=claim.question,
                verdict=_decide(helps.verdict == "yes", helps.verdict == "no"),
                measure=helps.measure or claim.measure,
                unit=claim.unit,
                note=f"Short answers. {helps.note}",
                rule=_SHORT_ANSWER_RULE,
                is_headline=False,
            )
    return claim


def _swept_answers(results: Sequence[xr.Dataset], claim: Finding) -> Finding:
    """Judge a sweep by its best meaningless filler, allowing for the number tried."""
    sweep = _find(results, "sweep")
    if sweep is None:
        return claim
    variables = [name for name in ("accuracy_change", "correct_change") if is_defined(sweep, name)]
    tried = []
    for variable in variables:
        changes = sweep[variable].isel(revision=-1, missing_dims="ignore")
        changes = changes.expand_dims([dim for dim in _GRID if dim not in changes.dims])
        cells = paired_summary(changes, of_shares=True).to_dataframe().reset_index()
        cells = cells[(cells["length"] > 0) & ~cells["filler"].isin(_MEANINGFUL)]
        tried.append(cells.dropna(subset="mean").assign(variable=variable))
    if not any(map(len, tried)):
        return claim
    cells = pd.concat(tried, ignore_index=True)
    is_clear = cells["p_value"] * len(cells) < LEVEL
    gains = cells[is_clear & (cells["ci_low"] > 0)]
    best = (gains if len(gains) else cells).sort_values("mean").iloc[-1]
    verdict = _decide(len(gains) > 0, bool((is_clear & (cells["ci_high"] < 0)).all()))
    note = f"A sweep. Exact {p_value(best['p_value'])}."
    if best["variable"] == "correct_change":
        note = f"Multiple choice. {note}{one_letter_warning(sweep)}"
    remark = f"the best of {count(len(cells), 'test')}" if len(cells) > 1 else ""
    claim = replace(claim, rule=_SWEEP_RULE, remark=remark)
    name = f"{count(int(best['length']), 'token')} of {best['filler']}"
    experiment = replace(experiment_of(sweep), filler=name, place=best["place"])
    return replace(_judged(claim, sweep, verdict, best, note=note), experiment=experiment)


def _answers(condition: str, results: Sequence[xr.Dataset], claim: Finding) -> Finding:
    def having(variable: str) -> Callable[[xr.Dataset], bool]:
        return lambda result: condition in result["condition"] and is_defined(result, variable)

    aside = ""
    if (outputs := _find(results, "outputs", having("answer_logprob"))) is not None:
        change = _changes(outputs, "answer_logprob").loc[condition]
        aside = f" The gold answer's log-probability changes by {quote(change, signed)} nats."
    generated = _find(results, "behaviour", having("accuracy"))
    chosen = _find(results, "choices", having("correct"))
    # Generations are the paper's own test, unless they cannot decide it.
    if generated is not None and (chosen is None or not _doubt(generated, condition)):
        chosen = generated
    if chosen is None:
        tests = "behaviour or choices" if condition == "arm" else "behaviour, choices or protocol"
        return _needs(claim, f"accuracy from {tests}, on prompts with answers", aside)
    changes = compare_accuracy(chosen).set_index("condition")
    own, doubt = changes.loc[condition], _doubt(chosen, condition)
    verdict = _decide(own.p_value < LEVEL and own.ci_low > 0, own.ci_high < GAIN)
    reach = f"could show a change of {number(100 * own.detectable)} points or more"
    kind = "" if chosen is generated else "Multiple choice. "
    note = (
        f"{kind}Exact {p_value(own.p_value)}. Plain accuracy is "
        f"{percent(_accuracy(chosen).sel(condition='plain').mean().item())}. It flips "
        f"{flips_in_words(own)}. These {own.n_prompts:.0f} prompts "
        f"{reach if own.detectable < 1 else 'are too few'}; a gain of 2 points would need "
        f"{own.prompts_needed:,.0f}.{one_letter_warning(chosen)}{doubt}{aside}"
    )
    controls = _other_conditions(changes, condition)
    return _judged(claim, chosen, "undecided" if doubt else verdict, own, controls, note)


def _accuracy(result: xr.Dataset) -> xr.DataArray:
    return result["accuracy" if "accuracy" in result else "correct"]


def _doubt(result: xr.Dataset, condition: str) -> str:
    """Return why these answers cannot tell whether the condition helps, if they cannot."""
    if "finished" in result and (cut_off := 1 - result["finished"].mean().item()) > _MOST_CUT_OFF:
        return f" The token limit cut off {cut_off:.0%} of the generations."
    plain, other = (_accuracy(result).sel(condition=run, drop=True) for run in ("plain", condition))
    if "finished" not in result:
        chance = guessing(result)
        if not any(share_interval(run)["ci_low"] > chance for run in (plain, other)):
            return " Neither run does clearly better than guessing, which is a floor."
    return f" {floor_or_ceiling(plain, [other])}".rstrip()


def _find(
    results: Sequence[xr.Dataset], analysis: str, suits: Callable[[xr.Dataset], bool] = bool
) -> xr.Dataset | None:
    found = (result for result in results if is_result_of(result, analysis) and suits(result))
    return next(found, None)


def _needs(claim: Finding, analysis: str, aside: str = "") -> Finding:
    return replace(claim, note=f"Not measured: it needs {analysis}.{aside}")


def _decide(holds: bool | xr.DataArray, fails: bool | xr.DataArray) -> str:
    return "holds" if holds else "fails" if fails else "undecided"


def _below(limit: float, figure: xr.Dataset) -> str:
    return _decide(figure["ci_high"] < limit, figure["ci_low"] > limit)


def _above(limit: float, figure: xr.Dataset) -> str:
    return _decide(figure["ci_low"] > limit, figure["ci_high"] < limit)


def _judged(
    claim: Finding,
    result: xr.Dataset,
    verdict: str,
    figure: xr.Dataset | pd.Series,
    controls: Iterable[Control] = (),
    note: str = "",
) -> Finding:
    """Return the claim with its figure, and its verdict if there are enough prompts for one."""
    estimate = Estimate.of(figure)
    if figure["n_prompts"] < _FEWEST_PROMPTS:
        verdict, note = "undecided", f"A verdict needs {_FEWEST_PROMPTS} prompts. {note}"
    return replace(
        claim,
        experiment=experiment_of(result),
        evidence=_EVIDENCE[result.attrs["analysis"]],
        verdict="" if isnan(estimate.mean) else verdict,
        estimate=estimate,
        count=int(figure["n_prompts"]),
        controls=tuple(controls),
        note=note,
    )


def _changes(result: xr.Dataset, variable: str) -> pd.DataFrame:
    return compare_conditions(result, variable).set_index("condition")


def _other_conditions(changes: pd.DataFrame, condition: str) -> list[Control]:
    rows = changes[changes.index.map(is_built_in)].drop(index=condition).iterrows()
    return [Control(condition_label(str(name)), Estimate.of(row)) for name, row in rows]


def _filler_controls(
    result: xr.Dataset, variable: str, summarise: Callable[[xr.DataArray], xr.Dataset]
) -> tuple[Control, ...]:
    """Return the controls but position, which hides the filler and so makes these constants."""
    names = result["control"].values.tolist() if "control" in result.dims else []
    return tuple(
        Control(
            condition_label(name),
            Estimate.of(summarise(result[f"control_{variable}"].sel(control=name))),
        )
        for name in names
        if is_built_in(name) and name != "position"
    )


_ACCURACY_RULE = (
    f"Holds if the interval is above 0 and the exact test gives p < {LEVEL}; fails if it is below "
    f"the paper's gain of {100 * GAIN:g} points. Undecided if most generations were cut off, "
    "or at a floor or a ceiling: 2% right or less, no better than guessing, or 98% or more."
)
_SHORT_ANSWER_RULE = (
    f"Holds if some filler gains by the exact test, at p < {LEVEL} over the number tried; fails if "
    f"every interval is below the paper's gain of {100 * GAIN:g} points. Undecided at a floor or a "
    f"ceiling, or on fewer than {filler.FEWEST_PROMPTS} prompts."
)
_SWEEP_RULE = (
    f"Holds if some filler gains by the exact test, at p < {LEVEL} over the number tried; fails if "
    "every one loses by that test. A sweep keeps only changes, so with none it cannot rule out a "
    "floor or a ceiling."
)
_CLAIMS = (
    _Claim(
        "claim_little_attention",
        "The filler gets little attention",
        "filler mass over uniform, in the layers measured",
        Unit.NUMBER,
        f"Holds if the interval is below {_LITTLE}; fails if above.",
        _little_attention,
        "filler-mass-by-layer",
    ),
    _Claim(
        "claim_affine",
        "The first layer's change is affine",
        "affine error in layer 0, against the plain run",
        Unit.NUMBER,
        f"Holds if the interval is below {_AFFINE:.2f}, where scale and bias miss a tenth of the "
        "squared displacement; fails if above.",
        _affine,
        "affine-error-by-layer",
    ),
    _Claim(
        "claim_activations",
        "Near-zero activations fall and norms rise",
        "change in the near-zero share of the first MLP",
        Unit.CHANGE,
        "Holds if the intervals of that share and of both norms lie on the claimed side of 0; "
        "fails if one of them has nothing on that side.",
        _activations,
    ),
    _Claim(
        "claim_first_layer",
        "The effect enters at the first layer",
        "projection when layer 0's keys and values at the filler are swapped",
        Unit.NUMBER,
        f"Holds if the interval is above {_MOST_OF_THE_EFFECT}; fails if below.",
        _first_layer,
    ),
    _Claim(
        "claim_answers",
        "Answers improve",
        "change in accuracy with the filler",
        Unit.SHARE_CHANGE,
        _ACCURACY_RULE,
        _answers_improve,
    ),
    _Claim(
        "claim_arm",
        "ARM does the same",
        "change in accuracy with ARM",
        Unit.SHARE_CHANGE,
        _ACCURACY_RULE,
        partial(_answers, "arm"),
    ),
)
_READINGS = (
    _Claim(
        "reading_avoids",
        "Reading of the figure: attention avoids the filler",
        "filler mass over uniform, in the first layer",
        Unit.NUMBER,
        f"Holds if the interval is below {_LITTLE}; fails if above.",
        partial(_profile_reading, "filler_mass", filler_over_uniform, partial(_below, _LITTLE)),
        "filler-mass-by-layer",
    ),
    _Claim(
        "reading_edges",
        "Reading of the figure: attention gathers at the filler's edges",
        "attention at the edges, filled over plain, in the first layer",
        Unit.NUMBER,
        f"Holds if the interval is above {_GATHERS}, a rise of a tenth; fails if below.",
        partial(_profile_reading, "edge_change", edge_ratio, partial(_above, _GATHERS)),
        "the-filler-s-edges-by-layer",
    ),
    _Claim(
        "reading_flattens",
        "Reading of the figure: the filler flattens the profile",
        "the profile's spread, filled over plain, in the first layer",
        Unit.NUMBER,
        f"Holds if the interval is below {_FLATTER}, a fall of a tenth; fails if above.",
        partial(_profile_reading, "spread_log_ratio", spread_ratio, partial(_below, _FLATTER)),
        "flattening-by-layer",
    ),
)
