"""What a result was computed with, and on which prompts."""

from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import version
from typing import Any

import xarray as xr

from sinklens.digests import digest

PROMPT_DIGESTS = "prompt_digests"
"""The attribute by which results tell that they share a prompt, though they hold no text."""
_LIBRARIES = ("sinklens", "torch", "transformer_lens", "transformers")


@cache
def library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


def digests_text(records: Iterable[tuple[int, Mapping[str, Any]]]) -> str:
    """Return the value of that attribute, given each prompt's label and its record."""
    # A problem is the same with its reasoning as without.
    return " ".join(f"{label}:{digest({**record, 'reasoning': None})}" for label, record in records)


def prompt_digests(result: xr.Dataset) -> dict[int, str]:
    """Map the label of each prompt that the result knows the digest of to that digest."""
    entries = (entry.partition(":") for entry in result.attrs.get(PROMPT_DIGESTS, "").split())
    return {int(label): of_prompt for label, _, of_prompt in entries}
