"""Function types, and whether the filler affects some kinds of head more than others.

The types, and the bars that count them, are those of MAPS (Elhelo and Geva 2024).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from sinklens.errors import check_choice
from sinklens.report import style
from sinklens.report.blocks import Block, Chart, LayerRanges, Options, Table
from sinklens.report.charts import Line, line_chart, lines_of, type_grid
from sinklens.report.head.facts import decimal, head_values, measured_heads
from sinklens.report.heads import list_numbers
from sinklens.report.settings import short_name
from sinklens.report.style import FUNCTION_LOOKS, RESPONSE_LOOKS
from sinklens.report.topic import Head, HeadFact, Topic
from sinklens.report.viewer.tokens import PART, visible
from sinklens.results.head_types import (
    MEASURED_RECALL,
    UNCERTAIN_BELOW,
    by_type,
    in_common,
    is_by_classifier,
    members,
    overlaps,
    range_labels,
    shuffle_test,
    type_counts,
    types_of,
    uncertain_counts,
    within_layers,
)
from sinklens.results.labels import FUNCTION_TYPES, Agreement, label_agreement
from sinklens.results.lookup import Results, results_of
from sinklens.results.means import without_own_baseline
from sinklens.results.wording import (
    BASELINE_LABELS,
    count,
    in_studies,
    p_value,
    percent,
    points,
    quote,
    quote_each,
    span,
    tally,
    with_share,
)

READING_TYPES = (
    "A head's type is what its weights map a token to. General: something defined for any string, "
    "such as itself. Language: an inflection, affix, pronoun, continuation or translation. "
    "Semantic: something that takes knowledge of the world or of meaning. Unnatural: a clear "
    "pattern with no recognisable function."
)
PATTERNS = [name for name in style.FUNCTION_LOOKS if name != "none"]
# Recovered from the percentages in the paper's charts.
PUBLISHED = xr.DataArray(
    [[4, 2, 1, 6], [5, 4, 5, 2], [7, 4, 4, 2], [5, 7, 3, 5]],
    coords={"range": range_labels([0, 8, 16, 24, 32]), "type": PATTERNS},
)
_PUBLISHED_TITLE = (
    "<b>Pythia 6.9B, published</b> (Elhelo and Geva 2024)<br>"
    "<i>a different measurement: people labelled a sample</i>"
)
_MAX_ROOMY_BARS = 6
_FEATURES = {
    "copy": "First targets that copy their source",
    "alike_spelling": "Targets that begin as their source does",
    "grammar": "Mappings that follow a rule of grammar",
    "related_first": "First targets close in meaning to their source",
    "related_targets": "Targets close in meaning to their source",
    "alike_targets": "Mean cosine between a source's targets",
    "commonest_target": "Mappings that hold the commonest target",
    "shared_targets": "Pairs of mappings that share a target",
    "word_sources": "Sources that are whole words",
    "function_sources": "Sources among the 100 commonest English words",
}
_SIGNIFICANT = 0.05


def type_map(census: xr.Dataset) -> go.Figure:
    """Each head's function type. Those that the classifier is unsure of are paler."""
    types, is_uncertain = types_of(census, "function_type"), None
    if is_by_classifier(census):
        is_uncertain = census["confidence"] < UNCERTAIN_BELOW
    return type_grid(types, FUNCTION_LOOKS, "not labelled", is_uncertain)


def type_by_response(census: xr.Dataset, responses: xr.Dataset) -> go.Figure:
    """How the heads of each function type divide among response types, beside the prose control."""
    types, responses = in_common(census, responses)
    panels = {"Filler": types_of(responses, "response_type")}
    if "prose_response_type" in responses:
        panels["Prose control"] = responses["prose_response_type"]
    figure = style.panels(list(panels))
    for column, response in enumerate(panels.values(), start=1):
        both = members(types, FUNCTION_LOOKS) & members(response, RESPONSE_LOOKS, "response")
        counts = both.sum(["layer", "head"]).transpose("type", "response")
        heatmap = go.Heatmap(
            z=(counts / counts.sum("response").clip(min=1)).values,
            x=list(RESPONSE_LOOKS),
            y=list(FUNCTION_LOOKS),
            text=[[with_share(n, sum(row)) for n in row] for row in counts.values.tolist()],
            texttemplate="%{text}",
            textfont={"size": 12},
            coloraxis="coloraxis",
            xgap=2,
            ygap=2,
            hovertemplate="%{y}, %{x}: %{text}<extra></extra>",
        )
        figure.add_trace(heatmap, row=1, col=column)
    figure.update_xaxes(title="Response type", showline=False)
    figure.update_yaxes(autorange="reversed", showgrid=False, showline=False, ticks="")
    figure.update_yaxes(title="Function type", col=1)
    bar = {**style.colour_bar("Share of the row's heads"), "tickformat": ".0%"}
    colours = {"colorscale": "Blues", "cmin": 0, "cmax": 1, "colorbar": bar}
    return style.styled(figure, height=340, margin={"t": 32}, coloraxis=colours)


