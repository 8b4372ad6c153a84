"""The evidence of the sink audit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from markupsafe import Markup

from sinklens.report import style
from sinklens.report.blocks import Block, Chart, Html, Options, Table, measured_on
from sinklens.report.charts import Curve, Line, Map, bar_chart, layer_lines, whiskers
from sinklens.report.head.facts import MEANS, RANKS, ranked_table
from sinklens.report.topic import HeadFact, PromptMeasure, Topic
from sinklens.results.experiment import experiment_of
from sinklens.results.lookup import Results
from sinklens.results.means import commonest, estimate, overall
from sinklens.results.new_sinks import first_tokens_neurons
from sinklens.results.sink_audit import (
    CONTROL,
    FORMED_AFTER,
    LEAST_MARKED,
    has_massive,
    kept_windows,
    loss_changes,
    massive_layer,
    peaks_by_layer,
    tokens_of,
    undone,
    worth_showing,
)
from sinklens.results.wording import (
    count,
    number,
    percent,
    quote,
    signed,
)

_INTERVENTIONS = {
    "hidden": "sink hidden",
    "hidden_late": f"hidden after {FORMED_AFTER} tokens",
    "values_zero": "its values at zero",
    "activation_zero": "peak at zero",
    "activation_mean": "peak at its mean",
}
_WINDOW_CONTROL = f"window{CONTROL}"
_MARKED_WINDOWS, _MARKED_TOKENS = 3, 256
_LOG_AXIS = {"type": "log", "tickformat": ",~r", "dtick": "D2"}
_MAP = Map(
    "layer",
    "head",
    "sink_score",
    title="Sinks by head",
    label="Attention on one key",
    caption="The share of its attention that each head gives to its most attended token, from the "
    "later tokens that can see it, or to its learned sink if that gets more. Above 0.3, it has a "
    "sink.",
)
_RATE = Curve(
    "layer",
    "sink_rate",
    title="Heads with a sink, by layer",
    label="Heads resting on any token",
    caption="The share of heads that have a sink, whether on the first token or on another.",
)
_PEAK = Curve(
    "layer",
    "peak_activation",
    title="The largest activation, by layer",
    label="Size of the largest entry",
    caption="The largest entry of each block's output, on a log axis. The last block's is large "
    "at many tokens, so the answer counts it only where it alone has a massive activation.",
)


def _measured(ablations: xr.Dataset) -> list[str]:
    return [name for name in _INTERVENTIONS if name in ablations["condition"].values]


def ablation_bars(ablations: xr.Dataset) -> go.Figure:
    """The change in loss under each intervention on the sink, beside its control."""
    changes, names = loss_changes(ablations), _measured(ablations)
    figure = go.Figure()
    for label, ending, colour in (
        ("intervention", "", style.RED),
        ("control", CONTROL, style.GREY),
    ):
        bars = changes.sel(condition=[name + ending for name in names])
        figure.add_bar(
            name=label,
            x=list(range(len(names))),
            y=bars["mean"].values,
            marker_color=style.translucent(colour, 0.4),
            marker_line={"color": colour, "width": 1.5},
            error_y=whiskers(bars),
            hovertemplate="%{y:.3g}",
        )
    axis = style.ticks([_INTERVENTIONS[name] for name in names], width=12)
    return style.styled(
        figure, height=340, xaxis=axis, yaxis={"title": "Change in loss (nats)", **style.FROM_ZERO}
    )


def _window_labels(ablations: xr.Dataset) -> dict[str, str]:
    labels = {}
    for name, window in kept_windows(ablations).items():
        labels[name] = f"last {window['n_keys']}"
        if window["first"]:
            labels[name] += f" and first {window['first']}"
        if name == _WINDOW_CONTROL:
            labels[name] = f"control: {labels[name]}"
    return labels


def window_bars(ablations: xr.Dataset) -> go.Figure:
    """The change in loss in a sliding window, with more and more of the first tokens kept."""
    changes = loss_changes(ablations)
    bars = [
        Line(
            label, changes.sel(condition=name), style.GREY if name == _WINDOW_CONTROL else style.RED
        )
        for name, label in _window_labels(ablations).items()
    ]
    return bar_chart(bars, "Change in loss (nats)").update_layout(height=340)


def _ablation_blocks(ablations: xr.Dataset) -> list[Block]:
    over = f"Whiskers are 95% intervals over {count(ablations.sizes['prompt'], 'window')} of text."
    of_sink = (
        f"The controls do the same to the ordinary token at position "
        f"{ablations.attrs['control_position']}, or to as many ordinary entries. {over}"
    )
    if why_no_mean := ablations.attrs.get("why_no_mean"):
        of_sink += f" {why_no_mean}"
    of_windows = (
        "Each query of every head sees only these keys. The control, in grey, has as many as the "
        "widest, all recent. Positions stay as they were, where StreamingLLM renumbers them, and "
        f"transformers by default shifts them after a cache is trimmed. {over} For a plan in which "
        "some heads keep everything: sinklens run cache."
    )
    labels = {"plain": "plain"}
    for name in _measured(ablations):
        labels |= {name: _INTERVENTIONS[name], name + CONTROL: f"control: {_INTERVENTIONS[name]}"}
    changes, rows = loss_changes(ablations), []
    for name, label in (labels | _window_labels(ablations)).items():
        run = ablations.sel(condition=name)
        loss, rate = float(run["loss"].mean()), float(run["sink_rate"].mean())
        rows.append(
            [
                label,
                round(loss, 3),
                round(float(np.exp(loss)), 2),
                None if name == "plain" else quote(changes.sel(condition=name), signed),
                None if np.isnan(rate) else percent(rate),
                undone(ablations, name) if name in _INTERVENTIONS else "",
            ]
        )
    columns = ["Condition", "Loss", "Perplexity", "Change", "Heads with the sink", "Undone?"]
    caption = "Losses are in nats. The sinks are measured again under each intervention."
    charts = [Chart("What breaks without the sink", of_sink, ablation_bars(ablations), True)]
    if _window_labels(ablations):
        charts.append(Chart("What a KV cache must keep", of_windows, window_bars(ablations), True))
    return [*charts, Table("The loss under every condition", caption, columns, rows)]


def _marked_text(survey: xr.Dataset) -> Html:
    shown, paragraphs = survey.isel(prompt=slice(_MARKED_WINDOWS)), []
    for tokens, rates in zip(tokens_of(shown), shown["token_sink_rate"].values, strict=True):
        pieces = []
        for position, token in enumerate(tokens[:_MARKED_TOKENS]):
            if position < len(rates) and rates[position] >= LEAST_MARKED:
                mark = Markup('<mark class="sink" title="position {}">{}<sup>{}</sup></mark>')
                token = mark.format(position, token.replace("\n", "↵"), percent(rates[position]))
            pieces.append(token)
        paragraphs.append(Markup("<p>{}</p>").format(Markup().join(pieces)))
    caption = (
        f"Up to {_MARKED_TOKENS} tokens of each of the first {count(len(paragraphs), 'window')}. A "
        "token is marked, with its share of the heads, if it is the sink of 1% of them or more."
    )
    return Html("The sinks in the text", caption, Markup().join(paragraphs))


def _massive_table(survey: xr.Dataset) -> Table:
    rows = []
    for layer in survey["layer"].values.tolist():
        at_layer = survey.sel(layer=layer)
        n_massive = float(at_layer["n_massive"].mean())
        top = at_layer.isel(rank=slice(max(round(n_massive), 1)))
        dimensions = Counter(top["largest_dimension"].values.ravel().tolist())
        (position,), _ = commonest(top["largest_position"].isel(rank=0))
        rows.append(
            [
                layer,
                number(float(at_layer["peak_activation"].mean())),
                number(float(at_layer["median_activation"].mean())),
                number(n_massive),
                ", ".join(
                    str(dimension) for dimension, _ in dimensions.most_common(top.sizes["rank"])
                ),
                position,
            ]
        )
    caption = (
        "Means over windows. An entry of a block's output is massive if its size is above 100, and "
        "above 1,000 times the median. The dimensions are the commonest of up to five such, or of "
        "the largest entry."
    )
    columns = ["Layer", "Largest", "Median", "Massive entries", "Dimensions", "Position"]
    return Table("Massive activations, by layer", caption, columns, rows)


def _neuron_table(neurons: xr.Dataset) -> Table:
    rows = [
        [layer, neuron, percent(share)] for layer, neuron, share in first_tokens_neurons(neurons)
    ]
    caption = "Each one's share of the first token's residual, in the first window."
    return Table(
        "The neurons that make the first sink", caption, ["Layer", "Neuron", "Share"], rows
    )


def _in_windows(chart: Chart) -> Chart:
    return replace(chart, caption=chart.caption.replace("over prompts", "over windows"))


def _blocks(results: Results, options: Options) -> list[Block]:
    results = worth_showing(results)
    blocks: list[Block] = []
    if (survey := results.get("audit")) is not None:
        strongest = np.maximum(survey["sink_score"], survey["learned_sink_score"])
        drawn = survey.assign(sink_score=survey["sink_score"].copy(data=strongest))
        charts = [plot.chart(drawn) for plot in (_MAP, _RATE, _PEAK)]
        charts[1].figure.update_yaxes(tickformat="~%")
        charts[2].figure.update_yaxes(_LOG_AXIS)
        blocks += [*map(_in_windows, charts), _marked_text(survey)]
    if "sink_ablations" in results:
        blocks += _ablation_blocks(results["sink_ablations"])
    if "sink_neurons" in results:
        blocks.append(_neuron_table(results["sink_neurons"]))
    if survey is not None:
        blocks.append(_massive_table(survey))
    audited = (results[name] for name in AUDIT.analyses if name in results)
    return measured_on(experiment_of(next(audited)), blocks) if blocks else []


def _head_facts(results: Results) -> Iterator[HeadFact]:
    if (survey := results.get("audit")) is not None:
        lines = [
            ("attention on its most attended token", survey, "sink_score", percent),
            ("attention on the first token", survey, "first_token_score", percent),
        ]
        if (survey["learned_sink_score"] > LEAST_MARKED).any():
            lines.append(("attention on its learned sink", survey, "learned_sink_score", percent))
        caption = f"{MEANS.replace('prompts', 'windows of text')} {RANKS}"
        yield from ranked_table("Its sink", caption, "Value", lines)


def _compared(runs: Sequence[tuple[str, Results]]) -> list[Block]:
    audits = [(label, results) for label, results in runs if "audit" in results]
    if not audits:
        return []
    blocks: list[Block] = []
    for plot in (_PEAK, _RATE):
        lines = [Line(label, estimate(results["audit"], plot.y)) for label, results in audits]
        figure = layer_lines(lines, plot.label).update_layout(showlegend=True)
        figure.update_yaxes(_LOG_AXIS if plot is _PEAK else {"tickformat": "~%"})
        blocks.append(Chart(plot.title, "Bands are 95% intervals over windows.", figure, True))
    cells = {label: _in_figures(results) for label, results in audits}
    measures = dict.fromkeys(measure for of_run in cells.values() for measure in of_run)
    rows = [[name, *(of_run.get(name) for of_run in cells.values())] for name in measures]
    caption = (
        "Changes in loss are in nats per token, with 95% intervals over windows. Each run stands "
        "by itself in this table."
    )
    return [Table("The audits side by side", caption, ["Measure", *cells], rows), *blocks]


def _in_figures(results: Results) -> dict[str, object]:
    survey = results["audit"]
    cells: dict[str, object] = {
        "Heads with a sink": quote(overall(survey, "sink_rate"), percent),
        "Largest activation": number(float(peaks_by_layer(survey).max())),
        "The layer where it is first massive": massive_layer(survey)
        if has_massive(survey)
        else None,
    }
    if "gu_sink_rate" in survey:
        cells["Gu et al.'s sink rate"] = quote(overall(survey, "gu_sink_rate"), percent)
    cells["The windows start with a BOS"] = survey.attrs["bos"]
    if (ablations := worth_showing(results).get("sink_ablations")) is not None:
        changes = loss_changes(ablations)
        labels = {name: _INTERVENTIONS[name] for name in _measured(ablations)}
        labels |= _window_labels(ablations)
        cells["Loss"] = round(float(ablations["loss"].sel(condition="plain").mean()), 2)
        for name, label in labels.items():
            cells[f"Change: {label}"] = quote(changes.sel(condition=name), signed)
    return cells


AUDIT = Topic(
    "Sink audit",
    ("audit", "sink_neurons", "sink_ablations"),
    _blocks,
    order=28,
    compared=_compared,
    head_facts=_head_facts,
    prompt_measures=(
        PromptMeasure("audit", "sink_rate", "Heads with a sink", percent, 90),
        PromptMeasure("sink_ablations", "loss", "Loss", number, 91, conditions=("plain", "plain")),
    ),
)
