"""The census: each head's function type, and how many heads are of each.

The types, and the bars that count them, are those of MAPS (Elhelo and Geva 2024).
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from sinklens.report import style
from sinklens.report.blocks import Block, Chart, LayerRanges, Options, Table
from sinklens.report.cells import HeadsCell
from sinklens.report.charts import type_grid
from sinklens.report.head.facts import head_values, measured_heads
from sinklens.report.settings import short_name
from sinklens.report.style import FUNCTION_LOOKS
from sinklens.report.topic import Head, HeadFact, Topic
from sinklens.report.viewer.tokens import PART, visible
from sinklens.results.head_types import (
    PATTERNS,
    UNCERTAIN_BELOW,
    is_by_classifier,
    labeller,
    range_labels,
    type_counts,
    types_of,
    uncertain_counts,
)
from sinklens.results.labels import FUNCTION_TYPES, label_agreement
from sinklens.results.lookup import Results
from sinklens.results.type_estimates import estimate_type_counts, why_no_estimate
from sinklens.results.wording import (
    count,
    number,
    percent,
    quote,
    ranges,
    with_share,
)

READING_TYPES = (
    "A head's type is what its weights map a token to. General: something defined for any string, "
    "such as itself. Language: an inflection, affix, pronoun, continuation or translation. "
    "Semantic: something that takes knowledge of the world or of meaning. Unnatural: a clear "
    "pattern with no recognisable function."
)
# Recovered from the percentages in the paper's charts.
PUBLISHED = xr.DataArray(
    [[4, 2, 1, 6], [5, 4, 5, 2], [7, 4, 4, 2], [5, 7, 3, 5]],
    coords={"range": range_labels([0, 8, 16, 24, 32]), "type": PATTERNS},
)
_PUBLISHED_TITLE = (
    "<b>Pythia 6.9B, published</b> (Elhelo and Geva 2024)<br>"
    "<i>a different measurement: people labelled a sample</i>"
)
_CONFIDENCE = (
    "A head's confidence is the chance that a language model reading its mappings would give it "
    f"the same type. Below {UNCERTAIN_BELOW:.0%}, the type is uncertain."
)
_MAX_ROOMY_BARS, _MOST_LISTED = 6, 30
# The height that a line of text needs, as a share of the tallest bar's.
_LINE = 0.06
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


def type_map(census: xr.Dataset) -> go.Figure:
    """Map each head's function type. Those that the classifier is unsure of are paler."""
    types, is_uncertain = types_of(census, "function_type"), None
    if is_by_classifier(census):
        is_uncertain = census["confidence"] < UNCERTAIN_BELOW
    return type_grid(types, FUNCTION_LOOKS, "not labelled", is_uncertain)


def _blocks(results: Results, options: Options) -> list[Block]:
    census = results["census"]
    caption = f"Heads are {labeller(census)}."
    if is_by_classifier(census):
        caption += " An uncertain type is paler, and has a question mark."
    chart = Chart("Type of each head", caption, type_map(census))
    blocks: list[Block] = [*_opening(results, options), *_estimates(census), _members(census)]
    blocks += [chart, _counts(census, options.layer_ranges)]
    return [*blocks, _confusion(census)] if "classifier_type" in census else blocks


def _estimates(census: xr.Dataset) -> list[Table]:
    """Return the table of estimated counts. The finding says why a census has none."""
    if why_no_estimate(census) or not is_by_classifier(census):
        return []
    estimates = estimate_type_counts(census)
    rows = [
        [name, _heads(estimates.sel(type=name)), int(estimates["counted"].sel(type=name))]
        for name in FUNCTION_TYPES
    ]
    caption = (
        "How many heads a language model would label so, estimated from all of the classifier's "
        "scores, by a fit to three small English models whose heads were all model-labelled. With "
        "each left out, the estimate and the count of likeliest types were both off by up to half "
        "for language heads, so quote the 95% interval, which comes from those errors. Your own "
        "labels (sinklens labels) give exact counts."
    )
    columns = ["Type", "Estimated heads", "Heads with it as their likeliest type"]
    return [Table("Estimated number of each type", caption, columns, rows)]


def _heads(estimate: xr.Dataset) -> str:
    return quote(estimate, "{:,.0f}".format)


