"""The three readings of the attention profile, each as one ratio over the layers and heads given.

Each takes what `measure_attention` gives, and optionally the name of a control to read in the
filler's place. It returns a mean over prompts with its interval.
"""

from collections.abc import Callable

import numpy as np
import xarray as xr

from sinklens.results.statistics import mean_interval

Reading = Callable[[xr.Dataset, str | None], xr.Dataset]


def filler_over_uniform(attention: xr.Dataset, control: str | None = None) -> xr.Dataset:
    """Return the attention on the filler, over what uniform attention would give it."""
    uniform = attention["uniform_filler_mass"].mean("layer")
    return mean_interval(_by_prompt(attention, "filler_mass", control) / uniform, uniform)


def edge_ratio(attention: xr.Dataset, control: str | None = None) -> xr.Dataset:
    """Return the attention at the filler's edges, over that on the same tokens in the plain run.

    It is a ratio of sums, so a head that gives the edges next to nothing counts for little.
    """
    plain = attention["edge_mass"].sel(condition="plain", drop=True).mean(("layer", "head"))
    change = _by_prompt(attention, "edge_change", control)
    return mean_interval(1 + change / plain.where(plain > 0), plain)


def spread_ratio(attention: xr.Dataset, control: str | None = None) -> xr.Dataset:
    """Return the profile's spread over its plain spread.

    It is a geometric mean, so a head whose spread halves offsets one whose spread doubles.
    """
    logs = mean_interval(_by_prompt(attention, "spread_log_ratio", control))
    return logs.assign({name: np.exp2(logs[name]) for name in ("mean", "ci_low", "ci_high")})


def first_layer(attention: xr.Dataset) -> int | None:
    """Return the model's first layer with attention, or None if the result may not have it.

    That is the layer that Shi et al. draw. A hybrid model can start with layers of another kind.
    """
    has_attention = attention["filler_mass"].notnull().any(("prompt", "head"))
    for expected, (layer, is_measured) in enumerate(has_attention.to_series().sort_index().items()):
        if layer != expected:
            break
        if is_measured:
            return expected
    return None


def _by_prompt(attention: xr.Dataset, variable: str, control: str | None) -> xr.DataArray:
    if control is None:
        return attention[variable].mean(("layer", "head"))
    return attention[f"control_{variable}"].sel(control=control, drop=True).mean(("layer", "head"))
