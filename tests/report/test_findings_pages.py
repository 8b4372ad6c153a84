"""The pages and tables that are drawn from findings."""

import csv
import io
import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

import sinklens as sl
from sinklens.report.answers import Cell, Column, answers_of
from sinklens.report.cells import csv_rows
from sinklens.report.finding_tables import findings_table
from sinklens.report.terminal import as_text
from sinklens.results.experiment import Experiment
from sinklens.results.findings.finding import Control, Estimate, Finding, Unit
from sinklens.results.variables import Question
from tests.report.results import HOSTILE, said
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


def table_of(aligned=False, most_rows=None, **findings):
    columns = [Column(title, list(map(Cell, own))) for title, own in findings.items()]
    return answers_of(columns, aligned, most_rows)


def verdicts_in(group):
    return [[cell and cell.finding.verdict for cell in row.cells] for row in group.rows]


def test_two_experiments_share_a_row_only_in_a_comparison():
    gain = replace(HELPS, verdict="yes", experiment=Experiment("riddles"))
    sums, riddles = table_of(a=[HELPS], b=[gain, HELPS]).groups
    assert verdicts_in(sums) == [["no", "no"]] and verdicts_in(riddles) == [[None, "yes"]]
    assert [setting.name for setting in riddles.settings] == ["On riddles (48 prompts)"]
    (both,) = table_of(aligned=True, a=[HELPS], b=[gain]).groups
    assert verdicts_in(both) == [["no", "yes"]]
    assert [setting.name for setting in both.settings] == [
        "a: sums (48 prompts)",
        "b: riddles (48 prompts)",
    ]


def test_numbers_of_different_measures_each_say_theirs():
    text = as_text(table_of(a=[HELPS], b=[replace(HELPS, measure="the best change")]))
    assert re.search(r"The change in accuracy +\| The best change", text)
    assert text.count("No. +1.2 points") == text.count("against -2.0 points for prose") == 2


def test_a_long_table_keeps_the_first_row_of_every_topic():
    many = [replace(HELPS, key=str(at), evidence="reasoning") for at in range(5)]
    table = table_of(most_rows=3, a=[*many, HELPS])
    assert {row.first.key for row in table.rows} == {"0", "1", "helps"}


def test_the_terminal_names_each_experiment_once_above_its_findings():
    in_order = ["On sums", "does first", "does third", f"On {HOSTILE[1]}", "does second"]
    assert re.search(".*".join(map(re.escape, in_order)), said(*two_experiments()), re.DOTALL)


def test_an_example_marks_the_filler_and_stays_text(llama):
    pairs = sl.make_pairs(
        llama.model,
        ["\x1b[31m[bold]Why?"],
        sl.Filler(" /", 3),
        template="{filler}{question}",
        bos=False,
    )
    assert "[[ / / /]]\\u001b[31m[bold]Why?" in said(sl.measure_outputs(llama.model, pairs))


def test_a_finding_leads_to_its_evidence_and_is_saved_as_numbers(tmp_path, open_page):
    page = open_page(sl.write_report(tmp_path / "report.html", *two_experiments()))
    expect(page.locator("#overview .experiment")).to_contain_text(["sums", HOSTILE[1]])
    page.locator("#overview .answers td a").first.click()
    expect(page.locator("#your-analyses")).to_be_visible()
    page.evaluate("location.hash = 'findings'")
    expect(page.locator("#findings h3")).to_contain_text(["sums", HOSTILE[1]])
    with page.expect_download() as download:
        page.locator("#findings [data-save=csv]").click()
    text = download.value.path().read_text("utf-8-sig")
    first = next(csv.DictReader(io.StringIO(text)))
    assert (float(first["Estimate"]), first["Count"]) == (0.25, "4")
    assert first["Evidence"] == "#your-analyses" and first["Experiment"].startswith("sums")
