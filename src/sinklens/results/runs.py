"""Opening a run's folder. Its format is described in docs/run-format.md."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xarray as xr

from sinklens.errors import SinklensError, warn
from sinklens.results.experiment import with_experiments
from sinklens.results.files import is_page
from sinklens.results.manifest import Manifest
from sinklens.results.provenance import PROMPT_DIGESTS, digests_text, prompt_digests
from sinklens.results.storage import from_bytes
from sinklens.results.upgrade import up_to_date, up_to_date_manifest

FORMAT_VERSION = 1
MANIFEST, PROMPTS, REPORT = "manifest.json", "prompts.jsonl", "report.html"
INDEX, COMPARISON = "index.html", "comparison.html"
"""The pages that lie above the runs of several studies."""
SUCCESSOR, WHOLE_SUCCESSOR = ".successor", ".successor-whole"
"""The folder in which a run's replacement is computed, and its name while that moves in."""

_KEYS = {"settings", "identity", "chunks", "expected_results", "results"}


def load_run(folder: str | os.PathLike[str]) -> dict[str, xr.Dataset]:
    """Read each result of a run by its name. It needs no model, and holds no file open."""
    folder = _current(Path(folder))
    manifest = read_manifest(folder)
    if not manifest.get("results") and manifest["failures"]:
        raise SinklensError(
            f"The run in {folder} is not finished. {failures_in_words(manifest['failures'])}"
        )
    if not manifest.get("results"):
        raise SinklensError(
            f"The run in {folder} is not finished. Repeat its command to resume it, or run "
            "`sinklens merge` once all its shards are done."
        )
    if not manifest["finished"]:
        warn(
            f"The run in {folder} has not finished growing, so these are its earlier results. "
            "Repeat its command to finish it."
        )
    for name, reason in manifest["failures"].items():
        if name in manifest["results"]:
            warn(f"The run in {folder} has only its earlier {name}, as growing failed: {reason}")
        else:
            warn(f"The run in {folder} lacks {name}, which failed: {reason}")
    return _with_digests(read_results(folder, manifest), folder)


def _with_digests(results: dict[str, xr.Dataset], folder: Path) -> dict[str, xr.Dataset]:
    """Let the run's prompt file speak for any prompts whose digests a result does not hold."""
    for result in results.values():
        if "prompt" not in result.dims or "own_prompts" in result.attrs:
            continue
        labels = result["prompt"].values.tolist()
        if not prompt_digests(result).keys() >= set(labels):
            # Without that file the numbers are still whole, and only go unpaired.
            with suppress(SinklensError, IndexError):
                records = read_run_prompts(folder)
                result.attrs[PROMPT_DIGESTS] = digests_text((at, records[at]) for at in labels)
    return results


def read_results(folder: Path, manifest: Manifest) -> dict[str, xr.Dataset]:
    results = {name: read_result(folder / f"{name}.nc") for name in manifest["results"]}
    return with_experiments(results, manifest["prompt_set"])


def failures_in_words(failures: Mapping[str, str]) -> str:
    """Give each cause once, after the results that it cost."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in failures.items():
        names_by_reason.setdefault(reason, []).append(name)
    return "\n".join(
        f"{', '.join(names)} failed: {reason}" for reason, names in names_by_reason.items()
    )


def _current(folder: Path) -> Path:
    """A run whose successor is whole has been replaced, though the files may not have moved yet."""
    whole = folder / WHOLE_SUCCESSOR
    return whole if (whole / MANIFEST).is_file() else folder


def index_above(folder: Path) -> Path | None:
    """Find the index of the several studies that a run is one of, if it is."""
    for parent in folder.resolve().parents[:2]:
        if is_page(parent / INDEX, "index"):
            return parent / INDEX
    return None


def read_run_prompts(folder: Path) -> list[dict[str, Any]]:
    """The rows of a run's prompt file, in the order of the `prompt` coordinate."""
    folder = _current(folder)
    try:
        return [json.loads(line) for line in (folder / PROMPTS).read_bytes().splitlines()]
    except (OSError, ValueError) as error:
        raise SinklensError(
            f"{folder / PROMPTS} is missing or damaged. Repeat the run's command to write it again."
        ) from error


def read_manifest(folder: Path, follow: bool = True) -> Manifest:
    """Read a run's manifest. With `follow`, that of a whole successor comes first."""
    path = (_current(folder) if follow else folder) / MANIFEST
    if not path.is_file():
        raise SinklensError(
            f"{folder} is not a folder with a run's {MANIFEST}. Give the --out of `sinklens run`."
        )
    try:
        manifest = json.loads(path.read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
        if not newer and not manifest.keys() >= _KEYS:
            raise KeyError(_KEYS - manifest.keys())
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SinklensError(
            f"{path} is cut off or damaged, or is not a sinklens manifest. Restore it, or choose "
            "another --out. Any .nc files beside it still open in xarray."
        ) from error
    if newer:
        raise SinklensError(
            f"The run in {folder} has format {manifest['format_version']}, which is newer than "
            f"format {FORMAT_VERSION} of this sinklens. Upgrade sinklens to open it."
        )
    return up_to_date_manifest(manifest)


def read_result(path: Path) -> xr.Dataset:
    try:
        return up_to_date(path.stem, from_bytes(path.read_bytes()))
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise SinklensError(
            f"{path} is missing or damaged. Repeat the run's command, or run `sinklens merge` on "
            "its folder, to write it again from the stored chunks."
        ) from error
