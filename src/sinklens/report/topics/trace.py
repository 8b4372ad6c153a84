"""New sinks traced to their neurons, beside the first token's sink."""

from collections.abc import Callable

import plotly.graph_objects as go
import xarray as xr
from markupsafe import Markup

from sinklens.errors import SinklensError
from sinklens.report import style
from sinklens.report.blocks import Block, Chart, Options, Table, measured_on
from sinklens.report.cells import HeadsCell, PromptCell
from sinklens.report.charts import Line, bar_chart, line_chart, lines_of
from sinklens.report.topic import PromptMeasure, PromptPart, Topic
from sinklens.report.viewer.tokens import visible
from sinklens.results.experiment import experiment_of
from sinklens.results.lookup import Results
from sinklens.results.new_sinks import (
    commonest_units,
    first_tokens_neurons,
    mean_over_sinks,
    neurons_in_words,
    traced_sinks,
)
from sinklens.results.statistics import mean_interval
from sinklens.results.wording import number, percent

_ROWS = 8
_RUNS = {
    "_plain": ("plain", style.BLUE),
    "": ("filler", style.RED),
    "_patched": ("top neurons patched", style.GREEN),
    "_random": ("random ones patched", style.GREY),
}


def sink_norms(trace: xr.Dataset) -> go.Figure:
    """The new sinks' mean norm: plain, filled, and with their top or random neurons patched."""
    if "sink" not in trace.dims:
        raise SinklensError("Only a filler makes new sinks, and this trace was made with none.")
    return _bars(trace, "norm", "Residual norm")


def _bars(trace: xr.Dataset, stem: str, label: str) -> go.Figure:
    runs = {stem + ending: look for ending, look in _RUNS.items() if stem + ending in trace}
    bars = [
        Line(name, mean_over_sinks(trace, variable), colour)
        for variable, (name, colour) in runs.items()
    ]
    return bar_chart(bars, label)


def sinks_by_position(trace: xr.Dataset, variable: str = "sink_rate") -> go.Figure:
    """`sink_rate` or `first_token_cosine` at each position of one prompt, with new sinks marked.

    The prompt is the first that has a new sink, or else the first. Layers are averaged, but the
    cosine is that of the layer where a new sink forms, since later layers can undo it.
    """
    own = trace[variable].sel(prompt=[_shown(trace)])
    if variable == "first_token_cosine" and (layer := _layer_shown(trace)) is not None:
        own = own.sel(layer=[layer])
    label = {"sink_rate": "Share of heads"}.get(variable, "Cosine to the first token")
    lines = lines_of(mean_interval(own.mean("layer").dropna("token", how="all")), "condition")
    figure = line_chart({"": lines}, "token", label, title="Position").update_traces(mode="lines")
    if not trace.sizes.get("sink"):
        return figure
    at = _sinks_shown(trace)["position"].values
    heights = own.mean("layer").sel(condition="filled", token=at).values.ravel()
    marker = {"symbol": "circle-open", "size": 11, "color": style.INK}
    ring = {"mode": "markers", "marker": marker, "cliponaxis": False}
    return figure.add_scatter(name="new sink", x=at, y=heights, **ring)


def _sinks_shown(trace: xr.Dataset) -> xr.Dataset:
    return trace.isel(sink=trace["prompt_index"].values == _shown(trace))


def _layer_shown(trace: xr.Dataset) -> int | None:
    if not trace.sizes.get("sink"):
        return None
    layers = _sinks_shown(trace)["sink_layer"].values.tolist()
    return next((layer for layer in layers if layer in trace["layer"].values), None)


def _shown(trace: xr.Dataset) -> int:
    return int(trace["prompt_index" if trace.sizes.get("sink") else "prompt"].values[0])


