"""Results that were measured with no filler: what they hold, and what a reader is shown of them."""

import xarray as xr

from sinklens.prompts.pairs import ALL_CONTROLS
from sinklens.results.controls import by_condition, measure_names
from sinklens.results.lookup import is_users
from sinklens.results.variables import Question

_QUESTIONS_OF_A_FILLER = (Question.HELPS, Question.COMPUTES, Question.HEADS)
_NEVER_HAVE_ONE = ("audit", "sink_neurons", "sink_ablations", "cache", "precision")
_LABELS = {"prompt", "condition", "layer", "head"}
_DIMENSIONS_OF_RUNS = ("condition", "control")


def has_no_filler(result: xr.Dataset) -> bool:
    return result.attrs.get("filler_tokens") == 0


def drop_filler_parts(result: xr.Dataset) -> xr.Dataset:
    """Return a result with a filler as it is, and any other without what only a filler explains.

    The plain run and the user's own conditions stay, with all that can be measured in them.
    `filler_tokens` stays too, as the record that there was none.
    """
    if not has_no_filler(result):
        return result
    dims = [dim for dim in _DIMENSIONS_OF_RUNS if dim in result.dims]
    result = result.drop_sel({dim: ["filled", *ALL_CONTROLS] for dim in dims}, errors="ignore")
    has_contrast = any(name != "plain" for dim in dims for name in result[dim].values)
    has_own_filler = "own_fillers" in result.attrs

    def is_meaningless(values: xr.DataArray) -> bool:
        if any(dim in values.dims and not values.sizes[dim] for dim in dims):
            return True
        # What has neither dimension is of the filled run alone.
        is_by_run = any(dim in values.dims for dim in dims)
        if "needs_filler" in values.attrs:
            return not (is_by_run and has_own_filler)
        return "needs_contrast" in values.attrs and not (is_by_run and has_contrast)

    result = result.drop_vars([name for name in result.data_vars if is_meaningless(result[name])])
    used = {dim for values in result.data_vars.values() for dim in values.dims}
    result = result.drop_dims(set(result.dims) - used)
    # A condition's own filler stands in the same place.
    settings = ("filler", "other_filler") if has_own_filler else ("filler", "other_filler", "place")
    return _without_attrs(result, *settings)


def without_filler(result: xr.Dataset) -> xr.Dataset:
    """Return a result with a filler as it is, and of any other what pages and comparisons show.

    That is its measures by prompt, with every run along `condition`. It gets another name, so that
    no page that is worded for a filler takes it.
    """
    if not has_no_filler(result):
        return result
    result = _without_attrs(drop_filler_parts(result), "filler_tokens", "token_scope")
    attrs = result.attrs | {"tokens_added": "none"}
    if attrs["analysis"] in _NEVER_HAVE_ONE:
        return result.assign_attrs(attrs)
    if not is_users(result):
        attrs["analysis"] += " alone"
    if attrs.get("question") in _QUESTIONS_OF_A_FILLER:
        attrs["question"] = Question.ALONE.value
    variables = {}
    for name in measure_names(result):
        # A page sets each measure against its plain value, where the result has a plain run.
        if name not in result and "condition" in result.dims:
            continue
        is_by_run = name not in result or "condition" in result[name].dims
        values = by_condition(result, name) if is_by_run else result[name]
        if is_users(result) or _is_shown(values):
            shown = {"caption": "", **values.attrs, "dimensions": " ".join(map(str, values.dims))}
            # Runs are compared on their plain values.
            if name in result:
                shown["compared"] = "plain"
            variables[name] = values.assign_attrs(shown)
    return xr.Dataset(variables, attrs=attrs)


def _is_shown(values: xr.DataArray) -> bool:
    is_measure = values.dtype.kind == "f" and values.attrs.get("summary") != "no"
    has_shape = "prompt" in values.dims and set(values.dims) <= _LABELS
    return is_measure and has_shape and bool(values.fillna(0).any())


def _without_attrs(result: xr.Dataset, *names: str) -> xr.Dataset:
    kept = {name: value for name, value in result.attrs.items() if name not in names}
    return result.drop_attrs(deep=False).assign_attrs(kept)
