"""The means that figures and findings quote, and their wording."""

from collections.abc import Callable
from math import isclose

import numpy as np
import pandas as pd
import xarray as xr

from sinklens.errors import check_choice
from sinklens.results.statistics import mean_interval

CONTROL_LABELS = {"position": "position shift", "other_filler": "other filler", "prose": "prose"}
_CONDITION_LABELS = {"plain": "no filler", "filled": "filler", "arm": "ARM", **CONTROL_LABELS}


def condition_label(name: str) -> str:
    return _CONDITION_LABELS.get(name, name)


def estimate(result: xr.Dataset, variable: str, over: tuple[str, ...] = ()) -> xr.Dataset:
    """`mean`, `ci_low` and `ci_high` over prompts, of each prompt's average `over` some dimensions.

    Heads of one prompt are not independent, so they are averaged before prompts are resampled.
    """
    check_choice("variable", variable, [str(name) for name in result.data_vars])
    values = result[variable]
    weights = result[values.attrs["pooled_by"]] if "pooled_by" in values.attrs else None
    if averaged := [dimension for dimension in over if dimension in values.dims]:
        values = values.mean(averaged)
    if "prompt" not in values.dims:
        values = values.expand_dims("prompt")
    return mean_interval(values, weights)


def overall(result: xr.Dataset, variable: str) -> xr.Dataset:
    return estimate(result, variable, over=("layer", "head"))


def without_own_baseline(result: xr.Dataset) -> xr.Dataset:
    """Drops the position control where it is the baseline, and so is compared with itself."""
    if result.attrs.get("baseline") != "position" or "control" not in result.dims:
        return result
    others = result.drop_sel(control="position", errors="ignore")
    return others if others.sizes["control"] else others.drop_dims("control")


def number(value: float | np.floating) -> str:
    """Two significant digits, or more where the number is 10 or above."""
    if abs(float(value)) >= 10:
        return f"{value:,.0f}"
    return f"{value:#.2g}".rstrip(".") if value else "0"


def percent(value: float | np.floating) -> str:
    return f"{number(100 * value)}%"


def signed(value: float | np.floating) -> str:
    return f"{'+' if value > 0 else ''}{number(value)}"


def points(change: float | np.floating) -> str:
    """A change in a share, in percentage points."""
    return signed(100 * change)


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def quote(cell: xr.Dataset | pd.Series, form: Callable[[float], str] = number) -> str:
    """One estimate in words, such as "0.42 [0.40, 0.45]"."""
    mean, low, high = (float(cell[name]) for name in ("mean", "ci_low", "ci_high"))
    if np.isnan(mean):
        return "an undefined amount"
    if np.isnan(low) or isclose(low, high):
        return form(mean)
    return f"{form(mean)} [{form(low)}, {form(high)}]"


def quote_controls(
    result: xr.Dataset, variable: str, form: Callable[[float], str] = number, but: str = ""
) -> str:
    """A sentence, led by a space, with the average under each control `but` one; or nothing."""
    if f"control_{variable}" not in result:
        return ""
    controls = overall(result, f"control_{variable}")
    quoted = [
        f"{condition_label(name)} {quote(controls.sel(control=name), form)}"
        for name in controls["control"].values.tolist()
        if name != but
    ]
    return f" Controls: {'; '.join(quoted)}." if quoted else ""
