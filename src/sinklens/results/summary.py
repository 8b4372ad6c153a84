"""A result as one table of means and intervals."""

from typing import Any

import pandas as pd
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.results.statistics import N_RESAMPLES, pooled

_LEADING = ["analysis", "variable", "condition", "layer", "head"]
_STATISTICS = ["mean", "ci_low", "ci_high", "n_prompts"]


def summarize(
    *results: xr.Dataset, confidence: float = 0.95, n_resamples: int = N_RESAMPLES, seed: int = 0
) -> pd.DataFrame:
    """The mean over prompts of every variable and head, with a percentile bootstrap interval.

    A control's rows stand beside the effect's, under the same `variable`: `condition` tells them
    apart. `n_prompts` counts the prompts that were not NaN; with one there is no interval.
    """
    frames = [
        _rows(result, str(name), confidence=confidence, n_resamples=n_resamples, seed=seed)
        for result in map(_checked, results)
        for name, variable in result.data_vars.items()
        if "prompt" in variable.dims and variable.dtype.kind == "f"
    ]
    if not frames:
        raise SinklensError(
            "Nothing here was measured per prompt, so there is nothing to average. Pass a result "
            "such as measure_attention's, or call .to_dataframe() on this one."
        )
    table = pd.concat(frames, ignore_index=True)
    leading = [column for column in _LEADING if column in table]
    labels = leading + [column for column in table if column not in leading + _STATISTICS]
    table[labels] = table[labels].convert_dtypes(convert_string=False, convert_floating=False)
    order = [column for column in leading if column != "condition"]
    return table[labels + _STATISTICS].sort_values(order, kind="stable", ignore_index=True)


def _checked(result: object) -> xr.Dataset:
    if not isinstance(result, xr.Dataset):
        raise SinklensError(f"Expected an analysis's Dataset, got a {type(result).__name__}.")
    return result


def _rows(result: xr.Dataset, name: str, **options: Any) -> pd.DataFrame:
    summary = pooled(result, name, **options)
    frame = summary.expand_dims(variable=[name.removeprefix("control_")]).to_dataframe()
    frame = frame.reset_index().rename(columns={"control": "condition"})
    if "condition" not in frame:
        frame["condition"] = "filled"
    return frame.assign(analysis=result.attrs.get("analysis", ""))