def displacement_by_type(census: xr.Dataset, displacement: xr.Dataset) -> go.Figure:
    """`relative_norm` by function type, as measured and within layers, beside its controls."""
    check_choice("variable", "relative_norm", [str(name) for name in displacement.data_vars])
    types, shift = in_common(census, without_own_baseline(displacement))
    kinds = [name for name in FUNCTION_TYPES if (types == name).any()]
    axis, panels = style.ticks(kinds), {}
    places = {"type": axis["tickvals"]}
    for title, statistic in {"As measured": by_type, "Adjusted for layer": within_layers}.items():
        means = statistic(shift["relative_norm"], types).assign_coords(places)
        panels[title] = [Line("filler", means, style.RED)]
        if "control_relative_norm" in shift:
            controls = statistic(shift["control_relative_norm"], types).assign_coords(places)
            panels[title] += lines_of(controls, "control")
    axis["ticktext"] = [f"{name}<br>n = {int((types == name).sum())}" for name in kinds]
    borders = [at + 0.5 for at in range(len(kinds) - 1)]
    axis["minor"] = {"tickvals": borders, "showgrid": True, "gridcolor": "#C9CDD3"}
    label, gap = "Displacement / size of the output", 0.6 / max(len(panels[title]), 4)
    figure = line_chart(panels, "type", label, gap, False, title="Function type", **axis)
    figure.update_yaxes(title="Difference from the layer's other heads", col=2)
    return figure.update_yaxes(tickformat="~%").update_layout(height=440)


def _findings(results: Results) -> list[str]:
    census = results["census"]
    types = census["function_type"]
    source, remark = labeller(census), ""
    if "classifier_type" in census:
        remark = f"; sinklens's classifier {_agrees(label_agreement(census))}"
    elif (uncertain := uncertain_counts(census, 1)) is not None:
        remark = f"; confidence is below {UNCERTAIN_BELOW:.0%} for {int(uncertain.sum()):,} of them"
    return [
        f"Among {count(int((types != '').sum()), 'head')} {source}, the function types are "
        f"{tally(types, PATTERNS)}, and {int((types == 'none').sum()):,} with no pattern"
        f"{remark}."
    ]


def _agrees(agreement: Agreement) -> str:
    kappa = "undefined" if math.isnan(agreement.kappa) else f"{agreement.kappa:.2f}"
    return f"agrees on {agreement.share:.0%} of them (Cohen's kappa {kappa})"


def _blocks(results: Results, options: Options) -> list[Block]:
    census = results["census"]
    caption = f"Heads are {labeller(census)}. Click a cell for its evidence. {READING_TYPES}"
    chart = Chart("Type of each head", caption, type_map(census))
    confusion = [_confusion(census)] if "classifier_type" in census else []
    return [chart, _counts(census, options.layer_ranges), *confusion]


def _counts(census: xr.Dataset, layer_ranges: LayerRanges) -> Table:
    counts = type_counts(census, layer_ranges)
    rows = [_row(label, counts.sel(range=label)) for label in counts["range"].values.tolist()]
    rows += [
        _row("All ranges", counts.sum("range")),
        _row("Pythia 6.9B, published sample", PUBLISHED.sum("range")),
    ]
    n_labelled = int((census["function_type"] != "").sum())
    n_outside = n_labelled - int(counts.sum())
    n_heads = int(census.attrs["n_layers"] * census.attrs["n_heads"])
    covered = "all" if n_labelled == n_heads else f"the {n_labelled:,} labelled"
    return Table(
        "Counts of head types",
        "Percentages are of the heads with a pattern. "
        f"The counts cover {covered} of the model's {count(n_heads, 'head')}"
        + (f", less {n_outside:,} outside the ranges." if n_outside else ".")
        + " The last row is a different measurement (Elhelo and Geva 2024).",
        ["Layers", *PATTERNS, "With a pattern", "none"],
        rows,
    )


