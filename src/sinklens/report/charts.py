"""Charts as values, and the few functions that draw them.

`draw(result, Curve("layer", "entropy"), Map("layer", "head", "kl"))` gives captioned charts. Their
words come from the variable's `long_name`, `units` and `caption`, unless the value gives its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from sinklens.errors import SinklensError, check_choice
from sinklens.report import style
from sinklens.report.blocks import Chart
from sinklens.results.lookup import is_users
from sinklens.results.means import changes, estimate, is_defined, n_prompts, without_own_baseline
from sinklens.results.wording import capitalised, condition_label, count

INTERVALS = "Bands or bars are 95% intervals over prompts."
_PAIRED = "Changes from the plain run are paired by prompt. "
# The trace name by which charts.js knows that a click opens a head's page.
HEAD_MAP = "layer-by-head"
_AXIS_NAMES = {"kv_head": "KV head"}
_PANELS_PIXELS, _WIDEST_PIXELS, _MARGINS_PIXELS, _CHARACTER_PIXELS = 680, 1100, 100, 6


@dataclass(frozen=True)
class Line:
    """A named series of `mean`, `ci_low` and `ci_high`. With no colour, it takes a free one."""

    label: str
    estimate: xr.Dataset
    colour: str = ""
    dash: str = "solid"


@dataclass(frozen=True, kw_only=True)
class Plot:
    """What charts share. `label` names the values' axis, and a `wide` chart fills its row."""

    title: str = ""
    caption: str = ""
    hint: str = ""
    label: str = ""
    wide: bool = False

    @property
    def variable(self) -> str:
        raise NotImplementedError

    def figure(self, result: xr.Dataset) -> go.Figure:
        raise NotImplementedError

    def words(self, result: xr.Dataset) -> tuple[str, str]:
        """Return the default title, and the method that follows the caption."""
        raise NotImplementedError

    def chart(self, result: xr.Dataset, figure: go.Figure | None = None) -> Chart:
        """Return the figure, or one made from it, with its title and caption."""
        title, method = self.words(result)
        caption = self.caption or result[self.variable].attrs.get("caption", "")
        figure = self.figure(result) if figure is None else figure
        caption = f"{caption} {method}".strip()
        return Chart(self.title or title, caption, figure, not self.wide, hint=self.hint)

    def name(self, result: xr.Dataset, change: bool = False) -> str:
        name = str(result[self.variable].attrs.get("long_name", self.variable.replace("_", " ")))
        return f"Change in {name}" if change else capitalised(name)

    def axis(self, result: xr.Dataset, change: bool = False) -> str:
        units = result[self.variable].attrs.get("units")
        return self.label or self.name(result, change) + (f" ({units})" if units else "")


@dataclass(frozen=True)
class Curve(Plot):
    """The mean of `y` along `x`, or its paired `change` from plain, with heads averaged.

    Each label of `by` gets a line; by default, of the one dimension left. So do the result's
    `control_<y>` and `uniform_<y>`.
    """

    x: str
    y: str
    by: str | None = None
    change: bool = False

    @property
    def variable(self) -> str:
        return self.y

    def lines(self, result: xr.Dataset) -> list[Line]:
        result = without_own_baseline(result)
        means = (changes if self.change else estimate)(result, self.y, over=("head",))
        further = [str(name) for name in means.dims if name != self.x]
        if self.x not in means.dims or further[1:] or (self.by and further != [self.by]):
            raise SinklensError(
                f"{self.y!r} cannot be drawn by {self.x}: its dimensions are "
                f"{', '.join(map(str, result[self.y].dims))}. Choose a variable with a {self.x} "
                "dimension and at most one more besides prompt and head."
            )
        lines = (
            lines_of(means, *further)
            if further
            else [Line("filler" if "filler" in result.attrs else "mean", means, style.RED)]
        )
        if "control" in result.dims and f"control_{self.y}" in result:
            lines += Curve(self.x, f"control_{self.y}").lines(result)
        if not is_users(result) and f"uniform_{self.y}" in result:
            uniform = estimate(result, f"uniform_{self.y}")
            lines.append(Line("uniform attention", uniform, style.GREY, "longdash"))
        return lines

    def figure(self, result: xr.Dataset) -> go.Figure:
        figure = layer_lines(self.lines(result), self.axis(result, self.change), self.x)
        return figure.update_layout(showlegend=True) if self.by else figure

    def words(self, result: xr.Dataset) -> tuple[str, str]:
        heads = "Heads are averaged within each prompt. " if "head" in result[self.y].dims else ""
        paired = _PAIRED if self.change else ""
        return f"{self.name(result, self.change)} by {self.x}", heads + paired + INTERVALS


