"""What every file is reduced to: numbered rows of named cells, and the columns wanted of them."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import zip_longest
from typing import Any, TypeVar

from sinklens.errors import SinklensError, warn

# Far above real use, and low enough to refuse a file before it fills the memory.
LIMITS = {
    "bytes": 256_000_000,
    "rows": 1_000_000,
    "values": 16_384,
    "characters": 1_000_000,
    "levels of nesting": 100,
}
HEADER_ROWS = 21
SURROGATE = re.compile("[\ud800-\udfff]")
UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")
# What JSON makes of \boxed, \frac, \right, \times or \neq when the backslash is not doubled.
CONTROL = re.compile(
    r"[\a\x08\v\f](?=[A-Za-z])|\r(?=[a-z])|\n(?=(?:eq|abla|otin)(?![a-z]))"
    r"|\t(?=(?:imes|ext\w*|heta|herefore|anh?|au|o|frac|binom|riangle|ilde)(?![a-z]))"
)
QUESTION_MARKS = ("?", "？", "؟")
SENTENCE_WORDS = 5
"""Text of this many words is taken for a sentence, and shorter text for a name or a category."""
Value = TypeVar("Value")
Rows = list[tuple[int, Any]]
"""Each with its number, from 1: the line it starts on, its row in a sheet, or its place."""


class BadRows(SinklensError):
    """Rows that cannot be read, with the cause for each by its index. The others may be sound."""

    def __init__(self, causes: dict[int, str]) -> None:
        super().__init__(next(iter(causes.values())))
        self.causes = causes


@dataclass(frozen=True)
class Unreadable:
    """A cell with no text to give. That is an error only in a column that is read."""

    reason: str


TWICE = Unreadable("is given twice. Delete or rename one of the two")


@dataclass(frozen=True)
class Column:
    """A column to read, under whichever of its usual names a file gives it."""

    name: str
    spellings: tuple[str, ...]
    """Groups of names, the best group first. Two names of one group in a file are ambiguous."""
    required: bool = True
    chosen: str | None = None
    """The name that the user gave through the keyword `option`. No other is tried."""
    option: str | None = None

    def matches(self, names: Iterable[Any]) -> list[str]:
        texts = [name for name in names if isinstance(name, str)]
        if self.chosen in texts:
            return [self.chosen]
        for group in self.spellings if self.chosen is None else [plain_name(self.chosen)]:
            if found := [name for name in texts if plain_name(name) in group.split()]:
                return found
        return []

    def find(self, names: Sequence[str], where: str) -> str | None:
        found = self.matches(names)
        if len(found) > 1:
            raise SinklensError(
                f"More than one column in {where} could hold the {self.name}: "
                f"{listing(found)}. {self._how_to_name}"
            )
        if not found and (self.required or self.chosen):
            raise SinklensError(self.missing(names, where))
        return found[0] if found else None

    def missing(self, names: Sequence[str], where: str) -> str:
        """The message that this column is not among `names`."""
        nearest = get_close_matches(wanted := self.chosen or self.name, names, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        return (
            f"No column named {wanted!r} in {where}, which has: {listing(names)}.{hint} "
            f"{self._how_to_name}"
        )

    @property
    def _how_to_name(self) -> str:
        if self.option:
            return f"Name the column with {option(self.option)}, or in a header."
        return "Change the header."

    def text(self, cell: object, where: str) -> str | None:
        if is_blank(cell):
            if not self.required:
                return None
            problem = "is empty. Fill it in or delete the row"
        elif isinstance(cell, int | float):
            return str(cell).lower()
        elif not isinstance(cell, str):
            problem = getattr(cell, "reason", "is a list, an object or binary data, not text")
        elif surrogate := SURROGATE.search(cell):
            problem = f"holds half a character, the lone surrogate {surrogate[0]!r}. Remove it"
        else:
            check_limit(len(cell), "characters", where)
            return cell
        other = f" To read another column, use {option(self.option)}." if self.option else ""
        raise SinklensError(f"The {self.name} in {where} {problem}.{other}")


class Table:
    """Rows that are dicts. `typed` says that the format can hold lists, as JSON can and CSV not."""

    def __init__(self, source: str, rows: Rows, typed: bool = False) -> None:
        check_limit(len(rows), "rows", source)
        self.source, self.typed = source, typed
        self.rows = [(number, row) for number, row in rows if n_filled(row.values())]
        self.names = list(dict.fromkeys(name for _, row in self.rows for name in row))
        if not self.rows:
            raise SinklensError(f"{source} is empty: it has no rows to read. Add at least one.")
        if empty := [number for number, row in rows if not n_filled(row.values())]:
            warn(f"Skipped {len(empty)} empty record(s), the first in row {empty[0]} of {source}.")

    def origin(self, index: int) -> str:
        return f"row {self.rows[index][0]} of {self.source}"

    def cells(self, name: str | None) -> list[Any]:
        cells = (row.get(name) for _, row in self.rows)
        # Arrow's nested values can be whole articles, so they are converted only when wanted.
        return [cell.as_py() if hasattr(cell, "as_py") else cell for cell in cells]

    def find(self, column: Column, names: Sequence[str]) -> str | None:
        """Which of `names` holds `column`. Copies of one column under two names count once."""
        found = column.matches(names)
        copies = [name for name in found[1:] if self.cells(name) == self.cells(found[0])]
        return column.find([name for name in names if name not in copies], self.source)

    def map_rows(self, read_row: Callable[..., Value], *columns: Iterable[Any]) -> list[Value]:
        """Call `read_row` with each row's values in `columns`, and report all bad rows at once."""
        values, causes = [], {}
        for index, cells in enumerate(zip(*columns, strict=True)):
            try:
                values.append(read_row(*cells))
            except SinklensError as error:
                causes[index] = str(error)
        if causes:
            raise BadRows(causes)
        return values

    def origins(self) -> list[str]:
        return [self.origin(index) for index in range(len(self.rows))]

    def texts(self, column: Column) -> list[str | None]:
        cells = self.cells(column.find(self.names, self.source))
        return [column.text(cell, self.origin(index)) for index, cell in enumerate(cells)]


