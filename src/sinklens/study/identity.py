"""What makes two runs the same run: settings, prompts and weights."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sinklens.errors import SinklensError


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def files_digest(paths: Iterable[Path]) -> str:
    """Of every byte, since one edited tensor leaves a file's size as it was."""
    digests = []
    for path in paths:
        try:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise SinklensError(
                f"Cannot read {path}: {error.strerror}. Restore that file."
            ) from error
    return digest(digests)


def differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    return list(_differences(stored, given, ""))


def _differences(stored: Mapping[str, Any], given: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for key in {**stored, **given}:
        before, now = stored.get(key), given.get(key)
        if isinstance(before, Mapping) and isinstance(now, Mapping):
            yield from _differences(before, now, f"{prefix}{key}.")
        elif before != now:
            yield f"{prefix}{key} was {json.dumps(before)} and is now {json.dumps(now)}"
