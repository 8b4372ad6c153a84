"""Numbers and their intervals, in words."""

import re
from collections.abc import Callable, Iterable, Sequence
from math import isclose

import numpy as np
import pandas as pd
import xarray as xr

from sinklens.results.means import overall
from sinklens.results.paired import LEVEL

CONTROL_LABELS = {"position": "position shift", "other_filler": "other filler", "prose": "prose"}
_CONDITION_LABELS = {"plain": "plain", "filled": "filler", "arm": "ARM", **CONTROL_LABELS}
BASELINE_LABELS = {"plain": "the plain run", "position": "the position control"}
PLACES = {
    "between": "just before the question",
    "before": "at the start of the prompt",
    "after": "after the question",
}

Form = Callable[[float], str]


def condition_label(name: str) -> str:
    """A built-in condition in words. A user's keeps its name."""
    return _CONDITION_LABELS.get(name) or re.sub(r"^random_(\d+)$", r"random \1", name)


class Written(str):
    """A number or an estimate in words, which keeps its unrounded `numbers` for a CSV file.

    They are in the units that the words show: a value, and then any interval's two ends.
    """

    numbers: tuple[float, ...] = ()


def _written(text: str, *numbers: float | np.floating) -> Written:
    written = Written(text)
    written.numbers = tuple(map(float, numbers))
    return written


def prompt_column(result: xr.Dataset) -> str:
    """Head a column of prompt labels. Under "Prompt" they lead to the pages of the run's own."""
    return "Number" if "own_prompts" in result.attrs else "Prompt"


def span(values: Sequence[float], form: Form) -> str:
    """Such as "2% to 5%", or one number where both ends read the same."""
    return " to ".join(dict.fromkeys([form(min(values)), form(max(values))]))


def in_studies(n_studies: int) -> str:
    return "In the one study that measured it" if n_studies == 1 else f"In {n_studies} studies"


def number(value: float | np.floating) -> str:
    """Two significant digits, or more where the number is 10 or above."""
    if np.isnan(value):
        return "undefined"
    if abs(float(value)) >= 10:
        return _written(f"{value:,.0f}", value)
    return _written(f"{value:#.2g}".rstrip(".") if value else "0", value)


def percent(value: float | np.floating) -> str:
    return "undefined" if np.isnan(value) else _written(f"{number(100 * value)}%", 100 * value)


def signed(value: float | np.floating) -> str:
    return _written(f"+{number(value)}", value) if value > 0 else number(value)


def points(change: float | np.floating) -> str:
    """A change in a share, in percentage points."""
    return signed(100 * change)


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def listed(items: Iterable[str]) -> str:
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def with_share(n: int, total: int) -> str:
    return f"{n:,} ({n / total:.0%})" if total else "0"


def tally(types: xr.DataArray, names: Iterable[str]) -> str:
    """Such as "3 general, 0 language and 1 semantic"."""
    return listed(f"{int((types == name).sum()):,} {name}" for name in names)


def quote(cell: xr.Dataset | pd.Series, form: Form = number) -> str:
    """One estimate in words, such as "0.42 [0.40, 0.45]"."""
    mean, low, high = (float(cell.get(name, np.nan)) for name in ("mean", "ci_low", "ci_high"))
    if np.isnan(mean):
        return "an undefined amount"
    if np.isnan(low) or isclose(low, high):
        return form(mean)
    words = [form(value) for value in (mean, low, high)]
    numbers = [value for word in words for value in getattr(word, "numbers", ())]
    return _written(f"{words[0]} [{words[1]}, {words[2]}]", *numbers)


def is_clear(change: xr.Dataset) -> bool:
    """Only if the interval and the exact test agree: a few outliers can fool either."""
    return bool(change["p_value"] < LEVEL) and _leaves_out_zero(change)


def _leaves_out_zero(change: xr.Dataset) -> bool:
    return bool(change["ci_low"] > 0 or change["ci_high"] < 0)


def p_value(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {number(p)}"


def quote_each(means: xr.Dataset, form: Form = number, but: Iterable[str] = ()) -> str:
    """The estimate under each condition or control `but` some, such as "prose 0.4; ARM 0.1"."""
    by = "control" if "control" in means.dims else "condition"
    names = [name for name in means[by].values.tolist() if name not in but]
    return "; ".join(f"{condition_label(n)} {quote(means.sel({by: n}), form)}" for n in names)


def quote_controls(result: xr.Dataset, variable: str, form: Form = number, but: str = "") -> str:
    """A sentence, led by a space, with the average under each control `but` one; or nothing."""
    name = f"control_{variable}"
    quoted = name in result and quote_each(overall(result, name), form, [but])
    return f" Controls: {quoted}." if quoted else ""


def quote_others(means: xr.Dataset, form: Form = number) -> str:
    """The same for the conditions besides plain and filled."""
    quoted = quote_each(means, form, ["plain", "filled"])
    return f" For comparison: {quoted}." if quoted else ""


def without_and_with(means: xr.Dataset, form: Form = percent, of: str = "") -> str:
    """Such as "50% of heads without the filler and 25% with it"."""
    plain, filled = (quote(means.sel(condition=name), form) for name in ("plain", "filled"))
    return f"{plain}{of and f' of {of}'} without the filler and {filled} with it"


def sureness(change: xr.Dataset) -> str:
    """Say whether a paired change is clear, with its test."""
    test = p_value(float(change["p_value"]))
    prompts = f"{count(int(change['n_prompts']), 'prompt')} (sign test, {test})"
    if is_clear(change):
        return f"a clear {'rise' if change['mean'] > 0 else 'fall'} on {prompts}"
    if _leaves_out_zero(change):
        return (
            f"which is not clear on {prompts}: the mean's interval leaves out 0, but a clear "
            "change also needs enough prompts that move the same way"
        )
    if change["p_value"] < LEVEL:
        return (
            f"which is not clear on {prompts}: most prompts move one way, but a clear change "
            "also needs an interval that leaves out 0"
        )
    return f"which is no clear change on {prompts}"
