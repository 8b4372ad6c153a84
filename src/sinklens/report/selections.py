"""Results that a user has selected from, joined or averaged, as `attention.sel(layer=0)`."""

from collections.abc import Hashable

import xarray as xr

from sinklens.errors import SinklensError
from sinklens.results.lookup import is_users
from sinklens.results.upgrade import as_current

# One label of any other dimension, such as one sample, no longer fits the variables beside it.
_SELECTABLE = (
    *("prompt", "layer", "head", "kv_head", "control", "view_example"),
    *("site", "segment", "k", "revision", "filler", "place", "length"),
)
_NEVER_EMPTY = ("prompt", "condition", "layer", "head")


def with_dimensions(result: xr.Dataset) -> xr.Dataset:
    """Return `result` with each scalar coordinate a dimension again, once checked to lack none.

    A selection leaves no trace of which variables had the dimension, so each variable lists its
    own in its `dimensions` attribute.
    """
    result = as_current(result)
    measured_over = {
        name: values.attrs.get("dimensions", "").split()
        for name, values in result.data_vars.items()
    }
    scalars = [str(name) for name, labels in result.coords.items() if not labels.dims]
    for dimension in (name for name in scalars if name in _SELECTABLE):
        if names := [name for name, dims in measured_over.items() if dimension in dims]:
            labels, result = [result[dimension].item()], result.drop_vars(dimension)
            result = result.assign(
                {name: result[name].expand_dims({dimension: labels}) for name in names}
            )

    analysis = result.attrs["analysis"]
    if gained := _gained_dimensions(result, measured_over):
        raise SinklensError(
            f"The {analysis} result has gained a {gained[0]} dimension, which a report cannot "
            "show. Write a report for each of the results that were joined, or set their runs "
            "side by side with write_comparison."
        )
    lost = [dim for dims in measured_over.values() for dim in dims if dim not in result.dims]
    lost += [dim for dim in _NEVER_EMPTY if dim in result.coords and not result.sizes.get(dim)]
    if lost:
        raise SinklensError(
            f"The {analysis} result has lost its {lost[0]} dimension, which a report needs. "
            "Pass it without averaging, since the report takes its own means and intervals. "
            "To show a part, select prompts, layers or heads, as in result.sel(layer=[0])."
        )
    has_filler = result.attrs.get("filler_tokens") != 0 and "tokens_added" not in result.attrs
    needs_both_runs = "condition" in result.dims and has_filler and not is_users(result)
    if (
        needs_both_runs
        and analysis != "reasoning"
        and not {"plain", "filled"} <= set(result["condition"].values)
    ):
        raise SinklensError(
            f'The {analysis} result must keep its "plain" and "filled" conditions, which a report '
            "compares. Any control, and ARM, may be left out."
        )
    return result


def _gained_dimensions(result: xr.Dataset, measured_over: dict[Hashable, list[str]]) -> list[str]:
    """List the dimensions along which results were joined, as by `xr.concat`."""
    declared = {dim for dims in measured_over.values() for dim in dims}
    further = [
        str(dim)
        for name, dims in measured_over.items()
        for dim in result[name].dims
        if dims and dim not in dims
    ]
    # Joining along a dimension that one variable has gives it to all the others.
    return [
        dim
        for dim in further
        if dim not in declared or all(dim in result[name].dims for name in measured_over)
    ]
