"""What every format is reduced to, and the checks that every row passes on the way."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sinklens.errors import SinklensError, SinklensWarning
from sinklens.prompts.tables import limits
from sinklens.prompts.tables.columns import Column, option

SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Table:
    source: str
    """The file's name, for messages."""
    row_numbers: list[int]
    """From 1: the line on which a row starts, its row in a sheet, or its place in a list."""
    columns: dict[str, list[str | None]]
    """Each column that was asked for. None is a missing value; a required column has none."""

    def origin(self, index: int) -> str:
        return row_of(self.row_numbers[index], self.source)


@dataclass(frozen=True)
class Unreadable:
    """A cell with no text to give. That is an error only in a column that was asked for."""

    reason: str


NESTED = Unreadable("is a list, an object or binary data, not text")


def row_of(number: int, source: str) -> str:
    return f"row {number} of {source}"


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def warn(message: str) -> None:
    warnings.warn(message, SinklensWarning, stacklevel=2)


def collect(
    rows: Iterable[tuple[int, Mapping[Any, object]]],
    keys: Mapping[str, object],
    columns: Sequence[Column],
    source: str,
) -> Table:
    """Take `columns` from numbered rows, where `keys` says under which key each column lies."""
    table = Table(source, [], {column.name: [] for column in columns})
    empty = []
    for number, cells in rows:
        if all(map(is_blank, cells.values())):
            empty.append(number)
            continue
        table.row_numbers.append(number)
        for column in columns:
            cell = cells.get(keys[column.name]) if column.name in keys else None
            table.columns[column.name].append(_text(cell, column, row_of(number, source)))
    if not table.row_numbers:
        raise no_rows(source)
    if empty:
        # Blank lines never get here. An empty record was written by a program, perhaps in error.
        warn(f"Skipped {len(empty)} empty record(s), the first in {row_of(empty[0], source)}.")
    return table


def no_rows(source: str) -> SinklensError:
    return SinklensError(f"{source} is empty: it has no rows to read. Add at least one.")


def _text(cell: object, column: Column, where: str) -> str | None:
    if is_blank(cell):
        if not column.required:
            return None
        problem = "is empty. Fill it in or delete the row"
    elif isinstance(cell, bool):
        return str(cell).lower()
    elif not isinstance(cell, str):
        problem = (cell if isinstance(cell, Unreadable) else NESTED).reason
    elif len(cell) > limits.MAX_FIELD_CHARACTERS:
        problem = f"is longer than the limit of {limits.MAX_FIELD_CHARACTERS:,} characters"
    elif surrogate := SURROGATE.search(cell):
        problem = f"holds half a character, the lone surrogate {surrogate[0]!r}. Remove it"
    else:
        return cell
    other = f" To read another column, use {option(column.option)}." if column.option else ""
    if other and not column.required:
        other += " An empty name reads none."
    raise SinklensError(f"The {column.name} in {where} {problem}.{other}")
