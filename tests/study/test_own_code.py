"""A researcher's Python file in a study. It is the manual's example."""

import re
from pathlib import Path

import pandas as pd
import pytest
import torch
import xarray as xr
from safetensors.torch import save_file

import sinklens as sl

MANUAL = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
MINE = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)[0]


@pytest.fixture
def command(llama, tmp_path):
    (mine := tmp_path / "mine.py").write_text(MINE)
    return [
        *("run", "--model", llama.folder, "--limit", 4, "--set", "chunk_size=2"),
        *("--analyses", f"attention,patching,{mine}", "--controls", f"prose,{mine}"),
        *("--set", f"patching.metric={mine}:logit_gap", "--set", "patching.limit=1"),
    ]


def test_a_file_gets_what_the_built_in_analyses_get(cli, llama, command, tmp_path):
    out, names = tmp_path / "run", {}
    for shard in ("0/2", "1/2"):
        result = cli(*command, "--shard", shard, "--out", out)
        assert result.exit_code == 0 and "\r" not in result.output
    (tmp_path / "mine.py").unlink()
    assert cli("merge", out).exit_code == 0 and cli("report", out).exit_code == 0

    exec(MINE, names)
    controls, pairs = ["prose", names["no_head"], names["dots"]], sl.make_pairs(llama.model)[:4]
    expected = sl.measure(llama.model, pairs, names["sink_mass"], controls=controls)
    run = sl.load_run(out)
    xr.testing.assert_allclose(run["sink_mass"], expected, atol=1e-5)
    metric = sl.patch_heads(llama.model, pairs[:1], metric=names["logit_gap"])["metric"]
    xr.testing.assert_allclose(run["patching"]["metric"], metric, atol=1e-5)
    summary = pd.read_csv(out / "summary.csv").query("variable == 'sink_mass'")
    assert set(summary["condition"]) == {"plain", "filled", "prose", "no_head_1_3", "dots"}
    page = (out / "report.html").read_text()
    assert "Attention on the first token." in page and "How much likelier token 13" in page


@pytest.fixture
def run(cli, llama, tmp_path):
    """Runs a study of three chunks into one folder, and gives what it printed."""

    def call(*flags, code=0):
        study = ["--model", llama.folder, "--limit", 3, "--set", "chunk_size=1", "--layers", 1]
        result = cli("run", *study, "--controls", "prose", *flags, "--out", tmp_path / "run")
        assert result.exit_code == code, result.output
        return result.output

    return call


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def analysis_file(path, name, body, before=""):
    return write(
        path, f"import sinklens as sl\n{before}\n@sl.analysis\ndef {name}(view):\n    {body}\n"
    )


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("name", ["probe.safetensors", ".hidden/probe.safetensors", "link"])
def test_a_changed_probe_is_noticed_however_it_is_read(run, tmp_path, name):
    probe = tmp_path / name
    probe.parent.mkdir(exist_ok=True)
    if name == "link":
        probe.symlink_to(tmp_path / "elsewhere")
    save_file({"w": torch.ones(32)}, probe.resolve())
    body = f"return (view.resid @ load_file({str(probe)!r})['w']).mean()"
    mine = analysis_file(tmp_path / "mine.py", "f", body, "from safetensors.torch import load_file")
    run("--analyses", mine)
    run("--analyses", mine, "--limit", 4)
    save_file({"w": torch.ones(32) * 1.01}, probe.resolve())
    assert "now gets other numbers" in run("--analyses", mine, "--limit", 5, code=1)
    assert sl.load_run(tmp_path / "run")["f"].sizes["prompt"] == 4


@pytest.mark.usefixtures("no_report")
def test_an_edit_to_an_imported_module_is_noticed(run, tmp_path):
    helper = write(tmp_path / "helpers" / "probe.py", "FACTOR = 2\n")
    before = "from helpers.probe import FACTOR"
    mine = analysis_file(tmp_path / "mine.py", "depth", "return FACTOR * view.layer", before)
    run("--analyses", mine)
    helper.write_text("FACTOR = 30\n")
    assert "now gets other numbers" in run("--analyses", mine, "--limit", 4, code=1)


