"""Choosing the heads and the example prompt that a figure shows."""

from operator import index

import numpy as np
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.report.blocks import Heads
from sinklens.results.wording import ranges

HEADS_PER_FIGURE = 4
NUMBERING = "Heads count from 0 here, and from 1 in the paper (Shi et al. 2025)."


def ranked_heads(result: xr.Dataset, variable: str) -> list[tuple[int, int]]:
    """Return every head, by falling mean over prompts. Those with no value come last."""
    means = result[variable].mean("prompt").transpose("layer", "head")
    layers, heads = np.unravel_index(np.argsort(-means.values, None, "stable"), means.shape)
    layers, heads = means["layer"].values[layers], means["head"].values[heads]
    return list(zip(layers.tolist(), heads.tolist(), strict=True))


def choose_heads(result: xr.Dataset, variable: str, heads: Heads | None) -> list[tuple[int, int]]:
    """Return the heads named, once checked, or else those in which `variable` is largest."""
    if not heads:
        n_measured = int(result[variable].notnull().any("prompt").sum())
        return ranked_heads(result, variable)[: min(n_measured or 1, HEADS_PER_FIGURE)]
    try:
        named = list(dict.fromkeys((index(layer), index(head)) for layer, head in heads))
    except (TypeError, ValueError):
        raise SinklensError(
            f"heads must be a list of (layer, head) pairs, such as [(0, 3)]; got {heads!r}."
        ) from None
    layers, measured = result["layer"].values.tolist(), result["head"].values.tolist()
    for layer, head in named:
        if layer not in layers or head not in measured:
            raise SinklensError(
                f"Layer {layer}, head {head} was not measured: the {result.attrs['analysis']} "
                f"result has layers {ranges(layers)} and heads {ranges(measured)}, "
                "counted from 0. Choose among these, or measure that layer."
            )
    return named


def head_batches(result: xr.Dataset, variable: str, heads: Heads | None) -> list[Heads | None]:
    """Return the `heads` argument of each figure, so that its panels fit across a page."""
    if not heads:
        return [None]
    named = choose_heads(result, variable, heads)
    return [named[at : at + HEADS_PER_FIGURE] for at in range(0, len(named), HEADS_PER_FIGURE)]


def head_title(layer: int, head: int, named: bool = False) -> str:
    """Return a head's title. A `named` one is usually the paper's, which counts from 1."""
    title = f"Layer {layer}, head {head}"
    return f"{title} (paper's head {head + 1})" if named else title


def has_examples(result: xr.Dataset, variable: str) -> bool:
    return variable in result and result[variable].size > 0


def require_examples(result: xr.Dataset, variable: str, analysis: str) -> None:
    if not has_examples(result, variable):
        raise SinklensError(
            f"This result has no {variable!r} to draw. Pass the result of measure_{analysis}, "
            "with n_examples of 1 or more."
        )


def select_example(result: xr.Dataset, example: int) -> xr.Dataset:
    n_examples = result.sizes["example"]
    if not 0 <= example < n_examples:
        raise SinklensError(
            f"Example {example} was not kept: this result has {n_examples}, counted from 0. "
            "Choose one of them, or measure with a larger n_examples."
        )
    return result.isel(example=example)
