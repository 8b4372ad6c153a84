"""CSV rows, LaTeX and links follow from the type of a cell, and never from its text."""

from math import nan
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sinklens.report import export, figures, links
from sinklens.report.blocks import Options, Table
from sinklens.report.cells import HeadsCell, PromptCell, csv_rows
from sinklens.report.head.page import facts_of
from sinklens.report.latex import as_latex
from sinklens.report.sections import by_analysis
from sinklens.results.head_types import UNCERTAIN_BELOW
from sinklens.results.runs import load_run
from sinklens.results.wording import MISSING, number, percent, points, quote, signed, with_share
from tests.report.census_results import uncertain_result

DATA = Path(__file__).parents[1] / "data"


def estimate(mean, low, high, form=number):
    return quote(pd.Series({"mean": mean, "ci_low": low, "ci_high": high}), form)


def csv_of(*cells, heading="A"):
    return csv_rows([heading], [[cell] for cell in cells])


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (estimate(0.112, 0.111, 0.113, points), "+11.2 [+11.1, +11.3]"),
        (estimate(0.9995, 0.9992, 0.9998, percent), "100% [99.9%, 100%]"),
        (estimate(1234.2, 1234.1, 1234.3), "1,234.2 [1,234.1, 1,234.3]"),
        (estimate(0.42, 0.401, 0.449), "0.42 [0.40, 0.45]"),
        (estimate(1, 1 - 1e-7, 1 + 1e-7), "1.0"),
        (estimate(-8.6e-5, -9e-5, 1e-5, signed), "0.00"),
        (number(-8.6e-5), "0.00"),
        (number(1.2e-4), "0.00012"),
        (signed(9.99), "+10"),
    ],
)
def test_digits_show_the_interval_and_no_exponent(cell, text):
    assert cell == text


def test_estimates_become_a_value_its_low_and_its_high():
    cells = estimate(0.123456, 0.1, 0.2, percent), estimate(0.5, nan, nan, percent), MISSING
    assert csv_of(*cells, estimate(1, 1, 1, percent), number(nan), "too few") == [
        ("A (%)", "A (%) low", "A (%) high", "A text"),
        (12.3456, 10, 20, ""),
        (50, None, None, ""),
        (None, None, None, ""),
        (100, 100, 100, ""),
        (None, None, None, ""),
        (None, None, None, "too few"),
    ]
    assert csv_of(estimate(2.4, 1.4, 3.4, "{:.0f}".format))[1] == (2.4, 1.4, 3.4)
    assert csv_of(with_share(1, 8)) == [("A", "A (%)"), (1, 12.5)]
    assert csv_of(np.int64(123_456_789), number(-8.6e-5))[1:] == [(123_456_789,), (-8.6e-5,)]


def test_a_stored_number_comes_back_from_its_csv():
    stored = np.random.default_rng(0).lognormal(0, 6, 200).astype(np.float32)
    assert (np.float32([row[0] for row in csv_of(*map(number, stored))[1:]]) == stored).all()
    assert csv_of(percent(0.07), 1 / 3)[1:] == [(7, "%"), (0.333333333333333, "")]


def test_a_type_and_its_uncertainty_are_two_columns():
    census = uncertain_result()
    assert figures.type_map(census).data[0].meta["columns"] == {
        "type": census["function_type"].values.tolist(),
        "uncertain": (census["confidence"] < UNCERTAIN_BELOW).values.tolist(),
    }


@pytest.mark.parametrize(
    ("cell", "latex"),
    [
        ('55 of " ."', r"55 of {\textquotedblleft} .{\textquotedblright}"),
        ("' the'", r"{\textquoteleft} the{\textquoteright}"),
        ("the model's heads' sum", "the model's heads' sum"),
        ('5" `a` ,, ---', r"5{\texttt{\char34}} {\textasciigrave}a{\textasciigrave} ,{}, -{}-{}-"),
        (estimate(0.02, 1.4e-8, 0.04, signed), "+0.020 [0.00, +0.040]"),
    ],
)
def test_latex_has_the_right_quotes_and_no_exponent(cell, latex):
    assert f"{{{latex}}}" in as_latex(Table("", "", ["A"], [[cell]]))


def test_prose_that_a_latex_table_has_no_room_for_goes_below_its_row():
    columns = ["Question", *"ABCD", "Note"]
    rows = [[f"Why {n}?", *["log-probability"] * 4, "Notwithstanding all. " * 20] for n in range(8)]
    latex = as_latex(Table("", "", columns, rows))
    assert latex.count(r"\emph{Note:} Notwithstanding") == latex.count("Why") == 8
    assert latex.count(r"\begin{tabular}") == latex.count("Question") == 3


def test_a_column_names_its_unit_once_or_gives_each_rows():
    assert csv_of(points(0.02), heading="Change (points)") == [("Change (points)",), (2,)]
    mixed = csv_of(percent(0.5), points(0.02), 3)
    assert mixed == [("A", "A unit"), (50, "%"), (2, "points"), (3, "")]


def test_text_that_looks_like_a_number_stays_text():
    texts = ["007", "1,000", "-", "5 [4, 6]", "undefined"]
    assert csv_of(*texts, heading="Mean") == [("Mean",), *((text,) for text in texts)]


def test_only_cells_of_heads_and_prompts_become_links():
    heads = HeadsCell([(3, 10), (0, 1)], short=True, n_shown=1)
    assert links.cell(heads) == '<a href="#layer=3&amp;head=10">3.10</a> and 1 more'
    assert csv_of(heads)[1] == ("Layer 3, head 10; Layer 0, head 1",)
    assert links.cell(PromptCell(7)) == '<a href="#prompt=7">7</a>'
    for cell in (7, "0.15", "layer 3, head 5"):
        assert links.cell(cell) == str(cell)


def test_numbers_in_latex_stand_to_the_right_with_minus_signs():
    rows = [
        ["a-1", estimate(-0.5, -1200, 2, signed), "-1"],
        ["-x", percent(-0.03), "2"],
        ["b", "-", "3"],
    ]
    latex = as_latex(Table("", "", ["Name", "Mean", "Gold"], rows))
    assert "{lrl}" in latex and r"{-x} & {$-$3.0\%}" in latex
    assert r"{a-1} & {$-$0.50 [$-$1,200, +2.0]} & {-1}" in latex


def test_every_estimate_of_a_stored_run_is_a_number_in_its_csv():
    folder = sorted((DATA / "version-0.3").rglob("manifest.json"))[0].parent
    results = by_analysis(list(load_run(folder).values()))
    blocks = export._report_blocks(results, Options())
    tables = [block for block in blocks if isinstance(block, Table)]
    tables += next(iter(facts_of(results).values())).tables
    n_intervals = 0
    for table in tables:
        header, *rows = csv_rows(table.columns, table.rows)
        frame = pd.DataFrame(rows, columns=header)
        for low in (name for name in header if name.endswith(" low")):
            name = low.removesuffix(" low")
            known = frame[[low, name, f"{name} high"]].astype(float).dropna()
            assert (known[low] <= known[f"{name} high"]).all()
            n_intervals += len(known)
        texts = pd.Series([field for row in rows for field in row if isinstance(field, str)])
        is_number = texts.astype(str).str.fullmatch(r"[-+\d.,%]+ \[.*\].*|[-+\d,]+\.?\d*%")
        assert not is_number.any(), table.title
    assert n_intervals > 10
    assert not any("Hover" in block.caption or "Click" in block.caption for block in blocks)
