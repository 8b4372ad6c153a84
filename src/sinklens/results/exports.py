"""Plans as files that other tools load."""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import xarray as xr

from sinklens.errors import SinklensError
from sinklens.results.files import check_replaceable, write_atomically
from sinklens.results.recipes import RECIPE_FILES, recipe_texts, why_no_recipe

HEADS_FILE, CONFIG_FILE = "duo-attention/full_attention_heads.tsv", "duo-attention/config.json"
_MARK = "written by sinklens"


def _duo_attention(result: xr.Dataset) -> dict[str, str]:
    """Return a plan for the cache in DuoAttention's format.

    Its readers clip the scores to [0, 1] and window the lowest first. So a head's score is its
    place in the order, which has no ties, and not its importance.
    """
    places = result["place"].transpose("layer", "kv_head").values
    scores = (places + 1) / places.size
    config = {
        "sink_size": int(result.attrs["first_keys"]),
        "recent_size": int(result.attrs["recent_keys"]),
        "head_compression_ratio": float(result["windowed"].mean()),
        "measured_at_tokens": int(result.attrs["window_tokens"]),
        "note": f"{_MARK}, whose report gives its cost and recall",
    }
    return {
        HEADS_FILE: "".join("\t".join(f"{score:.6f}" for score in row) + "\n" for row in scores),
        CONFIG_FILE: json.dumps(config, indent=2) + "\n",
    }


_WRITERS: dict[str, Callable[[xr.Dataset], dict[str, str]]] = {
    "cache": _duo_attention,
    "precision": partial(recipe_texts, mark=_MARK),
}
EXPORTED_FILES: dict[str, tuple[str, ...]] = {
    "cache": (HEADS_FILE, CONFIG_FILE),
    "precision": tuple(RECIPE_FILES.values()),
}
"""Every file that a result can give, by the result's name."""


def write_exports(folder: Path, result: xr.Dataset) -> list[Path]:
    """Write a plan's files over any that are there, and delete the rest of an earlier plan."""
    name = result.attrs["analysis"]
    texts = _WRITERS[name](result)
    for file in EXPORTED_FILES[name]:
        if file in texts:
            write_atomically(folder / file, texts[file])
        else:
            (folder / file).unlink(missing_ok=True)
    return [folder / file for file in texts]


def write_plan(folder: str | os.PathLike[str], result: xr.Dataset) -> list[Path]:
    """Write a plan's files into a folder, as its command does, and return their paths.

    What `plan_cache` gives goes to `duo-attention/`, for kvpress. What `plan_precision` gives goes
    to `recipes/`, for llm-compressor. Only files that sinklens wrote are replaced.
    """
    if not isinstance(result, xr.Dataset) or result.attrs.get("analysis") not in _WRITERS:
        raise SinklensError(
            "Give write_plan a folder, and then the result of plan_cache or plan_precision."
        )
    if result.attrs["analysis"] == "precision":
        reasons = [why_no_recipe(result, scheme) for scheme in RECIPE_FILES]
        if all(reasons):
            raise SinklensError(f"This plan has no recipe to write. {reasons[0]}")
    folder = Path(folder).expanduser()
    paths = [folder / file for file in EXPORTED_FILES[result.attrs["analysis"]]]
    check_replaceable(paths, _is_exported, "a plan that sinklens wrote")
    return write_exports(folder, result)


def _is_exported(path: Path) -> bool:
    # The table of heads has no room for a mark, so the config beside it speaks for it.
    marked = path.with_name("config.json") if path.suffix == ".tsv" else path
    return marked.is_file() and _MARK.encode() in marked.read_bytes()
