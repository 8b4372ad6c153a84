"""Claiming a folder for a run, without losing what it holds."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from sinklens.errors import SinklensError
from sinklens.results.files import write_atomically
from sinklens.results.runs import MANIFEST, PROMPTS, Manifest, read_manifest
from sinklens.study import chunks
from sinklens.study.identity import differences

REPORT, SUMMARY = "report.html", "summary.csv"
GENERATIONS = "generations.jsonl"
_OWN_FILES = (MANIFEST, REPORT, SUMMARY, PROMPTS, GENERATIONS, chunks.FOLDER)


@contextmanager
def locked(folder: Path, name: str, wait: bool) -> Iterator[None]:
    """Hold one of the folder's locks. The system frees it if the process is killed."""
    lock = FileLock(folder / ".locks" / name, blocking=wait)
    try:
        (folder / ".locks").mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise SinklensError(
            f"Another sinklens command is working in {folder}. Wait, or choose another --out."
        ) from error
    except OSError as error:
        raise SinklensError(
            f"Cannot write to the folder {folder}: {error.strerror}. Choose another --out."
        ) from error
    try:
        yield
    finally:
        lock.release()


def check_input_is_safe(folder: Path, source: str | None) -> None:
    if source and Path(source).resolve() in [(folder / name).resolve() for name in _OWN_FILES]:
        raise SinklensError(
            f"This run would replace its own prompt file, {source}. Choose another --out."
        )


def claim(
    folder: Path, manifest: Manifest, prompts: str, overwrite: bool, keep_same: bool = False
) -> None:
    """Make `folder` this run's. What an earlier attempt at the same run finished is kept.

    `overwrite` clears the folder's run, unless `keep_same` is set and it is this very run.
    """
    with locked(folder, "manifest", wait=True):
        if overwrite and not (
            keep_same and _stored(folder).get("identity") == manifest["identity"]
        ):
            _clear(folder, manifest)
        elif (folder / MANIFEST).exists():
            if _holds_this_run(folder, manifest):
                manifest = _continued(read_manifest(folder), manifest)
        elif taken := [path.name for path in _own_paths(folder, manifest) if path.exists()]:
            raise SinklensError(
                f"{folder} already holds {', '.join(taken)}, which this run would replace. Choose "
                "another --out, or pass --overwrite."
            )
        write_manifest(folder, manifest)
        write_atomically(folder / PROMPTS, prompts)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")


def _continued(stored: Manifest, manifest: Manifest) -> Manifest:
    """What `sinklens report` was given stays, unless the run's own setting has changed since."""
    before, now = stored["settings"], manifest["settings"]
    looks = {k: v for k, v in stored.get("report", {}).items() if before.get(k) == now.get(k)}
    return manifest | {"results": stored.get("results", []), "report": looks}


def _holds_this_run(folder: Path, manifest: Manifest) -> bool:
    """False if the folder's run differs but computed nothing. If it did, it is not given up."""
    stored = read_manifest(folder)
    changes = differences(stored.get("identity", {}), manifest["identity"])
    if changes and (stored.get("results") or any((folder / chunks.FOLDER).glob("*.zip"))):
        raise SinklensError(
            f"{folder} holds another run: {'; '.join(changes)}. Choose another --out, or pass "
            "--overwrite to replace it."
        )
    return not changes


def _stored(folder: Path) -> Manifest:
    try:
        return read_manifest(folder)
    except SinklensError:
        return {}


def _own_paths(folder: Path, manifest: Manifest) -> list[Path]:
    results = [f"{Path(name).name}.nc" for name in manifest.get("expected_results", [])]
    return [folder / name for name in (*_OWN_FILES, *results)]


def _clear(folder: Path, manifest: Manifest) -> None:
    """Remove a run's files, and nothing else that the user keeps beside them."""
    for path in _own_paths(folder, _stored(folder) or manifest):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
