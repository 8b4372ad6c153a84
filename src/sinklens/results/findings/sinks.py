"""What filler does to sinks: the first token's, the new ones, and the neurons behind them."""

from collections.abc import Iterator
from functools import partial

import xarray as xr

from sinklens.results.experiment import experiment_of
from sinklens.results.findings.finding import Control, Estimate, Finding, Unit, is_built_in
from sinklens.results.lookup import Results, results_of
from sinklens.results.means import commonest, overall
from sinklens.results.new_sinks import (
    commonest_units,
    first_layer_of_half,
    first_tokens_neurons,
    highest_peak,
    mean_over_sinks,
    neurons_in_words,
    output_recovered,
    peak_site,
    trace_of,
    which_first_token,
)
from sinklens.results.wording import condition_label, count, listed, number

_SECONDARY = 0.9


def findings(results: Results) -> list[Finding]:
    found: list[Finding] = []
    for sinks in results_of(results, "sinks"):
        found += _of_sinks(sinks, trace_of(results, sinks))
    for trace in results_of(results, "trace"):
        found += _of_trace(trace)
    return found


def _of_sinks(sinks: xr.Dataset, trace: xr.Dataset | None) -> Iterator[Finding]:
    finding = partial(
        Finding, experiment=experiment_of(sinks), evidence="sinks", count=sinks.sizes["prompt"]
    )
    rates = overall(sinks, "sink_rate")
    which = which_first_token(sinks)
    if (half := first_layer_of_half(sinks["sink_rate"].sel(condition="plain"))) is not None:
        which += f" In the plain run, half of the heads first rest on it in layer {half}."
    yield finding(
        key="first_token_sink_rate",
        question="Does the first token stay a sink?",
        measure="under the filler, the share of heads that rest on that token",
        estimate=Estimate.of(rates.sel(condition="filled")),
        unit=Unit.SHARE,
        controls=(Control("the plain run", Estimate.of(rates.sel(condition="plain"))),),
        note=which,
    )
    peak = highest_peak(sinks)
    layer = int(peak["layer"])
    yield finding(
        key="peak_activation",
        question="How large do activations get?",
        measure="the mean of the plain prompts' largest",
        estimate=Estimate.of(peak),
        note=f"It lies after layer {layer}, in {peak_site(sinks, 'plain', layer)}.",
    )
    note = ""
    if trace is not None and trace.sizes["prompt"] < sinks.sizes["prompt"]:
        note = (
            f"The trace took only {trace.sizes['prompt']:,} of the {sinks.sizes['prompt']:,} "
            f"(trace.limit), and found one in {int((trace['n_sinks'] > 0).sum()):,} of those."
        )
    having = (sinks["n_new_sinks"] > 0).sum("prompt").to_series()
    yield finding(
        key="new_sinks",
        question="Does the filler make new sinks?",
        measure="the number of prompts in which a question token becomes one",
        estimate=Estimate(float(having["filled"])),
        unit=Unit.PROMPTS,
        controls=tuple(
            Control(condition_label(str(name)), Estimate(float(n_prompts)))
            for name, n_prompts in having.drop(["plain", "filled"]).items()
            if is_built_in(str(name))
        ),
        note=note,
    )


def _of_trace(trace: xr.Dataset) -> Iterator[Finding]:
    finding = partial(Finding, experiment=experiment_of(trace), evidence="sinks-traced")
    making = partial(finding, key="traced", question="What makes the new sinks?", is_headline=True)
    taken = f"the {count(trace.sizes['prompt'], 'prompt')} that the trace took"
    if not (n_sinks := trace.sizes["sink"]):
        yield making(note=f"The filler makes none in {taken}, so there are none to trace.")
        yield first_token_finding(trace, "first_token_neurons", "sinks-traced")
        return
    n_top, n_having = trace.sizes["rank"], int((trace["n_sinks"] > 0).sum())
    (token, layer), n_alike = commonest(trace["sink_token"], trace["sink_layer"])
    units = commonest_units(trace, "neuron_layer", "neuron", "contribution").head(2)
    neurons = listed(f"neuron {neuron} of layer {at}" for at, neuron in units.index)
    yield making(
        measure=f"the share of the change in their residuals that comes from {neurons}",
        estimate=Estimate(float(units["share"].sum())),
        unit=Unit.SHARE,
        note=f"The filler makes {count(n_sinks, 'new sink')}, in {n_having} of {taken}, and "
        f"{n_alike} of them in layer {layer} at the token {token!r}.",
    )
    runs = {"norm_random": "random ones", "norm": "no patch", "norm_plain": "the plain run"}
    yield finding(
        key="traced_norm",
        question="Do they go without those neurons?",
        measure=f"their norm with their top {n_top} neurons at plain values",
        estimate=Estimate.of(mean_over_sinks(trace, "norm_patched")),
        count=n_having,
        controls=tuple(
            Control(run, Estimate(float(mean_over_sinks(trace, variable)["mean"])))
            for variable, run in runs.items()
        ),
        note=f"On average {number(float(trace['n_shared'].mean()))} of those are among the first "
        f"token's, and {int((trace['cosine'] > _SECONDARY).sum())} of the {n_sinks} sinks point "
        f"its way, with a cosine above {_SECONDARY}.",
        is_headline=True,
    )
    recovered = output_recovered(trace)
    top, random = (Estimate.of(recovered.sel(patch=patch)) for patch in ("patched", "random"))
    yield finding(
        key="traced_effect",
        question="Do the new sinks carry a part of the filler's effect?",
        verdict="yes" if top.ci_low > 0 else "undecided",
        measure="the share of the output's KL divergence that this patch undoes",
        estimate=top,
        unit=Unit.SHARE,
        count=n_having,
        controls=(Control("random neurons", random),),
        is_headline=True,
    )
    yield first_token_finding(trace, "first_token_neurons", "sinks-traced")


def first_token_finding(trace: xr.Dataset, key: str, evidence: str) -> Finding:
    """Say which neurons make the first token's sink, as traced in the first prompt or window."""
    experiment = experiment_of(trace)
    return Finding(
        key=key,
        question="What makes the first token's sink?",
        experiment=experiment,
        evidence=evidence,
        measure=f"the first token's norm with its top {trace.sizes['rank']} neurons at zero",
        estimate=Estimate(float(trace["first_token_norm_patched"])),
        controls=(
            Control("random ones", Estimate(float(trace["first_token_norm_random"]))),
            Control("none", Estimate(float(trace["first_token_norm"]))),
        ),
        note=f"In the first {experiment.sample} it jumps in layer "
        f"{int(trace['first_token_sink_layer'])}, most of all from "
        f"{neurons_in_words(first_tokens_neurons(trace), 2)}.",
    )