def _members(census: xr.Dataset) -> Table:
    types = head_values(types_of(census, "function_type"))
    caption = "Heads are written layer.head."
    groups = {"Heads": list(types)}
    if is_by_classifier(census):
        caption = f"Heads are written layer.head, the most confident first. {_CONFIDENCE}"
        confidence = head_values(census["confidence"])
        ranked = sorted(measured_heads(census["confidence"]), key=lambda head: -confidence[head])
        groups = {
            "Confident heads": [head for head in ranked if confidence[head] >= UNCERTAIN_BELOW],
            "Uncertain heads": [head for head in ranked if confidence[head] < UNCERTAIN_BELOW],
        }
    rows = []
    for name in PATTERNS:
        own = [[head for head in heads if types[head] == name] for heads in groups.values()]
        cells = [HeadsCell(heads, short=True, n_shown=_MOST_LISTED) for heads in own]
        rows.append([name, sum(map(len, own)), *cells])
    caption += f" A cell names up to {_MOST_LISTED}, and the CSV all."
    return Table("The heads of each type", caption, ["Type", "Number", *groups], rows)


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
        f"Heads are {labeller(census)}. Shares are of the heads with a pattern. "
        f"The counts cover {covered} of the model's {count(n_heads, 'head')}"
        + (f", less {n_outside:,} outside the ranges." if n_outside else ".")
        + " The last row is a different measurement (Elhelo and Geva 2024).",
        ["Layers", *PATTERNS, "With a pattern", "none", *(f"Share {name}" for name in PATTERNS)],
        rows,
    )


def _row(label: str, counts: xr.DataArray) -> list[object]:
    heads = counts.sel(type=PATTERNS).values.tolist()
    none = int(counts.sel(type="none")) if "none" in counts["type"] else "not given"
    shares = [percent(n_heads / sum(heads)) if sum(heads) else "-" for n_heads in heads]
    return [label, *heads, sum(heads), none, *shares]


def _confusion(census: xr.Dataset) -> Table:
    agreement = label_agreement(census)
    recall = {
        name: "no heads" if math.isnan(share) else percent(share)
        for name, share in agreement.recall.items()
    }
    return Table(
        "Agreement with the classifier",
        f"Rows are the types of {count(agreement.n_heads, 'head')} {labeller(census)}, and columns "
        "those given by sinklens's classifier. Recall is the share of a row that it finds.",
        ["Label", *FUNCTION_TYPES, "Recall"],
        [[name, *agreement.confusion.loc[name], recall[name]] for name in FUNCTION_TYPES],
    )


def type_bars(
    census: xr.Dataset, layer_ranges: LayerRanges = 4, published: bool = True
) -> go.Figure:
    """Draw the number of heads of each type, beside those of the `published` Pythia 6.9B.

    `layer_ranges` is a number of ranges, or their edges, such as [0, 2, 6, 12]. A segment gives
    its share of its bar, and a hatched strip the part of it whose `confidence` is low. The title
    gives the model's numbers from `estimate_type_counts`.
    """
    ours = type_counts(census, layer_ranges)
    model = style.as_text(short_name(census.attrs["model"]))
    title = f"<b>{model}</b><br>{style.as_text(labeller(census))}"
    if is_by_classifier(census) and not why_no_estimate(census):
        estimates = estimate_type_counts(census)
        numbers = [f"{name} {_heads(estimates.sel(type=name))}" for name in PATTERNS]
        title += (
            f"<br><i>estimated in all: {numbers[0]}, {numbers[1]},<br>{', '.join(numbers[2:])}</i>"
        )
    panels = {title: ours}
    if published:
        panels[_PUBLISHED_TITLE] = PUBLISHED
    widths = [min(max(counts.sizes["range"], 3), 7) for counts in panels.values()]
    # The published counts are of a sample, so they have an axis of their own.
    figure = style.panels(
        list(panels), shared_y=False, column_widths=widths, horizontal_spacing=0.08
    )
    for column, counts in enumerate(panels.values(), start=1):
        _draw_bars(figure, counts, column)
    if (uncertain := uncertain_counts(census, layer_ranges)) is not None:
        figure.add_trace(_uncertain_strips(ours, uncertain), row=1, col=1)
    figure.update_yaxes(title="Heads with a pattern", col=1)
    figure.update_layout(barmode="stack", uniformtext={"minsize": 10, "mode": "hide"})
    legend = {**style.LEGEND_ABOVE_TITLES, "traceorder": "normal"}
    return style.styled(figure, height=530, margin={"t": 116}, legend=legend)


