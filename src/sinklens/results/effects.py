"""A patch's effects, pooled over prompts."""

from itertools import product

import numpy as np
import xarray as xr
from scipy.stats import spearmanr

from sinklens.errors import SinklensError, check_choice
from sinklens.results.lookup import Results, results_of
from sinklens.results.means import is_defined
from sinklens.results.statistics import mean_interval, pooled

RATIOS = ("recovery", "projection")
CHANGES = ("answer_logprob", "metric")
N_TOP_HEADS = 10
_SHARED_BY_METHODS = ("site", "source", "filler", "place", "instruction")


def effect(result: xr.Dataset, variable: str) -> xr.Dataset:
    """Return the mean and its interval. For `CHANGES`, they are of the change from unpatched."""
    check_choice("variable", variable, [str(name) for name in result.data_vars])
    if "prompt" not in result.dims:
        result = result.expand_dims("prompt")
    if not is_defined(result, variable):
        raise SinklensError(
            f"{variable!r} is NaN on every prompt, so there is nothing to draw. Recovery and "
            "projection are undefined where the two runs barely differ; 'kl' is always defined."
        )
    if variable in CHANGES:
        return mean_interval(result[variable] - result[f"destination_{variable}"])
    return pooled(result, variable)


def defined(result: xr.Dataset, variables: tuple[str, ...] = RATIOS + CHANGES) -> list[str]:
    return [variable for variable in variables if is_defined(result, variable)]


def is_estimate(result: xr.Dataset) -> bool:
    return result.attrs.get("method") == "attribution"


def top_heads(result: xr.Dataset) -> list[tuple[int, int]]:
    """Return the heads whose projection is largest in size, largest first."""
    if not is_defined(result, "projection"):
        return []
    means = pooled(result, "projection")["mean"].transpose("layer", "head")
    sizes = means.to_series().dropna().abs().sort_values(ascending=False, kind="stable")
    return [(int(layer), int(head)) for layer, head in sizes.index[:N_TOP_HEADS]]


def same_patch(first: xr.Dataset, second: xr.Dataset) -> bool:
    """Whether two results of `patch_heads` make the same patches, in a layer or more."""
    same = all(first.attrs.get(name) == second.attrs.get(name) for name in _SHARED_BY_METHODS)
    return same and bool(np.intersect1d(first["layer"], second["layer"]).size)


def random_heads(top_heads: xr.Dataset, variable: str) -> xr.Dataset:
    """Return the random draws' mean effect by k, with their lowest and highest as its ends.

    An interval over prompts would leave out how much the draws differ, which is far more.
    """
    draws = effect(top_heads, variable).drop_sel(selection="top")["mean"]
    ends = {"ci_low": draws.min("selection"), "ci_high": draws.max("selection")}
    return xr.Dataset({"mean": draws.mean("selection"), **ends})


def first_ranked(top_heads: xr.Dataset) -> tuple[int, int] | None:
    """Return the layer and head of the top head, if the result names it and patched it alone."""
    if "ranked_layer" not in top_heads or 1 not in top_heads["k"].values:
        return None
    return int(top_heads["ranked_layer"][0]), int(top_heads["ranked_head"][0])


def by_method(exact: xr.Dataset, estimated: xr.Dataset, variable: str) -> xr.Dataset:
    """Return the `exact` and the `estimated` mean of each head that both results hold."""
    if is_estimate(exact) or not is_estimate(estimated) or not same_patch(exact, estimated):
        raise SinklensError(
            "Give an exact result of patch_heads, then an attribution result with the same site, "
            "direction and filler, and with layers in common."
        )
    first, second = xr.align(effect(exact, variable)["mean"], effect(estimated, variable)["mean"])
    heads = xr.Dataset({"exact": first, "estimated": second})
    return heads.stack(cell=("layer", "head")).dropna("cell")


def rank_correlation(heads: xr.Dataset) -> float:
    """Return Spearman's correlation of what `by_method` gives, or NaN if a method ties all."""
    exact, estimated = heads["exact"].values, heads["estimated"].values
    if not (np.ptp(exact) and np.ptp(estimated)):
        return np.nan
    return float(spearmanr(exact, estimated).statistic)


def patched_heads(head_set: xr.Dataset) -> list[tuple[int, ...]]:
    """Return the (layer, head) pairs of a set. An attribute stores them, as "0.3, 2.1"."""
    return [tuple(map(int, name.split("."))) for name in head_set.attrs["heads"].split(", ")]


def is_onward(result: xr.Dataset) -> bool:
    return result.attrs.get("layers_patched") == "this and all later"


def is_by_head(swap: xr.Dataset) -> bool:
    return "head" in swap.dims or "kv_head" in swap.dims


def sites_of(result: xr.Dataset) -> list[str]:
    """Return the result's sites, or the one selected from it."""
    return result["site"].values.ravel().tolist() if "site" in result else [result.attrs["site"]]


def filler_swaps(results: Results) -> list[xr.Dataset]:
    """Return the results of `patch_filler`, from whole layers to the finest parts."""
    swaps = results_of(results, "filler_patching")
    return sorted(swaps, key=lambda swap: (is_by_head(swap), "segment" in swap.dims))


def split(swap: xr.Dataset, *dimensions: str) -> list[xr.Dataset]:
    """Return a result for each cell of those of these dimensions that it has."""
    present = [name for name in dimensions if name in swap.dims]
    cells = product(*(range(swap.sizes[name]) for name in present))
    return [swap.isel(dict(zip(present, cell, strict=True))) for cell in cells]


def gives_source(swap: xr.Dataset) -> bool:
    """Whether the layer-0 patch of this one site turns the run into the donor's."""
    complete = sites_of(swap) == ["resid"] or (sites_of(swap) == ["kv"] and is_onward(swap))
    whole = "segment" not in swap.coords and not is_by_head(swap)
    return complete and whole and swap.attrs["source"] == "donor" and 0 in swap["layer"]
