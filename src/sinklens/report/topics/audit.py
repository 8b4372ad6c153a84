"""The sink audit: its four answers, and the evidence for each."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from markupsafe import Markup

from sinklens.report import style
from sinklens.report.blocks import Block, Chart, Html, Options, Table
from sinklens.report.charts import Curve, Line, Map, bar_chart, layer_lines, whiskers
from sinklens.report.head.facts import MEANS, RANKS, ranked_table
from sinklens.report.topic import HeadFact, Topic
from sinklens.report.topics.trace import neurons_in_words
from sinklens.results.lookup import Results
from sinklens.results.means import commonest, estimate, overall
from sinklens.results.sink_audit import (
    CONTROL,
    FORMED_AFTER,
    LEARNED,
    LEAST_SHARE,
    MOST,
    VARYING,
    has_sink,
    loss_changes,
    main_sink,
    massive_layer,
    peaks_by_layer,
    recovered_by_first,
    share_above_threshold,
    sink_positions,
    sink_shares,
)
from sinklens.results.wording import (
    count,
    in_studies,
    listed,
    number,
    percent,
    quote,
    signed,
    span,
)

_INTERVENTIONS = {
    "hidden": "sink hidden",
    "hidden_late": f"hidden after {FORMED_AFTER} tokens",
    "values_zero": "its values at zero",
    "activation_zero": "peak at zero",
    "activation_mean": "peak at its mean",
}
_LEAST_RATE, _LEAST_RISE, _LEAST_LOSS = 0.01, 0.1, 0.01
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
_RATE = Curve("layer", "sink_rate", title="Heads with a sink, by layer", label="Share of heads")
_PEAK = Curve(
    "layer",
    "peak_activation",
    title="The largest activation, by layer",
    label="Size of the largest entry",
    caption="The largest entry of each block's output, on a log axis. The last block's is large "
    "at many tokens, so the answer counts it only where it alone has a massive activation.",
)


def _tokens(survey: xr.Dataset) -> list[list[str]]:
    return [json.loads(text) for text in survey["tokens"].values]


def _where(survey: xr.Dataset) -> str:
    if has_sink(survey):
        sentences = [_the_sink(survey), _other_sinks(survey), _sliding(survey), _peak(survey)]
    else:
        sentences = [_no_sink(survey)]
        if survey["n_massive"].any():
            sentences.append(_peak(survey))
    sentences.append(_measured_on(survey))
    return " ".join(["Where are the sinks?", *filter(None, sentences)])


def _no_sink(survey: xr.Dataset) -> str:
    return (
        "This model has no sink. No position is one for more than "
        f"{percent(max(sink_shares(survey).values()))} of the heads, and a sink takes "
        f"{percent(LEAST_SHARE)}."
    )


def _the_sink(survey: xr.Dataset) -> str:
    sink = main_sink(survey)
    share = percent(sink_shares(survey)[sink])
    if sink == LEARNED:
        attention = percent(float(survey["learned_sink_score"].mean()))
        return (
            f"{share} of the heads rest on their learned sink. Those take {attention} of all "
            "attention."
        )
    positions = zip(_tokens(survey), sink_positions(survey).values(), strict=True)
    at_sink = Counter(tokens[position] for tokens, position in positions)
    commonest_token = repr(at_sink.most_common(1)[0][0])
    if sink == VARYING:
        where = f"One token of each window, at no fixed position and most often {commonest_token},"
    elif len(at_sink) == 1:
        where = f"Position {sink} ({commonest_token})"
    else:
        where = f"Position {sink} (whatever token stands there)"
    sentences = [f"{where} is a sink for {share} of the heads."]
    layers = survey["layer"].values[survey["sink_rate"].mean("prompt").values >= 0.5]
    if layers.size:
        sentences.append(f"Layer {layers[0]} is the first in which half of the heads have a sink.")
    if (learned := float(survey["learned_sink_score"].mean())) > _LEAST_RATE:
        sentences.append(f"The heads' learned sinks take {percent(learned)} of all attention.")
    return " ".join(sentences)


def _other_sinks(survey: xr.Dataset) -> str:
    others: Counter[str] = Counter()
    by_window = _tokens(survey), survey["token_sink_rate"].values, sink_positions(survey).values()
    for tokens, rates, sink in zip(*by_window, strict=True):
        others.update({tokens[at] for at in np.flatnonzero(rates >= _LEAST_RATE) if at != sink})
    if not others:
        return ""
    named = listed(f"{token!r} ({count(n, 'window')})" for token, n in others.most_common(3))
    return f"Other sinks lie at {named}."


def _sliding(survey: xr.Dataset) -> str:
    """Say how many layers slide, and what they rest on once the first token is out of view."""
    if "own_window" not in survey or not survey["own_window"].any():
        return ""
    sliding = survey.isel(layer=survey["own_window"] > 0)
    sizes = span(sliding["own_window"].values.tolist(), "{:,}".format)
    layers = f"{sliding.sizes['layer']} of {count(survey.sizes['layer'], 'layer')}"
    lead = f"Attention slides over {sizes} keys in {layers}."
    if not sliding["late_sink_score"].count():
        return (
            f"{lead} These windows are too short to show what happens once the first token is out "
            "of view: raise --window-tokens."
        )
    if main_sink(survey) == LEARNED:
        return f"{lead} A learned sink never leaves their view."
    share = share_above_threshold(sliding, "late_sink_score")
    if share < LEAST_SHARE:
        return f"{lead} Once the first token is out of their view, no token takes its place."
    is_sink = sliding["late_sink_score"] > survey.attrs["sink_threshold"]
    positions = sliding["late_sink_position"].where(is_sink, -1).values
    taking_over = Counter(
        tokens[position]
        for tokens, of_window in zip(_tokens(survey), positions, strict=True)
        for position in of_window[of_window >= 0]
    )
    named = listed(repr(token) for token, _ in taking_over.most_common(3))
    return (
        f"{lead} Once the first token is out of their view, another takes its place in "
        f"{percent(share)} of their heads, most often {named}."
    )


def _peak(survey: xr.Dataset) -> str:
    peaks, layer = peaks_by_layer(survey), massive_layer(survey)
    largest = survey.sel(layer=peaks.idxmax(), rank=0)
    (dimension,), _ = commonest(largest["largest_dimension"])
    (position,), n_there = commonest(largest["largest_position"])
    where = f"position {position}" if 2 * n_there > survey.sizes["prompt"] else "varying positions"
    kind = "massive" if survey["n_massive"].sel(layer=peaks["layer"]).any() else "not massive"
    return (
        f"A window's largest activation averages {number(float(peaks.max()))} ({kind}), in "
        f"dimension {dimension} at {where}, and has half of that size from layer {layer} on."
    )


def _measured_on(survey: xr.Dataset) -> str:
    sentences = []
    if "gu_sink_rate" in survey and has_sink(survey):
        gu_rate = percent(float(survey["gu_sink_rate"].mean()))
        sentences.append(f"Gu et al.'s sink rate, of the first token alone, is {gu_rate}.")
    bos = "start with the BOS" if survey.attrs["bos"] == "yes" else "have no BOS"
    source = f", and are of {survey.attrs['text_read']}" if "text_read" in survey.attrs else ""
    return " ".join([*sentences, f"The windows {bos}{source}."])


def _top_neurons(neurons: xr.Dataset) -> list[tuple[int, int, float]]:
    names = ("neuron_layer", "neuron", "contribution")
    return list(zip(*(neurons[f"first_token_{x}"].values.tolist() for x in names), strict=True))


def _what_makes(neurons: xr.Dataset) -> str:
    norm, patched, random = (
        number(float(neurons[f"first_token_norm{x}"])) for x in ("", "_patched", "_random")
    )
    top = neurons_in_words(_top_neurons(neurons), 2)
    return (
        f"What makes them? In the first window, the first token's norm jumps to {norm} in layer "
        f"{int(neurons['first_token_sink_layer'])}, most of all from {top}. With its top "
        f"{neurons.sizes['rank']} neurons at zero it is {patched}, and with random ones {random}."
    )


def _undone(ablations: xr.Dataset, name: str) -> str:
    """Say how the model gets its sink back under an intervention, if it does."""
    plain, changed = (ablations.sel(condition=x) for x in ("plain", name))
    other_rate = float(changed["other_sink_rate"].mean())
    if other_rate > float(plain["other_sink_rate"].mean()) + _LEAST_RISE:
        (position,), n_there = commonest(changed["other_sink_position"])
        where = f"at position {position}" if 2 * n_there > plain.sizes["prompt"] else "elsewhere"
        return f"a sink forms again {where}, for {percent(other_rate)} of the heads"
    if name == "activation_zero" and changed["later_peak"].mean() > plain["later_peak"].mean() / 2:
        return f"later blocks build a peak of {number(float(changed['later_peak'].mean()))} again"
    return ""


def _measured(ablations: xr.Dataset) -> list[str]:
    return [name for name in _INTERVENTIONS if name in ablations["condition"].values]


def _what_breaks(ablations: xr.Dataset) -> str:
    changes, clauses = loss_changes(ablations), []
    phrases = {
        "hidden": "when the sink is hidden",
        "hidden_late": "when it is hidden only once it has formed",
        "values_zero": "when its values are zero",
        "activation_zero": "when the largest activation is zero",
        "activation_mean": "when that is at its mean",
    }
    for name in _measured(ablations):
        undone = _undone(ablations, name)
        change = quote(changes.sel(condition=name), signed)
        clauses.append(f"{change} {phrases[name]}" + (f" ({undone})" if undone else ""))
    controls = changes["mean"].sel(condition=[name + CONTROL for name in _measured(ablations)])
    plain = float(ablations["loss"].sel(condition="plain").mean())
    return (
        f"What breaks without them? The loss of {plain:.2f} nats changes by "
        f"{'; by '.join(clauses)}. Doing the same to ordinary tokens or entries changes it by "
        f"{number(float(abs(controls).max()))} at most."
    )


def _what_to_keep(ablations: xr.Dataset) -> str:
    if not _window_labels(ablations):
        return (
            "What must be kept? No more than the model keeps already: a window of "
            f"{ablations.attrs['sliding_window']} tokens changes nothing, since every layer's own "
            "is as small. Set a smaller audit.window to test one."
        )
    alone = loss_changes(ablations).sel(condition="window_first_0")
    lead = (
        f"What must be kept? A sliding window of {ablations.attrs['sliding_window']} tokens "
        f"changes the loss by {quote(alone, signed)}"
    )
    if alone["mean"] < _LEAST_LOSS or alone["ci_low"] <= 0:
        return f"{lead}, so there is no clear loss for first tokens to recover."
    recovered = recovered_by_first(ablations)
    enough = [n_first for n_first, share in recovered.items() if share >= MOST]
    n_first = min(enough) if enough else max(recovered, key=recovered.__getitem__)
    tokens = "token" if n_first == 1 else f"{n_first} tokens"
    if enough:
        return f"{lead}. Keeping the first {tokens} as well recovers {percent(recovered[n_first])}."
    return (
        f"{lead}. No number of first tokens that was tried recovers {percent(MOST)} of that: at "
        f"best, the first {tokens} recover{'s' * (n_first == 1)} {percent(recovered[n_first])}."
    )


def _worth_showing(results: Results) -> Results:
    """Leave out the mechanism and the ablations of a sink that is not there."""
    if "audit" in results and not has_sink(results["audit"]):
        return {"audit": results["audit"]}
    return results


def _answers(results: Results) -> list[str]:
    results = _worth_showing(results)
    sentences = [_where(results["audit"])] if "audit" in results else []
    if "sink_neurons" in results:
        sentences.append(_what_makes(results["sink_neurons"]))
    if (ablations := results.get("sink_ablations")) is not None:
        sentences += [_what_breaks(ablations), _what_to_keep(ablations)]
    return sentences


def _headline(results: Results) -> list[str]:
    """Give all four answers where the audit is the study, and otherwise the first."""
    is_aside = any(
        "own_prompts" in results[name].attrs for name in AUDIT.analyses if name in results
    )
    return _answers(results)[: 1 if is_aside and len(results) > len(AUDIT.analyses) else None]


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
    size, names = ablations.attrs["sliding_window"], ablations["condition"].values.tolist()
    kept = [int(x.removeprefix("window_first_")) for x in names if x.startswith("window_first_")]
    labels = {f"window_first_{n}": f"last {size}" + (f" and first {n}" if n else "") for n in kept}
    if not kept:
        return {}
    return labels | {f"window{CONTROL}": f"control: last {size + max(kept)}"}


def window_bars(ablations: xr.Dataset) -> go.Figure:
    """The change in loss in a sliding window, with more and more of the first tokens kept."""
    changes = loss_changes(ablations)
    bars = [
        Line(label, changes.sel(condition=name), style.GREY if CONTROL in name else style.RED)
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
        "Each query sees only these keys. The control, in grey, has as many as the widest, all "
        f"recent. Positions stay as they were, where StreamingLLM renumbers them. {over}"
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
                f"{loss:.3f}",
                f"{np.exp(loss):,.2f}",
                "–" if name == "plain" else quote(changes.sel(condition=name), signed),
                "–" if np.isnan(rate) else percent(rate),
                _undone(ablations, name) if name in _INTERVENTIONS else "",
            ]
        )
    columns = ["Condition", "Loss", "Perplexity", "Change", "Heads with the sink", "Undone?"]
    caption = "Losses are in nats. The sinks are measured again under each intervention."
    charts = [Chart("What breaks without the sink", of_sink, ablation_bars(ablations), True)]
    if _window_labels(ablations):
        charts.append(Chart("What a window must keep", of_windows, window_bars(ablations), True))
    return [*charts, Table("The loss under every condition", caption, columns, rows)]


def _marked_text(survey: xr.Dataset) -> Html:
    shown, paragraphs = survey.isel(prompt=slice(_MARKED_WINDOWS)), []
    for tokens, rates in zip(_tokens(shown), shown["token_sink_rate"].values, strict=True):
        pieces = []
        for position, token in enumerate(tokens[:_MARKED_TOKENS]):
            if position < len(rates) and rates[position] >= _LEAST_RATE:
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
                f"{n_massive:.3g}",
                ", ".join(str(each) for each, _ in dimensions.most_common(top.sizes["rank"])),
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
    rows = [[layer, neuron, percent(share)] for layer, neuron, share in _top_neurons(neurons)]
    caption = "Each one's share of the first token's residual, in the first window."
    return Table(
        "The neurons that make the first sink", caption, ["Layer", "Neuron", "Share"], rows
    )


def _in_windows(chart: Chart) -> Chart:
    return replace(chart, caption=chart.caption.replace("over prompts", "over windows"))


def _blocks(results: Results, options: Options) -> list[Block]:
    results = _worth_showing(results)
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
    return blocks + ([] if survey is None else [_massive_table(survey)])


def _head_facts(results: Results) -> Iterator[HeadFact]:
    if (survey := results.get("audit")) is not None:
        lines = [
            ("attention on its most attended token", survey, "sink_score", percent),
            ("attention on the first token", survey, "first_token_score", percent),
        ]
        if (survey["learned_sink_score"] > _LEAST_RATE).any():
            lines.append(("attention on its learned sink", survey, "learned_sink_score", percent))
        caption = f"{MEANS.replace('prompts', 'windows of text')} {RANKS}"
        yield from ranked_table("Its sink", caption, "Value", lines)


def _across(runs: Sequence[Results]) -> list[tuple[int, str]]:
    surveys = [results["audit"] for results in runs if "audit" in results]
    if not surveys:
        return []
    rates = span([float(survey["sink_rate"].mean()) for survey in surveys], percent)
    sentence = f"{in_studies(len(surveys))}, {rates} of the heads have an attention sink"
    shown = map(_worth_showing, runs)
    ablations = [results["sink_ablations"] for results in shown if "sink_ablations" in results]
    if costs := [float(loss_changes(x)["mean"].sel(condition="hidden_late")) for x in ablations]:
        change = span(costs, signed)
        sentence += f", and hiding it once it has formed changes the loss by {change} nats"
    return [(5, f"{sentence}.")]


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
    rows = [[name, *(of_run.get(name, "–") for of_run in cells.values())] for name in measures]
    caption = (
        "Changes in loss are in nats per token, with 95% intervals over windows. Each run stands "
        "by itself in this table."
    )
    return [Table("The audits side by side", caption, ["Measure", *cells], rows), *blocks]


def _in_figures(results: Results) -> dict[str, str]:
    survey = results["audit"]
    cells = {
        "Heads with a sink": quote(overall(survey, "sink_rate"), percent),
        "Largest activation": number(float(peaks_by_layer(survey).max())),
        "The layer where it appears": str(massive_layer(survey)),
    }
    if "gu_sink_rate" in survey:
        cells["Gu et al.'s sink rate"] = quote(overall(survey, "gu_sink_rate"), percent)
    cells["The windows start with a BOS"] = survey.attrs["bos"]
    if (ablations := _worth_showing(results).get("sink_ablations")) is not None:
        changes = loss_changes(ablations)
        labels = {x: _INTERVENTIONS[x] for x in _measured(ablations)} | _window_labels(ablations)
        cells["Loss"] = f"{float(ablations['loss'].sel(condition='plain').mean()):.2f}"
        for name, label in labels.items():
            cells[f"Change: {label}"] = quote(changes.sel(condition=name), signed)
    return cells


def _compared_in_words(runs: Sequence[tuple[str, Results]]) -> list[str]:
    sentences = []
    for label, results in runs:
        if "audit" in results:
            cells = _in_figures(results)
            sentences.append(
                f"In {label}, {cells['Heads with a sink']} of the heads have a sink, and the "
                f"largest activation is {cells['Largest activation']}."
            )
    return sentences


AUDIT = Topic(
    "Sink audit",
    ("audit", "sink_neurons", "sink_ablations"),
    _blocks,
    _answers,
    order=28,
    headline=_headline,
    across=_across,
    compared=_compared,
    compared_in_words=_compared_in_words,
    head_facts=_head_facts,
)
