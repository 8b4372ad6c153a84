"""Writing files so that a reader sees either the old content or the new, never a part."""

import os
import uuid
from pathlib import Path

from sinklens.errors import SinklensError

PARTIAL_SUFFIX = ".partial"


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise SinklensError(
            f"Could not write {path}: {error.strerror}. Free some space or choose a place that "
            "you can write to, then try again; what was written before is intact."
        ) from error
