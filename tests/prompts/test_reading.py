import json
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sinklens.errors import SinklensError, SinklensWarning
from sinklens.prompts.prompt import Prompt
from sinklens.prompts.reading.prompts import read_prompts

ROWS = {"question": ["One?", "Two?"], "answer": ["1 + 0 = 1\n#### 1", None]}
PROMPTS = [Prompt("One?", "1 + 0 = 1\n#### 1"), Prompt("Two?")]


@pytest.fixture(autouse=True)
def hub_calls(monkeypatch, tmp_path):
    """Run in an empty folder, with a stand-in for the hub."""
    calls = []

    def load_dataset(path, name=None, split=None):
        calls.append((path, name, split))
        if path == "nobody/nothing":
            raise ConnectionError("Couldn't reach the hub")
        rows = datasets.Dataset.from_dict(ROWS)
        return rows if split else datasets.DatasetDict(train=rows, test=rows)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return calls


def read(name, text, **options):
    Path(name).write_bytes(text.encode(options.get("encoding", "utf-8")))
    return read_prompts(name, **options)


def test_the_default_problems_are_distinct_and_varied():
    prompts = read_prompts()
    lengths = [len(prompt.question.split()) for prompt in prompts]
    assert len({prompt.question for prompt in prompts}) == 64
    assert all(prompt.answer for prompt in prompts)
    assert 10 <= min(lengths) < 15 < 60 < max(lengths) <= 70
    assert all(20 <= length <= 35 for length in lengths[:3])


@pytest.mark.parametrize("name", ["question", "Problem", " PROMPT ", "text"])
def test_the_usual_column_names(name):
    prompts = read("a.csv", f"id,{name},solution,Answer\n1,<|endoftext|> ,long,007\n2,NA,long,")
    assert prompts == [
        Prompt("<|endoftext|> ", "007", reasoning="long"),
        Prompt("NA", reasoning="long"),
    ]
    assert prompts[1].origin == "row 3 of a.csv"


def test_json_numbers_stay_as_written():
    numbers = ["0.50", "1e3", "-0", "9" * 5000]
    lines = [f'{{"question": "Q", "answer": {answer}}}' for answer in [*numbers, "null", "NaN"]]
    assert [each.answer for each in read("a.jsonl", "\n".join(lines))] == [*numbers, None, None]


@pytest.mark.parametrize(
    "text", ['["A", "B"]', '{"prompts": ["A", "B"]}', '{"data": ["A", "B"]}', '"A"\n"B"']
)
def test_bare_strings_in_json(text):
    assert read("a.json", text) == [Prompt("A"), Prompt("B")]


def test_a_text_file_has_one_prompt_a_line():
    lines = ["Read the problem, question, and reply.", ' "Why", he said\u2028twice', "# 3"]
    prompts = read("a.txt", "\r\n\r\n".join(lines))
    assert prompts == [Prompt(line) for line in lines]
    assert prompts[2].origin == "row 5 of a.txt"


@pytest.mark.parametrize(
    ("name", "text", "warning"),
    [
        ("a.txt", "A\nB ", "white space.*row 2"),
        ("a.csv", "question,answer\nA\nB,2", "fewer values.*row 2"),
    ],
)
def test_doubtful_rows_are_kept_with_a_warning(name, text, warning):
    with pytest.warns(SinklensWarning, match=warning):
        assert len(read(name, text)) == 2


