"""The verdicts on the filler and on the claims of Shi et al., as pages show them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import xarray as xr

from sinklens.results.filler_verdicts import (
    ANSWERED_BY,
    JUDGED,
    LOSS_FOUND,
    QUESTIONS,
    judge_filler,
)
from sinklens.results.lookup import Results, is_result_of
from sinklens.results.wording import Form, listed, number, points, quote, signed


def filler_verdict(results: Results, question: str) -> list[str]:
    """Answer "helps", "holds" or "uses" in plain sentences, if the results have asked it."""
    judged = _judged(results)
    row = judge_filler(*judged).loc[question]
    if not row["measured"]:
        return []
    asked = {result.attrs["own_prompts"] for result in judged if "own_prompts" in result.attrs}
    note = f" The prompts are {asked.pop()}." if asked else ""
    return [f"{row['question']} {row['verdict'].capitalize()}. {row['reason']}{note}"]


def unanswered(results: Results, reasons: Mapping[str, str]) -> list[tuple[int, str]]:
    """Give "undecided" for each of those questions that was asked and got no result, by rank.

    `reasons` says, for each analysis that failed or was undefined, why.
    """
    sentences = []
    for rank, (question, analyses) in enumerate(ANSWERED_BY.items(), 1):
        causes = [reasons[name] for name in analyses if name in reasons]
        if causes and not any(name in results for name in analyses):
            sentences.append((rank, f"{QUESTIONS[question]} Undecided. {causes[0]}"))
    return sentences


def verdicts_across(runs: Sequence[Results], question: str, rank: int) -> list[tuple[int, str]]:
    """Count the runs' verdicts on one of those questions, in a sentence for the index."""
    rows = [judge_filler(*_judged(results)).loc[question] for results in runs]
    asked = [row for row in rows if row["measured"]]
    if not asked:
        return []
    verdicts = Counter(row["verdict"] for row in asked)
    tally = listed(f"{verdict} in {n}" for verdict, n in verdicts.most_common())
    n_losses = sum(LOSS_FOUND in row["reason"] for row in asked)
    losses = f", and {n_losses} show{'s' * (n_losses == 1)} a clear loss" if n_losses else ""
    studies = "study" if len(asked) == 1 else "studies"
    return [(rank, f"{asked[0]['question']} Of {len(asked)} {studies}, it is {tally}{losses}.")]


def _judged(results: Results) -> list[xr.Dataset]:
    return [result for result in results.values() if is_result_of(result, *JUDGED)]


def verdict_rows(verdicts: pd.DataFrame | None) -> list[dict[str, Any]]:
    """`judge_claims`' rows, with `measured` and a `value` in words; none if nothing is measured."""
    if verdicts is None:
        return []
    rows = [_in_words(row) for _, row in verdicts.iterrows()]
    return rows if any(row["measured"] for row in rows) else []


def _in_words(row: pd.Series) -> dict[str, Any]:
    words = row.to_dict()
    form: Form = signed if row["figure"].startswith("change") else number
    if row["figure"].startswith("change in accuracy"):
        form, words["figure"] = points, f"{row['figure']}, in points"
    value = quote(row, form) if pd.notna(row["mean"]) else ""
    return words | {"value": value, "measured": bool(value) or row["verdict"] != "undecided"}
