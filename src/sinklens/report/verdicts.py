"""The verdicts on the paper's claims, as a report's table and the landing page's grid show them."""

from typing import Any

import pandas as pd

from sinklens.report.estimates import Form, number, points, quote, signed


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
