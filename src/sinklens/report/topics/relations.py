"""Relation scores: which heads map a relation's sources to its targets, by their weights."""

import textwrap
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from sinklens.errors import SinklensError, check_choice
from sinklens.report import style
from sinklens.report.blocks import Block, Chart, Options, Table
from sinklens.report.cells import HeadsCell
from sinklens.report.charts import layer_head_map
from sinklens.report.head.facts import head_values
from sinklens.report.heads import ranked_heads
from sinklens.report.settings import provenance_rows
from sinklens.report.topic import Head, HeadFact, Topic
from sinklens.results.lookup import Results
from sinklens.results.wording import number

_LISTED_PER_HEAD = 5
NOT_SCORED = "not scored"
_SCALES = {"score": "Blues", "suppression": "Oranges"}


def relation_scores(relations: xr.Dataset, variable: str = "score") -> go.Figure:
    """Map the highest "score" or "suppression" among each layer's heads, for each relation."""
    values = _values(relations, variable).transpose("relation", "layer", "head")
    # Stable, so that a category keeps its relations in the order given.
    order = np.argsort(relations["category"].values, kind="stable")
    values, categories = values[order], relations["category"].values[order]
    best = values.max("head")
    leaders = values["head"].values[values.fillna(-1).values.argmax(-1)].astype(str)
    leader_names = np.where(best > 0, np.char.add("head ", leaders), "no head")
    names = [str(name) for name in values["relation"].values]
    layers, threshold = values["layer"].values, relations.attrs["threshold"]
    figure = layer_head_map(
        best,
        f"Highest {variable} in the layer",
        ("relation", "layer"),
        **_colours(variable),
        y=list(range(len(names))),
        xgap=1,
        ygap=1,
        text=np.where((best >= threshold) & (best > 0), np.char.add("h", leaders), "").tolist(),
        texttemplate="%{text}",
        textfont={"size": 10},
        hovertext=[
            [
                f"{style.as_text(name)}<br>Layer {layer}, {head}"
                for layer, head in zip(layers, row, strict=True)
            ]
            for name, row in zip(names, leader_names, strict=True)
        ],
        hovertemplate="%{hovertext}: %{z:.2f}<extra></extra>",
        meta={
            "axes": {"x": "Layer", "y": "Relation"},
            "columns": {"Head": np.where(best > 0, leaders, "").tolist()},
        },
    )
    for row in np.flatnonzero(best.isnull().all("layer")):
        text = f"<i>{NOT_SCORED}: too few pairs</i>"
        figure.add_annotation(text=text, x=0.5, xref="paper", y=row, showarrow=False)
    for row in np.flatnonzero(categories[1:] != categories[:-1]):
        figure.add_hline(row + 0.5, line={"color": style.INK, "width": 1})
    rows = style.ticks(
        [f"{_short(name)} ({category})" for name, category in zip(names, categories, strict=True)]
    )
    figure.update_yaxes(rows, type="linear", title=None, autorange=False, range=rows["range"][::-1])
    figure.update_xaxes(title=f"Layer (h: its best head, where that reaches {threshold:g})")
    return figure.update_layout(height=max(240, 70 + 19 * len(names)))


def relation_map(relations: xr.Dataset, relation: str, variable: str = "score") -> go.Figure:
    """Map one relation's "score" or "suppression" in every head."""
    values = _values(relations, variable)
    check_choice("relation", relation, values["relation"].values.tolist())
    if relations["score"].sel(relation=relation).isnull().all():
        raise SinklensError(
            f"{relation!r} was {NOT_SCORED}: it has too few single-token pairs. Add pairs, or "
            "choose another relation."
        )
    label = f"{variable.capitalize()}: {_short(relation)}"
    return layer_head_map(values.sel(relation=relation), label, **_colours(variable))


def _values(relations: xr.Dataset, variable: str) -> xr.DataArray:
    check_choice("variable", variable, list(_SCALES))
    if variable not in relations:
        raise SinklensError(
            f"This result has no {variable!r} to draw. Pass the result of score_relations."
        )
    return relations[variable]


def _colours(variable: str) -> dict[str, Any]:
    return {"colorscale": _SCALES[variable], "zmin": 0, "zmax": 1}


def _short(name: str) -> str:
    lines = textwrap.wrap(name, 36) or [""]
    return lines[0] + ("…" if lines[1:] else "")


def _leader(values: xr.DataArray) -> list[object]:
    if values.isnull().all():
        return [NOT_SCORED, ""]
    peak = values.isel(values.argmax(...))
    head = HeadsCell([(int(peak["layer"]), int(peak["head"]))], short=True)
    return [number(float(peak)), head if peak > 0 else "no head"]


def _leaders(relations: xr.Dataset) -> Table:
    threshold, rows = relations.attrs["threshold"], []
    for at in range(relations.sizes["relation"]):
        one = relations.isel(relation=at)
        score = one["score"]
        n_heads = int((score >= threshold).sum()) if score.notnull().any() else ""
        about = [one[name].item() for name in ("relation", "category", "n_pairs", "k")]
        rows.append([*about, *_leader(score), n_heads, *_leader(one["suppression"])])
    columns = ["Relation", "Category", "Pairs", "k", "Best score", "Its head"]
    return Table(
        "The leading head of each relation",
        "Heads are written layer.head. Pairs counts those whose two words are single tokens in "
        f"this model; with too few, a relation is {NOT_SCORED}, which does not mean 0.",
        [*columns, f"Heads ≥ {threshold:g}", "Best suppression", "Its head"],
        rows,
    )


def _blocks(results: Results, options: Options) -> list[Block]:
    relations = results["relations"]
    reading = (
        "A cell shows the layer's best head, and holds that head's number where it reaches "
        f"{relations.attrs['threshold']:g}. sinklens.figures.relation_map shows every head."
    )
    return [
        Chart(
            "Relation scores",
            "The share of a relation's (source, target) pairs for which a head, given the source, "
            f"puts the target among its top k tokens; read from the weights alone. {reading}",
            relation_scores(relations),
        ),
        Chart(
            "Relation suppression",
            "The same for the k tokens that a head pushes down most: a dark cell is a head that "
            f"works against the relation. {reading}",
            relation_scores(relations, "suppression"),
        ),
        _leaders(relations),
    ]


def _head_facts(results: Results) -> Iterator[HeadFact]:
    relations = results["relations"]
    names, suppressions = relations["relation"].values, head_values(relations["suppression"])
    caption = (
        "The share of a relation's pairs whose target the head promotes (score) or pushes down "
        f"(suppression). The {_LISTED_PER_HEAD} highest of each are listed, if above 0."
    )
    for head, scores in head_values(relations["score"]).items():
        both = (scores, suppressions[head])
        best = [at for side in both for at in np.argsort(-side)[:_LISTED_PER_HEAD] if side[at] > 0]
        rows = [[names[at], *(number(side[at]) for side in both)] for at in dict.fromkeys(best)]
        empty = [["none above 0" if np.isfinite(scores).any() else "not scored", "", ""]]
        columns = ["Relation", "Score", "Suppression"]
        yield HeadFact(head, Table("Relations", caption, columns, rows or empty))


def _head_rankings(results: Results) -> list[list[Head]]:
    best = results["relations"]["score"].fillna(0).max("relation").expand_dims("prompt")
    return [ranked_heads(best.to_dataset(), "score")]


RELATIONS = Topic(
    "Relations",
    ("relations",),
    _blocks,
    order=120,
    head_facts=_head_facts,
    head_rankings=_head_rankings,
    settings=partial(provenance_rows, labels={"threshold": "Relation threshold"}),
)
