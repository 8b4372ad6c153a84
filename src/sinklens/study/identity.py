"""What makes two runs the same run: settings, prompts and weights."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    return list(_differences(stored, given, ""))


def _differences(stored: Mapping[str, Any], given: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for key in {**stored, **given}:
        before, now = stored.get(key), given.get(key)
        if isinstance(before, Mapping) and isinstance(now, Mapping):
            yield from _differences(before, now, f"{prefix}{key}.")
        elif before != now:
            yield f"{prefix}{key} was {json.dumps(before)} and is now {json.dumps(now)}"
