"""The `control_<name>` variables of attention and displacement.

Every other result has its controls along `condition`, beside the plain and the filled run. These
two keep theirs apart, so that `filler_mass` is the filler's own, with nothing to select.
"""

from collections.abc import Collection, Sequence

import xarray as xr

_PREFIX = "control_"
_PAIR = ["plain", "filled"]


def split_controls(
    result: xr.Dataset, controls: Sequence[str], filled_only: Collection[str]
) -> xr.Dataset:
    """Move the controls out of `condition`, into a `control_<name>` for each variable.

    The variables in `filled_only` mean nothing in the plain run, and so lose `condition` whole.
    """
    variables, measured = {}, result["condition"].values.tolist()
    for name, values in result.data_vars.items():
        if "condition" not in values.dims:
            variables[name] = values
            continue
        if name not in filled_only:
            kept = values.sel(condition=[run for run in _PAIR if run in measured])
            variables[name] = _with_its_dimensions(kept)
        elif "filled" in measured:
            variables[name] = _with_its_dimensions(values.sel(condition="filled", drop=True))
        if controls:
            moved = values.sel(condition=list(controls)).rename(condition="control")
            moved = _with_its_dimensions(moved)
            moved.attrs.pop("compared", None)
            variables[f"{_PREFIX}{name}"] = moved
    return xr.Dataset(variables, attrs=result.attrs)


def by_condition(result: xr.Dataset, name: str) -> xr.DataArray:
    """Return a variable over `condition`, with its controls, whichever layout the result has."""
    if name not in result:
        return result[f"{_PREFIX}{name}"].rename(control="condition")
    values = result[name]
    if "condition" not in values.dims:
        values = values.expand_dims(condition=["filled"])
    controls = result.get(f"{_PREFIX}{name}")
    if controls is not None and "control" in controls.dims:
        values = xr.concat([values, controls.rename(control="condition")], "condition")
    return values


def measure_names(result: xr.Dataset) -> list[str]:
    """Return the variables' names, with each `control_<name>` counted as `<name>`."""
    names = (
        str(name).removeprefix(_PREFIX) if "control" in values.dims else str(name)
        for name, values in result.data_vars.items()
    )
    return list(dict.fromkeys(names))


def _with_its_dimensions(values: xr.DataArray) -> xr.DataArray:
    return values.assign_attrs(dimensions=" ".join(map(str, values.dims)))
