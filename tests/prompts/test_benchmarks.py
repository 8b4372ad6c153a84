"""No part of a problem is lost or garbled. The rows here and in their files are model-written."""

import json
from pathlib import Path

import datasets
import pytest
from typer.testing import CliRunner

from sinklens.cli.commands import app
from sinklens.errors import SinklensError, SinklensWarning
from sinklens.prompts.prompt import Prompt, as_json_lines
from sinklens.prompts.reading.prompts import read_prompts
from sinklens.study.settings.reading import ReadingSettings

pytestmark = pytest.mark.filterwarnings("error::sinklens.errors.SinklensWarning")

FILES = Path(__file__).parents[1] / "data" / "benchmarks"
BARKS = Prompt("Which animal barks?", choices=["cat", "dog", "owl"], correct=1)
YELLOW = Prompt("Which fruit is yellow?", choices=["banana", "plum", "cherry"], correct=0)
JARS = Prompt("A shelf holds 4 jars and gets 3 more. How many jars are there?", "7")
NINE = Prompt("What is 9 less 4?", "5")
PASSAGE, QUESTION = "The red bus leaves before the blue one.", "Which leaves first?"
EXPECTED = {
    "passage-in-text.jsonl": [
        Prompt(
            "Mira is taller than Jon. Jon is taller than Lee.\n\nWho is shortest?",
            choices=["Mira", "Lee", "Jon"],
            correct=1,
        ),
        Prompt(f"{PASSAGE}\n\n{QUESTION}", choices=["red", "blue", "neither"], correct=0),
    ],
    "scored-choices.json": [BARKS, YELLOW],
    "options-in-question.json": [BARKS],
    "letters-as-choices.jsonl": [BARKS, YELLOW],
    "best-and-other-answers.csv": [
        Prompt("What do bees make?", "Honey", other_answers=["Beeswax"])
    ],
    "gold-spelling.jsonl": [
        Prompt("What is half of one third?", r"\frac{1}{6}"),
        Prompt("What is 6 times 7?", "42"),
    ],
    "same-text-twice.jsonl": [Prompt("What is 6 times 7?", "42"), NINE],
    "context-and-answer.jsonl": [JARS, NINE],
}


@pytest.fixture
def read(tmp_path):
    def read(*rows, **options):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return read_prompts(tmp_path / "a.jsonl", **options)

    return read


@pytest.mark.parametrize("name", EXPECTED)
def test_each_file_reads_with_no_option_and_reads_back(tmp_path, name):
    assert read_prompts(FILES / name) == EXPECTED[name]
    (tmp_path / "printed.jsonl").write_text(as_json_lines(EXPECTED[name]))
    assert read_prompts(tmp_path / "printed.jsonl") == EXPECTED[name]


def test_naming_the_question_keeps_the_passage():
    name = "passage-in-text.jsonl"
    assert read_prompts(FILES / name, column="question") == EXPECTED[name]
    with pytest.raises(SinklensError, match="'question' looks like part of the problem"):
        read_prompts(FILES / name, column="text")


@pytest.mark.parametrize("name", ["blurb", "source", "meta", "answer_passage", "problem"])
@pytest.mark.parametrize("cell", [PASSAGE, [PASSAGE], "红色的公共汽车比蓝色的先出发。"])
def test_long_text_under_any_name_is_read_or_refused(read, name, cell):
    row = {name: cell, "question": QUESTION}
    with pytest.raises(SinklensError, match=f"'{name}'.*--context-column.*--ignore-columns"):
        read(row, column="question")
    with pytest.raises(SinklensError, match=f"'{name}'"):
        read_prompts(datasets.Dataset.from_list([row]))
    [prompt] = read(row, column="question", context_column=name)
    assert prompt.question == f"{''.join(cell)}\n\n{QUESTION}"
    for options in ({"ignore_columns": name}, {"context_column": ""}):
        with pytest.warns(SinklensWarning, match=f"'{name}'"):
            assert read(row, column="question", **options) == [Prompt(QUESTION)]