@dataclass(frozen=True)
class Bars(Plot):
    """The mean of `y` for each label of `x`, or its paired `change` from plain, times `scale`."""

    x: str
    y: str
    change: bool = False
    scale: int = 1
    tickformat: str = ""

    @property
    def variable(self) -> str:
        return self.y

    def figure(self, result: xr.Dataset) -> go.Figure:
        means = (changes if self.change else estimate)(result, self.y, over=("layer", "head"))
        figure = bar_chart(lines_of(self.scale * means, self.x), self.axis(result, self.change))
        return figure.update_yaxes(tickformat=self.tickformat)

    def words(self, result: xr.Dataset) -> tuple[str, str]:
        paired = _PAIRED if self.change else ""
        prompts = count(n_prompts(result, self.y), "prompt")
        return self.name(result, self.change), f"{paired}Whiskers are 95% intervals over {prompts}."


@dataclass(frozen=True)
class Map(Plot):
    """The mean of `value` over prompts in each cell, `at` a label of any further dimension.

    Colour starts `from_zero`, or else spans the values.
    """

    rows: str
    columns: str
    value: str
    at: Mapping[str, str] = field(default_factory=dict)
    from_zero: bool = True

    @property
    def variable(self) -> str:
        return self.value

    def figure(self, result: xr.Dataset) -> go.Figure:
        means = estimate(result, self.value)["mean"]
        for dimension, label in self.at.items():
            check_choice("dimension", dimension, [str(name) for name in means.dims])
            check_choice(dimension, label, [str(name) for name in means[dimension].values])
            means = means.sel({dimension: label})
        if set(means.dims) != {self.rows, self.columns}:
            raise SinklensError(
                f"A map needs one value per {self.rows} and {self.columns}, but {self.value!r} "
                f"varies over {', '.join(map(str, means.dims)) or 'prompts alone'}. Choose another "
                "variable, or select along further dimensions by name, such as condition='filled'."
            )
        label = ", ".join([self.axis(result), *self.at.values()])
        figure = layer_head_map(means, label, (self.rows, self.columns))
        if not self.from_zero and 0 < (least := float(means.min())) < means.max():
            figure.update_traces(zmin=least)
        return figure

    def words(self, result: xr.Dataset) -> tuple[str, str]:
        title = ", ".join([f"{self.name(result)} by {self.columns}", *self.at.values()])
        return title, "Cells are means over prompts." if "prompt" in result[self.value].dims else ""


def draw(result: xr.Dataset, *plots: Plot) -> list[Chart]:
    """Return a chart for each plot whose variable was measured."""
    return [plot.chart(result) for plot in plots if is_defined(result, plot.variable)]


def by_layer(result: xr.Dataset, variable: str) -> go.Figure:
    """Draw `variable` by layer, averaged over heads, beside any controls that the result has.

    A variable with a further dimension, such as condition or term, gets a line for each label.
    """
    return Curve("layer", variable).figure(result)


def head_map(result: xr.Dataset, variable: str, **selection: str) -> go.Figure:
    """Draw the mean of `variable` over prompts in every head.

    Choose along any further dimension by name: `head_map(shift, "share", term="bias")`.
    """
    return Map("layer", "head", variable, selection).figure(result)


def lines_of(means: xr.Dataset, by: str, spare: Sequence[str] = ()) -> list[Line]:
    """Return a line for each label of `by`. Built-in conditions look the same everywhere."""
    known = style.CONDITION_LOOKS if by in ("condition", "control", "filler") else {}
    label = condition_label if known else str
    looks = zip(cycle(spare or (style.SPARE if known else style.PALETTE)), cycle(style.DASHES))
    return [
        Line(label(name), means.sel({by: name}), *(known.get(name) or next(looks)))
        for name in means[by].values.tolist()
    ]


