"""A change in accuracy beside its noise floor, for generated answers and for multiple choice."""

import pandas as pd
import xarray as xr

from sinklens.report.blocks import Table
from sinklens.results.noise import (
    compare_accuracy,
    flips_in_words,
    floor_or_ceiling,
    has_noise_floor,
    one_letter_warning,
)
from sinklens.results.wording import (
    condition_label,
    count,
    number,
    p_value,
    percent,
    points,
    quote,
)


def _noise_floor(change: pd.Series) -> str:
    if has_noise_floor(change):
        return percent(change.noise_flips)
    return "too few flips" if change.noise else "-"


def change_sentence(result: xr.Dataset) -> str:
    """It goes on from the accuracy without and with the filler."""
    own = compare_accuracy(result).set_index("condition").loc["filled"]
    flips = flips_in_words(own)
    power = "no change could be shown reliably"
    if own.detectable < 1:
        power = f"a change of {number(100 * own.detectable)} points or more would show"
    return (
        f"a change of {quote(own, points)} points (exact {p_value(own.p_value)}). The filler flips "
        f"{flips}. With "
        f"{count(int(own.n_prompts), 'graded prompt')}, {power}; a gain of 2 points would need "
        f"{own.prompts_needed:,.0f}."
    )


def undecided(accuracy: xr.DataArray, guessing: float = 0.0) -> str:
    """Return sentences, led by a space, if a floor or a ceiling hides what the filler does."""
    plain, filled = (accuracy.sel(condition=run, drop=True) for run in ("plain", "filled"))
    cause = floor_or_ceiling(plain, [filled], guessing)
    return f" Whether it helps is undecided. {cause}" if cause else ""


def changes_table(result: xr.Dataset, title: str) -> Table:
    table = compare_accuracy(result)
    rows = [
        [
            condition_label(own.condition),
            quote(own, points),
            number(own.p_value),
            percent(own.flips),
            _noise_floor(own),
            number(100 * own.detectable) if own.detectable < 1 else "too few prompts",
            f"{own.prompts_needed:,.0f}",
        ]
        for _, own in table.iterrows()
    ]
    noise = table["noise"][0]
    floor = f"the same between {noise}" if noise else "not measured here: set noise_seeds to 2"
    if result.attrs["analysis"] == "answers" and not noise:
        floor = "not measured here: add the control other_filler"
    caption = (
        f"Paired with the plain run, with 95% intervals over "
        f"{count(int(table['n_prompts'][0]), 'prompt')}. "
        "Exact p is the two-sided sign test's, not corrected for the number of conditions. 'Flips' "
        f"are answers that turn from wrong to right or back, and the noise floor is {floor}. "
        "'Could show' is the smallest true change that this many prompts would detect 4 times in 5."
        f"{one_letter_warning(result)}"
    )
    columns = ["Condition", "Change (points)", "Exact p", "Flips", "Noise floor"]
    return Table(title, caption, [*columns, "Could show (points)", "Prompts for 2 points"], rows)
