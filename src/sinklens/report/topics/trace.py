"""New sinks traced to their neurons, beside the first token's sink."""

import plotly.graph_objects as go
import xarray as xr

from sinklens.report import style
from sinklens.report.blocks import Block, Chart, Note, Options, Results, Section, Table
from sinklens.report.charts import Line, bar_chart, line_chart, lines_of
from sinklens.report.estimates import count, listed, number, percent, quote
from sinklens.results.new_sinks import commonest_units, output_recovered
from sinklens.results.statistics import mean_interval

_ROWS, _SECONDARY = 8, 0.9
_NONE = "The filler makes no new sinks in these prompts, so there are none to trace."
_NORMS = {
    "norm_plain": ("no filler", style.BLUE),
    "norm": ("filler", style.RED),
    "norm_patched": ("top neurons patched", style.GREEN),
    "norm_random": ("random ones", style.GREY),
}


def sink_norms(trace: xr.Dataset) -> go.Figure:
    """The new sinks' mean norm: plain, filled, and with their top or random neurons patched."""
    means = trace[list(_NORMS)].groupby(trace["prompt_index"]).mean().rename(prompt_index="prompt")
    bars = [Line(label, mean_interval(means[x]), colour) for x, (label, colour) in _NORMS.items()]
    return bar_chart(bars, "Residual norm")


def sinks_by_position(trace: xr.Dataset, variable: str = "sink_rate") -> go.Figure:
    """`sink_rate` or `first_token_cosine` at each position of one prompt, averaged over layers.

    The prompt is the first that has a new sink, or else the first.
    """
    own = trace[variable].sel(prompt=[_shown(trace)]).mean("layer")
    label = {"sink_rate": "Share of heads"}.get(variable, "Cosine")
    lines = lines_of(mean_interval(own.dropna("token", how="all")), "condition")
    return line_chart({"": lines}, "token", label, title="Position").update_traces(mode="lines")


def _shown(trace: xr.Dataset) -> int:
    return int(trace["prompt_index" if trace.sizes["sink"] else "prompt"].values[0])


def _first_tokens(trace: xr.Dataset) -> dict[tuple[int, int], float]:
    columns = (
        trace[f"first_token_{x}"].values.tolist()
        for x in ("neuron_layer", "neuron", "contribution")
    )
    return {(layer, neuron): share for layer, neuron, share in zip(*columns, strict=True)}


def _findings(results: Results) -> list[str]:
    trace = results["trace"]
    n_top, n_sinks = trace.sizes["rank"], trace.sizes["sink"]
    norms = [number(float(trace[f"first_token_norm{x}"])) for x in ("", "_patched", "_random")]
    (layer, neuron), share = next(iter(_first_tokens(trace).items()))
    first = (
        f"The first token's norm jumps to {norms[0]} in layer "
        f"{int(trace['first_token_sink_layer'])}. "
        f"Neuron {neuron} of layer {layer} writes {percent(share)} of it. With its top {n_top} "
        f"neurons at zero it is {norms[1]}, and with {n_top} random ones {norms[2]}."
    )
    if not n_sinks:
        return [_NONE, first]
    top = commonest_units(trace, "neuron_layer", "neuron", "contribution").head(3)
    units = [f"neuron {n} of layer {at} ({percent(x)})" for (at, n), x in top["share"].items()]
    medians = {name: number(float(trace[name].median())) for name in _NORMS}
    gone = [quote(output_recovered(trace).sel(patch=x), percent) for x in ("patched", "random")]
    return [
        f"{count(n_sinks, 'new sink')} in {int((trace['n_sinks'] > 0).sum())} of "
        f"{count(trace.sizes['prompt'], 'prompt')} were traced. The most is written by "
        f"{listed(units)}. Their median norm of {medians['norm']} falls to "
        f"{medians['norm_patched']} with the top {n_top} neurons at their plain values, and is "
        f"{medians['norm_random']} with random ones. "
        f"That patch removes {gone[0]} of the output's change, against {gone[1]}.",
        f"{first} A new sink shares {number(float(trace['n_shared'].mean()))} of its top {n_top} "
        f"neurons with it on average, and {int((trace['cosine'] > _SECONDARY).sum())} of the "
        f"{n_sinks} point its way, with a cosine above {_SECONDARY}.",
    ]


def _blocks(results: Results, options: Options) -> list[Block]:
    trace, where = results["trace"], f"in prompt {_shown(results['trace'])}, averaged over layers"
    rate = (
        f"The share of heads that give a position more than 0.3 of their attention from there on, "
        f"{where}. The last tokens have few queries, so any of them can pass."
    )
    cosine = f"Each position's residual against the first token's, {where}."
    blocks: list[Block] = [
        Chart("Sink rate by position", rate, sinks_by_position(trace), True),
        Chart(
            "Cosine to the first token",
            cosine,
            sinks_by_position(trace, "first_token_cosine"),
            True,
        ),
    ]
    if not trace.sizes["sink"]:
        return [*blocks, Note(_NONE)]
    caption = "After the block where each jumps. Whiskers are 95% intervals over their prompts."
    return [
        Chart("New sinks under patching", caption, sink_norms(trace), True),
        _neurons(trace),
        _feeders(trace),
        *blocks,
    ]


def _neurons(trace: xr.Dataset) -> Table:
    first = _first_tokens(trace)
    table = commonest_units(trace, "neuron_layer", "neuron", "contribution").head(_ROWS)
    rows = [
        [*unit, int(n_sinks), percent(share), percent(first[unit]) if unit in first else "-"]
        for unit, (n_sinks, share) in zip(table.index, table.values, strict=True)
    ]
    caption = (
        "A share is the neuron's part of the change in a sink's residual, averaged over sinks. "
        f"All heads together write {percent(float(trace['heads_share'].mean()))} directly."
    )
    columns = ["Layer", "Neuron", "Sinks", "Mean share", "Share of the first token's sink"]
    return Table("The neurons that make new sinks", caption, columns, rows)


def _feeders(trace: xr.Dataset) -> Table:
    table = commonest_units(trace, "feeder_layer", "feeder_head", "feeder_share").head(_ROWS)
    rows = [
        [f"layer {layer}, head {head}", int(n_sinks), percent(share)]
        for (layer, head), (n_sinks, share) in zip(table.index, table.values, strict=True)
    ]
    caption = (
        "Each head's share of the change in a sink's top neuron, to first order and by the direct "
        "path. The rest comes through earlier MLPs."
    )
    return Table("The heads that feed them", caption, ["Head", "Sinks", "Mean share"], rows)


TRACE = Section("Sinks traced", ("trace",), _blocks, _findings)
