"""The rows of a report's settings table, and the model's name for a heading."""

import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

import xarray as xr

from sinklens.report.blocks import Results
from sinklens.report.estimates import CONTROL_LABELS
from sinklens.report.heads import list_numbers

_LABELS = {
    "n_layers": "Layers",
    "n_heads": "Heads per layer",
    "space": "Displacement space",
    "baseline": "Displacement baseline",
    "place": "Filler's place",
    "threshold": "Relation threshold",
    "redistribute_js": "Redistribute JS",
}
# A page can hold many patches, so what tells them apart is left to their captions.
_IN_CAPTIONS = {
    *("method", "site", "source", "destination", "donor", "layers_patched", "token_scope"),
    *("heads", "position_embedding", "ranked_by", "read_at", "n_ranking_prompts", "seed"),
}
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def short_name(model: str) -> str:
    """The last part of a Hub id or of a path. Windows's rules take either kind of slash."""
    return PureWindowsPath(model).name or model


def heading_name(model: str) -> str:
    """A Hub id whole, but only the name of a local folder: its path is of no use to a reader."""
    is_hub_id = _HUB_ID.fullmatch(model) and not Path(model).is_dir()
    return model if is_hub_id else short_name(model)


def settings_rows(results: Results, extra: Mapping[str, object]) -> list[tuple[str, str]]:
    """Every result's provenance, then `extra`. Where results differ, each one's value is given."""
    by_label: dict[str, dict[str, str]] = {}
    for analysis, result in results.items():
        for label, value in _describe(result).items():
            by_label.setdefault(label, {})[analysis] = value
    rows = {label: _merge(values) for label, values in by_label.items()}
    rows |= {_label(name): _text(value) for name, value in extra.items()}
    return list(rows.items())


def _describe(result: xr.Dataset) -> dict[str, str]:
    rows, versions = {}, []
    is_patch = "destination" in result.attrs
    for name, value in result.attrs.items():
        if name.endswith("_version"):
            versions.append(f"{name.removesuffix('_version')} {value}")
        elif name != "analysis" and not (is_patch and name in _IN_CAPTIONS):
            rows[_label(name)] = _text(value)
    if "prompt" in result.dims and not is_patch:
        rows["Prompts"] = f"{result.sizes['prompt']:,}"
    if "layer" in result.dims and not is_patch:
        rows["Layers measured"] = list_numbers(result["layer"].values.tolist())
    if "read_at" in result.attrs:
        rows["Patches"] = f"read at the {result.attrs['read_at']}; captions give their own prompts"
    if "control" in result.dims:
        rows["Controls"] = _text(
            [CONTROL_LABELS.get(n, n) for n in result["control"].values.tolist()]
        )
    if versions:
        rows["Versions"] = _text(versions)
    return rows


def _merge(values: dict[str, str]) -> str:
    if len(set(values.values())) == 1:
        return next(iter(values.values()))
    return "\n".join(f"{analysis}: {value}" for analysis, value in values.items())


def _label(name: str) -> str:
    return _LABELS.get(name, name[:1].upper() + name[1:].replace("_", " "))


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        value = ", ".join(map(str, value))
    return "none" if value is None or str(value) == "" else str(value)