def _row(label: str, counts: xr.DataArray) -> list[object]:
    heads = counts.sel(type=PATTERNS).values.tolist()
    none = int(counts.sel(type="none")) if "none" in counts["type"] else "not given"
    return [label, *(with_share(n, sum(heads)) for n in heads), sum(heads), none]


def _confusion(census: xr.Dataset) -> Table:
    agreement = label_agreement(census)
    recall = {
        name: "no heads" if math.isnan(share) else f"{share:.0%}"
        for name, share in agreement.recall.items()
    }
    return Table(
        "Agreement with the classifier",
        f"Rows are the types of {count(agreement.n_heads, 'head')} {labeller(census)}, and columns "
        f"those given by sinklens's classifier, which {_agrees(agreement)}. Recall is the share "
        "of a row that the classifier finds.",
        ["Label", *FUNCTION_TYPES, "Recall"],
        [[name, *agreement.confusion.loc[name], recall[name]] for name in FUNCTION_TYPES],
    )


def _crossed(results: Results, analysis: str) -> bool:
    return analysis in results and overlaps(results["census"], results[analysis])


def _filler_findings(results: Results) -> list[str]:
    if not _crossed(results, "displacement"):
        return []
    types, displacement = in_common(results["census"], results["displacement"])
    norms = displacement["relative_norm"]
    test = shuffle_test(norms, types)
    if test is None:
        return [
            "Whether the filler moves some kinds of head more than others cannot be told from "
            "depth here: no measured layer holds heads of two types."
        ]
    name, chance = test
    means = by_type(norms, types).dropna("type", subset=["mean"]).sortby("mean")
    least, most = means.isel(type=0), means.isel(type=-1)
    answer = (
        "The filler moves some kinds of head more than others, even within a layer"
        if chance < _SIGNIFICANT
        else "Within a layer, there is no clear sign that the filler moves some kinds of head more "
        "than others"
    )
    # Or the narrow interval would seem to contradict the answer.
    caveat = "" if chance < _SIGNIFICANT else ", which chance could give,"
    return [
        f"{answer} ({p_value(chance)}, shuffling types within layers). Displacement runs from "
        f"{quote(least, percent)} in {_heads(least['type'].item())} to {quote(most, percent)} in "
        f"{_heads(most['type'].item())}; the clearest gap to other heads of the same layers"
        f"{caveat} is in {_heads(name)}, "
        f"{quote(within_layers(norms, types).sel(type=name), points)} percentage "
        f"points{_control_gaps(displacement, types, name)}."
    ]


def _heads(name: str) -> str:
    return "heads with no pattern" if name == "none" else f"{name} heads"


def _control_gaps(displacement: xr.Dataset, types: xr.DataArray, name: str) -> str:
    if "control_relative_norm" not in displacement:
        return ""
    gaps = within_layers(displacement["control_relative_norm"], types).sel(type=name)
    return f" (controls: {quote_each(gaps, points)})"


def _filler_blocks(results: Results, options: Options) -> list[Chart]:
    census, charts = results["census"], []
    if _crossed(results, "responses"):
        caption = (
            "The number of heads with each pair of types, and their share of the row. Rows that "
            "look alike mean that what a head's weights do says little of how it treats the "
            "filler. Both types vary with depth, which is not adjusted for here. Response types "
            f"are sinklens's own. {_scope(census, results['responses'])}"
        )
        figure = type_by_response(census, results["responses"])
        charts.append(Chart("Function type by response type", caption, figure))
    if _crossed(results, "displacement"):
        displacement = results["displacement"]
        caption = (
            "Left: how far the filler moves the outputs of each type's heads, over their size in "
            f"{BASELINE_LABELS[displacement.attrs['baseline']]}. Type is confounded with depth, so "
            "right: the difference, in percentage points, between a type's heads and the other "
            "heads of the same layer, pooled over the layers that hold both. Bars are 95% "
            "intervals over prompts, where there are several: they hold for these very heads, and "
            "a type with few heads can differ by chance. The finding allows for that "
            f"by shuffling types within layers. Types with no heads are left out. "
            f"{_scope(census, displacement)}"
        )
        figure = displacement_by_type(census, displacement)
        charts.append(Chart("Displacement by function type", caption, figure))
    return charts


def _scope(census: xr.Dataset, other: xr.Dataset) -> str:
    layers = in_common(census, other)[0]["layer"].values.tolist()
    return f"Labelled heads of layer{'s' if layers[1:] else ''} {list_numbers(layers)}."