def from_grid(rows: Rows, columns: Sequence[Column], source: str, header_optional: bool) -> Table:
    """Name the cells of `rows`, which are lists, after the row that is their header."""
    if not rows:
        return Table(source, [])
    at, wanted = find_header(rows, columns), [column.name for column in columns]
    if at is None and header_optional:
        table = in_order(rows, columns, source)
        warn(
            f"Found no header, so {table.origin(0)} was read as values: {listing(rows[0][1])}. If "
            f"that is a header, replace it with {listing(wanted)}; if not, add those above it."
        )
        return table
    if at is None:
        # The search for the columns will fail; let it show the row that is most like a header.
        at = rows.index(max(rows[:HEADER_ROWS], key=lambda row: n_filled(row[1])))
    (top, header), title, body = rows[at], rows[:at], rows[at + 1 :]
    names = [cell if isinstance(cell, str) else "" for cell in header]
    if columns[0].option and not columns[0].matches(names):
        raise _no_header(columns[0], names, f"row {top} of {source}")
    for column in columns[: None if header_optional else 1]:
        if not column.matches(names):
            column.find(names, f"row {top} of {source}")
    # In a list of opposites, "input,output" is a pair, and the rows above it are no title.
    if header_optional and {n_filled(cells) for _, cells in title} == {n_filled(header)}:
        raise SinklensError(
            f"Either row {top} of {source} is the header, or it and the rows above are values. "
            f"Delete the rows above it, or add a first row that names {listing(wanted)}."
        )
    # Files that were joined repeat their header, and a title can be a column's name.
    plain = [plain_name(name) for name in names]
    for number, cells in body:
        under_title = number == body[0][0] and n_filled(header) == 1 and n_named(columns, cells)
        same = (
            plain_name(str(cell or "")) == name for cell, name in zip(cells, plain, strict=True)
        )
        if under_title or (len(cells) == len(plain) and all(same)):
            raise SinklensError(
                f"There is a second header in row {number} of {source}, after the one in row "
                f"{top}. Delete one of them."
            )
    for number, cells in title:
        if columns[0].option and looks_like_problem(cells):
            raise SinklensError(
                f"There seems to be a problem in row {number} of {source}, above the header in "
                f"row {top}. Move it below the header, or delete it if it is a title."
            )
    if title:
        skipped = listing(" ".join(str(cell or "") for cell in row).strip() for _, row in title)
        warn(f"The header is row {top} of {source}. Skipped as a title: {skipped}.")
    named = [(number, record(zip_longest(names, cells[: len(names)]))) for number, cells in body]
    return Table(source, named)


