"""The pages and tables that are drawn from findings."""

import csv
import io
from dataclasses import replace

import pytest
from playwright.sync_api import expect

import sinklens as sl
from sinklens.report.cells import csv_rows
from sinklens.report.finding_tables import findings_table
from sinklens.report.headline import across, by_key, headline
from sinklens.report.sections import by_analysis
from sinklens.results.experiment import Experiment
from sinklens.results.findings.finding import Control, Estimate, Finding, Unit
from sinklens.results.variables import Question
from tests.report.results import HOSTILE
from tests.report.test_described import described_result

HELPS = Finding(
    key="helps",
    question="Does it help?",
    experiment=Experiment("sums"),
    evidence="short-answers",
    verdict="no",
    measure="the change in accuracy",
    estimate=Estimate(0.01234, -0.05, 0.07),
    unit=Unit.SHARE_CHANGE,
    count=48,
    controls=(Control("prose", Estimate(-0.02)),),
    is_headline=True,
)


def two_experiments():
    return [
        described_result(name, Question.YOUR_OWN, "Your analyses", [name]).assign_attrs(
            prompt_set=source
        )
        for name, source in (("first", "sums"), ("second", HOSTILE[1]), ("third", "sums"))
    ]


def test_the_table_keeps_unrounded_numbers_and_leaves_out_bare_notes():
    (table,) = findings_table([HELPS, replace(HELPS, verdict="", estimate=Estimate())])
    (row,) = (dict(zip(table.columns, row, strict=True)) for row in table.rows)
    assert row["Estimate"].numbers == pytest.approx((1.234, -5, 7))
    assert row["Control's estimate"].numbers == pytest.approx((-2,))
    assert (row["Verdict"], row["Unit"], row["Count"]) == ("no", "points", 48)


def test_the_csv_has_the_note_and_one_unit_for_every_row():
    (table,) = findings_table([HELPS, replace(HELPS, unit=Unit.NUMBER, note="That is layer 2.")])
    header, *rows = csv_rows(table.columns, table.rows)
    columns = dict(zip(header, zip(*rows, strict=True), strict=True))
    assert [name for name in header if "unit" in name.lower()] == ["Unit"]
    assert columns["Unit"] == ("points", "number")
    assert columns["Note"] == ("", "That is layer 2.")


def test_runs_are_set_side_by_side_by_key():
    other = replace(HELPS, key="other", evidence="attention", verdict="")
    gain = replace(HELPS, verdict="yes", estimate=Estimate(0.3))
    runs = [("a", [other]), ("b", [HELPS]), ("c", [gain, replace(other, is_headline=False)])]
    assert by_key(runs) == [[("b", HELPS), ("c", gain)], [("a", other)]]
    assert across(runs)[0] == (
        "Does it help?",
        "Of 2 studies, it is no in 1 and yes in 1. In 2 studies, the change in "
        "accuracy is +1.2 to +30 points, against -2.0 points for prose.",
    )


def test_estimates_of_different_measures_make_no_range():
    ((_, sentence),) = across([("a", [HELPS]), ("b", [replace(HELPS, unit=Unit.NATS_CHANGE)])])
    assert sentence == "Of 2 studies, it is no in 2."


def test_the_terminal_names_each_experiment_once_above_its_findings():
    lines = headline(by_analysis(two_experiments()))
    expected = ["on sums", "does first", "does third", f"on {HOSTILE[1]}", "does second"]
    assert all(words in line for words, line in zip(expected, lines, strict=True))


def test_a_finding_leads_to_its_evidence_and_is_saved_as_numbers(tmp_path, open_page):
    page = open_page(sl.write_report(tmp_path / "report.html", *two_experiments()))
    expect(page.locator(".headline .opening")).to_contain_text(["sums", HOSTILE[1]])
    page.locator(".headline a.evidence").first.click()
    expect(page.locator("#your-analyses")).to_be_visible()
    page.evaluate("location.hash = 'findings'")
    expect(page.locator("#findings h3")).to_contain_text(["sums", HOSTILE[1]])
    with page.expect_download() as download:
        page.locator("#findings [data-save=csv]").click()
    text = download.value.path().read_text("utf-8-sig")
    first = next(csv.DictReader(io.StringIO(text)))
    assert (float(first["Estimate"]), first["Count"]) == (0.25, "4")
    assert first["Evidence"] == "#your-analyses" and first["Experiment"].startswith("sums")