def type_bars(
    census: xr.Dataset, layer_ranges: LayerRanges = 4, published: bool = True
) -> go.Figure:
    """Each type's share of the heads with a pattern, beside the `published` Pythia 6.9B counts.

    `layer_ranges` is a number of ranges, or their edges, such as [0, 2, 6, 12]. A hatched strip
    marks the part of each segment whose `confidence` is low, and the title gives the classifier's
    measured recall of each type.
    """
    ours = type_counts(census, layer_ranges)
    model = style.as_text(short_name(census.attrs["model"]))
    title = f"<b>{model}</b><br>{style.as_text(labeller(census))}"
    if is_by_classifier(census):
        recalls = [f"{name} {share:.0%}" for name, share in MEASURED_RECALL.items()]
        title += f"<br><i>its recall on Pythia-1.4b: {recalls[0]},<br>{', '.join(recalls[1:])}</i>"
    panels = {title: ours}
    if published:
        panels[_PUBLISHED_TITLE] = PUBLISHED
    widths = [min(max(counts.sizes["range"], 3), 7) for counts in panels.values()]
    figure = style.panels(list(panels), column_widths=widths, horizontal_spacing=0.06)
    for column, counts in enumerate(panels.values(), start=1):
        _draw_bars(figure, counts, column)
    if (uncertain := uncertain_counts(census, layer_ranges)) is not None:
        figure.add_trace(_uncertain_strips(ours, uncertain), row=1, col=1)
    figure.update_yaxes(range=[0, 1], tickformat=".0%")
    figure.update_yaxes(title="Share of heads with a pattern", col=1)
    figure.update_layout(barmode="stack", uniformtext={"minsize": 10, "mode": "hide"})
    legend = {**style.LEGEND_ABOVE_TITLES, "traceorder": "normal"}
    return style.styled(figure, height=530, margin={"t": 116}, legend=legend)


def labeller(census: xr.Dataset) -> str:
    source = census.attrs["labelled_by"]
    return (
        "labelled by sinklens's classifier" if source == "classifier" else f"labelled in {source}"
    )


def _draw_bars(figure: go.Figure, counts: xr.DataArray, column: int) -> None:
    totals = counts.sel(type=PATTERNS).sum("type")
    ranges = counts["range"].values.tolist()
    for name in PATTERNS:
        heads = counts.sel(type=name)
        texts = map(with_share, heads.values.tolist(), totals.values.tolist())
        bar = go.Bar(
            name=name,
            legendgroup=name,
            showlegend=column == 1,
            x=ranges,
            y=(heads / totals.clip(min=1)).values,
            text=list(texts),
            textposition="inside",
            insidetextanchor="middle",
            textangle=0,
            textfont={"size": 11},
            marker={
                "color": style.FUNCTION_LOOKS[name].colour,
                "line": {"color": "white", "width": 1},
            },
            hovertemplate=f"Layers %{{x}}, {name}: %{{text}}<extra></extra>",
        )
        figure.add_trace(bar, row=1, col=column)
    ticks = ranges
    if len(ranges) <= _MAX_ROOMY_BARS:
        ticks = [f"{label}<br>{_sizes(counts.sel(range=label))}" for label in ranges]
    figure.update_xaxes(
        title="Layers", type="category", tickvals=ranges, ticktext=ticks, col=column
    )


def _uncertain_strips(counts: xr.DataArray, uncertain: xr.DataArray) -> go.Bar:
    """At the edge of each segment, so that its text stays legible."""
    heads, unsure = (each.sel(type=PATTERNS).values for each in (counts, uncertain))
    totals = heads.sum(1, keepdims=True).clip(min=1)
    rows, columns = cells = np.nonzero(unsure)
    return go.Bar(
        name="uncertain",
        x=counts["range"].values[rows].tolist(),
        y=(unsure / totals)[cells],
        # With a base of its own, a bar lies over the stack and not on top of it.
        base=((heads.cumsum(1) - heads) / totals)[cells].tolist(),
        offset=0.28,
        width=0.12,
        marker={
            "color": "white",
            "line": {"color": "#333333", "width": 0.5},
            "pattern": {"shape": "/", "fgcolor": "#333333", "size": 4, "solidity": 0.35},
        },
        hovertext=[
            f"{PATTERNS[column]}: {n} of {total} uncertain"
            for column, n, total in zip(columns, unsure[cells], heads[cells], strict=True)
        ],
        hovertemplate="Layers %{x}, %{hovertext}<extra></extra>",
    )