def _no_header(column: Column, cells: list[str], where: str) -> SinklensError:
    """The error for a first row that names no question: it is another header, or none at all."""
    choices = list("ABCDEFGHIJ"[: len(cells) - 2]) if len(cells) > 3 else []
    example = ",".join(["question", *choices, "answer"][: len(cells)])
    fix = f"name its columns in order with {option('header')}, such as {example}."
    if column.chosen is None and looks_like_problem(cells):
        return SinklensError(
            f"No column named {column.name!r} in {where}, which looks like a problem and not a "
            f"header: {listing(cells)}. Add a header to the file, or {fix}"
        )
    return SinklensError(f"{column.missing(cells, where)} If the file has no header, {fix}")


def under_header(rows: Rows, names: Sequence[str], columns: Sequence[Column], source: str) -> Table:
    """Read `rows`, which are lists, under the names that the user gave for a missing header."""
    if not rows:
        return Table(source, [])
    if n_named(columns, rows[0][1]):
        warn(f"{source} has a header of its own, which was read in place of {listing(names)}.")
        return from_grid(rows, columns, source, header_optional=False)
    for number, cells in rows:
        if len(cells) < len(names) or n_filled(cells[len(names) :]):
            raise SinklensError(
                f"There are {len(cells)} values in row {number} of {source}, but "
                f"{option('header')} names {len(names)}. Name every column, and put quotes around "
                "a value that holds the delimiter or spans lines."
            )
    first, *later = (max(map(n_words, texts_in(cells)), default=0) for _, cells in rows[:10])
    if later and first <= 1 < min(later) and not re.search(r"\d", "".join(texts_in(rows[0][1]))):
        raise SinklensError(
            f"There seems to be a header in row {rows[0][0]} of {source}: {listing(rows[0][1])}. "
            f"Leave out {option('header')}, and name the question with {option('column')}."
        )
    return Table(source, [(n, record(zip(names, cells, strict=False))) for n, cells in rows])


def in_order(rows: Rows, columns: Sequence[Column], source: str) -> Table:
    """Read `rows`, which have no header, as the values of `columns`."""
    names, (top, first) = [column.name for column in columns], rows[0]
    if any(column.matches([cell]) for column, cell in zip(columns, first, strict=False)):
        # A header that names only some of the columns must not pass for a row of values.
        for column in columns:
            column.find([str(cell) for cell in first], f"row {top} of {source}")
    for number, cells in rows:
        if (more := n_filled(cells[len(names) :])) or n_filled(first) < len(names):
            raise SinklensError(
                f"There are {'more' if more else 'fewer'} than {len(names)} values in row {number} "
                f"of {source}. Add a header that names {listing(names)}, under it if it is a title."
            )
    return Table(source, [(n, dict(zip(names, cells, strict=False))) for n, cells in rows])


def find_header(rows: Rows, columns: Sequence[Column]) -> int | None:
    """The index of the first row that names the most columns."""
    counts = [n_named(columns, cells) for _, cells in rows[:HEADER_ROWS]]
    if not any(counts):
        return None
    if (at := counts.index(max(counts))) and counts[at] == 1:
        # One match could be a value, such as "text", in the middle of a table with other names.
        (before, above), (number, cells) = rows[at - 1 : at + 1]
        if before == number - 1 and n_filled(above) >= max(n_filled(cells), 2):
            return None
    return at


