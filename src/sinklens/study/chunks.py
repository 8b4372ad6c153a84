"""Finished pieces of a run. Each is a zip of netCDF files, whose checksums reveal damage."""

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

import xarray as xr

from sinklens.errors import SinklensError
from sinklens.results.files import write_atomically
from sinklens.results.runs import Manifest
from sinklens.results.storage import from_bytes, to_bytes

FOLDER = "chunks"
_STAMP = "stamp"
_DAMAGE = (OSError, KeyError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error)


class Chunk(TypedDict):
    """What the manifest says of one: some results of a task, on its prompts `start` to `stop`."""

    task: str
    results: list[str]
    start: int
    stop: int
    prompts: str
    tokens: str
    stamp: str
    """A digest of all that decides its numbers, which its file repeats."""


class ChunkStore:
    """The chunks in one folder that belong to the manifest's run."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder / FOLDER
        if "contents" in manifest:
            self.stamps = {name: each["stamp"] for name, each in manifest["contents"].items()}
        else:
            # Version 0.1 stamped every chunk with the whole run's identity.
            run = digest(manifest["identity"])
            self.stamps = {name: f"{run} {name}" for name in manifest["chunks"]}

    def path(self, name: str) -> Path:
        return self.folder / f"{Path(name).name}.zip"

    def write(self, name: str, results: Mapping[str, xr.Dataset]) -> None:
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            archive.writestr(_STAMP, self.stamps[name])
            for analysis, result in results.items():
                archive.writestr(f"{analysis}.nc", to_bytes(result))
        write_atomically(self.path(name), content.getvalue())

    def is_sound(self, name: str) -> bool:
        """False for a chunk that is missing, damaged, renamed or from another run."""
        try:
            with zipfile.ZipFile(self.path(name)) as archive:
                return archive.read(_STAMP).decode() == self.stamps[name] and not archive.testzip()
        except _DAMAGE:
            return False

    def read(self, name: str) -> dict[str, xr.Dataset]:
        with zipfile.ZipFile(self.path(name)) as archive:
            members = [member for member in archive.namelist() if member != _STAMP]
            return {Path(member).stem: from_bytes(archive.read(member)) for member in members}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise SinklensError(f"Cannot read {path}: {error.strerror}. Restore that file.") from error


def differences(stored: Mapping[str, Any], given: Mapping[str, Any], at: str = "") -> Iterator[str]:
    """What differs between two identities, a phrase for each key."""
    for key in {**stored, **given}:
        before, now = stored.get(key), given.get(key)
        if isinstance(before, Mapping) and isinstance(now, Mapping):
            yield from differences(before, now, f"{at}{key}.")
        elif before != now:
            name = key if " " in key else at + key
            yield f"{name} was {json.dumps(before)} and is now {json.dumps(now)}"
