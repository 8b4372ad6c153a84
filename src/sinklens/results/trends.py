"""The protocol's trend over the filler's length."""

import numpy as np
import xarray as xr


def with_trends(protocol: xr.Dataset) -> xr.Dataset:
    """Return the protocol with each prompt's slopes over log2(length). One length gives NaN.

    The plain run has no part in them, since the step from no filler to some is no doubling.
    """
    doublings = np.log2(protocol["length"])
    centred = doublings - doublings.mean()
    weights = centred / (centred**2).sum()
    trends = {}
    for name in ("correct", "answer_logprob"):
        slopes = (protocol[f"{name}_change"] * weights).sum("length", skipna=False)
        stored = protocol[f"{name}_trend"]
        trends[stored.name] = stored.copy(data=slopes.transpose(*stored.dims).astype(stored.dtype))
    return protocol.assign(trends)
