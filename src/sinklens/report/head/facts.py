"""What topics make the tables and figures of a head's page from."""

import base64
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import xarray as xr

from sinklens.report.blocks import Table
from sinklens.report.topic import Head, HeadFact
from sinklens.results.statistics import pooled
from sinklens.results.wording import Form, quote, written

MEANS = "Means over prompts, with 95% intervals."
RANKS = "Rank 1 is the head furthest from 0."


def ranked_table(
    title: str, caption: str, column: str, lines: Sequence[tuple[str, xr.Dataset, str, Form]]
) -> Iterator[HeadFact]:
    """Yield each head's table of estimates and ranks, under a `column` that names the values.

    Each of `lines` gives a row: its label, a result, one of its variables and how to write it.
    """
    rows = defaultdict(list)
    for label, result, variable, form in lines:
        for head, value, rank in ranked(result, variable, form):
            rows[head].append([label, value, rank])
    for head, head_rows in rows.items():
        yield HeadFact(head, Table(title, caption, ["Measure", column, "Rank"], head_rows))


def ranked(result: xr.Dataset, variable: str, form: Form) -> Iterator[tuple[Head, str, str]]:
    """Yield each head that has a value, with its estimate and its rank in words."""
    if "prompt" not in result[variable].dims:
        result = result[variable].expand_dims("prompt").to_dataset()
    means = pooled(result, variable).to_dataframe(["layer", "head"]).dropna(subset="mean")
    ranks = means["mean"].abs().rank(ascending=False, method="min")
    for (head, row), rank in zip(means.iterrows(), ranks, strict=True):
        place = written(f"{rank:,.0f} of {len(means):,}", rank, len(means), parts=("", " of"))
        yield head, quote(row, form), place


def heads_of(result: xr.Dataset | xr.DataArray) -> list[Head]:
    """Return every head that a result has a cell for, layer by layer."""
    layers, heads = result["layer"].values.tolist(), result["head"].values.tolist()
    return [(layer, head) for layer in layers for head in heads]


def head_values(variable: xr.DataArray) -> dict[Head, Any]:
    """Map each head to its value, or to its values along any further dimension."""
    by_layer = variable.transpose("layer", "head", ...).values
    return dict(zip(heads_of(variable), chain.from_iterable(by_layer), strict=True))


def measured_heads(variable: xr.DataArray) -> list[Head]:
    """Return the heads with a value. A layer that has no attention has NaN throughout."""
    counts = variable.count([name for name in variable.dims if name not in ("layer", "head")])
    return [head for head, n_values in head_values(counts).items() if n_values]


def examples_with(result: xr.Dataset, names: list[str]) -> Iterator[tuple[int, xr.Dataset]]:
    """Yield each example prompt's label, with these variables in its plain and filled runs."""
    if names[0] not in result:
        return
    for at, prompt in enumerate(result["example"].values.tolist()):
        if prompt in result["prompt"].values:
            example = result[names].isel(example=at).sel(condition=["plain", "filled"])
            yield prompt, example.transpose("condition", ...)


def one_head(example: xr.Dataset, variable: str, layer: int, head: int) -> xr.Dataset | None:
    """Select a head, or return None if `variable` was not measured in it."""
    if layer not in example["layer"].values or head not in example["head"].values:
        return None
    selected = example.sel(layer=layer, head=head)
    return selected if np.isfinite(selected[variable].values).any() else None


def packed(values: np.ndarray) -> dict[str, str]:
    """Return an array of up to two dimensions in single precision, as Plotly's JSON holds one."""
    data = base64.b64encode(values.astype("<f4").tobytes()).decode()
    return {"dtype": "f4", "bdata": data, "shape": ",".join(map(str, values.shape))}
