"""A change in accuracy beside its noise floor, for generated answers and for multiple choice."""

import pandas as pd
import xarray as xr

from sinklens.report.blocks import Table
from sinklens.results.noise import compare_accuracy, has_noise_floor, one_letter_warning
from sinklens.results.wording import condition_label, count, number, p_cell, percent, points, quote


def _noise_floor(change: pd.Series) -> str:
    if has_noise_floor(change):
        return percent(change.noise_flips)
    return "too few flips" if change.noise else "-"


def changes_table(result: xr.Dataset, title: str) -> Table:
    """Return each condition's change in accuracy, with its test and its noise floor."""
    table = compare_accuracy(result)
    rows = [
        [
            condition_label(change.condition),
            quote(change, points),
            p_cell(change.p_value),
            percent(change.flips),
            _noise_floor(change),
            number(100 * change.detectable) if change.detectable < 1 else "too few prompts",
            number(change.prompts_needed),
        ]
        for _, change in table.iterrows()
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
