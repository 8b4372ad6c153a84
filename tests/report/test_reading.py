"""Real runs of a tiny model, read in Chromium as a researcher would read them."""

import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect

import sinklens as sl
from sinklens.prompts.reading.prompts import DEFAULT_CHOICES
from sinklens.report import export
from sinklens.report.blocks import Options, Table
from sinklens.report.sections import by_analysis
from sinklens.results.noise import flips_in_words
from tests.report.census_results import census_result
from tests.report.results import attention_result, said
from tests.report.test_browser import downloaded_rows, drawn, expect_head, go

QUIZ = sl.read_prompts(DEFAULT_CHOICES)[:8]
TEMPLATE = "Question: {question}\n{choices}{filler}Answer:"


@pytest.fixture(scope="module")
def results(tiny_of):
    """They have generations, a user's multiple choice, filler after it, and a sweep over places."""
    model = tiny_of("llama").model
    pairs = sl.make_pairs(model, QUIZ, sl.Filler(" .", 9), template=TEMPLATE)

    def own(view):
        return view.resid.norm()

    return [
        sl.measure_attention(model, pairs),
        sl.measure_behaviour(model, pairs, controls=(), arm=False, max_new_tokens=2),
        sl.measure_choices(model, pairs, noise_seeds=2),
        sl.measure_sweep(model, QUIZ[:2], lengths=[2, 5], places=["before", "after"]),
        sl.measure_lens(model, pairs),
        sl.measure_sinks(model, pairs),
        sl.patch_heads(model, pairs[:2]),
        sl.classify_heads(model),
        sl.measure(model, pairs, own),
    ]


@pytest.fixture(scope="module")
def report(results, tmp_path_factory):
    return sl.write_report(tmp_path_factory.mktemp("reading") / "report.html", *results)


def figure_named(page, name):
    return page.locator(f"figure:has([data-name='{name}'])")


def test_the_menu_asks_questions_and_each_opens_with_its_answer(report, open_page):
    page = open_page(report)
    assert page.locator("nav a:visible, nav summary").count() == 9
    for link in page.locator("nav > a").all()[1:]:
        link.click()
        expect(
            page.locator(".view:visible :is(.answers td, .findings li)").first
        ).to_be_in_viewport()
    for address in ("attention", "multiple-choice", "logit-lens", "head-types", "sinks", "sweep"):
        go(page, address)
        expect(page.locator(f"#{address} > h3")).to_be_in_viewport()
    go(page, "multiple-choice")
    expect(figure_named(page, "each-question")).to_contain_text(QUIZ[3].question)
    go(page, "attention")
    expect(figure_named(page, "filler-mass-by-head")).to_contain_text("Click a cell")


def test_every_csv_holds_numbers_in_named_columns(report, results, open_page):
    page = open_page(report)
    for chart in page.locator(".view .chart").all():
        rows = chart.evaluate(
            "c => Csv.ofFigure(JSON.parse(c.closest('figure').querySelector('script').textContent))"
        )
        assert len(rows) > 1 and "undefined" not in str(rows)
    for table in page.locator(".view figure table").all():
        columns = zip(*table.evaluate("table => Csv.ofTable(table)"), strict=False)
        # A finding's note is in sentences, which may quote an interval.
        assert not re.search(
            r"\d \[[-+\d]", str([cells for cells in columns if cells[0] != "Note"])
        )

    go(page, "multiple-choice")
    letters = downloaded_rows(page, figure_named(page, "each-letter-s-share"))
    assert {row["x"] for row in letters} == set("ABCD") and {"low", "high"} <= set(letters[0])
    (row, *_) = downloaded_rows(page, figure_named(page, "changes-in-multiple-choice-accuracy"))
    change = sl.compare_accuracy(results[2]).iloc[0]
    assert float(row["Change (points) low"]) == pytest.approx(100 * change["ci_low"], rel=1e-5)
    questions = downloaded_rows(page, figure_named(page, "each-question"))
    assert sorted(int(row["Prompt"]) for row in questions) == list(range(len(QUIZ)))
    go(page, "attention")
    (row, *_) = downloaded_rows(page, figure_named(page, "filler-mass-by-layer"))
    assert float(row["low"]) <= float(list(row.values())[2]) <= float(row["high"])

    go(page, "layer=1&head=0&prompt=0")
    expect_head(page, 1, 0)
    with page.expect_download() as download:
        page.locator("[data-part=pattern] [data-save=csv]").click()
    assert download.value.suggested_filename.startswith("llama")
    (effect, *_) = downloaded_rows(page, page.locator(".tables figure").first)
    mass = results[0]["filler_mass"].sel(layer=1, head=0).mean()
    assert effect["Mean unit"] == "%"
    assert float(effect["Mean"]) == pytest.approx(100 * float(mass), rel=1e-5)
    cells = downloaded_rows(page, page.locator("[data-part=pattern]"))
    n_tokens = int(results[0]["profile"].sel(condition="filled")[0, 0, 0].count()) + 1
    assert int(cells[-1]["key position"]) == n_tokens - 1


