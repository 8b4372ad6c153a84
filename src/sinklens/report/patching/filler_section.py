"""The report's section on patches at the filler's own positions."""

from itertools import product

import xarray as xr

from sinklens.report.blocks import Block, Chart, Options, Results, Section, results_of
from sinklens.report.estimates import quote
from sinklens.report.patching import wording
from sinklens.report.patching.charts import curve_charts, maps
from sinklens.report.patching.effects import effect, highest, is_defined
from sinklens.report.patching.plots import filler_curves

_PLACES = {"layer": "layer", "head": "head", "kv_head": "KV head", "segment": "segment"}


def _swaps(results: Results) -> list[xr.Dataset]:
    """From the whole filler in whole layers to the finest parts."""

    def detail(swap: xr.Dataset) -> tuple[bool, bool]:
        return _by_head(swap), "segment" in swap.dims

    return sorted(results_of(results, "filler_patching"), key=detail)


def _by_head(swap: xr.Dataset) -> bool:
    return "head" in swap.dims or "kv_head" in swap.dims


def _split(swap: xr.Dataset, *dimensions: str) -> list[xr.Dataset]:
    present = [name for name in dimensions if name in swap.dims]
    cells = product(*(range(swap.sizes[name]) for name in present))
    return [swap.isel(dict(zip(present, cell, strict=True))) for cell in cells]


def _gives_source(swap: xr.Dataset) -> bool:
    """Whether the layer-0 patch of this one site turns the run into the donor's."""
    site = wording.site_name(swap)
    complete = site == "residual" or (site == "keys and values" and wording.is_onward(swap))
    whole = "segment" not in swap.coords and not _by_head(swap)
    return complete and whole and swap.attrs["source"] == "donor" and 0 in swap["layer"]


def _findings(results: Results) -> list[str]:
    swaps = _swaps(results) or [results["hiding"]]
    swap = next((each for each in swaps if is_defined(each, "recovery")), None)
    if swap is None:
        return [wording.undefined(swaps[0])]
    if swap.attrs["analysis"] == "hiding":
        return [f"With the filler hidden from one head, recovery is highest in {_peak(swap)}."]
    sites = _split(swap, "site")
    sentences = [_depth(site) for site in sites if _gives_source(site)]
    peaks = [f"for {wording.site_name(s)} in {_peak(s)}" for s in sites if not _gives_source(s)]
    if peaks:
        sentences.append(f"Recovery is highest {'; '.join(peaks)}.")
    onward = "From one layer on" if wording.is_onward(swap) else "In one layer at a time"
    return [
        f"{onward}, the filler's activations are {wording.replacement(swap)} "
        f"({wording.prompts(swap, 'recovery')}). {' '.join(sentences)}"
    ]


def _peak(result: xr.Dataset) -> str:
    best = highest(effect(result, "recovery"))
    where = [f"{noun} {best[name].item()}" for name, noun in _PLACES.items() if name in best.coords]
    return f"{', '.join(where)}, at {quote(best)}"


def _depth(swap: xr.Dataset) -> str:
    means = effect(swap, "recovery").sortby("layer")
    below = means.isel(layer=means["mean"] < 0.5)
    start = f"For the {wording.site_name(swap)}, recovery is 1 in layer 0 by construction"
    if not below.sizes["layer"]:
        return f"{start}, and stays at 0.5 or more in the layers measured."
    first = below.isel(layer=0)
    return f"{start}, and first below 0.5 in layer {first['layer'].item()}, at {quote(first)}."


def _method(swap: xr.Dataset) -> str:
    layers = "a layer and all later ones" if wording.is_onward(swap) else "one layer"
    if _by_head(swap):
        layers = f"one {'KV head' if 'kv_head' in swap.dims else 'head'} of {layers}"
    method = f"In {layers}, the activations at the filler are {wording.replacement(swap)}."
    if "segment" in swap.coords:
        method += " The filler is cut into equal segments, counted from 0 and patched one by one."
    if "kv_head" in swap.dims:
        method += " Several query heads may share one KV head."
    sites = _split(swap, "site")
    if "residual" in map(wording.site_name, sites):
        method += " A patch of the residual carries on to later layers."
    if exact := [wording.site_name(site) for site in sites if _gives_source(site)]:
        method += f" Swapping the layer-0 {' or '.join(exact)} gives 1 by construction."
    return method


def _swap_charts(results: Results, swap: xr.Dataset) -> list[Chart]:
    if _by_head(swap):
        parts = _split(swap, "site", "segment")
        return [chart for part in parts for chart in maps(results, part, _method(part))]
    parts = _split(swap, "site") if "segment" in swap.dims else [swap]
    return [
        chart
        for part in parts
        for chart in curve_charts(part, filler_curves, "layer", _method(part))
    ]


def _blocks(results: Results, options: Options) -> list[Block]:
    blocks: list[Block] = [wording.DEFINITIONS]
    for swap in _swaps(results):
        blocks += [*wording.undefined_notes(swap), *_swap_charts(results, swap)]
    for hiding in results_of(results, "hiding"):
        method = "One head at a time cannot see the filler from the question; positions are kept."
        blocks += [*wording.undefined_notes(hiding), *maps(results, hiding, method)]
    return blocks


FILLER_PATCHING = Section("Patching the filler", ("filler_patching", "hiding"), _blocks, _findings)
