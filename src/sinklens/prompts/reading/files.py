"""The one reader of prompt, relation and label files, in the forms that people save them in."""

import csv
import io
import os
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

import chardet

from sinklens.errors import SinklensError, warn
from sinklens.prompts.reading import tables
from sinklens.prompts.reading.hub import read_parquet
from sinklens.prompts.reading.json_tables import read_json
from sinklens.prompts.reading.tables import (
    QUESTION_MARKS,
    Column,
    Rows,
    Table,
    Unreadable,
    check_limit,
    choose_split,
    find_header,
    from_grid,
    n_filled,
    n_named,
    n_words,
    option,
    skip_other_tables,
    under_header,
)

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".txt")
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Excel saves CSV files in the first. The others are offered so that they do not pass for it.
CODE_PAGES = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "mac-roman"]
CODE_PAGES += ["gb18030", "big5", "cp932", "cp949"]
NAME_ENCODING = (
    f"Save the file as UTF-8, or if all of it has another encoding, name that with "
    f"{option('encoding')}. Excel's CSV is cp1252 in Western Europe and the Americas."
)
NAME_DELIMITER = f"name the delimiter with {option('delimiter')}"
QUIZ = re.compile(
    r"(?im)^[-* \t]*(?:\(?A[).:].*\s+[-* ]*\(?B[).:]|(?:(?:correct )?answer|ans|A) ?:)"
)
COMMAND = re.compile(
    r"(?:^|[.!] )(?:Add|Calculate|Compute|Convert|Count|Describe|Determine|Evaluate|Explain|Find"
    r"|Give|List|Multiply|Name|Prove|Say|Simplify|Solve|Spell|State|Translate|Write) [^.]*\.$"
)
SEP_LINE = re.compile(r'\A"?sep=(.)"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)


def read_table(
    path: str | Path,
    columns: Sequence[Column],
    *,
    header_optional: bool = False,
    header: Sequence[str] = (),
    split: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
) -> Table:
    """Read the rows of a file, where `columns` show which row is the header or which list is meant.

    With `header_optional`, a file with no row that names the columns has them in the order given.
    `header` holds the user's names for the columns of a file that has no such row.
    """
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on Excel's ~$ files)
    data, source, suffix = _read_bytes(path), path.name, path.suffix.lower() or ".txt"
    if suffix not in SUFFIXES:
        raise SinklensError(f"{source} is not a known format. Use one of: {', '.join(SUFFIXES)}.")
    if suffix == ".xlsx":
        rows, source = _sheet(data, columns, source, split)
    else:
        text = "" if suffix == ".parquet" else _decode(data, encoding, source)
        # Text copied from a chat comes inside a Markdown fence. Its lines keep their numbers.
        text = re.sub(r"(?s)\A(\s*)```\w* *(\n.*\n)```\s*\Z", r"\1\2", text)
        if "json" in suffix or re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text):
            return read_json(text, columns, source, split, header_optional, header)
        choose_split({"": text}, split, source)
        if suffix == ".parquet":
            return read_parquet(data, source)
        if sep_line := SEP_LINE.match(text):
            text, delimiter = text[sep_line.end() :], delimiter or sep_line[1]
        if suffix == ".txt" and delimiter is None and not (header or _is_table(text, columns)):
            return _read_lines(text, columns[0].name, source)
        if delimiter is None:
            headless = source if header_optional else None
            delimiter = _delimiter(text, columns, suffix, headless, len(header))
        rows = _read_csv(text, columns, source, delimiter)
    if header:
        return under_header(rows, header, columns, source)
    return from_grid(rows, columns, source, header_optional)


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            # Reading one byte too many checks the size of a pipe as well as of a file.
            data = file.read(tables.LIMITS["bytes"] + 1)
    except FileNotFoundError as error:
        nearest = get_close_matches(path.name, [each.name for each in path.parent.glob("*")], n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else "Check the path."
        raise SinklensError(f"The file {path} does not exist. {hint}") from error
    except OSError as error:
        raise SinklensError(f"Could not read {path}: {error.strerror}. Check the path.") from error
    check_limit(len(data), "bytes", path.name)
    if data.startswith(b"version https://git-lfs.github.com/spec/"):
        raise SinklensError(f"{path.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return data


def _decode(data: bytes, encoding: str | None, source: str) -> str:
    """The text, with no byte-order mark and with every line ending as a line feed."""
    try:
        # Unicode stays a candidate, as one option serves a study's prompts and its examples.
        detected = chardet.detect(
            data,
            max_bytes=len(data) + 1,
            include_encodings=[*UNICODE, *([encoding] if encoding else CODE_PAGES)],
            no_match_encoding=encoding or "utf-8",
            compat_names=False,
        )
        if not encoding and detected["encoding"] in CODE_PAGES:
            encoding = _excels_or_utf8(data, str(detected["encoding"]), source)
        else:
            encoding = detected["encoding"] or encoding or "utf-8"
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        where = f"row {len((data[: error.start] + b'.').splitlines())} of {source}"
        raise SinklensError(
            f"The text in {where} is not valid {encoding}. {NAME_ENCODING}"
        ) from error
    except (LookupError, ValueError) as error:
        raise SinklensError(f"Unknown text encoding {encoding!r}. {NAME_ENCODING}") from error
    # CR CR LF is what Python's csv module writes on Windows without newline="".
    text = re.sub("\r\r?\n|\r", "\n", text.lstrip("\ufeff"))
    if "\0" in text:
        row = text.count("\n", 0, text.index("\0")) + 1
        raise SinklensError(f"There is a zero byte in row {row} of {source}. {NAME_ENCODING}")
    return text


def _excels_or_utf8(data: bytes, likeliest: str, source: str) -> str:
    """Only Excel's code page is taken on a guess. Read as UTF-8, any other is then refused."""
    if data.decode(likeliest, "replace") != data.decode("cp1252", "replace"):
        return "utf-8"
    words = (word for word in data.decode("cp1252", "replace").split() if not word.isascii())
    warn(
        f"{source} is not Unicode, and was read as Windows-1252, as Excel saves it. If "
        f"{next(words, '')[:30]!r} is not what it says, give {option('encoding')}."
    )
    return "cp1252"


def _read_lines(text: str, name: str, source: str) -> Table:
    # Not splitlines, which also cuts at form feeds and Unicode's line separators.
    check_limit(text.rstrip("\n").count("\n") + 1, "rows", source)
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    table = Table(source, [(number, {name: line}) for number, line in lines.items()])
    if quiz := QUIZ.search(text):
        row = text.count("\n", 0, quiz.start()) + 1
        raise SinklensError(
            f"Each line of {source} would be a prompt, but row {row} looks like a choice or an "
            "answer. Save a quiz as CSV, with a header such as question,A,B,C,answer."
        )
    if 2 * sum("\t" in line.strip() for line in lines.values()) > len(lines):
        raise SinklensError(
            f"The lines of {source} hold tabs, as a table's do, and a table needs a header. Add "
            f"one, or name the columns with {option('header')}, such as question,answer. If the "
            "tabs are part of the prompts, save those as JSON."
        )
    if padded := [number for number, line in lines.items() if line != line.rstrip()]:
        warn(
            f"{len(padded)} line(s) end in white space, which is kept and changes the tokens. "
            f"The first is row {padded[0]} of {source}."
        )
    return table


def _csv_rows(text: str, delimiter: str, source: str, spaced: bool) -> Iterator[tuple[int, Any]]:
    # The module's own limit is process-wide, and below ours.
    csv.field_size_limit(max(csv.field_size_limit(), tables.LIMITS["characters"]))
    # Strict, or a quote that is never closed would swallow the rows after it.
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    number = 1
    try:
        for cells in reader:
            if len(cells) > tables.LIMITS["values"]:
                check_limit(len(cells), "values", f"row {number} of {source}")
            if "".join(cells).strip():
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise SinklensError(
            f"A quote in row {number} of {source} is not closed, or a value is too long ({error}). "
            f'Put the whole value in quotes and double ("") those inside it, or {NAME_DELIMITER}.'
        ) from error


def _top(text: str, delimiter: str, columns: Sequence[Column]) -> tuple[Rows, list[str]]:
    """The first rows, up to where a wrong delimiter breaks the quoting, and any header there."""
    rows: Rows = []
    with suppress(SinklensError):
        for number, cells in islice(_csv_rows(text, delimiter, "", False), tables.HEADER_ROWS):
            # Quotes are still on the names where a space stands before them.
            rows.append((number, [re.sub(r'^( +)"(.*)"$', r"\1\2", cell) for cell in cells]))
    return rows, [] if (at := find_header(rows, columns)) is None else rows[at][1]


def _delimiter(
    text: str, columns: Sequence[Column], suffix: str, headless: str | None, n_columns: int = 0
) -> str:
    """The one that gives the best header; counting commas in prose would not show it."""
    scores = {}
    for delimiter in ",;\t|" if suffix == ".csv" else "\t,;|":
        rows, header = _top(text, delimiter, columns)
        n_split = sum(n_filled(cells) > 1 for _, cells in rows)
        if n_columns:
            n_split = sum(len(cells) == n_columns for _, cells in rows)
        scores[delimiter] = n_named(columns, header), len(header) or n_split
    best, second = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
    if headless and not scores[best][0] and scores[best] == scores[second] != (0, 0):
        raise SinklensError(
            f"{headless} has no header, and its rows split at both {best!r} and {second!r}. "
            f"Add a header, or {NAME_DELIMITER}."
        )
    return best


def _is_table(text: str, columns: Sequence[Column]) -> bool:
    """Excel saves tables as .txt too, but a sentence with ", question," is no header."""
    if any(each.chosen for each in columns) or any(each.required for each in columns[1:]):
        return True
    rows, header = _top(text, delimiter := _delimiter(text, columns, ".txt", None), columns)
    if n_named(columns, header) > 1 or (delimiter == "\t" and n_filled(header) > 1):
        return True
    return bool(header) and header == rows[0][1] and not any(" " in name.strip() for name in header)


def _read_csv(text: str, columns: Sequence[Column], source: str, delimiter: str) -> Rows:
    # A tab is hard to type in a shell.
    delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise SinklensError(f"Give {option('delimiter')} one character or tab, not {delimiter!r}.")
    top, header = _top(text, delimiter, columns)
    # A space after the delimiter is layout if the header or first row has it too, or else text.
    later = [name for name in (header or (top[0][1] if top else []))[1:] if name.strip()]
    spaced = bool(later) and all(name.startswith(" ") for name in later)
    most = tables.LIMITS["rows"] + 1
    rows = list(islice(_csv_rows(text, delimiter, source, spaced), most))
    check_limit(len(rows), "rows", source)
    if (at := find_header(rows, columns)) is None:
        return rows
    # An unquoted delimiter cuts a value short, and an unquoted line break cuts a row in two.
    header, body = rows[at][1], rows[at + 1 :]
    width = max(place for place, name in enumerate(header, 1) if name.strip())
    widths = {len(cells) for _, cells in body}
    for number, cells in body if widths != {len(header)} else []:
        padded_alike = len(body) > 1 and len(widths) == 1
        if n_filled(cells[width:]) or (len(cells) > len(header) and not padded_alike):
            raise SinklensError(
                f"There are {len(cells)} values in row {number} of {source}, but the header names "
                f"{width}. Put quotes around a value that holds {delimiter!r}, or {NAME_DELIMITER}."
            )
    if short := [number for number, cells in body if len(cells) < width]:
        if columns[0].option and (names := columns[0].matches(header)):
            _check_line_breaks(body, header.index(names[0]), width, source)
        warn(
            f"{len(short)} row(s) have fewer values than the header, the first being row "
            f"{short[0]} of {source}. Their last cells were read as empty."
        )
    return rows


def _check_line_breaks(body: Rows, place: int, width: int, source: str) -> None:
    """Refuse a short row unless its question, which is the cell at `place`, is plainly whole."""
    questions = [cells[place].strip() if place < len(cells) else "" for _, cells in body]
    are_single_words = all(n_words(question) <= 1 for question in questions)
    # Where no question has a closing mark, as in sentences to complete, a capital shows a new one.
    are_unmarked = all(text[:1].isupper() and text[-1].isalnum() for text in questions)
    for index, (number, cells) in enumerate(body):
        if len(cells) >= width:
            continue
        question, following = questions[index], "".join(questions[index + 1 : index + 2])
        is_finished = question.endswith((*QUESTION_MARKS, "=")) or bool(COMMAND.search(question))
        if following[:1].islower() and question[:1].isupper():
            is_finished = False
        # The two halves of a row have one cell more between them than the header has.
        completes_previous = index > 0 and len(body[index - 1][1]) + len(cells) == width + 1
        could_be_half = len(cells) == place + 1 or completes_previous
        is_whole = is_finished or are_single_words or are_unmarked
        if not question or (could_be_half and not is_whole):
            raise SinklensError(
                f"There are fewer values in row {number} of {source} than in the header, and it "
                "may be half of a row. Put quotes around a value that spans lines. If the row is "
                "whole, end it with a delimiter for each cell that it lacks."
            )


def _sheet(
    data: bytes, columns: Sequence[Column], source: str, split: str | None
) -> tuple[Rows, str]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            check_limit(sum(member.file_size for member in archive.infolist()), "bytes", source)
        # Its warnings are about styles and extensions that would be lost on saving.
        with warnings.catch_warnings(action="ignore"):
            # A formula with no stored result looks like an empty cell, unless it is read twice.
            results, formulas = (
                load_workbook(io.BytesIO(data), read_only=True, data_only=data_only).worksheets
                for data_only in (True, False)
            )
            sheets = {
                sheet.title: rows
                for sheet, other in zip(results, formulas, strict=True)
                if (rows := list(_sheet_rows(sheet, other, source)))
            } or {"": []}
    except SinklensError:
        raise
    except Exception as error:  # A damaged workbook fails in the zip, XML or openpyxl layer.
        raise SinklensError(
            f"Could not read {source} as an Excel workbook ({error}). Save it again as .xlsx "
            "with no password, or as CSV."
        ) from error
    headed = {name: rows for name, rows in sheets.items() if find_header(rows, columns) is not None}
    candidates = headed if headed and not split else sheets
    name = choose_split(candidates, split, source)
    if split is None:
        others = {title: [row for _, row in sheets[title]] for title in sheets if title != name}
        skip_other_tables(others, name, columns[0], source)
    return sheets[name], f"{source}, sheet {name!r}" if len(sheets) > 1 else source


def _sheet_rows(results: Any, formulas: Any, source: str) -> Iterator[tuple[int, Any]]:
    # Some programs record a sheet's size wrongly, and openpyxl would stop reading there.
    results.reset_dimensions()
    formulas.reset_dimensions()
    for number, both in enumerate(zip(results.rows, formulas.rows, strict=True), 1):
        if n_filled(cells := [_as_typed(*cell) for cell in zip(*both, strict=True)]):
            check_limit(number, "rows", source)
            yield number, cells


def _as_typed(cell: Any, formula: Any) -> str | Unreadable | None:
    value, retype = cell.value, "Format the cell as text and type it again"
    if value is None:
        lost = formula.data_type == "f" and cell.data_type != "str"
        return Unreadable(f"is a formula with no stored result. {retype}") if lost else None
    if cell.data_type == "e":
        return Unreadable(f"is the spreadsheet error {value}. {retype}")
    if isinstance(value, str | bool):
        # Excel stores a carriage return in this form, which openpyxl leaves as it is.
        return re.sub("_x000D_\n?", "\n", value) if isinstance(value, str) else str(value).upper()
    if not isinstance(value, int | float):
        return Unreadable(f"is a date or time ({value}), as Excel makes of 1/2 or 3:40. {retype}")
    # Excel shows 15 digits; what lies beyond them is binary noise.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    if not (shown := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or "")):
        return f"{number:f}"
    # With the zeros and percent sign that the format shows, but never rounded.
    whole, _, decimals = f"{abs(number).scaleb(2 if shown[3] else 0):f}".partition(".")
    digits = f"{whole.zfill(len(shown[1]))}.{decimals.ljust(len(shown[2] or ''), '0')}"
    return f"{'-' if number < 0 else ''}{digits.rstrip('.')}{shown[3]}"
