"""Results that were measured with no filler, as a reader is shown them: with no word of one."""

import xarray as xr

from sinklens.prompts.pairs import ALL_CONTROLS
from sinklens.results.controls import by_condition
from sinklens.results.lookup import is_users
from sinklens.results.variables import Question

_SETTINGS_OF_A_FILLER = ("filler", "filler_tokens", "other_filler", "place", "token_scope")
_QUESTIONS_OF_A_FILLER = (Question.HELPS, Question.COMPUTES, Question.HEADS)
_NEVER_HAVE_ONE = ("audit", "sink_neurons", "sink_ablations", "cache", "precision")
_LABELS = {"prompt", "condition", "layer", "head"}


def without_filler(result: xr.Dataset) -> xr.Dataset:
    """Return a result with a filler as it is, and of any other what describes the model itself.

    That keeps the plain run and the user's own conditions. It gets another name, so that no page
    that is worded for a filler takes it.
    """
    if result.attrs.get("filler_tokens") != 0:
        return result
    attrs = {key: value for key, value in result.attrs.items() if key not in _SETTINGS_OF_A_FILLER}
    attrs["tokens_added"] = "none"
    if result.attrs["analysis"] in _NEVER_HAVE_ONE:
        return result.drop_attrs(deep=False).assign_attrs(attrs)
    if not is_users(result):
        attrs["analysis"] += " alone"
    if attrs.get("question") in _QUESTIONS_OF_A_FILLER:
        attrs["question"] = Question.ALONE.value
    variables = {}
    for name in map(str, result.data_vars):
        if not _describes_the_model(result, name):
            continue
        values = result[name]
        if "condition" in values.dims or f"control_{name}" in result:
            values = _without_filled_runs(by_condition(result, name))
        # What compares a run with the plain one is 0 unless the user has conditions.
        if is_users(result) or values.fillna(0).any():
            shown = {"caption": ""} | result[name].attrs
            shown |= {"dimensions": " ".join(map(str, values.dims))}
            variables[name] = values.assign_attrs(shown | {"compared": "plain"})
    return xr.Dataset(variables, attrs=attrs)


def _describes_the_model(result: xr.Dataset, name: str) -> bool:
    values = result[name]
    if is_users(result):
        return True
    is_measure = values.dtype.kind == "f" and values.attrs.get("summary") != "no"
    return (
        is_measure
        and "prompt" in values.dims
        and set(values.dims) <= _LABELS
        and "needs_filler" not in values.attrs
    )


def _without_filled_runs(values: xr.DataArray) -> xr.DataArray:
    names = values["condition"].values.tolist()
    if "plain" not in names:
        renamed = ["plain" if name == "filled" else name for name in names]
        values = values.assign_coords(condition=renamed)
    return values.drop_sel(condition=["filled", *ALL_CONTROLS], errors="ignore")
