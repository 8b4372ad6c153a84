"""Heads by their function type: counts, and a measure against other heads of the same layers."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from numbers import Integral

import numpy as np
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.results.labels import FUNCTION_TYPES
from sinklens.results.lookup import Results
from sinklens.results.statistics import N_RESAMPLES, mean_interval

PATTERNS = [name for name in FUNCTION_TYPES if name != "none"]
UNCERTAIN_BELOW = 0.7
_SOURCES = {
    "function_type": "classify_heads",
    "response_type": "classify_responses",
    "prose_response_type": "classify_responses, on attention measured with the prose control",
}


def types_of(result: xr.Dataset, variable: str) -> xr.DataArray:
    """Each head's type (layer, head), or "" where it has none."""
    if variable not in result:
        raise SinklensError(
            f"This result has no {variable!r} to draw. Pass the result of {_SOURCES[variable]}."
        )
    return result[variable].transpose("layer", "head")


def members(types: xr.DataArray, names: Iterable[str], dimension: str = "type") -> xr.DataArray:
    """Whether each head is of each type, along a new `dimension`."""
    listed = list(names)
    return types == xr.DataArray(listed, coords={dimension: listed})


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


def type_counts(census: xr.Dataset, layer_ranges: int | Sequence[int]) -> xr.DataArray:
    """The number of heads by `range` and `type`."""
    edges = check_layer_ranges(layer_ranges, int(census.attrs["n_layers"]))
    by_layer = members(types_of(census, "function_type"), FUNCTION_TYPES).sum("head")
    layer = by_layer["layer"]
    counts = [
        by_layer.isel(layer=(start <= layer) & (layer < stop)).sum("layer")
        for start, stop in pairwise(edges)
    ]
    return xr.concat(counts, "range").assign_coords(range=range_labels(edges))


def is_by_classifier(census: xr.Dataset) -> bool:
    """Whether the types are neither a researcher's own nor a classifier's with no confidences."""
    return "confidence" in census and "classifier_type" not in census


def labeller(census: xr.Dataset) -> str:
    source = census.attrs["labelled_by"]
    return (
        "labelled by sinklens's classifier" if source == "classifier" else f"labelled in {source}"
    )


def uncertain_counts(census: xr.Dataset, layer_ranges: int | Sequence[int]) -> xr.DataArray | None:
    """As `type_counts`, of the heads with an uncertain type.

    None for a census that has no confidences, or whose labels are a researcher's own.
    """
    if not is_by_classifier(census):
        return None
    types = census["function_type"].where(census["confidence"] < UNCERTAIN_BELOW, "")
    return type_counts(census.assign(function_type=types), layer_ranges)


def overlaps(census: xr.Dataset, other: xr.Dataset) -> bool:
    """Whether any labelled head was measured in the `other` result."""
    types = types_of(census, "function_type")
    return bool(((types != "") & types["layer"].isin(other["layer"].values)).any())


def is_crossed(results: Results, analysis: str) -> bool:
    """Whether the results hold a census and this analysis, with a labelled head in common."""
    return {"census", analysis} <= set(results) and overlaps(results["census"], results[analysis])


def in_common(census: xr.Dataset, other: xr.Dataset) -> tuple[xr.DataArray, xr.Dataset]:
    """The function types and the `other` result, in the layers that both have."""
    if not overlaps(census, other):
        raise SinklensError(
            f"The census labels no head in the layers of the {other.attrs['analysis']} result. "
            "Measure both on the same layers."
        )
    return xr.align(types_of(census, "function_type"), other, join="inner")


def by_type(values: xr.DataArray, types: xr.DataArray) -> xr.Dataset:
    """The mean over each type's heads, with its interval over prompts."""
    member = _present(types)
    total = xr.dot(values.fillna(0), member, dim=["layer", "head"])
    n_heads = xr.dot(values.notnull(), member, dim=["layer", "head"])
    return mean_interval(total / n_heads.where(n_heads > 0))


def within_layers(values: xr.DataArray, types: xr.DataArray) -> xr.Dataset:
    """Each type's mean less that of the other labelled heads in the same layer.

    Layers are weighted as in a regression with a constant per layer, so one in which all heads or
    none are of the type counts for nothing. NaN where that is so in every layer.
    """
    member, values = _present(types), values.where(types != "")
    excess = xr.dot((values - values.mean("head")).fillna(0), member, dim=["layer", "head"])
    n_members = xr.dot(values.notnull(), member, dim="head")
    weight = (n_members * (1 - n_members / values.count("head").clip(min=1))).sum("layer")
    return mean_interval(excess / weight.where(weight > 0))


def shuffle_test(values: xr.DataArray, types: xr.DataArray) -> tuple[str, float] | None:
    """The type that stands out most within layers, and how often any does so by chance.

    Intervals over prompts shrink to nothing with enough prompts, even for types dealt at random.
    So types are shuffled among each layer's heads. None if no layer holds two types.
    """
    means = values.mean("prompt").where(types != "").transpose("layer", "head")
    member = _present(types).transpose("layer", "head", "type").astype(bool)
    rng = np.random.default_rng(0)
    # Row 0 is the census as it stands, and counts as one of the draws.
    excess = np.zeros((1 + N_RESAMPLES, member.sizes["type"]))
    comparable = np.zeros(member.sizes["type"], dtype=bool)
    for row, kinds in zip(means.values.astype(float), member.values, strict=True):
        row, kinds = row[~np.isnan(row)], kinds[~np.isnan(row)]
        mixed = kinds.any(0) & ~kinds.all(0)
        if mixed.any():
            draws = np.vstack([row, rng.permuted(np.tile(row, (N_RESAMPLES, 1)), axis=1)])
            excess += (draws - row.mean()) @ (kinds * mixed)
            comparable |= mixed
    if not comparable.any():
        return None
    # The floor and the margin keep rounding error from passing for a difference.
    scores = np.abs(excess[:, comparable]) / excess[:, comparable].std(0).clip(min=1e-6)
    largest = scores.max(1)
    name = member["type"].values[comparable][scores[0].argmax()]
    return str(name), float((largest >= largest[0] - 1e-6).mean())


def _present(types: xr.DataArray) -> xr.DataArray:
    member = members(types, FUNCTION_TYPES)
    return member.isel(type=member.any(["layer", "head"])).astype(float)
