"""What the figures of a head's page are drawn from, for each example prompt."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from sinklens.report.blocks import Results
from sinklens.report.style import CONDITION_LABELS
from sinklens.report.viewer.patterns import Patterns, stored_patterns
from sinklens.report.viewer.tokens import visible

_RUNS = list(CONDITION_LABELS)


@dataclass
class Example:
    """One prompt's part of each result that kept it."""

    profile: xr.Dataset | None = None
    plane: xr.Dataset | None = None
    patterns: Patterns | None = None

    def labels(self) -> dict[str, Any]:
        """What all heads share: the tokens, the filler's place and the runs' names."""
        names, shared = list(CONDITION_LABELS.values()), dict[str, Any]()
        if self.profile is not None:
            shared["profile"] = {
                "labels": names,
                "tokens": [visible(run) for run in self.profile["token"].values],
                "filler": [int(self.profile[f"filler_{end}"]) for end in ("start", "stop")],
            }
        if self.plane is not None:
            if self.plane.attrs["baseline"] == "position":
                names = ["meaningless tokens hidden, positions kept", names[1]]
            shared["plane"] = {"labels": names, "tokens": visible(self.plane["query_token"].values)}
        if self.patterns:
            shared["pattern"] = self.patterns.runs()
        return shared

    def numbers(self, layer: int, head: int) -> dict[str, Any]:
        """One head's curves, points and weights; nothing if it was not measured."""
        drawn: dict[str, Any] = {}
        if (own := _head_of(self.profile, "profile", layer, head)) is not None:
            drawn["profile"] = [_short(run[np.isfinite(run)]) for run in own["profile"].values]
            if self.patterns:
                drawn["pattern"] = self.patterns.steps(layer, head)
        if (own := _head_of(self.plane, "plane", layer, head)) is not None:
            points = own["plane"].transpose("condition", "query", "component").values
            shares = own["explained_variance"].values.tolist()
            drawn["plane"] = {
                "points": _short(points[:, np.isfinite(points).all((0, 2))]),
                "variance": [share if np.isfinite(share) else None for share in shares],
            }
        return drawn


def examples_of(results: Results) -> dict[int, Example]:
    """By prompt label."""
    examples: dict[int, Example] = defaultdict(Example)
    for analysis, names in {
        "attention": ["profile", "token", "filler_start", "filler_stop"],
        "displacement": ["plane", "explained_variance", "query_token"],
    }.items():
        result = results.get(analysis)
        if result is None or names[0] not in result:
            continue
        for at, label in enumerate(result["example"].values.tolist()):
            if label in result["prompt"].values:
                part = result[names].isel(example=at).sel(condition=_RUNS)
                setattr(examples[label], names[0], part.transpose("condition", ...))
    if "attention" in results:
        for label, patterns in stored_patterns(results["attention"]).items():
            examples[label].patterns = patterns
    return dict(examples)


def _head_of(result: xr.Dataset | None, variable: str, layer: int, head: int) -> xr.Dataset | None:
    if result is None or layer not in result["layer"].values or head not in result["head"].values:
        return None
    own = result.sel(layer=layer, head=head)
    return own if np.isfinite(own[variable].values).any() else None


def _short(values: np.ndarray) -> list[Any]:
    """With four significant digits, which is what makes the page small."""
    rounded = [float(f"{value:.4g}") for value in values.ravel().tolist()]
    return np.reshape(rounded, values.shape).tolist()
