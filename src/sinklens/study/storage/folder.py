"""A run's folder. Only what its manifest lists is ever replaced or deleted."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from sinklens.errors import SinklensError
from sinklens.results.exports import EXPORTED_FILES
from sinklens.results.files import PARTIAL_SUFFIX, check_replaceable, write_atomically
from sinklens.results.manifest import Manifest
from sinklens.results.runs import MANIFEST, PROMPTS, REPORT, read_manifest
from sinklens.study.storage import chunks

SUMMARY = "summary.csv"
GENERATIONS = "generations.jsonl"
REASONED_PROMPTS = "reasoning.jsonl"
LOCKS = ".locks"
# Seconds. Another shard may be merging; another rank may be looking whether this one lives.
_PATIENCE = {True: 600, False: 0.5}


@contextmanager
def locked(folder: Path, name: str, wait: bool) -> Iterator[None]:
    """Hold one of the folder's locks. The system frees it if the process is killed."""
    lock = FileLock(folder / LOCKS / name, timeout=_PATIENCE[wait])
    try:
        (folder / LOCKS).mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise SinklensError(
            f"Another sinklens command is working in {folder}. Wait, or choose another --out. If "
            f"none is, its lock is stale, as can happen on a network disk: delete {folder / LOCKS}."
        ) from error
    except OSError as error:
        raise SinklensError(
            f"Cannot write to the folder {folder}: {error.strerror}. Make it writable, free some "
            "space, or copy it to a place where you can write."
        ) from error
    try:
        yield
    finally:
        lock.release()


def stored_manifest(folder: Path) -> Manifest | None:
    """Read the folder's manifest, or return None if it has none."""
    return read_manifest(folder) if os.path.lexists(folder / MANIFEST) else None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")


def files_of(manifest: Manifest | None) -> set[str]:
    """List every file that this run has written or will write, within its folder."""
    if manifest is None:
        return set()
    results = {Path(name).name for name in manifest["expected_results"] + manifest["results"]}
    files = {MANIFEST, PROMPTS, REPORT, SUMMARY}
    if "behaviour" in results:
        files.add(GENERATIONS)
    if "own_reasoning" in results:
        files.add(REASONED_PROMPTS)
    files |= {file for name in results for file in EXPORTED_FILES.get(name, ())}
    files |= {f"{chunks.FOLDER}/{Path(name).name}.zip" for name in manifest["chunks"]}
    return files | {f"{name}.nc" for name in results}


def check_free(
    folder: Path, stored: Manifest | None, manifest: Manifest, inputs: Iterable[str | None] = ()
) -> None:
    """Refuse a run that would replace a file of the user's."""
    wanted, listed = files_of(manifest), files_of(stored)
    for source in filter(None, inputs):
        if Path(source).resolve() in {folder.resolve() / name for name in wanted | listed}:
            raise SinklensError(
                f"This run would replace its own prompt file, {source}. Choose another --out."
            )
    new_files = [folder / name for name in sorted(wanted - listed)]
    check_replaceable(new_files, lambda _: False, "a file that a run's manifest lists")


def remove(folder: Path, names: Iterable[str]) -> None:
    """Delete these files. A link is removed, and never what it leads to."""
    try:
        for name in names:
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise SinklensError(
            f"Cannot delete {error.filename}: {error.strerror}. Move it away, or choose another "
            "--out."
        ) from error


def remove_partial(folder: Path, manifest: Manifest) -> None:
    """Delete what a kill left of the run's files."""
    listed = files_of(manifest)
    for within in {Path(name).parent for name in listed} | {Path(chunks.FOLDER)}:
        for path in (folder / within).glob(f".*{PARTIAL_SUFFIX}"):
            if (within / path.name[1:].rsplit(".", 2)[0]).as_posix() in listed:
                path.unlink(missing_ok=True)
