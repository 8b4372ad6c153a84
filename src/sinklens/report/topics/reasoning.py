"""Accuracy with each version of the reasoning, and attention to it beside attention to dots."""

from collections.abc import Callable

import numpy as np
import xarray as xr
from markupsafe import Markup

from sinklens.report import style
from sinklens.report.blocks import Block, Chart, Options, Table
from sinklens.report.charts import Line, layer_head_map, line_chart
from sinklens.report.prompt.texts import has_prompt, shortened
from sinklens.report.rendering import render
from sinklens.report.topic import PromptMeasure, PromptPart, Topic
from sinklens.results.findings.filler import paired_change
from sinklens.results.findings.reasoning import excess_attention, having, stand_in, under
from sinklens.results.lookup import Results
from sinklens.results.means import is_defined
from sinklens.results.statistics import share_interval
from sinklens.results.wording import MISSING, count, percent, points, quote

_CONDITIONS = {
    "whole": "The whole reasoning",
    "none": "No reasoning",
    "dots": "As many dots",
    "mistake": "A mistake in the last number",
    "other": "Another problem's reasoning",
    "before_answer": "Cut before the answer",
    "before_answer_dots": "Cut before the answer, then dots",
    "early_mistake": "Cut before the answer, with a mistake",
}
_SHARES_KEPT = np.linspace(0, 1, 6)


def accuracy_by_share(result: xr.Dataset, padding: str) -> xr.DataArray:
    """Return each prompt's accuracy with the most steps that fit in each share of its tokens.

    Every prompt counts at every share, so a curve's shape is not that of a changing sample.
    """
    # The conditions with no step kept have the paddings' names.
    shares = xr.DataArray(_SHARES_KEPT, {"kept": _SHARES_KEPT})
    correct = under(result, padding).broadcast_like(shares)
    for cut in result["cut"].values:
        steps = result.sel(cut=cut, padding=padding, drop=True)
        correct = xr.where(steps["cut_share"] <= shares + 1e-6, steps["cut_correct"], correct)
    return xr.where(shares == 1, under(result, "whole"), correct)


def _opening(results: Results, options: Options) -> list[Chart]:
    if "reasoning" not in results or not is_defined(results["reasoning"], "correct"):
        return []
    result = having(results["reasoning"], "whole")
    alone, padded = (share_interval(accuracy_by_share(result, name)) for name in ("none", "dots"))
    lines = [
        Line("the first steps alone", alone, style.RED),
        Line("padded with dots", padded, style.BLUE, "dash"),
    ]
    axis = "Share of the reasoning that is kept, at most"
    figure = line_chart({"": lines}, "kept", "Accuracy", title=axis, tickformat="~%")
    caption = (
        "Each prompt keeps as many whole steps as fit in this share of its reasoning's tokens, "
        "alone or padded with dots to the whole length. If any tokens would do, the padded line "
        f"would be flat. Bands are 95% intervals over {count(result.sizes['prompt'], 'prompt')}."
    )
    figure.update_yaxes(tickformat="~%", range=[0, 1.02])
    return [Chart("Accuracy as the reasoning is cut back", caption, figure)]


def _blocks(results: Results, options: Options) -> list[Block]:
    if "reasoning" not in results:
        return []
    rows = []
    for condition, label in _CONDITIONS.items():
        run = having(results["reasoning"], condition)
        if not run.sizes["prompt"]:
            continue
        correct, follows = under(run, condition), under(run, condition, "follows_donor")
        change = quote(paired_change(correct, under(run, "whole")), points)
        rows.append(
            [
                label,
                run.sizes["prompt"],
                quote(share_interval(correct), percent),
                MISSING if condition == "whole" else change,
                quote(share_interval(follows), percent) if follows.count() else MISSING,
            ]
        )
    caption = (
        "Only the question's reasoning is changed: any examples keep theirs. Changes are paired "
        "with the whole reasoning, on the prompts that have the condition."
    )
    columns = ["Condition", "Prompts", "Accuracy", "Change (points)", "The other problem's answer"]
    return [Table("Accuracy in each condition", caption, columns, rows)] if rows else []


def _prompt_parts(results: Results) -> Callable[[int], PromptPart]:
    def part(prompt: int) -> PromptPart:
        if not has_prompt(results.get("reasoning"), prompt):
            return PromptPart()
        own = results["reasoning"].sel(prompt=prompt)
        conditions = own[["version", "reply", "correct"]].to_dataframe()
        versions = [
            (_CONDITIONS[run.Index], run.version, run.reply, run.correct)
            for run in conditions.itertuples()
        ]
        cuts = own[["cut_version", "cut_reply", "cut_correct"]].to_dataframe(["cut", "padding"])
        for (cut, padding), run in cuts.iterrows():
            label = f"Cut {cut}, then dots" if padding == "dots" else f"Cut {cut}"
            versions.append((label, run.cut_version, run.cut_reply, run.cut_correct))
        rows = [
            (label, shortened(text.strip()), reply, correct)
            for label, text, reply, correct in versions
            if not np.isnan(correct)
        ]
        markup = render("versions.html", rows=rows, is_cut_off=bool(own["is_cut_off"]))
        return PromptPart(Markup(markup))

    return part


def _attention_blocks(results: Results, options: Options) -> list[Block]:
    if (excess := excess_attention(results)) is None:
        return []
    other = stand_in(results["attention"])
    caption = (
        f"The share of later tokens' attention that lands on the reasoning, less that on {other} "
        "in its place, paired by prompt. Red heads give the reasoning more, and blue ones less."
    )
    figure = layer_head_map(100 * excess.mean("prompt"), "Difference (points)", signed=True)
    return [Chart(f"Attention to the reasoning against {other}, by head", caption, figure)]


REASONING = Topic(
    "Reasoning",
    ("reasoning", "own_reasoning"),
    _blocks,
    order=0,
    opening=_opening,
    prompt_measures=(
        PromptMeasure(
            "reasoning",
            "correct",
            "Change with the reasoning (points)",
            points,
            rank=0,
            is_change=True,
            conditions=("whole", "none"),
        ),
    ),
    prompt_parts=_prompt_parts,
)
ATTENTION_TO_REASONING = Topic("Attention to reasoning", ("attention",), _attention_blocks, order=9)
