"""The data of every head's page, packed to fit. assets/head.js shows one head at a time."""

import base64
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import plotly.graph_objects as go
from markupsafe import Markup

from sinklens.report import style
from sinklens.report.blocks import Options, Table
from sinklens.report.cells import csv_rows, text_of
from sinklens.report.head.facts import MEANS, RANKS, head_values, heads_of, measured_heads, ranked
from sinklens.report.heads import ranked_heads
from sinklens.report.rendering import figure_spec, render
from sinklens.report.sections import topics_for
from sinklens.report.settings import controls_of
from sinklens.report.topic import Head, HeadFact, HeadFigure, HeadMeasure
from sinklens.results.controls import by_condition
from sinklens.results.lookup import Results
from sinklens.results.statistics import pooled
from sinklens.results.wording import MISSING, condition_label

_N_FAVOURED = 24  # heads that get every example before the rest get their first


@dataclass
class Facts:
    """What the page of one head says in words and tables."""

    about: list[str] = field(default_factory=list)
    """A few phrases that sum the head up."""
    tables: list[Table] = field(default_factory=list)


def head_pages(results: Results, options: Options, budget: int) -> Markup:
    """Return the view that shows any head, with about `budget` bytes of data at most."""
    if not (facts := facts_of(results)):
        return Markup()
    topics, heads = topics_for(results), _by_effect(results, options, facts)
    examples: dict[int, list[HeadFigure]] = defaultdict(list)
    for topic in topics:
        for figure in topic.head_figures(results):
            examples[figure.prompt].append(figure)
    labels = {
        prompt: _pack({figure.name: figure.labels for figure in figures})
        for prompt, figures in examples.items()
    }
    by_layer = _pack_layers(facts, with_csv=True)
    if _size(by_layer) > budget:
        # CSV rows double the tables' size, which a model of many thousand heads cannot afford.
        by_layer = _pack_layers(facts, with_csv=False)
    budget -= _size(labels) + _size(by_layer)

    evidence = {head: make for topic in topics for head, make in topic.head_evidence(results)}
    tables = ((_key(*head), _table_data(evidence[head]())) for head in heads if head in evidence)
    packed_evidence = _within(budget // 3 if examples else budget, tables)

    leading = [
        results[measure.analysis][measure.variable]
        for measure in _measures(results)
        if measure.leading
    ]
    measured = {head for values in leading for head in measured_heads(values)}
    drawable = [head for head in heads if head in measured]
    wanted = [(head, prompt) for head in drawable[:_N_FAVOURED] for prompt in examples]
    wanted += [(head, prompt) for prompt in examples for head in drawable[_N_FAVOURED:]]
    numbers = ((_key(*head, prompt), _numbers(examples[prompt], head)) for head, prompt in wanted)
    drawings = _within(budget - _size(packed_evidence), numbers)

    looks = figure_spec(style.styled(go.Figure(), height=340))["layout"]["template"]
    data = {
        "first": {"layer": heads[0][0], "head": heads[0][1], "prompt": next(iter(examples), "")},
        "layers": sorted({layer for layer, _ in heads}),
        "heads": sorted({head for _, head in heads}),
        "run": sorted({layer for values in leading for layer in values["layer"].values.tolist()}),
        "drawable": sorted({layer for layer, _ in drawable}),
        "withEvidence": sorted({layer for layer, _ in evidence}),
        "examples": labels,
        "facts": by_layer,
        "mappings": packed_evidence,
        "drawings": drawings,
        "template": looks,
    }
    return render(
        "head.html",
        data=data,
        has_patterns=any(figure.name == "pattern" for figure in chain(*examples.values())),
        has_figures=bool(examples),
        skip_first_token=options.skip_first_token,
        reach=_reach(list(examples), len(drawings), len(wanted)),
    )


def facts_of(results: Results) -> dict[Head, Facts]:
    """Gather what the topics say of every head that any result has."""
    by_head = [result for result in results.values() if {"layer", "head"} <= set(result.dims)]
    facts = defaultdict(Facts, {head: Facts() for result in by_head for head in heads_of(result)})
    from_topics = (topic.head_facts(results) for topic in topics_for(results))
    for fact in chain(_effects(results), *from_topics):
        if fact.table:
            facts[fact.head].tables.append(fact.table)
        if fact.about:
            facts[fact.head].about.append(fact.about)
    return dict(facts)


def _measures(results: Results) -> list[HeadMeasure]:
    measures = (measure for topic in topics_for(results) for measure in topic.head_measures)
    return [measure for measure in measures if measure.variable in results[measure.analysis]]


def _effects(results: Results) -> Iterator[HeadFact]:
    """Yield the table of the filler's effect on each head, beside that of the controls."""
    measures = _measures(results)
    controls = list(
        dict.fromkeys(
            name for measure in measures for name in controls_of(results[measure.analysis])
        )
    )
    rows = defaultdict(list)
    for measure in measures:
        result, form = results[measure.analysis], measure.form
        values = by_condition(result, measure.variable).to_dataset(name=measure.variable)
        means = pooled(values, measure.variable)["mean"]
        under_controls = head_values(means.reindex(condition=controls))
        for head, value, rank in ranked(result, measure.variable, form):
            others = [form(mean) if np.isfinite(mean) else MISSING for mean in under_controls[head]]
            rows[head].append([measure.title, value, rank, *others])
            if measure.leading:
                about = f"{measure.title}: {value}, rank {rank}"
                # Most of a displacement can come from the shift in position.
                if measure.analysis == "displacement" and "position" in controls_of(result):
                    shifted = others[controls.index("position")]
                    about += f", against {shifted} for the position shift alone"
                yield HeadFact(head, about=about)
    columns = ["Measure", "Mean", "Rank"]
    columns += [f"Control: {condition_label(name)}" for name in controls]
    for head, head_rows in rows.items():
        yield HeadFact(head, Table("The filler's effect", f"{MEANS} {RANKS}", columns, head_rows))


def _numbers(figures: list[HeadFigure], head: Head) -> dict[str, Any]:
    numbers = {figure.name: figure.numbers(*head) for figure in figures}
    return {name: drawn for name, drawn in numbers.items() if drawn is not None}


def _table_data(table: Table, with_csv: bool = True) -> dict[str, Any]:
    """Return a table as head.js takes it: the text of its cells, and the rows of its CSV file."""
    texts = [list(map(text_of, row)) for row in table.rows]
    csv = csv_rows(table.columns, table.rows) if with_csv else None
    return vars(table) | {"rows": texts, "csv": csv}


def _pack(value: object) -> str:
    """Return the value as JSON, deflated, in base64."""
    text = json.dumps(value, separators=(",", ":"), allow_nan=False, ensure_ascii=False)
    return base64.b64encode(zlib.compress(text.encode(errors="replace"))).decode()


def _by_effect(results: Results, options: Options, facts: dict[Head, Facts]) -> list[Head]:
    """Return the heads named, then by turns those that lead each measure of the effect."""
    leading = [measure for measure in _measures(results) if measure.leading]
    rankings = [ranked_heads(results[measure.analysis], measure.variable) for measure in leading]
    for topic in topics_for(results):
        rankings += topic.head_rankings(results)
    named = [(layer, head) for layer, head in options.heads or ()]
    by_turns = chain.from_iterable(zip_longest(*rankings))
    return [head for head in dict.fromkeys([*named, *by_turns, *facts]) if head in facts]


def _pack_layers(facts: dict[Head, Facts], with_csv: bool) -> dict[int, str]:
    """Pack a layer's heads together, since they repeat each other's words."""
    layers: dict[int, dict[int, Any]] = defaultdict(dict)
    for (layer, head), said in facts.items():
        about = " ".join(f"{phrase}." for phrase in said.about)
        tables = [_table_data(table, with_csv) for table in said.tables]
        layers[layer][head] = {"about": about, "tables": tables}
    return {layer: _pack(heads) for layer, heads in layers.items()}


def _within(budget: int, items: Iterable[tuple[str, object]]) -> dict[str, str]:
    """Return as many of the first items, packed, as fit the budget."""
    packed = {}
    for key, value in items:
        text = _pack(value)
        if (budget := budget - _size({key: text})) < 0:
            break
        packed[key] = text
    return packed


def _reach(prompts: list[int], n_kept: int, n_wanted: int) -> str:
    if not prompts:
        return "Layers and heads count from 0."
    stored = (
        "Layers and heads count from 0. The figures show one prompt, and the run stored them for "
        f"its examples only (prompt {', '.join(map(str, prompts))}). The tables pool the prompts."
    )
    if n_kept == n_wanted:
        return stored
    return (
        f"{stored} To stay small, this file has {n_kept:,} of the {n_wanted:,} sets of figures: "
        "first those of the heads named, then of those that the filler affects most."
    )


def _key(*numbers: int) -> str:
    return ".".join(map(str, numbers))


def _size(packed: dict[Any, str]) -> int:
    return sum(len(f'"{key}":"",') + len(text) for key, text in packed.items())
