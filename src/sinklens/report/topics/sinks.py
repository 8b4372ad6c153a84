"""Sinks and massive activations, under each condition."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import log10

import pandas as pd
import plotly.graph_objects as go
import xarray as xr
from markupsafe import Markup

from sinklens.errors import check_choice
from sinklens.report import style
from sinklens.report.blocks import Block, Note, Options, Table, measured_on
from sinklens.report.cells import PromptCell
from sinklens.report.charts import Curve, draw
from sinklens.report.selections import with_dimensions
from sinklens.report.settings import provenance_rows
from sinklens.report.topic import PromptMeasure, PromptPart, Topic
from sinklens.report.viewer.tokens import visible
from sinklens.results.experiment import experiment_of
from sinklens.results.lookup import Results
from sinklens.results.new_sinks import (
    highest_peak,
    list_new_sinks,
    neurons_in_words,
    peak_site,
    trace_of,
    traced_sinks,
    which_first_token,
)
from sinklens.results.wording import (
    condition_label,
    count,
    number,
    percent,
)

_ROWS = 20
_DRAIN = "Far below 1, attention that lands there adds little to a head's output."
_WEIGHTED = (
    "Attention from question tokens, with each weight scaled by the size of what the token would "
    "write, |v W_O|, and then renormalised."
)
# Each variable's title, axis and caption.
_WORDS = {
    "sink_rate": ("Sink rate", "Heads resting on the first token", ""),
    "first_token_value_drain": (
        "Value drain of the first token",
        "First token's value norm / others'",
        f"The first token's value norm over the mean of the other tokens'. {_DRAIN}",
    ),
    "filler_value_drain": (
        "Value drain of the filler",
        "Filler's value norm / others'",
        f"The mean value norm of the inserted tokens over that of the others. {_DRAIN}",
    ),
    "first_token_weighted_mass": (
        "Norm-weighted attention to the first token",
        "First token's share",
        f"{_WEIGHTED} A drained sink gets far less of this than of raw attention.",
    ),
    "filler_weighted_mass": ("Norm-weighted attention to the filler", "Filler's share", _WEIGHTED),
}
_CURVES = {
    name: Curve("layer", name, "condition", title=title, label=label, caption=caption)
    for name, (title, label, caption) in _WORDS.items()
}
_PEAK = Curve(
    "layer",
    "peak_activation",
    title="Peak activation",
    hint="Hover for the site of any other peak.",
    label="Size of the largest entry",
    caption="The largest entry of each block's output, on a log axis. The label gives the "
    "commonest dimension and position of the plain run's highest. "
    "Positions are each run's own. The lines coincide where the peak comes before the filler.",
)


def sinks_by_layer(sinks: xr.Dataset, variable: str = "sink_rate") -> go.Figure:
    """The sink rate, a value drain or a share of norm-weighted attention, under each condition."""
    check_choice("variable", variable, [name for name in _CURVES if name in sinks])
    return _CURVES[variable].figure(_runs_with(with_dimensions(sinks), variable))


def _runs_with(sinks: xr.Dataset, variable: str) -> xr.Dataset:
    """For a measure of the filler, only the runs in which a question token can see one."""
    if not variable.startswith("filler_"):
        return sinks
    seen = (sinks["filler_weighted_mass"] > 0).any(["prompt", "layer", "head"])
    return sinks.isel(condition=seen) if seen.any() else sinks.sel(condition=["filled"])


def peak_activation(sinks: xr.Dataset) -> go.Figure:
    """The largest entry of each block's output on a log axis, with its dimension and position."""
    sinks = with_dimensions(sinks).sortby("layer")
    figure, layers = _PEAK.figure(sinks), sinks["layer"].values.tolist()
    for name in sinks["condition"].values.tolist():
        figure.update_traces(
            text=[peak_site(sinks, name, layer) for layer in layers],
            hovertemplate="%{y:,.4~r} at %{text}",
            selector={"name": style.as_text(condition_label(name))},
        )
    peak = highest_peak(sinks)
    layer, size = int(peak["layer"]), float(peak["mean"])
    third = 3 * (layer - layers[0]) // (layers[-1] - layers[0] + 1)
    text = peak_site(sinks, "plain", layer, with_count=False)
    arrow = {"ax": 0, "ay": -22, "arrowwidth": 1, "xanchor": ("left", "center", "right")[third]}
    figure.add_annotation(x=layer, y=log10(size), text=text, **arrow)
    return figure.update_yaxes(type="log", tickformat=",~r", dtick="D2", zeroline=False)


