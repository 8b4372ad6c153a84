"""What low precision costs, which scheme to take, and whether the sink is to blame."""

from functools import partial

import numpy as np
import xarray as xr

from sinklens.results.experiment import experiment_of
from sinklens.results.findings.finding import Control, Estimate, Finding, Unit
from sinklens.results.lookup import Results
from sinklens.results.recipes import RECIPE_FILES, why_no_recipe
from sinklens.results.schemes import OF_MODULES, SCHEMES, SINK_SCHEME
from sinklens.results.sink_audit import MOST, first_tokens, perplexity_rises
from sinklens.results.wording import count, number, percent

FLOAT16_LIMIT = 65_504
LABELS = {
    "w8a8-static": "int8 with static scales",
    "w8a8-token": "int8 with a scale per token",
    "fp8": "float8",
    "kv8": "an 8-bit KV cache",
    "kv4": "a 4-bit KV cache",
}
"""Each scheme in words."""
_FEWEST_WINDOWS = 6


def findings(results: Results) -> list[Finding]:
    """Return the scheme to take, each one's cost, the sink's part in it, and float16's room."""
    if (plan := results.get("precision")) is None:
        return []
    costs = costs_of(plan)
    found = [_which_to_take(plan, costs)]
    found += [_cost(plan, costs.sel(scheme=scheme)) for scheme in OF_MODULES]
    if costs["n_skipped"].sel(scheme=SINK_SCHEME):
        found.append(_cause(plan, costs.sel(scheme=SINK_SCHEME)))
    found += [_kv_cache(plan, costs.sel(scheme=scheme)) for scheme in kv_schemes(plan)]
    if "float16_peak" in plan:
        found.append(_float16(plan))
    return found


def costs_of(plan: xr.Dataset) -> xr.Dataset:
    """Return the rises in perplexity by scheme and condition, with what each plan leaves exact."""
    skipped, n_weights = plan["skipped"].astype(bool), plan["n_weights"]
    return perplexity_rises(plan).assign(
        n_skipped=skipped.sum("module"),
        exact_share=(skipped * n_weights).sum("module") / n_weights.sum(),
    )


def kv_schemes(plan: xr.Dataset) -> list[str]:
    return [scheme for scheme in plan["scheme"].values.tolist() if scheme not in OF_MODULES]


def _about(plan: xr.Dataset) -> partial[Finding]:
    """Return `Finding`, with what the findings of a plan share filled in."""
    return partial(
        Finding,
        experiment=experiment_of(plan),
        evidence="precision",
        unit=Unit.SHARE,
        count=plan.sizes["prompt"],
        is_headline=True,
    )


def _rise(cost: xr.Dataset, condition: str) -> Estimate:
    return Estimate.of(cost.sel(condition=condition))


def _tolerated_rise(plan: xr.Dataset) -> float:
    return float(np.expm1(plan.attrs["tolerance"]))


def _what_is_skipped(plan: xr.Dataset, cost: xr.Dataset) -> str:
    if not (n_skipped := int(cost["n_skipped"])):
        return "Nothing needs skipping."
    return (
        f"The plan skips {n_skipped:,} of {count(plan.sizes['module'], 'module')}, so "
        f"{percent(float(cost['exact_share']))} of the linear weights stay in high precision."
    )


def _which_to_take(plan: xr.Dataset, costs: xr.Dataset) -> Finding:
    """Choose the scheme that leaves least exact, and on a tie static scales, cheaper to serve."""
    shares = costs["exact_share"].to_series()
    best, second, *_ = sorted(
        OF_MODULES, key=lambda scheme: (shares[scheme], SCHEMES[scheme].scale != "static")
    )
    finding = partial(
        _about(plan), key="precision_scheme", question="Which 8-bit scheme should it take?"
    )
    tolerance = f"the tolerance of {percent(_tolerated_rise(plan))}"
    caveats = "Plain rounding to the nearest level is simulated, and no cleverer method."
    if left_out := plan.attrs["unrounded"]:
        caveats += f" These were not rounded, and their cost is unknown: {left_out}."
    if plan.sizes["prompt"] < _FEWEST_WINDOWS:
        caveats += f" With fewer than {_FEWEST_WINDOWS} judging windows, every verdict is a guess."
    if shares[best] == 1:
        note = f"No scheme meets {tolerance} unless it skips every module. {caveats}"
        return finding(verdict="none", note=note)
    cost = costs.sel(scheme=best)
    note = f"Take {best}, which meets {tolerance}. {_what_is_skipped(plan, cost)}"
    n_skipped = int(cost["n_skipped"])
    remark = f"with {count(n_skipped, 'module') if n_skipped else 'nothing'} skipped"
    if not why_no_recipe(plan, best):
        note += f" Its recipe is {RECIPE_FILES[best]}."
        remark += f": {RECIPE_FILES[best]}"
    controls: tuple[Control, ...] = ()
    if shares[second] == shares[best]:
        controls = (Control(LABELS[second], _rise(costs.sel(scheme=second), "planned")),)
        if SCHEMES[best].scale != SCHEMES[second].scale:
            note += f" {second} meets the tolerance too, but fixed scales are cheaper to serve."
            remark = f"fixed scales are cheaper to serve; {remark}"
    if left_out:
        remark += "; some matrices were not rounded"
    if SCHEMES[best].weights == "fp8" and shares[second] < 1:
        n_skipped = int(costs["n_skipped"].sel(scheme=second))
        skipping = count(n_skipped, "module") if n_skipped else "nothing"
        note += f" On hardware without float8, take {second}, with {skipping} skipped."
    return finding(
        verdict=LABELS[best],
        measure="the rise in perplexity",
        estimate=_rise(cost, "planned"),
        note=f"{note} {caveats}",
        remark=remark,
        controls=controls,
    )


