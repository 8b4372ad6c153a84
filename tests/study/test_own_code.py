"""A researcher's Python file in a study. It is the manual's example."""

import re
from pathlib import Path

import pandas as pd
import pytest
import xarray as xr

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
        assert result.exit_code == 0 and "prompts" in result.output and "left" in result.output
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


def test_an_edit_to_the_file_or_to_what_it_imports_is_noticed(cli, llama, tmp_path):
    (tmp_path / "factors.py").write_text(f"FACTOR = int(open({str(tmp_path / 'k')!r}).read())")
    (tmp_path / "k").write_text("2")
    (mine := tmp_path / "mine.py").write_text(
        "import sinklens as sl\nfrom factors import FACTOR\n"
        "@sl.analysis\ndef depth(view, offset=0):\n    return FACTOR * view.layer + offset\n"
    )
    command = ["run", "--model", llama.folder, "--limit", 1, "--analyses", mine]
    command += ["--set", "options.depth.offset=1", "--out", tmp_path / "run"]
    assert cli(*command).exit_code == cli(*command).exit_code == 0
    assert sl.load_run(tmp_path / "run")["depth"]["depth"][0, 0].values.tolist() == [1, 3, 5]
    for name, text in (("k", "30"), ("factors.py", "FACTOR = 2\n")):
        (tmp_path / name).write_text(text)
        result = cli(*command)
        assert result.exit_code == 1 and "mine.py" in result.output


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
