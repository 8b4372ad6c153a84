"""Captioned figures that both sections of patching draw."""

from collections.abc import Callable

import plotly.graph_objects as go
import xarray as xr

from sinklens.report.blocks import Chart, Results
from sinklens.report.heads import has_examples
from sinklens.report.lines import READING_INTERVALS
from sinklens.report.patching import wording
from sinklens.report.patching.effects import RATIOS, defined
from sinklens.report.patching.plots import patching_map


def charts(
    result: xr.Dataset,
    draw: Callable[[xr.Dataset, str], go.Figure],
    by: str,
    method: str,
    variables: list[str],
) -> list[Chart]:
    """A chart of each variable. Each caption gives the `method`, as figures are published alone."""
    return [
        Chart(
            f"{wording.measure_name(result, variable)} by {by}: {wording.label(result)}",
            f"{method} {wording.runs(result)} {wording.READING[variable]} "
            f"{result[variable].attrs.get('caption', '')} {wording.scope(result, variable)}",
            draw(result, variable),
            half_width=True,
            starts_row=at == 0,
        )
        for at, variable in enumerate(variables)
    ]


def maps(results: Results, result: xr.Dataset, method: str) -> list[Chart]:
    by_kv_head = "kv_head" in result.dims
    method += " Each map has its own scale, centred on 0."
    if viewable_layers(results) and not by_kv_head:
        method += " Click a cell to see its pattern."
    by = "KV head" if by_kv_head else "head"
    return charts(result, patching_map, by, method, defined(result))


def curve_charts(
    result: xr.Dataset, draw: Callable[[xr.Dataset, str], go.Figure], by: str, method: str
) -> list[Chart]:
    return charts(result, draw, by, f"{method} {READING_INTERVALS}", defined(result, RATIOS))


def viewable_layers(results: Results) -> list[int]:
    """The layers whose patterns the page's head viewer can show."""
    if "attention" not in results or not has_examples(results["attention"], "view_pattern"):
        return []
    return results["attention"]["layer"].values.tolist()
