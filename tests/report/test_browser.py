"""Pages in Chromium with no network. Their tokens and instruction hold HTML and `</script>`."""

import csv
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import expect

from sinklens.report import figures
from sinklens.report.blocks import Chart, Table
from sinklens.report.index import Entry, write_index
from sinklens.report.page import write_report
from sinklens.report.rendering import render
from tests.report import claims_results as made
from tests.report.census_results import (
    census_result,
    relations_result,
    responses_result,
)
from tests.report.patching_results import heads_result, kv_heads_result
from tests.report.results import HOSTILE, attention_result, displacement_result
from tests.report.test_heads_and_prompts import two_examples

expect.set_options(timeout=30_000)

BOTH_PATTERNS_PAINTED = """() => {
  const painted = (canvas) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.some((red, at) => at % 4 == 0 && Math.abs(red - data[at + 2]) > 100);
  };
  return [...document.querySelectorAll(".pattern canvas")].filter(painted).length == 2;
}"""


FORMULA = "=1+1"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    behaviour = made.behaviour_result()
    behaviour["question"][5] = FORMULA
    results = [
        *(two_examples(), displacement_result(), made.sinks_result(), behaviour),
        *(census_result(), relations_result(), responses_result(), made.outputs_result()),
        *(heads_result(), heads_result(method="attribution"), kv_heads_result()),
    ]
    path = tmp_path_factory.mktemp("report") / "report.html"
    return write_report(path, *results, title=HOSTILE[0])


def go(page, address):
    page.evaluate("address => { location.hash = address; }", address)


def drawn(chart):
    """Opens the chart's view, if it is in one, and waits for it."""
    chart.evaluate(
        "chart => { if (!chart.offsetParent) location = `#${chart.closest('.view').id}`; }"
    )
    chart.scroll_into_view_if_needed()
    expect(chart).to_have_attribute("data-drawn", "")
    return chart


def click_cell(chart, across, down, **how):
    cells = drawn(chart).locator(".nsewdrag")
    box = cells.bounding_box()
    position = {"x": box["width"] * across, "y": box["height"] * down}
    cells.click(position=position, force=True, **how)


def downloaded(page, button):
    with page.expect_download() as download:
        button.click()
    return download.value.path()


def downloaded_text(page, button):
    return "".join(ElementTree.parse(downloaded(page, button)).getroot().itertext())


def downloaded_rows(page, figure):
    with downloaded(page, figure.locator("[data-save=csv]")).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def expect_head(page, layer, head):
    expect(page.locator("#head")).to_have_attribute("data-shown", f"{layer}.{head}")
    expect(page.locator("#head h2")).to_have_text(f"Layer {layer}, head {head}")
    expect(page.locator("#head [name=head]")).to_have_value(str(head))


def test_the_first_screen_answers_and_the_rest_waits(report, open_page):
    page = open_page(report)
    page.set_viewport_size({"width": 1280, "height": 800})
    expect(page.locator("h1")).to_have_text(HOSTILE[0])
    profile = page.locator(".chart").first
    expect(profile).to_have_attribute("data-drawn", "")
    expect(page.locator("#overview .answers")).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("document.body.scrollHeight") < 4 * 800
    assert not page.locator(".view[hidden] [data-drawn]").count()
    for position, token in enumerate(HOSTILE):
        profile.evaluate("(chart, xval) => Plotly.Fx.hover(chart, { xval }, 'xy')", position)
        expect(profile.locator(".hoverlayer")).to_contain_text(token)


def test_every_figure_draws_and_gives_its_numbers(report, open_page):
    page = open_page(report)
    for figure in page.locator("figure:has(.chart)").all():
        chart = drawn(figure.locator(".chart"))
        assert chart.locator(".trace, .heatmaplayer image").count()
        assert chart.evaluate("chart => Csv.ofFigure(chart).length") > 1
    figure = page.locator("figure:has([data-name=filler-mass-by-head])")
    drawn(figure.locator(".chart"))
    values = [float(list(row.values())[-1]) for row in downloaded_rows(page, figure)]
    np.testing.assert_allclose(
        values, two_examples()["filler_mass"].mean("prompt").values.ravel(), 1e-6
    )
    assert "Layer" in downloaded_text(page, figure.locator("[data-save=svg]"))


