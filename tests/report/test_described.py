"""Results with no topic file, parts that failed, and files that are not ours."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import sinklens as sl
from sinklens.report.head.page import facts_of
from sinklens.report.index import Entry, write_index
from sinklens.report.sections import by_analysis
from sinklens.results.storage import to_bytes
from sinklens.results.variables import Question, Variable
from tests.report.results import attention_result

STORED = Path(__file__).parents[1] / "data" / "version-0.1" / "run"


def described_result(analysis, question, topic, names=("spread",)):
    """Every value is 0 without the filler, and 0.25 with it."""
    coords = {"prompt": range(4), "condition": ["plain", "filled"], "layer": [0], "head": [0, 1]}
    values = np.zeros((4, 2, 1, 2))
    values[:, 1] = 0.25
    variables = {}
    for name in names:
        variable = Variable(name, " ".join(coords), name, compared="change", caption="How wide.")
        variables[name] = (list(coords), values, variable.attrs)
    attrs = {"analysis": analysis, "question": question.value, "topic": topic, "method_version": 1}
    return xr.Dataset(variables, coords, attrs | {"model": "lab/tiny", "n_layers": 1, "n_heads": 2})


def run_with(folder, result):
    """A stored run that holds this result alone."""
    shutil.copytree(STORED, folder)
    name, manifest = result.attrs["analysis"], json.loads((folder / "manifest.json").read_text())
    (folder / f"{name}.nc").write_bytes(to_bytes(result))
    (folder / "manifest.json").write_text(json.dumps(manifest | {"results": [name]}))
    return folder


def overview_of(path):
    return re.search('id="overview".*?id="findings"', path.read_text("utf-8"), re.S)[0]


def test_a_new_analysis_appears_everywhere_with_no_file_of_its_own(tmp_path):
    result = described_result("spread", Question.ATTENTION, "Spread of attention")
    path = sl.write_report(tmp_path / "report.html", attention_result(), result)
    assert '<a href="#spread-of-attention">Spread of attention</a>' in path.read_text("utf-8")
    assert "paired change from the plain run over layers and heads is +0.25" in overview_of(path)
    (table,) = facts_of(by_analysis([result]))[0, 1].tables
    assert table.rows[-1][:2] == ["change with the filler", "+0.25"]
    assert sl.summarize(result)["mean"].tolist() == [0, 0.25, 0, 0.25]
    compared = sl.compare_runs(run_with(tmp_path / "a", result), run_with(tmp_path / "b", result))
    assert (
        compared[["measure", "mean"]].values.tolist() == [["spread: filled less plain", 0.25]] * 2
    )


def test_a_new_analysis_can_join_a_topic_that_has_a_file(tmp_path):
    result = described_result("spread", Question.ATTENTION, "Attention")
    page = sl.write_report(tmp_path / "a.html", attention_result(), result).read_text("utf-8")
    assert page.count('id="attention"') == 1 and "Change in spread by layer" in page


@pytest.mark.parametrize("name", ["attention", "behaviour", "census", "patching", "mlp", "sinks"])
def test_a_users_names_mean_nothing_special(tmp_path, name):
    variables = ("accuracy", "gap", "control_gap", "uniform_gap", "text_tokens", "unrotated")
    result = described_result(name, Question.YOUR_OWN, "Your analyses", variables)
    summary = sl.summarize(result)
    assert set(summary["variable"]) == set(variables)
    assert (summary["ci_low"] == summary["ci_high"]).all()
    page = sl.write_report(tmp_path / "a.html", attention_result(), result).read_text("utf-8")
    assert 'id="your-analyses"' in page and "Change in control_gap by layer" in page
    assert "not rotated" not in page
    runs = run_with(tmp_path / "mine", result), shutil.copytree(STORED, tmp_path / "stored")
    assert "accuracy: filled less plain" in sl.compare_runs(*runs)["measure"].values
    sl.write_comparison(tmp_path / "comparison.html", *runs)


def test_parts_without_a_result_are_named_on_the_first_screen(cli, tmp_path):
    missing = {"failures": {"trace": "No <b>memory</b>."}, "undefined": {"top_heads": "No effect."}}
    folder = shutil.copytree(STORED, tmp_path / "run")
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | missing))
    cli("report", folder)
    entry = Entry("Tiny", "lab/tiny", "run/report.html", **missing)
    index = write_index(tmp_path / "index.html", [entry], "All").read_text("utf-8")
    for page in (overview_of(folder / "report.html"), index):
        assert "trace failed" in page and "No &lt;b&gt;memory" in page
        assert "top_heads is undefined here.</b> No effect." in page
    assert "lab/tiny, partial" in index


def test_a_page_replaces_only_an_earlier_page_of_its_kind(tmp_path):
    (thesis := tmp_path / "thesis.html").write_text("<p>Mine.</p>")
    entries = [Entry("Next", "lab/tiny", pending=True)]
    for _ in range(2):
        report = sl.write_report(tmp_path / "report.html", attention_result(n_prompts=1))
        index = write_index(tmp_path / "index.html", entries, "All")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in (thesis, index):
        with pytest.raises(sl.SinklensError, match="not a report"):
            sl.write_report(path, attention_result())
    for path in (thesis, report):
        with pytest.raises(sl.SinklensError, match="not an index"):
            write_index(path, entries, "All")
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}

    # Earlier releases did not name themselves in a report.
    report.write_text(re.sub('<meta name="generator".*?>', "", report.read_text("utf-8")), "utf-8")
    sl.write_report(report, attention_result(n_prompts=1))


def test_joined_results_are_refused_and_one_of_them_is_shown(tmp_path):
    own = described_result("spread", Question.YOUR_OWN, "Your analyses")
    for result in (own, *sl.load_run(STORED.parents[1] / "version-0.2" / "run").values()):
        with pytest.raises(sl.SinklensError, match="gained a step dimension"):
            sl.write_report(tmp_path / "a.html", xr.concat([result, result], "step", "all"))
    assert not (tmp_path / "a.html").exists()
    joined = xr.concat([own, own], "step", "all").assign_coords(step=[0, 1000])
    assert " is +0.25" in overview_of(sl.write_report(tmp_path / "a.html", joined.sel(step=0)))


def test_a_report_says_what_it_cannot_show(tmp_path):
    path = tmp_path / "a.html"
    own = described_result("spread", Question.YOUR_OWN, "Your analyses", ("spread", "gap"))
    own["gap"].values = np.full(own["gap"].shape, np.nan)
    own["by_rank"] = ("rank", [1.0, 2.0], {"caption": "Mine."})
    page = sl.write_report(path, own).read_text("utf-8")
    assert "gap has no value" in page and "by_rank is not drawn" in page
    with pytest.raises(sl.SinklensError, match=r"nothing of the spread result.*over rank"):
        sl.write_report(path, own[["by_rank"]])
    with pytest.raises(sl.SinklensError, match="has no variables"):
        sl.write_report(path, own[[]])
    unfilled = described_result("spread", Question.ATTENTION, "Spread", ("filler_mass",))
    sl.write_report(path, unfilled.assign_attrs(filler_tokens=0))
    assert "what a filler changes, and none was added" in overview_of(path)