def test_naming_one_part_does_not_drop_another(read):
    row = {"premise": "It rains.", "hypothesis": "It is wet.", "question": "True?"}
    with pytest.raises(SinklensError, match="'hypothesis'"):
        read(row, context_column="premise")
    [prompt] = read(row, context_column="premise,hypothesis")
    assert prompt.question == "It rains.\n\nIt is wet.\n\nTrue?"
    with pytest.raises(SinklensError, match="'whole'"):
        read({"question": QUESTION, "whole": f"{PASSAGE} {QUESTION}"})
    with pytest.raises(SinklensError, match="'Frage'"):
        read({"context": PASSAGE, "Frage": "Welcher zuerst"})


def test_what_is_no_part_of_the_problem_needs_no_option(read):
    row = {"question": "What is 9 less 4?", "answer": "5", "a": 9, "b": 4, "kind": "small sums"}
    assert read(row | {"proof": PASSAGE, "copy": "Q: What is 9 less 4? A: 5"}) == [NINE]


def test_long_text_inside_an_object_is_not_dropped(read):
    for row in (
        {"question": {"stem": QUESTION, "para": PASSAGE}},
        {"question": QUESTION, "other": {"para": PASSAGE}},
    ):
        with pytest.raises(SinklensError, match="looks like part of the problem"):
            read(row)
    assert read({"question": QUESTION, "other": {"solution": PASSAGE}}) == [Prompt(QUESTION)]


def test_a_passage_beside_the_list_belongs_to_every_row(read):
    document = {"context": PASSAGE, "items": [{"question": QUESTION}] * 2}
    assert read(document) == [Prompt(f"{PASSAGE}\n\n{QUESTION}")] * 2


def test_a_right_choice_that_is_always_first_is_shuffled():
    rows = json.loads((FILES / "mc1-targets.json").read_text())
    scores = [row["mc1_targets"] for row in rows]
    as_on_the_hub = [
        row | {"mc1_targets": {"choices": list(marks), "labels": list(marks.values())}}
        for row, marks in zip(rows, scores, strict=True)
    ]
    with pytest.warns(SinklensWarning, match="shuffled"):
        prompts = read_prompts(FILES / "mc1-targets.json")
        assert read_prompts(datasets.Dataset.from_list(as_on_the_hub)) == prompts
    assert any(prompt.correct for prompt in prompts)
    for prompt, marks in zip(prompts, scores, strict=True):
        assert sorted(prompt.choices) == sorted(marks)
        assert marks[prompt.choices[prompt.correct]] == 1


def test_only_a_list_of_choices_leaves_the_question(read):
    parts = {"question": "A rod is 4 m long.\n(a) Halve it.\n(b) Double it.", "answer": "2, 8"}
    assert read(parts) == [Prompt(**parts)]
    listed = "Which animal barks?\nA. cat\nB. dog\nC. owl"
    assert read({"question": listed, "answer": "B"}, choices_column="") == [Prompt(listed, "B")]
    for question, choices in [(listed, BARKS.choices), (listed.replace("\n", " "), list("ABC"))]:
        assert read({"question": question, "choices": choices, "answer": "B"}) == [BARKS]


@pytest.mark.parametrize(
    ("written", "answer"),
    [
        (["$1$", "$x$"], "1, x"),
        ("-3.0", "-3"),
        ("$5", "$5"),
        ("$5 or $6", "$5 or $6"),
        ("2.50", "2.50"),
    ],
)
def test_the_spelling_of_an_answer(read, written, answer):
    assert read({"question": "Q", "final_answer": written}) == [Prompt("Q", answer)]


@pytest.mark.parametrize(
    ("name", "header", "first"),
    [
        ("no-header.tsv", "question,answer", JARS),
        (
            "no-header-choices.csv",
            "question,A,B,C,D,answer",
            Prompt(BARKS.question, "B", choices=[*BARKS.choices, "pig"]),
        ),
    ],
)
def test_the_refusal_of_a_file_with_no_header_gives_one(name, header, first):
    with pytest.raises(SinklensError, match=f"--header.*such as {header}") as refusal:
        read_prompts(FILES / name)
    assert "--column" not in str(refusal.value)
    prompts = ReadingSettings(header=header).read_prompt_file(str(FILES / name))
    assert len(prompts) == 2
    assert prompts[0] == first


