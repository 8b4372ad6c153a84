"""Function types per range of layers, as in MAPS (Elhelo and Geva 2024)."""

import plotly.graph_objects as go
import xarray as xr
from plotly.subplots import make_subplots

from sinklens.report import style
from sinklens.report.blocks import LayerRanges
from sinklens.report.census.ranges import range_labels, type_counts
from sinklens.report.census.types import FUNCTION_LOOKS
from sinklens.report.settings import short_name

PATTERNS = [name for name in FUNCTION_LOOKS if name != "none"]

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


def type_bars(
    census: xr.Dataset, layer_ranges: LayerRanges = 4, published: bool = True
) -> go.Figure:
    """Each type's share of the heads with a pattern, beside the `published` Pythia 6.9B counts.

    `layer_ranges` is a number of ranges, or their edges, such as [0, 2, 6, 12].
    """
    counts = type_counts(census, layer_ranges)
    model = style.as_text(short_name(census.attrs["model"]))
    title = f"<b>{model}</b><br>{style.as_text(labeller(census))}"
    panels = [(title, counts)]
    if published:
        panels.append((_PUBLISHED_TITLE, PUBLISHED))
    figure = make_subplots(
        cols=len(panels),
        subplot_titles=[title for title, _ in panels],
        column_widths=[min(max(counts.sizes["range"], 3), 7) for _, counts in panels],
        shared_yaxes=True,
        horizontal_spacing=0.06,
    )
    figure.update_annotations(font_size=13, yshift=6)
    for column, (_, counts) in enumerate(panels, start=1):
        _draw_panel(figure, counts, column)
    figure.update_yaxes(range=[0, 1], tickformat=".0%")
    figure.update_yaxes(title="Share of heads with a pattern", col=1)
    return style.styled(
        figure,
        height=500,
        margin={"t": 84},
        barmode="stack",
        uniformtext={"minsize": 10, "mode": "hide"},
        legend={**style.LEGEND_ABOVE_TITLES, "traceorder": "normal"},
    )


def labeller(census: xr.Dataset) -> str:
    source = census.attrs["labelled_by"]
    return (
        "labelled by sinklens's classifier" if source == "classifier" else f"labelled in {source}"
    )


def with_share(n: int, total: int) -> str:
    return f"{n:,} ({n / total:.0%})" if total else "0"


def _draw_panel(figure: go.Figure, counts: xr.DataArray, column: int) -> None:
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
            marker={"color": FUNCTION_LOOKS[name].colour, "line": {"color": "white", "width": 1}},
            hovertemplate=f"Layers %{{x}}, {name}: %{{text}}<extra></extra>",
        )
        figure.add_trace(bar, row=1, col=column)
    ticks = ranges
    if len(ranges) <= _MAX_ROOMY_BARS:
        ticks = [f"{label}<br>{_sizes(counts.sel(range=label))}" for label in ranges]
    figure.update_xaxes(
        title="Layers", type="category", tickvals=ranges, ticktext=ticks, col=column
    )


def _sizes(counts: xr.DataArray) -> str:
    if not counts.sum():
        return "no labels"
    in_bar = f"n = {int(counts.sel(type=PATTERNS).sum())}"
    if "none" not in counts["type"]:
        return in_bar
    return f"{in_bar}<br>+ {int(counts.sel(type='none'))} none"
