"""A run's report, from its stored results. No model is needed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xarray as xr

from sinklens.errors import SinklensError
from sinklens.report.page import write_report
from sinklens.results.labels import apply_labels
from sinklens.results.runs import load_run, read_manifest
from sinklens.study.folder import REPORT


def rebuild_report(
    folder: Path, looks: Mapping[str, Any], labels: Path | None = None, **reading: str | None
) -> Path:
    """`looks` override the stored settings, for this page only. `labels` replace the census's."""
    manifest, results = read_manifest(folder), load_run(folder)
    manifest["settings"] |= {name: value for name, value in looks.items() if value is not None}
    if labels:
        results["census"] = apply_labels(stored_census(folder), labels, **reading)
    return write_run_report(folder, manifest["settings"], results)


def stored_census(folder: Path) -> xr.Dataset:
    if (census := load_run(folder).get("census")) is None:
        raise SinklensError(f"The run in {folder} has no census. Run one with --analyses census.")
    return census


def write_run_report(
    folder: Path, settings: Mapping[str, Any], results: Mapping[str, xr.Dataset]
) -> Path:
    return write_report(
        folder / REPORT,
        *results.values(),
        title=settings["title"],
        heads=[tuple(head) for head in settings["heads"] or ()] or None,
        skip_first_token=settings["skip_first_token"],
        layer_ranges=settings["layer_ranges"],
        settings={"Prompt set": _prompt_set(settings["prompts"])},
    )


def _prompt_set(source: str | None) -> str:
    if source is None:
        return "sinklens's model-written maths problems"
    # A report is sent to others, who have no use for the folders of this machine.
    return Path(source).name if Path(source).suffix else source
