"""Runs side by side: their main measures, paired where the prompts are the same."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.results.lookup import is_users
from sinklens.results.no_filler import without_filler
from sinklens.results.noise import one_letter_warning
from sinklens.results.paired import paired_summary
from sinklens.results.runs import load_run, read_manifest, read_run_prompts
from sinklens.results.statistics import pooled
from sinklens.results.variables import Interval, interval_of

_ROUNDING = 1e-6
_NOT_COMPARED = {"title", "heads", "skip_first_token", "layer_ranges", "max_memory"}


@dataclass(frozen=True)
class StoredRun:
    name: str
    folder: Path
    results: Mapping[str, xr.Dataset]
    settings: Mapping[str, Any]
    prompts: Sequence[str]
    """Each prompt as text, with a count that tells copies apart."""


@dataclass(frozen=True)
class Measure:
    title: str
    values: Mapping[str, xr.DataArray]
    """By the run's name, over `prompt` (labelled by its text) and any `layer` and `head`."""
    interval: Interval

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


def open_runs(folders: Sequence[str | os.PathLike[str]]) -> list[StoredRun]:
    paths = [Path(each).resolve() for each in folders]
    if len(paths) < 2 or len(set(paths)) < len(paths):
        raise SinklensError("Give two run folders or more to compare, each once.")
    # As much of each path as it takes to tell them apart.
    depth = next(n for n in range(1, 99) if len({each.parts[-n:] for each in paths}) == len(paths))
    # Folders that they have in common are left out, so that no name is a whole path.
    telling = [n for n in range(depth, 1, -1) if len({path.parts[-n:][0] for path in paths}) > 1]
    runs = []
    for path in paths:
        label = "/".join([*(path.parts[-n] for n in telling if n < len(path.parts)), path.name])
        results = {name: without_filler(result) for name, result in load_run(path).items()}
        manifest = read_manifest(path)
        # A problem is the same with its reasoning as without.
        records = [record | {"reasoning": None} for record in read_run_prompts(path)]
        texts = pd.Series([json.dumps(record, sort_keys=True) for record in records])
        prompts = (texts + texts.groupby(texts).cumcount().astype(str)).tolist()
        settings = manifest["settings"] | {key: manifest[key] for key in ("revision", "dtype")}
        settings |= {"versions": manifest["versions"], "weights": _weights(manifest)}
        flat = pd.json_normalize({k: v for k, v in settings.items() if k not in _NOT_COMPARED})
        runs.append(StoredRun(label, path, results, flat.iloc[0].to_dict(), prompts))
    return runs


def _weights(manifest: Mapping[str, Any]) -> str:
    """The start of the hub commit, or of the digest of the first file of weights."""
    weights = manifest["identity"]["weights"]
    return (weights if isinstance(weights, str) else [*weights.values()][:2][-1])[:12]


def differing_settings(runs: Sequence[StoredRun]) -> dict[str, list[Any]]:
    """Each setting on which the runs differ, with every run's value."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    by_key = {key: [run.settings.get(key) for run in runs] for key in keys}
    return {
        key: values
        for key, values in by_key.items()
        if len({json.dumps(value, default=str) for value in values}) > 1
    }


def measures(runs: Sequence[StoredRun]) -> Iterator[Measure]:
    """Yield each measure that a variable's `compared` attribute asks for, in one run or more."""
    # A user's analysis in one run may have the name of a built-in one in another.
    holders: dict[tuple[bool, str, str, str], list[StoredRun]] = defaultdict(list)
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
        yield Measure(what + ending, by_run, interval)


def _values(run: StoredRun, name: str, variable: str, which: str) -> xr.DataArray:
    result = run.results[name]
    values = result[variable].astype(float)
    if "condition" in values.dims:
        if which == "change":
            values = values - values.sel(condition="plain", drop=True)
        values = values.sel(condition="plain" if which == "plain" else "filled", drop=True)
    if "own_prompts" in result.attrs:
        # The run stores no text for these, but embedded sets of one name are the same in every run.
        labels = [f"{result.attrs['prompt_set']} {at}" for at in values["prompt"].values]
    else:
        labels = [run.prompts[at] for at in values["prompt"].values]
    # Two runs have the same heads if they share their weights, a model's name or an adapter's base.
    base = str(result.attrs.get("adapter", "")).partition(", merged into ")[2]
    names = {result.attrs["model"], base, run.settings["weights"]} - {""}
    lineage = {(name, result.attrs["n_layers"], result.attrs["n_heads"]) for name in names}
    attrs = {"lineage": lineage, "warning": one_letter_warning(result)}
    return _without_rounding(values).assign_coords(prompt=labels).assign_attrs(attrs)


def _without_rounding(values: xr.DataArray) -> xr.DataArray:
    return values.where(~(abs(values) < _ROUNDING), 0)


def _averaged(values: xr.DataArray, keep: Sequence[str] = ()) -> xr.DataArray:
    return values.mean([dim for dim in values.dims if dim not in ("prompt", *keep)])


def compare_runs(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """A row per measure and run: its mean, and its paired difference from the first run.

    Prompts are paired by their text. The differences are NaN where two runs have none in common.

    Args:
        folders: Two or more folders that `sinklens run` wrote.
    """
    runs, rows = open_runs(folders), []
    for measure in measures(runs):
        for name in measure.values:
            row = {key: each.item() for key, each in measure.estimate(name).items()}
            if (paired := measure.difference(name, runs[0].name)) is not None:
                row |= {f"difference_{key}": each.item() for key, each in paired.items()}
            rows.append({"measure": measure.title, "run": name, **row})
    statistics = ["mean", "ci_low", "ci_high", "n_prompts"]
    differences = [f"difference_{name}" for name in (*statistics, "p_value")]
    return pd.DataFrame(rows, columns=["measure", "run", *statistics, *differences])
