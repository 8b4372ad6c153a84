"""Counting function types per range of layers."""

from itertools import pairwise
from numbers import Integral

import numpy as np
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.report.blocks import LayerRanges
from sinklens.report.census.types import FUNCTION_LOOKS, members, types_of


def check_layer_ranges(layer_ranges: object, n_layers: int) -> list[int]:
    """The edges given, once checked; or those of ranges that differ by one layer at most."""
    if isinstance(layer_ranges, Integral) and int(layer_ranges) > 0:
        n_ranges = min(int(layer_ranges), n_layers)
        return [at * n_layers // n_ranges for at in range(n_ranges + 1)]
    edges = np.asarray(layer_ranges, dtype=object).ravel().tolist()
    if not (
        len(edges) > 1
        and all(isinstance(edge, Integral) and 0 <= int(edge) <= n_layers for edge in edges)
        and all(start < stop for start, stop in pairwise(edges))
    ):
        raise SinklensError(
            "layer_ranges must be a number of ranges, such as 4, or rising edges between 0 and "
            f"{n_layers}, such as [0, {n_layers}]; got {layer_ranges!r}."
        )
    return [int(edge) for edge in edges]


def range_labels(edges: list[int]) -> list[str]:
    return [f"[{start}, {stop})" for start, stop in pairwise(edges)]


def type_counts(census: xr.Dataset, layer_ranges: LayerRanges) -> xr.DataArray:
    """The number of heads by `range` and `type`."""
    edges = check_layer_ranges(layer_ranges, int(census.attrs["n_layers"]))
    by_layer = members(types_of(census, "function_type"), FUNCTION_LOOKS).sum("head")
    layer = by_layer["layer"]
    counts = [
        by_layer.isel(layer=(start <= layer) & (layer < stop)).sum("layer")
        for start, stop in pairwise(edges)
    ]
    return xr.concat(counts, "range").assign_coords(range=range_labels(edges))