def test_links_back_and_reload_show_the_head_that_they_name(report, open_page):
    page = open_page(report)
    click_cell(page.locator("[data-name=filler-mass-by-head]"), 0.99, 0.01)
    expect_head(page, 0, 3)
    page.evaluate(
        """() => {
          const library = CircuitsVis;
          const render = (id, view, props) => {
            document.getElementById(id).given = props.attention;
            library.render(id, view, props);
          };
          window.CircuitsVis = { ...library, render };
        }"""
    )

    def expect_weights(layer, head, stored_head):
        expect_head(page, layer, head)
        page.wait_for_function(BOTH_PATTERNS_PAINTED)
        last = page.locator(".pattern > [id]").last.evaluate(
            "mount => Array.from(mount.given, (_, key) => mount.given.at(-1)[key] ?? 0)"
        )
        stored = two_examples()["view_pattern"][1, layer, stored_head, -1]
        np.testing.assert_allclose(last, stored, atol=5.01e-4)

    page.select_option("#head [name=head]", "1")
    expect_weights(0, 1, 1)
    go(page, "layer=2&head=0&prompt=1")
    expect_weights(2, 0, 3)
    page.go_back()
    expect_weights(0, 1, 1)
    page.reload()
    expect_head(page, 0, 1)
    page.go_back()
    page.go_back()
    expect(page.locator("#attention")).to_be_visible()


def test_a_head_has_every_token_labelled_and_its_evidence_as_text(report, open_page):
    page = open_page(report)
    click_cell(page.locator("[data-name=type-of-each-head]"), 5 / 8, 1 / 2)
    expect_head(page, 1, 2)
    expect(page.get_by_role("link", name="Read this prompt")).to_be_visible()
    labels = page.locator(".run").last.locator(".keys span")
    expect(labels).to_have_count(14)
    expect(labels.first).to_have_text(HOSTILE[0])
    expect(page.locator(".keys .filler")).to_have_text(["filler·1", "filler·2"])
    cells = page.locator("[data-name$=tokens-behind-its-type] td").all_text_contents()
    assert [cell.replace("·", " ") for cell in cells[:4]] == HOSTILE
    for text in ("Type: none", "Recovery0.20", "Recovery (estimate)"):
        expect(page.locator(".tables")).to_contain_text(text)
    relation = page.locator(".tables figure", has_text="Suppression").locator("td")
    expect(relation).to_have_text([HOSTILE[2], "0.90", "0"])
    rows = downloaded_rows(page, page.locator("[data-part=profile]"))
    assert rows[2]["label"] == HOSTILE[2]
    np.testing.assert_allclose(
        float(rows[2]["Attention"]), two_examples()["profile"][0, 0, 1, 2, 2], 1e-3
    )
    exported = downloaded_text(page, page.locator("[data-part=pattern] [data-save=svg]"))
    assert "Layer 1, head 2" in exported and HOSTILE[2] in exported


def test_what_is_not_in_the_file_is_explained(report, open_page):
    page = open_page(report)
    go(page, "layer=0&head=0")
    expect_head(page, 0, 0)
    for address, message in {
        "layer=1&head=2&prompt=4": "[pairs[4]], layers=[1]",
        "layer=9&head=2": "Layer 9, head 2 is not in this report",
        "layer=constructor&head=<b>": "head <b> is not in this report",
        "prompt=99": "does not hold that prompt",
    }.items():
        go(page, address)
        expect(page.get_by_role("status").first).to_contain_text(message)
        expect(page.locator("canvas:visible, .chart:visible")).to_have_count(0)


def test_a_double_click_or_a_kv_head_opens_nothing(report, open_page):
    page = open_page(report)
    page.clock.install()
    for name, clicks in (("filler-mass-by-head", 2), ("recovery-by-kv-head", 1)):
        chart = drawn(page.locator(f"[data-name^={name}]"))
        chart.evaluate("chart => chart.on('plotly_click', () => (chart.dataset.clicked = ''))")
        click_cell(chart, 1 / 4, 1 / 2, click_count=clicks)
        expect(chart).to_have_attribute("data-clicked", "")
        page.clock.run_for(2000)
        assert "layer" not in page.url


def test_the_keyboard_alone_leads_to_heads_and_prompts(report, open_page):
    page = open_page(report)

    def press(target):
        for _ in range(60):
            page.keyboard.press("Tab")
            if target.evaluate("target => target === document.activeElement"):
                return page.keyboard.press("Enter")
        pytest.fail("Tab never reaches it.")

    press(page.locator("nav summary"))
    press(page.locator("nav").get_by_role("link", name="Each prompt"))
    press(page.get_by_role("button", name="Prompt", exact=True))
    press(page.get_by_role("link", name="1", exact=True))
    press(page.get_by_role("link", name="See each head on this prompt"))
    expect(page.locator("#head [name=prompt]")).to_have_value("1")
    page.keyboard.press("Tab")
    before = page.input_value("#head [name=layer]")
    page.keyboard.press("ArrowUp" if int(before) else "ArrowDown")
    expect(page.locator("#head h2")).not_to_contain_text(f"Layer {before}")