@pytest.mark.parametrize(
    ("name", "text", "message", "options"),
    [
        ("a.csv", "text,question\nx,Q", r"--column \(column= in Python\)", {"column": "Question"}),
        ("a.csv", "Frage;Antwort\nQ;1", "'Frage', 'Antwort'.*--column", {"column": "frage"}),
        ("a.json", '{"text": "Q", "answer": [1, 2]}', "--answer-column", {"answer_column": ""}),
        ("a.json", '{"train": ["x"], "test": ["Q"]}', "--split", {"split": "test"}),
        ("a.csv", "id:question\n1:Q", "No column named", {"delimiter": ":"}),
    ],
)
def test_an_option_settles_an_ambiguous_file(name, text, message, options):
    with pytest.raises(SinklensError, match=message):
        read(name, text)
    assert [prompt.question for prompt in read(name, text, **options)] == ["Q"]


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.txt", " \n", {}, "empty"),
        ("a.json", "[]", {}, "empty"),
        ("a.txt", "A\t1\nB\t2", {}, "needs a header.*--header"),
        ("a.csv", "Frage,Antwort\nWie viel?,2", {"header": "question,answer"}, "--column"),
        ("a.csv", "How many?,a,b", {"header": "question,answer"}, "3 values in row 1"),
        ("a.csv", "How many?,2\nquestion,answer\nQ,1", {}, "problem in row 1.*above the header"),
        ("a.json", '{"a": [{"question": "Q"}], "b": [{"q": "How many?"}]}', {}, "'b'.*--split"),
        ("a.csv", "question\n", {}, "empty"),
        ("a.csv", "question,answer\nQ,1\n ,2", {}, "question in row 3 of a.csv is empty"),
        ("a.jsonl", '{"question": "Q"}\n{"answer": 1}', {}, "question in row 2 .*empty"),
        ("a.jsonl", r'{"question": "\ud83d"}', {}, "row 1 .*lone surrogate"),
        ("a.csv", "question\nIf so, why?", {}, "row 2 .*--delimiter"),
        ("a.csv", "Prompts\nquestion\nQ", {}, "second header in row 2"),
        ("a.csv", "id,Frage\n1,Q\n2,text\n3,R", {}, "No column named"),
        ("a.csv", "question\nQ", {"column": "qestion"}, "Did you mean 'question'"),
        ("a.csv", "question\nQ", {"answer_column": "gold"}, "'gold'.*--answer-column"),
        ("a.csv", "question\nQ", {"split": "test"}, "Leave out --split"),
        ("a.csv", "question\nQ", {"subset": "main"}, "Leave out --subset"),
        ("a.csv", "question\nQ", {"delimiter": ";;"}, "one character"),
    ],
)
def test_refusals(name, text, options, message):
    with pytest.raises(SinklensError, match=message):
        read(name, text, **options)


def test_a_named_encoding():
    assert read("a.txt", "слово", encoding="cp1251") == [Prompt("слово")]
    with pytest.raises(SinklensError, match="Unknown text encoding"):
        read_prompts("a.txt", encoding="klingon")


def test_a_dataset_is_read_in_its_own_order():
    dataset = datasets.Dataset.from_dict(ROWS)
    assert read_prompts(dataset.select([1, 0]).with_format("numpy")) == PROMPTS[::-1]
    splits = datasets.DatasetDict(train=dataset.select([0]), test=dataset)
    assert read_prompts(splits, split="test") == PROMPTS
    with pytest.raises(SinklensError, match="transform"):
        read_prompts(dataset.with_transform(dict))


def test_a_hub_data_set(hub_calls):
    prompts = read_prompts("openai/gsm8k", subset="main", split="test")
    assert prompts == PROMPTS
    assert prompts[1].origin == "row 2 of openai/gsm8k main test"
    assert hub_calls == [("openai/gsm8k", "main", "test")]
    with pytest.raises(SinklensError, match=r"--split.*'train', 'test'"):
        read_prompts("openai/gsm8k")
    with pytest.raises(SinklensError, match="Couldn't reach the hub"):
        read_prompts("nobody/nothing")


@pytest.mark.parametrize(
    "source", ["a.jsonl", "dta/a.csv", "a.jsnol", "data/a", "./a", "a/b/c", "a", Path("x/y")]
)
def test_a_mistyped_path_is_not_tried_on_the_hub(hub_calls, source):
    Path("data").mkdir()
    with pytest.raises(SinklensError, match="does not exist"):
        read_prompts(source)
    assert not hub_calls


def test_reading_text_loads_no_heavy_library():
    code = (
        "import sys; from sinklens.prompts.reading.prompts import read_prompts; read_prompts();"
        "assert not {'torch', 'pandas', 'pyarrow', 'openpyxl', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n")), min_size=1))
def test_any_line_survives_a_text_file(tmp_path_factory, middles):
    lines = [f"<{middle}>" for middle in ["", *middles]]
    path = tmp_path_factory.getbasetemp() / "lines.txt"
    path.write_bytes("\n".join(lines).encode())
    assert read_prompts(path) == [Prompt(line) for line in lines]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from(["", "question", "Q"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["question", "answer", "data", "0"]), inner)
    ),
    max_leaves=8,
)


@pytest.mark.filterwarnings("ignore::sinklens.errors.SinklensWarning")
@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.binary() | JSON_VALUES.map(lambda value: json.dumps(value).encode()),
    st.sampled_from(["any.json", "any.csv", "any.txt"]),
)
def test_any_file_gives_prompts_or_a_clear_error(tmp_path_factory, content, name):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(content)
    try:
        prompts = read_prompts(path)
    except SinklensError:
        return
    assert prompts
    assert all(prompt.question.strip() for prompt in prompts)