def n_named(columns: Sequence[Column], names: Collection[Any]) -> int:
    """How many of `columns` are among `names`; 0 if a required one is not."""
    found = [column for column in columns if column.matches(names)]
    return len(found) if all(column in found for column in columns if column.required) else 0


def record(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Unlike `dict`, this does not keep the last value of a repeated name in silence."""
    cells: dict[str, Any] = {}
    for name, cell in pairs:
        cells[name] = TWICE if name in cells else cell
    return cells


def choose_split(tables: dict[str, Any], split: str | None, source: str) -> str:
    """Among a data set's splits, sheets, or lists in JSON. A lone table has the name ""."""
    if split in tables or (split is None and len(tables) == 1):
        return split or next(iter(tables))
    problem = "more than one table" if split is None else f"no table named {split!r}"
    # Relation and label files have no such option.
    fix = f"Keep one, or for problems use {option('split')} to choose from: {listing(tables)}"
    if not any(tables):
        fix = f"Leave out {option('split')}"
    raise SinklensError(f"{source} has {problem}. {fix}.")


def check_limit(count: int, unit: str, where: str) -> None:
    if count > LIMITS[unit]:
        raise SinklensError(
            f"There are more than the limit of {LIMITS[unit]:,} {unit} in {where}. Keep only "
            "what you need, with each row on a line of its own."
        )


def option(name: str) -> str:
    """An option's name for a message, which may reach the command line or a notebook."""
    return f"--{name.replace('_', '-')} ({name}= in Python)"


def listing(names: Iterable[object]) -> str:
    shown = [repr(str(name)[:40]) for name in names if not is_blank(name)]
    return ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "")


def plain_name(name: str) -> str:
    """A name without the differences that people do not mean: case, spaces, and _ or -."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def n_filled(cells: Iterable[object]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def texts_in(cell: Any) -> Iterator[str]:
    """Every text in a cell, however deep in lists and objects it lies."""
    if isinstance(cell, str):
        yield cell
    elif isinstance(cell, dict | list | tuple):
        for part in cell.values() if isinstance(cell, dict) else cell:
            yield from texts_in(part)


def n_words(text: str) -> int:
    """In scripts that are written without spaces, two characters count as a word."""
    n_spaced = sum(any(map(str.isalnum, word)) for word in text.split())
    return n_spaced + len(UNSPACED.findall(text)) // 2


def looks_like_problem(row: Any) -> bool:
    """Whether a row holds a question, or a sentence with a value beside it, as no title does."""
    texts = [text.strip() for text in texts_in(row) if text.strip()]
    if any(text.endswith(QUESTION_MARKS) and n_words(text) > 1 for text in texts):
        return True
    return len(texts) > 1 and max(map(n_words, texts)) >= SENTENCE_WORDS


def skip_other_tables(others: dict[str, Any], read: str, column: Column, source: str) -> None:
    """Leave out the sheets or lists that lack the columns, unless they seem to hold problems."""
    for name, rows in others.items():
        if column.option and any(map(looks_like_problem, rows)):
            raise SinklensError(
                f"In {source}, {name!r} seems to hold problems, but does not name their "
                f"{column.name}. Give it the names that {read!r} has, or say which of the two to "
                f"read with {option('split')}."
            )
    if others:
        warn(f"Ignored in {source}, for want of the expected columns: {listing(others)}.")


def check_backslashes(where: str, *cells: Any) -> None:
    keys = [list(cell) for cell in cells if isinstance(cell, dict)]
    for text in texts_in([cells, keys]):
        if match := CONTROL.search(text):
            raise SinklensError(
                f"There is a control character in {where}: {text[match.start() :][:8]!r}. JSON "
                r"makes one of \frac or \boxed with a single backslash. Write \\frac and \\boxed."
            )
