"""The verdicts, and the sections on sinks, MLPs, behaviour and sweeps."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect
from scipy.stats import binomtest

from sinklens.errors import SinklensError
from sinklens.report import figures
from sinklens.report.index import Entry, write_index
from sinklens.report.page import write_report
from sinklens.results.upgrade import as_current
from tests.report import claims_results as made
from tests.report.results import HOSTILE, findings
from tests.report.test_browser import downloaded_text, drawn


def trace(figure, name):
    return next(figure.select_traces({"name": name}))


def prose(tmp_path, *results):
    page = write_report(tmp_path / "report.html", *results).read_text("utf-8")
    return re.sub(r"<(script|style)\b.*?</\1>", "", page, flags=re.S)


def test_sinks_give_the_commonest_site_and_state_the_cap(tmp_path):
    rate, peak, new = findings(made.sinks_result())
    assert "that token is 25% on 12 prompts, against 50% for the plain run" in rate
    assert "is 3,000 on 12 prompts" in peak
    assert "after layer 1, in dimension 447, position 0, in 10 of 12 prompts" in peak
    assert "is 11 of 12 prompts, against 0 for prose." in new
    assert figures.peak_activation(made.sinks_result()).layout.yaxis.type == "log"
    page = prose(tmp_path, made.sinks_result())
    assert page.count("<td>90</td><td>600</td>") == 20 and "shows 20 of 22" in page
    assert "claims of Shi" not in page


def test_mlp_changes_are_paired_and_marked_only_where_significant():
    mlp = made.mlp_result()
    figure = figures.mlp_change(mlp, "l1")
    np.testing.assert_allclose(trace(figure, "filler").y, [0.2, 0, 0], atol=1e-9)
    assert trace(figure, "filler, significant").x == (0,)
    assert not trace(figure, "ARM, significant").x
    for histogram in (figures.mlp_histogram(mlp, 1), figures.mlp_histogram(mlp.sel(layer=[2, 1]))):
        np.testing.assert_allclose(trace(histogram, "filler").y, [0.6, 0.3, 0.1])


def test_behaviour_counts_only_prompts_with_answers():
    behaviour = made.behaviour_result()
    point, wilson = trace(figures.accuracy(behaviour), "filler"), binomtest(9, 10)
    assert point.y[0] - point.error_y.arrayminus[0] == pytest.approx(
        wilson.proportion_ci(method="wilson").low, abs=1e-5
    )
    assert trace(figures.accuracy_change(behaviour), "filler").y[0] == pytest.approx(70)


def test_a_sweep_keeps_its_revisions_in_order():
    sweep = made.sweep_result()
    by_revision = figures.revision_response(sweep, length=4)
    assert by_revision.layout.xaxis.ticktext == ("step8", "step1000", "step143000")
    np.testing.assert_allclose(trace(by_revision, "prose").y, [0.04, 0.08, 0.12])
    np.testing.assert_allclose(trace(figures.dose_response(sweep), "prose").y, [0, 0.12, 0.48])


@pytest.mark.parametrize(
    "selection",
    [
        {"prompt": 0, "layer": 2, "head": 1, "length": 4, "condition": ["plain", "filled"]},
        {"prompt": 11, "k": 2, "filler": "prose", "place": "after", "revision": "step8"},
    ],
)
def test_selections_and_prompts_without_answers_are_reported(tmp_path, selection):
    results = [
        each.sel({name: label for name, label in selection.items() if name in each.dims})
        for each in made.all_results()
    ]
    page = prose(tmp_path, *results)
    assert not re.search(r"\bnan\b", page)
    assert ("not graded" in page) == (selection["prompt"] == 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: findings(as_current(made.mlp_result()).mean("prompt", keep_attrs=True)),
            "lost its prompt",
        ),
        (lambda: findings(made.mlp_result().drop_sel(condition="plain")), "must keep"),
        (lambda: findings(as_current(made.behaviour_result()).sel(sample=0)), "lost its sample"),
        (lambda: figures.mlp_histogram(made.mlp_result(), 7), "Choose from 0 to 2"),
        (lambda: figures.accuracy(made.behaviour_result().sel(prompt=[0])), "gold answers"),
        (lambda: figures.dose_response(made.sweep_result(), revision="step9"), "step8"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(SinklensError, match=message):
        call()


def test_the_page_draws_and_hostile_text_stays_text(tmp_path, open_page):
    results = made.all_results()
    results[-1] = results[-1].sel(length=[16])
    page = open_page(write_report(tmp_path / "report.html", *results))
    unmeasured = "not measured"
    expect(page.locator(".verdicts .badge")).to_have_text(
        [unmeasured, unmeasured, "✓ holds", unmeasured, "✓ holds", "? undecided"] + [unmeasured] * 3
    )
    for link in page.locator(".verdicts a").all():
        expect(page.locator(link.get_attribute("href")).locator(".chart").first).to_be_attached()
    expect(page.locator("#sinks table")).to_contain_text(HOSTILE[1])
    for name in ("peak-activation", "change-in-mean-size", "pass-at-k"):
        assert drawn(page.locator(f"[data-name={name}]")).locator(".trace").count()
    drawn(page.locator("#sweep .chart").first)
    exported = downloaded_text(page, page.locator("#sweep [data-save=svg]").first)
    assert HOSTILE[1] in exported and "$x$ <b>" in exported


def test_the_index_has_a_grid_of_verdicts_that_lead_to_their_evidence(tmp_path, open_page):
    results = [made.mlp_result(), made.sinks_result()]
    entries = [
        Entry(HOSTILE[1], "lab/a", "a.html", results=results),
        Entry("Nothing judged", "lab/b", "b.html", results=results[1:]),
    ]
    page = open_page(write_index(tmp_path / "index.html", entries, "All"))
    expect(page.locator(".verdict-grid thead a")).to_have_text([HOSTILE[1]])
    verdict = page.locator(".verdict-grid tbody tr").nth(2).locator("a")
    expect(verdict).to_contain_text("holds -0.10")
    expect(verdict).to_have_attribute("href", "a.html#mlp-activations")
