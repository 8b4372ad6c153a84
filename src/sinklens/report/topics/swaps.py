"""Whether the answer follows a filler that is taken from another problem."""

import plotly.graph_objects as go
import xarray as xr

from sinklens.report import style
from sinklens.report.blocks import Block, Chart, Note, Options, Table
from sinklens.report.charts import Line, bar_chart
from sinklens.report.topic import Topic
from sinklens.results.findings.filler import by_donor
from sinklens.results.lookup import Results
from sinklens.results.means import is_defined, n_prompts
from sinklens.results.statistics import share_interval
from sinklens.results.wording import count, percent, quote

_BARS = {
    "correct": ("own answer, no swap", style.BLUE),
    "keeps_own": ("own answer, swapped", style.SKY),
    "unswapped_follows_donor": ("donor's answer, no swap", style.GREY),
    "follows_donor": ("donor's answer, swapped", style.RED),
}
_BY_DONOR = {
    "follows_donor": "Follows the donor",
    "keeps_own": "Keeps its own",
    "holding_follows_donor": "Follows, holding positions only",
    "other_follows_donor": "Follows, other positions only",
}


def swap_rates(swapped: xr.Dataset) -> go.Figure:
    """Draw how often a prompt gets its own answer and its donor's, without and with the swap."""
    bars = [
        Line(label, share_interval(swapped[name]), colour)
        for name, (label, colour) in _BARS.items()
    ]
    return bar_chart(bars, "Share of prompts").update_yaxes(tickformat="~%")


def _rate(swapped: xr.Dataset, name: str) -> str:
    return quote(share_interval(swapped[name]), percent) if is_defined(swapped, name) else "–"


def _blocks(results: Results, options: Options) -> list[Block]:
    swapped = results["swap"]
    n_swapped = n_prompts(swapped, "follows_donor")
    caption = (
        "In every layer, a prompt gets the filler's keys and values from a donor with another "
        f"answer. Whiskers are 95% intervals over {count(n_swapped, 'prompt')}."
    )
    blocks: list[Block] = [Chart("Answers under the swap", caption, swap_rates(swapped))]
    if n_lacking := swapped.sizes["prompt"] - n_swapped:
        blocks.append(
            Note(
                f"Left out: {count(n_lacking, 'prompt')} with no donor, which needs another answer "
                "and a filler at the same positions."
            )
        )
    shown = {name: title for name, title in _BY_DONOR.items() if is_defined(swapped, name)}
    rows = [
        [kind, part.sizes["prompt"], *(_rate(part, name) for name in shown)]
        for kind, part in by_donor(swapped).items()
    ]
    if rows:
        caption = (
            "Donors differ in as few intermediates as can be. The holding positions are those at "
            "which the decoding maps find the one that differs."
        )
        columns = ["The donor differs in", "Prompts", *shown.values()]
        blocks.append(Table("The swap by kind of donor", caption, columns, rows))
    return blocks


SWAPS = Topic("Swapping the filler", ("swap",), _blocks, order=3)
