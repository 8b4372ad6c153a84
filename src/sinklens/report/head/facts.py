"""The tables of a head's page: its numbers in every result, as text."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from sinklens.report.blocks import Results, Table
from sinklens.report.estimates import condition_label, count, number, percent, quote, signed
from sinklens.report.settings import controls_of
from sinklens.report.topics import patches as wording
from sinklens.report.viewer.tokens import PART, visible
from sinklens.results.head_kinds import KINDS, LEAST_SCORE
from sinklens.results.statistics import pooled

Head = tuple[int, int]

_N_RELATIONS = 5
_EFFECTS: list[tuple[str, str, str, Callable[[float], str]]] = [
    ("attention", "filler_mass", "Attention on the filler", percent),
    ("attention", "js_divergence", "JS divergence outside the filler (bits)", number),
    ("displacement", "relative_norm", "Displacement, over the output's size", percent),
    ("displacement", "affine_error", "Affine error, over the displacement", percent),
]
_FEATURES = {
    "copy": "First targets that copy their source",
    "alike_spelling": "Targets that begin as their source does",
    "grammar": "Mappings that follow a rule of grammar",
    "related_first": "First targets close in meaning to their source",
    "related_targets": "Targets close in meaning to their source",
    "alike_targets": "Mean cosine between a source's targets",
    "commonest_target": "Mappings that hold the commonest target",
    "shared_targets": "Pairs of mappings that share a target",
    "word_sources": "Sources that are whole words",
    "function_sources": "Sources among the 100 commonest English words",
}
_PATCH_MEASURES = ("recovery", "projection", "exact_recovery", "exact_projection")
_MEANS = "Means over prompts, with 95% intervals."
_RANKS = "Rank 1 is the head furthest from 0."


@dataclass
class Facts:
    about: list[str] = field(default_factory=list)
    """A few phrases that sum the head up."""
    tables: list[Table] = field(default_factory=list)


def facts_of(results: Results) -> dict[Head, Facts]:
    """For every head that any result has."""
    facts: dict[Head, Facts] = defaultdict(Facts)
    for result in results.values():
        if {"layer", "head"} <= set(result.dims):
            facts.update({head: Facts() for head, _ in _cells(result)})
    _add_effects(facts, results)
    for result in results.values():
        if result.attrs["analysis"] in ("patching", "hiding"):
            _add_patch(facts, result)
        elif result.attrs["analysis"] == "head_scores":
            _add_scores(facts, result)
        else:
            for variable in _described(result):
                _add_described(facts, result, variable)
    if "relations" in results:
        _add_relations(facts, results["relations"])
    if "census" in results:
        _add_types(facts, results["census"])
    if "responses" in results:
        for head, kind in _values(results["responses"]["response_type"]):
            facts[head].about += [f"Response to the filler: {kind}"] if kind else []
    return dict(facts)


def mappings_of(census: xr.Dataset, layer: int, head: int) -> Table:
    own = census.sel(layer=layer, head=head).transpose("mapping", ...)
    columns = (own[name].values for name in ("salient_source", "salient_target", "salience"))
    rows = [
        [*visible([source, *targets]), f"{salience:.3f}"]
        for source, targets, salience in zip(*columns, strict=True)
    ]
    caption = (
        "The tokens that the head amplifies most, by the factor under Salience, each with the "
        "tokens that it promotes most. A space shows as · and a new line as ↵."
    )
    if any(PART in cell for row in rows for cell in row):
        caption += f" {PART} is part of a character, whose bytes this run did not store."
    targets = [f"Target {rank + 1}" for rank in range(own.sizes["rank"])]
    return Table("Tokens behind its type", caption, ["Source", *targets, "Salience"], rows)


def _add_effects(facts: dict[Head, Facts], results: Results) -> None:
    effects = [effect for effect in _EFFECTS if effect[0] in results]
    controls = list(dict.fromkeys(x for name, *_ in effects for x in controls_of(results[name])))
    rows = defaultdict(list)
    for analysis, variable, label, form in effects:
        under = _under_controls(results[analysis], variable, controls)
        for head, value, rank in _ranked(results[analysis], variable, form):
            others = [form(mean) if np.isfinite(mean) else "–" for mean in under[head]]
            rows[head].append([label, value, rank, *others])
            if variable in ("filler_mass", "relative_norm"):
                facts[head].about.append(f"{label}: {value}, rank {rank}")
    columns = [*_columns("Mean"), *(f"Control: {condition_label(name)}" for name in controls)]
    for head, own in rows.items():
        facts[head].tables.append(Table("The filler's effect", f"{_MEANS} {_RANKS}", columns, own))


def _under_controls(result: xr.Dataset, variable: str, controls: list[str]) -> dict[Head, Any]:
    """Each head's mean under each of `controls`, or NaN where that was not measured."""
    if f"control_{variable}" not in result:
        return defaultdict(lambda: np.full(len(controls), np.nan))
    means = pooled(result, f"control_{variable}", n_resamples=1)["mean"]
    return dict(_values(means.reindex(control=controls)))


def _described(result: xr.Dataset) -> list[str]:
    """The variables that have a caption, and a number per head for any prompt and condition."""
    return [
        str(name)
        for name, variable in result.data_vars.items()
        if "caption" in variable.attrs
        and variable.dtype.kind in "biuf"
        and set(variable.dims) - {"prompt", "condition"} == {"layer", "head"}
    ]


