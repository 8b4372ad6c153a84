"""The peaks and new sinks of a result, and what tracing them found."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.results.experiment import experiment_of
from sinklens.results.lookup import Results, is_result_of, results_of
from sinklens.results.means import commonest, estimate, highest
from sinklens.results.no_filler import has_no_filler
from sinklens.results.statistics import mean_interval
from sinklens.results.wording import listed, percent

_OF_START = 20
_PREFIX = "new_sink_"
_DETAILS = ("token", "index", "layer", "norm", "plain_norm", "attention", "plain_attention")
Neurons = Sequence[tuple[int, int, float]]
"""Each neuron's layer, number and share, the largest first."""


def list_new_sinks(sinks: xr.Dataset) -> pd.DataFrame:
    """A row per prompt, condition and token that became a sink: up to 8 per prompt."""
    if not is_result_of(sinks, "sinks"):
        raise SinklensError("list_new_sinks takes what measure_sinks gives.")
    if has_no_filler(sinks) and "n_new_sinks" not in sinks:
        return pd.DataFrame(columns=["prompt", "condition", *_DETAILS])
    names = {_PREFIX + detail: detail for detail in _DETAILS if _PREFIX + detail in sinks}
    table = sinks[list(names)].to_dataframe().rename(columns=names).reset_index()
    table = table.loc[table["index"] >= 0, ["prompt", "condition", *names.values()]]
    return table.reset_index(drop=True)


def output_recovered(trace: xr.Dataset) -> xr.Dataset:
    """The share of KL(plain || filled) that goes when a prompt's largest sink is patched away.

    It is a ratio of sums over the prompts that have a sink, by `patch`: "patched" or "random".
    """
    first = np.unique(trace["prompt_index"], return_index=True)[1]
    own = trace[["kl", "kl_patched", "kl_random"]].isel(sink=first).rename(sink="prompt")
    after = xr.concat([own["kl_patched"], own["kl_random"]], "patch")
    shares = (1 - after / own["kl"]).assign_coords(patch=["patched", "random"])
    return mean_interval(shares, own["kl"])


def traced_sinks(trace: xr.Dataset) -> pd.DataFrame:
    """Return a row per traced sink, with its place from the prompt's end and its top neurons."""
    lengths = trace["first_token_cosine"].sel(condition="filled").count("token").max("layer")
    table = trace[["prompt_index", "position", "sink_token", "sink_layer", "norm"]].to_dataframe()
    table = table[table["prompt_index"].isin(trace["prompt"].values)]
    units = (trace[name].values[table.index] for name in ("neuron_layer", "neuron", "contribution"))
    return table.assign(
        from_end=table["position"] - lengths.sel(prompt=table["prompt_index"].values).values,
        neurons=[list(zip(*of_sink, strict=True)) for of_sink in zip(*units, strict=True)],
    )


def trace_of(results: Results, sinks: xr.Dataset) -> xr.Dataset | None:
    """Return the trace of the experiment that `sinks` is of, if there is one."""
    traces = results_of(results, "trace")
    return next((trace for trace in traces if experiment_of(trace) == experiment_of(sinks)), None)


def commonest_units(trace: xr.Dataset, layer: str, unit: str, share: str) -> pd.DataFrame:
    """The neurons or heads among the sinks' top ones: in how many sinks, and their mean share."""
    rows = trace[[layer, unit, share]].to_dataframe().dropna()
    table = rows.groupby([layer, unit])[share].agg(n_sinks="size", share="sum")
    table["share"] /= trace.sizes["sink"]
    return table.sort_values("share", ascending=False)


def mean_over_sinks(trace: xr.Dataset, variable: str) -> xr.Dataset:
    """Return the mean of a traced variable, with its interval over the prompts that have a sink."""
    by_prompt = trace[variable].groupby(trace["prompt_index"]).mean()
    return mean_interval(by_prompt.rename(prompt_index="prompt"))


def first_tokens_neurons(trace: xr.Dataset) -> Neurons:
    names = ("first_token_neuron_layer", "first_token_neuron", "first_token_contribution")
    return list(zip(*(trace[name].values.tolist() for name in names), strict=True))


def neurons_in_words(neurons: Neurons, n_named: int = 3) -> str:
    return listed(
        f"neuron {neuron} of layer {layer} ({percent(share)})"
        for layer, neuron, share in neurons[:n_named]
    )


def first_layer_of_half(rates: xr.DataArray) -> int | None:
    """Return the first layer in which a share of the heads is a half or more, over the prompts."""
    layers = rates["layer"].values[rates.mean("prompt").values >= 0.5]
    return int(layers.min()) if layers.size else None


def which_first_token(sinks: xr.Dataset) -> str:
    """Say what stands at position 0, since a chat template's first token differs from a text's."""
    texts = sinks["text_before"].values.tolist() if "text_before" in sinks else []
    starts = {text.partition("\n")[0][:_OF_START] for text in texts}
    if len(starts) != 1 or "" in starts:
        return "The first token is whatever stands at position 0."
    return f"The first token is position 0 of prompts that all start with {starts.pop()!r}."


def highest_peak(sinks: xr.Dataset) -> xr.Dataset:
    """Return the plain run's mean peak, with its `layer`, in the layer where it is highest."""
    return highest(estimate(sinks.sel(condition="plain"), "peak_activation"))


def peak_site(sinks: xr.Dataset, condition: str, layer: int, with_count: bool = True) -> str:
    """Name the commonest site over prompts, since a mean of dimensions would mean nothing."""
    peaks = sinks[["peak_dimension", "peak_position"]].sel(condition=condition, layer=layer)
    (dimension, position), n_there = commonest(*peaks.values())
    site = f"dimension {dimension}, position {position}"
    return f"{site}, in {n_there:,} of {sinks.sizes['prompt']:,} prompts" if with_count else site
