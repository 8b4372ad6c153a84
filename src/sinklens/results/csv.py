"""CSV files that are safe to open in a spreadsheet."""

import re
from numbers import Number
from pathlib import Path

import pandas as pd

from sinklens.results.files import write_atomically

# The full-width signs start a formula in East Asian versions of Excel.
FORMULA_SIGN = "[-=+@\uff0d\uff1d\uff0b\uff20]"
FORMULA_START = re.compile(rf"[\t\r\n]|\s*{FORMULA_SIGN}")
# Excel in much of Europe splits rows at semicolons, whatever quotes lie around a value.
FORMULA_AFTER_SEMICOLON = re.compile(rf';(?="*{FORMULA_SIGN})')
NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` as UTF-8, with an apostrophe before text that could run as a formula.

    An index is written if it has a name.
    """
    has_named_index = any(name is not None for name in frame.index.names)
    safe = frame.reset_index(drop=not has_named_index)
    for position, dtype in enumerate(safe.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            cells = [_defuse(cell) for cell in safe.iloc[:, position]]
            safe.isetitem(position, pd.Series(cells, dtype=object))
    # With this line ending, the csv module quotes a carriage return inside a value too.
    text = safe.rename(columns=_defuse).to_csv(index=False, lineterminator="\r\n")
    write_atomically(path, text)


def _defuse(cell: object) -> object:
    if cell is None or cell is pd.NA or cell is pd.NaT or isinstance(cell, Number):
        return cell
    text = FORMULA_AFTER_SEMICOLON.sub(";'", str(cell))
    is_formula = FORMULA_START.match(text) and not NEGATIVE_NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
