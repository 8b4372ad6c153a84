"""Runs side by side: their main measures, paired where the prompts are the same."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.results.paired import paired_summary
from sinklens.results.runs import load_run, read_manifest, read_run_prompts
from sinklens.results.statistics import mean_interval, share_change_interval, share_interval

# Each is the filled run's value, or its change from the plain run.
_MEASURES = (
    ("attention", "filler_mass", "filled"),
    ("attention", "js_divergence", "filled"),
    ("displacement", "relative_norm", "filled"),
    ("displacement", "affine_error", "filled"),
    ("sinks", "sink_rate", "change"),
    ("sinks", "n_new_sinks", "filled"),
    ("mlp", "near_zero", "change"),
    ("outputs", "kl", "filled"),
    ("outputs", "answer_logprob", "change"),
    ("behaviour", "accuracy", "plain"),
    ("behaviour", "accuracy", "filled"),
    ("behaviour", "accuracy", "change"),
    ("choices", "correct", "plain"),
    ("choices", "correct", "filled"),
    ("choices", "correct", "change"),
    ("choices", "choice_mass", "change"),
)
_SHARES = ("accuracy", "correct")
_NOT_COMPARED = {"title", "heads", "skip_first_token", "layer_ranges", "max_memory"}


@dataclass(frozen=True)
class StoredRun:
    name: str
    results: Mapping[str, xr.Dataset]
    settings: Mapping[str, Any]
    prompts: Sequence[str]
    """Each prompt as text, with a count that tells copies apart."""


@dataclass(frozen=True)
class Measure:
    title: str
    values: Mapping[str, xr.DataArray]
    """By the run's name, over `prompt` (labelled by its text) and any `layer` and `head`."""
    kind: str
    """One of "share", "share change" and "number", which decides its interval."""

    def estimate(self, name: str, keep: Sequence[str] = ()) -> xr.Dataset:
        values = _averaged(self.values[name], keep)
        intervals: dict[str, Any] = {"share": share_interval, "share change": share_change_interval}
        return intervals.get(self.kind, mean_interval)(values)

    def difference(self, name: str, base: str, keep: Sequence[str] = ()) -> xr.Dataset | None:
        """One run less another, on the prompts that both have; None if they have none."""
        if base not in self.values or name == base:
            return None
        one, other = self.values[name], self.values[base]
        if one.attrs["shape"] != other.attrs["shape"]:
            # A layer or a head of one model is not that of another, so only their means compare.
            if keep:
                return None
            one, other = _averaged(one), _averaged(other)
        changes = one - other
        return (
            paired_summary(_averaged(changes, keep), self.kind == "share") if changes.size else None
        )


def open_runs(folders: Sequence[str | os.PathLike[str]]) -> list[StoredRun]:
    paths = [Path(each).resolve() for each in folders]
    if len(paths) < 2 or len(set(paths)) < len(paths):
        raise SinklensError("Give two run folders or more to compare, each once.")
    # As much of each path as it takes to tell them apart.
    depth = next(n for n in range(1, 99) if len({each.parts[-n:] for each in paths}) == len(paths))
    runs = []
    for path in paths:
        results, manifest = load_run(path), read_manifest(path)
        texts = pd.Series([json.dumps(each, sort_keys=True) for each in read_run_prompts(path)])
        prompts = (texts + texts.groupby(texts).cumcount().astype(str)).tolist()
        settings = manifest["settings"] | {"revision": manifest["revision"]}
        settings |= {"versions": manifest["versions"], "weights": _weights(manifest)}
        flat = pd.json_normalize({k: v for k, v in settings.items() if k not in _NOT_COMPARED})
        runs.append(
            StoredRun("/".join(path.parts[-depth:]), results, flat.iloc[0].to_dict(), prompts)
        )
    return runs


def _weights(manifest: Mapping[str, Any]) -> str:
    """The start of the hub commit, or of the digest of the first file of weights."""
    weights = manifest["identity"]["weights"]
    return (weights if isinstance(weights, str) else [*weights.values()][:2][-1])[:12]


def differing_settings(runs: Sequence[StoredRun]) -> dict[str, list[Any]]:
    """Each setting on which the runs differ, with every run's value."""
    # A setting that an older run lacks had its default there.
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    values = {key: [run.settings.get(key) for run in runs] for key in keys}
    return {
        key: own
        for key, own in values.items()
        if len({json.dumps(_or_default(key, each), default=str) for each in own}) > 1
    }


def _or_default(key: str, value: Any) -> Any:
    return {"bos": True, "join": "ids", "history": []}.get(key) if value is None else value


def measures(runs: Sequence[StoredRun]) -> Iterator[Measure]:
    """The built-in measures and the users' own that one run or more has."""
    own = [
        (analysis, str(name), "change")
        for run in runs
        for analysis, result in run.results.items()
        for name, variable in result.data_vars.items()
        if "caption" in variable.attrs and {"prompt", "condition"} <= set(variable.dims)
    ]
    for analysis, variable, which in dict.fromkeys([*_MEASURES, *own]):
        having = [run for run in runs if variable in run.results.get(analysis, ())]
        values = {run.name: _values(run, analysis, variable, which) for run in having}
        if values := {name: each for name, each in values.items() if each.notnull().any()}:
            first = having[0].results[analysis][variable]
            title = first.attrs.get("long_name", variable)
            title += " in multiple choice" * (variable == "correct" and analysis == "choices")
            if "condition" in first.dims:
                title = f"{title}: {'filled less plain' if which == 'change' else which}"
            kind = f"share{' change' * (which == 'change')}" if variable in _SHARES else "number"
            yield Measure(title, values, kind)


def _values(run: StoredRun, analysis: str, variable: str, which: str) -> xr.DataArray:
    result = run.results[analysis]
    values = result[variable].astype(float)
    if "condition" in values.dims:
        plain, filled = (values.sel(condition=each, drop=True) for each in ("plain", "filled"))
        values = {"plain": plain, "filled": filled, "change": filled - plain}[which]
    # Such a result asked the embedded questions, which are the same in every run.
    is_own = "own_prompts" in result.attrs
    labels = [str(at) if is_own else run.prompts[at] for at in values["prompt"].values]
    shape = result.attrs["n_layers"], result.attrs["n_heads"]
    return values.assign_coords(prompt=labels).assign_attrs(shape=shape)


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
