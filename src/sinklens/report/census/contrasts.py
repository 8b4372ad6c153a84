"""A measure of heads by their type: as it is, and against other heads of the same layers."""

import numpy as np
import xarray as xr

from sinklens.report.census.types import FUNCTION_LOOKS, members
from sinklens.results.statistics import N_RESAMPLES, mean_interval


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
    member = members(types, FUNCTION_LOOKS)
    return member.isel(type=member.any(["layer", "head"])).astype(float)
