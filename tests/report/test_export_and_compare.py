"""Figures for a paper, and runs side by side, from small runs of tiny random checkpoints."""

import json
import os
import re
import shutil
from contextlib import nullcontext
from xml.etree import ElementTree

import numpy as np
import pytest

import sinklens as sl
from sinklens.cli import app
from sinklens.report import export
from sinklens.report.blocks import Table
from sinklens.report.export import with_vector_maps
from sinklens.report.latex import as_latex
from tests.report import claims_results as made
from tests.test_compatibility import DATA

QUESTIONS = ["Why is that?", "How <b>many</b>?", "Who has more?", "When was it?", "Why is that?"]


@pytest.fixture(scope="module")
def runs(tiny_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    plans = {
        "slashes": ("llama", QUESTIONS, " /"),
        "dots": ("llama", ["What else?", *QUESTIONS[3:0:-1]], " ."),
        "other": ("gpt2", ["Where to?", "Whose is it?"], " /"),
    }
    for name, (family, questions, filler) in plans.items():
        (folder / f"{name}.txt").write_text("\n".join(questions))
        words = ["run", "--model", tiny_of(family).folder, "--prompts", folder / f"{name}.txt"]
        words += ["--filler", filler, "--filler-tokens", 4, "--controls", "none"]
        words += ["--analyses", "attention,outputs", "--out", folder / name]
        app(list(map(str, words)), standalone_mode=False)
    return [folder / name for name in plans]


def test_runs_are_paired_by_their_prompts_text(runs):
    table = sl.compare_runs(*runs).query("measure == 'attention on the filler'").set_index("run")
    first, second = (sl.load_run(each)["attention"].filler_mass.values for each in runs[:2])
    expected = (second[[3, 2, 1]] - first[[1, 2, 3]]).mean()
    assert table.loc["dots", "difference_mean"] == pytest.approx(expected, abs=1e-6)
    assert table.loc["dots", "difference_n_prompts"] == 3 and table.loc["dots", "n_prompts"] == 4
    assert table.loc["slashes", "mean"] == pytest.approx(first.mean(), abs=1e-6)
    assert np.isnan(table.loc["other", "difference_mean"])


def test_the_comparison_says_which_settings_differ(cli, runs, tmp_path):
    assert cli("compare", *runs, "--out", tmp_path / "page.html").exit_code == 0
    page = (tmp_path / "page.html").read_text()
    assert (
        "filler.text" in page and "filler.n_tokens" not in page and "no prompts in common" in page
    )
    assert "two run folders" in cli("compare", runs[0], "--out", tmp_path / "page.html").output
    assert cli("compare", runs[0], DATA / "format-1", "--out", tmp_path / "old.html").exit_code == 0


def test_a_comparison_replaces_only_a_comparison(runs, tmp_path):
    (thesis := tmp_path / "thesis.html").write_text("<p>Mine.</p>")
    for path in (thesis, runs[0] / "manifest.json", runs[0] / "report.html"):
        before = path.read_bytes()
        with pytest.raises(sl.SinklensError, match="not a comparison"):
            sl.write_comparison(path, *runs[:2])
        assert path.read_bytes() == before
    for _ in range(2):
        page = sl.write_comparison(tmp_path / "page.html", *runs[:2]).read_text()
    assert "in common, no difference could be clear" in page and "slashes/report.html" in page
    assert len(set(re.findall(r"Layer \d, head \d", page))) == 1


def test_figures_replace_only_their_own_unedited_files(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_renderer", nullcontext)
    monkeypatch.setattr(export, "_image", lambda *_: os.urandom(8))
    results, table = (made.sinks_result(), made.behaviour_result()), tmp_path / "tiny-verdicts.tex"

    def check_refused():
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        with pytest.raises(sl.SinklensError, match=r"verdicts\.tex would be replaced"):
            sl.write_figures(tmp_path, *results)
        assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}

    table.write_text("Mine.")
    check_refused()
    table.unlink()
    for format in ("pdf", "png", "pdf"):
        sl.write_figures(tmp_path, *results, format=format)
    assert "hover" not in (tmp_path / "captions.txt").read_text().lower()
    table.write_text(table.read_text() + "% edited")
    check_refused()


def test_a_prompts_page_has_its_letters_under_its_own_sets_address(tiny_of, tmp_path):
    model = tiny_of("llama").model
    prompts = [sl.Prompt("Which?", choices=["this", "that"], correct=at) for at in (0, 1)]
    choices = sl.measure_choices(model, sl.make_pairs(model, prompts, sl.Filler(" /", n_tokens=2)))
    page = sl.write_report(tmp_path / "a.html", choices).read_text("utf-8")
    assert page.count("The letter chosen") == 2 and re.search("<dd>[AB] ✓", page)
    page = sl.write_report(tmp_path / "a.html", choices.assign_attrs(own_prompts="others"))
    own = page.read_text("utf-8")
    assert 'data-prompt="question-0"' in own and 'data-prompt="0"' not in own


@pytest.mark.parametrize(
    ("format", "start"), [("pdf", b"%PDF"), pytest.param("png", b"\x89PNG", marks=pytest.mark.slow)]
)
def test_figures_are_written(cli, runs, tmp_path, format, start):
    assert cli("figures", runs[2], "--format", format, "--out", tmp_path).exit_code == 0
    files = list(tmp_path.glob(f"*.{format}"))
    assert len(files) > 3 and all(each.read_bytes().startswith(start) for each in files)
    assert (
        "The filler gets little attention" in next(tmp_path.glob("gpt2*-verdicts.tex")).read_text()
    )


def test_maps_are_vector_drawings_of_the_same_numbers(runs, tmp_path):
    attention = sl.load_run(runs[0])["attention"]
    (cells,) = with_vector_maps(sl.figures.head_map(attention, "filler_mass")).data
    drawn = np.zeros((3, 4))
    drawn[np.array(cells.base + 0.5, int), np.array(cells.x, int)] = cells.marker.color
    np.testing.assert_allclose(drawn, attention["filler_mass"].mean("prompt"), atol=1e-6)
    for path in sl.write_figures(tmp_path, attention, format="svg"):
        if path.suffix == ".svg":
            assert not ElementTree.parse(path).findall(".//{*}image")


def test_a_users_text_stays_text_in_latex():
    latex = as_latex(Table("", "", ["a_b", "50%"], [["[x] \\input{y} & $z$", "#1 -- ^~|\nnext"]]))
    assert r"{a\_b} & {50\%} \\" in latex
    assert r"{[x] {\textbackslash}input\{y\} \& \$z\$} & {\#1 -{}- " in latex
    assert latex.count("\n") == 7 and "~" not in latex and "^" not in latex


@pytest.mark.slow
def test_a_rebuilt_report_keeps_its_labels_and_ranges(cli, tmp_path):
    run = shutil.copytree(DATA / "format-1", tmp_path / "run")
    (sheet := tmp_path / "my-sheet.csv").write_text("layer,head,type\n0,1,semantic\n")
    assert cli("report", run, "--labels", sheet, "--layer-ranges", "0-0,1-1").exit_code == 0
    first = (run / "report.html").read_text()
    sheet.unlink()
    assert cli("report", run).exit_code == 0
    assert "my-sheet.csv" in first and (run / "report.html").read_text() == first
    assert json.loads((run / "manifest.json").read_text())["report"]["layer_ranges"] == [0, 1, 2]
    assert "leave a gap" in cli("report", run, "--layer-ranges", "0-0,2-2").output
    assert "Unknown head 9.9" in cli("report", run, "--heads", "9.9").output
    assert cli("report", run, "--labels", "none").exit_code == 0
    assert "my-sheet.csv" not in (run / "report.html").read_text()


def test_the_claim_on_the_first_mlp_does_not_apply_to_pythia(tiny_of):
    for family, applies in (("pythia", False), ("llama", True)):
        mlp = sl.measure_mlp(tiny_of(family).model, tiny_of(family).pairs, 0)
        assert (sl.judge_claims(mlp)["verdict"][2] != "does not apply") == applies
