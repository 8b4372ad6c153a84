"""The findings of a result that no subject covers, such as a user's own, from its attributes."""

from collections.abc import Collection
from dataclasses import replace

import xarray as xr

from sinklens.results.experiment import experiment_of
from sinklens.results.findings.attention import head_name
from sinklens.results.findings.finding import Control, Estimate, Finding, Unit
from sinklens.results.lookup import is_users
from sinklens.results.means import changes, estimate, highest, is_defined, overall
from sinklens.results.wording import condition_label

_PAIRED = {"prompt", "condition"}
_PER_HEAD = {"layer", "head"}
SHAPES = (
    *(_PAIRED, {*_PAIRED, "layer"}, _PAIRED | _PER_HEAD),
    *({"prompt"}, {"prompt", "layer"}, {"prompt", *_PER_HEAD}),
    _PER_HEAD,
)
HEAD_SHAPES = [_PER_HEAD | further for further in (set(), {"prompt"}, {"condition"}, _PAIRED)]
_MOST_IN_HEADLINE = 2


def described(result: xr.Dataset, shapes: Collection[set[str]] = SHAPES) -> list[str]:
    """Return the variables to show, of those whose dimensions are among `shapes`.

    They are those that have a caption or are compared. If there are none, they are the summary's.
    """
    return [name for name in _meant_to_show(result) if set(result[name].dims) in shapes]


def _meant_to_show(result: xr.Dataset) -> list[str]:
    numbers = {
        str(name): values.attrs
        for name, values in result.data_vars.items()
        if values.dtype.kind in "biuf"
    }
    chosen = [name for name, attrs in numbers.items() if attrs.keys() & {"caption", "compared"}]
    return chosen or [name for name, attrs in numbers.items() if attrs.get("summary") != "no"]


def measured(result: xr.Dataset) -> list[str]:
    """Return the variables to show that have a value."""
    return [name for name in described(result) if is_defined(result, name)]


def left_out(result: xr.Dataset) -> dict[str, str]:
    """Return the reason for each variable that gets no figure and no number."""
    reasons, drawn = {}, described(result)
    for name in _meant_to_show(result):
        if name not in drawn:
            dims = ", ".join(map(str, result[name].dims)) or "nothing"
            reasons[name] = (
                f"{name} is not drawn, since it is measured over {dims}. Give it by prompt, with "
                "any of condition, layer, or layer and head; or by layer and head alone."
            )
        elif result[name].isnull().all():
            reasons[name] = f"{name} has no value: it is NaN throughout."
    return reasons


def has_changes(result: xr.Dataset) -> bool:
    return "plain" in result["condition"].values and result.sizes["condition"] > 1


def described_findings(result: xr.Dataset, evidence: str) -> list[Finding]:
    """Return the findings of each variable. The first of the first two are headlines."""

    def blank(name: str) -> Finding:
        # A user's analysis may have the name of a built-in one.
        owner = "own " if is_users(result) else ""
        return Finding(
            key=f"{owner}{result.attrs['analysis']}: {name}",
            question=f"What is {result[name].attrs.get('long_name', name.replace('_', ' '))}?",
            experiment=experiment_of(result),
            evidence=evidence,
        )

    found = []
    for at, name in enumerate(measured(result)):
        first, *others = _of_variable(result, name, blank(name))
        found += [replace(first, is_headline=at < _MOST_IN_HEADLINE), *others]
    if is_users(result):
        found += [replace(blank(name), note=reason) for name, reason in left_out(result).items()]
    return found


def _of_variable(result: xr.Dataset, name: str, blank: Finding) -> list[Finding]:
    """Return a variable's paired change and its mean, or else its highest head."""
    values = result[name]
    title = values.attrs.get("long_name", name.replace("_", " "))
    units = f" in {values.attrs['units']}" if values.attrs.get("units") else ""
    if "condition" not in values.dims and "head" in values.dims:
        top = highest(estimate(result, name))
        measure = f"the highest head's value{units}"
        where = f"That is {head_name(top)}."
        count = int(top["n_prompts"]) if "prompt" in values.dims else 0
        return [replace(blank, measure=measure, estimate=Estimate.of(top), count=count, note=where)]
    over = " and ".join(f"{dim}s" for dim in ("layer", "head") if dim in values.dims)
    how = f"{units} over {over}" if over else units
    level = _estimated(replace(blank, measure=f"the mean{how}"), overall(result, name))
    if "condition" not in values.dims or not has_changes(result):
        return [level]
    change = replace(
        blank,
        key=f"{blank.key}, change",
        question=f"How does {title} change?",
        measure=f"the mean paired change from the plain run{how}",
        unit=Unit.CHANGE,
    )
    change = _estimated(change, changes(result, name, over=("layer", "head")))
    return [change, level] if change.estimate.is_measured else [level]


def _estimated(finding: Finding, means: xr.Dataset) -> Finding:
    """Return the finding with the first condition's mean, and the others' as its controls."""
    if "condition" in means.dims:
        conditions = means["mean"].dropna("condition")["condition"].values.tolist()
        if not conditions:
            return finding
        first, *others = conditions
        controls = tuple(
            Control(condition_label(name), Estimate.of(means.sel(condition=name)))
            for name in others
        )
        measure = f"for {condition_label(first)}, {finding.measure}"
        finding = replace(finding, measure=measure, controls=controls)
        means = means.sel(condition=first)
    return replace(finding, estimate=Estimate.of(means), count=int(means["n_prompts"]))
