"""The generated problems, worked out again from their text, and intermediates in files."""

import json
import re
from pathlib import Path

import pytest

import sinklens as sl
from sinklens.prompts.problems import TASKS, examples_and_problems
from sinklens.prompts.prompt import as_json_lines

CASES = Path(__file__).parents[1] / "data" / "cases"


def worked_out(task, question):
    """Return the intermediates and then the answer."""
    if task == "addition":
        first, second = re.findall(r"\d+", question)
        columns = [(int(a) + int(b)) % 10 for a, b in zip(first, second, strict=True)]
        return [*columns[::-1], int(first) + int(second)]
    start, *steps = re.findall(r"[-+*] \d|\d", question)
    values = [int(start)]
    for step in steps:
        values.append(eval(f"{values[-1]} {step}"))
    return values[1:]


@pytest.mark.parametrize("difficulty", [2, 5])
@pytest.mark.parametrize("task", ["addition", "arithmetic", "equations"])
def test_answers_and_intermediates_are_right(task, difficulty):
    for problem in sl.make_problems(task, 200, difficulty=difficulty, seed=difficulty):
        found = [*map(int, problem.intermediates.values()), int(problem.answer)]
        assert found == worked_out(task, problem.question) and len(found) == difficulty + 1


@pytest.mark.parametrize("task", TASKS)
def test_problems_are_distinct_seeded_and_matched(task):
    problems = sl.make_problems(task, 400)
    assert len({problem.question for problem in problems}) == 400
    assert problems[:7] == sl.make_problems(task, 7) != sl.make_problems(task, 7, seed=1)
    for first, second in zip(problems[::2], problems[1::2], strict=True):
        assert len(first.intermediates.items() - second.intermediates.items()) == 1
        assert first.group == second.group and first.answer != second.answer
    examples, asked = examples_and_problems(task, 100, 2, 0)
    assert not {each.group for each in examples} & {each.group for each in asked}


def test_what_cannot_be_generated_is_refused():
    with pytest.raises(sl.SinklensError, match="runs out after"):
        sl.make_problems("facts", 5000)
    with pytest.raises(sl.SinklensError, match="from 2 to 8"):
        sl.make_problems("addition", difficulty=1)


def test_intermediates_are_read_back_from_a_runs_prompts(tmp_path):
    problems = sl.make_problems("facts", 4)
    (tmp_path / "prompts.jsonl").write_text(as_json_lines(problems))
    assert sl.read_prompts(tmp_path / "prompts.jsonl") == problems


def test_intermediates_are_read_from_columns(tmp_path):
    path = tmp_path / "sums.csv"
    path.write_text("question,answer,Sum\nWhat is (3 + 4) x 2?,14,7.0\nWhat is 2 x 2?,4,\n")
    prompts = sl.read_prompts(path, intermediate_columns="Sum")
    assert [prompt.intermediates for prompt in prompts] == [{"Sum": "7"}, {}]
    with pytest.raises(sl.SinklensError, match="Total"):
        sl.read_prompts(path, intermediate_columns="Total")


@pytest.mark.parametrize("mark", ["NaN", "N/A", "#N/A", "NA", "null", "-"])
def test_a_mark_for_a_missing_value_is_no_intermediate_and_no_group(tmp_path, mark):
    path = tmp_path / "sums.csv"
    path.write_text(f"question,answer,sum,group\n(3 + 4) x 2?,14,7,1\n2 x 2?,4,{mark},{mark}\n")
    with pytest.warns(sl.SinklensWarning, match="'sum' as missing.*row 3"):
        prompts = sl.read_prompts(path, intermediate_columns="sum")
    assert [(one.intermediates, one.group) for one in prompts] == [({"sum": "7"}, "1"), ({}, None)]


def test_among_words_a_mark_is_a_value(tmp_path):
    path = tmp_path / "words.csv"
    path.write_text("question,answer,symbol,sign\nWhat is 0/0?,NaN,Na,-\nAnd 1/0?,Infinity,K,+\n")
    prompt, _ = sl.read_prompts(path, intermediate_columns="symbol,sign")
    assert prompt.answer == "NaN" and prompt.intermediates == {"symbol": "Na", "sign": "-"}
    path.write_text("question,answer\nWhat is 2 + 2?,NaN\nAnd 1 + 2?,3\n")
    with pytest.warns(sl.SinklensWarning, match="1 answer.*missing.*row 2"):
        assert [prompt.answer for prompt in sl.read_prompts(path)] == [None, "3"]


def test_intermediates_and_groups_have_one_spelling(tmp_path):
    spellings = {"7.00": "7", "1.250E+03": "1250", "７": "7", "−2.5": "-2.5", "70.0": "70"}
    spellings |= {kept: kept for kept in ("07", "1.000", "1e5", "2.50")}
    rows = "".join(f"Why {at}?,1,{text},a{' ' * at}\n" for at, text in enumerate(spellings))
    (path := tmp_path / "sums.csv").write_text("question,answer,sum ,group\n" + rows)
    prompts = sl.read_prompts(path, intermediate_columns="sum")
    assert [prompt.intermediates["sum"] for prompt in prompts] == list(spellings.values())
    assert {prompt.group for prompt in prompts} == {"a"}
    groups = [sl.Prompt("Why?", group=group).group for group in ("a ", " ", float("nan"), 0)]
    assert groups == ["a", None, None, "0"]
    path.write_text("question,answer,sum\nWhy?,1,#DIV/0!\n")
    with pytest.raises(sl.SinklensError, match=r"'sum' in row 2 .* spreadsheet error"):
        sl.read_prompts(path, intermediate_columns="sum")


@pytest.mark.parametrize("label", ["Total", "TOTAL:", "Grand total", "Average"])
def test_a_row_of_totals_is_no_problem(tmp_path, label):
    path = tmp_path / "sums.csv"
    path.write_text(f"question,answer\n2+3,5\n{label},5\n")
    with pytest.warns(sl.SinklensWarning, match="totals.*row 3"):
        assert sl.read_prompts(path) == [sl.Prompt("2+3", "5")]
    path.write_text(f"question,answer\nhouse,Haus\n{label},Summe\n")
    assert [prompt.question for prompt in sl.read_prompts(path)] == ["house", label]


def test_a_context_of_names_and_values_has_a_line_for_each(tmp_path):
    prompts = sl.read_prompts(CASES / "pairs-as-context.jsonl", context_column="definitions")
    assert [prompt.question for prompt in prompts] == [
        "p: 4\nq: p + 3\n\nWhat is q + 1?",
        "r: 9\ns: r - 2\n\nWhat is s - 4?",
    ]

    def read(given):
        (path := tmp_path / "a.jsonl").write_text(json.dumps({"given": given, "question": "Why?"}))
        return sl.read_prompts(path, context_column="given")[0].question

    assert read([{"name": "p", "value": 4}]) == "p: 4\n\nWhy?"
    assert read([["Oslo", ["It is cold.", "It is dark."]]]).startswith("Oslo: It is cold. It is")
    for grid in ([[1, 2], [3, 4]], [["p", "=", "4"]]):
        with pytest.raises(sl.SinklensError, match="list of lists"):
            read(grid)


def test_the_problems_kept_for_examples_are_not_counted_in_messages():
    with pytest.raises(sl.SinklensError, match="got 100001"):
        examples_and_problems("facts", 100_001, 2, 0)
    with pytest.raises(sl.SinklensError, match="runs out after") as refusal:
        examples_and_problems("facts", 99_990, 2, 0)
    most = int(re.search(r"after ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    assert len(examples_and_problems("facts", most, 2, 0)[1]) == most
