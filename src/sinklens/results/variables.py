"""What a result says of itself: the question that it answers, and what each variable means.

An analysis declares these beside its method. They are stored in the result's attributes, so the
summary, the comparison and the report need neither the analysis nor a table of names.
"""

from dataclasses import dataclass
from enum import StrEnum
from math import nan

import xarray as xr

from sinklens.errors import SinklensError

_KEYWORDS_OF_SEL = ("indexers", "method", "tolerance", "drop")


class Question(StrEnum):
    """What a reader wants to know. The report's menu lists its topics under these, in order."""

    YOUR_OWN = "Your analyses"
    REASONING = "Does the reasoning do the work?"
    HELPS = "Does filler help?"
    COMPUTES = "Is anything computed in it?"
    ALONE = "What does the model compute?"
    """Stands for the questions about a filler, in a run that has none."""
    CACHE = "What must the KV cache hold?"
    PRECISION = "What does low precision cost?"
    ATTENTION = "Where does attention go?"
    HEADS = "Which heads carry it?"
    KINDS = "What kinds of head are there?"
    SINKS = "Where are the sinks?"


class Interval(StrEnum):
    """How the 95% interval of a variable's mean over prompts is found."""

    STUDENT = "student"
    WILSON = "wilson"
    """For a share of answers, where Student's t would claim [0, 0] if none is right."""
    BONETT_PRICE = "bonett-price"
    """For a paired change in such a share."""


@dataclass(frozen=True)
class Variable:
    """One variable of a result.

    Attributes:
        name: Its name in the Dataset.
        dims: Its dimensions, separated by spaces.
        title: What it is, in a few words. This becomes its `long_name`.
        fill: What stands where nothing was measured. A text or a whole number here makes the
            variable hold texts or whole numbers.
        interval: How its mean over prompts gets an interval.
        summary: Whether `summarize` lists it. By default it lists every real number per prompt.
        compared: What a comparison of runs shows of it, separated by spaces: its value in the
            "plain" or the "filled" run, or the "change" between them.
        caption: A sentence on how to read it. With one, the report draws it unaided.
        units: Such as "nats".
        pooled_by: For a ratio, the variable that holds its denominator.
        needs_filler: Whether it measures the filler, so that a result with none leaves it out.
        needs_contrast: Whether it compares a run with the plain one, so that a result with no
            other run leaves it out.
        optional: Whether only some models or settings have it.
    """

    name: str
    dims: str
    title: str
    fill: float | int | str = nan
    interval: Interval = Interval.STUDENT
    summary: bool | None = None
    compared: str = ""
    caption: str = ""
    units: str = ""
    pooled_by: str = ""
    needs_filler: bool = False
    needs_contrast: bool = False
    optional: bool = False

    def __post_init__(self) -> None:
        for dimension in self.dims.split():
            if dimension in _KEYWORDS_OF_SEL:
                raise SinklensError(
                    f"{self.name} cannot have a dimension called {dimension!r}: xarray has a "
                    f"keyword of that name, so .sel({dimension}=...) would select nothing. "
                    "Choose another name."
                )

    @property
    def attrs(self) -> dict[str, str]:
        """The attributes that it is stored with. What has its default is left out."""
        attrs = {
            "long_name": self.title,
            "dimensions": self.dims,
            "interval": "" if self.interval is Interval.STUDENT else self.interval.value,
            "summary": {None: "", True: "yes", False: "no"}[self.summary],
            "compared": self.compared,
            "caption": self.caption,
            "units": self.units,
            "pooled_by": self.pooled_by,
            "needs_filler": "yes" if self.needs_filler else "",
            "needs_contrast": "yes" if self.needs_contrast else "",
        }
        return {key: value for key, value in attrs.items() if value}


def interval_of(values: xr.DataArray) -> Interval:
    return Interval(values.attrs.get("interval", Interval.STUDENT))
