"""The cells of a table, whose type says what they hold, and the CSV rows that follow from it.

An int, a float or a `Written` is a number. Any other cell is text, whatever it looks like.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import isfinite
from numbers import Integral, Real

import numpy as np
import xarray as xr
from markupsafe import Markup

from sinklens.results.wording import MISSING, Written

Field = str | int | float | None

# What stands for a missing value in a column of numbers.
_BLANKS = ("", "-", MISSING)


class PromptCell(int):
    """The label of one of the run's prompts, which leads to that prompt's page."""


@dataclass(frozen=True)
class HeadsCell:
    """(layer, head) pairs, each of which leads to its page. A `short` cell writes them as 3.5.

    With `n_shown`, it names only the first, and the CSV file gets them all.
    """

    heads: Sequence[Sequence[int]]
    short: bool = False
    n_shown: int | None = None

    def names(self) -> list[str]:
        form = "{}.{}" if self.short else "Layer {}, head {}"
        return [form.format(layer, head) for layer, head in self.heads[: self.n_shown]]

    @property
    def separator(self) -> str:
        return ", " if self.short else "; "

    @property
    def rest(self) -> str:
        n_more = len(self.heads) - len(self.names())
        return f" and {n_more} more" if n_more else ""

    def __str__(self) -> str:
        return self.separator.join(self.names()) + self.rest


def prompt_cells(result: xr.Dataset) -> list[int]:
    """Return a cell for each prompt. Those that an analysis made for itself have no pages."""
    kind = int if "own_prompts" in result.attrs else PromptCell
    return [kind(label) for label in result["prompt"].values]


def text_of(cell: object) -> str:
    """Return what a reader sees in the cell, without any markup."""
    if isinstance(cell, Markup):
        return cell.striptags()
    if isinstance(cell, float | np.floating) and not np.isnan(cell):
        return np.format_float_positional(cell, precision=6, fractional=False, trim="-")
    return MISSING if cell is None or isinstance(cell, float | np.floating) else str(cell)


def one_line(cell: object) -> str:
    return " ".join(text_of(cell).split())


def numbers_of(cell: object) -> dict[str, float]:
    """Return the cell's numbers, by what each adds to its column's heading. Text has none."""
    if isinstance(cell, Written):
        return dict(zip(cell.parts, cell.numbers, strict=False))
    if isinstance(cell, Real) and not isinstance(cell, bool):
        return {"": int(cell) if isinstance(cell, Integral) else float(cell)}
    return {}


def is_remark(cell: object) -> bool:
    """Return whether a cell among numbers holds words, rather than a number or a blank."""
    return not numbers_of(cell) and text_of(cell) not in _BLANKS


def csv_rows(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> list[Sequence[Field]]:
    """Return a table's header and rows for a CSV file, with a column for each number of a cell.

    Estimates become a value, its low and its high, and what is missing is None. assets/csv.js
    writes the file, and keeps a spreadsheet from running its text.
    """
    columns = [
        column
        for at, heading in enumerate(headings)
        for column in _csv_columns(str(heading), [row[at] for row in rows], "Unit" in headings)
    ]
    return list(zip(*columns, strict=True))


def _csv_columns(
    heading: str, cells: Sequence[object], has_unit_column: bool
) -> Iterable[list[Field]]:
    """Yield the columns that one column of a table becomes, each led by its heading."""
    numbers = [numbers_of(cell) for cell in cells]
    if not any(numbers):
        yield [heading, *map(_csv_text, cells)]
        return
    units = [cell.unit if isinstance(cell, Written) else "" for cell in cells]
    in_use = {
        unit
        for unit, of_cell in zip(units, numbers, strict=True)
        if any(map(isfinite, of_cell.values()))
    }
    name = heading
    if len(in_use) == 1 and (unit := min(in_use)) and not heading.endswith(f"({unit})"):
        name = f"{heading} ({unit})"
    for part in dict.fromkeys(part for of_cell in numbers for part in of_cell):
        yield [name + part, *(_csv_number(of_cell.get(part)) for of_cell in numbers)]
    if len(in_use) > 1 and not has_unit_column:
        yield [f"{heading} unit", *units]
    if any(map(is_remark, cells)):
        yield [f"{heading} text", *(_csv_text(cell) if is_remark(cell) else "" for cell in cells)]


def _csv_text(cell: object) -> str:
    if isinstance(cell, HeadsCell):
        # A spreadsheet would read head 3.10 as the number 3.1.
        return str(HeadsCell(cell.heads))
    return "" if cell is None else text_of(cell)


def _csv_number(value: float | None) -> Field:
    """Keep fifteen digits. The rest of a double is the error of scaling it, as to a percentage."""
    if value is None or np.isnan(value):
        return None
    if not isfinite(value):
        return str(value)
    return int(value) if value == int(value) else float(f"{value:.15g}")
