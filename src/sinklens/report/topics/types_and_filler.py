"""Whether the filler affects some function types of head more than others."""

import plotly.graph_objects as go
import xarray as xr

from sinklens.errors import check_choice
from sinklens.report import style
from sinklens.report.blocks import Chart, Options
from sinklens.report.charts import Line, line_chart, lines_of
from sinklens.report.style import FUNCTION_LOOKS, RESPONSE_LOOKS
from sinklens.report.topic import Topic
from sinklens.results.head_types import (
    by_type,
    in_common,
    is_crossed,
    members,
    types_of,
    within_layers,
)
from sinklens.results.labels import FUNCTION_TYPES
from sinklens.results.lookup import Results
from sinklens.results.means import without_own_baseline
from sinklens.results.wording import BASELINE_LABELS, ranges, with_share


def type_by_response(census: xr.Dataset, responses: xr.Dataset) -> go.Figure:
    """Map how each function type's heads divide among response types, with filler and prose."""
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
            meta={"columns": {"Heads": counts.values.tolist()}},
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
    """Draw `relative_norm` by function type, as measured and within layers, with its controls."""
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
    sizes = [int((types == name).sum()) for name in kinds]
    axis["ticktext"] = [f"{name}<br>n = {size}" for name, size in zip(kinds, sizes, strict=True)]
    borders = [at + 0.5 for at in range(len(kinds) - 1)]
    axis["minor"] = {"tickvals": borders, "showgrid": True, "gridcolor": "#C9CDD3"}
    label, gap = "Displacement / size of the output", 0.6 / max(len(panels[title]), 4)
    figure = line_chart(panels, "type", label, gap, False, title="Function type", **axis)
    figure.update_yaxes(title="Difference from the layer's other heads", col=2)
    # In a CSV file the panels share their columns, and a type's size has one of its own.
    either = f"{label}, or its difference within layers"
    figure.update_traces(meta={"x": kinds, "axes": {"y": either}, "columns": {"Heads": sizes}})
    return figure.update_yaxes(tickformat="~%").update_layout(height=440)


def _blocks(results: Results, options: Options) -> list[Chart]:
    census, charts = results["census"], []
    if is_crossed(results, "responses"):
        caption = (
            "The number of heads with each pair of types, and their share of the row. Rows that "
            "look alike mean that what a head's weights do says little of how it treats the "
            "filler. Both types vary with depth, which is not adjusted for here. Response types "
            f"are sinklens's own. {_scope(census, results['responses'])}"
        )
        figure = type_by_response(census, results["responses"])
        charts.append(Chart("Function type by response type", caption, figure))
    if is_crossed(results, "displacement"):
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
    return f"Labelled heads of layer{'s' if layers[1:] else ''} {ranges(layers)}."


TYPES_AND_FILLER = Topic("Types and the filler", ("census",), _blocks, order=140)
