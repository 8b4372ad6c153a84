"""Tokens as labels."""

import json
import re
from collections.abc import Iterable

PART = "⟨bytes⟩"
"""Stands for part of a character, where a run stored only the replacement character."""


def visible(tokens: Iterable[object]) -> list[str]:
    """Each token with its white space and its control characters written out."""
    return [_visible(str(token)) for token in tokens]


def _visible(token: str) -> str:
    token = re.sub("\ufffd+", PART, token.replace(" ", "·").replace("\n", "↵"))
    return re.sub(r"[\x00-\x1f\s]", lambda control: json.dumps(control[0])[1:-1], token)
