"""The sets of prompts in a report. An analysis that asks its own numbers them from 0 too."""

from collections.abc import Mapping
from dataclasses import dataclass

import xarray as xr

from sinklens.report.prompt.texts import Rows
from sinklens.report.sections import topics_for
from sinklens.report.topic import PromptMeasure
from sinklens.results.experiment import experiment_of
from sinklens.results.lookup import Results, is_result_of


@dataclass(frozen=True)
class PromptSet:
    """Results in which a label means one and the same prompt.

    Attributes:
        results: Those that were measured on these prompts.
        rows: The prompts' texts by label, if the run stored them.
        prefix: What stands before a label in its address. The run's main prompts have none.
    """

    results: Results
    rows: Rows
    prefix: str

    @property
    def noun(self) -> str:
        return experiment_of(next(iter(self.results.values()))).sample

    @property
    def title(self) -> str:
        first = next(iter(self.results.values()))
        experiment = experiment_of(first)
        if self.noun == "window":
            return experiment.describe()
        return experiment.source or "the given prompts"


def measures_of(results: Results) -> list[PromptMeasure]:
    """Return what was measured on the prompts one by one, in the order that ranks them."""
    measures = [
        measure
        for topic in topics_for(results)
        for measure in topic.prompt_measures
        if measure.variable in results.get(measure.analysis, ())
    ]
    return sorted(measures, key=lambda measure: measure.rank)


def prompt_sets(results: Results, rows: Rows, own_rows: Mapping[str, Rows]) -> list[PromptSet]:
    """Group the results by their prompts. The run's main ones, which `rows` holds, come first."""
    ranked = dict.fromkeys([*(measure.analysis for measure in measures_of(results)), *results])
    names = [name for name in ranked if "prompt" in results[name].dims]
    of_run = [results[name] for name in names if "own_prompts" not in results[name].attrs]
    main = (of_run[0].attrs.get("prompt_set"),) if of_run else ()
    groups: dict[tuple[object, ...], list[str]] = {main: []}
    for name in names:
        attrs = results[name].attrs
        key: tuple[object, ...]
        if "own_prompts" in attrs:
            key = (attrs["own_prompts"], attrs.get("window_tokens"), attrs.get("bos"))
        else:
            key = (attrs["prompt_set"],) if "prompt_set" in attrs else main
        groups.setdefault(key, []).append(name)

    sets: list[PromptSet] = []
    for key, members in groups.items():
        group = {name: result for name, result in results.items() if name in members}
        if key != main:
            prefix = f"{_kind(results[members[0]])}-"
            if any(other.prefix == prefix for other in sets):
                prefix += f"{len(sets)}-"
            stored = max((own_rows.get(name) or [] for name in members), key=len)
            sets.append(PromptSet(group, stored, prefix))
        elif members:
            sets.append(PromptSet(group, rows, ""))
    return sets


def _kind(result: xr.Dataset) -> str:
    if experiment_of(result).sample == "window":
        return "window"
    return "question" if is_result_of(result, "choices") else "problem"
