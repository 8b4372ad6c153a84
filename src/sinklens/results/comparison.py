"""Runs side by side: their main measures, paired where the prompts are the same."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import pandas as pd
import xarray as xr

from sinklens.results.compared_runs import (
    WEIGHTS_DIGEST,
    ComparedRun,
    LabelledRuns,
    Run,
    open_runs,
    prompt_keys,
)
from sinklens.results.lookup import is_users
from sinklens.results.noise import one_letter_warning
from sinklens.results.paired import paired_summary
from sinklens.results.statistics import pooled
from sinklens.results.steps import is_checkpoint
from sinklens.results.variables import Interval, interval_of
from sinklens.results.wording import capitalised

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Measure:
    title: str
    analysis: str
    question: str
    values: Mapping[str, xr.DataArray]
    """By the run's name, over `prompt` (labelled by its digest) and any `layer` and `head`."""
    interval: Interval

    @property
    def heading(self) -> str:
        return capitalised(self.title)

    def estimate(self, name: str, keep: Sequence[str] = ()) -> xr.Dataset:
        """One run's mean and interval, over all dimensions but those to `keep`."""
        values = _averaged(self.values[name], keep).drop_attrs()
        return pooled(
            values.assign_attrs(interval=self.interval).to_dataset(name="values"), "values"
        )

    def difference(self, name: str, base: str, keep: Sequence[str] = ()) -> xr.Dataset | None:
        """One run less another, on the prompts that both have; None if they have none."""
        if base not in self.values or name == base:
            return None
        one, other = self.values[name], self.values[base]
        if not one.attrs["lineage"] & other.attrs["lineage"]:
            # A layer or a head of one model is not that of another, so only their means compare.
            if keep:
                return None
            one, other = _averaged(one), _averaged(other)
        changes = _without_rounding(one - other)
        if not changes.size:
            return None
        return paired_summary(_averaged(changes, keep), self.interval is Interval.WILSON)


def measures(runs: Sequence[ComparedRun]) -> Iterator[Measure]:
    """Yield each measure that a variable's `compared` attribute asks for, in one run or more."""
    # A user's analysis in one run may have the name of a built-in one in another.
    holders: dict[tuple[bool, str, str, str], list[ComparedRun]] = defaultdict(list)
    for run in runs:
        for name, result in run.results.items():
            for variable, values in result.data_vars.items():
                for which in values.attrs.get("compared", "").split():
                    holders[is_users(result), name, str(variable), which].append(run)

    titles = set()
    for key in sorted(holders, key=lambda key: key[0]):
        _, name, variable, which = key
        by_run = {run.name: _values(run, name, variable, which) for run in holders[key]}
        by_run = {run: values for run, values in by_run.items() if values.notnull().any()}
        if not by_run:
            continue
        result = holders[key][0].results[name]
        what, ending = result[variable].attrs.get("long_name", variable), ""
        if "condition" in result[variable].dims:
            ending = f": {'filled less plain' if which == 'change' else which}"
        if what + ending in titles:
            what += f" in {name if is_users(result) else result.attrs['topic'].lower()}"
        titles.add(what + ending)
        interval = interval_of(result[variable])
        if interval is Interval.WILSON and which == "change":
            interval = Interval.BONETT_PRICE
        yield Measure(what + ending, name, result.attrs.get("question", ""), by_run, interval)


def _values(run: ComparedRun, name: str, variable: str, which: str) -> xr.DataArray:
    result = run.results[name]
    values = result[variable].astype(float)
    if "condition" in values.dims:
        if which == "change":
            values = values - values.sel(condition="plain", drop=True)
        values = values.sel(condition="plain" if which == "plain" else "filled", drop=True)
    # Two runs have the same heads if they share their weights, a model's name or an adapter's base.
    base = str(result.attrs.get("adapter", "")).partition(", merged into ")[2]
    names = {result.attrs["model"], base, run.settings.get(WEIGHTS_DIGEST)} - {"", None}
    if is_checkpoint((model := PurePath(result.attrs["model"])).name):
        names.add(f"the checkpoints of {model.parent}")
    lineage = {(name, result.attrs["n_layers"], result.attrs["n_heads"]) for name in names}
    attrs = {"lineage": lineage, "warning": one_letter_warning(result)}
    keys = prompt_keys(result, run.name)
    return _without_rounding(values).assign_coords(prompt=keys).assign_attrs(attrs)


def _without_rounding(values: xr.DataArray) -> xr.DataArray:
    return values.where(~(abs(values) < _ROUNDING), 0)


def _averaged(values: xr.DataArray, keep: Sequence[str] = ()) -> xr.DataArray:
    return values.mean([dim for dim in values.dims if dim not in ("prompt", *keep)])


def compare_runs(*folders: Run | LabelledRuns) -> pd.DataFrame:
    """A row per measure and run: its mean, and its paired difference from the first run.

    Prompts are paired by their text. The differences are NaN where two runs have none in common.

    Args:
        folders: Two or more runs, or one mapping from labels to runs. A run is a folder that
            `sinklens run` wrote, one result, or several in a list or by name.
    """
    runs, rows = open_runs(folders), []
    labels = {run.name: run.label for run in runs}
    for measure in measures(runs):
        for name in measure.values:
            row = {key: value.item() for key, value in measure.estimate(name).items()}
            if (paired := measure.difference(name, runs[0].name)) is not None:
                row |= {f"difference_{key}": value.item() for key, value in paired.items()}
            rows.append({"measure": measure.title, "run": labels[name], **row})
    statistics = ["mean", "ci_low", "ci_high", "n_prompts"]
    differences = [f"difference_{name}" for name in (*statistics, "p_value")]
    return pd.DataFrame(rows, columns=["measure", "run", *statistics, *differences])