def _cost(plan: xr.Dataset, cost: xr.Dataset) -> Finding:
    scheme, note = cost["scheme"].item(), _what_is_skipped(plan, cost)
    controls: tuple[Control, ...] = ()
    if cost["n_skipped"]:
        controls = (
            Control("the plan", _rise(cost, "planned")),
            Control("as many modules skipped at random", _rise(cost, "random")),
        )
        # Said once, beside the first plan that skips anything.
        skips = plan["skipped"].any("module")
        if scheme == skips.idxmax().item():
            note += " The same windows chose how many to skip, so other text may cost more."
    return _about(plan)(
        key=f"precision_{scheme}",
        question=f"What does {LABELS[scheme]} cost?",
        measure="the rise in perplexity with nothing skipped",
        estimate=_rise(cost, "rounded"),
        controls=controls,
        note=note,
        is_headline=scheme == SINK_SCHEME,
    )


def _cause(plan: xr.Dataset, cost: xr.Dataset) -> Finding:
    question = "Is the sink the cause of the static scales' cost?"
    finding = partial(_about(plan), key="precision_cause", question=question)
    if not plan.attrs["n_sink_tokens"]:
        return finding(verdict="no", note="No token of this text is a sink.")
    rounded, sinks_exact = _rise(cost, "rounded"), _rise(cost, "sinks_exact")
    removed = min(float(1 - np.log1p(sinks_exact.mean) / np.log1p(rounded.mean)), 1)
    verdict = "yes" if removed >= MOST else "partly" if removed >= 1 - MOST else "no"
    return finding(
        verdict=verdict,
        measure="the rise in perplexity with the sinks' tokens exact and out of the scales",
        estimate=sinks_exact,
        controls=(Control("all tokens rounded", rounded),),
        note=f"That removes {percent(removed)} of the added loss." if removed > 0 else "",
    )


def _kv_cache(plan: xr.Dataset, cost: xr.Dataset) -> Finding:
    scheme, first = cost["scheme"].item(), first_tokens(plan.attrs["first_tokens"])
    rounded, first_exact = _rise(cost, "rounded"), _rise(cost, "first_exact")
    if rounded.mean <= _tolerated_rise(plan):
        verdict, note = "not needed", "It is within the tolerance as it is."
    elif first_exact.mean <= _tolerated_rise(plan):
        verdict, note = "yes", "That brings it within the tolerance."
    else:
        verdict, note = "no", "It stays over the tolerance."
    if first_exact.mean - rounded.mean > _tolerated_rise(plan):
        note += " Keeping the first tokens exact makes it worse."
    return _about(plan)(
        key=f"precision_{scheme}",
        question=f"Does keeping the first tokens exact save {LABELS[scheme]}?",
        verdict=verdict,
        measure=f"the rise in perplexity with {first} exact",
        estimate=first_exact,
        controls=(Control("all tokens rounded", rounded),),
        note=note,
        is_headline=scheme == "kv4" or verdict != "not needed",
    )


def _float16(plan: xr.Dataset) -> Finding:
    """Go by the real float16 pass, since a value above the limit can be harmless."""
    attrs, peaks = plan.attrs, plan["float16_peak"].to_series()
    question = "Does float16 overflow?"
    finding = partial(_about(plan), key="precision_float16", question=question, count=0)
    if attrs["float16_pass"] == "not run":
        return finding(verdict="undecided", note=attrs["float16_note"])
    largest, overflows = float(peaks.max()), attrs["float16_pass"] == "overflows"
    note = f"It is in “{peaks.idxmax()}”, and the limit is {FLOAT16_LIMIT:,}"
    has_room = largest < FLOAT16_LIMIT and not overflows
    note += f", {number(FLOAT16_LIMIT / largest)} times as much." if has_room else "."
    if overflows:
        where = f", first in “{attrs['float16_overflow']}”" if attrs["float16_overflow"] else ""
        note += f" A real float16 pass overflows{where}. Use float32, or try bfloat16."
    else:
        change = percent(np.expm1(attrs["float16_loss_change"]))
        note += f" A real float16 pass changes the perplexity by {change}."
    return finding(
        verdict="yes" if overflows else "no",
        measure="the largest value that it would hold",
        estimate=Estimate(largest),
        unit=Unit.NUMBER,
        note=f"{note} {attrs['float16_note']}".strip(),
        remark=f"the limit is {FLOAT16_LIMIT:,}",
    )