def _draw_bars(figure: go.Figure, counts: xr.DataArray, column: int) -> None:
    totals = counts.sel(type=PATTERNS).sum("type")
    ranges = counts["range"].values.tolist()
    tallest, is_roomy = max(int(totals.max()), 1), len(ranges) <= _MAX_ROOMY_BARS
    is_thin = (counts > 0) & (counts < _LINE * tallest) & is_roomy
    for name in PATTERNS:
        heads = counts.sel(type=name)
        texts = map(with_share, heads.values.tolist(), totals.values.tolist())
        bar = go.Bar(
            name=name,
            legendgroup=name,
            showlegend=column == 1,
            x=ranges,
            y=heads.values.tolist(),
            text=list(texts),
            textposition=np.where(is_thin.sel(type=name), "none", "inside").tolist(),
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
    if is_roomy:
        ticks = [f"{label}<br>{_sizes(counts.sel(range=label))}" for label in ranges]
    figure.update_xaxes(
        title="Layers", type="category", tickvals=ranges, ticktext=ticks, col=column
    )
    top: float = tallest
    for label, total in zip(ranges, totals.values.tolist(), strict=True):
        # A segment with no room for its text has it above the bar.
        lines = [
            f"{name} {with_share(int(counts.sel(range=label, type=name)), total)}"
            for name in reversed(PATTERNS)
            if is_thin.sel(range=label, type=name)
        ]
        if lines:
            place = {"x": label, "y": total, "yanchor": "bottom", "row": 1, "col": column}
            figure.add_annotation(text="<br>".join(lines), showarrow=False, font_size=10, **place)
            top = max(top, total + len(lines) * _LINE * tallest)
    # Plotly would mark fractions of a head on a short axis.
    figure.update_yaxes(range=[0, top], dtick=1 if tallest < 10 else None, col=column)


def _uncertain_strips(counts: xr.DataArray, uncertain: xr.DataArray) -> go.Bar:
    """Return a hatched strip for the edge of each segment, where it leaves the text legible."""
    heads, unsure = counts.sel(type=PATTERNS).values, uncertain.sel(type=PATTERNS).values
    rows, columns = cells = np.nonzero(unsure)
    return go.Bar(
        name="uncertain",
        x=counts["range"].values[rows].tolist(),
        y=unsure[cells].tolist(),
        # With a base of its own, a bar lies over the stack and not on top of it.
        base=(heads.cumsum(1) - heads)[cells].tolist(),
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


def _opening(results: Results, options: Options) -> list[Chart]:
    caption = (
        f"{READING_TYPES} Segments give the number of heads and their share of the bar's n; "
        "heads with no pattern (none) are left out of the bars. [a, b) is layers a to b − 1. "
        "The right panel is a different measurement: people labelled a sample of another "
        "model's heads, and its counts are recovered from the published percentages. Compare "
        "the two by their shares."
    )
    if is_by_classifier(results["census"]):
        caption += (
            " The bars count each head's likeliest type, and a hatched strip its uncertain "
            f"heads. {_CONFIDENCE}"
        )
        if why_no_estimate(results["census"]):
            caption += " Such a count can miss half of the language heads."
        else:
            caption += (
                " The estimates, with 95% intervals, allow for the classifier's mistakes "
                "on model-labelled heads."
            )
    layers = results["census"]["layer"].values.tolist()
    if len(layers) < results["census"].attrs["n_layers"]:
        caption += f" The census covers only these layers: {ranges(layers)}."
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
    if is_by_classifier(census):
        caption += f" {_CONFIDENCE}"
    for head, kind in head_values(census["function_type"]).items():
        if not kind and np.isnan(evidence[head]).all():
            continue
        title = f"Type: {kind or 'not labelled'}" + (f" (classifier: {ours[head]})" if ours else "")
        if confidence and not ours:
            # Rounded down, so that no label of the classifier's reads as certain.
            title += f" (confidence {np.floor(100 * confidence[head]).clip(max=99):.0f}%)"
        values = [number(value) for value in (*scores[head], *evidence[head])]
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
        [*visible([source, *targets]), number(salience)]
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
    order=100,
    opening=_opening,
    head_facts=_head_facts,
    head_evidence=_head_evidence,
)
