"""A refused study names the fix for its own cause, and that fix works."""

from pathlib import Path

import pytest

import sinklens as sl
from sinklens.study.settings.study import Study

BOTH = str(Path(__file__).parents[1] / "data" / "cases" / "few-shot-inside.json")


def test_one_file_holds_the_prompts_and_the_examples():
    files = {"model": "lab/tiny", "prompts": BOTH, "examples": BOTH}
    with pytest.raises(sl.SinklensError, match="use --split"):
        Study(**files).read_prompts()
    with pytest.raises(sl.SinklensError, match=r"use --examples-split to .*'few_shot_examples'"):
        Study(**files, split="examples").read_prompts()
    study = Study(**files, split="examples", examples_split="few_shot_examples")
    assert [prompt.answer for prompt in study.read_prompts()] == ["7", "9"]
    assert [example.answer for example in study.read_examples()] == ["5", "8"]


def test_the_examples_of_the_prompts_own_table_have_its_intermediates(tmp_path):
    (path := tmp_path / "sums.csv").write_text("question,answer,A,B\n1 + 2?,3,1,2\n4 + 5?,9,4,5\n")
    files = {"model": "lab/tiny", "prompts": str(path), "examples": str(path)}
    study = Study(**files, shots=1, intermediate_columns="A,B")
    assert study.read_examples() == [sl.Prompt("1 + 2?", "3", intermediates={"A": "1", "B": "2"})]


@pytest.fixture
def plan(cli, llama, tmp_path):
    flags = ["--model", llama.folder, "--shots", 0, "--no-fill-examples", "--dry-run"]
    flags += ["--analyses", "decode", "--out", tmp_path / "run"]
    return lambda *more: cli("run", "filler", *flags, *more)


@pytest.mark.parametrize(
    "refused, advice, mended",
    [
        (["--limit", 25], "Raise --limit or add prompts, to 40 or more", ["--limit", 40]),
        (["--limit", 40, "--filler-tokens", 0], "with --filler-tokens", ["--filler-tokens", 1]),
    ],
)
def test_an_obstacle_carries_its_fix(plan, refused, advice, mended):
    said = " ".join(plan(*refused).output.split())
    assert advice in said and "Leave it out" not in said
    assert plan(*refused, *mended).exit_code == 0


def test_an_empty_intermediate_is_to_be_filled_in(plan, tmp_path):
    rows = "".join(f"{number} + 1?,{number + 1},{number or ''}\n" for number in range(20))
    (path := tmp_path / "sums.csv").write_text("question,answer,first\n" + rows)
    said = " ".join(plan("--prompts", path, "--intermediate-columns", "first").output.split())
    assert "row 2 of sums.csv lacks the intermediate 'first'" in said and "Fill it in" in said
