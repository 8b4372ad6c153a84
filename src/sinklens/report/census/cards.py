"""The evidence behind each head's type, of which a page shows one head at a time."""

from typing import Any

import numpy as np
import xarray as xr
from markupsafe import Markup

from sinklens.report.blocks import Options, Results
from sinklens.report.census.relations import scored
from sinklens.report.rendering import render

TOP_RELATIONS = 3


def head_cards(results: Results, options: Options) -> Markup:
    census = results["census"].transpose("layer", "head", ...)
    mappings = np.concatenate(
        [
            census["salient_source"].values[..., None],
            census["salient_target"].transpose(..., "mapping", "rank").values,
        ],
        axis=-1,
    )
    # Heads repeat tokens, some of them long, so each text is stored once.
    tokens, numbers = np.unique(mappings.astype(object), return_inverse=True)
    layers, heads = census["layer"].values.tolist(), census["head"].values.tolist()
    data = {
        "layers": layers,
        "heads": heads,
        "first": _first_head(census, options),
        "tokens": tokens.tolist(),
        "mappings": numbers.reshape(mappings.shape).tolist(),
        "salience": _rounded(census["salience"]),
        "types": census["function_type"].values.tolist(),
        "ours": census["classifier_type"].values.tolist() if "classifier_type" in census else None,
        "scores": _named(census["type_score"], "type"),
        "evidence": _named(census["evidence"], "feature"),
        "relations": _top_relations(results["relations"]) if "relations" in results else None,
    }
    return render("card.html", data=data, n_targets=census.sizes["rank"])


def _first_head(census: xr.Dataset, options: Options) -> tuple[int, int]:
    """The first head named, if the census has it; or else the clearest case of a function."""
    for layer, head in options.heads or ():
        if layer in census["layer"] and head in census["head"]:
            return int(layer), int(head)
    # Unnatural heads score highest, but their tokens are a poor introduction to the table.
    scores = census["type_score"].sel(type=["general", "language", "semantic"])
    own = scores.where(scores["type"] == census["function_type"], -1).max("type")
    row, column = np.unravel_index(own.values.argmax(), own.shape)
    return int(own["layer"][row]), int(own["head"][column])


def _named(values: xr.DataArray, dimension: str) -> dict[str, Any]:
    names = [str(name).replace("_", " ") for name in values[dimension].values]
    return {"names": names, "values": _rounded(values)}


def _top_relations(relations: xr.Dataset) -> dict[str, Any]:
    """For each "layer.head", [relation's number, score, suppression] of its best relations."""
    relations = scored(relations).transpose("layer", "head", "relation")
    both = np.stack([relations["score"].values, relations["suppression"].values], axis=-1)
    top = {}
    for row, layer in enumerate(relations["layer"].values):
        for column, head in enumerate(relations["head"].values):
            scores = both[row, column].astype(float)
            best = np.argsort(-scores, axis=0, kind="stable")[:TOP_RELATIONS]
            chosen = [at for side in (0, 1) for at in best[:, side] if scores[at, side] > 0]
            top[f"{layer}.{head}"] = [
                [int(at), *scores[at].round(3).tolist()] for at in dict.fromkeys(chosen)
            ]
    return {"names": relations["relation"].values.tolist(), "top": top}


def _rounded(values: xr.DataArray) -> list[Any]:
    """Rounded in float64, which keeps the digits short. JSON has no NaN, so that is null."""
    numbers = values.values.astype(float)
    return np.where(np.isfinite(numbers), numbers.round(3).astype(object), np.array(None)).tolist()
