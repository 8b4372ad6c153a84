"""From a run's chunks to its results, its summary and its report. No model is needed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xarray as xr

from sinklens.analysis.responses import classify_responses
from sinklens.errors import SinklensError
from sinklens.report.page import write_report
from sinklens.results.csv import write_csv
from sinklens.results.files import write_atomically
from sinklens.results.labels import apply_labels
from sinklens.results.runs import Manifest, load_run, read_manifest
from sinklens.results.storage import join_results, to_bytes
from sinklens.results.summary import summarize
from sinklens.study.chunks import ChunkStore
from sinklens.study.folder import REPORT, SUMMARY, write_manifest


def finish(out: Path, manifest: Manifest, stores: Mapping[str, ChunkStore]) -> Path:
    """`stores` says where each of the manifest's chunks lies."""
    results = join_results(stores[name].read(name) for name in manifest["chunks"])
    if "responses" in manifest["expected_results"]:
        results["responses"] = classify_responses(results["attention"])
    for analysis, result in results.items():
        write_atomically(out / f"{analysis}.nc", to_bytes(result))
    write_csv(summarize(*results.values()), out / SUMMARY)
    write_manifest(out, manifest | {"results": list(results)})
    return _write_report(out, manifest, results)


def rebuild_report(
    folder: Path, looks: Mapping[str, Any], labels: Path | None = None, **reading: str | None
) -> Path:
    """`looks` override the stored settings, for this page only. `labels` replace the census's."""
    manifest, results = read_manifest(folder), load_run(folder)
    manifest["settings"] |= {name: value for name, value in looks.items() if value is not None}
    if labels:
        results["census"] = apply_labels(stored_census(folder), labels, **reading)
    return _write_report(folder, manifest, results)


def stored_census(folder: Path) -> xr.Dataset:
    if (census := load_run(folder).get("census")) is None:
        raise SinklensError(f"The run in {folder} has no census. Run one with --analyses census.")
    return census


def _write_report(folder: Path, manifest: Manifest, results: Mapping[str, xr.Dataset]) -> Path:
    settings = manifest["settings"]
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
