"""A result as one table of means and intervals."""

import pandas as pd
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.results.lookup import Given, is_result_of, unpacked
from sinklens.results.no_filler import has_no_filler
from sinklens.results.statistics import N_RESAMPLES, pooled
from sinklens.results.upgrade import as_current

_LEADING = ["analysis", "variable", "condition", "layer", "head"]
_STATISTICS = ["mean", "ci_low", "ci_high", "n_prompts"]


def summarize(
    *results: Given, confidence: float = 0.95, n_resamples: int = N_RESAMPLES, seed: int = 0
) -> pd.DataFrame:
    """The mean over prompts of every variable and head, with Student's t interval.

    Accuracy and the other shares of answers take Wilson's interval instead, and a change in
    accuracy Bonett and Price's, as in the report.

    A control's rows stand beside the effect's, under the same `variable`: `condition` tells them
    apart. `n_prompts` counts the prompts that were not NaN; one gives no t interval.
    The census and the head scores have no prompts: their scores stand under `mean`, and the
    types under `label`. No interval is drawn at random, so `n_resamples` and `seed` have no effect.
    """
    frames, checked = [], list(map(_checked, unpacked(results)))
    for result in checked:
        for name in map(str, result.data_vars):
            if _is_averaged(result[name]):
                summary = pooled(result, name, confidence)
                frames.append(_rows(result, name, summary))
            elif result[name].attrs.get("summary") == "yes":
                column = "mean" if result[name].dtype.kind == "f" else "label"
                frames.append(_rows(result, name, result[name].to_dataset(name=column)))
    # With no filler, a trace has nothing to average.
    is_bare_trace = [is_result_of(result, "trace") and has_no_filler(result) for result in checked]
    if not frames and checked and all(is_bare_trace):
        return pd.DataFrame(columns=_LEADING + _STATISTICS)
    if not frames:
        raise SinklensError(
            "There is nothing to summarise. Pass a result such as measure_attention's, with its "
            "prompt dimension."
        )
    table = pd.concat(frames, ignore_index=True)
    leading = [column for column in _LEADING if column in table]
    labels = leading + [column for column in table if column not in leading + _STATISTICS]
    # A column that some results lack has gaps, which would turn its whole numbers into floats.
    whole = {name for frame in frames for name in frame if frame[name].dtype.kind == "i"}
    table = table.reindex(columns=labels + _STATISTICS).astype(dict.fromkeys(whole, "Int64"))
    order = [column for column in leading if column != "condition"]
    return table.sort_values(order, kind="stable", ignore_index=True)


def _is_averaged(variable: xr.DataArray) -> bool:
    kinds = {"no": "", "yes": "biuf"}.get(variable.attrs.get("summary", ""), "f")
    return "prompt" in variable.dims and variable.dtype.kind in kinds


def _checked(result: object) -> xr.Dataset:
    if not isinstance(result, xr.Dataset):
        raise SinklensError(f"Expected an analysis's Dataset, got a {type(result).__name__}.")
    return as_current(result)


def _rows(result: xr.Dataset, name: str, summary: xr.Dataset) -> pd.DataFrame:
    if "control" in summary.dims:
        name = name.removeprefix("control_")
    frame = summary.expand_dims(variable=[name]).to_dataframe()
    frame = frame.reset_index().rename(columns={"control": "condition"})
    if "condition" not in frame and "prompt" in result.dims and "source" not in result.attrs:
        frame["condition"] = "plain" if has_no_filler(result) else "filled"
    if "site" not in frame and "site" in result.attrs:
        frame["site"] = result.attrs["site"]
    return frame.assign(analysis=result.attrs.get("analysis", ""))
