"""Parsing JSON and JSON lines alike, with numbers left as the text that they were written as."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from sinklens.errors import SinklensError
from sinklens.prompts.tables import limits
from sinklens.prompts.tables.table import Unreadable, row_of

REPEATED_KEY = Unreadable("is given twice. Delete one of the two keys")
# Files that were joined have a byte-order mark between their values.
BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


def parse_values(text: str, source: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with the line on which it starts."""
    decoder = json.JSONDecoder(
        parse_int=str,
        parse_float=str,
        # Python writes NaN for what pandas holds as missing.
        parse_constant=lambda word: None if word == "NaN" else word,
        object_pairs_hook=_mark_repeated_keys,
    )
    line, start, end, n_values = 1, 0, 0, 0
    while (position := _skip_space(text, end)) < len(text):
        line += text.count("\n", start, position)
        start = position
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            begun = f", in the value that starts in row {line}" if line != error.lineno else ""
            raise SinklensError(
                f"Invalid JSON in {row_of(error.lineno, source)}{begun}: "
                f"{error.msg.removesuffix(' at')} at character {error.colno}. Correct it there."
            ) from error
        except RecursionError:
            raise _too_deep(row_of(line, source)) from None
        if _nesting(value) > limits.MAX_JSON_NESTING:
            raise _too_deep(row_of(line, source))
        n_values += 1
        limits.check_rows(n_values, source)
        yield line, value


def _skip_space(text: str, position: int) -> int:
    space = BETWEEN_VALUES.match(text, position)
    return space.end() if space else position


def _mark_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # Left to itself, the parser keeps the last value of a key and says nothing.
    members = dict(pairs)
    if len(members) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        members.update({key: REPEATED_KEY for key, count in counts.items() if count > 1})
    return members


def _nesting(value: object) -> int:
    depth, level = 0, [value]
    while containers := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [
            child
            for each in containers
            for child in (each.values() if isinstance(each, dict) else each)
        ]
    return depth


def _too_deep(where: str) -> SinklensError:
    return SinklensError(
        f"The JSON in {where} is nested deeper than the limit of {limits.MAX_JSON_NESTING} "
        "levels. Save the rows as a flat list of objects."
    )
