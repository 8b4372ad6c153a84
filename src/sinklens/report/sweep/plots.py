"""A response over the filler's length, or over the model's revisions."""

from itertools import cycle

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from jaxtyping import Real
from plotly.subplots import make_subplots

from sinklens.errors import SinklensError, check_choice
from sinklens.report import style
from sinklens.report.estimates import estimate
from sinklens.report.lines import (
    DASHES,
    Line,
    condition_line,
    curves,
    interval_points,
    side_by_side,
)
from sinklens.report.selections import with_dimensions
from sinklens.results.paired import paired_summary

RESPONSES = {
    "accuracy_change": "Change in accuracy (points)",
    "answer_logprob_change": "Change in log-probability (nats)",
    "kl": "KL from the plain run (nats)",
    "filler_mass": "Filler mass",
    "relative_norm": "Displacement / output size",
}
# Pink is left to prose, as in the figures of the controls.
_COLOURS = (style.RED, style.SKY, style.ORANGE, style.GREEN, style.INK)


def dose_response(
    sweep: xr.Dataset, variable: str = "kl", revision: str | None = None
) -> go.Figure:
    """`variable` over length: a line per filler and a panel per place.

    If revisions were swept, it is that of `revision`; by default, the last.
    """
    sweep = with_dimensions(sweep).sortby("length")
    if "revision" in sweep.dims or revision is not None:
        revisions = _revisions(sweep)
        check_choice("revision", revision or revisions[-1], revisions)
        sweep = sweep.sel(revision=revision or revisions[-1])
    # Lengths grow by multiples, and a log axis would have no room for 0.
    x = np.log1p(sweep["length"].values)
    return _panels(sweep, variable, "length", x, "Filler length (tokens)")


def revision_response(
    sweep: xr.Dataset, variable: str = "kl", length: int | None = None
) -> go.Figure:
    """`variable` over revisions, in their given order, at `length`; by default, the longest."""
    sweep = with_dimensions(sweep)
    lengths = sweep["length"].values.tolist()
    if length is not None and length not in lengths:
        raise SinklensError(f"Length {length} was not swept. Choose from {lengths}.")
    sweep = sweep.sel(length=max(lengths) if length is None else length)
    return _panels(sweep, variable, "revision", np.arange(len(_revisions(sweep))), "Revision")


def response(sweep: xr.Dataset, variable: str) -> xr.Dataset:
    """The mean and interval of `variable`, in the units of its label."""
    check_choice("variable", variable, [name for name in RESPONSES if name in sweep])
    if variable != "accuracy_change":
        return estimate(sweep, variable)
    change = paired_summary(sweep[variable], of_shares=True)[["mean", "ci_low", "ci_high"]]
    # With no filler the two runs are one, so there is nothing to be unsure of.
    return 100 * change.where(sweep["length"] > 0, 0)


def _revisions(sweep: xr.Dataset) -> list[str]:
    if "revision" not in sweep.dims:
        raise SinklensError("This sweep has no revisions. List them in a study's sweep settings.")
    return sweep["revision"].values.tolist()


def _panels(
    sweep: xr.Dataset, variable: str, along: str, x: Real[np.ndarray, " point"], title: str
) -> go.Figure:
    means = response(sweep, variable).assign_coords({along: x})
    places = means["place"].values.tolist()
    figure = make_subplots(
        cols=len(places),
        subplot_titles=[f"Place: {style.as_text(place)}" for place in places],
        horizontal_spacing=0.03,
        shared_yaxes=True,
    )
    looks = zip(cycle(_COLOURS), cycle(DASHES))
    fillers = {name: next(looks) for name in means["filler"].values.tolist() if name != "prose"}
    for column, place in enumerate(places, 1):
        here = means.sel(place=place)
        lines = [Line(name, here.sel(filler=name), *look) for name, look in fillers.items()]
        if "prose" in here["filler"]:
            lines.append(condition_line("prose", here.sel(filler="prose")))
        if len(x) > 1:
            traces = curves(lines, along)
            for trace in traces[len(lines) :]:
                trace.mode = "lines+markers"
        else:
            offsets = zip(lines, side_by_side(len(lines), 0.04), strict=True)
            traces = [interval_points(line, x + offset) for line, offset in offsets][::-1]
        figure.add_traces(traces, rows=1, cols=column)
        if column > 1:
            figure.update_traces(showlegend=False, col=column)
    labels = [style.as_text(label) for label in sweep[along].values]
    figure.update_xaxes(
        title=title, tickvals=x.tolist(), ticktext=labels, range=[x[0] - 0.2, x[-1] + 0.2]
    )
    figure.update_yaxes(**style.FROM_ZERO).update_annotations(font_size=13)
    return style.styled(
        figure,
        height=360,
        margin={"t": 60},
        showlegend=True,
        legend={"traceorder": "reversed", **style.LEGEND_ABOVE_TITLES},
        hovermode="x unified",
        yaxis_title=RESPONSES[variable],
    )
