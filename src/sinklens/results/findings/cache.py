"""What a plan for the KV cache holds, and what it costs in perplexity and in recall."""

from functools import partial

import xarray as xr
from scipy.stats import binomtest

from sinklens.limits import format_size
from sinklens.results.experiment import experiment_of
from sinklens.results.findings.finding import Control, Estimate, Finding, Unit
from sinklens.results.lookup import Results
from sinklens.results.means import estimate
from sinklens.results.paired import LEVEL
from sinklens.results.sink_audit import POSITIONS, first_tokens, perplexity_rises
from sinklens.results.variables import Question
from sinklens.results.wording import count, percent

LABELS = {
    "plain": "the whole cache",
    "plan": "the plan",
    "random": "as many heads chosen at random",
    "all": "the window on all heads",
}
"""The conditions that `beside_controls` gives, in words."""


def findings(results: Results) -> list[Finding]:
    """Return the plan and, if it saves anything, how it does on text that did not choose it."""
    if (plan := results.get("cache")) is None:
        return []
    if not saves_anything(plan):
        return [_nothing_to_save(plan)]
    cost, recall, longer = _cost(plan), _recall(plan), _when_longer(plan)
    failing_length = 0
    if "no" in (cost.verdict, recall.verdict):
        failing_length = plan.attrs["window_tokens"]
    elif longer.verdict == "no":
        failing_length = plan.attrs["long_tokens"]
    found = [_what_to_hold(plan, failing_length), cost, recall, longer]
    if "plan_without_first" in plan["condition"]:
        found.append(_without_first(plan))
    return found


def saves_anything(plan: xr.Dataset) -> bool:
    return bool(plan["windowed"].any() and plan.attrs["plan_bytes"] < plan.attrs["whole_bytes"])


def beside_controls(plan: xr.Dataset) -> xr.Dataset:
    """Return the measures of the whole cache, the plan and its controls, named as in `LABELS`.

    The random rankings are averaged within each window. A plan that windows all heads has neither
    them nor a control with all heads windowed.
    """
    measures, planned = plan[["loss", "recall", "recalled"]], plan.sel(condition="plan")
    has_as_many = plan["n_windowed"] == planned["n_windowed"]
    has_its_window = plan["n_keys"] == planned["n_keys"]
    groups = {
        "plain": plan["condition"] == "plain",
        "plan": plan["condition"] == "plan",
        "random": (plan["selection"] == "random") & has_as_many,
        "all": (plan["selection"] == "all") & has_its_window & ~has_as_many,
    }
    means = [
        measures.isel(condition=members.values)
        .mean("condition", keep_attrs=True)
        .expand_dims(condition=[name])
        for name, members in groups.items()
        if members.any()
    ]
    return xr.concat(means, "condition").assign(distance=plan["distance"])


def at_greater_length(plan: xr.Dataset) -> xr.Dataset | None:
    """Return the measures of the longer windows under their usual names, if there were any."""
    if "long_loss" not in plan:
        return None
    longer = plan[["long_loss", "long_recall", "long_recalled", "long_distance"]]
    return longer.rename({name: str(name).removeprefix("long_") for name in longer.variables})


def _about(plan: xr.Dataset) -> partial[Finding]:
    """Return `Finding`, with what the findings of a plan share filled in."""
    return partial(
        Finding,
        experiment=experiment_of(plan),
        evidence="kv-cache",
        unit=Unit.SHARE,
        is_headline=True,
    )


def _nothing_to_save(plan: xr.Dataset) -> Finding:
    attrs = plan.attrs
    why = (
        f"A window may raise the perplexity by {percent(attrs['tolerance'])} and must keep "
        f"{percent(attrs['least_recall'])} of the recall, and none that would save memory did so "
        f"on texts of {attrs['window_tokens']:,} tokens."
    )
    if plan["windowed"].any():
        why = f"The window that it needs, {attrs['recent_keys']:,} tokens, holds all of these."
    note = (
        f"Nothing can be saved within the tolerance, of {format_size(attrs['whole_bytes'])} at "
        f"{attrs['context_tokens']:,} tokens. {why}"
    )
    question = Question.CACHE.value
    return _about(plan)(key="cache_plan", question=question, verdict="everything", note=note)


def _what_to_hold(plan: xr.Dataset, failing_length: int) -> Finding:
    attrs = plan.attrs
    held = f"the last {count(attrs['recent_keys'], 'token')}"
    if attrs["first_keys"]:
        held = f"{first_tokens(attrs['first_keys'])} and the last {attrs['recent_keys']:,}"
    # A layer with no attention has no cache.
    windowed = plan["windowed"].isel(layer=plan["keys_held"] > 0)
    if n_whole := windowed.size - int(windowed.sum()):
        held += f", and everything in {n_whole:,} of its {count(windowed.size, 'KV head')}"
    else:
        held += ", in every KV head"
    planned, whole = format_size(attrs["plan_bytes"]), format_size(attrs["whole_bytes"])
    note = f"That is {planned} in place of {whole}, for one sequence in 16 bits."
    remark = f"{planned} in place of {whole}"
    longest = attrs["long_tokens"] if "long_loss" in plan else attrs["window_tokens"]
    if failing_length:
        note += f" But on other text it fails at {failing_length:,} tokens, as below."
        held += f", but that fails at {failing_length:,} tokens"
    elif attrs["context_tokens"] > longest:
        note += f" Cost and recall are untested beyond {longest:,} tokens."
        remark += f"; untested beyond {longest:,} tokens"
    return _about(plan)(
        key="cache_plan",
        question=Question.CACHE.value,
        verdict=held,
        measure=f"the share of the cache that is left at {attrs['context_tokens']:,} tokens",
        estimate=Estimate(attrs["plan_bytes"] / attrs["whole_bytes"]),
        note=f"{note} {POSITIONS}",
        remark=remark,
    )


