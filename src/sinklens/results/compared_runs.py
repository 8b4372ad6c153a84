"""The runs of a comparison, from folders or from memory, with their labels and settings."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isfinite
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.results.experiment import EXAMPLE
from sinklens.results.lookup import Given, Results, unpacked
from sinklens.results.no_filler import without_filler
from sinklens.results.provenance import PROMPT_DIGESTS, prompt_digests
from sinklens.results.runs import load_run, read_manifest
from sinklens.results.steps import step_of
from sinklens.results.upgrade import as_current

WEIGHTS_DIGEST = "digest of the weights"
_NOT_COMPARED = {"title", "heads", "skip_first_token", "layer_ranges", "max_memory"}
_NO_SETTINGS = {
    *("analysis", "question", "topic", "interventions", "control_position", "why_no_mean"),
    *(PROMPT_DIGESTS, EXAMPLE),
}


Run = str | os.PathLike[str] | Given | Sequence[xr.Dataset]
"""A run's folder, or its results."""
LabelledRuns = Mapping[Any, Run]


@dataclass(frozen=True)
class ComparedRun:
    """One of the runs of a comparison.

    Attributes:
        label: What the user calls it, or else the part of its path that tells it apart.
        results: By name.
        settings: Flat, with dotted keys.
        number: Its place on a curve, such as its step of training, if every run has one.
        folder: Where it is stored, if it is.
    """

    label: Any
    results: Results
    settings: Mapping[str, Any]
    number: float | None = None
    folder: Path | None = None

    @property
    def name(self) -> str:
        return str(self.label)

    @cached_property
    def prompts(self) -> set[str]:
        """What stands for each of the run's prompts, and is equal for the same prompt."""
        per_prompt = [result for result in self.results.values() if "prompt" in result.dims]
        of_run = [result for result in per_prompt if "own_prompts" not in result.attrs]
        return {key for result in of_run or per_prompt for key in prompt_keys(result, self.name)}


def open_runs(given: Sequence[Run | LabelledRuns]) -> list[ComparedRun]:
    """Read the runs of a comparison: several of them, or one mapping from labels to them."""
    labelled = _labelled(given)
    folders = {
        label: Path(run).expanduser().resolve()
        for label, run in labelled.items()
        if isinstance(run, str | os.PathLike)
    }
    numbers = _numbers(list(labelled), folders)
    results = {
        label: _by_name(label, load_run(folders[label]) if label in folders else run)
        for label, run in labelled.items()
    }
    # Study files and results name their settings differently, so all runs take one kind.
    if len(folders) == len(labelled):
        settings = {label: _settings_of_study(read_manifest(folders[label])) for label in folders}
    else:
        # That a run lacks a result, as one with no sink lacks the ablations, is no setting.
        shared = set.intersection(*map(set, results.values()))
        settings = {
            label: _settings_of_results([own[name] for name in own if name in shared or not shared])
            for label, own in results.items()
        }
    return [
        ComparedRun(label, results[label], settings[label], numbers.get(label), folders.get(label))
        for label in labelled
    ]


def _labelled(given: Sequence[Any]) -> LabelledRuns:
    if len(given) == 1 and isinstance(given[0], list | tuple):
        given = given[0]
    if len(given) == 1 and isinstance(given[0], Mapping) and not isinstance(given[0], xr.Dataset):
        labelled = given[0]
        if labelled and all(_is_named(run, label) for label, run in labelled.items()):
            raise SinklensError(
                "These are the results of one run. Give a label for each of two runs or more, as "
                "in {1000: early, 2000: late}."
            )
    elif all(isinstance(run, str | os.PathLike) for run in given):
        labelled = _by_telling_parts([Path(run).expanduser().resolve() for run in given])
    else:
        labelled = {f"run {number}": run for number, run in enumerate(given, 1)}
    if len(labelled) < 2:
        raise SinklensError("Give two run folders or more to compare, or their results, each once.")
    if len(set(map(str, labelled))) < len(labelled):
        raise SinklensError(f"Two of the labels {list(labelled)} read the same. Change one.")
    return labelled


def _is_named(run: object, label: object) -> bool:
    return isinstance(run, xr.Dataset) and run.attrs.get("analysis") == label


