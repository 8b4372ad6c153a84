"""The verdicts on the paper's claims, as a report's table and the landing page's grid show them."""

import re
from typing import Any

import pandas as pd

from sinklens.report.estimates import Form, number, percent, points, quote, signed

# Where the words on a claim of accuracy hold a change in a share, as judge_claims gives it.
_SHARE = r"[-+]?\d[\d.]*(?:e-\d+)?"
_IN_CONTROLS = re.compile(rf"(?:(?<=: )|(?<=\[)|(?<=, )){_SHARE}(?= \[|, |\]|; |$)")
_IN_WORDS = re.compile(r"(?:(?<=a change of )|(?<=paper's gain of ))0\.\d+")
_IN_NOTE = re.compile(r"(?<=Plain accuracy is )\d(\.\d+)?")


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
        words["controls"] = _IN_CONTROLS.sub(lambda x: points(float(x[0])), row["controls"])
        for key in ("note", "rule"):
            words[key] = _IN_WORDS.sub(lambda x: f"{100 * float(x[0]):g} points", row[key])
        words["note"] = _IN_NOTE.sub(lambda x: percent(float(x[0])), words["note"])
    value = quote(row, form) if pd.notna(row["mean"]) else ""
    return words | {"value": value, "measured": bool(value) or row["verdict"] != "undecided"}
