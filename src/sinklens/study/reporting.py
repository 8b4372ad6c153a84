"""A run's report and figures, from its stored results. No model is needed."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.report.answers import Answers, answers_of, column_of
from sinklens.report.page import write_report
from sinklens.report.sections import by_analysis
from sinklens.report.settings import short_name
from sinklens.results.files import is_page
from sinklens.results.labels import apply_labels, with_labels
from sinklens.results.lookup import Results
from sinklens.results.manifest import Manifest
from sinklens.results.runs import (
    COMPARISON,
    REPORT,
    SUCCESSOR,
    index_above,
    read_manifest,
    read_results,
    read_run_prompts,
)
from sinklens.study.repeating import study_file
from sinklens.study.storage.folder import locked, write_manifest
from sinklens.study.storage.successor import finish_replacing


def rebuild_report(
    folder: Path,
    results: Results,
    looks: Mapping[str, Any],
    labels: Path | None = None,
    **reading: str | None,
) -> Path:
    """`looks` and `labels` are kept in the manifest, so later reports have them too."""
    with locked(folder, "manifest", wait=True):
        finish_replacing(folder)
        manifest = read_manifest(folder)
        manifest["report"] = given = manifest.get("report", {}) | dict(looks)
        if str(labels) == "none":
            given.pop("labels", None)
        elif labels:
            types = apply_labels(stored_census(folder, results), labels, **reading)["function_type"]
            rows = {str(row["layer"].item()): row.values.tolist() for row in types}
            given["labels"] = {"file": labels.name, "types": rows}
        page = write_run_report(folder, manifest, results)
        write_manifest(folder, manifest)
    return page


def stored_census(folder: Path, results: Results) -> xr.Dataset:
    if (census := results.get("census")) is None:
        raise SinklensError(f"The run in {folder} has no census. Run one with --analyses census.")
    return census


def write_run_report(folder: Path, manifest: Manifest, results: Results) -> Path:
    shown, looks = as_shown(manifest, results)
    settings = manifest["settings"]
    return write_report(
        folder / REPORT,
        *shown,
        title=settings["title"],
        prompts=read_run_prompts(folder),
        notes=manifest["notes"],
        failures=manifest["failures"],
        undefined=manifest["undefined"],
        links=_links(folder.parent if folder.name == SUCCESSOR else folder),
        own_prompts=manifest["own_prompts"],
        study_file=study_file(manifest),
        **looks,
    )


def _links(folder: Path) -> dict[str, str]:
    """Lead to the index that a run is listed in, and to any comparison beside that."""
    if not (index := index_above(folder)):
        return {}
    pages = {"All studies": index}
    if is_page(index.with_name(COMPARISON), "comparison"):
        pages["Comparison"] = index.with_name(COMPARISON)
    here = folder.resolve()
    return {label: Path(os.path.relpath(page, here)).as_posix() for label, page in pages.items()}


def run_answers(folder: Path, results: Results | None = None) -> Answers:
    """Return the table that opens a finished run's report. It reads any `results` not given."""
    manifest = read_manifest(folder)
    shown, _ = as_shown(manifest, results or read_results(folder, manifest))
    missing = manifest["failures"] | manifest["undefined"]
    title = short_name(shown[0].attrs["model"])
    return answers_of([column_of(title, by_analysis(shown), None, missing)])


def as_shown(manifest: Manifest, results: Results) -> tuple[list[xr.Dataset], dict[str, Any]]:
    """Return the results with any labels of the user's, and the options of their figures."""
    given, results = manifest["settings"] | manifest.get("report", {}), dict(results)
    if "labels" in given and "census" in results:
        census, types = results["census"], given["labels"]["types"]
        blank = [""] * census.sizes["head"]
        rows = [types.get(str(layer), blank) for layer in census["layer"].values]
        results["census"] = with_labels(census, np.array(rows, object), given["labels"]["file"])
    heads = [tuple(head) for head in given["heads"] or ()]
    attrs = next(iter(results.values())).attrs
    check_heads(heads, manifest["settings"]["layers"] or range(attrs["n_layers"]), attrs["n_heads"])
    looks = {name: given[name] for name in ("skip_first_token", "layer_ranges")}
    return list(results.values()), looks | {"heads": heads or None}


def check_heads(heads: Any, layers: Any, n_heads: int) -> None:
    for layer, head in heads or ():
        if layer not in layers or not 0 <= head < n_heads:
            raise SinklensError(
                f"Unknown head {layer}.{head}: this study measures heads 0 to {n_heads - 1} of "
                f"layers {', '.join(map(str, layers))}."
            )