def _by_telling_parts(paths: Sequence[Path]) -> dict[str, Path]:
    """Label each folder with as much of its path as it takes to tell them apart."""
    if len(set(paths)) < len(paths):
        return {}
    depth = next(n for n in range(1, 99) if len({path.parts[-n:] for path in paths}) == len(paths))
    # Folders that they have in common are left out, so that no name is a whole path.
    telling = [n for n in range(depth, 1, -1) if len({path.parts[-n:][0] for path in paths}) > 1]
    return {
        "/".join([*(path.parts[-n] for n in telling if n < len(path.parts)), path.name]): path
        for path in paths
    }


def _numbers(labels: Sequence[Any], folders: Mapping[Any, Path]) -> dict[Any, float]:
    """Return each label's number, if all are numbers or name one training's checkpoints."""
    if all(isinstance(label, Real) and not isinstance(label, bool) for label in labels):
        if not all(map(isfinite, labels)):
            raise SinklensError(f"A curve cannot be drawn over {labels}. Give finite numbers.")
        return {label: int(label) if label == int(label) else float(label) for label in labels}
    # The keys of a mapping that was read from JSON are texts.
    if not folders and all(isinstance(label, str) and label.isdecimal() for label in labels):
        return {label: int(label) for label in labels}
    steps = {label: step_of(label) for label, path in folders.items() if label == path.name}
    numbers: dict[Any, float] = {label: step for label, step in steps.items() if step is not None}
    is_one_series = len({path.parent for path in folders.values()}) == 1
    return numbers if is_one_series and len(set(numbers.values())) == len(labels) else {}


def _by_name(label: object, run: Any) -> Results:
    """Return a run's results under the names that it gives them, or else their analyses'."""
    is_named = isinstance(run, Mapping) and not isinstance(run, xr.Dataset)
    names = {id(result): str(name) for name, result in run.items()} if is_named else {}
    results: dict[str, xr.Dataset] = {}
    for result in unpacked([run]):
        if not isinstance(result, xr.Dataset) or "analysis" not in result.attrs:
            raise SinklensError(
                f"{label} is a {type(result).__name__}, and no run. Give a run's folder, or what "
                "an analysis such as audit_sinks returned."
            )
        name = names.get(id(result), result.attrs["analysis"])
        if name in results:
            raise SinklensError(f"{label} has two {name} results. Give each a label of its own.")
        results[name] = without_filler(as_current(result))
    if not results:
        raise SinklensError(f"{label} has no results. Leave it out.")
    return results


def _settings_of_study(manifest: Mapping[str, Any]) -> dict[str, Any]:
    settings = manifest["settings"] | {key: manifest[key] for key in ("revision", "dtype")}
    settings |= {"versions": manifest["versions"], WEIGHTS_DIGEST: _weights(manifest)}
    compared = {key: value for key, value in settings.items() if key not in _NOT_COMPARED}
    return pd.json_normalize(compared).iloc[0].to_dict()


def _settings_of_results(results: Sequence[xr.Dataset]) -> dict[str, Any]:
    """Return the attributes that tell how the results were made. The first to have one gives it."""
    settings: dict[str, Any] = {}
    for result in results:
        settings |= {key: value for key, value in result.attrs.items() if key not in settings}
    return {key: value for key, value in settings.items() if key not in _NO_SETTINGS}


def _weights(manifest: Mapping[str, Any]) -> str:
    """The start of the hub commit, or of the digest of the first file of weights."""
    weights = manifest["identity"]["weights"]
    return (weights if isinstance(weights, str) else [*weights.values()][:2][-1])[:12]


def differing_settings(runs: Sequence[ComparedRun]) -> dict[str, list[Any]]:
    """Each setting on which the runs differ, with every run's value."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    by_key = {key: [run.settings.get(key) for run in runs] for key in keys}
    return {
        key: values
        for key, values in by_key.items()
        if len({json.dumps(value, default=str) for value in values}) > 1
    }


def prompt_keys(result: xr.Dataset, run_name: str) -> list[str]:
    """Return each prompt's digest, with a count that tells copies apart."""
    digests, seen, keys = prompt_digests(result), Counter[str](), []
    # Embedded prompts of one name are the same in every run, but windows depend on the tokenizer.
    is_embedded = "own_prompts" in result.attrs and "window_tokens" not in result.attrs
    for label in result["prompt"].values.tolist():
        if is_embedded:
            key = f"{result.attrs['prompt_set']} {label}"
        else:
            key = digests.get(label, f"{run_name} {label}")
        keys.append(f"{key} {seen[key]}")
        seen[key] += 1
    return keys
