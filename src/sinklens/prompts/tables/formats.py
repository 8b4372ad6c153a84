"""Opening a file and handing it to the reader of its format."""

import os
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from sinklens.errors import SinklensError
from sinklens.prompts.tables import limits
from sinklens.prompts.tables.arrow import read_parquet
from sinklens.prompts.tables.columns import Column
from sinklens.prompts.tables.decoding import decode
from sinklens.prompts.tables.delimited import has_header, read_delimited
from sinklens.prompts.tables.json_layouts import read_json
from sinklens.prompts.tables.splits import refuse_split
from sinklens.prompts.tables.table import Table, collect, row_of, warn
from sinklens.prompts.tables.workbook import read_workbook

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".xlsx", ".parquet", ".txt")
LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
FENCED = re.compile(r"(\s*)```\w* *(\n.*\n)```\s*", re.DOTALL)


def read_table(
    path: str | Path,
    columns: Sequence[Column],
    *,
    header_optional: bool = False,
    split: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
) -> Table:
    """Read `columns` from a JSON, JSONL, CSV, TSV, xlsx, Parquet or text file, as strings.

    With `header_optional`, a file with no row that names the columns has them in the order given.
    `split` names a sheet, or a list in a JSON object. Whatever could be read in two ways raises
    SinklensError, and whatever is skipped or guessed gives a SinklensWarning.
    """
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on Excel's ~$ files)
    data, source = _read_bytes(path), path.name
    suffix = path.suffix.lower() or ".txt"
    if suffix not in SUFFIXES:
        raise SinklensError(
            f"Cannot read {source}: {suffix} is not a known format. Save it as one of: "
            f"{', '.join(SUFFIXES)}."
        )
    if suffix == ".xlsx":
        return read_workbook(data, columns, source, split, header_optional)
    if suffix == ".parquet":
        refuse_split(split, source)
        return read_parquet(data, columns, source)
    text = _without_fence(decode(data, encoding, source))
    if suffix in JSON_SUFFIXES or LOOKS_LIKE_JSON.match(text):
        return read_json(text, columns, source, split, header_optional)
    refuse_split(split, source)
    if suffix == ".txt" and delimiter is None and _is_one_value_a_line(text, columns):
        return _read_lines(text, columns, source)
    usual = "," if suffix == ".csv" else "\t"
    return read_delimited(
        text, columns, source, delimiter=delimiter, usual=usual, header_optional=header_optional
    )


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            # Reading one byte too many checks the size of a pipe as well as of a file.
            data = file.read(limits.MAX_FILE_BYTES + 1)
    except FileNotFoundError as error:
        nearest = get_close_matches(path.name, [each.name for each in path.parent.glob("*")], n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else "Check the path."
        raise SinklensError(f"The file {path} does not exist. {hint}") from error
    except OSError as error:
        raise SinklensError(
            f"Could not read {path}: {error.strerror}. Give the path of a readable file."
        ) from error
    limits.check_bytes(len(data), path.name)
    return data


def _without_fence(text: str) -> str:
    """Text copied from a chat comes inside a Markdown fence. Its lines keep their numbers."""
    fenced = FENCED.fullmatch(text)
    return fenced[1] + fenced[2] if fenced else text


def _is_one_value_a_line(text: str, columns: Sequence[Column]) -> bool:
    # Excel saves its tab-separated tables as .txt too.
    needs_header = columns[0].chosen is not None or any(each.must_exist for each in columns[1:])
    return not needs_header and not has_header(text, columns)


def _read_lines(text: str, columns: Sequence[Column], source: str) -> Table:
    # Not splitlines, which also cuts at form feeds and Unicode's line separators.
    lines = text.rstrip("\n").split("\n")
    limits.check_rows(len(lines), source)
    filled = {number: line for number, line in enumerate(lines, 1) if line.strip()}
    rows = ((number, {0: line}) for number, line in filled.items())
    table = collect(rows, {columns[0].name: 0}, columns, source)
    if all("\t" in line for line in filled.values()):
        warn(f"Each line of {source} has a tab, but was read whole. A table needs a header.")
    elif padded := [number for number, line in filled.items() if line != line.rstrip()]:
        warn(
            f"{len(padded)} line(s) end in white space, which is kept and changes the tokens. "
            f"The first is {row_of(padded[0], source)}."
        )
    return table
