"""Saying what differs between two runs' identities, in the words of their study files."""

import json
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

_CHARACTERS_AROUND = 30


def differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, str]:
    """Return a phrase for each dotted key whose value differs."""
    before, now = _flattened(stored), _flattened(given)
    return {
        key: f"{key} was {json.dumps(before.get(key))} and is now {json.dumps(now.get(key))}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    }


def first_changed_prompt(
    stored: Sequence[Mapping[str, Any]], given: Sequence[Mapping[str, Any]]
) -> list[str]:
    """Return a phrase for each part that differs in the first prompt that does."""
    for index, (old, new) in enumerate(zip(stored, given, strict=False)):
        if old == new:
            continue
        if new in stored and old in given:
            return [f"prompt {index} has moved"]
        before, now = _flattened(old), _flattened(new)
        phrases = []
        for key in differences(old, new):
            was, is_now = _excerpts(before.get(key), now.get(key))
            part = "text" if key == "question" else key.replace("intermediates.", "intermediate ")
            phrases.append(f"the {part} of prompt {index} was {was} and is now {is_now}")
        return phrases
    return []


def _excerpts(old: Any, new: Any) -> list[str]:
    """Show two values around the first place where they differ."""
    texts = [json.dumps(value, ensure_ascii=False) for value in (old, new)]
    characters = enumerate(zip_longest(*texts))
    n_same = next((place for place, (was, is_now) in characters if was != is_now), 0)
    start, stop = max(n_same - _CHARACTERS_AROUND, 0), n_same + _CHARACTERS_AROUND
    return [
        f"{'...' if start else ''}{text[start:stop]}{'...' if text[stop:] else ''}"
        for text in texts
    ]


def _flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": item for inner, item in _flattened(value).items()}
        else:
            flat[key] = value
    return flat
