"""Heads by where they look, and which kinds of them the filler moves."""

from collections.abc import Iterator

import pandas as pd

from sinklens.report.blocks import Block, Options, Table
from sinklens.report.charts import Map, draw, n_known
from sinklens.report.head.facts import RANKS, head_values, ranked, ranked_table
from sinklens.report.topic import HeadFact, Topic
from sinklens.report.topics.described import described, finding_for
from sinklens.results.head_kinds import KINDS, LEAST_SCORE, effects_by_kind
from sinklens.results.lookup import Results
from sinklens.results.wording import listed, number, quote

_EFFECTS = (
    ("displacement", "relative_norm", "displacement"),
    ("attention", "js_divergence", "JS divergence"),
    ("attention", "filler_mass", "attention on the filler"),
)


def _effects(results: Results) -> Iterator[tuple[str, str, pd.Series]]:
    for analysis, variable, title in _EFFECTS:
        if analysis in results:
            table = effects_by_kind(results["head_scores"], results[analysis][variable])
            yield from ((title, row["kind"].replace("_", "-"), row) for _, row in table.iterrows())


def _findings(results: Results) -> list[str]:
    scores, effects = results["head_scores"], list(_effects(results))
    sentences = [" ".join(finding_for(scores, kind) for kind in KINDS if n_known(scores, kind))]
    clear = [
        f"{kind} heads show {'more' if row['effect'] > row['mean'] else 'less'} {title} "
        f"({number(row['effect'])} against {number(row['mean'])})"
        for title, kind, row in effects
        if row["p_value"] < 0.05 / len(effects)
    ]
    if effects:
        told = listed(clear) if clear else "no kind of head stands out under the filler"
        sentences.append(
            f"Against shuffled heads of the same layers, and allowing for {len(effects)} "
            f"comparisons, {told}."
        )
    return sentences


def _blocks(results: Results, options: Options) -> list[Block]:
    scores = results["head_scores"]
    rows = [
        [title, kind, row["n_heads"], number(row["effect"]), quote(row), number(row["p_value"])]
        for title, kind, row in _effects(results)
    ]
    caption = (
        f"A head is of a kind if it scores {LEAST_SCORE} or more. The control takes as many heads "
        "from the same layers, 2,000 times; its brackets hold 95% of those draws. p is not "
        "corrected for the number of rows."
    )
    columns = ["Effect", "Kind", "Heads", "Their mean", "Shuffled", "p"]
    table = Table("Which kinds of head the filler moves", caption, columns, rows)
    return [
        *[table] * bool(rows),
        *draw(scores, *(Map("layer", "head", x) for x in described(scores))),
    ]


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


HEAD_SCORES = Topic(
    "Head scores", ("head_scores",), _blocks, _findings, order=100, head_facts=_head_facts
)
