"""An experiment: what a model was given. One run can hold several, and every result has one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import xarray as xr

from sinklens.prompts.reasoning import REASONING
from sinklens.results.lookup import is_result_of

EXAMPLE = "example_prompt"
"""The attribute that holds the first prompt's text around its filler, as a JSON list of three."""
# How many characters are shown of a filler, and of the text on each side of it.
_OF_FILLER, _OF_A_SIDE = 24, 70
_SETTINGS = (
    *("template", "instruction", "examples", "fill_examples", "assistant_opening", "join"),
    *("chat_template", "chat_options", "earlier_turns", "window_tokens", "bos"),
)
PLACES_IN_WORDS = {
    "before": "at the start",
    "between": "before the question",
    "after": "after the question",
}


@dataclass(frozen=True)
class Experiment:
    """Two results are of one experiment if these are equal.

    Attributes:
        source: The prompts or the text, in a phrase. It is empty where only weights were read.
        filler: The filler, in a phrase. It is empty where there is none.
        place: Where the filler stands: "before", "between" or "after". It is empty if that varies.
        settings: How the prompts or the windows were written, as (name, value) pairs.
        example: A little of one prompt: the text before its filler, the filler, and the text after.
    """

    source: str = ""
    filler: str = ""
    place: str = ""
    settings: tuple[tuple[str, str | int], ...] = ()
    example: tuple[str, ...] = field(default=(), compare=False)

    @property
    def has_meaningless_filler(self) -> bool:
        return self.filler not in ("", REASONING)

    @property
    def sample(self) -> str:
        """The noun for one of the things that its intervals are taken over."""
        return "window" if "window_tokens" in dict(self.settings) else "prompt"

    def describe(self) -> str:
        """Return a phrase for a reader, which can follow "measured on"."""
        settings = dict(self.settings)
        if not (self.source or self.filler or settings):
            return "the weights alone"
        if n_tokens := settings.get("window_tokens"):
            return f"{self.source or 'a text'}, in windows of {n_tokens:,} tokens"
        parts = [self.source or "the given prompts"]
        if n_examples := settings.get("examples"):
            parts.append(f"after {n_examples} solved example{'' if n_examples == 1 else 's'}")
        if self.filler:
            parts.append(f"with {self.filler} {PLACES_IN_WORDS.get(self.place, '')}".strip())
        return ", ".join(parts)


def experiment_of(result: xr.Dataset) -> Experiment:
    """Return the experiment that a result is of.

    A grid of fillers, such as a sweep, is of the experiment that it varies, if its run has one.
    """
    attrs = result.attrs
    if "sequence_seed" in attrs:
        return Experiment("repeated random tokens and a few plain prompts")
    filler, place = attrs.get("filler", ""), attrs.get("place", "")
    if "main_filler" in attrs:
        filler, place = attrs["main_filler"], attrs["main_place"]
    elif _is_grid(result):
        lengths, fillers = _labels(result, "length"), _labels(result, "filler")
        places = _places(result)
        filler = f"{_any_of(lengths)} tokens of {_any_of(fillers)}"
        place = places[0] if len(places) == 1 else ""
    elif attrs.get("filler_tokens") == 0:
        filler = place = ""
    settings = tuple((name, attrs[name]) for name in _SETTINGS if name in attrs)
    example = tuple(json.loads(attrs.get(EXAMPLE, "[]")))
    # A grid's example may be of the cell that has no filler.
    if filler and example and not example[1]:
        example = ()
    return Experiment(attrs.get("prompt_set", ""), filler, place, settings, example)


def experiment_at(grid: xr.Dataset, label: str) -> Experiment:
    """Return the experiment of one of a grid's places, given by its label."""
    at, experiment = _labels(grid, "place").index(label), experiment_of(grid)
    # The grid's example shows the filler in its first place.
    return replace(experiment, place=_places(grid)[at], example=() if at else experiment.example)


def example_text(before: str, filler: str, after: str) -> str:
    """Return the value of `EXAMPLE`, cut down to what lies next to the filler."""
    parts = (
        before if len(before) <= _OF_A_SIDE else f"…{before[-_OF_A_SIDE:]}",
        filler if len(filler) <= _OF_FILLER else f"{filler[:_OF_FILLER]}…",
        after if len(after) <= _OF_A_SIDE else f"{after[:_OF_A_SIDE]}…",
    )
    return json.dumps([part.replace("\n", "↵") for part in parts])


def with_experiments(results: Mapping[str, xr.Dataset], prompt_set: str) -> dict[str, xr.Dataset]:
    """Return a run's results, with what only the whole run tells of their experiments.

    Its chunks may have read the same prompts under several names, of which `prompt_set` is the
    last. A grid that has the study's own filler in one of its cells varies that experiment.
    """
    of_study = {
        name: result.assign_attrs(prompt_set=prompt_set)
        for name, result in results.items()
        if experiment_of(result).settings and "own_prompts" not in result.attrs
    }
    main = next((result.attrs for result in of_study.values() if "filler" in result.attrs), None)
    for grid in filter(_is_grid, of_study.values()):
        doses = [
            f"{length} tokens of {filler}"
            for filler in _labels(grid, "filler")
            for length in _labels(grid, "length")
            if length != "0"
        ]
        if main and main["filler"] in doses and main["place"] in _places(grid):
            grid.attrs |= {"main_filler": main["filler"], "main_place": main["place"]}
    return dict(results) | of_study


def _is_grid(result: xr.Dataset) -> bool:
    return {"filler", "place", "length"} <= set(result.coords)


def _places(grid: xr.Dataset) -> list[str]:
    """The protocol's "before" is just before the question, which elsewhere is "between"."""
    renamed = {"before": "between"} if is_result_of(grid, "protocol") else {}
    return [renamed.get(label, label) for label in _labels(grid, "place")]


def _labels(result: xr.Dataset, dim: str) -> list[str]:
    return [str(label) for label in result[dim].values.ravel()]


def _any_of(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}" if words[1:] else words[0]