def _blocks(results: Results, options: Options) -> list[Block]:
    sinks = results["sinks"]
    rate, *others = _CURVES.values()
    caption = (
        f"The share of heads that give the first token more than {sinks.attrs['sink_threshold']:g} "
        f"of their attention, on average over {sinks.attrs['sink_rate_over']}. A sink on any "
        f"other token does not count here. {which_first_token(sinks)}"
    )
    blocks: list[Block] = [
        *draw(sinks, replace(rate, caption=caption)),
        _PEAK.chart(sinks, peak_activation(sinks)),
        *(chart for curve in others for chart in draw(_runs_with(sinks, curve.y), curve)),
        _new_sinks(sinks, trace_of(results, sinks)),
    ]
    return measured_on(experiment_of(sinks), blocks)


def _top_neurons(sinks: xr.Dataset, trace: xr.Dataset) -> dict[tuple[int, int], Markup]:
    """Map each traced sink's prompt and place in the question to a link to its top neuron."""
    links, link = {}, Markup('<a href="#sinks-traced">{}</a>')
    for sink in traced_sinks(trace).to_dict("records"):
        if (prompt := sink["prompt_index"]) in sinks["prompt"].values and "text_tokens" in sinks:
            n_tokens = len(json.loads(sinks["text_tokens"].sel(prompt=prompt).item()))
            neuron = neurons_in_words(sink["neurons"], 1)
            links[prompt, n_tokens + sink["from_end"]] = link.format(neuron)
    return links


def _tracing(found: pd.DataFrame, sinks: xr.Dataset, trace: xr.Dataset) -> list[Markup | str]:
    """Return, for each new sink, a link to its top neuron, or else why it was not traced."""
    links, cells = _top_neurons(sinks, trace), list[Markup | str]()
    for prompt, condition, index in found[["prompt", "condition", "index"]].values.tolist():
        if condition != "filled":
            cells.append("not traced: a control")
        elif prompt not in trace["prompt"].values:
            cells.append("not traced: past trace.limit")
        else:
            cells.append(links.get((prompt, index), "not found by the trace"))
    return cells


def _new_sinks(sinks: xr.Dataset, trace: xr.Dataset | None) -> Table | Note:
    meaning = (
        "A new sink is a question token whose residual norm, after some block, is "
        f"{sinks.attrs['new_sink_norm_ratio']:g} times the question's median or more, but not in "
        "the plain run."
    )
    found = list_new_sinks(sinks)
    if found.empty:
        return Note(f"No new sinks were found. {meaning}")
    found["order"] = found["condition"].map(sinks["condition"].values.tolist().index)
    found["is_traced"] = False
    order = "The filler's come first, by norm"
    if trace is not None:
        found["tracing"] = pd.Series(_tracing(found, sinks, trace), dtype=object)
        found["is_traced"] = [isinstance(cell, Markup) for cell in found["tracing"]]
        order = (
            f"The trace took only the filled run of {count(trace.sizes['prompt'], 'prompt')}, "
            f"out of {sinks.sizes['prompt']:,}. Its sinks come first, then the filler's others, "
            "by norm"
        )
    shown = found.sort_values(["is_traced", "order", "norm"], ascending=[False, True, False])
    rows = [
        [
            PromptCell(row["prompt"]),
            condition_label(row["condition"]),
            repr(row["token"]),
            row["index"],
            row["layer"],
            *(number(row["plain_norm"]), number(row["norm"])),
            *(percent(row["plain_attention"]), percent(row["attention"])),
        ]
        for row in shown.to_dict("records")
    ]
    caption = (
        f"{meaning} The layer is where the norm stands out most; "
        f"attention is from later tokens, averaged over heads, in its strongest layer. {order}, "
        "with up to 8 for each prompt and condition."
    )
    columns = ["Prompt", "Condition", "Token", "Index in question", "Layer"]
    columns += ["Plain norm", "Norm", "Plain attention", "Attention"]
    if trace is not None:
        columns.append("Traced to")
        for row, cell in zip(rows, shown["tracing"], strict=True):
            row.append(cell)
    return Table("New sinks", caption, columns, rows, _ROWS)


def _prompt_parts(results: Results) -> Callable[[int], PromptPart]:
    found = list_new_sinks(results["sinks"]).query("condition == 'filled'")
    sentence = Markup(
        '<p>New sink: <mark class="sink">{shown}</mark>, question token {index}. After layer '
        "{layer} its norm is {norm:.0f}, against {plain_norm:.0f} without the filler.</p>"
    )

    def part(prompt: int) -> PromptPart:
        sinks = found[found["prompt"] == prompt]
        rows = sinks.assign(shown=visible(sinks["token"])).to_dict("records")
        markup = Markup().join(sentence.format_map(row) for row in rows)
        return PromptPart(markup, marked_tokens=sinks["index"].tolist())

    return part


SINKS = Topic(
    "Sinks",
    ("sinks",),
    _blocks,
    order=30,
    prompt_measures=(PromptMeasure("sinks", "n_new_sinks", "New sinks", "{:.0f}".format, rank=70),),
    prompt_parts=_prompt_parts,
    settings=partial(
        provenance_rows,
        unlisted=("token_scope", "sink_threshold", "sink_rate_over", "new_sink_norm_ratio"),
    ),
)
