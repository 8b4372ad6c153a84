"""Changes from the plain run, in results whose controls and ARM are labels of `condition`."""

from collections.abc import Callable

import xarray as xr

from sinklens.report.estimates import condition_label, quote
from sinklens.results.paired import compare_conditions


def conditions_of(result: xr.Dataset) -> list[str]:
    return result["condition"].values.tolist()


def changes(result: xr.Dataset, variable: str) -> xr.Dataset:
    """`compare_conditions` as a Dataset, with the conditions in the result's order."""
    cells = [name for name in result[variable].dims if name != "prompt"]
    table = compare_conditions(result, variable).set_index(cells).to_xarray()
    return table.sel(condition=[name for name in conditions_of(result) if name != "plain"])


def quote_others(means: xr.Dataset, form: Callable[[float], str]) -> str:
    """A sentence, led by a space, with the estimate under each control and ARM; or nothing."""
    quoted = [
        f"{condition_label(name)} {quote(means.sel(condition=name), form)}"
        for name in conditions_of(means)
        if name not in ("plain", "filled")
    ]
    return f" For comparison: {'; '.join(quoted)}." if quoted else ""
