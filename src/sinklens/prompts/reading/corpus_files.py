"""The files of a corpus, streamed: plain text in blocks, and tables row by row."""

import csv
import glob
import io
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import chardet

from sinklens.errors import SinklensError
from sinklens.prompts.reading.files import NAME_DELIMITER, NAME_ENCODING, UNICODE, read_table
from sinklens.prompts.reading.json_tables import read_json
from sinklens.prompts.reading.tables import (
    LIMITS,
    Column,
    Table,
    check_limit,
    choose_split,
    listing,
    n_filled,
    option,
    record,
)

_COMPRESSIONS = (".gz", ".zst", ".bz2", ".xz")
_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".xlsx": "xlsx",
}
_BLOCK = 65_536
_JSON_OBJECT = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_JSON_LINE = re.compile(r'\s*(\{.*\}|".*")\s*')
# CR CR LF is what Python's csv module writes on Windows without newline="".
_LINE_END = re.compile("\r\r?\n|\r")
_ABOUT_THE_DATA = re.compile(r"(?i)(readme|licen[cs]e|dataset_infos?)(\.\w+)?")


@dataclass(frozen=True)
class CorpusFile:
    """One file, with the options of `read_text` that say how to read it."""

    path: Path
    split: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: str | None = None

    @property
    def format(self) -> str:
        """The format that the file's ending names, or "text"."""
        if named := _FORMATS.get(ending_of(self.path)):
            return named
        if self.delimiter or self.header:
            return "csv"
        # Dumps of JSON lines often have no ending, and their braces are no prose.
        return "json" if _JSON_OBJECT.match(next(self.blocks(), "")) else "text"

    def blocks(self) -> Iterator[str]:
        """Yield the file's text in parts, with every line ending as a line feed."""
        with self._open_text() as file:
            is_first = True
            while block := file.read(_BLOCK):
                while block.endswith("\r") and (following := file.read(1)):
                    block += following
                if "\0" in block:
                    raise SinklensError(
                        f"{self.path.name} holds zero bytes, so it is no plain text. Unpack it if "
                        f"it is an archive, or else name its encoding with {option('encoding')}."
                    )
                if block.startswith("version https://git-lfs.github.com/spec/"):
                    raise SinklensError(
                        f"{self.path.name} is a Git LFS pointer, not the data. Run `git lfs pull`."
                    )
                yield _LINE_END.sub("\n", block.lstrip("\ufeff") if is_first else block)
                is_first = False

    def rows(self, column: Column) -> Iterator[dict[str, Any]]:
        if self.format == "xlsx":
            return self._sheet_rows(column)
        if self.format == "json":
            return self._json_rows(column)
        choose_split({"": self}, self.split, self.path.name)
        return self._csv_rows(column) if self.format == "csv" else self._columnar_rows()

    def _columnar_rows(self) -> Iterator[dict[str, Any]]:
        # load_dataset would report each use of these builders over the network.
        from datasets.packaged_modules.arrow.arrow import Arrow
        from datasets.packaged_modules.parquet.parquet import Parquet

        builder = partial(Parquet, batch_size=100) if self.format == "parquet" else Arrow
        files = glob.escape(str(self.path.absolute()))
        with self._explaining_errors():
            yield from builder(data_files=files).as_streaming_dataset("train")

    def _json_rows(self, column: Column) -> Iterator[dict[str, Any]]:
        # datasets cannot parse a row of over 1 MB, and on any error it loads the whole file.
        name = self.path.name
        with self._open_text() as file:
            lines = enumerate(iter(partial(file.readline, LIMITS["bytes"] + 1), ""), 1)
            filled = ((number, line) for number, line in lines if line.strip())
            first = list(islice(filled, 2))
            starts_with_row = bool(first and _JSON_LINE.fullmatch(first[0][1]))
            if starts_with_row and (len(first) > 1 or ending_of(self.path) != ".json"):
                choose_split({"": self}, self.split, name)
                for number, line in chain(first, filled):
                    yield _json_row(line, f"row {number} of {name}", column)
                return
            # One JSON value cannot be streamed.
            file.seek(0)
            text = file.read(LIMITS["bytes"] + 1)
        check_limit(len(text), "bytes", name)
        with _keeping_empty_rows():
            table = read_json(text, [column], name, self.split, False, self._header_names)
        # Objects that follow one another are numbered by their lines, so a gap is no empty row.
        if re.search(r"\}\s*\n\{", text):
            yield from (row for _, row in table.rows)
        else:
            yield from _with_empty_rows(table, first=1)

    def _csv_rows(self, column: Column) -> Iterator[dict[str, Any]]:
        # datasets reads CSV with pandas, which cuts a text at an unquoted comma without a word.
        csv.field_size_limit(2**31 - 1)
        with self._open_text() as file:
            header = self.header or file.readline().lstrip("\ufeff").rstrip("\r\n")
            delimiter = self._delimiter(header, column)
            names = next(csv.reader([header], delimiter="," if self.header else delimiter))
            is_spaced = not self.header and f"{delimiter} " in header
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
            if not column.matches(names):
                raise SinklensError(
                    f"{column.missing(names, f'row 1 of {self.path.name}')} The header must be the "
                    f"first row, or be given with {option('header')}."
                )
            for cells in filter(None, reader):
                where = f"row {reader.line_num + int(not self.header)} of {self.path.name}"
                if cells == names:
                    raise SinklensError(f"There is a second header in {where}. Delete it.")
                # A row with nothing in any of several columns is a spreadsheet's spacer.
                if len(names) > 1 and not n_filled(cells):
                    continue
                if len(cells) != len(names):
                    raise SinklensError(
                        f"There are {len(cells)} values in {where}, but the header names "
                        f"{len(names)}. Put quotes around a text that holds {delimiter!r} or a "
                        f"line break, or {NAME_DELIMITER}."
                    )
                texts = [_LINE_END.sub("\n", cell) for cell in cells]
                yield record(zip(names, texts, strict=True))

    def _delimiter(self, header: str, column: Column) -> str:
        """Return the given delimiter, or the one at which the header names the column."""
        if self.delimiter:
            return "\t" if self.delimiter in ("tab", r"\t") else self.delimiter
        usual = "\t,;|" if ending_of(self.path) == ".tsv" else ",;\t|"
        for delimiter in usual:
            if not self.header and column.matches(next(csv.reader([header], delimiter=delimiter))):
                return delimiter
        return usual[0]

    def _sheet_rows(self, column: Column) -> Iterator[dict[str, Any]]:
        with _keeping_empty_rows():
            table = read_table(self.path, [column], header=self._header_names, split=self.split)
        if len(table.names) > 1:
            return (row for _, row in table.rows)
        return _with_empty_rows(table, first=table.rows[0][0])

    @property
    def _header_names(self) -> list[str]:
        return [name.strip() for name in self.header.split(",")] if self.header else []

    @contextmanager
    def _open_text(self) -> Iterator[Any]:
        from fsspec.compression import compr
        from fsspec.utils import infer_compression

        decompress = compr[infer_compression(self.path.name)]
        with self._explaining_errors():
            with self.path.open("rb") as stored:
                start = decompress(stored, mode="rb").read(_BLOCK)
            encoding = self.encoding or _unicode_form(start)
            with self.path.open("rb") as stored:
                yield io.TextIOWrapper(decompress(stored, mode="rb"), encoding, newline="")

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except SinklensError:
            raise
        except UnicodeError as error:
            raise SinklensError(
                f"The text in {self.path.name} is not valid {self.encoding or 'Unicode'}. "
                f"{NAME_ENCODING}"
            ) from error
        except Exception as error:  # Each format and each compression has errors of its own.
            raise SinklensError(
                f"Could not read {self.path.name} ({type(error).__name__}: {str(error)[:200]}). "
                "Check that it is whole and in the format that its ending names."
            ) from error


