"""Patches at the filler's own positions, and the filler hidden from one head."""

from functools import partial

import xarray as xr

from sinklens.report.blocks import Block, Options
from sinklens.report.topic import Topic
from sinklens.report.topics import patches
from sinklens.results.effects import (
    filler_swaps,
    gives_source,
    is_by_head,
    is_onward,
    sites_of,
    split,
)
from sinklens.results.lookup import Results, results_of
from sinklens.results.patch_wording import replacement, site_name


def _method(swap: xr.Dataset) -> str:
    layers = "a layer and all later ones" if is_onward(swap) else "one layer"
    if is_by_head(swap):
        layers = f"one {'KV head' if 'kv_head' in swap.dims else 'head'} of {layers}"
    method = f"In {layers}, the activations at the filler are {replacement(swap)}."
    if "segment" in swap.coords:
        method += " The filler is cut into equal segments, counted from 0 and patched one by one."
    if "kv_head" in swap.dims:
        method += " Several query heads may share one KV head."
    if "resid" in sites_of(swap):
        method += (
            " A layer's residual is its input here, which the lens and the decoding maps count as "
            "the output of the layer before. A patch of it carries on to later layers."
        )
    if exact := [site_name(site) for site in split(swap, "site") if gives_source(site)]:
        method += f" Swapping the layer-0 {' or '.join(exact)} gives 1 by construction."
    return method


def _blocks(results: Results, options: Options) -> list[Block]:
    blocks: list[Block] = [patches.DEFINITIONS]
    for swap in filler_swaps(results):
        blocks += patches.notes(swap)
        if is_by_head(swap):
            for part in split(swap, "site", "segment"):
                blocks += patches.maps(part, _method(part))
        else:
            for part in split(swap, "site") if "segment" in swap.dims else [swap]:
                blocks += patches.curves(part, patches.filler_curves, "layer", _method(part))
    for hiding in results_of(results, "hiding"):
        method = "One head at a time cannot see the filler from the question; positions are kept."
        blocks += patches.notes(hiding) + patches.maps(hiding, method)
    return blocks


FILLER_PATCHING = Topic(
    "Patching the filler",
    ("filler_patching", "hiding"),
    _blocks,
    order=150,
    repeatable=("filler_patching",),
    head_facts=partial(patches.head_facts, analysis="hiding"),
    settings=patches.settings,
)
