"""What kinds of head a model has, and whether the filler moves some kinds more than others."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
import xarray as xr

from sinklens.results import head_types
from sinklens.results.experiment import experiment_of
from sinklens.results.findings.attention import controls_in, head_name
from sinklens.results.findings.finding import Control, Estimate, Finding, Unit
from sinklens.results.head_kinds import (
    EFFECTS,
    KINDS,
    LEAST_SCORE,
    control_gaps,
    effects_table,
    gaps_by_kind,
)
from sinklens.results.labels import label_agreement
from sinklens.results.lookup import Results
from sinklens.results.means import is_defined, n_prompts
from sinklens.results.paired import LEVEL
from sinklens.results.responses import RESPONSE_TYPES
from sinklens.results.type_estimates import estimate_type_counts, why_no_estimate
from sinklens.results.wording import count, listed, number, p_value, percent, quote, ranges, tally

# The units of each effect, and of a gap in it.
_UNITS = {
    "relative_norm": (Unit.SHARE, Unit.SHARE_CHANGE),
    "js_divergence": (Unit.NUMBER, Unit.CHANGE),
    "filler_mass": (Unit.SHARE, Unit.SHARE_CHANGE),
}


def findings(results: Results) -> list[Finding]:
    found: list[Finding] = []
    for analysis, findings_from in [
        ("census", _census),
        ("relations", _relations),
        ("responses", _responses),
        ("head_scores", _highest_scores),
    ]:
        if analysis in results:
            found += findings_from(results[analysis])
    if "head_scores" in results:
        found += _kinds_moved(results)
    if head_types.is_crossed(results, "displacement"):
        found.append(
            _types_moved(*head_types.in_common(results["census"], results["displacement"]))
        )
    return found


def _share(is_counted: xr.DataArray, types: xr.DataArray) -> Estimate:
    """Return the share that is counted, of the heads that have a type."""
    return Estimate(float(is_counted.where(types != "").mean()))


def _census(census: xr.Dataset) -> Iterator[Finding]:
    finding = partial(
        Finding, experiment=experiment_of(census), evidence="head-types", unit=Unit.SHARE
    )
    types = census["function_type"]
    n_heads = int((types != "").sum())
    share = _share(types.isin(head_types.PATTERNS), types)
    remark = tally(types, head_types.PATTERNS)
    note = (
        f"Among {count(n_heads, 'head')} {head_types.labeller(census)}, the function types are "
        f"{remark}, and {int((types == 'none').sum()):,} with no pattern."
    )
    if (uncertain := head_types.uncertain_counts(census, 1)) is not None:
        limit = head_types.UNCERTAIN_BELOW
        note += f" The confidence is below {limit:.0%} for {int(uncertain.sum()):,} of them."
    if reason := why_no_estimate(census):
        note += f" {reason}"
        layers = types["layer"].values[(types != "").any("head")].tolist()
        remark += f", as counted in {count(n_heads, 'head')}"
        if len(layers) < census.attrs["n_layers"]:
            remark += f" of layer{'s' if layers[1:] else ''} {ranges(layers)}"
    elif head_types.is_by_classifier(census):
        estimates = estimate_type_counts(census)
        rest = 1 - estimates.sel(type="none") / n_heads
        share = Estimate(float(rest["mean"]), float(rest["ci_high"]), float(rest["ci_low"]))
        numbers = listed(
            f"{Estimate.of(estimates.sel(type=name)).in_words(Unit.COUNT)} {name}"
            for name in head_types.PATTERNS
        )
        note = (
            "Allowing for the classifier's mistakes on model-labelled heads, there are an "
            f"estimated {numbers} heads. {note}"
        )
        remark = f"An estimated {numbers}, by a fit to model-labelled heads"
    yield finding(
        key="heads_with_a_pattern",
        question="What kinds of head are there?",
        measure="the share of heads whose weights map tokens by a clear pattern",
        estimate=share,
        note=note,
        remark=remark,
        is_headline=True,
    )
    if "classifier_type" in census:
        agreement = label_agreement(census)
        yield finding(
            key="classifier_agreement",
            question="Does sinklens's classifier agree with these labels?",
            measure="the share of heads on which it agrees",
            estimate=Estimate(agreement.share),
            note=f"Cohen's kappa is {number(agreement.kappa)}.",
        )


def _relations(relations: xr.Dataset) -> Iterator[Finding]:
    scores, threshold = relations["score"], relations.attrs["threshold"]
    best_scores = scores.max(["layer", "head"])
    n_scored = int(best_scores.count())
    note = "No relation has enough single-token pairs in this model to be scored."
    if n_scored:
        n_left_out = best_scores.size - n_scored
        left_out = f" ({n_left_out} more had too few pairs)" if n_left_out else ""
        note = f"That is out of {count(n_scored, 'relation')} scored{left_out}."
    if best_scores.max() > 0:
        peak = scores.isel(scores.argmax(...))
        where = f"for {peak['relation'].item()} in {head_name(peak)}"
        note += f" The highest score is {number(float(peak))}, {where}."
    yield Finding(
        key="relations_implemented",
        question="How many relations do heads implement?",
        experiment=experiment_of(relations),
        evidence="relations",
        measure=f"the number on which a head scores {threshold:g} or more",
        estimate=Estimate(int((best_scores >= threshold).sum())) if n_scored else Estimate(),
        unit=Unit.COUNT,
        note=note,
    )


def _responses(responses: xr.Dataset) -> Iterator[Finding]:
    finding = partial(
        Finding, experiment=experiment_of(responses), evidence="response-types", unit=Unit.SHARE
    )
    types = responses["response_type"]
    n_undefined = int((types == "").sum())
    undefined = f" ({n_undefined} more are undefined)" if n_undefined else ""
    yield finding(
        key="absorbing_heads",
        question="How do heads treat the filler?",
        measure="the share of heads that absorb it",
        estimate=_share(types == "absorb", types),
        note=f"In a taxonomy that is sinklens's own, {count(types.size - n_undefined, 'head')}"
        f"{undefined} divide into {tally(types, RESPONSE_TYPES)}.",
    )
    if "prose_response_type" in responses:
        yield finding(
            key="same_response_to_prose",
            question="Do heads treat prose as they treat the filler?",
            measure="the share of heads that keep their type under prose",
            estimate=_share(types == responses["prose_response_type"], types),
        )


def _highest_scores(scores: xr.Dataset) -> Iterator[Finding]:
    for kind, name in KINDS.items():
        if is_defined(scores, kind):
            peak = scores[kind].isel(scores[kind].argmax(...))
            n_heads = int((scores[kind] >= LEAST_SCORE).sum())
            where = f"That is {head_name(peak)}. " if peak > 0 else ""
            yield Finding(
                key=f"highest_{kind}_score",
                question=f"Are there {name} heads?",
                experiment=experiment_of(scores),
                evidence="head-scores",
                verdict="yes" if n_heads else "no",
                measure=f"the highest {name} score",
                estimate=Estimate(float(peak)),
                note=f"{where}A score of {LEAST_SCORE} is reached by {count(n_heads, 'head')}.",
            )


def _kinds_moved(results: Results) -> Iterator[Finding]:
    """Yield each effect in which a kind of head stands out, or one finding that none does."""
    rows = effects_table(results)
    allowance = f"allowing for {count(len(rows), 'comparison')}"
    clear = [row for row in rows if row["p_value"] < LEVEL / len(rows)]
    if rows and not clear:
        yield Finding(
            key="kinds_moved",
            question="Does the filler move some of these kinds of head more than others?",
            experiment=experiment_of(results[EFFECTS[rows[0]["variable"]].analysis]),
            evidence="head-scores",
            verdict="undecided",
            note=f"None stands out from shuffled heads of the same layers, {allowance}.",
        )
    for row in clear:
        yield _kind_moved(results, row, allowance)


def _kind_moved(results: Results, row: pd.Series, allowance: str) -> Finding:
    """Return a kind's gap to other heads, beside the gap that each control gives."""
    kind, variable = row["kind"], row["variable"]
    result, title = results[EFFECTS[variable].analysis], EFFECTS[variable].title
    unit, gap_unit = _UNITS[variable]
    gap = Estimate.of(gaps_by_kind(results["head_scores"], result[variable]).sel(kind=kind))
    note = (
        f"Their mean is {unit.form(row['effect'])}, against {quote(row, unit.form)} for shuffled "
        f"heads, and the gap is clear, {allowance}."
    )
    controls: tuple[Control, ...] = ()
    remark = ""
    if (gaps := control_gaps(results, variable)) is not None:
        gaps = gaps.sel(kind=kind).dropna("control", subset=["mean"])
        controls = controls_in(gaps)
        if "position" in gaps["control"]:
            remark = _under_the_shift(gap, Estimate.of(gaps.sel(control="position")))
    return Finding(
        key=f"{kind}_heads_{variable}",
        question=f"Do {KINDS[kind]} heads show more or less {title} than others?",
        experiment=experiment_of(result),
        evidence="head-scores",
        verdict="more" if row["effect"] > row["mean"] else "less",
        measure="their gap to shuffled heads of the same layers",
        estimate=gap,
        unit=gap_unit,
        count=n_prompts(result, variable),
        controls=controls,
        note=f"{remark} {note}".strip(),
        remark=remark,
    )


