"""Finding the rows in JSON: as lines, in a list, wrapped in an object, or column by column."""

from collections.abc import Iterator, Sequence
from typing import Any

from sinklens.errors import SinklensError
from sinklens.prompts.tables import limits
from sinklens.prompts.tables.columns import Column, count_named, listing, locate, option
from sinklens.prompts.tables.grid import Row, read_grid, read_in_order
from sinklens.prompts.tables.json_text import REPEATED_KEY, parse_values
from sinklens.prompts.tables.splits import choose_split, refuse_split
from sinklens.prompts.tables.table import Table, collect, is_blank, no_rows, row_of, warn

# A list of bare strings could be tags or templates, so its key must say that it is the data.
DATA_KEYS = {"data", "examples", "items", "records", "rows", "samples"}


def read_json(
    text: str, columns: Sequence[Column], source: str, split: str | None, header_optional: bool
) -> Table:
    items = list(parse_values(text, source))
    document = items[0][1] if len(items) == 1 else None
    if header_optional and isinstance(document, dict):
        document = _with_named_rows(document)
    if isinstance(document, dict) and (tables := _tables(document, columns, source, split)):
        document = tables[choose_split(list(tables), split, source)]
    else:
        refuse_split(split, source)
    if isinstance(document, dict):
        document = _records_from_columns(document, columns, source)
    if isinstance(document, list):
        limits.check_rows(len(document), source)
        items = list(enumerate(document, 1))
    return _read_items(items, columns, source, header_optional)


def _with_named_rows(document: dict[str, Any]) -> dict[str, Any]:
    """pandas's "split" layout has its header apart from the rows, and in any order."""
    names, rows = document.get("columns"), document.get("data")
    if not isinstance(names, list) or not isinstance(rows, list):
        return document
    if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
        return document
    return {**document, "data": [dict(zip(map(str, names), row, strict=True)) for row in rows]}


def _is_record(value: object, columns: Sequence[Column]) -> bool:
    if not isinstance(value, dict):
        return False
    plain_keys = [key for key, member in value.items() if not isinstance(member, dict | list)]
    return count_named(columns, plain_keys) > 0


def _lists(wrapper: dict[str, Any], source: str, path: str = "") -> Iterator[tuple[str, list]]:
    for key, member in wrapper.items():
        if member is REPEATED_KEY:
            raise SinklensError(f"The key {key!r} in row 1 of {source} {member.reason}.")
        if isinstance(member, list):
            yield path + key, member
        elif isinstance(member, dict):
            yield from _lists(member, source, f"{path}{key}.")


def _tables(
    wrapper: dict[str, Any], columns: Sequence[Column], source: str, split: str | None
) -> dict[str, Any]:
    """What in `wrapper` could hold the rows, each under its dotted path; "." is the whole."""
    lists = dict(_lists(wrapper, source))
    if split is not None:
        return {**lists, ".": wrapper}
    likely: dict[str, Any] = {
        path: items
        for path, items in lists.items()
        if path.rpartition(".")[2].casefold() in DATA_KEYS
        or any(_is_record(item, columns) for item in items)
    }
    if count_named(columns, [key for key in wrapper if key not in likely]):
        return {".": wrapper, **likely}
    others = {path: items for path, items in lists.items() if items and path not in likely}
    nested = {path: items for path, items in others.items() if isinstance(items[0], dict | list)}
    if likely and nested:
        warn(f"Ignored in {source}, for want of the expected keys: {listing(nested)}.")
    if not likely and not nested and others:
        raise SinklensError(
            f"No key in {source} names the {columns[0].name}. If one of its lists holds the rows, "
            f"use {option('split')} to choose from: {listing(others)}."
        )
    # A list with the wrong keys is still read, because its own error is the most useful one.
    return likely or nested


def _records_from_columns(
    document: dict[str, Any], columns: Sequence[Column], source: str
) -> list[dict[str, Any]] | None:
    """Rows from a list of values per column, or from pandas's object of values per column."""
    keys = list(document)
    wanted = {keys[at]: document[keys[at]] for at in locate(columns, keys, source).values()}
    if all(isinstance(values, list) for values in wanted.values()):
        wanted = {key: dict(enumerate(values)) for key, values in wanted.items()}
    elif not all(map(_is_keyed_by_row, wanted.values())):
        return None
    labels, *other_labels = wanted.values()
    if any(other.keys() != labels.keys() for other in other_labels):
        raise SinklensError(
            f"The columns {listing(wanted)} of {source} do not have the same rows, so their "
            "values cannot be paired. Write null for a missing value."
        )
    return [{key: values[label] for key, values in wanted.items()} for label in labels]


def _is_keyed_by_row(values: object) -> bool:
    return isinstance(values, dict) and all(key.isdigit() for key in values)


def _read_items(
    items: list[tuple[int, Any]], columns: Sequence[Column], source: str, header_optional: bool
) -> Table:
    first = next((item for _, item in items if not is_blank(item) and item not in ({}, [])), None)
    if first is None:
        raise no_rows(source)
    for number, item in items:
        if not is_blank(item) and _kind(item) != _kind(first):
            raise SinklensError(
                f"There is {_kind(item)} in {row_of(number, source)}, but the first row is "
                f"{_kind(first)}. Write every row in the same form."
            )
    if isinstance(first, list):
        rows = [Row(number, item) for number, item in items if not is_blank(item)]
        return _read_lists([row for row in rows if row.n_filled], columns, source, header_optional)
    if isinstance(first, dict):
        records = [(number, {} if is_blank(item) else item) for number, item in items]
    else:
        # A bare value is a row that holds only the first column.
        records = [(number, {columns[0].name: item}) for number, item in items]
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    located = {name: keys[at] for name, at in locate(columns, keys, source).items()}
    return collect(records, located, columns, source)


def _read_lists(
    rows: list[Row], columns: Sequence[Column], source: str, header_optional: bool
) -> Table:
    if rows and header_optional:
        # JSON has no titles and seldom a header, so here it is a header that needs saying.
        if not count_named(columns, rows[0].names):
            return read_in_order(rows, columns, source)
        warn(
            f"Read {row_of(rows[0].number, source)} as a header: {listing(rows[0].names)}. If "
            "those are values, move them further down."
        )
    return read_grid(rows, columns, source, header_optional)


def _kind(item: object) -> str:
    if isinstance(item, dict):
        return "an object"
    return "a list" if isinstance(item, list) else "a bare value"
