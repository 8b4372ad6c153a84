"""The evidence on one claim: a figure with its interval, its controls in words, and a verdict."""

from collections.abc import Callable
from dataclasses import dataclass
from math import nan

import numpy as np
import pandas as pd
import xarray as xr

from sinklens.results.paired import compare_conditions

# With fewer, even the whole range of the values is not a 95% interval.
_FEWEST_PROMPTS = 6


@dataclass(frozen=True)
class Evidence:
    verdict: str = "undecided"
    mean: float = nan
    ci_low: float = nan
    ci_high: float = nan
    controls: str = ""
    note: str = ""


def not_measured(what: str, aside: str = "") -> Evidence:
    return Evidence(note=f"Not measured: it needs {what}.{aside}")


def decide(holds: bool | np.bool_, fails: bool | np.bool_) -> str:
    return "holds" if holds else "fails" if fails else "undecided"


def against_limit(
    summary: xr.Dataset, limit: float, above: bool, controls: str, note: str
) -> Evidence:
    over, under = bool(summary["ci_low"] > limit), bool(summary["ci_high"] < limit)
    verdict = decide(over, under) if above else decide(under, over)
    return evidence_of(verdict, summary, controls, note)


def evidence_of(
    verdict: str, summary: xr.Dataset | pd.Series, controls: str, note: str
) -> Evidence:
    if summary["n_prompts"] < _FEWEST_PROMPTS:
        verdict, note = "undecided", f"A verdict needs {_FEWEST_PROMPTS} prompts. {note}"
    return Evidence(verdict, *_interval(summary), controls, note)


def _interval(summary: xr.Dataset | pd.Series) -> tuple[float, float, float]:
    return float(summary["mean"]), float(summary["ci_low"]), float(summary["ci_high"])


def quoted(summary: xr.Dataset | pd.Series, sign: str = "") -> str:
    mean, low, high = (
        f"{value:{sign}.{'0f' if abs(value) >= 10 else '2g'}}" if value else "0"
        for value in _interval(summary)
    )
    return mean if "nan" in low else f"{mean} [{low}, {high}]"


def paired_changes(result: xr.Dataset, variable: str) -> pd.DataFrame:
    return compare_conditions(result, variable).set_index("condition")


def other_conditions(changes: pd.DataFrame, condition: str, unit: str = "") -> str:
    rows = changes.drop(index=condition).iterrows()
    return "; ".join(f"{_label(name)}: {quoted(row, '+')}{unit}" for name, row in rows)


def quoted_controls(
    result: xr.Dataset, name: str, summarise: Callable[[xr.DataArray], xr.Dataset]
) -> str:
    """The position control is left out: it hides the filler, so these are constants in it."""
    controls = result["control"].values.tolist() if "control" in result.dims else []
    return "; ".join(
        f"{_label(each)}: {quoted(summarise(result[f'control_{name}'].sel(control=each)))}"
        for each in controls
        if each != "position"
    )


def _label(condition: object) -> str:
    names = {"filled": "filler", "arm": "ARM", "position": "position shift"}
    return names.get(str(condition), str(condition).replace("_", " "))