def _under_the_shift(gap: Estimate, shifted: Estimate) -> str:
    """Say what the position shift alone does to a gap, if its interval leaves out 0."""
    if not (shifted.ci_low > 0 or shifted.ci_high < 0):
        return ""
    share = shifted.mean / gap.mean
    if share < 0:
        return "The position shift alone reverses the gap."
    if share >= 1:
        return "The position shift alone gives as wide a gap."
    return f"The position shift alone gives {percent(share)} of the gap."


def _types_moved(types: xr.DataArray, displacement: xr.Dataset) -> Finding:
    finding = partial(
        Finding,
        key="types_moved",
        question="Does the filler move some types of head more than others, within a layer?",
        experiment=experiment_of(displacement),
        evidence="types-and-the-filler",
    )
    if (test := head_types.shuffle_test(displacement["relative_norm"], types)) is None:
        note = "Type cannot be told from depth here: no measured layer holds heads of two types."
        return finding(verdict="undecided", note=note)
    name, chance = test

    def gap(variable: str) -> xr.Dataset:
        return head_types.within_layers(displacement[variable], types).sel(type=name)

    heads = "heads with no pattern" if name == "none" else f"{name} heads"
    has_controls = "control_relative_norm" in displacement
    return finding(
        verdict="yes" if chance < LEVEL else "undecided",
        measure="the clearest gap in displacement to other heads of the same layers",
        estimate=Estimate.of(gap("relative_norm")),
        unit=Unit.SHARE_CHANGE,
        count=n_prompts(displacement, "relative_norm"),
        controls=controls_in(gap("control_relative_norm")) if has_controls else (),
        note=f"It is in {heads}, and chance {'would seldom' if chance < LEVEL else 'could'} give "
        f"it ({p_value(chance)}, shuffling types within layers).",
    )
