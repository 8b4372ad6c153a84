"""The rows of a report's settings table, and the model's name for a heading."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path, PureWindowsPath

import xarray as xr

from sinklens.results.built import PREFIX
from sinklens.results.experiment import EXAMPLE, Experiment, experiment_of
from sinklens.results.lookup import Results, is_result_of
from sinklens.results.provenance import PROMPT_DIGESTS
from sinklens.results.wording import condition_label, ranges

_LABELS = {
    "n_layers": "Layers",
    "n_heads": "Heads per layer",
    "place": "Filler's place",
    "arm": "ARM",
    "bos": "BOS",
    "tf32": "TF32",
    "n_prompts": "Prompts",
    "n_problems": "Unmatched problems",
}
_NEVER_LISTED = (
    "analysis",
    "question",
    "topic",
    "method_version",
    "main_filler",
    "main_place",
    "interventions",
    PROMPT_DIGESTS,
    EXAMPLE,
)
_OF_GENERATION = ("max_new_tokens", "n_samples", "temperature", "top_p", "seed")
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def short_name(model: str) -> str:
    """Return the last part of a Hub id or of a path. Windows's rules take either kind of slash."""
    return model if model.startswith(PREFIX) else PureWindowsPath(model).name or model


def heading_name(model: str) -> str:
    """Return a Hub id whole, but a local folder by name: its path is of no use to a reader."""
    is_hub_id = _HUB_ID.fullmatch(model) and not Path(model).is_dir()
    return model if is_hub_id else short_name(model)


def controls_of(result: xr.Dataset) -> list[str]:
    """Return the controls measured, whether they have their own dimension or are conditions."""
    if is_result_of(result, "reasoning"):
        return []
    if "control" in result.dims:
        return result["control"].values.tolist()
    conditions = result["condition"].values.tolist() if "condition" in result.dims else []
    return [name for name in conditions if name not in ("plain", "filled", "arm")]


def experiment_rows(results: Results) -> list[tuple[str, str]]:
    """Return a row for each experiment that lists its analyses, if there are several."""
    analyses: dict[Experiment, list[str]] = {}
    for name, result in results.items():
        analyses.setdefault(experiment_of(result), []).append(name)
    if len(analyses) == 1:
        return []
    return [
        (f"Experiment {at}", f"{experiment.describe()}\nAnalyses: {', '.join(names)}")
        for at, (experiment, names) in enumerate(analyses.items(), 1)
    ]


def merged_rows(
    rows_by_result: Mapping[str, Mapping[str, str]], extra: Mapping[str, object]
) -> list[tuple[str, str]]:
    """Join the results' rows, and add `extra`. Where results differ, each one's value is given."""
    by_label: dict[str, dict[str, str]] = {}
    for name, rows in rows_by_result.items():
        for label, value in rows.items():
            by_label.setdefault(label, {})[name] = value
    merged = {label: _merge(values) for label, values in by_label.items()}
    merged |= {_label(name): _text(value) for name, value in extra.items()}
    return list(merged.items())


def provenance_rows(
    result: xr.Dataset, unlisted: Collection[str] = (), labels: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Return a row for each of a result's attributes, and for what it was measured on.

    Args:
        result: Any result.
        unlisted: The attributes to leave out, such as those that a caption gives.
        labels: Labels for attributes whose names would not be understood.
    """
    rows, versions = {}, []
    has_generations = "max_new_tokens" in result.attrs
    skipped = {*_NEVER_LISTED, *unlisted, *(_OF_GENERATION if has_generations else ())}
    for name, value in result.attrs.items():
        if name in skipped:
            continue
        if name.endswith("_version"):
            versions.append(f"{name.removesuffix('_version')} {value}")
        else:
            rows[(labels or {}).get(name, _label(name))] = _text(value)
    if "prompt" in result.dims:
        rows["Prompts"] = f"{result.sizes['prompt']:,}"
    if "layer" in result.dims:
        rows["Layers measured"] = ranges(result["layer"].values.tolist())
    if controls := controls_of(result):
        rows["Controls"] = _text([condition_label(name) for name in controls])
    if has_generations:
        rows["Generation"] = _decoding(result.attrs)
    if versions:
        rows["Versions"] = _text(versions)
    return rows


def _decoding(attrs: Mapping[str, object]) -> str:
    sampled = "{n_samples} sampled at temperature {temperature}, top-p {top_p}, seed {seed}"
    method = sampled.format_map(attrs) if attrs.get("temperature") else "greedy"
    return f"{method}, up to {attrs['max_new_tokens']} tokens"


def _merge(values: dict[str, str]) -> str:
    sharing: dict[str, list[str]] = {}
    for analysis, value in values.items():
        sharing.setdefault(value, []).append(analysis)
    if len(sharing) == 1:
        return next(iter(sharing))
    return "\n".join(f"{', '.join(names)}: {value}" for value, names in sharing.items())


def _label(name: str) -> str:
    return _LABELS.get(name, name[:1].upper() + name[1:].replace("_", " "))


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        value = ", ".join(map(str, value))
    return "none" if value is None or str(value) == "" else str(value)