def _add_described(facts: dict[Head, Facts], result: xr.Dataset, variable: str) -> None:
    values, title = result[variable], variable.replace("_", " ")
    lines: list[tuple[str, xr.Dataset, Callable[[float], str]]] = [(title, result, number)]
    if "condition" in values.dims:
        runs = {name: result.sel(condition=name, drop=True) for name in values["condition"].values}
        lines = [(condition_label(str(name)), run, number) for name, run in runs.items()]
        # A ratio of sums has no difference per prompt.
        if {"plain", "filled"} <= set(runs) and "pooled_by" not in values.attrs:
            plain, filled = (runs[name][[variable]].astype(float) for name in ("plain", "filled"))
            lines.append(("change with the filler", filled - plain, signed))
    rows = defaultdict(list)
    for label, run, form in lines:
        for head, value, rank in _ranked(run, variable, form):
            rows[head].append([label, value, rank])
    means = f" {_MEANS}" if "prompt" in values.dims else ""
    caption = f"{values.attrs['caption']}{means} {_RANKS}"
    for head, own in rows.items():
        facts[head].tables.append(Table(title, caption, _columns("Value"), own))


def _add_scores(facts: dict[Head, Facts], scores: xr.Dataset) -> None:
    rows = defaultdict(list)
    for name in _described(scores):
        for head, value, rank in _ranked(scores, name, number):
            rows[head].append([scores[name].attrs["long_name"].capitalize(), value, rank])
            if name in KINDS and scores[name].sel(layer=head[0], head=head[1]) >= LEAST_SCORE:
                facts[head].about.append(f"{rows[head][-1][0]}: {value}, rank {rank}")
    caption = f"Scores are read on repeated random tokens, and the rest on plain prompts. {_RANKS}"
    for head, own in rows.items():
        facts[head].tables.append(Table("Head scores", caption, _columns("Value"), own))


def _add_patch(facts: dict[Head, Facts], patching: xr.Dataset) -> None:
    rows = defaultdict(list)
    for variable in (name for name in _PATCH_MEASURES if name in patching):
        for head, value, rank in _ranked(patching, variable, number):
            rows[head].append([wording.measure_name(patching, variable), value, rank])
    title = f"Patching: {wording.label(patching)}"
    n_prompts = patching.sizes["prompt"]
    pooling = count(n_prompts, "prompt") + ", with 95% intervals" * (n_prompts > 1)
    caption = f"0 is no change and 1 gives the source run's output. From {pooling}."
    for head, own in rows.items():
        facts[head].tables.append(Table(title, caption, _columns("Effect"), own))


def _add_types(facts: dict[Head, Facts], census: xr.Dataset) -> None:
    names = [f"Score as {name}" for name in census["type"].values]
    names += [_FEATURES.get(name, name) for name in map(str, census["feature"].values)]
    scores, evidence = dict(_values(census["type_score"])), dict(_values(census["evidence"]))
    ours = dict(_values(census["classifier_type"])) if "classifier_type" in census else {}
    confidence = dict(_values(census["confidence"])) if "confidence" in census else {}
    caption = "The classifier's score for each type, and the measures behind it, each from 0 to 1."
    for head, kind in _values(census["function_type"]):
        if not kind and np.isnan(evidence[head]).all():
            continue
        title = f"Type: {kind or 'not labelled'}" + (f" (classifier: {ours[head]})" if ours else "")
        if confidence and not ours:
            # Rounded down, so that no label of the classifier's reads as certain.
            title += f" (confidence {np.floor(100 * confidence[head]).clip(max=99):.0f}%)"
        values = [_decimal(value) for value in (*scores[head], *evidence[head])]
        rows = list(zip(names, values, strict=True))
        facts[head].about.append(title)
        facts[head].tables.append(Table(title, caption, ["Evidence", "Value"], rows))


def _add_relations(facts: dict[Head, Facts], relations: xr.Dataset) -> None:
    names, suppressions = relations["relation"].values, dict(_values(relations["suppression"]))
    caption = (
        "The share of a relation's pairs whose target the head promotes (score) or pushes down "
        f"(suppression). The {_N_RELATIONS} highest of each are listed, if above 0."
    )
    for head, scores in _values(relations["score"]):
        both = (scores, suppressions[head])
        best = [at for side in both for at in np.argsort(-side)[:_N_RELATIONS] if side[at] > 0]
        rows = [[names[at], *(_decimal(side[at]) for side in both)] for at in dict.fromkeys(best)]
        empty = [["none above 0" if np.isfinite(scores).any() else "not scored", "", ""]]
        columns = ["Relation", "Score", "Suppression"]
        facts[head].tables.append(Table("Relations", caption, columns, rows or empty))


def _ranked(
    result: xr.Dataset, variable: str, form: Callable[[float], str]
) -> Iterator[tuple[Head, str, str]]:
    """Each head that has a value, with its estimate and its rank in words."""
    if "prompt" not in result[variable].dims:
        result = result[variable].expand_dims("prompt").to_dataset()
    means = pooled(result, variable).to_dataframe(["layer", "head"]).dropna(subset="mean")
    ranks = means["mean"].abs().rank(ascending=False, method="min")
    for (head, row), rank in zip(means.iterrows(), ranks, strict=True):
        yield head, quote(row, form), f"{rank:,.0f} of {len(means):,}"


def _cells(result: xr.Dataset | xr.DataArray) -> Iterator[tuple[Head, tuple[int, int]]]:
    """Each head, with its row and column."""
    for row, layer in enumerate(result["layer"].values.tolist()):
        for column, head in enumerate(result["head"].values.tolist()):
            yield (layer, head), (row, column)


def _values(variable: xr.DataArray) -> Iterator[tuple[Head, Any]]:
    values = variable.transpose("layer", "head", ...).values
    return ((head, values[cell]) for head, cell in _cells(variable))


def _columns(value: str) -> list[str]:
    return ["Measure", value, "Rank"]


def _decimal(value: float | np.floating) -> str:
    return f"{value:.2f}" if np.isfinite(value) else "undefined"
