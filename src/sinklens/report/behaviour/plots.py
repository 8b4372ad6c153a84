"""Accuracy and the model's output, by condition."""

from dataclasses import replace

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.report import style
from sinklens.report.conditions import changes
from sinklens.report.estimates import estimate
from sinklens.report.lines import condition_lines, interval_points, side_by_side
from sinklens.report.selections import with_dimensions
from sinklens.results.statistics import pooled


def accuracy(behaviour: xr.Dataset) -> go.Figure:
    """The share of right answers under each condition."""
    shares = pooled(_graded(behaviour, "accuracy"), "accuracy")
    return _by_condition(shares, "Accuracy").update_yaxes(tickformat="~%")


def accuracy_change(behaviour: xr.Dataset) -> go.Figure:
    """Each condition's paired change in accuracy from the plain run, in percentage points."""
    change = changes(_graded(behaviour, "accuracy"), "accuracy")
    return _by_condition(100 * change, "Change in accuracy (points)")


def pass_at_k(behaviour: xr.Dataset) -> go.Figure:
    """The chance that k samples hold a right answer, under each condition."""
    shares = pooled(_graded(behaviour, "pass_at_k"), "pass_at_k")
    lines, steps = condition_lines(shares), list(range(shares.sizes["k"]))
    offsets = zip(lines, side_by_side(len(lines), 0.05), strict=True)
    figure = go.Figure([interval_points(line, steps + offset) for line, offset in offsets])
    return style.styled(
        figure.update_traces(mode="lines+markers"),
        height=360,
        xaxis={"title": "Samples, k", "tickvals": steps, "ticktext": shares["k"].values.tolist()},
        yaxis={"title": "pass@k", "tickformat": "~%", **style.FROM_ZERO},
    )


def answer_logprob_change(outputs: xr.Dataset) -> go.Figure:
    """Each condition's paired change in the gold answer's log-probability."""
    change = changes(_graded(outputs, "answer_logprob"), "answer_logprob")
    return _by_condition(change, "Change in log-probability (nats)")


def output_kl(outputs: xr.Dataset) -> go.Figure:
    """Each condition's KL divergence from the plain run at the last prompt token."""
    means = estimate(with_dimensions(outputs), "kl").drop_sel(condition="plain")
    return _by_condition(means, "KL from the plain run (nats)")


def _graded(result: xr.Dataset, variable: str) -> xr.Dataset:
    result = with_dimensions(result)
    if variable not in result or result[variable].isnull().all():
        raise SinklensError(
            f"This {result.attrs['analysis']} result has no {variable}. Accuracy and pass@k come "
            "from measure_behaviour, and log-probabilities from measure_outputs, on prompts with "
            "gold answers."
        )
    return result


def _by_condition(means: xr.Dataset, label: str) -> go.Figure:
    lines = condition_lines(means)
    traces = [
        interval_points(replace(line, estimate=line.estimate.expand_dims("point")), np.array([at]))
        for at, line in enumerate(lines)
    ]
    return style.styled(
        go.Figure(traces),
        height=300,
        showlegend=False,
        xaxis={
            "tickvals": list(range(len(lines))),
            "ticktext": [style.as_text(line.label) for line in lines],
            "range": [-0.5, len(lines) - 0.5],
        },
        yaxis={"title": label, **style.FROM_ZERO},
    )
