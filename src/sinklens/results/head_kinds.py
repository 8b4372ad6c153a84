"""Whether the filler moves some kinds of head more than others, by where the heads look."""

import numpy as np
import pandas as pd
import xarray as xr

from sinklens.results.statistics import N_RESAMPLES

KINDS = ("previous_token", "duplicate_token", "induction")
LEAST_SCORE = 0.3


def effects_by_kind(scores: xr.Dataset, effect: xr.DataArray) -> pd.DataFrame:
    """A row per kind that has heads: their mean effect, and that of heads drawn from their layers.

    Depth alone changes an effect, so the control shuffles each layer's heads. `p_value` is how
    often a shuffle lies as far from the shuffles' mean.
    """
    scores, effect = xr.align(scores, effect.mean("prompt"), join="inner")
    values, draws, rows = effect.transpose("layer", "head").values, np.random.default_rng(0), []
    known = ~np.isnan(values).any(1)
    shuffles = draws.permuted(np.tile(values[known], (N_RESAMPLES, 1, 1)), axis=2)
    for kind in KINDS:
        members = scores[kind].transpose("layer", "head").values[known] >= LEAST_SCORE
        if members.any():
            mean, control = values[known][members].mean(), shuffles[:, members].mean(1)
            as_far = abs(control - control.mean()) >= abs(mean - control.mean()) - 1e-9
            low, high = np.quantile(control, [0.025, 0.975])
            p_value = (1 + as_far.sum()) / (1 + N_RESAMPLES)
            rows.append([kind, members.sum(), mean, control.mean(), low, high, p_value])
    columns = ["kind", "n_heads", "effect", "mean", "ci_low", "ci_high", "p_value"]
    return pd.DataFrame(rows, columns=columns)
