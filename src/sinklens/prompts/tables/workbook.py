"""Excel workbooks, whose cells have types that must be turned back into what was typed."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from sinklens.errors import SinklensError
from sinklens.prompts.tables import limits
from sinklens.prompts.tables.columns import Column, listing
from sinklens.prompts.tables.grid import Row, find_header, read_grid
from sinklens.prompts.tables.splits import choose_split
from sinklens.prompts.tables.table import Table, Unreadable, no_rows, warn

RETYPE = "Format the cell as text and type it again"
DIGITS_FORMAT = re.compile(r"(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)")


def read_workbook(
    data: bytes, columns: Sequence[Column], source: str, split: str | None, header_optional: bool
) -> Table:
    sheets = _sheets(data, source)
    if not sheets:
        raise no_rows(source)
    with_header = [name for name, rows in sheets.items() if find_header(rows, columns) is not None]
    name = choose_split(with_header if with_header and not split else list(sheets), split, source)
    if split is None and (others := [other for other in sheets if other != name]):
        warn(f"Ignored in {source}, for want of the expected header: {listing(others)}.")
    where = f"{source}, sheet {name!r}" if len(sheets) > 1 else source
    return read_grid(sheets[name], columns, where, header_optional)


def _sheets(data: bytes, source: str) -> dict[str, list[Row]]:
    """The rows of each sheet that has any."""
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            limits.check_bytes(sum(member.file_size for member in archive.infolist()), source)
        with warnings.catch_warnings():
            # These are about styles and extensions that would be lost on saving.
            warnings.filterwarnings("ignore", module="openpyxl")
            # A formula with no stored result looks like an empty cell, unless it is read twice.
            results, formulas = (
                load_workbook(io.BytesIO(data), read_only=True, data_only=data_only)
                for data_only in (True, False)
            )
            sheets = {
                sheet.title: list(_rows(sheet, formulas[sheet.title], source))
                for sheet in results.worksheets
            }
    except SinklensError:
        raise
    except Exception as error:  # A damaged workbook fails in the zip, XML or openpyxl layer.
        raise SinklensError(
            f"Could not read {source} as an Excel workbook ({error}). Save it again as .xlsx "
            "with no password, or as CSV."
        ) from error
    return {name: rows for name, rows in sheets.items() if rows}


def _rows(results: Any, formulas: Any, source: str) -> Iterator[Row]:
    # Some programs record a sheet's size wrongly, and openpyxl would stop reading there.
    results.reset_dimensions()
    formulas.reset_dimensions()
    for number, both in enumerate(zip(results.rows, formulas.rows, strict=True), 1):
        row = Row(number, [_typed(*cell) for cell in zip(*both, strict=True)])
        if row.n_filled:
            limits.check_rows(number, source)
            yield row


def _typed(cell: Any, formula: Any) -> str | Unreadable | None:
    value = cell.value
    if value is None:
        if formula.data_type == "f" and cell.data_type != "str":
            return Unreadable(f"is a formula with no stored result. {RETYPE}")
        return None
    if cell.data_type == "e":
        return Unreadable(f"is the spreadsheet error {value}. {RETYPE}")
    if isinstance(value, str):
        # Excel stores a carriage return in this form, which openpyxl leaves as it is.
        return re.sub("_x000D_\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    return Unreadable(f"is a date or time ({value}), which Excel makes of 1/2 or 3:40. {RETYPE}")


def _number(value: int | float, number_format: str) -> str:
    """The number with the zeros and percent sign that its format shows, but never rounded."""
    # Excel shows 15 digits; what lies beyond them is binary noise.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    shown = DIGITS_FORMAT.fullmatch(number_format)
    if not shown:
        return f"{number:f}"
    whole, _, decimals = f"{abs(number).scaleb(2 if shown['percent'] else 0):f}".partition(".")
    whole = whole.zfill(len(shown["whole"]))
    decimals = decimals.ljust(len(shown["decimals"] or ""), "0")
    return (
        f"{'-' if number < 0 else ''}{whole}{'.' if decimals else ''}{decimals}{shown['percent']}"
    )