@pytest.mark.usefixtures("no_report")
def test_two_files_of_one_name_are_told_apart(run, tmp_path):
    mine = analysis_file(tmp_path / "measures" / "mine.py", "f", "return 1")
    dots = "import sinklens as sl\ndots = sl.Condition('dots', sl.Filler(' .'))"
    flags = ["--analyses", mine, "--controls", write(tmp_path / "conditions" / "mine.py", dots)]
    run(*flags)
    analysis_file(mine, "f", "return 1 + (view.pair.index > 2)")
    assert "the digest of mine.py" in run(*flags, "--limit", 4, code=1)


@pytest.mark.usefixtures("no_report")
def test_options_reach_the_function_and_decide_the_run(run, tmp_path):
    source = "import sinklens as sl\n@sl.analysis\ndef depth(view, offset=0):\n"
    mine = write(tmp_path / "mine.py", source + "    return view.layer + offset\n")
    run("--analyses", mine, "--set", "options.depth.offset=4")
    assert (sl.load_run(tmp_path / "run")["depth"]["depth"] == 5).all()
    assert "offset was 4" in run("--analyses", mine, "--set", "options.depth.offset=1", code=1)


@pytest.mark.usefixtures("no_report")
def test_a_shape_that_changes_between_chunks_is_never_broadcast(run, tmp_path):
    body = "return view.pattern.mean((1, 2)) if view.pair.index else 1.0"
    mine = analysis_file(tmp_path / "mine.py", "f", body)
    assert "head" in run("--analyses", f"attention,{mine}", code=3)
    assert list(sl.load_run(tmp_path / "run")) == ["attention"]


@pytest.mark.parametrize("name", ["accuracy", "control_gap", "correct"])
def test_a_name_gives_a_value_no_meaning(run, tmp_path, name):
    source = "import sinklens as sl\n"
    for each in (name, "other"):
        source += f"@sl.analysis\ndef {each}(view):\n    return view.pattern[0, -1, 0]\n"
    run("--analyses", write(tmp_path / "mine.py", source))
    summary = pd.read_csv(tmp_path / "run" / "summary.csv").drop(columns="analysis")
    named, other = (
        summary[summary["variable"] == each].drop(columns="variable").reset_index(drop=True)
        for each in (name, "other")
    )
    assert len(named) == 3 and named.equals(other)


def test_a_function_may_be_named_attention_in_a_notebook(llama, tmp_path):
    def attention(view):
        """Mine alone."""
        return view.pattern[:, -1, 0]

    result = sl.measure(llama.model, llama.pairs, attention)
    assert "Mine alone." in sl.write_report(tmp_path / "r.html", result).read_text()


@pytest.mark.parametrize("remedy", ["mend", "drop"])
def test_a_failure_costs_only_its_own_analysis(run, tmp_path, remedy):
    mine = analysis_file(tmp_path / "mine.py", "fragile", "return 1 / (view.pair.index - 1)")
    assert "ZeroDivisionError" in run("--analyses", f"attention,{mine}", code=3)
    with pytest.warns(sl.SinklensWarning, match="fragile"):
        assert list(sl.load_run(tmp_path / "run")) == ["attention"]
    assert "ZeroDivisionError" in (tmp_path / "run" / "report.html").read_text()
    analysis_file(mine, "fragile", "return view.pair.index + 10")
    run("--analyses", f"attention,{mine}" if remedy == "mend" else "attention")
    results = sl.load_run(tmp_path / "run")
    assert "ZeroDivisionError" not in (tmp_path / "run" / "report.html").read_text()
    if remedy == "mend":
        assert results["fragile"]["fragile"][:, 0, 0].values.tolist() == [10, 11, 12]
    else:
        assert list(results) == ["attention"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "There is no Python file"),
        ("x = 1\n", "does not define an analysis"),
        ("x = 1\ny = z\n", "line 2 does not run: NameError"),
        ("import sinklens\n@sinklens.analysis\ndef census(view): 1\n", "built-in result's name"),
    ],
)
def test_a_faulty_file_is_refused(cli, llama, tmp_path, source, message):
    if source:
        (tmp_path / "mine.py").write_text(source)
    flags = ["--analyses", tmp_path / "mine.py", "--out", tmp_path / "run"]
    result = cli("run", "--model", llama.folder, *flags)
    assert result.exit_code == 1 and message in result.output