def _sizes(counts: xr.DataArray) -> str:
    if not counts.sum():
        return "no labels"
    in_bar = f"n = {int(counts.sel(type=PATTERNS).sum())}"
    if "none" not in counts["type"]:
        return in_bar
    return f"{in_bar}<br>+ {int(counts.sel(type='none'))} none"


def _across(runs: Sequence[Results]) -> list[tuple[int, str]]:
    types = [each["function_type"] for results in runs for each in results_of(results, "census")]
    if not types:
        return []
    shares = span([float(x.isin(PATTERNS).sum() / (x != "").sum()) for x in types], percent)
    lead = in_studies(len(types))
    return [(7, f"{lead}, the weights of {shares} of the heads map tokens by a clear pattern.")]


def _opening(results: Results, options: Options) -> list[Chart]:
    caption = (
        f"{READING_TYPES} Segments give the number of heads and their share of the bar's n; "
        "heads with no pattern (none) are left out of the bars. [a, b) is layers a to b − 1. "
        "The right panel is a different measurement: people labelled a sample of another "
        "model's heads, and its counts are recovered from the published percentages. Compare "
        "shares, not counts."
    )
    if is_by_classifier(results["census"]):
        caption += (
            " The hatched strip on a segment is its uncertain share: heads whose type has a "
            f"confidence below {UNCERTAIN_BELOW:.0%}. Recall is the share of a type that the "
            "classifier found in Pythia-1.4b, which it was not fitted to, going by a language "
            "model's labels. It is lowest for language heads, so expect their share to be too low."
        )
    layers = results["census"]["layer"].values.tolist()
    if len(layers) < results["census"].attrs["n_layers"]:
        caption += f" The census covers only these layers: {list_numbers(layers)}."
    figure = type_bars(results["census"], options.layer_ranges)
    return [Chart("Head types by layer range", caption, figure)]


def _head_facts(results: Results) -> Iterator[HeadFact]:
    census = results["census"]
    names = [f"Score as {name}" for name in census["type"].values]
    names += [_FEATURES.get(name, name) for name in map(str, census["feature"].values)]
    scores, evidence = head_values(census["type_score"]), head_values(census["evidence"])
    ours = head_values(census["classifier_type"]) if "classifier_type" in census else {}
    confidence = head_values(census["confidence"]) if "confidence" in census else {}
    caption = "The classifier's score for each type, and the measures behind it, each from 0 to 1."
    for head, kind in head_values(census["function_type"]).items():
        if not kind and np.isnan(evidence[head]).all():
            continue
        title = f"Type: {kind or 'not labelled'}" + (f" (classifier: {ours[head]})" if ours else "")
        if confidence and not ours:
            # Rounded down, so that no label of the classifier's reads as certain.
            title += f" (confidence {np.floor(100 * confidence[head]).clip(max=99):.0f}%)"
        values = [decimal(value) for value in (*scores[head], *evidence[head])]
        rows = list(zip(names, values, strict=True))
        yield HeadFact(head, Table(title, caption, ["Evidence", "Value"], rows), about=title)


def _head_evidence(results: Results) -> Iterator[tuple[Head, Callable[[], Table]]]:
    census = results["census"]
    for head in measured_heads(census["salience"]):
        yield head, partial(_mappings, census, *head)


def _mappings(census: xr.Dataset, layer: int, head: int) -> Table:
    selected = census.sel(layer=layer, head=head).transpose("mapping", ...)
    columns = (selected[name].values for name in ("salient_source", "salient_target", "salience"))
    rows = [
        [*visible([source, *targets]), f"{salience:.3f}"]
        for source, targets, salience in zip(*columns, strict=True)
    ]
    caption = (
        "The tokens that the head amplifies most, by the factor under Salience, each with the "
        "tokens that it promotes most. A space shows as · and a new line as ↵."
    )
    if any(PART in cell for row in rows for cell in row):
        caption += f" {PART} is part of a character, whose bytes this run did not store."
    targets = [f"Target {rank + 1}" for rank in range(selected.sizes["rank"])]
    return Table("Tokens behind its type", caption, ["Source", *targets, "Salience"], rows)


CENSUS = Topic(
    "Head types",
    ("census",),
    _blocks,
    _findings,
    order=110,
    opening=_opening,
    across=_across,
    head_facts=_head_facts,
    head_evidence=_head_evidence,
)
TYPES_AND_FILLER = Topic(
    "Types and the filler", ("census",), _filler_blocks, _filler_findings, order=140
)
