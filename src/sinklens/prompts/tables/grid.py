"""Rows of cells, as in a CSV file or a sheet: which row is the header, and what lies under it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sinklens.errors import SinklensError
from sinklens.prompts.tables.columns import Column, count_named, listing, locate, plain_name
from sinklens.prompts.tables.limits import MAX_TITLE_ROWS
from sinklens.prompts.tables.table import Table, collect, is_blank, no_rows, row_of, warn


class Row(NamedTuple):
    number: int
    cells: Sequence[Any]

    @property
    def names(self) -> list[str]:
        return [cell if isinstance(cell, str) else "" for cell in self.cells]

    @property
    def n_filled(self) -> int:
        return sum(not is_blank(cell) for cell in self.cells)


def find_header(rows: Sequence[Row], columns: Sequence[Column]) -> int | None:
    """The index of the first row that names the most columns. No row in `rows` is empty."""
    counts = [count_named(columns, row.names) for row in rows[: MAX_TITLE_ROWS + 1]]
    if not any(counts):
        return None
    at = counts.index(max(counts))
    if at and counts[at] == 1:
        # One match could be a value, such as "text", in the middle of a table with other names.
        above, row = rows[at - 1], rows[at]
        if above.number == row.number - 1 and above.n_filled >= max(row.n_filled, 2):
            return None
    return at


def read_grid(
    rows: Sequence[Row], columns: Sequence[Column], source: str, header_optional: bool
) -> Table:
    """Read `rows`, none of which is empty."""
    if not rows:
        raise no_rows(source)
    at = find_header(rows, columns)
    if at is None and header_optional:
        table = read_in_order(rows, columns, source)
        warn(
            f"Found no header, so {table.origin(0)} was read as values: {listing(rows[0].names)}. "
            f"If that is a header, replace it with {_names(columns)}; if not, add those above it."
        )
        return table
    if at and header_optional:
        _check_title(rows[:at], rows[at], columns, source)
    if at is None:
        # `locate` will fail; let its message show the row that is most like a header.
        at = rows.index(max(rows[: MAX_TITLE_ROWS + 1], key=lambda row: row.n_filled))
    header, body = rows[at], rows[at + 1 :]
    positions = locate(columns, header.names, row_of(header.number, source))
    _check_one_header(header, body, columns, source)
    table = collect(_by_position(body), positions, columns, source)
    if at:
        title = listing(" ".join(row.names).strip() for row in rows[:at])
        warn(f"The header is {row_of(header.number, source)}. Skipped as a title: {title}.")
    return table


def read_in_order(rows: Sequence[Row], columns: Sequence[Column], source: str) -> Table:
    """Read `rows` as values, which lie in the order of `columns`."""
    if any(at in column.positions(rows[0].names) for at, column in enumerate(columns)):
        # A header that names only some of the columns must not pass for a row of values.
        locate(columns, rows[0].names, row_of(rows[0].number, source))
    if rows[0].n_filled < len(columns):
        raise SinklensError(
            f"There are fewer than {len(columns)} values in {row_of(rows[0].number, source)}. Fill "
            f"it in or, if it is a title, add a header under it that names {_names(columns)}."
        )
    for row in rows:
        if not all(map(is_blank, row.cells[len(columns) :])):
            raise SinklensError(
                f"There are more than {len(columns)} values in {row_of(row.number, source)}, and "
                f"no header says which to read. Add a header that names {_names(columns)}."
            )
    positions = {column.name: at for at, column in enumerate(columns)}
    return collect(_by_position(rows), positions, columns, source)


def _names(columns: Sequence[Column]) -> str:
    return listing(column.name for column in columns)


def _check_title(title: Sequence[Row], header: Row, columns: Sequence[Column], source: str) -> None:
    """In a list of opposites, "input,output" is a pair, and the rows above it are no title."""
    if all(row.n_filled == header.n_filled for row in title):
        raise SinklensError(
            f"Either {row_of(header.number, source)} is the header, or it and the rows above are "
            f"values. Delete the rows above it, or add a first row that names {_names(columns)}."
        )


def _check_one_header(
    header: Row, body: Sequence[Row], columns: Sequence[Column], source: str
) -> None:
    """Files that were joined repeat their header, and a title can be a column's name."""
    names = [plain_name(name) for name in header.names]
    for row in body:
        under_title = row is body[0] and header.n_filled == 1 and count_named(columns, row.names)
        if under_title or (len(row.cells) == len(names) and _spells(row, names)):
            raise SinklensError(
                f"There is a second header in {row_of(row.number, source)}, after the one in row "
                f"{header.number}. Delete one of them."
            )


def _spells(row: Row, names: Sequence[str]) -> bool:
    pairs = zip(row.names, names, strict=True)
    return all(plain_name(cell) == name for cell, name in pairs)


def _by_position(rows: Sequence[Row]) -> list[tuple[int, dict[int, object]]]:
    return [(row.number, dict(enumerate(row.cells))) for row in rows]
