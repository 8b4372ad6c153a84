"""How an analysis declares itself: once, beside its method.

A module of `sinklens.analyses` holds its `Analysis` under its own name in capitals, as `lens.py`
holds `LENS`. The study, the run's identity, the summary, the comparison and the report all follow
from that declaration, so a new analysis is one new file.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import xarray as xr

from sinklens.analyses import NAMES
from sinklens.analyses.base.measurement import Measurement, Setup
from sinklens.analyses.base.settings import AnalysisSettings
from sinklens.analyses.base.tasks import Job, Task
from sinklens.errors import SinklensError, check_choice
from sinklens.models.model import Model
from sinklens.models.parts import Part, require
from sinklens.prompts.pairs import Pair, check_aligned
from sinklens.prompts.prompt import Prompt
from sinklens.results.builder import ResultBuilder
from sinklens.results.no_filler import drop_filler_parts
from sinklens.results.variables import Question, Variable


@dataclass(frozen=True, kw_only=True)
class ResultSpec:
    """One Dataset that an analysis gives.

    Attributes:
        name: Its name in a run's folder, and its `analysis` attribute.
        question: The reader's question that it helps to answer.
        topic: The title of its page in the report.
        variables: What it holds.
        method_version: It is raised whenever the numbers change, so that no run mixes two methods.
        ignores: The settings that its numbers do not depend on: keys of its own section, or the
            study's "layers", "controls", "arm" or "prompts" (with their filler and template). The
            analysis is then not given that setting. All others are part of the run's identity.
    """

    name: str
    question: Question
    topic: str
    variables: Sequence[Variable] = ()
    method_version: int = 1
    ignores: Collection[str] = ()

    def new_result(self, **axes: Sequence[Hashable]) -> ResultBuilder:
        """Make an empty result with every variable that is not optional."""
        required = [variable for variable in self.variables if not variable.optional]
        return ResultBuilder(required, **axes)

    def describe(self, result: xr.Dataset) -> xr.Dataset:
        """Give a result the attributes by which it is summarised, compared and drawn.

        If it was measured with no filler, it also loses the variables that need one.
        """
        result = result.copy()
        for variable in self.variables:
            if variable.name in result and "long_name" not in result[variable.name].attrs:
                result[variable.name].attrs = variable.attrs
        return drop_filler_parts(result).assign_attrs(
            analysis=self.name,
            question=self.question.value,
            topic=self.topic,
            method_version=self.method_version,
        )


@dataclass(frozen=True)
class DefaultPrompts:
    """What an analysis asks where the study has no prompts, if the embedded problems will not do.

    Attributes:
        read: Gives the prompts, from the analysis's settings.
        layout: Options of `make_pairs`, which apply unless the study has a template.
    """

    read: Callable[[Any], list[Prompt]]
    layout: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Obstacle:
    """Why something cannot be done, as it reads on from a colon, and what to do about it."""

    cause: str
    fix: str = "Leave it out"

    def __str__(self) -> str:
        return f"{self.cause}. {self.fix}"


@dataclass(frozen=True, kw_only=True)
class Analysis(ResultSpec):
    """An analysis, with its main result. It has either a `measurement` or a `plan`.

    Attributes:
        settings: Its section of a study file.
        study_keys: Keys at the top of a study file that it alone reads, such as "baseline".
        requires: What the model must have.
        needs_alignment: Whether it compares the plain and the filled run token by token.
        needs_same_prefix: Whether that goes for the keys before the filler too, which differ where
            the examples have the filler.
        measurement: Makes its observer of the pass that analyses share. It is called with a
            `Setup`, and with the settings and the study keys by name.
        plan: Gives the tasks of an analysis that runs the model in its own way.
        reads: The analyses whose results its tasks may read. Where the study has them, they are
            planned and run first.
        further_results: The other Datasets that those tasks can give.
        default_prompts: Its own prompts, for a study that names none.
        obstacle: Gives what keeps it from being done on some pairs, or None. A study refuses it
            if it was asked for by name, and skips it if it only came with "all".
    """

    settings: type[AnalysisSettings] = AnalysisSettings
    study_keys: Sequence[str] = ()
    requires: Collection[Part] = ()
    needs_alignment: bool = True
    needs_same_prefix: bool = True
    measurement: Callable[..., Measurement] | None = None
    plan: Callable[[Job], list[Task]] | None = None
    reads: Sequence[str] = ()
    further_results: Sequence[ResultSpec] = ()
    default_prompts: DefaultPrompts | None = None
    obstacle: Callable[[Sequence[Pair]], Obstacle | None] | None = None

    @property
    def results(self) -> dict[str, ResultSpec]:
        return {spec.name: spec for spec in (self, *self.further_results)}

    def check(self, model: Model, pairs: Sequence[Pair] = ()) -> None:
        """Refuse a model or pairs that this analysis cannot be done on."""
        require(model, self.requires, f"The analysis {self.name}")
        if self.needs_alignment:
            check_aligned(pairs, self.needs_same_prefix)

    def observer(self, setup: Setup, settings: Mapping[str, Any]) -> Measurement:
        """Make the measurement that watches the shared pass for this analysis."""
        assert self.measurement is not None
        self.check(setup.model, setup.pairs)
        return self.measurement(setup.without(self.ignores), **settings)


def declared(name: str) -> Analysis:
    """Import the built-in analysis of this name."""
    check_choice("analysis", name, NAMES)
    module = import_module(f"sinklens.analyses.{name}")
    # A folder keeps its declaration in analysis.py.
    if hasattr(module, "__path__"):
        module = import_module(f"{module.__name__}.analysis")
    analysis = getattr(module, name.upper(), None)
    if not isinstance(analysis, Analysis) or analysis.name != name:
        raise SinklensError(
            f'{module.__file__} must define {name.upper()} = Analysis(name="{name}", ...).'
        )
    return analysis
