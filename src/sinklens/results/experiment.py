"""An experiment: what a model was given. One run can hold several, and every result has one."""

from dataclasses import dataclass

import xarray as xr

_SETTINGS = ("template", "instruction", "examples", "assistant_opening", "window_tokens", "bos")


@dataclass(frozen=True)
class Experiment:
    """Two results are of one experiment if these are equal.

    Attributes:
        source: The prompts or the text, in a phrase. It is empty where only weights were read.
        filler: The filler, in a phrase. It is empty where there is none.
        place: Where the filler stands: "before", "between" or "after".
        settings: How the prompts or the windows were written, as (name, value) pairs.
    """

    source: str = ""
    filler: str = ""
    place: str = ""
    settings: tuple[tuple[str, str | int], ...] = ()

    @property
    def sample(self) -> str:
        """The noun for one of the things that its intervals are taken over."""
        return "window" if "window_tokens" in dict(self.settings) else "prompt"


def experiment_of(result: xr.Dataset) -> Experiment:
    """Return the experiment that a result is of."""
    attrs = result.attrs
    return Experiment(
        source=attrs.get("own_prompts") or attrs.get("text_read", ""),
        filler=attrs.get("filler", ""),
        place=attrs.get("place", ""),
        settings=tuple((name, attrs[name]) for name in _SETTINGS if name in attrs),
    )
