"""A finished run is replaced only by a whole one, and whatever fails says why."""

import json
import shutil

import pytest
import xarray as xr
from safetensors.torch import load_file, save_file

import sinklens as sl
from sinklens.prompts.problems import TASKS
from sinklens.study.storage import successor
from sinklens.study.storage.chunks import ChunkStore
from tests.study.test_growing import files

pytestmark = pytest.mark.usefixtures("no_report")
FLAGS = ["--analyses", "mlp", "--limit", 2, "--filler-tokens", 2, "--instruction", "Go."]
FLAGS += ["--controls", "", "--set", "chunk_size=1", "--set", "arm.enabled=false"]
OVERWRITE = ["--overwrite", "--filler", " ?"]


@pytest.fixture
def run(cli, llama, tmp_path):
    def call(*flags, out="run", code=0):
        result = cli("run", "--model", llama.folder, *FLAGS, *flags, "--out", tmp_path / out)
        assert result.exit_code == code, result.output
        return result.output

    return call


@pytest.fixture
def failing(tmp_path):
    """An analysis that fails on the third prompt."""
    (file := tmp_path / "mine.py").write_text(
        "import sinklens\n@sinklens.analysis\ndef mine(view):\n"
        "    return 1 / (view.pair.index - 2)\n"
    )
    return file


def filler_of(folder):
    return sl.load_run(folder)["mlp"].attrs["filler"]


def test_an_overflow_leaves_a_finished_audit_and_gives_its_cause(cli, llama, tmp_path):
    model = shutil.copytree(llama.folder, tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    for name in ("up_proj", "down_proj"):
        weights[f"model.layers.0.mlp.{name}.weight"] *= 1e4
    save_file(weights, model / "model.safetensors")
    command = ["run", "audit", "--model", model, "--limit", 2, "--set", "window_tokens=48"]
    assert cli(*command, "--out", tmp_path / "run").exit_code == 0
    before = files(tmp_path / "run")
    command += ["--dtype", "float16"]
    result = cli(*command, "--overwrite", "--out", tmp_path / "run")
    assert result.exit_code == 1 and "is kept" in result.output
    assert before.items() <= files(tmp_path / "run").items()

    said = cli(*command, "--out", tmp_path / "new").output
    failures = json.loads((tmp_path / "new" / "manifest.json").read_text())["failures"]
    cause = failures["audit"]
    assert "float32" in cause and cause in said and cause in result.output
    assert failures["sink_ablations"] == f"It needs audit, which failed: {cause}"


def test_a_partial_successor_replaces_nothing(run, failing, tmp_path):
    run()
    before = files(tmp_path / "run")
    said = run(*OVERWRITE, "--limit", 3, "--analyses", f"mlp,{failing}", code=1)
    assert "ZeroDivisionError" in said and before.items() <= files(tmp_path / "run").items()
    run(*OVERWRITE, "--limit", 3)
    assert "?" in filler_of(tmp_path / "run") and not list(tmp_path.glob("run/.successor*"))


def test_growth_that_fails_keeps_the_earlier_results(run, failing, tmp_path):
    run("--analyses", f"mlp,{failing}")
    before = sl.load_run(tmp_path / "run")
    assert "ZeroDivisionError" in run("--analyses", f"mlp,{failing}", "--limit", 3, code=1)
    with pytest.warns(sl.SinklensWarning, match="earlier"):
        after = sl.load_run(tmp_path / "run")
    for name in ("mlp", "mine"):
        xr.testing.assert_identical(after[name], before[name])


def test_an_interrupted_successor_resumes(run, tmp_path, monkeypatch):
    run()
    before, written, write = files(tmp_path / "run"), [], ChunkStore.write

    def write_and_stop_once(store, name, outcome):
        write(store, name, outcome)
        written.append(name)
        if len(written) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(ChunkStore, "write", write_and_stop_once)
    run(*OVERWRITE, code=130)
    assert before.items() <= files(tmp_path / "run").items()
    run(*OVERWRITE)
    assert written == ["pass-00000", "pass-00001"] and "?" in filler_of(tmp_path / "run")


def test_a_kill_at_any_step_of_the_swap_leaves_a_whole_run(run, cli, tmp_path, monkeypatch):
    run("--analyses", "mlp,sinks")
    copies, write = [], successor.write_atomically

    def copy_and_write(path, content):
        copies.append(shutil.copytree(tmp_path / "run", tmp_path / f"killed-{len(copies)}"))
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(successor, "write_atomically", copy_and_write)
        run(*OVERWRITE)
    expected = sl.load_run(tmp_path / "run")
    assert list(expected) == ["mlp"] and len(copies) == 6
    for copy in copies:
        xr.testing.assert_identical(sl.load_run(copy)["mlp"], expected["mlp"])
    assert cli("merge", copies[2]).exit_code == 0
    assert files(copies[2]).keys() == files(tmp_path / "run").keys()


def test_shards_replace_a_run_as_they_are_merged(run, cli, tmp_path):
    run()
    run(*OVERWRITE, "--shard", "0/2")
    assert "1 of 2 chunks are missing" in cli("merge", tmp_path / "run").output
    run(*OVERWRITE, "--shard", "1/2")
    assert "/" in filler_of(tmp_path / "run")
    assert cli("merge", tmp_path / "run").exit_code == 0
    assert "?" in filler_of(tmp_path / "run")


def test_the_last_rank_replaces_a_run(run, tmp_path, monkeypatch):
    run()
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, filler in (("0", "/"), ("1", "?")):
        monkeypatch.setenv("RANK", rank)
        run(*OVERWRITE)
        assert filler in filler_of(tmp_path / "run")


def test_a_suites_first_look_replaces_nothing(cli, llama, failing, tmp_path):
    (studies := tmp_path / "studies").mkdir()
    for name in "ab":
        (studies / f"{name}.toml").write_text(f"model = '{llama.folder}'")
    command = ["run", studies, *FLAGS, "--out", tmp_path / "out"]
    assert cli(*command).exit_code == 0
    before = files(tmp_path / "out" / "a")
    result = cli(*command, "--overwrite", "--limit", 3, "--analyses", f"displacement,{failing}")
    assert result.exit_code == 3 and before.items() <= files(tmp_path / "out" / "a").items()
    index = (tmp_path / "out" / "index.html").read_text()
    assert "ZeroDivisionError" in index and str(tmp_path) not in index


def test_a_refusal_to_grow_says_what_changed(run, tmp_path):
    def write(*rows):
        (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return "--prompts", tmp_path / "sums.jsonl"

    first = {"question": "1 + 2 + 3?", "answer": "6", "intermediates": {"sum": "3"}}
    second = first | {"question": "2 + 1 + 3?"}
    run(*write(first, second))
    said = run(*write(first, second | {"intermediates": {"sum": "4"}}), code=1)
    assert 'the intermediate sum of prompt 1 was "3" and is now "4"' in said
    said = run(*write(first | {"question": "3 + 3?"}, second), code=1)
    assert 'the text of prompt 0 was "1 + 2 + 3?" and is now "3 + 3?"' in said
    assert "prompt 0 has moved" in run(*write(second, first), code=1)
    task = next(iter(TASKS))
    assert f'task was null and is now "{task}"' in run("--task", task, code=1)
