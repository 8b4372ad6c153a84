"""CSV and TSV. The header shows which delimiter is meant; counting commas in prose would not."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from sinklens.errors import SinklensError
from sinklens.prompts.tables import limits
from sinklens.prompts.tables.columns import Column, count_named, option
from sinklens.prompts.tables.grid import Row, find_header, read_grid
from sinklens.prompts.tables.table import Table, row_of, warn

DELIMITERS = ",;\t|"
SEP_LINE = re.compile(r'\A"?sep=(.)"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)
NAME_DELIMITER = f"name the delimiter with {option('delimiter')}"


def read_delimited(
    text: str,
    columns: Sequence[Column],
    source: str,
    *,
    delimiter: str | None,
    usual: str,
    header_optional: bool,
) -> Table:
    """`usual` is the delimiter to assume where nothing shows one, as in a single column."""
    if sep_line := SEP_LINE.match(text):
        text = text[sep_line.end() :]
        delimiter = delimiter or sep_line[1]
    if delimiter is not None:
        delimiter = _one_character(delimiter)
    elif found := _best_header(text, columns, usual):
        delimiter = found[0]
    else:
        delimiter = _delimiter_without_header(text, source, usual, header_optional)
    top = _header(text, delimiter, columns) or next(iter(_first_rows(text, delimiter)), None)
    # A space after the delimiter is layout if the header or first row has it too, or else text.
    spaced = top is not None and _is_spaced(top)
    rows = list(_rows(text, delimiter, source, spaced))
    if (at := find_header(rows, columns)) is not None:
        _check_widths(rows[at], rows[at + 1 :], delimiter, source)
    return read_grid(rows, columns, source, header_optional)


def has_header(text: str, columns: Sequence[Column]) -> bool:
    """Whether a text file is a table. A sentence with "question" between commas is no header."""
    if SEP_LINE.match(text):
        return True
    if not (found := _best_header(text, columns, "\t")):
        return False
    delimiter, header = found
    if count_named(columns, header.names) > 1 or (delimiter == "\t" and header.n_filled > 1):
        return True
    is_first = header == _first_rows(text, delimiter)[0]
    return is_first and not any(" " in name.strip() for name in header.names)


def _rows(text: str, delimiter: str, source: str, spaced: bool) -> Iterator[Row]:
    # Strict, or a quote that is never closed would swallow the rows after it.
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    # The module's own limit is process-wide, and below ours.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_FIELD_CHARACTERS))
    number, n_rows = 1, 0
    try:
        for cells in reader:
            if len(cells) > limits.MAX_CSV_COLUMNS:
                raise SinklensError(
                    f"There are more than the limit of {limits.MAX_CSV_COLUMNS:,} values in "
                    f"{row_of(number, source)}. Put each row on a line of its own."
                )
            if any(cell.strip() for cell in cells):
                n_rows += 1
                limits.check_rows(n_rows, source)
                yield Row(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        where = row_of(number, source)
        if "field limit" in str(error):
            raise SinklensError(
                f"A value in {where} is longer than the limit of "
                f"{limits.MAX_FIELD_CHARACTERS:,} characters. Shorten it, or close its quote."
            ) from error
        raise SinklensError(
            f"A quote in {where} is not closed at the end of its value. Put the whole value in "
            f'quotes and double ("") the quotes inside it, or {NAME_DELIMITER}.'
        ) from error


def _first_rows(text: str, delimiter: str) -> list[Row]:
    """Enough rows to hold the header, or those before a wrong delimiter breaks the quoting."""
    rows: list[Row] = []
    with suppress(SinklensError):
        rows.extend(islice(_rows(text, delimiter, "", False), limits.MAX_TITLE_ROWS + 1))
    return rows


def _header(text: str, delimiter: str, columns: Sequence[Column]) -> Row | None:
    # Quotes are still on the names where a space stands before them.
    rows = [
        Row(row.number, [re.sub(r'^( +)"(.*)"$', r"\1\2", cell) for cell in row.cells])
        for row in _first_rows(text, delimiter)
    ]
    at = find_header(rows, columns)
    return None if at is None else rows[at]


def _best_header(text: str, columns: Sequence[Column], usual: str) -> tuple[str, Row] | None:
    headers = [
        (delimiter, header)
        for delimiter in usual + DELIMITERS.replace(usual, "")
        if (header := _header(text, delimiter, columns))
    ]
    return max(
        headers,
        key=lambda found: (count_named(columns, found[1].names), len(found[1].cells)),
        default=None,
    )


def _delimiter_without_header(text: str, source: str, usual: str, header_optional: bool) -> str:
    n_split = {
        delimiter: sum(row.n_filled > 1 for row in _first_rows(text, delimiter))
        for delimiter in DELIMITERS
    }
    best, second = sorted(DELIMITERS, key=n_split.__getitem__, reverse=True)[:2]
    if not n_split[best]:
        return usual
    # Where a header is required, only the error message depends on this guess.
    if header_optional and n_split[best] == n_split[second]:
        raise SinklensError(
            f"{source} has no header, and its rows split at both {best!r} and {second!r}. "
            f"Add a header, or {NAME_DELIMITER}."
        )
    return best


def _is_spaced(header: Row) -> bool:
    later_names = [name for name in header.names[1:] if name.strip()]
    return bool(later_names) and all(name.startswith(" ") for name in later_names)


def _one_character(delimiter: str) -> str:
    # A tab is hard to type in a shell.
    character = "\t" if delimiter in ("tab", r"\t") else delimiter
    if len(character) != 1 or character in '"\r\n':
        raise SinklensError(
            f"{delimiter!r} cannot be a delimiter. Give {option('delimiter')} one character, "
            "such as ';', or the word tab."
        )
    return character


def _check_widths(header: Row, body: Sequence[Row], delimiter: str, source: str) -> None:
    """An unquoted delimiter cuts a value short, and an unquoted line break cuts a row in two."""
    widths = {len(row.cells) for row in body}
    if widths <= {len(header.cells)}:
        return
    n_named = max(at for at, name in enumerate(header.names, 1) if name.strip())
    all_padded_alike = len(body) > 1 and len(widths) == 1
    for row in body:
        too_long = len(row.cells) > len(header.cells) and not all_padded_alike
        if too_long or any(cell.strip() for cell in row.cells[n_named:]):
            raise SinklensError(
                f"There are {len(row.cells)} values in {row_of(row.number, source)}, but the "
                f"header names {n_named}. Put quotes around a value that holds {delimiter!r}, "
                f"or {NAME_DELIMITER}."
            )
    if short := [row.number for row in body if len(row.cells) < n_named]:
        warn(
            f"{len(short)} row(s) have fewer values than the header, the first being "
            f"{row_of(short[0], source)}. A value that spans lines needs quotes around it."
        )
