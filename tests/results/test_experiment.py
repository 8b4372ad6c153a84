"""Every result knows its experiment, whether a study, a Python call or an older release made it."""

import json

import pytest
import xarray as xr

import sinklens as sl
from sinklens.analyses.base.declaration import declared
from sinklens.results.compared_runs import ComparedRun
from sinklens.results.comparison import measures
from sinklens.results.experiment import Experiment, experiment_of
from sinklens.results.no_filler import drop_filler_parts
from sinklens.results.upgrade import as_current
from sinklens.study.planning.parts import find_parts
from sinklens.study.settings.study import Study
from tests.test_compatibility import DATA


def names_by_experiment(folder):
    groups = {}
    for name, result in sl.load_run(folder).items():
        groups.setdefault(experiment_of(result).describe(), set()).add(name)
    return groups


def test_a_study_without_prompts_has_three_experiments(cli, llama, tmp_path, no_report):
    flags = ["--analyses", "attention,audit,head_scores,protocol,sweep", "--limit", 2]
    flags += ["--filler-tokens", 4, "--instruction", "Go.", "--window-tokens", 64]
    flags += ["--set", "sweep.lengths=[2,4]", "--set", "protocol.lengths=[2,4]"]
    flags += ["--set", 'protocol.fillers=[" ."]', "--set", 'protocol.places=["after"]']
    ended = cli("run", "--model", llama.folder, *flags, "--out", tmp_path)
    assert ended.exit_code == 0, ended.output
    assert names_by_experiment(tmp_path) == {
        'sinklens\'s model-written maths problems, with 4 tokens of " /" before the question': {
            "attention",
            "sweep",
        },
        "generated addition problems of difficulty 2, after 5 solved examples, "
        'with 2 or 4 tokens of " ." after the question': {"protocol"},
        "sinklens's model-written chronicle, in windows of 64 tokens": {"audit"},
        "repeated random tokens and a few plain prompts": {"head_scores"},
    }
    run = sl.load_run(tmp_path)
    assert experiment_of(run["sweep"]) == experiment_of(run["attention"])
    assert experiment_of(xr.load_dataset(tmp_path / "sweep.nc")) == experiment_of(run["sweep"])


def test_a_run_that_grows_from_a_renamed_file_keeps_one_experiment(cli, llama, tmp_path, no_report):
    for name, n_prompts, analyses in (("a.txt", 3, "mlp"), ("b.txt", 4, "mlp,outputs")):
        (tmp_path / name).write_text("".join(f"What is {n} + 1?\n" for n in range(n_prompts)))
        flags = ["--prompts", tmp_path / name, "--analyses", analyses, "--filler-tokens", 2]
        assert cli("run", "--model", llama.folder, *flags, "--out", tmp_path / "run").exit_code == 0
    assert names_by_experiment(tmp_path / "run") == {
        'b.txt, with 2 tokens of " /" before the question': {"mlp", "outputs"}
    }


def test_a_python_call_names_its_prompts(llama, tmp_path):
    model = sl.load_model(llama.folder, device="cpu")
    (tmp_path / "quiz.txt").write_text("What is 1 + 1?\n")
    for prompts, source in (
        (sl.read_prompts(tmp_path / "quiz.txt"), "quiz.txt"),
        (["Why?"], "the given prompts"),
        (sl.make_problems("facts", 1, seed=3), "generated facts problems of difficulty 2 (seed 3)"),
    ):
        result = sl.measure_mlp(model, sl.make_pairs(model, prompts, sl.Filler(n_tokens=2)))
        assert experiment_of(result).source == source


@pytest.mark.parametrize(
    ("folder", "source"),
    [
        ("version-0.1/run", "questions.csv"),
        ("format-1", "questions.csv"),
        ("version-0.2/run", "questions.jsonl"),
        ("version-0.3/filler", "generated addition problems of difficulty 2"),
        ("version-0.3/audit", "sinklens's model-written text"),
    ],
)
def test_a_stored_run_names_its_prompts(folder, source):
    for name, result in sl.load_run(DATA / folder).items():
        if name in ("census", "relations"):
            assert experiment_of(result) == Experiment()
        elif name == "head_scores":
            assert experiment_of(result).source.startswith("repeated random tokens")
        else:
            assert experiment_of(result).source == source


def test_a_stored_audit_has_its_windows_as_data():
    ablations = sl.load_run(DATA / "version-0.3/audit")["sink_ablations"]
    expected = {f"window_first_{first}": sl.keep_window(32, first) for first in (0, 1, 2, 4, 8)}
    expected["window_control"] = sl.keep_window(40)
    assert json.loads(ablations.attrs["interventions"]) == {
        name: [window.interventions[0].parameters()] for name, window in expected.items()
    }


@pytest.mark.parametrize("name", ["attention", "displacement", "outputs", "sinks", "trace"])
def test_stored_variables_need_a_filler_where_the_declared_ones_do(name):
    stored = sl.load_run(DATA / "version-0.2/run")[name]
    variables = declared(name).variables
    needing = {v.name for v in variables if v.needs_filler or v.needs_contrast}
    stored = stored.drop_sel(condition="arm", errors="ignore").assign_attrs(filler_tokens=0)
    own = {*stored.indexes.get("condition", ()), *stored.indexes.get("control", ())}
    own -= {"plain", "filled", *sl.CONTROLS}
    dims = [dim for dim in ("condition", "control") if dim in stored.dims]
    stored = stored.drop_sel({dim: list(own) for dim in dims}, errors="ignore")
    stored.attrs.pop("own_conditions", None)
    dropped = set(stored) - set(drop_filler_parts(as_current(stored)))
    assert needing & set(stored) == {key for key in dropped if not key.startswith("control_")}
    assert dropped


def test_an_analysis_comes_after_what_it_reads_whatever_their_names(monkeypatch):
    monkeypatch.setattr("sinklens.study.planning.parts.NAMES", ("swap", "decode"))
    parts = find_parts(Study(model="any", analyses=("swap",)))
    assert list(parts.analyses) == ["decode", "swap"]


@pytest.mark.parametrize(("other", "n_paired"), [("a chronicle", 2), ("some essays", None)])
def test_runs_are_paired_only_on_the_same_embedded_text(other, n_paired):
    def run_on(name, text):
        attrs = {"own_prompts": text, "prompt_set": text, "analysis": "audit"}
        attrs |= {"model": "any", "n_layers": 1, "n_heads": 1}
        rates = ("prompt", [0.5, 0.7], {"compared": "plain"})
        result = xr.Dataset({"sink_rate": rates}, {"prompt": [0, 1]}, attrs)
        return ComparedRun(name, {"audit": result}, {})

    (measure,) = measures([run_on("first", "a chronicle"), run_on("second", other)])
    paired = measure.difference("second", "first")
    assert (None if paired is None else paired["n_prompts"].item()) == n_paired
