"""The new sinks of a result, as a list."""

import pandas as pd
import xarray as xr

from sinklens.errors import SinklensError

_PREFIX = "new_sink_"


def list_new_sinks(sinks: xr.Dataset) -> pd.DataFrame:
    """A row per prompt, condition and token that became a sink: up to 8 per prompt."""
    if sinks.attrs.get("analysis") != "sinks":
        raise SinklensError("list_new_sinks takes what measure_sinks gives.")
    names = {
        name: str(name).removeprefix(_PREFIX) for name in sinks if str(name).startswith(_PREFIX)
    }
    table = sinks[list(names)].to_dataframe().rename(columns=names).reset_index()
    table = table.loc[table["index"] >= 0, ["prompt", "condition", *names.values()]]
    return table.reset_index(drop=True)
