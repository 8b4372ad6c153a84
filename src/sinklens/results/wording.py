"""Numbers and their intervals, in words."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from math import nan

import numpy as np
import pandas as pd
import xarray as xr

from sinklens.results.paired import LEVEL

CONTROL_LABELS = {"position": "position shift", "other_filler": "other filler", "prose": "prose"}
_CONDITION_LABELS = {"plain": "plain", "filled": "filler", "arm": "ARM", **CONTROL_LABELS}
BASELINE_LABELS = {"plain": "the plain run", "position": "the position control"}

Form = Callable[[float], str]

_SMALLEST = 1e-4  # Anything nearer to 0 is written as 0.00.
_MOST_DIGITS = 5  # An interval that needs more to show is rounding error.


def condition_label(name: str) -> str:
    """A built-in condition in words. A user's keeps its name."""
    return _CONDITION_LABELS.get(name) or re.sub(r"^random_(\d+)$", r"random \1", name)


class Written(str):
    """A number or an estimate in words, which keeps its values for CSV files and LaTeX.

    Attributes:
        numbers: Unrounded, and in the unit that the words show. NaN is a missing value.
        parts: What each of the numbers adds to the heading of its column in a CSV file.
        unit: "%", "points" or nothing.
        is_signed: Whether a positive number is written with its plus.
    """

    numbers: tuple[float, ...]
    parts: tuple[str, ...]
    unit: str
    is_signed: bool


def written(
    text: str,
    *numbers: float | np.floating,
    parts: tuple[str, ...] = ("", " low", " high"),
    unit: str = "",
    is_signed: bool = False,
) -> Written:
    """Return `text` with the numbers that it shows: by default, a value and any interval."""
    cell = Written(text)
    cell.numbers = tuple(map(float, numbers))
    cell.parts, cell.unit, cell.is_signed = parts, unit, is_signed
    return cell


MISSING = written("–", nan)


def span(values: Sequence[float], form: Form) -> str:
    """Such as "2% to 5%", or one number where both ends read the same."""
    return " to ".join(dict.fromkeys([form(min(values)), form(max(values))]))


def number(value: float | np.floating) -> str:
    """Write two significant digits, or the whole number where it is 10 or above."""
    return _rounded(float(value))


def percent(value: float | np.floating) -> str:
    return _rounded(100 * float(value), "%")


def signed(value: float | np.floating) -> str:
    return _rounded(float(value), is_signed=True)


def points(change: float | np.floating) -> str:
    """Write a change in a share, in percentage points."""
    return _rounded(100 * float(change), "points", is_signed=True)


def _rounded(value: float, unit: str = "", is_signed: bool = False, digits: int = 2) -> Written:
    if np.isnan(value):
        return written("undefined", value, unit=unit)
    sign = "+" if is_signed else ""
    if abs(value) < _SMALLEST:
        text = "0.00" if value else "0"
    elif abs(value) >= 10 ** (digits - 1):
        text = f"{value:{sign},.0f}"
    else:
        text = f"{value:{sign}#,.{digits}g}".rstrip(".")
    return written(f"{text}%" if unit == "%" else text, value, unit=unit, is_signed=is_signed)


def capitalised(words: str) -> str:
    """Unlike `str.capitalize`, this keeps the case of the rest, as in "KV cache"."""
    return words[:1].upper() + words[1:]


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def listed(items: Iterable[str]) -> str:
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def ranges(numbers: Sequence[int]) -> str:
    """Write rising whole numbers in short, such as "0, 1, 4 to 9"."""
    parts = []
    for _, grouped in groupby(enumerate(numbers), lambda entry: entry[1] - entry[0]):
        adjacent = [str(value) for _, value in grouped]
        parts += [f"{adjacent[0]} to {adjacent[-1]}"] if len(adjacent) > 2 else adjacent
    return ", ".join(parts)


def with_share(n: int, total: int) -> str:
    if not total:
        return written("0", 0)
    return written(f"{n:,} ({n / total:.0%})", n, 100 * n / total, parts=("", " (%)"))


def tally(types: xr.DataArray, names: Iterable[str]) -> str:
    """Such as "3 general, 0 language and 1 semantic"."""
    return listed(f"{int((types == name).sum()):,} {name}" for name in names)


def quote(cell: xr.Dataset | pd.Series, form: Form = number) -> str:
    """Write one estimate, such as "0.42 [0.40, 0.45]", in digits enough to tell its ends apart."""
    values = [float(cell.get(name, nan)) for name in ("mean", "ci_low", "ci_high")]
    if np.isnan(values[0]):
        return written("an undefined amount", nan)
    if np.isnan(values[1]):
        values = values[:1]
    words = [form(value) for value in values]
    mean, unit = words[0], ""
    if isinstance(mean, Written):
        values, unit = [word.numbers[0] for word in words if isinstance(word, Written)], mean.unit
        for digits in range(3, _MOST_DIGITS + 1):
            if words[1:] and words[1] == words[2]:
                words = [_rounded(value, unit, mean.is_signed, digits) for value in values]
    has_interval = words[1:] and words[1] != words[2]
    text = "{} [{}, {}]".format(*words) if has_interval else mean
    return written(text, *values, unit=unit)


def is_clear(change: xr.Dataset) -> bool:
    """Return whether the interval and the exact test agree. A few outliers can fool either."""
    return bool(change["p_value"] < LEVEL and (change["ci_low"] > 0 or change["ci_high"] < 0))


def p_cell(p: float) -> str:
    return written("< 0.001", p) if p < 0.001 else number(p)


def p_value(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {number(p)}"


def without_and_with(means: xr.Dataset, form: Form = percent, of: str = "") -> str:
    """Such as "50% of heads without the filler and 25% with it"."""
    plain, filled = (quote(means.sel(condition=name), form) for name in ("plain", "filled"))
    return f"{plain}{of and f' of {of}'} without the filler and {filled} with it"