def test_prompts_sort_and_show_their_generations(report, open_page):
    page = open_page(report)
    go(page, "prompts")
    labels = page.locator("#prompts td:first-child")
    expect(labels.first).to_be_visible()
    assert sorted(map(int, labels.all_text_contents()[:7])) == list(range(4, 11))  # those helped
    page.get_by_role("button", name="log-probability").click()
    assert set(labels.all_text_contents()[-2:]) == {"0", "1"}  # they have no answer
    rows = {row["Prompt"]: row for row in downloaded_rows(page, page.locator("#prompts figure"))}
    assert (rows["5"]["Question"], rows["4"]["Question"]) == (f"'{FORMULA}", HOSTILE[0])
    page.get_by_role("link", name="4", exact=True).click()
    expect(page.locator(".generations b")).to_have_text(
        ["✗ wrong"] * 2 + ["✓ right"] * 2 + ["✗ wrong"] * 4
    )
    expect(page.locator(".generations .text").first).to_have_text(" ".join(HOSTILE))
    expect(page.locator("#prompt .sink").first).to_have_text(HOSTILE[1].replace(" ", "·"))


def test_each_kind_of_view_fits_a_phone_and_is_dark_on_request_but_prints_light(report, open_page):
    page = open_page(report)
    page.set_viewport_size({"width": 420, "height": 800})
    page.emulate_media(color_scheme="dark")
    for address in ("#overview", "#head", "#prompts", "#prompt=0", "#behaviour", "#settings"):
        go(page, address)
        expect(page.locator(address.partition("=")[0])).to_be_visible()
        if address == "#head":
            page.wait_for_function(BOTH_PATTERNS_PAINTED)
        page.wait_for_function("document.documentElement.scrollWidth <= 420")
    expect(page.locator("body")).to_have_css("background-color", "rgb(21, 25, 30)")
    page.emulate_media(media="print")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    go(page, "attention")
    expect(page.locator("#attention")).to_be_visible()
    page.pdf()
    expect(page.locator("#attention .chart:not([data-drawn])")).to_have_count(0)


def test_two_notebook_views_draw_side_by_side(tmp_path, open_page):
    views = [figures.head_view(attention_result(), 1, head)._repr_html_() for head in (0, 3)]
    path = tmp_path / "notebook.html"
    path.write_text("".join(views), "utf-8")
    page = open_page(path)
    for frame, head in zip(page.frames[1:], (0, 3), strict=True):
        frame.frame_element().scroll_into_view_if_needed()
        frame.wait_for_function(BOTH_PATTERNS_PAINTED)
        expect(frame.locator("h3")).to_have_text(f"Layer 1, head {head}, prompt 0")


def test_the_index_opens_with_the_table_and_then_the_three_figures(tmp_path, open_page):
    results = [attention_result(), displacement_result(), census_result()]
    entries = [Entry(name, "lab/tiny", "report.html", results=results) for name in "AB"]
    page = open_page(write_index(tmp_path / "index.html", entries, "All"))
    page.set_viewport_size({"width": 1280, "height": 800})
    expect(page.locator(".answers")).to_be_in_viewport(ratio=0.99)
    expect(page.locator(".answers thead a")).to_have_text(["A", "B"])
    expect(page.locator(".answers td a").first).to_have_attribute("href", "report.html#attention")
    expect(drawn(page.locator(".chart").first).locator(".scatterlayer .trace")).to_have_count(6)
    expect(page.locator(".chart")).to_have_count(3)


def test_a_plain_page_draws_and_links_to_no_head(tmp_path, open_page):
    chart = Chart("Profiles", HOSTILE[1], figures.profile(attention_result()))
    blocks = [chart, Table("Heads", "Layer 1, head 2 leads.", ["Head"], [["1.2"]])]
    path = tmp_path / "page.html"
    path.write_text(
        render("blocks_page.html", title="A", intro=HOSTILE, sections=[("B", blocks)]), "utf-8"
    )
    page = open_page(path)
    drawn(page.locator(".chart"))
    expect(page.locator("main a")).to_have_count(0)
