"""What follows from a sink audit: the main sink, its cost, and what a window must keep."""

import xarray as xr

from sinklens.results.paired import paired_summary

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


def sink_shares(survey: xr.Dataset) -> dict[int, float]:
    """Map each position, `LEARNED` and any `VARYING` sink to the share of heads that have it."""
    rates = survey["token_sink_rate"]
    shares = dict(enumerate(rates.mean("prompt").values.tolist()))
    # Each window's best does no worse than one position, so it counts only if it does much better.
    if (of_own_best := float(rates.max("token").mean())) >= max(shares.values()) + LEAST_SHARE:
        shares[VARYING] = of_own_best
    return shares | {LEARNED: share_above_threshold(survey, "learned_sink_score")}


def share_above_threshold(survey: xr.Dataset, variable: str) -> float:
    """Return the share of the heads that have this score for which it is a sink's."""
    scores = survey[variable]
    return int((scores > survey.attrs["sink_threshold"]).sum()) / max(int(scores.count()), 1)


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


def recovered_by_first(ablations: xr.Dataset) -> dict[int, float]:
    """Map each number of first tokens to the share of the window's added loss that they undo."""
    loss = ablations["loss"].mean("prompt").to_series()
    kept = {
        int(name.removeprefix("window_first_")): value
        for name, value in loss.items()
        if name.startswith("window_first_")
    }
    added = kept[0] - loss["plain"]
    if added <= 0:
        return {}
    return {n_first: (kept[0] - value) / added for n_first, value in kept.items() if n_first}