def _json_row(line: str, where: str, column: Column) -> dict[str, Any]:
    check_limit(len(line), "bytes", where)
    try:
        # Files that were joined have a byte-order mark between their rows.
        row = json.loads(
            line.lstrip("\ufeff"), object_pairs_hook=record, parse_constant=lambda _: None
        )
    except json.JSONDecodeError as error:
        raise SinklensError(
            f"Invalid JSON in {where}: {error.msg.removesuffix(' at')} at character "
            f"{error.colno}. Correct it, with one object on each line."
        ) from error
    return row if isinstance(row, dict) else {column.name: row}


@contextmanager
def _keeping_empty_rows() -> Iterator[None]:
    """A `Table` warns that it skips empty rows, which `_with_empty_rows` puts back."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Skipped \d+ empty record")
        yield


def _with_empty_rows(table: Table, first: int) -> Iterator[dict[str, Any]]:
    filled = dict(table.rows)
    for number in range(first, max(filled) + 1):
        yield dict.fromkeys(table.names) | filled.get(number, {})


def _unicode_form(start: bytes) -> str:
    found = chardet.detect(
        start, include_encodings=UNICODE, no_match_encoding="utf-8", compat_names=False
    )["encoding"]
    return found if found and found not in ("ascii", "utf-8") else "utf-8-sig"


def ending_of(path: Path) -> str:
    """Return the ending that names a file's format, which stands before that of a compression."""
    if path.suffix.lower() in _COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix.lower()


def files_in(folder: Path, split: str | None, subset: str | None) -> list[Path]:
    """List a folder's data at any depth, by name. A split or a subset is a word of the path."""
    files = []
    for path in sorted(folder.rglob("*")):
        inside = path.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in inside.parts)
        is_chosen = all(
            re.search(rf"(?<![^\W_]){re.escape(word)}(?![^\W\d_])", inside.as_posix())
            for word in filter(None, (split, subset))
        )
        is_data = path.is_file() and not is_hidden and not _ABOUT_THE_DATA.fullmatch(path.name)
        if is_data and is_chosen:
            files.append(path)
    if not files:
        chosen = f" named for {listing([split, subset])}" if split or subset else ""
        raise SinklensError(f"The folder {folder} holds no files{chosen}. Check the path.")
    if len({_FORMATS.get(ending_of(path)) for path in files}) > 1:
        endings = sorted({ending_of(path) or path.name for path in files})
        raise SinklensError(
            f"The folder {folder} holds files of several formats: {listing(endings)}. Give one "
            "file, or a folder that holds only the corpus."
        )
    return files
