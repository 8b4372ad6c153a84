"""Pages in Chromium with no network. Their tokens and instruction hold HTML and `</script>`."""

from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import expect

from sinklens.report import figures
from sinklens.report.index import Chart, Entry, findings, write_index
from sinklens.report.page import write_report
from tests.report.census_results import (
    census_result,
    relations_result,
    responses_result,
)
from tests.report.patching_results import heads_result, kv_heads_result
from tests.report.results import HOSTILE, attention_result, displacement_result

expect.set_options(timeout=30_000)

BOTH_PATTERNS_PAINTED = """() => {
  const painted = (canvas) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.some((red, at) => at % 4 == 0 && Math.abs(red - data[at + 2]) > 100);
  };
  return [...document.querySelectorAll(".pattern canvas")].filter(painted).length == 2;
}"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    attention = attention_result(layers=(0, 1, 5))
    path = tmp_path_factory.mktemp("report") / "report.html"
    return write_report(path, attention, displacement_result(), title=HOSTILE[0])


def drawn(chart):
    chart.scroll_into_view_if_needed()
    expect(chart).to_have_attribute("data-drawn", "")
    return chart


def click_cell(chart, across, down):
    cells = drawn(chart).locator(".nsewdrag")
    box = cells.bounding_box()
    cells.click(position={"x": box["width"] * across, "y": box["height"] * down}, force=True)


def downloaded_text(page, button):
    with page.expect_download() as download:
        button.click()
    assert download.value.suggested_filename.endswith(".svg")
    return "".join(ElementTree.parse(download.value.path()).getroot().itertext())


def test_every_figure_draws_when_scrolled_to_and_exports(report, open_page):
    page = open_page(report)
    charts = page.locator(".chart")
    expect(charts.last).to_be_empty()
    for chart in charts.all():
        assert drawn(chart).locator(".scatterlayer .trace, .heatmaplayer image").count()
    assert not page.locator(".chart canvas").count()
    assert "w/o meaningless tokens" in downloaded_text(page, page.locator(".export").first)


def test_markup_in_prompts_stays_text(report, open_page):
    page = open_page(report)
    expect(page.locator("h1")).to_have_text(HOSTILE[0])
    expected = findings(attention_result(layers=(0, 1, 5)), displacement_result())
    expect(page.locator(".findings li")).to_have_text(expected)
    expect(page.locator(".settings")).to_contain_text(" ".join(HOSTILE))
    profile = drawn(page.locator(".chart").first)
    for position, token in enumerate(HOSTILE):
        profile.evaluate("(chart, xval) => Plotly.Fx.hover(chart, { xval }, 'xy')", position)
        expect(profile.locator(".hoverlayer")).to_contain_text(token)


def test_a_click_on_a_map_opens_that_head_with_its_weights(report, open_page):
    page = open_page(report)
    page.locator("#viewer").scroll_into_view_if_needed()
    page.wait_for_function(BOTH_PATTERNS_PAINTED)
    page.evaluate(
        """() => {
          const library = CircuitsVis;
          window.given = [];
          const render = (id, view, props) => {
            given.push(props);
            library.render(id, view, props);
          };
          window.CircuitsVis = { ...library, render };
        }"""
    )
    click_cell(page.locator("[data-name=filler-mass-by-head]"), 3 / 8, 5 / 6)
    expect(page.locator("#viewer")).to_have_attribute("data-shown", "5.1")
    expect(page.locator("#viewer")).to_be_in_viewport()
    page.wait_for_function(BOTH_PATTERNS_PAINTED)

    shown = page.evaluate(
        "given.map(run => run.attention.map(row => run.tokens.map((_, key) => row[key] ?? 0)))"
    )
    plain, filled = attention_result()["view_pattern"].values[:, 2, 1]
    np.testing.assert_allclose(shown[0], plain[:12, :12], atol=5.01e-4)
    np.testing.assert_allclose(shown[1], filled, atol=5.01e-4)
    exported = downloaded_text(page, page.locator("#viewer .export"))
    assert "Layer 5, head 1" in exported and HOSTILE[2] in exported

    page.select_option("[name=head]", "3")
    expect(page.locator("#viewer")).to_have_attribute("data-shown", "5.3")
    page.evaluate("openHead(2, 0)")
    expect(page.get_by_role("status")).to_have_text("Layer 2, head 0 is not included in this page.")


def test_a_click_on_the_type_map_opens_that_heads_evidence_as_text(tmp_path, open_page):
    census, attention = census_result(), attention_result(layers=(0, 1))
    results = [census, relations_result(), responses_result(), attention, displacement_result()]
    page = open_page(write_report(tmp_path / "report.html", *results))
    card = page.locator("#card")
    expect(card.locator(".mappings tbody tr")).to_have_count(30)

    click_cell(page.locator("[data-name=type-of-each-head]"), 5 / 8, 1 / 2)
    expect(card).to_have_attribute("data-shown", "1.2")
    expect(card.locator(".verdict")).to_have_text("Type: none")
    cells = card.locator(".mappings td").all_text_contents()
    assert [cell.replace("·", " ") for cell in cells[:4]] == HOSTILE
    assert cells[-2].replace("·", " ") == census["salient_target"][1, 2, -1, -1]
    score = card.locator(".scores td").nth(1).text_content()
    assert float(score) == pytest.approx(census["type_score"][1, 2, 0].item(), abs=0.006)
    expect(card.locator(".relations td")).to_have_text([HOSTILE[2], "0.90", "0.00"])

    card.get_by_role("link").click()
    expect(page.locator("#viewer")).to_have_attribute("data-shown", "1.2")
    page.select_option("[name=card-layer]", "2")
    expect(card.locator("a")).to_be_hidden()

    relations = page.locator("figure:has([data-name=relation-scores]) .export")
    exported = downloaded_text(page, relations)
    assert HOSTILE[2] in exported and "not scored" in exported


def test_a_patched_head_opens_its_pattern_but_a_kv_head_does_not(tmp_path, open_page):
    results = [attention_result(), heads_result(), kv_heads_result()]
    page = open_page(write_report(tmp_path / "report.html", *results))
    viewer = page.locator("#viewer")
    page.get_by_role("link", name="Layer 2, head 2").click()
    expect(viewer).to_have_attribute("data-shown", "2.2")
    expect(viewer).to_be_in_viewport()
    click_cell(page.locator("[data-name^=recovery-by-head]"), 3 / 8, 1 / 6)
    expect(viewer).to_have_attribute("data-shown", "0.1")

    kv_map = drawn(page.locator("[data-name^=recovery-by-kv-head]"))
    kv_map.evaluate("chart => chart.on('plotly_click', () => (chart.dataset.clicked = ''))")
    click_cell(kv_map, 1 / 4, 1 / 2)
    expect(kv_map).to_have_attribute("data-clicked", "")
    expect(viewer).to_have_attribute("data-shown", "0.1")


def test_two_notebook_views_draw_side_by_side(tmp_path, open_page):
    views = [figures.head_view(attention_result(), 1, head)._repr_html_() for head in (0, 3)]
    path = tmp_path / "notebook.html"
    path.write_text("".join(views), "utf-8")
    page = open_page(path)
    for frame in page.frames[1:]:
        frame.frame_element().scroll_into_view_if_needed()
        frame.wait_for_function(BOTH_PATTERNS_PAINTED)
    assert [frame.input_value("[name=head]") for frame in page.frames[1:]] == ["0", "3"]


def test_the_index_draws_its_comparisons(tmp_path, open_page):
    comparison = Chart("Profiles", HOSTILE[1], figures.compare_profiles([attention_result()] * 2))
    entries = [Entry("Tiny", "lab/tiny", "report.html", HOSTILE)]
    page = open_page(write_index(tmp_path / "index.html", entries, "All", [comparison]))
    expect(drawn(page.locator(".chart")).locator(".scatterlayer .trace")).to_have_count(6)
