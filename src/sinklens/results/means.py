"""The means over prompts that figures draw and sentences quote, each with its 95% interval."""

from collections import Counter

import numpy as np
import xarray as xr

from sinklens.errors import SinklensError, check_choice
from sinklens.results.no_filler import has_no_filler
from sinklens.results.paired import compare_conditions
from sinklens.results.statistics import pooled
from sinklens.results.variables import Interval, interval_of

FALSE_DISCOVERY_RATE = 0.05


def is_defined(result: xr.Dataset, variable: str) -> bool:
    return variable in result and bool(result[variable].notnull().any())


def n_prompts(result: xr.Dataset, variable: str) -> int:
    """Return the number of prompts on which the variable has any value."""
    if variable not in result:
        return 0
    return int(result[variable].notnull().any(set(result[variable].dims) - {"prompt"}).sum())


def estimate(result: xr.Dataset, variable: str, over: tuple[str, ...] = ()) -> xr.Dataset:
    """`mean`, `ci_low` and `ci_high` over prompts, of each prompt's average `over` some dimensions.

    Heads of one prompt are not independent, so they are averaged before the interval is taken.
    """
    result = _averaged(result, variable, over)
    if "prompt" not in result[variable].dims:
        result = result.drop_dims("prompt", errors="ignore").expand_dims("prompt")
    return pooled(result, variable)


def overall(result: xr.Dataset, variable: str) -> xr.Dataset:
    """The `estimate` over all layers and heads."""
    return estimate(result, variable, over=("layer", "head"))


def changes(result: xr.Dataset, variable: str, over: tuple[str, ...] = ()) -> xr.Dataset:
    """As `estimate`, of each condition's paired change from plain, with its sign test."""
    result = _averaged(result, variable, over)
    if has_no_filler(result) and result.sizes.get("condition") == 1:
        raise SinklensError(
            f"{variable} has no change to show, since only the plain run was measured. Give a "
            "filler, or conditions of your own as controls."
        )
    cells = [name for name in result[variable].dims if name != "prompt"]
    table = compare_conditions(result, variable).set_index(cells).to_xarray()
    return table.sel(condition=[name for name in result["condition"].values if name != "plain"])


def dose_means(sweep: xr.Dataset, variable: str) -> xr.Dataset:
    """The `estimate` of a sweep's variable, with a change in accuracy in percentage points."""
    means = estimate(sweep, variable)
    if interval_of(sweep[variable]) is not Interval.BONETT_PRICE:
        return means
    # With no filler the two runs are one, so there is nothing to be unsure of.
    return 100 * means.where(sweep["length"] > 0, 0)


def highest(means: xr.Dataset) -> xr.Dataset:
    """The cell with the highest mean, which keeps its labels as scalar coordinates."""
    position = np.unravel_index(np.nanargmax(means["mean"].values), means["mean"].shape)
    return means.isel(dict(zip(means["mean"].dims, position, strict=True)))


def commonest(*values: xr.DataArray) -> tuple[tuple[int, ...], int]:
    """The combination of values that most prompts have, and how many have it."""
    return Counter(zip(*(each.values.tolist() for each in values), strict=True)).most_common(1)[0]


def can_discover_one(n_prompts: int, n_cells: int) -> bool:
    """Whether the sign test's smallest p-value passes the threshold for a single discovery."""
    return 2.0 ** (1 - n_prompts) < FALSE_DISCOVERY_RATE / n_cells


def without_own_baseline(result: xr.Dataset) -> xr.Dataset:
    """Drops the position control where it is the baseline, and so is compared with itself."""
    if result.attrs.get("baseline") != "position" or "control" not in result.dims:
        return result
    others = result.drop_sel(control="position", errors="ignore")
    return others if others.sizes["control"] else others.drop_dims("control")


def _averaged(result: xr.Dataset, variable: str, over: tuple[str, ...]) -> xr.Dataset:
    check_choice("variable", variable, [str(name) for name in result.data_vars])
    values = result[variable]
    dimensions = [dimension for dimension in over if dimension in values.dims]
    return result.assign({variable: values.mean(dimensions, keep_attrs=True)})
