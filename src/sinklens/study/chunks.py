"""Finished pieces of a run. Each is a zip of netCDF files, whose checksums reveal damage."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import xarray as xr

from sinklens.results.files import write_atomically
from sinklens.results.runs import Manifest
from sinklens.results.storage import from_bytes, to_bytes
from sinklens.study.identity import digest

FOLDER = "chunks"
_STAMP = "stamp"


class ChunkStore:
    """The chunks in one folder that belong to the manifest's run."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.run = folder / FOLDER, digest(manifest["identity"])

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.zip"

    def write(self, name: str, results: Mapping[str, xr.Dataset]) -> None:
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            archive.writestr(_STAMP, self._stamp(name))
            for analysis, result in results.items():
                archive.writestr(f"{analysis}.nc", to_bytes(result))
        write_atomically(self.path(name), content.getvalue())

    def is_sound(self, name: str) -> bool:
        """False for a chunk that is missing, damaged, renamed or from another run."""
        try:
            with zipfile.ZipFile(self.path(name)) as archive:
                return archive.read(_STAMP) == self._stamp(name) and archive.testzip() is None
        except (
            OSError,
            KeyError,
            ValueError,
            RuntimeError,
            EOFError,
            zipfile.BadZipFile,
            zlib.error,
        ):
            return False

    def read(self, name: str) -> dict[str, xr.Dataset]:
        with zipfile.ZipFile(self.path(name)) as archive:
            members = [member for member in archive.namelist() if member != _STAMP]
            return {Path(member).stem: from_bytes(archive.read(member)) for member in members}

    def _stamp(self, name: str) -> bytes:
        return f"{self.run} {name}".encode()
