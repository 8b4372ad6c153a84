"""A change in accuracy beside its noise floor, for generated answers and for multiple choice."""

import xarray as xr

from sinklens.report.blocks import Table
from sinklens.report.estimates import (
    condition_label,
    count,
    number,
    p_value,
    percent,
    points,
    quote,
)
from sinklens.results.noise import compare_accuracy


def change_sentence(result: xr.Dataset) -> str:
    """It goes on from the accuracy without and with the filler."""
    own = compare_accuracy(result).set_index("condition").loc["filled"]
    noise = f", against {percent(own.noise_flips)} between {own.noise}" if own.noise else ""
    power = "no change could be shown reliably"
    if own.detectable < 1:
        power = f"a change of {number(100 * own.detectable)} points or more would show"
    return (
        f"a change of {quote(own, points)} points (exact {p_value(own.p_value)}). The filler flips "
        f"{percent(own.flips)} of the answers{noise}. With "
        f"{count(int(own.n_prompts), 'graded prompt')}, {power}; a gain of 2 points would need "
        f"{own.prompts_needed:,.0f}."
    )


def changes_table(result: xr.Dataset, title: str) -> Table:
    table = compare_accuracy(result)
    rows = [
        [
            condition_label(own.condition),
            quote(own, points),
            number(own.p_value),
            percent(own.flips),
            percent(own.noise_flips) if own.noise else "-",
            number(100 * own.detectable) if own.detectable < 1 else "too few prompts",
            f"{own.prompts_needed:,.0f}",
        ]
        for _, own in table.iterrows()
    ]
    noise = table["noise"][0]
    floor = f"the same between {noise}" if noise else "not measured here: set noise_seeds to 2"
    caption = (
        f"Paired with the plain run, with 95% intervals over "
        f"{count(int(table['n_prompts'][0]), 'prompt')}. "
        "Exact p is the two-sided sign test's, not corrected for the number of conditions. 'Flips' "
        f"are answers that turn from wrong to right or back, and the noise floor is {floor}. "
        "'Could show' is the smallest true change that this many prompts would detect 4 times in 5."
    )
    columns = ["Condition", "Change (points)", "Exact p", "Flips", "Noise floor"]
    return Table(title, caption, [*columns, "Could show (points)", "Prompts for 2 points"], rows)
