"""The keys of a run's `manifest.json`. docs/run-format.md describes them for a reader."""

from collections.abc import Iterable
from typing import Any, NotRequired, TypedDict


class Chunk(TypedDict):
    """A stored piece of a run: some results of one task, on its prompts from `start` to `stop`."""

    task: str
    results: list[str]
    start: int
    stop: int
    prompts: str
    """A digest of those prompts' texts."""
    tokens: str
    """A digest of their ids in every condition."""
    stamp: str
    """A digest of all that decides its numbers. The chunk's file repeats it."""
    notes: NotRequired[list[str]]
    """The warnings that were given as it was computed. A merge copies them from its file."""


class Identity(TypedDict):
    """What decides a run's numbers, besides the prompts of each chunk."""

    weights: dict[str, str]
    results: dict[str, dict[str, Any]]
    """For each result, the settings, the method's version and any digests of a user's code."""


class Manifest(TypedDict):
    format_version: int
    model: str
    revision: str
    dtype: str
    versions: dict[str, str]
    settings: dict[str, Any]
    study: dict[str, Any]
    """Only the settings that were given, since some mean more when they are."""
    own_prompts: dict[str, list[dict[str, Any]]]
    """For each result that was measured on other prompts than the run's, their records."""
    prompt_set: str
    """The name of the prompts or the text. A result with `own_prompts` was measured on others."""
    report: NotRequired[dict[str, Any]]
    """The options that `sinklens report` was last given."""
    notes: list[str]
    """Every warning of the run, once."""
    identity: Identity
    chunks: list[str]
    contents: dict[str, Chunk]
    expected_results: list[str]
    results: list[str]
    """The results that have been written. It is empty until the run first finishes."""
    merged: list[str]
    """The chunks that the written results hold."""
    finished: bool
    failures: dict[str, str]
    """Each result that failed, with the reason."""
    undefined: dict[str, str]
    """Each result that this model or these prompts leave without a meaning, with the reason."""


def with_notes(manifest: Manifest, further: Iterable[str] = ()) -> Manifest:
    """Return the manifest with its chunks' warnings and these further ones among its notes."""
    of_chunks = [note for chunk in manifest["contents"].values() for note in chunk.get("notes", ())]
    return manifest | {"notes": list(dict.fromkeys([*manifest["notes"], *further, *of_chunks]))}
