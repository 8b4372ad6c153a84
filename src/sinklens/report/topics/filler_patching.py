"""Patches at the filler's own positions, and the filler hidden from one head."""

from functools import partial
from itertools import product

import xarray as xr

from sinklens.report.blocks import Block, Options
from sinklens.report.topic import Topic
from sinklens.report.topics import patches
from sinklens.results.effects import effect, is_defined
from sinklens.results.lookup import Results, results_of
from sinklens.results.means import highest
from sinklens.results.wording import quote

_PLACES = {"layer": "layer", "head": "head", "kv_head": "KV head", "segment": "segment"}


def _swaps(results: Results) -> list[xr.Dataset]:
    """From the whole filler in whole layers to the finest parts."""
    swaps = results_of(results, "filler_patching")
    return sorted(swaps, key=lambda swap: (_by_head(swap), "segment" in swap.dims))


def _by_head(swap: xr.Dataset) -> bool:
    return "head" in swap.dims or "kv_head" in swap.dims


def _split(swap: xr.Dataset, *dimensions: str) -> list[xr.Dataset]:
    present = [name for name in dimensions if name in swap.dims]
    cells = product(*(range(swap.sizes[name]) for name in present))
    return [swap.isel(dict(zip(present, cell, strict=True))) for cell in cells]


def _gives_source(swap: xr.Dataset) -> bool:
    """Whether the layer-0 patch of this one site turns the run into the donor's."""
    site = patches.site_name(swap)
    complete = site == "residual" or (site == "keys and values" and patches.is_onward(swap))
    whole = "segment" not in swap.coords and not _by_head(swap)
    return complete and whole and swap.attrs["source"] == "donor" and 0 in swap["layer"]


def _findings(results: Results) -> list[str]:
    swaps = _swaps(results) or [results["hiding"]]
    swap = next((each for each in swaps if is_defined(each, "recovery")), None)
    if swap is None:
        return [patches.undefined(swaps[0])]
    if swap.attrs["analysis"] == "hiding":
        return [f"With the filler hidden from one head, recovery is highest in {_peak(swap)}."]
    sites = _split(swap, "site")
    sentences = [_depth(site) for site in sites if _gives_source(site)]
    peaks = [f"for {patches.site_name(s)} in {_peak(s)}" for s in sites if not _gives_source(s)]
    if peaks:
        sentences.append(f"Recovery is highest {'; '.join(peaks)}.")
    onward = "From one layer on" if patches.is_onward(swap) else "In one layer at a time"
    return [
        f"{onward}, the filler's activations are {patches.replacement(swap)} "
        f"({patches.prompts(swap, 'recovery')}). {' '.join(sentences)}"
    ]


def _peak(result: xr.Dataset) -> str:
    best = highest(effect(result, "recovery"))
    where = [f"{noun} {best[name].item()}" for name, noun in _PLACES.items() if name in best.coords]
    return f"{', '.join(where)}, at {quote(best)}"


def _depth(swap: xr.Dataset) -> str:
    means = effect(swap, "recovery").sortby("layer")
    below = means.isel(layer=means["mean"] < 0.5)
    start = f"For the {patches.site_name(swap)}, recovery is 1 in layer 0 by construction"
    if not below.sizes["layer"]:
        return f"{start}, and stays at 0.5 or more in the layers measured."
    first = below.isel(layer=0)
    return f"{start}, and first below 0.5 in layer {first['layer'].item()}, at {quote(first)}."


def _method(swap: xr.Dataset) -> str:
    layers = "a layer and all later ones" if patches.is_onward(swap) else "one layer"
    if _by_head(swap):
        layers = f"one {'KV head' if 'kv_head' in swap.dims else 'head'} of {layers}"
    method = f"In {layers}, the activations at the filler are {patches.replacement(swap)}."
    if "segment" in swap.coords:
        method += " The filler is cut into equal segments, counted from 0 and patched one by one."
    if "kv_head" in swap.dims:
        method += " Several query heads may share one KV head."
    sites = _split(swap, "site")
    if "residual" in map(patches.site_name, sites):
        method += (
            " A layer's residual is its input here, which the lens and the decoding maps count as "
            "the output of the layer before. A patch of it carries on to later layers."
        )
    if exact := [patches.site_name(site) for site in sites if _gives_source(site)]:
        method += f" Swapping the layer-0 {' or '.join(exact)} gives 1 by construction."
    return method


def _blocks(results: Results, options: Options) -> list[Block]:
    blocks: list[Block] = [patches.DEFINITIONS]
    for swap in _swaps(results):
        blocks += patches.notes(swap)
        if _by_head(swap):
            for part in _split(swap, "site", "segment"):
                blocks += patches.maps(part, _method(part))
        else:
            for part in _split(swap, "site") if "segment" in swap.dims else [swap]:
                blocks += patches.curves(part, patches.filler_curves, "layer", _method(part))
    for hiding in results_of(results, "hiding"):
        method = "One head at a time cannot see the filler from the question; positions are kept."
        blocks += patches.notes(hiding) + patches.maps(hiding, method)
    return blocks


FILLER_PATCHING = Topic(
    "Patching the filler",
    ("filler_patching", "hiding"),
    _blocks,
    _findings,
    order=150,
    repeatable=("filler_patching",),
    head_facts=partial(patches.head_facts, analysis="hiding"),
    settings=patches.settings,
)
