"""Means over prompts, with Student's t intervals, or Wilson's for shares."""

from math import prod

import numpy as np
import xarray as xr
from jaxtyping import Float, Shaped
from scipy.special import ndtri, stdtrit

from sinklens.errors import SinklensError
from sinklens.results.variables import Interval, interval_of

N_RESAMPLES = 2000
"""How often labels are shuffled for a test, or prompts are drawn again for a label's stability."""


def mean_interval(
    values: xr.DataArray, weights: xr.DataArray | None = None, *, confidence: float = 0.95
) -> xr.Dataset:
    """`mean`, `ci_low`, `ci_high` and `n_prompts` over the prompt dimension, leaving out NaN.

    The interval is Student's t. With a ratio's denominators as `weights`, the mean is the ratio of
    sums. A single prompt has no interval (NaN).
    """
    _check_confidence(confidence)
    table = by_prompt(values)
    is_known = ~np.isnan(table)
    table[~is_known] = 0
    weight = is_known
    if weights is not None:
        weight = by_prompt(weights.broadcast_like(values).transpose(*values.dims))
        weight[~is_known] = 0

    with np.errstate(invalid="ignore", divide="ignore"):
        mean = (table * weight).sum(0) / weight.sum(0)
        # Kish's effective number of prompts, which is their number if the weights are equal.
        n_effective = weight.sum(0) ** 2 / (weight * weight).sum(0)
        quantile = stdtrit(np.maximum(n_effective - 1, 1), (1 + confidence) / 2)
        margin = quantile * _jackknife_error(table - mean, weight)
    low, high = mean - margin, mean + margin
    return by_cell(values, mean=mean, ci_low=low, ci_high=high, n_prompts=is_known.sum(0))


def _jackknife_error(
    residuals: Float[np.ndarray, "prompt cell"],
    weights: Shaped[np.ndarray, "prompt cell"],
) -> Float[np.ndarray, " cell"]:
    """Return a weighted mean's standard error, from how far it shifts without each prompt.

    With equal weights this is the usual one. A ratio's linearised error would be too small where
    a few prompts have most of the weight.
    """
    n_weighted = np.count_nonzero(weights, axis=0)
    shifts = residuals * weights / (weights.sum(0) - weights)
    squares = (shifts**2).sum(0) - shifts.sum(0) ** 2 / n_weighted
    return np.sqrt(squares.clip(min=0) * (n_weighted - 1) / n_weighted)


def share_interval(shares: xr.DataArray, confidence: float = 0.95) -> xr.Dataset:
    """As `mean_interval`, with Wilson's interval. Student's claims [0, 0] if nothing is right.

    A prompt is one trial however many samples it has, since they are not independent.
    """
    _check_confidence(confidence)
    table, z = by_prompt(shares), ndtri((1 + confidence) / 2)
    n = (~np.isnan(table)).sum(0)
    mean = np.nansum(table, 0) / np.where(n > 0, n, np.nan)
    centre = (n * mean + z**2 / 2) / (n + z**2)
    margin = z * (n * mean * (1 - mean) + z**2 / 4) ** 0.5 / (n + z**2)
    low, high = np.where(mean == 0, 0, centre - margin), np.where(mean == 1, 1, centre + margin)
    return by_cell(shares, mean=mean, ci_low=low, ci_high=high, n_prompts=n)


def share_change_interval(changes: xr.DataArray, confidence: float = 0.95) -> xr.Dataset:
    """As `mean_interval`, for paired changes in a share, with Bonett and Price's interval."""
    _check_confidence(confidence)
    table = by_prompt(changes)
    counted = (~np.isnan(table)).sum(0)
    n = np.where(counted > 0, counted, np.nan)
    total, squares = np.nansum(table, 0), np.nansum(table**2, 0)
    # If no answer changes, Student's interval is [0, 0]. This adds a change each way.
    centre = total / (n + 2)
    margin = ndtri((1 + confidence) / 2) * (((squares + 2) / (n + 2) - centre**2) / (n + 2)) ** 0.5
    low, high = (centre - margin).clip(-1), (centre + margin).clip(max=1)
    return by_cell(changes, mean=total / n, ci_low=low, ci_high=high, n_prompts=counted)


def pooled(result: xr.Dataset, variable: str, confidence: float = 0.95) -> xr.Dataset:
    """One variable's mean and interval, as its `interval` and `pooled_by` attributes ask."""
    interval = interval_of(result[variable])
    if interval is Interval.WILSON:
        return share_interval(result[variable], confidence)
    if interval is Interval.BONETT_PRICE:
        return share_change_interval(result[variable], confidence)
    pooled_by = result[variable].attrs.get("pooled_by")
    weights = result[pooled_by] if pooled_by else None
    return mean_interval(result[variable], weights, confidence=confidence)


def resampled_means(
    values: Float[np.ndarray, "prompt cell"], seed: int
) -> Float[np.ndarray, "resample cell"]:
    """Each cell's mean in each resample of the prompts. One seed gives all cells the same draws."""
    generator, n_prompts = np.random.default_rng(seed), len(values)
    # Counting the draws makes resampling one matrix product, with no copy of the data for each.
    counts = np.empty((N_RESAMPLES, n_prompts))
    for row in counts:
        row[:] = np.bincount(generator.integers(n_prompts, size=n_prompts), minlength=n_prompts)
    with np.errstate(invalid="ignore"):
        return (counts @ np.nan_to_num(values)) / (counts @ ~np.isnan(values))


def _check_confidence(confidence: float) -> None:
    if not 0 < confidence < 1:
        raise SinklensError(f"confidence must lie between 0 and 1, such as 0.95; got {confidence}.")


def by_prompt(values: xr.DataArray) -> Float[np.ndarray, "prompt cell"]:
    """Return a copy with a row for each prompt. Arithmetic on it is far quicker than xarray's."""
    rows = values.variable.transpose("prompt", ...).to_numpy().astype(float)
    return rows.reshape(len(rows), prod(rows.shape[1:]))


def by_cell(values: xr.DataArray, **columns: Shaped[np.ndarray, " cell"]) -> xr.Dataset:
    """Return statistics of `by_prompt(values)`, labelled as the values are apart from prompts."""
    sizes = {dim: size for dim, size in values.sizes.items() if dim != "prompt"}
    dims, shape = tuple(sizes), tuple(sizes.values())
    return xr.Dataset(
        {name: (dims, column.reshape(shape)) for name, column in columns.items()},
        coords=values.coords.to_dataset().drop_dims("prompt", errors="ignore").coords,
    )
