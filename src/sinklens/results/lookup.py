"""Telling results apart. A name is not enough: a user's analysis may have a built-in one's."""

import json
from collections.abc import Iterable, Mapping, ValuesView
from typing import Any

import xarray as xr

from sinklens.results.variables import Question

Results = Mapping[str, xr.Dataset]
"""Each analysis's name and its Dataset. Further ones are numbered, as in "name 2"."""
Given = xr.Dataset | Results
"""One result, or all of a run's as `load_run` gives them."""


def unpacked(given: Iterable[Any]) -> list[Any]:
    """Return these arguments, with a run's results in place of any mapping or list of them."""
    found: list[Any] = []
    for argument in given:
        is_mapping = isinstance(argument, Mapping) and not isinstance(argument, xr.Dataset)
        within = list(argument.values()) if is_mapping else argument
        if isinstance(within, list | tuple | ValuesView) and all(
            isinstance(result, xr.Dataset) for result in within
        ):
            found += within
        else:
            found.append(argument)
    return found


def is_users(result: xr.Dataset) -> bool:
    """Whether the result is that of a user's own analysis."""
    return result.attrs.get("question") == Question.YOUR_OWN


def is_result_of(result: xr.Dataset, *analyses: str) -> bool:
    """Whether the result is that of one of these built-in analyses."""
    return result.attrs.get("analysis") in analyses and not is_users(result)


def results_of(results: Results, analysis: str) -> list[xr.Dataset]:
    """Return every result of one built-in analysis."""
    return [result for result in results.values() if is_result_of(result, analysis)]


def interventions_of(result: xr.Dataset) -> dict[str, list[dict[str, Any]]]:
    """Map each condition that is not built in to the `kind` and parameters of its interventions."""
    return json.loads(result.attrs.get("interventions", "{}"))
