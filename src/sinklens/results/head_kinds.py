"""Whether the filler moves some kinds of head more than others, by where the heads look."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from sinklens.results.lookup import Results
from sinklens.results.statistics import N_RESAMPLES, mean_interval

KINDS = {
    "previous_token": "previous-token",
    "duplicate_token": "duplicate-token",
    "induction": "induction",
}
LEAST_SCORE = 0.3


class Effect(NamedTuple):
    analysis: str
    title: str


EFFECTS = {
    "relative_norm": Effect("displacement", "displacement"),
    "js_divergence": Effect("attention", "JS divergence"),
    "filler_mass": Effect("attention", "attention on the filler"),
}


def effects_table(results: Results) -> list[pd.Series]:
    """Return the rows of `effects_by_kind` for every effect measured, each with its `variable`."""
    rows = []
    for variable, effect in EFFECTS.items():
        if effect.analysis in results:
            table = effects_by_kind(results["head_scores"], results[effect.analysis][variable])
            rows += [row for _, row in table.assign(variable=variable).iterrows()]
    return rows


def gaps_by_kind(scores: xr.Dataset, effect: xr.DataArray) -> xr.Dataset:
    """Return each `kind`'s mean effect less that of its layers, with its interval over prompts.

    That is the gap to the mean of all the shuffles that `effects_by_kind` draws from.
    """
    scores, effect = xr.align(scores[list(KINDS)], effect, join="inner")
    is_known = effect.notnull().any("prompt").all("head")
    excess = (effect - effect.mean("head")).where(is_known)
    is_member = scores.to_dataarray("kind") >= LEAST_SCORE
    return mean_interval(excess.where(is_member).mean(["layer", "head"]))


def control_gaps(results: Results, variable: str) -> xr.Dataset | None:
    """Return `gaps_by_kind` under each `control` of an effect, if any was run."""
    controls = results[EFFECTS[variable].analysis].get(f"control_{variable}")
    if controls is None:
        return None
    if variable == "filler_mass":
        # The position shift hides the filler, and so leaves no filler mass to compare.
        controls = controls.drop_sel(control="position", errors="ignore")
    return gaps_by_kind(results["head_scores"], controls) if controls.size else None


def effects_by_kind(scores: xr.Dataset, effect: xr.DataArray) -> pd.DataFrame:
    """Return a row for each kind that has heads, with their mean effect and its control.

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
