"""Heads by where they look, and which kinds of them the filler moves."""

from collections.abc import Iterator

from sinklens.report.blocks import Block, Options, Table
from sinklens.report.charts import Map, draw
from sinklens.report.head.facts import RANKS, head_values, ranked, ranked_table
from sinklens.report.topic import HeadFact, Topic
from sinklens.report.topics.described import described
from sinklens.results.head_kinds import EFFECTS, KINDS, LEAST_SCORE, effects_table
from sinklens.results.lookup import Results
from sinklens.results.wording import number, p_cell, quote


def _blocks(results: Results, options: Options) -> list[Block]:
    scores = results["head_scores"]
    rows = [
        [
            EFFECTS[row["variable"]].title,
            KINDS[row["kind"]],
            row["n_heads"],
            number(row["effect"]),
            quote(row),
            p_cell(row["p_value"]),
        ]
        for row in effects_table(results)
    ]
    caption = (
        f"A head is of a kind if it scores {LEAST_SCORE} or more. The control takes as many heads "
        "from the same layers, 2,000 times; its brackets hold 95% of those draws. p is not "
        "corrected for the number of rows."
    )
    columns = ["Effect", "Kind", "Heads", "Their mean", "Shuffled", "p"]
    table = Table("Which kinds of head the filler moves", caption, columns, rows)
    maps = draw(scores, *(Map("layer", "head", name) for name in described(scores)))
    return [table, *maps] if rows else [*maps]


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


HEAD_SCORES = Topic("Head scores", ("head_scores",), _blocks, order=100, head_facts=_head_facts)
