"""Function type crossed with response type, and with displacement."""

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from plotly.subplots import make_subplots

from sinklens.errors import SinklensError, check_choice
from sinklens.report import style
from sinklens.report.census.bars import with_share
from sinklens.report.census.contrasts import by_type, within_layers
from sinklens.report.census.types import FUNCTION_LOOKS, RESPONSE_LOOKS, members, types_of
from sinklens.report.estimates import without_own_baseline
from sinklens.report.lines import Line, condition_line, interval_points, side_by_side


def overlaps(census: xr.Dataset, other: xr.Dataset) -> bool:
    """Whether any labelled head was measured in the `other` result."""
    types = types_of(census, "function_type")
    return bool(((types != "") & types["layer"].isin(other["layer"].values)).any())


def in_common(census: xr.Dataset, other: xr.Dataset) -> tuple[xr.DataArray, xr.Dataset]:
    """The function types and the `other` result, in the layers that both have."""
    if not overlaps(census, other):
        raise SinklensError(
            f"The census labels no head in the layers of the {other.attrs['analysis']} result. "
            "Measure both on the same layers."
        )
    return xr.align(types_of(census, "function_type"), other, join="inner")


def type_by_response(census: xr.Dataset, responses: xr.Dataset) -> go.Figure:
    """How the heads of each function type divide among response types, beside the prose control."""
    types, responses = in_common(census, responses)
    panels = {"Filler": types_of(responses, "response_type")}
    if "prose_response_type" in responses:
        panels["Prose control"] = responses["prose_response_type"]
    figure = make_subplots(
        cols=len(panels), subplot_titles=list(panels), shared_yaxes=True, horizontal_spacing=0.04
    )
    for column, response in enumerate(panels.values(), start=1):
        both = members(types, FUNCTION_LOOKS) & members(response, RESPONSE_LOOKS, "response")
        counts = both.sum(["layer", "head"]).transpose("type", "response")
        totals = counts.sum("response")
        heatmap = go.Heatmap(
            z=(counts / totals.clip(min=1)).values,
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
    figure.update_annotations(font_size=13, yshift=4)
    figure.update_xaxes(title="Response type", showline=False)
    figure.update_yaxes(autorange="reversed", showgrid=False, showline=False, ticks="")
    figure.update_yaxes(title="Function type", col=1)
    colours = {
        "colorscale": "Blues",
        "cmin": 0,
        "cmax": 1,
        "colorbar": {**style.colour_bar("Share of the row's heads"), "tickformat": ".0%"},
    }
    return style.styled(figure, height=340, margin={"t": 32}, coloraxis=colours)


def displacement_by_type(census: xr.Dataset, displacement: xr.Dataset) -> go.Figure:
    """`relative_norm` by function type, as measured and within layers, beside its controls."""
    check_choice("variable", "relative_norm", [str(name) for name in displacement.data_vars])
    types, displacement = in_common(census, without_own_baseline(displacement))
    figure = make_subplots(
        cols=2, subplot_titles=["As measured", "Adjusted for layer"], horizontal_spacing=0.1
    )
    figure.update_annotations(font_size=13, yshift=4)
    for column, statistic in enumerate([by_type, within_layers], start=1):
        lines = [Line("filler", statistic(displacement["relative_norm"], types), style.RED)]
        if "control_relative_norm" in displacement:
            controls = statistic(displacement["control_relative_norm"], types)
            names = controls["control"].values.tolist()
            lines += [condition_line(name, controls.sel(control=name)) for name in names]
        kinds = lines[0].estimate["type"].values.tolist()
        places = np.arange(len(kinds))
        for line, offset in zip(lines, side_by_side(len(lines), 0.15), strict=True):
            points = interval_points(line, places + offset).update(showlegend=column == 1)
            figure.add_trace(points, row=1, col=column)
    figure.update_xaxes(
        title="Function type",
        tickvals=places,
        ticktext=[f"{name}<br>n = {int((types == name).sum())}" for name in kinds],
        range=[-0.5, len(kinds) - 0.5],
        minor={"tickvals": places[1:] - 0.5, "showgrid": True, "gridcolor": "#C9CDD3"},
    )
    figure.update_yaxes(
        rangemode="tozero", tickformat="~%", zeroline=True, zerolinecolor=style.GREY
    )
    figure.update_yaxes(title="Displacement / size of the output", col=1)
    figure.update_yaxes(title="Difference from the layer's other heads", col=2)
    return style.styled(figure, height=440, margin={"t": 60}, legend=style.LEGEND_ABOVE_TITLES)