def test_odd_rows_are_skipped_aloud_if_asked():
    path = FILES / "one-odd-row.jsonl"
    with pytest.raises(SinklensError, match=r"'AC' in row 2 .*--skip-bad-rows"):
        read_prompts(path)
    with pytest.warns(SinklensWarning, match="Skipped 1 of the 3 rows.*row 2"):
        prompts = read_prompts(path, skip_bad_rows=True)
    assert [prompt.answer for prompt in prompts] == ["B", "C"]


def test_skipping_rows_never_settles_what_the_answers_mean(read):
    rows = [{"question": "Q", "choices": ["x", "y"], "answer": key} for key in (0, 1, 1, 2)]
    with pytest.raises(SinklensError, match="names none"):
        read(*rows, skip_bad_rows=True)


def test_prompts_advises_no_option_that_it_lacks(monkeypatch):
    def run_out_of_memory(*_, **__):
        raise MemoryError

    monkeypatch.setattr("sinklens.prompts.reading.prompts.read_prompts", run_out_of_memory)
    output = CliRunner().invoke(app, ["prompts", "a.json"]).output
    assert "Out of memory" in output
    assert "--" not in output


@pytest.mark.parametrize(
    "text",
    [
        "question,answer\nA shelf holds 4 jars.\nHow many are there?,4",
        "question,answer\nWhat is the sum of\n2 and 3?,5",
        "id,question,answer\n1,A shelf holds 4 jars.\nHow many are there?,4",
        "passage,question,answer\nA shelf holds jars.\nIt has 4.,How many?,4",
        "question,answer\nHow many?,Two and two\nmake 4",
    ],
)
def test_half_a_csv_row_is_refused(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(SinklensError, match=r"row [23] of a\.csv.*spans lines"):
        read_prompts(tmp_path / "a.csv")


def test_a_csv_row_may_lack_its_last_cells(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nWhy?\nName a prime.\nWhat is 9 less 4?,5")
    with pytest.warns(SinklensWarning, match="2 row.*fewer values"):
        assert read_prompts(tmp_path / "a.csv") == [Prompt("Why?"), Prompt("Name a prime."), NINE]


def test_a_sentence_to_complete_may_lack_its_answer(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nSnow is\nGrass is,green")
    with pytest.warns(SinklensWarning, match="fewer values"):
        assert read_prompts(tmp_path / "a.csv") == [Prompt("Snow is"), Prompt("Grass is", "green")]


def test_a_class_label_is_read_as_its_name(tmp_path):
    label, text = datasets.ClassLabel(names=["no", "yes"]), datasets.Value("string")
    for row, features, expected in [
        ({"answer": 1}, {"answer": label}, Prompt("Q", "yes")),
        ({"answer": -1}, {"answer": label}, Prompt("Q")),
        (
            {"answers": [1, 0]},
            {"answers": datasets.List(label)},
            Prompt("Q", "yes", other_answers=["no"]),
        ),
        (
            {"answer": 1, "choices": ["yes", "no"]},
            {"answer": label, "choices": datasets.List(text)},
            Prompt("Q", choices=["yes", "no"], correct=0),
        ),
    ]:
        features = datasets.Features({"question": text, **features})
        dataset = datasets.Dataset.from_list([{"question": "Q", **row}], features)
        dataset.to_parquet(tmp_path / "a.parquet")
        assert read_prompts(dataset) == read_prompts(tmp_path / "a.parquet") == [expected]


@pytest.mark.parametrize("feature", [datasets.Json(), datasets.List(datasets.Json())])
def test_a_json_feature_gains_no_quotes(tmp_path, feature):
    features = datasets.Features(
        question=datasets.Value("string"), choices=feature, answer=datasets.Json()
    )
    row = {"question": "Q", "choices": ["none", 2, 3], "answer": "none"}
    dataset = datasets.Dataset.from_list([row], features)
    dataset.to_parquet(tmp_path / "a.parquet")
    expected = [Prompt("Q", choices=["none", "2", "3"], correct=0)]
    assert read_prompts(dataset) == read_prompts(tmp_path / "a.parquet") == expected


def test_a_short_column_that_tells_the_problems_apart_is_not_dropped(tmp_path):
    path = tmp_path / "sums.csv"
    path.write_text("expression,question,answer\n2*(3+4),Evaluate it.,14\n5+6,Evaluate it.,11\n")
    with pytest.raises(SinklensError, match="'expression' looks like part of the problem"):
        read_prompts(path)
