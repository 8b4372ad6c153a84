"""What reports and the landing page say, read without a browser."""

import subprocess
import sys

import pytest

from sinklens.errors import SinklensError
from sinklens.report import links, sections
from sinklens.report.blocks import Table
from sinklens.report.index import Entry, write_index
from sinklens.report.page import write_report
from sinklens.report.sections import by_analysis, settings_rows
from sinklens.report.topic import Topic
from sinklens.results.experiment import Experiment
from sinklens.results.findings.finding import Finding
from sinklens.results.upgrade import as_current
from sinklens.results.wording import number
from tests.report.census_results import census_result
from tests.report.claims_results import mlp_result
from tests.report.results import attention_result, displacement_result


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0"), (0.5, "0.50"), (9.99, "10"), (1234.5, "1,234"), (3e-8, "0.00")]
)
def test_numbers_keep_two_digits(value, text):
    assert number(float(value)) == text


def test_the_order_of_results_does_not_matter(tmp_path):
    results = [attention_result(), displacement_result()]
    forwards = write_report(tmp_path / "new" / "a.html", *results)
    assert forwards.read_bytes() == write_report(tmp_path / "b.html", *results[::-1]).read_bytes()


def test_a_report_needs_no_examples_controls_or_second_prompt(tmp_path):
    sizes = {"n_prompts": 1, "layers": (4,), "controls": False}
    attention = attention_result(**sizes).drop_dims(["example", "view_key"])
    shift = displacement_result(**sizes).drop_dims("example")
    page = write_report(tmp_path / "report.html", attention, shift).read_text("utf-8")
    assert "Filler mass by layer" in page and "viewer-library" not in page
    assert "Repeat this run" not in page


def test_settings_show_where_results_differ():
    results = {"attention": attention_result(), "displacement": displacement_result(n_prompts=2)}
    results["lens"] = results["attention"].assign_attrs(examples=5, fill_examples="yes")
    groups = settings_rows(by_analysis([results["attention"], results["displacement"]]), {})
    assert list(groups.values())[1]["Prompts"] == "Attention: 6\nDisplacement: 2"

    results = {name: as_current(result) for name, result in results.items()}
    model, main, with_examples, further = settings_rows(results, {"max_memory": "6GB"}).values()
    assert (model["Model"], model["Hooks of your own"]) == ("lab/tiny", "none")
    assert with_examples["Filler in the examples too"] == "yes" and "Solved examples" not in main
    assert further == {"Max memory": "6GB"}


def test_a_further_section_joins_the_page_with_its_table_escaped(tmp_path, monkeypatch):
    table = Table("Types", "How to read it.", ["<i>"], [["<script>x"]])
    census = Topic("Head census", ("census",), lambda *_: [table])
    finding = Finding(
        key="types",
        question="Which types?",
        experiment=Experiment(),
        evidence="head-census",
        note="All are <b>.",
    )
    monkeypatch.setattr(sections, "findings_of", lambda _: [finding])
    monkeypatch.setattr(sections, "written_topics", lambda: [census])
    page = write_report(tmp_path / "report.html", census_result()).read_text("utf-8")
    for expected in ('href="#head-census"', "<td>&lt;script&gt;x</td>", "All are &lt;b&gt;."):
        assert expected in page


@pytest.mark.parametrize(
    ("changes", "heads", "message"),
    [
        ([], None, "No results"),
        ([{"analysis": "atention"}], None, "Did you mean 'attention'"),
        ([{}, {}], None, "two attention results"),
        ([{}, {"analysis": "displacement", "model": "other"}], None, "different models"),
        ([{}, {"analysis": "displacement", "revision": "step1"}], None, "different revisions"),
        ([{}], [(3, 0)], "Layer 3, head 0 was not measured.*layers 0 to 2"),
        ([{}], [(0, 1, 2)], r"\(layer, head\) pairs"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(tmp_path, changes, heads, message):
    results = [attention_result().assign_attrs(attrs) for attrs in changes]
    with pytest.raises(SinklensError, match=message):
        write_report(tmp_path / "report.html", *results, heads=heads)
    assert not list(tmp_path.iterdir())


def test_the_index_says_when_a_run_is_partial(tmp_path):
    attention = attention_result().assign_attrs(prompt_set="It <b>works</b>")
    done = Entry("Tiny", "lab/tiny", "tiny model/report.html", results=[attention])
    failed = Entry("Gated", "lab/gated", failure="Accept the licence, then run again.")
    whole = write_index(tmp_path / "index.html", [done], "All").read_text("utf-8")
    partial = write_index(tmp_path / "index.html", [done, failed], "All").read_text("utf-8")
    assert 'href="tiny%20model/report.html"' in whole and "It &lt;b&gt;works" in whole
    assert "partial" not in whole.partition("</main>")[0]
    assert "This run is partial: 1 of 2" in partial and failed.failure in partial
    with pytest.raises(SinklensError, match="either a link or a failure"):
        Entry("Neither", "lab/tiny")


def test_the_index_says_which_studies_have_not_finished(tmp_path):
    page = write_index(tmp_path / "index.html", [Entry("Next", "lab/tiny", pending=True)], "All")
    assert "1 of 1 studies have not finished" in page.read_text("utf-8")


def test_the_index_says_on_which_prompts_a_study_ran(tmp_path):
    attention = attention_result().assign_attrs(prompt_set="quiz.csv")
    entry = Entry("A", "lab/tiny", "a.html", results=[attention])
    page = write_index(tmp_path / "index.html", [entry], "All").read_text("utf-8")
    assert "On quiz.csv, with " in page and "(6 prompts)" in page


def test_a_claim_that_does_not_apply_is_shown_so(tmp_path):
    mlp = mlp_result().assign_attrs(first_mlp="sees its own token alone")
    entry = Entry("Tiny", "lab/tiny", "report.html", results=[mlp])
    assert "– does not apply" in write_index(tmp_path / "a.html", [entry], "All").read_text("utf-8")


def test_heads_in_a_sentence_become_links():
    linked = links.prose("<b> in layer 2, head 11.", "a b/report.html")
    assert linked.startswith('&lt;b&gt; in <a href="a%20b/report.html#layer=2&amp;head=11">')


def test_writing_a_report_loads_no_torch(tmp_path, pytestconfig):
    script = (
        "import sys; from sinklens.report import figures, index, page;"
        "from tests.report.results import attention_result;"
        "page.write_report(sys.argv[1], attention_result()); assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", script, tmp_path / "report.html"]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)
