"""The four terms of the displacement, and what the paper's affine map leaves out."""

import plotly.graph_objects as go
import xarray as xr

from sinklens.report import style
from sinklens.report.estimates import estimate, without_own_baseline
from sinklens.report.lines import Line, layer_lines, variable_lines

BASELINE_LABELS = {"plain": "the plain run", "position": "the position control"}


def terms(displacement: xr.Dataset) -> go.Figure:
    """The signed shares of scale, bias, reweighting and value by layer. They sum to 1."""
    return layer_lines(variable_lines(displacement, "share"), "Share of the displacement")


def affine_error(displacement: xr.Dataset) -> go.Figure:
    """The affine map's error by layer, against each baseline and under each control measured."""
    displacement = without_own_baseline(displacement)
    lines = [
        Line(
            f"filler vs {baseline}",
            estimate(errors, "affine_error", over=("head",)),
            style.RED if baseline == "plain" else style.INK,
        )
        for baseline, errors in errors_by_baseline(displacement).items()
    ]
    if "control_affine_error" in displacement:
        lines += variable_lines(displacement, "control_affine_error")
    return layer_lines(lines, "Affine error / size of the displacement")


def errors_by_baseline(displacement: xr.Dataset) -> dict[str, xr.Dataset]:
    """For each baseline measured, a Dataset with its `affine_error`."""
    if "affine_error_by_baseline" not in displacement:
        return {displacement.attrs.get("baseline", "plain"): displacement}
    errors = displacement["affine_error_by_baseline"]
    return {
        baseline: errors.sel(baseline=baseline, drop=True).to_dataset(name="affine_error")
        for baseline in errors["baseline"].values.tolist()
    }
