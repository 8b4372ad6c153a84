"""The data of every head's page, packed to fit. assets/head.js shows one head at a time."""

import base64
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, zip_longest
from typing import Any

import plotly.graph_objects as go
from markupsafe import Markup

from sinklens.report import style
from sinklens.report.blocks import Options, Results, results_of
from sinklens.report.head.examples import examples_of
from sinklens.report.head.facts import Facts, Head, facts_of, mappings_of
from sinklens.report.heads import ranked_heads
from sinklens.report.rendering import figure_spec, render
from sinklens.results.statistics import pooled

_N_FAVOURED = 24  # heads that get every example before the rest get their first
_EFFECTS = (("attention", "filler_mass"), ("displacement", "relative_norm"))


def head_pages(results: Results, options: Options, budget: int) -> Markup:
    """The view that shows any head, with about `budget` bytes of data at most."""
    if not (facts := facts_of(results)):
        return Markup()
    heads, examples = _by_effect(results, options, facts), examples_of(results)
    labels = {prompt: _pack(example.labels()) for prompt, example in examples.items()}
    by_layer = _pack_layers(facts)
    budget -= _size(labels) + _size(by_layer)

    in_census = _measured(results, "census", "salience")
    typed = [head for head in heads if head in in_census]
    tables = ((_key(*head), vars(mappings_of(results["census"], *head))) for head in typed)
    mappings = _within(budget // 3 if examples else budget, tables)

    on_prompts = set[Head]().union(*(_measured(results, *effect) for effect in _EFFECTS))
    drawable = [head for head in heads if head in on_prompts]
    wanted = [(head, prompt) for head in drawable[:_N_FAVOURED] for prompt in examples]
    wanted += [(head, prompt) for prompt in examples for head in drawable[_N_FAVOURED:]]
    numbers = ((_key(*head, prompt), examples[prompt].numbers(*head)) for head, prompt in wanted)
    drawings = _within(budget - _size(mappings), numbers)

    looks = figure_spec(style.styled(go.Figure(), height=340))["layout"]["template"]
    data = {
        "first": {"layer": heads[0][0], "head": heads[0][1], "prompt": next(iter(examples), "")},
        "layers": sorted({layer for layer, _ in heads}),
        "heads": sorted({head for _, head in heads}),
        "run": sorted({layer for name, _ in _EFFECTS for layer in _layers(results, name)}),
        "drawable": sorted({layer for layer, _ in drawable}),
        "census": sorted({layer for layer, _ in typed}),
        "examples": labels,
        "facts": by_layer,
        "mappings": mappings,
        "drawings": drawings,
        "template": looks,
    }
    return render(
        "head.html",
        data=data,
        has_patterns=any(example.patterns for example in examples.values()),
        skip_first_token=options.skip_first_token,
        reach=_reach(list(examples), len(drawings), len(wanted)),
    )


def _pack(value: object) -> str:
    """JSON, deflated, in base64."""
    text = json.dumps(value, separators=(",", ":"), allow_nan=False, ensure_ascii=False)
    return base64.b64encode(zlib.compress(text.encode(errors="replace"))).decode()


def _by_effect(results: Results, options: Options, facts: dict[Head, Facts]) -> list[Head]:
    """The heads named, then by turns those that lead each measure of the filler's effect."""
    rankings = [
        ranked_heads(results[analysis], variable)
        for analysis, variable in _EFFECTS
        if analysis in results
    ]
    for patching in results_of(results, "patching"):
        sizes = abs(pooled(patching, "projection", n_resamples=1)["mean"])
        rankings.append(ranked_heads(sizes.expand_dims("prompt").to_dataset(), "mean"))
    if "relations" in results:
        best = results["relations"]["score"].fillna(0).max("relation").expand_dims("prompt")
        rankings.append(ranked_heads(best.to_dataset(), "score"))
    named = [(layer, head) for layer, head in options.heads or ()]
    by_turns = chain.from_iterable(zip_longest(*rankings))
    return [head for head in dict.fromkeys([*named, *by_turns, *facts]) if head in facts]


def _pack_layers(facts: dict[Head, Facts]) -> dict[int, str]:
    """A layer's heads are packed together, since they repeat each other's words."""
    layers: dict[int, dict[int, Any]] = defaultdict(dict)
    for (layer, head), own in facts.items():
        about = " ".join(f"{phrase}." for phrase in own.about)
        layers[layer][head] = {"about": about, "tables": [vars(table) for table in own.tables]}
    return {layer: _pack(heads) for layer, heads in layers.items()}


def _within(budget: int, items: Iterable[tuple[str, object]]) -> dict[str, str]:
    """The first items, packed, as far as they fit."""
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


def _layers(results: Results, analysis: str) -> list[int]:
    return results[analysis]["layer"].values.tolist() if analysis in results else []


def _measured(results: Results, analysis: str, variable: str) -> set[Head]:
    """The heads with a value. A layer that has no attention has NaN throughout."""
    if analysis not in results:
        return set()
    values = results[analysis][variable]
    counts = values.count([name for name in values.dims if name not in ("layer", "head")])
    series = counts.transpose("layer", "head").to_series()
    return set(series.index[series > 0])


def _key(*numbers: int) -> str:
    return ".".join(map(str, numbers))


def _size(packed: dict[Any, str]) -> int:
    return sum(len(f'"{key}":"",') + len(text) for key, text in packed.items())
