"""A problem's intermediates and its group. Both are compared as text, so each gets one spelling."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal

from sinklens.errors import SinklensError, warn
from sinklens.prompts.prompt import Prompt
from sinklens.prompts.reading.choice_layouts import unpacked
from sinklens.prompts.reading.tables import Column, Table, is_blank, option

INTERMEDIATES = Column("intermediates", ("intermediates",), False)
GROUP = Column("group", ("group",), False)
MISSING = {"NaN", "nan", "NAN", "N/A", "n/a", "#N/A", "<NA>"}
# Among words these can be values: Na is sodium, and - is an operation.
MISSING_AMONG_NUMBERS = re.compile(r"(?i)nan|n[./]?a\.?|null|none|missing|[-–—?.]+")
SHEET_ERROR = re.compile(r"#(?:DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|#+)")
NUMBER = re.compile(r"[-+−]?\.?\d[\d.,]*(?:[Ee][-+]?\d+)?")
# Three zeros after a point may be thousands, and 1e5 with no sign may be hexadecimal.
FORMATTED_NUMBER = re.compile(r"-?\d+\.00?|-?\d(?:\.\d+)?[Ee][-+]\d\d?")


def with_intermediates(
    prompts: list[Prompt], table: Table, cells: Iterable[object]
) -> list[Prompt]:
    """Each cell is an object of names and values, or such an object written out as text."""
    rows = table.map_rows(_values_by_name, cells, table.origins())
    for name in dict.fromkeys(name for row in rows for name in row):
        marks = _marks_of_missing(row[name] for row in rows if name in row)
        if marked := [index for index, row in enumerate(rows) if row.get(name) in marks]:
            warn(
                f"Read {len(marked)} value(s) of the intermediate {name!r} as missing. The first "
                f"is {rows[marked[0]][name]!r}, in {table.origin(marked[0])}."
            )
        for index in marked:
            del rows[index][name]
    return [replace(prompt, intermediates=row) for prompt, row in zip(prompts, rows, strict=True)]


def with_groups(prompts: list[Prompt], table: Table, name: str) -> list[Prompt]:
    def read_label(cell: object, where: str) -> str:
        return _value(GROUP, cell, where)

    labels = table.map_rows(read_label, table.cells(name), table.origins())
    marks = _marks_of_missing(labels)
    return [
        replace(prompt, group=None if label in marks else label)
        for prompt, label in zip(prompts, labels, strict=True)
    ]


def without_missing_answers(prompts: list[Prompt]) -> list[Prompt]:
    """Among answers that are numbers, NaN is a gap. Among words, it can be the answer."""
    answers = {prompt.answer.strip() for prompt in prompts if prompt.answer}
    marks, others = answers & MISSING, answers - MISSING
    if not marks or not others or not all(map(NUMBER.fullmatch, others)):
        return prompts
    marked = [index for index, prompt in enumerate(prompts) if str(prompt.answer).strip() in marks]
    first = prompts[marked[0]]
    warn(
        f"Read {len(marked)} answer(s) as missing. The first is {first.answer!r}, in "
        f"{first.origin}."
    )
    prompts = prompts.copy()
    for index in marked:
        prompts[index] = replace(prompts[index], answer=None)
    return prompts


def _values_by_name(cell: object, where: str) -> dict[str, str]:
    given = {} if is_blank(cell) or str(cell).strip() in MISSING else unpacked(cell)
    if not isinstance(given, dict):
        raise SinklensError(
            f"The intermediates in {where} are no object of names and values. Write them "
            f'as {{"sum": 7}}, or give each a column and name those with '
            f"{option('intermediate_columns')}."
        )
    return {
        str(name).strip(): _value(replace(INTERMEDIATES, name=f"intermediate {name!r}"), raw, where)
        for name, raw in given.items()
    }


def _value(column: Column, cell: object, where: str) -> str:
    """Return a cell's text, with a number spelt as a model writes it: 7 for 7.0 or 7E+00."""
    text = (column.text(cell, where) or "").strip()
    if SHEET_ERROR.fullmatch(text):
        raise SinklensError(
            f"The {column.name} in {where} is the spreadsheet error {text}. Correct its formula."
        )
    if NUMBER.fullmatch(text):
        text = unicodedata.normalize("NFKC", text).replace("−", "-")
    if FORMATTED_NUMBER.fullmatch(text):
        digits = f"{Decimal(text):f}"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return text


def _marks_of_missing(column: Iterable[str]) -> set[str]:
    """Return those of a column's texts that stand for a missing value."""
    texts = set(column) - MISSING - {""}
    doubtful = set(filter(MISSING_AMONG_NUMBERS.fullmatch, texts))
    others = texts - doubtful
    return MISSING | doubtful if others and all(map(NUMBER.fullmatch, others)) else MISSING
