"""Differences from the plain run, paired by prompt."""

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from scipy import stats

from sinklens.errors import SinklensError, check_choice
from sinklens.results.controls import by_condition
from sinklens.results.no_filler import has_no_filler
from sinklens.results.statistics import by_cell, by_prompt, mean_interval, share_change_interval
from sinklens.results.upgrade import as_current
from sinklens.results.variables import Interval, interval_of

LEVEL = 0.05
"""A change is clear if the exact sign test's p is below this."""

_Z, _Z_POWER = stats.norm.ppf([0.975, 0.8])
# A sign test needs 6 prompts that all change one way, and 7.9 expected give that 4 times in 5.
_FEWEST_CHANGES = 7.9
_ROUNDING = 1e-6


def compare_conditions(result: xr.Dataset, variable: str, baseline: str = "plain") -> pd.DataFrame:
    """Each condition's mean difference from `baseline`, for every cell of the other dimensions.

    `p_value` is the exact sign test's, which for right and wrong answers is McNemar's. `q_value`
    controls the false discovery rate over a condition's cells, such as layers or heads.
    `detectable` is the smallest true difference that this many prompts would show 4 times in 5.
    """
    result = as_current(result)
    check_choice("variable", variable, list(map(str, result.data_vars)))
    values = result[variable]
    # With no filled run, the user's conditions are what there is to compare, wherever they lie.
    if has_no_filler(result) and "condition" in values.dims:
        values = by_condition(result, variable)
    if not {"prompt", "condition"} <= set(values.dims):
        raise SinklensError(
            f"{variable} is not measured per prompt and condition, so has no pairs."
        )
    check_choice("baseline", baseline, values["condition"].values.tolist())
    differences = values.drop_sel(condition=baseline) - values.sel(condition=baseline, drop=True)
    of_shares = interval_of(values) is not Interval.STUDENT
    table = paired_summary(differences, of_shares).to_dataframe().reset_index()
    return table.assign(q_value=table.groupby("condition")["p_value"].transform(_q_values))


def paired_summary(differences: xr.DataArray, of_shares: bool = False) -> xr.Dataset:
    """`mean_interval` of the differences, with `p_value` and `detectable`."""
    summary = share_change_interval(differences) if of_shares else mean_interval(differences)
    table, counted = by_prompt(differences), summary["n_prompts"].values.ravel()
    n = np.where(counted > 0, counted, np.nan)
    squares = np.nansum((table - np.nansum(table, 0) / n) ** 2, 0)
    detectable = (_Z + _Z_POWER) * np.sqrt(squares / np.where(n > 1, n - 1, np.nan) / n)
    if of_shares:
        detectable = np.fmax(detectable, _FEWEST_CHANGES / n).clip(max=1)
    p_values = np.where(counted > 0, _sign_test(table), np.nan)
    return summary.assign(by_cell(differences, detectable=detectable, p_value=p_values).data_vars)


def sign_test(differences: xr.DataArray) -> xr.DataArray:
    """Two-sided and exact. Prompts that do not change are left out."""
    return by_cell(differences, p_value=_sign_test(by_prompt(differences)))["p_value"]


def _sign_test(differences: Float[np.ndarray, "prompt cell"]) -> Float[np.ndarray, " cell"]:
    up, down = (differences > _ROUNDING).sum(0), (differences < -_ROUNDING).sum(0)
    return np.minimum(2 * stats.binom.cdf(np.minimum(up, down), up + down, 0.5), 1)


def _q_values(p_values: pd.Series) -> Float[np.ndarray, " cell"]:
    known = p_values.notna().to_numpy()
    q_values = np.full(len(p_values), np.nan)
    if known.any():
        q_values[known] = stats.false_discovery_control(p_values[known])
    return q_values