def test_a_narrow_window_prints_whole_figures_and_overlaps_nothing(report, open_page):
    page = open_page(report)
    page.set_viewport_size({"width": 1024, "height": 800})
    assert drawn(page.locator(".chart").first).bounding_box()["width"] > 900
    page.set_viewport_size({"width": 800, "height": 800})
    chart = drawn(figure_named(page, "filler-mass-by-layer").locator(".chart"))
    page.emulate_media(media="print")
    overhang = chart.evaluate(
        "c => c.querySelector('.main-svg').getBoundingClientRect().right"
        " - c.closest('figure').getBoundingClientRect().right"
    )
    assert overhang < 1


def test_on_a_phone_a_swipe_is_left_to_the_page(report, browser):
    context = browser.new_context(
        viewport={"width": 400, "height": 800}, has_touch=True, is_mobile=True
    )
    page = context.new_page()
    page.goto(report.as_uri())
    assert drawn(page.locator(".chart").first).evaluate("chart => chart.layout.dragmode") is False
    context.close()


def test_the_table_is_true_of_the_run(llama, results, tmp_path):
    in_order = "at the start.*filler at the start.*after the question.*filler after the question"
    assert re.search(in_order, said(results[3]), re.DOTALL)

    unfilled = sl.make_pairs(llama.model, [x.prompt for x in llama.pairs], sl.Filler(" /", 0))
    outputs = sl.measure_outputs(llama.model, unfilled, controls=[sl.keep_window(2, name="short")])
    told = said(outputs)
    assert "short" in told and "no effect" not in told and "fille" not in told

    always_a = results[2].assign(predicted=0 * results[2]["predicted"] + [1, 0, 0, 0])
    assert "answers A to as many as 100%" in said(always_a)
    change = sl.compare_accuracy(results[2]).iloc[0].copy()
    change[["flips", "noise_flips", "n_prompts"]] = [1 / 48, 0, 48]
    assert flips_in_words(change).startswith("1 of the 48 answers, and too few")

    ending = sl.make_pairs(
        llama.model, ["Why?"], sl.Filler(" .", 3), template="{question}{filler}="
    )
    page = sl.write_report(tmp_path / "r.html", sl.measure_displacement(llama.model, ending))
    without_code = re.sub(r"(?s)<script>.*?</script>", "", page.read_text())
    assert "Too few tokens follow" in without_code and "PC 1" not in without_code


def test_uncertain_types_look_uncertain():
    census = census_result()
    census["confidence"] = 0 * census["salience"].mean("mapping") + 0.9
    census["confidence"][0, 0] = 0.3
    labels = sl.figures.type_map(census).data[0]
    assert labels.text[0][0].endswith("?") and not labels.text[0][1].endswith("?")


def test_an_edited_figure_is_written_at_the_width_given(tmp_path):
    figure = sl.figures.by_layer(attention_result(), "filler_mass").update_layout(
        yaxis_title="Mine"
    )
    (file,) = sl.write_figures(tmp_path, {"Edited one": figure}, format="svg", width=5)
    drawing = file.read_text()
    assert file.name == "edited-one.svg" and "Mine" in drawing and 'width="480"' in drawing
    assert all(trace.name in drawing for trace in figure.data if trace.showlegend is not False)
    assert figure.layout.legend.maxheight is None


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_every_table_compiles_and_fits_the_page(results, tmp_path):
    blocks = export._report_blocks(by_analysis(results), Options())
    blocks.append(Table("", "", ["Token"], [['" ." 5" `a`'], ["привет ≥ ✓ 你好"]]))
    tables = "\n\n\\noindent".join(export.as_latex(x) for x in blocks if isinstance(x, Table))
    preamble = r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{booktabs}"
    (tmp_path / "t.tex").write_text(
        rf"{preamble}\begin{{document}}\noindent{tables}\end{{document}}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "t.tex"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace", check=False)
    assert log.returncode == 0, log.stdout[-1500:]
    assert r"Overfull \vbox" not in log.stdout
    assert [
        x for x in re.findall(r"Overfull \\hbox \(([\d.]+)pt", log.stdout) if float(x) > 4
    ] == []