def _by_condition(means: xr.Dataset) -> tuple[Estimate, tuple[Control, ...]]:
    """Return the plan's estimate, and those of the other conditions as its controls."""
    others = [name for name in means["condition"].values if name != "plan"]
    controls = [Control(LABELS[name], Estimate.of(means.sel(condition=name))) for name in others]
    return Estimate.of(means.sel(condition="plan")), tuple(controls)


def _cost(plan: xr.Dataset) -> Finding:
    rise, controls = _by_condition(perplexity_rises(beside_controls(plan)))
    tolerance, note = plan.attrs["tolerance"], "Other text chose the plan."
    if rise.mean > tolerance:
        note = (
            "The plan met the tolerance on the text that chose it, and is over it on this other "
            "text. Plan again with more text (--limit), a larger cache.window or a lower tolerance."
        )
    elif rise.ci_high > tolerance:
        note += " The interval reaches above the tolerance."
    return _about(plan)(
        key="cache_cost",
        question="Is its cost within the tolerance?",
        verdict="no" if rise.mean > tolerance else "yes",
        measure=f"the rise in perplexity at {plan.attrs['window_tokens']:,} tokens",
        estimate=rise,
        count=plan.sizes["prompt"],
        controls=controls,
        note=f"The tolerance is {percent(tolerance)}. {note}",
        remark=f"the tolerance is {percent(tolerance)}",
    )


def _recall_verdict(judged: xr.Dataset, least_recall: float) -> str:
    """Say whether the plan keeps enough of the facts that the whole cache recalls."""
    whole, planned = (judged["recalled"].sel(condition=name).sum() for name in ("plain", "plan"))
    if not whole:
        return "undecided"
    if planned / whole >= least_recall:
        return "yes"
    changes = judged["recalled"].sel(condition="plan") - judged["recalled"].sel(condition="plain")
    n_lost, n_changed = int((changes < 0).sum()), int((abs(changes) > 0).sum())
    is_clear = binomtest(n_lost, n_changed, alternative="greater").pvalue < LEVEL
    return "no" if is_clear else "undecided"


def _recall(plan: xr.Dataset) -> Finding:
    least_recall = plan.attrs["least_recall"]
    verdict = _recall_verdict(plan, least_recall)
    finding = partial(
        _about(plan),
        key="cache_recall",
        question="Does it recall what was said long before?",
        verdict=verdict,
    )
    if not plan["recalled"].sel(condition="plain").sum():
        return finding(note="The model recalls none of the facts even with its whole cache.")
    judged = beside_controls(plan).drop_sel(condition="all", errors="ignore")
    recall, controls = _by_condition(estimate(judged, "recall"))
    doubt = " It falls short by too few facts to be sure." if verdict == "undecided" else ""
    return finding(
        measure="the share of facts recalled from beyond the window",
        estimate=recall,
        count=plan.sizes["prompt"],
        controls=controls,
        note=f"It must keep {percent(least_recall)} of what the whole cache recalls.{doubt}",
    )


def _when_longer(plan: xr.Dataset) -> Finding:
    finding = partial(_about(plan), key="cache_longer", question="Does it hold on longer text?")
    if (longer := at_greater_length(plan)) is None:
        note = "It was not tested: there were too few windows to join, or the context is too short."
        return finding(verdict="undecided", note=note)
    rise, _ = _by_condition(perplexity_rises(longer))
    verdict = _recall_verdict(longer, plan.attrs["least_recall"])
    n_recalled = longer["recalled"].sum(["prompt", "fact"])
    note = (
        f"It recalls {int(n_recalled.sel(condition='plan'))} of "
        f"{count(int(longer['recalled'].sel(condition='plan').count()), 'fact')} there, and the "
        f"whole cache {int(n_recalled.sel(condition='plain'))}."
    )
    if rise.mean > plan.attrs["tolerance"]:
        verdict, note = "no", f"That is over the tolerance. {note}"
    if verdict == "no":
        note += " For such texts, plan again with a larger --window-tokens and cache.window."
    return finding(
        verdict=verdict,
        measure=f"the rise in perplexity at {plan.attrs['long_tokens']:,} tokens",
        estimate=rise,
        count=longer.sizes["prompt"],
        remark=f"on {count(longer.sizes['prompt'], 'window')}",
        note=note,
    )


def _without_first(plan: xr.Dataset) -> Finding:
    rises = perplexity_rises(plan)
    return _about(plan)(
        key="cache_without_first",
        question="What if it drops the first tokens?",
        measure="the rise in perplexity without them",
        estimate=Estimate.of(rises.sel(condition="plan_without_first")),
        count=plan.sizes["prompt"],
        controls=(Control(LABELS["plan"], Estimate.of(rises.sel(condition="plan"))),),
        is_headline=False,
    )
