"""Finished pieces of a run. Each is a zip of netCDF files, whose checksums reveal damage."""

import io
import json
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import xarray as xr

from sinklens.results.files import write_atomically
from sinklens.results.manifest import Manifest
from sinklens.results.storage import from_bytes, to_bytes

FOLDER = "chunks"
_STAMP, _REASONS, _NOTES = "stamp", "reasons.json", "notes.json"
_DAMAGE = (OSError, KeyError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error)


@dataclass
class Outcome:
    """What became of some results, by name: each is there, or failed, or is undefined."""

    results: dict[str, xr.Dataset] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    undefined: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """The warnings that were given on the way."""

    def update(self, later: "Outcome") -> None:
        """Take in a later outcome, which replaces any failure of the same result."""
        for name in (*later.results, *later.undefined):
            self.failures.pop(name, None)
        self.results |= later.results
        self.failures |= later.failures
        self.undefined |= later.undefined
        self.notes = list(dict.fromkeys([*self.notes, *later.notes]))


class ChunkStore:
    """The chunks in one folder that belong to the manifest's run."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.contents = folder / FOLDER, manifest["contents"]
        self.stamps = {name: chunk["stamp"] for name, chunk in self.contents.items()}

    def path(self, name: str) -> Path:
        return self.folder / f"{Path(name).name}.zip"

    def write(self, name: str, outcome: Outcome) -> None:
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            archive.writestr(_STAMP, self.stamps[name])
            for result_name, result in outcome.results.items():
                archive.writestr(f"{result_name}.nc", to_bytes(result))
            if outcome.failures or outcome.undefined:
                reasons = {"failures": outcome.failures, "undefined": outcome.undefined}
                archive.writestr(_REASONS, json.dumps(reasons))
            if outcome.notes:
                archive.writestr(_NOTES, json.dumps(outcome.notes))
        write_atomically(self.path(name), content.getvalue())

    def is_sound(self, name: str) -> bool:
        """False for a chunk that is missing, damaged, renamed or from another run."""
        try:
            with zipfile.ZipFile(self.path(name)) as archive:
                return archive.read(_STAMP).decode() == self.stamps[name] and not archive.testzip()
        except _DAMAGE:
            return False

    def failures(self, name: str) -> dict[str, str]:
        """Return the results that failed in a chunk, with the reasons. A missing one has none."""
        try:
            return self.read(name, with_results=False).failures
        except _DAMAGE:
            return {}

    def read(self, name: str, with_results: bool = True) -> Outcome:
        """Read a sound chunk. Its file may also hold results that the run has since dropped."""
        outcome = Outcome()
        with zipfile.ZipFile(self.path(name)) as archive:
            members = archive.namelist()
            reasons = json.loads(archive.read(_REASONS)) if _REASONS in members else {}
            outcome.notes = json.loads(archive.read(_NOTES)) if _NOTES in members else []
            for result in self.contents[name]["results"]:
                if result in reasons.get("failures", ()):
                    outcome.failures[result] = reasons["failures"][result]
                elif result in reasons.get("undefined", ()):
                    outcome.undefined[result] = reasons["undefined"][result]
                elif with_results and f"{result}.nc" in members:
                    outcome.results[result] = from_bytes(archive.read(f"{result}.nc"))
        return outcome
