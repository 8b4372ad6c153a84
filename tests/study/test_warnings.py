"""Every warning of a run is stored once, and shown in its report."""

import json
import shutil
import warnings

import pytest

import sinklens as sl
from sinklens.errors import noting_warnings, warn
from tests.study.test_replacing import FLAGS


def notes_of(folder):
    return json.loads((folder / "manifest.json").read_text())["notes"]


def test_what_the_caller_ignores_is_noted_and_not_shown():
    with warnings.catch_warnings(record=True, action="ignore") as shown, noting_warnings() as notes:
        warn("First.")
        warnings.warn("Second.", sl.SinklensWarning, stacklevel=1)
        warn("First.")
        with warnings.catch_warnings(action="ignore"):
            warn("Said before.")
    assert notes == ["First.", "Second."] and not shown


def test_half_precision_is_said_once_in_the_terminal_manifest_and_report(cli, tiny_of, tmp_path):
    command = ["run", "--model", tiny_of("qwen2").folder, *FLAGS, "--dtype", "bfloat16"]
    said = cli(*command, "--out", tmp_path).output
    (note,) = notes_of(tmp_path)
    assert "half precision" in note and said.count(note) == 1
    assert (tmp_path / "report.html").read_text().count("half precision gives wrong") == 1


@pytest.mark.usefixtures("no_report")
def test_the_warnings_of_shards_outlast_merging_and_growing(cli, llama, tmp_path):
    (mine := tmp_path / "mine.py").write_text(
        "import warnings, sinklens\n@sinklens.analysis\ndef mine(view):\n"
        "    warnings.warn(f'Prompt {view.pair.index} is odd.')\n    return view.layer\n"
    )
    command = ["run", "--model", llama.folder, *FLAGS, "--analyses", mine]
    for shard in "01":
        assert cli(*command, "--shard", f"{shard}/2", "--out", tmp_path / shard).exit_code == 0
    out = tmp_path / "run"
    assert cli("merge", tmp_path / "0", tmp_path / "1", "--out", out).exit_code == 0
    shutil.rmtree(out / "chunks")
    assert cli(*command, "--limit", 3, "--out", out).exit_code == 0
    assert notes_of(out) == [f"UserWarning: Prompt {index} is odd." for index in range(3)]
