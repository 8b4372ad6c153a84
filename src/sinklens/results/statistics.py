"""Means over prompts, with Student's t intervals, or Wilson's for shares."""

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
    values = values.transpose("prompt", ...)
    table = _as_table(values)
    is_known = ~np.isnan(table)
    table[~is_known] = 0
    weight = is_known
    if weights is not None:
        weight = _as_table(weights.broadcast_like(values).transpose(*values.dims))
        weight[~is_known] = 0

    with np.errstate(invalid="ignore", divide="ignore"):
        mean = (table * weight).sum(0) / weight.sum(0)
        # Kish's effective number of prompts, which is their number if the weights are equal.
        n_effective = weight.sum(0) ** 2 / (weight * weight).sum(0)
        quantile = stdtrit(np.maximum(n_effective - 1, 1), (1 + confidence) / 2)
        margin = quantile * _jackknife_error(table - mean, weight)

    columns = {
        "mean": mean,
        "ci_low": mean - margin,
        "ci_high": mean + margin,
        "n_prompts": is_known.sum(0),
    }
    cell = values.isel(prompt=0, drop=True)
    return xr.Dataset(
        {name: (cell.dims, column.reshape(cell.shape)) for name, column in columns.items()},
        coords=cell.coords,
    )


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
    shares, z = shares.astype(float).drop_attrs(), ndtri((1 + confidence) / 2)
    n = shares.count("prompt")
    mean = shares.sum("prompt") / n.where(n > 0)
    centre = (n * mean + z**2 / 2) / (n + z**2)
    margin = z * (n * mean * (1 - mean) + z**2 / 4) ** 0.5 / (n + z**2)
    low, high = (centre - margin).where(mean != 0, 0), (centre + margin).where(mean != 1, 1)
    return xr.Dataset({"mean": mean, "ci_low": low, "ci_high": high, "n_prompts": n})


def share_change_interval(changes: xr.DataArray, confidence: float = 0.95) -> xr.Dataset:
    """As `mean_interval`, for paired changes in a share, with Bonett and Price's interval."""
    _check_confidence(confidence)
    changes, counted = changes.astype(float).drop_attrs(), changes.count("prompt").drop_attrs()
    n, total, squares = (
        counted.where(counted > 0),
        changes.sum("prompt"),
        (changes**2).sum("prompt"),
    )
    # If no answer changes, Student's interval is [0, 0]. This adds a change each way.
    centre = total / (n + 2)
    margin = ndtri((1 + confidence) / 2) * (((squares + 2) / (n + 2) - centre**2) / (n + 2)) ** 0.5
    low, high = (centre - margin).clip(-1), (centre + margin).clip(max=1)
    return xr.Dataset({"mean": total / n, "ci_low": low, "ci_high": high, "n_prompts": counted})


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


def _as_table(values: xr.DataArray) -> Float[np.ndarray, "prompt cell"]:
    return values.to_numpy().astype(float).reshape(values.sizes["prompt"], -1)