def _blocks(results: Results, options: Options) -> list[Block]:
    trace, layer = results["trace"], _layer_shown(results["trace"])
    where = f"in prompt {_shown(trace)}. Positions are each run's own."
    rate = (
        "The share of all heads that give a position more than 0.3 of their attention from the "
        f"later tokens, {where} The last tokens have few queries, so any of them can pass."
    )
    depth = "averaged over layers" if layer is None else f"after layer {layer}"
    cosine = f"Each position's residual against the first token's, {depth}, {where}"
    cosines = sinks_by_position(trace, "first_token_cosine")
    positions: list[Block] = [
        Chart("Sink rate by position", rate, sinks_by_position(trace), True),
        Chart("Cosine to the first token", cosine, cosines, True),
    ]
    if not trace.sizes["sink"]:
        return measured_on(experiment_of(trace), positions)
    whiskers = "Whiskers are 95% intervals over the prompts that have a new sink."
    norm = f"Each sink's norm, after the block where it jumps. {whiskers}"
    kl = f"A lower bar means that the output's change goes with the sink. {whiskers}"
    output = _bars(trace, "kl", "KL from the plain run (nats)")
    blocks = [
        Chart("New sinks under patching", norm, sink_norms(trace), True),
        Chart("The next token under patching", kl, output, True),
        _each_sink(trace),
        _neurons(trace),
        _feeders(trace),
        *positions,
    ]
    return measured_on(experiment_of(trace), blocks)


def _each_sink(trace: xr.Dataset) -> Table:
    rows = [
        [
            PromptCell(sink["prompt_index"]),
            *(repr(sink["sink_token"]), sink["position"], sink["sink_layer"]),
            number(sink["norm"]),
            neurons_in_words(sink["neurons"]),
        ]
        for sink in traced_sinks(trace).to_dict("records")
    ]
    columns = ["Prompt", "Token", "Position", "Layer", "Norm", "Its top neurons"]
    caption = "Positions are in the filled prompt. A prompt's page marks its sinks in the text."
    return Table("Each traced sink", caption, columns, rows, n_shown=20)


def _prompt_parts(results: Results) -> Callable[[int], PromptPart]:
    found = traced_sinks(results["trace"])
    sentence = Markup(
        '<p>The sink <mark class="sink">{}</mark> at position {} is made by {}. '
        '<a href="#sinks-traced">See all traced sinks</a>.</p>'
    )

    def part(prompt: int) -> PromptPart:
        sinks = found[found["prompt_index"] == prompt]
        markup = Markup().join(
            sentence.format(token, position, neurons_in_words(neurons))
            for token, position, neurons in zip(
                visible(sinks["sink_token"]), sinks["position"], sinks["neurons"], strict=True
            )
        )
        return PromptPart(markup, marked_tokens=sinks["from_end"].tolist())

    return part


def _neurons(trace: xr.Dataset) -> Table:
    first = {(layer, neuron): share for layer, neuron, share in first_tokens_neurons(trace)}
    table = commonest_units(trace, "neuron_layer", "neuron", "contribution")
    rows = [
        [*unit, int(n_sinks), percent(share), percent(first[unit]) if unit in first else None]
        for unit, (n_sinks, share) in zip(table.index, table.values, strict=True)
    ]
    caption = (
        "A share is the neuron's part of the change in a sink's residual, averaged over sinks. "
        "The last column is empty for one that is not among the first token's top neurons. "
        f"All heads together write {percent(float(trace['heads_share'].mean()))} directly."
    )
    columns = [
        "Layer",
        "Neuron",
        "In how many sinks",
        "Mean share",
        "Share of the first token's sink",
    ]
    return Table("The neurons that make new sinks", caption, columns, rows, _ROWS)


def _feeders(trace: xr.Dataset) -> Table:
    table = commonest_units(trace, "feeder_layer", "feeder_head", "feeder_share")
    rows = [
        [HeadsCell([(layer, head)]), int(n_sinks), percent(share)]
        for (layer, head), (n_sinks, share) in zip(table.index, table.values, strict=True)
    ]
    caption = (
        "Each head's share of the change in a sink's top neuron, to first order and by the direct "
        "path. The rest comes through earlier MLPs."
    )
    return Table(
        "The heads that feed them",
        caption,
        ["Head", "In how many sinks", "Mean share"],
        rows,
        _ROWS,
    )


TRACE = Topic(
    "Sinks traced",
    ("trace",),
    _blocks,
    order=40,
    prompt_measures=(PromptMeasure("trace", "n_sinks", "Sinks traced", "{:.0f}".format, rank=75),),
    prompt_parts=_prompt_parts,
)
