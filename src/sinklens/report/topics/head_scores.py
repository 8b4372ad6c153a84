"""Heads by where they look, and which kinds of them the filler moves."""

from collections.abc import Iterator

import xarray as xr

from sinklens.report.blocks import Block, Options, Table
from sinklens.report.cells import HeadsCell
from sinklens.report.charts import Map, draw
from sinklens.report.head.facts import RANKS, head_values, ranked, ranked_table
from sinklens.report.heads import ranked_heads
from sinklens.report.topic import HeadFact, Topic
from sinklens.report.topics.described import described
from sinklens.results.head_kinds import (
    EFFECTS,
    KINDS,
    LEAST_SCORE,
    control_gaps,
    effects_table,
    gaps_by_kind,
)
from sinklens.results.lookup import Results
from sinklens.results.means import is_defined
from sinklens.results.wording import number, p_cell, quote, signed


def _blocks(results: Results, options: Options) -> list[Block]:
    scores = results["head_scores"]
    maps = draw(scores, *(Map("layer", "head", name) for name in described(scores)))
    return [*(table for table in (_members(scores), _moved(results)) if table.rows), *maps]


def _members(scores: xr.Dataset) -> Table:
    rows = []
    for kind, name in KINDS.items():
        if is_defined(scores, kind):
            n_heads = int((scores[kind] >= LEAST_SCORE).sum())
            heads = ranked_heads(scores[[kind]].expand_dims("prompt"), kind)[:n_heads]
            rows.append([name, n_heads, HeadsCell(heads, short=True) if heads else "no head"])
    caption = (
        f"A head is of a kind if it scores {LEAST_SCORE} or more. Heads are written layer.head, "
        "the highest score first."
    )
    return Table("The heads of each kind", caption, ["Kind", "Number", "Heads"], rows)


def _moved(results: Results) -> Table:
    effects = effects_table(results)
    shifted = {}
    for variable in {row["variable"] for row in effects}:
        if (gaps := control_gaps(results, variable)) is not None and "position" in gaps["control"]:
            shifted[variable] = gaps["mean"].sel(control="position").to_series()
    measured = {
        variable: gaps_by_kind(results["head_scores"], results[effect.analysis][variable])
        for variable, effect in EFFECTS.items()
        if effect.analysis in results
    }
    rows = [
        [
            EFFECTS[row["variable"]].title,
            KINDS[row["kind"]],
            row["n_heads"],
            number(row["effect"]),
            quote(row),
            p_cell(row["p_value"]),
            signed(float(measured[row["variable"]]["mean"].sel(kind=row["kind"]))),
            signed(shifted[row["variable"]][row["kind"]]) if row["variable"] in shifted else "",
        ]
        for row in effects
    ]
    caption = (
        "The shuffled control takes as many heads from the same layers, 2,000 times; its brackets "
        "hold 95% of those draws. p is not corrected for the number of rows. The gap is their mean "
        "less their layers'. Under the position shift, the filler is hidden and only its "
        "positions are kept."
    )
    columns = ["Effect", "Kind", "Heads", "Their mean", "Shuffled", "p", "Gap"]
    columns.append("Gap under the position shift")
    return Table("Which kinds of head the filler moves", caption, columns, rows)


def _head_facts(results: Results) -> Iterator[HeadFact]:
    scores = results["head_scores"]
    titles = {name: scores[name].attrs["long_name"].capitalize() for name in described(scores)}
    for kind in (name for name in KINDS if name in titles):
        by_head = head_values(scores[kind])
        for head, value, rank in ranked(scores, kind, number):
            if by_head[head] >= LEAST_SCORE:
                yield HeadFact(head, about=f"{titles[kind]}: {value}, rank {rank}")
    caption = f"Scores are read on repeated random tokens, and the rest on plain prompts. {RANKS}"
    lines = [(title, scores, name, number) for name, title in titles.items()]
    yield from ranked_table("Head scores", caption, "Value", lines)


HEAD_SCORES = Topic("Head scores", ("head_scores",), _blocks, order=110, head_facts=_head_facts)
