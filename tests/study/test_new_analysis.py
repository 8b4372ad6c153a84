"""A built-in analysis is one file. This adds the manual's example to a copy of the package."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import sinklens as sl
from sinklens.report.head.page import facts_of
from tests.oracles import transformers_run

MANUAL = (Path(__file__).parents[2] / "docs" / "contributing.md").read_text()
NEW_FILE, _ = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)

# One process does it all, since each would spend most of its time on imports.
_COMMANDS = """
import sys
from typer.testing import CliRunner
from sinklens.cli import app

def sinklens(name, *words):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    open(f"{name}.txt", "w").write(f"{result.exit_code} {result.output}")

run = ["run", "--model", sys.argv[1], "--analyses", "first_keys", "--layers", "1"]
run += ["--set", "chunk_size=1"]
sinklens("help", "run", "--help")
sinklens("alone", *run, "--limit", "2", "--out", "a")
sinklens("plan", *run, "--limit", "3", "--out", "a", "--dry-run")
sinklens("grown", *run, "--limit", "3", "--out", "a")
sinklens("changed", *run, "--limit", "4", "--set", "first_keys.n_keys=2", "--out", "a")
sinklens("other", *run, "--limit", "3", "--set", "first_keys.n_keys=2", "--out", "b")
sinklens("compare", "compare", "a", "b", "--out", "comparison.html")
"""


@pytest.fixture(scope="module")
def desk(tiny_of, tmp_path_factory):
    desk = tmp_path_factory.mktemp("desk")
    shutil.copytree(Path(sl.__file__).parent, desk / "sinklens")
    (desk / "sinklens" / "analyses" / "first_keys.py").write_text(NEW_FILE)
    subprocess.run([sys.executable, "-c", _COMMANDS, tiny_of("llama").folder], cwd=desk, check=True)
    return desk


def test_one_file_is_a_whole_analysis(desk, llama):
    said = {path.stem: path.read_text() for path in desk.glob("*.txt")}
    assert "first_keys" in said["help"]
    assert all(said[name].startswith("0 ") for name in ("alone", "grown", "other", "compare")), said
    assert "1 prompts to compute, 2 done" in said["plan"]
    assert said["changed"].startswith("1 ") and "n_keys was 4 and is now 2" in said["changed"]

    pair = sl.make_pairs(llama.model)[2]
    pattern = transformers_run(llama.reference, pair.plain_ids).patterns[1]
    expected = pattern[:, len(pair.prefix) :, :4].sum(-1).mean(-1)
    stored = sl.load_run(desk / "a")["first_keys"]["first_mass"].sel(prompt=2, condition="plain")
    assert stored.values.ravel() == pytest.approx(expected, abs=1e-5)

    assert "first_mass" in set(pd.read_csv(desk / "a" / "summary.csv")["variable"])
    assert "ttention on the first keys" in (desk / "comparison.html").read_text()
    page = (desk / "a" / "report.html").read_text()
    overview = re.search(r'<section[^>]* id="overview".*?</section>', page, re.DOTALL)
    assert "first keys" in overview[0]
    (table,) = facts_of(sl.load_run(desk / "a"))[1, 0].tables
    assert table.title == "first mass" and table.rows[0][0] == "plain"
