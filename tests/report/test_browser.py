"""Pages in Chromium with no network. Their tokens and instruction hold HTML and `</script>`."""

import csv
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import expect

from sinklens.report import figures
from sinklens.report.blocks import Chart, Table
from sinklens.report.compare import write_comparison
from sinklens.report.index import Entry, write_index
from sinklens.report.page import write_report
from sinklens.report.rendering import render
from tests.report import claims_results as made
from tests.report.census_results import (
    census_result,
    relations_result,
    responses_result,
    uncertain_result,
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

EVERY_CSV = """() => [...document.querySelectorAll(".scroll + script, .paper + script")].map(
(script) => {
  const shown = script.previousElementSibling.querySelector("[data-name]");
  const data = JSON.parse(script.textContent);
  return [shown.dataset.name, Csv.text(shown.matches("table") ? data : Csv.ofFigure(data))];
})"""
BITMAPS_AND_CELLS_OF_EVERY_MAP = """async () => {
  const counts = [];
  for (const script of document.querySelectorAll("figure:has(.chart) > script")) {
    const figure = JSON.parse(script.textContent);
    const maps = figure.data.filter(({ type }) => type === "heatmap");
    if (!maps.length) continue;
    const values = maps.flatMap(({ z }) => Csv.list(z).flatMap(Csv.list)).filter(Number.isFinite);
    const markup = await Svg.ofFigure(figure, 600, 400);
    const drawing = new DOMParser().parseFromString(markup, "image/svg+xml");
    const cells = drawing.querySelectorAll(".cells rect");
    counts.push([/<image|data:image/.test(markup), cells.length, values.length]);
  }
  return counts;
}"""
# Such as 0.4 [0.3, 0.5], 12%, 3 (25%), +0.2, 1,024 or a negative number made safe as text.
NUMBER_AS_TEXT = re.compile(
    r"'?[-+]?[\d.,]+(%| \[.*| \(\d+%\)| points| nats)|'[-+][\d.e-]+|\d+,\d{3}"
)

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


def check_downloads(page):
    """Checks every CSV file and every map's SVG file, and returns the first by their names."""
    files = {
        name: list(csv.DictReader(text.splitlines(keepends=True)))
        for name, text in page.evaluate(EVERY_CSV)
    }
    for name, rows in files.items():
        assert rows, name
        for column, field in (entry for row in rows for entry in row.items()):
            assert not NUMBER_AS_TEXT.fullmatch(field), (name, column, field)
            if field and re.search(r"\b(low|high)$|^(Estimate|Mean)", column):
                assert np.isfinite(float(field))
    for has_bitmap, n_cells, n_values in page.evaluate(BITMAPS_AND_CELLS_OF_EVERY_MAP):
        assert not has_bitmap and n_cells == n_values
    return files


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
    assert page.evaluate("document.body.scrollHeight") < 5 * 800
    assert not page.locator(".view[hidden] [data-drawn]").count()
    for position, token in enumerate(HOSTILE):
        profile.evaluate("(chart, xval) => Plotly.Fx.hover(chart, { xval }, 'xy')", position)
        expect(profile.locator(".hoverlayer")).to_contain_text(token)


def test_every_figure_draws_and_gives_its_numbers(report, open_page):
    page = open_page(report)
    for figure in page.locator("figure:has(.chart)").all():
        chart = drawn(figure.locator(".chart"))
        assert chart.locator(".trace, .heatmaplayer image").count()
    files = check_downloads(page)
    planes = files["displacement-of-head-outputs"]
    assert list(planes[0]) == ["panel", "series", "PC 1", "PC 2", "token"]
    assert all(all(row.values()) for row in planes)
    types = [row["type"] for row in files["type-of-each-head"]]
    assert types == census_result()["function_type"].values.ravel().tolist()
    figure = page.locator("figure:has([data-name=filler-mass-by-head])")
    drawn(figure.locator(".chart"))
    values = [float(list(row.values())[-1]) for row in downloaded_rows(page, figure)]
    stored = two_examples()["filler_mass"].astype(float).mean("prompt").values
    np.testing.assert_allclose(values, stored.ravel(), 1e-7)
    drawing = ElementTree.parse(downloaded(page, figure.locator("[data-save=svg]")))
    assert "Layer" in "".join(drawing.getroot().itertext())
    cells = drawing.findall(".//{*}g[@class='cells']/{*}rect")
    cells.sort(key=lambda cell: (float(cell.get("y")), float(cell.get("x"))))
    colours = [re.findall(r"\d+", cell.get("fill")) for cell in cells]
    # Green rises all along Viridis, from 1 to 231.
    greens = np.array(colours, int)[np.argsort(values), 1]
    assert (np.diff(greens) >= 0).all() and greens[0] < greens[-1] == 231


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
    expect(page.locator("[data-name$=tokens-behind-its-type] td").first).to_be_in_viewport()
    expect(page.get_by_role("link", name="Read this prompt")).to_be_visible()
    labels = page.locator(".run").last.locator(".keys span")
    expect(labels).to_have_count(14)
    expect(labels.first).to_have_text(HOSTILE[0])
    expect(page.locator(".keys .filler")).to_have_text(["filler·1", "filler·2"])
    cells = page.locator("[data-name$=tokens-behind-its-type] td").all_text_contents()
    assert [cell.replace("·", " ") for cell in cells[:4]] == HOSTILE
    expect(page.locator(".leading")).to_contain_text("Type: none")
    for text in ("Recovery0.20", "Recovery (estimate)"):
        expect(page.locator(".tables")).to_contain_text(text)
    relation = page.locator(".tables figure", has_text="Suppression").locator("td")
    expect(relation).to_have_text([HOSTILE[2], "0.90", "0"])
    rows = downloaded_rows(page, page.locator("[data-part=profile]"))
    assert rows[2]["label"] == HOSTILE[2]
    stored = two_examples()["profile"].values[0, 0, 1, 2, 2]
    assert np.float32(rows[2]["Attention"]) == np.float32(stored)
    rows = downloaded_rows(page, page.locator("[data-part=plane]"))
    assert list(rows[0]) == ["panel", "series", "PC 1", "PC 2", "token"]
    for part in ("profile", "plane", "pattern"):
        drawing = ElementTree.parse(
            downloaded(page, page.locator(f"[data-part={part}] [data-save=svg]"))
        )
        exported = "".join(drawing.getroot().itertext())
        assert "Layer 1, head 2" in exported and not drawing.findall(".//{*}image")
    assert HOSTILE[2] in exported
    assert len(drawing.findall(".//{*}g[@class='cells']/{*}rect")) == sum(range(13)) + sum(
        range(15)
    )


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
    page.keyboard.press("Escape")
    expect(page.locator("nav details div")).to_be_hidden()
    page.keyboard.press("Enter")
    page.locator("h1").click()
    expect(page.locator("nav details div")).to_be_hidden()
    press(page.locator("nav summary"))
    press(page.locator("nav").get_by_role("link", name="Each prompt"))
    press(page.get_by_role("button", name="Prompt", exact=True))
    press(page.get_by_role("link", name="1", exact=True))
    press(page.get_by_role("link", name="See each head on this prompt"))
    expect(page.locator("#head [name=prompt]")).to_have_value("1")
    page.keyboard.press("Tab")
    before = page.input_value("#head [name=layer]")
    n_entries = page.evaluate("history.length")
    page.keyboard.press("ArrowUp" if int(before) else "ArrowDown")
    expect(page.locator("#head h2")).not_to_contain_text(f"Layer {before}")
    skip, darkest = page.locator("[name=skip]"), page.locator("[name=darkest]")
    expect(skip).to_be_visible()
    skip.press("Space")
    profile = drawn(page.locator("[data-part=profile] .chart"))
    assert profile.evaluate("chart => chart.data[0].x[0]") == 1
    expect(skip).to_be_focused()
    darkest.select_option("0.1")
    assert page.evaluate("history.length") == n_entries
    assert page.url.endswith("&skip=1&darkest=0.1")
    page.reload()
    expect(skip).to_be_checked()
    expect(darkest).to_have_value("0.1")

    go(page, "displacement")
    expect(page.locator("#displacement")).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.locator("#displacement :focus")).to_have_count(1)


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
            pattern = page.locator(".pattern").first
            pattern.scroll_into_view_if_needed()
            box = pattern.bounding_box()
            tap = {"clientX": box["x"] + 2, "clientY": box["y"] + 2, "pointerType": "touch"}
            pattern.dispatch_event("pointerdown", tap)
            expect(pattern.locator("output")).to_contain_text("(0): 1")
            expect(pattern.locator("output")).to_be_in_viewport(ratio=0.99)
        if address == "#overview":
            profiles = drawn(page.locator("[data-name=attention-profiles]"))
            expect(profiles.locator("..")).to_have_class("paper cut")
        page.wait_for_function("document.documentElement.scrollWidth <= 420")
    expect(page.locator("body")).to_have_css("background-color", "rgb(21, 25, 30)")
    page.emulate_media(media="print")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    go(page, "attention")
    expect(page.locator("#attention")).to_be_visible()
    caption_points = page.locator("#attention figcaption").first.evaluate(
        "text => 0.75 * text.currentCSSZoom * parseFloat(getComputedStyle(text).fontSize)"
    )
    assert caption_points >= 9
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
    results = [attention_result(), displacement_result(), uncertain_result()]
    entries = [Entry(name, "lab/tiny", f"{name} #1.html", results=results) for name in "AB"]
    page = open_page(write_index(tmp_path / "index.html", entries, "All"))
    page.set_viewport_size({"width": 1280, "height": 800})
    expect(page.locator(".answers")).to_be_in_viewport(ratio=0.99)
    expect(page.locator(".answers thead a")).to_have_text(["A", "B"])
    expect(page.locator(".answers td a").first).to_have_attribute("href", "A%20%231.html#attention")
    expect(drawn(page.locator(".chart").first).locator(".scatterlayer .trace")).to_have_count(6)
    expect(page.locator(".chart")).to_have_count(3)
    assert len(check_downloads(page)) == 3
    title = page.locator(".chart").first.locator(".annotation", has_text="Layer").last
    layer, head = re.search(r"Layer (\d+), head (\d+)", title.text_content()).groups()
    page.evaluate(
        """navigation.addEventListener("navigate", (event) => {
          event.preventDefault();
          window.destination = event.destination.url;
        })"""
    )
    title.click()
    destination = page.wait_for_function("window.destination").json_value()
    assert destination == f"{(tmp_path / 'B #1.html').as_uri()}#layer={layer}&head={head}"


def test_a_comparisons_downloads_hold_the_numbers_in_full(tmp_path, open_page):
    first, second = attention_result(), attention_result()
    second["filler_mass"] = second["filler_mass"].copy(data=second["filler_mass"].values / 3)
    runs = {
        name: attention.assign_attrs(n_layers=3, n_heads=4)
        for name, attention in (("A", first), ("B", second))
    }
    files = check_downloads(open_page(write_comparison(tmp_path / "both.html", runs)))
    assert {"main-findings", "main-measures", "verdicts"} <= set(files)
    means = [float(row["Mean"]) for row in files["main-measures"][:2]]
    stored = [float(run["filler_mass"].astype(float).mean()) for run in (first, second)]
    np.testing.assert_allclose(means, stored, 1e-7)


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