def layer_lines(lines: Sequence[Line], label: str, along: str = "layer") -> go.Figure:
    """Draw lines with bands, or points with bars where layers are skipped or there is only one."""
    lines = [replace(line, estimate=line.estimate.sortby(along)) for line in lines]
    layers = np.unique(np.concatenate([line.estimate[along].values for line in lines]))
    known = [line.estimate["mean"].dropna(along)[along].values for line in lines]
    joined = max(map(len, known)) > 1 and all((np.diff(places) == 1).all() for places in known)
    return line_chart(
        {"": lines},
        along,
        label,
        gap=0.0 if joined else 0.08,
        title=along.capitalize(),
        tickvals=layers[:: 1 + (len(layers) - 1) // 16].tolist(),
        range=[layers[0] - 0.5, layers[-1] + 0.5],
    )


def line_chart(
    panels: Mapping[str, Sequence[Line]],
    along: str,
    label: str,
    gap: float = 0.0,
    shared_y: bool = True,
    **xaxis: Any,
) -> go.Figure:
    """Draw a panel per title, of lines with bands or of points with bars that stand `gap` apart.

    Keywords style the x axis.
    """
    titled = any(panels)
    figure = style.panels(list(map(style.as_text, panels)), shared_y) if titled else go.Figure()
    for column, given in enumerate(panels.values()):
        lines = _coloured(given)
        if gap:
            offsets = gap * (np.arange(len(lines)) - (len(lines) - 1) / 2)
            traces = [_points(line, along, at) for line, at in zip(lines, offsets, strict=True)]
        else:
            # Reversed, so that the first line, the effect, lies on top of its controls.
            traces = [part(line, along) for part in (_band, _means) for line in lines[::-1]]
        if column:
            axes = {"xaxis": f"x{column + 1}", "yaxis": f"y{column + 1}"}
            traces = [trace.update(showlegend=False, **axes) for trace in traces]
        figure.add_traces(traces)
    style.styled(
        figure,
        height=360,
        showlegend=titled or len(lines) > 1,
        legend={"traceorder": "normal" if gap else "reversed"},
        hovermode="closest" if gap else "x unified",
        xaxis=xaxis,
        yaxis={"title": style.wrapped(label)},
    )
    if titled:
        figure.update_layout(margin={"t": 60}, legend=style.LEGEND_ABOVE_TITLES).update_xaxes(xaxis)
    return figure.update_yaxes(style.FROM_ZERO)


def bar_chart(bars: Sequence[Line], label: str) -> go.Figure:
    """Draw a bar with whiskers for each estimate."""
    traces = [
        go.Bar(
            name=style.as_text(bar.label),
            x=[at],
            y=[float(bar.estimate["mean"])],
            width=0.5,
            marker_color=style.translucent(bar.colour, 0.4),
            marker_line={"color": bar.colour, "width": 1.5},  # which keeps a bar of 0 in sight
            error_y=whiskers(bar.estimate.expand_dims("bar")),
            hovertemplate="%{y:.3g}",
        )
        for at, bar in enumerate(_coloured(bars))
    ]
    return style.styled(
        go.Figure(traces),
        height=300,
        showlegend=False,
        barmode="overlay",
        xaxis=style.ticks([bar.label for bar in bars], width=9),
        yaxis={"title": style.wrapped(label, 36), **style.FROM_ZERO},
    )


def layer_head_map(
    values: xr.DataArray,
    label: str,
    dims: tuple[str, str] = ("layer", "head"),
    signed: bool = False,
    **heatmap: Any,
) -> go.Figure:
    """Draw a map whose cells lead to the heads' pages. Keywords go to Plotly's heatmap."""
    values = values.transpose(*dims)
    rows, columns = (_AXIS_NAMES.get(name, name) for name in dims)
    # Colour starts from zero, so that small differences do not look large.
    signed = signed or bool((values < 0).any())
    largest = float(np.abs(values.values[np.isfinite(values.values)]).max(initial=0)) or 1.0
    trace = go.Heatmap(
        name=HEAD_MAP if dims == ("layer", "head") else "-by-".join(dims),
        z=values.values,
        x=[style.as_text(name) for name in values[dims[1]].values],
        y=[style.as_text(name) for name in values[dims[0]].values],
        colorscale="RdBu_r" if signed else "Viridis",
        zmin=-largest if signed else 0,
        zmax=largest,
        colorbar=style.colour_bar(style.wrapped(label)),
        hoverongaps=False,
        hovertemplate=f"{rows.capitalize()} %{{y}}, {columns} %{{x}}: %{{z:.3g}}<extra></extra>",
    ).update(**heatmap)
    # Category axes leave no empty rows between layers that were not measured.
    axis = {"type": "category", "showgrid": False, "showline": False, "tickangle": 0}
    return style.styled(
        go.Figure(trace),
        height=int(np.clip(70 + 15 * values.shape[0], 340, 700)),
        xaxis={**axis, "title": style.wrapped(columns), "dtick": 1 + (values.shape[1] - 1) // 16},
        yaxis={**axis, "title": style.wrapped(rows), "autorange": "reversed"},
    )


def type_grid(
    types: xr.DataArray,
    looks: Mapping[str, style.Look],
    missing: str,
    is_uncertain: xr.DataArray | None = None,
) -> go.Figure:
    """Draw a map with a colour for each type. Heads with none are white, and are called `missing`.

    An uncertain type is paler, and has a question mark.
    """
    legend = dict(looks)
    # What csv.js saves, and what charts.js asks a head's page to show first.
    meta: dict[str, Any] = {"columns": {"type": types.where(types != "", missing).values.tolist()}}
    if types.name == "function_type":
        meta["evidence"] = "type"
    if is_uncertain is not None:
        is_uncertain = (types != "") & is_uncertain
        meta["columns"]["uncertain"] = is_uncertain.values.tolist()
    if is_uncertain is not None and is_uncertain.any():
        types = types.astype(object).where(~is_uncertain, types.astype(object) + ", uncertain")
        paler = {
            f"{name}, uncertain": style.Look(style.paler(look.colour), f"{look.letter}?")
            for name, look in looks.items()
        }
        looks, legend = {**looks, **paler}, legend | {"paler: uncertain": style.Look("#FFF", "?")}
    if (types == "").any():
        # A colour of their own rather than a gap, which could not be clicked.
        types, looks = types.where(types != "", missing), {**looks, missing: style.Look("#FFFFFF")}
        legend[missing] = looks[missing]
    codes = types.copy(data=np.vectorize(list(looks).index)(types.values))
    colours, letters = zip(*looks.values(), strict=True)
    scale = [
        ((at + side) / len(looks), colour) for at, colour in enumerate(colours) for side in (0, 1)
    ]
    figure = layer_head_map(codes, "", colorscale=scale, zmin=-0.5, zmax=len(looks) - 0.5)
    figure.update_traces(
        showscale=False,
        meta=meta,
        xgap=1,
        ygap=1,
        text=np.array(letters)[codes.values].tolist(),
        # Beyond 32 layers or heads, a cell is too small for a letter.
        texttemplate="%{text}" if max(types.shape) <= 32 else "",
        textfont={"size": 10},
        hovertext=types.values.tolist(),
        hovertemplate="Layer %{y}, head %{x}: %{hovertext}<extra></extra>",
    )
    # A heatmap has no legend of its own.
    swatch = {"symbol": "square", "size": 12, "line": {"color": style.GREY, "width": 0.5}}
    for label, (colour, letter) in legend.items():
        name, marker = f"{label} ({letter})" if letter else label, {**swatch, "color": colour}
        figure.add_scatter(name=name, x=[None], y=[None], mode="markers", marker=marker)
    return figure.update_layout(legend={"itemclick": False, "itemdoubleclick": False})


def least_width(figure: go.Figure) -> int:
    """Return the pixels that a figure needs to be read. On a narrower screen it scrolls."""
    if "xaxis2" in figure.layout:
        return _PANELS_PIXELS
    trace = figure.data[0] if figure.data else None
    if not isinstance(trace, go.Heatmap) or not trace.texttemplate or np.ndim(trace.text) != 2:
        return 0
    labels = figure.layout.yaxis.ticktext
    longest_label = 0 if labels is None else max(len(str(label)) for label in labels)
    longest_mark = max(len(str(mark)) for row in trace.text for mark in row)
    n_characters = longest_label + longest_mark * len(trace.text[0])
    return min(_MARGINS_PIXELS + _CHARACTER_PIXELS * n_characters, _WIDEST_PIXELS)


def _coloured(lines: Sequence[Line]) -> list[Line]:
    taken = {line.colour for line in lines}
    palette = dict.fromkeys(style.PALETTE + style.SPARE)
    colours = [colour for colour in palette if colour not in taken]
    free = zip(cycle(colours or style.PALETTE), cycle(style.DASHES))
    return [line if line.colour else Line(line.label, line.estimate, *next(free)) for line in lines]


def _means(line: Line, along: str) -> go.Scatter:
    return go.Scatter(
        name=style.as_text(line.label),
        legendgroup=line.label,
        x=line.estimate[along].values,
        y=line.estimate["mean"].values,
        mode="lines+markers" if line.dash == "solid" else "lines",
        line={"color": line.colour, "dash": line.dash, "width": 2},
        marker={"size": 5},
        cliponaxis=False,
        hovertemplate="%{y:.3g}",
    )


def _band(line: Line, along: str) -> go.Scatter:
    known = line.estimate[["ci_low", "ci_high"]].dropna(along)
    return go.Scatter(
        name=f"{style.as_text(line.label)}, 95% interval",
        meta={"band_of": style.as_text(line.label)},
        legendgroup=line.label,
        x=np.concatenate([known[along].values, known[along].values[::-1]]),
        y=np.concatenate([known["ci_low"].values, known["ci_high"].values[::-1]]),
        mode="none",
        fill="toself",
        fillcolor=style.translucent(line.colour, 0.18),
        hoverinfo="skip",
        showlegend=False,
    )


def _points(line: Line, along: str, offset: float) -> go.Scatter:
    return _means(line, along).update(
        x=line.estimate[along].values + offset,
        meta={"x": line.estimate[along].values.tolist()},
        mode="markers",
        marker={"size": 8, "symbol": style.DASHES.get(line.dash, "circle-open")},
        error_y=whiskers(line.estimate),
    )


def whiskers(means: xr.Dataset) -> dict[str, Any]:
    above, below = means["ci_high"] - means["mean"], means["mean"] - means["ci_low"]
    return {"array": above.values, "arrayminus": below.values, "thickness": 1.5, "width": 3}
