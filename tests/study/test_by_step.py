"""Audits in memory, and audits of checkpoints by step."""

import shutil

import numpy as np
import pytest
import xarray as xr

import sinklens as sl
from sinklens.analyses import NAMES
from sinklens.results.findings.formation import formation_findings
from sinklens.results.steps import step_of
from sinklens.study.series import steps_of_revisions
from sinklens.study.settings.study import Study
from tests.tiny import save_tiny, save_with_sink

SMALL = ("--window-tokens", 48, "--limit", 3, "--set", "audit.first=[1]")


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """A folder as a Trainer leaves it, of a model with no sink and then with one."""
    folder = tmp_path_factory.mktemp("training")
    save_with_sink(folder / "checkpoint-100")
    save_tiny("llama", folder / "checkpoint-20")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.move(folder / "checkpoint-100" / name, folder / name)
        (folder / "checkpoint-20" / name).unlink()
    return folder


@pytest.fixture(scope="module")
def audits(training):
    results = {}
    for step in (20, 100):
        model = sl.load_model(training / f"checkpoint-{step}")
        windows = sl.make_windows(model, n_tokens=48, bos=True, limit=3)
        results[step] = sl.audit_sinks(model, windows, first=1)
    return results


def test_checkpoints_are_audited_by_step_and_the_series_grows(
    cli, training, audits, tmp_path, no_report, monkeypatch
):
    folder, out = shutil.copytree(training, tmp_path / "training"), tmp_path / "out"
    command = ("run", "audit", "--checkpoints", folder, "--out", out, "--bos", *SMALL)
    first = cli(*command)
    assert first.exit_code == 0 and "Between step 20 and 100" in first.output
    assert "First in layer 0" in first.output
    for step, in_memory in audits.items():
        stored = sl.load_run(out / f"checkpoint-{step}")
        assert list(stored) == list(in_memory)
        for name, result in in_memory.items():
            xr.testing.assert_allclose(result, stored[name])

    # The Trainer deletes its oldest checkpoint, and is in the middle of saving the next but one.
    (folder / "checkpoint-20").rename(folder / "checkpoint-300")
    (folder / "checkpoint-400").mkdir()
    chunks = {path: path.stat().st_mtime_ns for path in out.glob("*/chunks/*")}
    second = cli(*command)
    assert second.exit_code == 3 and "checkpoint-400" in second.output
    assert "Between step 20 and 100" in second.output and "gone again at step 300" in second.output
    assert chunks and chunks == {path: path.stat().st_mtime_ns for path in chunks}
    page = (out / "comparison.html").read_text()
    assert "3 runs, from step 20 to 300" in page and "checkpoint-400 failed" in page

    # A stored run and one in memory pair up by their windows' text.
    table = sl.compare_runs({"stored": out / "checkpoint-100", "in memory": audits[100]})
    paired = table.query("run == 'in memory'")
    assert (paired["difference_n_prompts"] == 3).all() and (paired["difference_mean"] == 0).all()


def test_results_in_memory_are_compared_under_their_labels(audits, tmp_path):
    table = sl.compare_runs(audits).query("measure == 'share of heads that have a sink'")
    early, late = (float(audits[step]["audit"]["sink_rate"].mean()) for step in (20, 100))
    assert table["run"].tolist() == [20, 100]
    np.testing.assert_allclose(table["mean"], [early, late], atol=1e-6)
    assert table["difference_mean"].iloc[1] == pytest.approx(late - early, abs=1e-6)
    page = sl.write_comparison(tmp_path / "c.html", {"20": audits[20], "100": audits[100]})
    assert (
        "Between step 20 and 100" in page.read_text() and "runs differ in" not in page.read_text()
    )
    assert len(sl.summarize(audits[100])) == len(sl.summarize(*audits[100].values()))
    assert "Where are the sinks?" in sl.write_report(tmp_path / "r.html", audits[20]).read_text()


def test_only_the_same_prompts_are_paired(llama):
    questions = ["One?", "Two?", "Three?"]
    first, second = (
        sl.measure_outputs(llama.model, sl.make_pairs(llama.model, asked, sl.Filler(filler, 4)))
        for asked, filler in ((questions, " /"), (["Four?", "One?"], " ."))
    )
    row = sl.compare_runs(first, [second]).query("run == 'run 2'").iloc[0]
    kl = [result["kl"].sel(condition="filled").values for result in (first, second)]
    assert row["difference_n_prompts"] == 1
    assert row["difference_mean"] == pytest.approx(kl[1][1] - kl[0][0], abs=1e-6)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda audits: audits[100], "results of one run"),
        (lambda audits: {1: audits[20]}, "two run folders or more"),
        (lambda audits: {1: audits[20], 2: {"sink_rate": 0.4}}, "no run"),
        (lambda audits: {1: audits[20], float("nan"): audits[100]}, "finite"),
        (lambda audits: {1: audits[20], "1": audits[100]}, "read the same"),
    ],
)
def test_what_cannot_be_compared_is_refused(audits, given, message):
    with pytest.raises(sl.SinklensError, match=message):
        sl.compare_runs(given(audits))


@pytest.mark.parametrize(
    ("sink_from", "massive_from", "verdict"),
    [(2, 1, "yes"), (1, 2, "no"), (1, 1, "undecided"), (1, 9, "no"), (9, 1, "undecided")],
)
def test_the_order_of_the_sink_and_the_activation(audits, sink_from, massive_from, verdict):
    surveys = {}
    for step in range(3):
        survey = audits[100 if step >= sink_from else 20]["audit"]
        surveys[step] = survey.assign(n_massive=0 * survey["n_massive"] + (step >= massive_from))
    assert formation_findings(surveys)[-1].verdict == verdict


def test_revisions_are_ordered_by_their_steps():
    given = ["main=143000", "step512", "stage1-step1000-tokens5B", "step512"]
    steps = steps_of_revisions(Study(model="owner/model"), given)
    assert [(step.number, step.study.revision) for step in steps] == [
        (512, "step512"),
        (1000, "stage1-step1000-tokens5B"),
        (143000, "main"),
    ]
    assert step_of("step10k") is None
    with pytest.raises(sl.SinklensError, match="main=143000"):
        steps_of_revisions(Study(model="owner/model"), ["main"])


def test_every_analysis_has_a_python_call():
    modules = {
        getattr(sl, name).__module__
        for name in sl.__all__
        if name[0].islower() and name != "figures"
    }
    assert {module.split(".")[2] for module in modules if ".analyses." in module} >= set(NAMES)
