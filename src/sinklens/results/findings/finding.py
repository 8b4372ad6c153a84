"""A finding: one question, with its verdict or its number, and where the evidence is."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from math import isnan, nan

import pandas as pd
import xarray as xr

from sinklens.prompts.pairs import ALL_CONTROLS
from sinklens.results.experiment import Experiment
from sinklens.results.noise import NOISE
from sinklens.results.wording import (
    Form,
    capitalised,
    count,
    listed,
    number,
    percent,
    points,
    quote,
    signed,
)


class Unit(StrEnum):
    """What an estimate counts. Shares and their changes are held as fractions."""

    NUMBER = ""
    SHARE = "share"
    SHARE_CHANGE = "change in a share"
    CHANGE = "change"
    NATS = "nats"
    NATS_CHANGE = "change in nats"
    BITS = "bits"
    COUNT = "count"
    PROMPTS = "prompts"

    @property
    def form(self) -> Form:
        return _FORMS[self][0]

    @property
    def label(self) -> str:
        """What the numbers are in once they are written, such as "points"."""
        return _FORMS[self][1]

    def after(self, written: str) -> str:
        """Return written numbers with the label behind them, unless they carry it themselves."""
        return written if self is Unit.SHARE else f"{written} {self.label}".strip()


# How each unit's numbers are written, and what the written numbers are in.
_FORMS: dict[Unit, tuple[Form, str]] = {
    Unit.NUMBER: (number, ""),
    Unit.SHARE: (percent, "%"),
    Unit.SHARE_CHANGE: (points, "points"),
    Unit.CHANGE: (signed, ""),
    Unit.NATS: (number, "nats"),
    Unit.NATS_CHANGE: (signed, "nats"),
    Unit.BITS: (number, "bits"),
    Unit.COUNT: ("{:,.0f}".format, ""),
    Unit.PROMPTS: ("{:,.0f}".format, ""),
}


@dataclass(frozen=True)
class Estimate:
    """A mean with its 95% interval. What was not measured is NaN."""

    mean: float = nan
    ci_low: float = nan
    ci_high: float = nan

    @classmethod
    def of(cls, cell: xr.Dataset | pd.Series) -> "Estimate":
        """Take the three from one cell of what `results.means` or `compare_conditions` gives."""
        return cls(*(float(cell.get(name, nan)) for name in ("mean", "ci_low", "ci_high")))

    @property
    def is_measured(self) -> bool:
        return not isnan(self.mean)

    def in_words(self, unit: Unit) -> str:
        return unit.after(quote(pd.Series(vars(self)), unit.form))

    def as_cell(self, unit: Unit) -> str | int:
        """Return a table's cell, which keeps the numbers for a CSV file. It has no unit."""
        if not self.is_measured:
            return ""
        if unit in (Unit.COUNT, Unit.PROMPTS) and isnan(self.ci_low):
            return round(self.mean)
        return quote(pd.Series(vars(self)), number if unit is Unit.COUNT else unit.form)


@dataclass(frozen=True)
class Control:
    """The same measure under a control, whose name reads on from "for"."""

    name: str
    estimate: Estimate


def is_built_in(condition: str) -> bool:
    """Whether sinklens made this condition. A user's own need not be a control of the filler."""
    is_noise = re.fullmatch(rf"{NOISE}\d+", condition) is not None
    return is_noise or condition in ("plain", "filled", "arm", *ALL_CONTROLS)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Its texts are for readers. Code goes by its `key`, its `verdict` and its numbers.

    Attributes:
        key: Names the question alike in every run, so that runs can be set side by side.
        question: What a reader wants to know, in a short sentence.
        experiment: What the model was given.
        evidence: The address, within a report, of the section that shows it.
        verdict: The answer in a word, such as "yes", "no" or "undecided", where a rule gives one.
        measure: What the estimate is of, as a phrase that can start a sentence. With none, as at
            a floor, the note speaks alone.
        estimate: The one number that answers the question.
        unit: That of the estimate and of its controls.
        count: How many prompts or windows it was measured on.
        controls: What to set the estimate against. The first is shown where there is room for one.
        note: Whatever else a reader must know, in whole sentences.
        remark: What of that a table's cell must not go without, in a few words.
        rule: How the verdict is reached, where the page shows that beside it.
        is_headline: Whether it stands on the overview, the index and the terminal too.
    """

    key: str
    question: str
    experiment: Experiment
    evidence: str
    verdict: str = ""
    measure: str = ""
    estimate: Estimate = Estimate()
    unit: Unit = Unit.NUMBER
    count: int = 0
    controls: tuple[Control, ...] = ()
    note: str = ""
    remark: str = ""
    rule: str = ""
    is_headline: bool = False

    @property
    def reason(self) -> str:
        """The estimate beside its controls, and then the note."""
        if not (self.measure and self.estimate.is_measured):
            return self.note
        figure = f"{capitalised(self.measure)} is "
        figure += self.estimate.in_words(self.unit)
        if self.count:
            figure += " of" if self.unit is Unit.PROMPTS else " on"
            figure += f" {count(self.count, self.experiment.sample)}"
        if self.controls:
            figure += ", against " + listed(
                f"{control.estimate.in_words(self.unit)} for {control.name}"
                for control in self.controls
            )
        return f"{figure}. {self.note}".strip()

    def __str__(self) -> str:
        verdict = f"{capitalised(self.verdict)}." if self.verdict else ""
        return " ".join(filter(None, [self.question, verdict, self.reason]))


def by_experiment(findings: Iterable[Finding]) -> dict[Experiment, list[Finding]]:
    """Return the findings of each experiment, in the order given."""
    groups: dict[Experiment, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.experiment, []).append(finding)
    return groups
