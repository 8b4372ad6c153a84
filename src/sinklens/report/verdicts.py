"""The verdicts on the paper's claims, as a report's table and the landing page's grid show them."""

from typing import Any

import pandas as pd

from sinklens.report.estimates import number, quote, signed


def verdict_rows(verdicts: pd.DataFrame | None) -> list[dict[str, Any]]:
    """`judge_claims`' rows, with `measured` and a `value` in words; none if nothing is measured."""
    if verdicts is None:
        return []
    rows = [
        {
            **row.to_dict(),
            "measured": pd.notna(row["mean"]) or row["verdict"] != "undecided",
            "value": _value(row),
        }
        for _, row in verdicts.iterrows()
    ]
    return rows if any(row["measured"] for row in rows) else []


def _value(row: pd.Series) -> str:
    if pd.isna(row["mean"]):
        return ""
    return quote(row, signed if row["figure"].startswith("change") else number)
