"""What follows from a sink audit: the main sink, its cost, and what a window must keep."""

import json
from typing import Any

import numpy as np
import xarray as xr

from sinklens.results.lookup import Results, interventions_of
from sinklens.results.means import commonest
from sinklens.results.paired import paired_summary
from sinklens.results.wording import number, percent

CONTROL = "_control"
"""This ends the name of each intervention's control."""
FORMED_AFTER = 32
"""Under "hidden_late", this many of the first queries still see the sink."""
MOST = 0.75
"""The share of a window's added loss whose recovery counts as most of it."""
LEARNED = -1
"""This stands for the heads' learned sinks, where a sink's position is wanted."""
VARYING = -2
"""This stands for each window's own strongest token, such as its first full stop in Pythia."""
LEAST_SHARE = 0.1
"""A model has a sink if one token, or the learned sinks, are that for this share of heads."""
LEAST_MARKED = 0.01
"""A token is named or marked as a sink if it is one for this share of heads."""
POSITIONS = "Every kept key must keep its position."
"""All advice on a KV cache assumes this."""


def tokens_of(survey: xr.Dataset) -> list[list[str]]:
    return [json.loads(text) for text in survey["tokens"].values]


def sink_shares(survey: xr.Dataset) -> dict[int, float]:
    """Map each position, `LEARNED` and any `VARYING` sink to the share of heads that have it."""
    rates = survey["token_sink_rate"]
    shares = dict(enumerate(rates.mean("prompt").values.tolist()))
    # Each window's best does no worse than one position, so it counts only if it does much better.
    if (of_own_best := float(rates.max("token").mean())) >= max(shares.values()) + LEAST_SHARE:
        shares[VARYING] = of_own_best
    return shares | {LEARNED: float(share_above_threshold(survey, "learned_sink_score").mean())}


def share_above_threshold(survey: xr.Dataset, variable: str) -> xr.DataArray:
    """Return, for each window, the share of the heads with this score for which it is a sink's."""
    scores, heads = survey[variable], ["layer", "head"]
    return (scores > survey.attrs["sink_threshold"]).sum(heads) / scores.count(heads).clip(min=1)


def main_sink(survey: xr.Dataset) -> int:
    """Return the position that is a sink for most heads, or `LEARNED` or `VARYING`."""
    shares = sink_shares(survey)
    return max(shares, key=shares.__getitem__)


def sink_positions(survey: xr.Dataset) -> dict[int, int]:
    """Map each window's label to the position of the main sink in it."""
    if (sink := main_sink(survey)) == VARYING:
        return survey["token_sink_rate"].idxmax("token").astype(int).to_series().to_dict()
    return dict.fromkeys(survey["prompt"].values.tolist(), sink)


def has_sink(survey: xr.Dataset) -> bool:
    return max(sink_shares(survey).values()) >= LEAST_SHARE


def has_massive(survey: xr.Dataset) -> bool:
    return bool(survey["n_massive"].sel(layer=peaks_by_layer(survey)["layer"]).any())


def main_sink_shares(survey: xr.Dataset) -> xr.DataArray:
    """Return, for each window, the share of heads that rest on the main sink."""
    if main_sink(survey) == LEARNED:
        return share_above_threshold(survey, "learned_sink_score")
    positions = xr.DataArray(list(sink_positions(survey).values()), dims="prompt")
    return survey["token_sink_rate"].sel(token=positions, drop=True)


def worth_showing(results: Results) -> Results:
    """Leave out the mechanism and the ablations of a sink that is not there."""
    if "audit" in results and not has_sink(results["audit"]):
        return {"audit": results["audit"]}
    return results


def peaks_by_layer(survey: xr.Dataset) -> xr.DataArray:
    """Return the mean peak of each block that counts.

    The last block's output is large at many tokens, for the unembedding. So it counts only where
    it alone has a massive activation.
    """
    peaks, is_massive = survey["peak_activation"].mean("prompt"), survey["n_massive"].any("prompt")
    if peaks.sizes["layer"] == 1 or (is_massive[-1] and not is_massive[:-1].any()):
        return peaks.isel(layer=[-1])
    return peaks.isel(layer=slice(None, -1))


def massive_layer(survey: xr.Dataset) -> int:
    """Return the block where the peak first appears, which is where it has half of its size."""
    peaks = peaks_by_layer(survey)
    return int(peaks["layer"][peaks >= peaks.max() / 2][0])


def loss_changes(ablations: xr.Dataset) -> xr.Dataset:
    """Return each condition's paired change in loss, with its interval over windows."""
    loss = ablations["loss"]
    return paired_summary(loss.drop_sel(condition="plain") - loss.sel(condition="plain", drop=True))


def perplexity_rises(result: xr.Dataset) -> xr.Dataset:
    """Return `loss_changes` as shares of the plain perplexity, so that 0.05 is a rise of 5%."""
    return loss_changes(result)[["mean", "ci_low", "ci_high"]].map(np.expm1)


def first_tokens(n_first: int) -> str:
    return "the first token" if n_first == 1 else f"the first {n_first} tokens"


def kept_windows(ablations: xr.Dataset) -> dict[str, dict[str, Any]]:
    """Map each condition that keeps a window to its `n_keys` and `first`."""
    return {
        name: interventions[0]
        for name, interventions in interventions_of(ablations).items()
        if interventions[0]["kind"] == "keep_window"
    }


def undone(ablations: xr.Dataset, name: str) -> str:
    """Say how the model gets its sink back under an intervention, or return "" if it does not."""
    plain, changed = ablations.sel(condition="plain"), ablations.sel(condition=name)
    other_rate = float(changed["other_sink_rate"].mean())
    if other_rate > float(plain["other_sink_rate"].mean()) + LEAST_SHARE:
        (position,), n_there = commonest(changed["other_sink_position"])
        where = f"at position {position}" if 2 * n_there > plain.sizes["prompt"] else "elsewhere"
        return f"a sink forms again {where}, for {percent(other_rate)} of the heads"
    if name == "activation_zero" and changed["later_peak"].mean() > plain["later_peak"].mean() / 2:
        return f"later blocks build a peak of {number(float(changed['later_peak'].mean()))} again"
    return ""
