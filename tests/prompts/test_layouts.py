"""Benchmark layouts. The rows here and in tests/data/layouts are model-written."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sinklens.errors import SinklensError
from sinklens.prompts.prompt import ROLES, Prompt, as_json_lines
from sinklens.prompts.reading.prompts import read_prompts

pytestmark = pytest.mark.filterwarnings("error::sinklens.errors.SinklensWarning")

LAYOUTS = Path(__file__).parents[1] / "data" / "layouts"
Q, FOUR, ABCD = "Which of these is a gas?", ["iron", "neon", "salt", "wax"], list("ABCD")
GAS = Prompt(Q, choices=FOUR, correct=1)
CORK = Prompt("Which of these floats on water?", "A", choices=["cork", "lead", "gold", "granite"])
ICE = Prompt(Q, "ice", other_answers=["water ice"])
READ = Prompt("Text.\n\n" + Q, "ice", other_answers=["water ice"])
CHAT = Prompt(Q, "neon", history=[("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?")])
TURNS = [*CHAT.history, ("user", Q), ("assistant", "neon")]
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}
LABELLED = [{"label": label, "text": text} for label, text in zip(ABCD, FOUR, strict=True)]
WRONG = {"Incorrect Answer 1": "iron", "Incorrect Answer 2": "salt", "Incorrect Answer 3": "wax\n"}


def keyed(keys):
    return dict(zip(keys, FOUR, strict=True))


@pytest.fixture
def read(tmp_path):
    def read(*rows, **options):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return read_prompts(tmp_path / "a.jsonl", **options)

    return read


CASES = {
    "body-and-question.json": [
        Prompt("A shelf holds 9 jars. Mia takes 4. How many are left?", "5")
    ],
    "instruction-and-input.json": [
        Prompt("Add these numbers.\n\n17, 25", "42"),
        Prompt("What is half of 90?", "45"),
    ],
    "lettered-options.jsonl": [
        Prompt(
            "What is 12 x 3?",
            "B",
            choices=["33", "36", "39", "15", "4"],
            reasoning="Three twelves.",
        )
    ],
    "choices-and-index.jsonl": [GAS, CORK],
    "labels-and-texts.jsonl": [GAS, CORK],
    "nested-stem.jsonl": [GAS],
    "choice-columns.csv": [GAS],
    "right-and-wrong-columns.csv": [Prompt(Q, "C", choices=["salt", "wax", "neon", "iron"])],
    "messages.jsonl": [Prompt("What is 8 squared?", "64")],
    "several-answers.jsonl": [
        Prompt("What is frozen water called?", "ice", other_answers=["water ice"])
    ],
    "final-answer.jsonl": [
        Prompt("What is 3 cubed?", "27", reasoning="Multiply 3 by itself twice over.")
    ],
}


@pytest.mark.parametrize("name", CASES)
def test_each_layout(name):
    assert read_prompts(LAYOUTS / name) == CASES[name]


SPELLINGS = {
    "mmlu-pro": ({"question": Q, "options": FOUR, "answer": "B", "answer_index": 1}, GAS),
    "openbookqa": (
        {"question_stem": Q, "choices": {"text": FOUR, "label": ABCD}, "answerKey": "B"},
        GAS,
    ),
    "arc": ({"question": {"stem": Q, "choices": LABELLED}, "answerKey": "B"}, GAS),
    "medqa": ({"question": Q, "options": keyed(ABCD), "answer": "neon", "answer_idx": "B"}, GAS),
    "agieval": (
        {
            "passage": None,
            "question": Q,
            "options": [f"({k}){v}" for k, v in keyed(ABCD).items()],
            "label": "B",
            "answer": None,
        },
        GAS,
    ),
    "mathqa": (
        {"Problem": Q, "options": "a ) iron , b ) neon , c ) salt , d ) wax", "correct": "b"},
        GAS,
    ),
    "columns": ({"question": Q, **keyed(f"option_{x}" for x in "abcd"), "answer": "(B)"}, GAS),
    "hellaswag": (
        {"ctx_a": Q, "ctx": Q, "endings": FOUR, "label": "0"},
        Prompt(Q, "A", choices=FOUR),
    ),
    "winogrande": (
        {"sentence": Q, "option1": "x", "option2": "y", "answer": "2"},
        Prompt(Q, "B", choices=["x", "y"]),
    ),
    "no-key": ({"question": Q, "choices": FOUR, "label": -1}, Prompt(Q, choices=FOUR)),
    "svamp": (
        {"Body": "Text.", "Question": Q, "Answer": "5", "question_concat": "x"},
        Prompt(f"Text. {Q}", "5"),
    ),
    "alpaca": (
        {"instruction": Q, "input": "Ne", "output": "neon", "text": "all"},
        Prompt(f"{Q}\n\nNe", "neon"),
    ),
    "chat": ({"messages": [{"role": role, "content": text} for role, text in TURNS]}, CHAT),
    "sharegpt": (
        {"conversations": [{"from": SHAREGPT[role], "value": x} for role, x in TURNS]},
        CHAT,
    ),
    "triviaqa": ({"question": Q, "answer": {"aliases": ["water ice", "ice"], "value": "ice"}}, ICE),
    "nq-open": ({"question": Q, "answer": ["ice", "water ice"]}, ICE),
    "squad": (
        {
            "context": "Text.",
            "question": Q,
            "answers": {"text": ["ice", "ice", "water ice"], "answer_start": [1, 1, 2]},
        },
        READ,
    ),
    "olympiadbench": (
        {"question": Q, "context": None, "solution": ["So"], "final_answer": ["2", "3"]},
        Prompt(Q, "2, 3", reasoning="So"),
    ),
    "math": ({"problem": Q, "solution": "So \\boxed{1}", "level": "1"}, Prompt(Q, "So \\boxed{1}")),
    "interval": ({"question": Q, "answer": "[1, 2]"}, Prompt(Q, "[1, 2]")),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_usual_spellings_in_every_format(tmp_path, read, name):
    row, expected = SPELLINGS[name]
    assert read(row) == read([row]) == read({"data": [row]}) == [expected]
    dataset = datasets.Dataset.from_list([row])
    assert read_prompts(dataset) == [expected]
    dataset.to_parquet(tmp_path / "a.parquet")
    # Lists go into cells as NumPy prints them, and as Python does.
    dataset.to_pandas().to_csv(tmp_path / "numpy.csv")
    pd.DataFrame([row]).to_csv(tmp_path / "python.csv")
    pd.DataFrame([row]).to_json(tmp_path / "columns.json")
    for file in ("a.parquet", "numpy.csv", "python.csv", "columns.json"):
        assert read_prompts(tmp_path / file) == [expected], file


def test_squads_own_nesting(read):
    asked = {"question": Q, "answers": [{"text": "ice"}, {"text": "water ice"}]}
    assert (
        read({"data": [{"paragraphs": [{"context": "Text.", "qas": [asked] * 2}]}]}) == [READ] * 2
    )


def test_the_whole_column_shows_what_numbers_count_from(read):
    def correct(*answers, choices=FOUR, **options):
        rows = [{"question": Q, "choices": choices, "answer": each} for each in answers]
        return [prompt.correct for prompt in read(*rows, **options)]

    assert correct(1, 0) == correct(2, 1, answer_base=1) == correct(1, 0, answer_base=0) == [1, 0]
    assert correct(1, 4, None) == [0, 3, None]
    assert correct(2, 30, choices=[30, 2, 7]) == [1, 0]
    for answers, options in [((1, 2), {}), ((0, 4), {}), ((0, 1), {"answer_base": 1})]:
        with pytest.raises(SinklensError, match=r"--answer-base \(answer_base="):
            correct(*answers, **options)
    with pytest.raises(SinklensError, match="choices' texts"):
        correct(0, 2, choices=[2, 0, 1])


@pytest.mark.parametrize("heading", ["{})", "({})", "{}.", "Option ({})", "Choice {}:"])
@pytest.mark.parametrize("answer", ["B", "Option B", "choice (b)"])
def test_punctuated_headings(read, heading, answer):
    assert read({"question": Q, **keyed(map(heading.format, ABCD)), "Ans": answer}) == [GAS]


@pytest.mark.parametrize(("heading", "answer"), [("{}", "2"), ("{}", "B"), ("opt{}", "opt2")])
def test_numbered_headings(read, heading, answer):
    assert read(
        {"question": Q, **keyed(map(heading.format, "1234")), "Correct Letter": answer}
    ) == [GAS]


@pytest.mark.parametrize("name", ["Key", "Answer (A-D)", "Correct?"])
def test_an_unread_key_is_refused(read, name):
    row = {"question": Q, **keyed(ABCD), name: "B"}
    with pytest.raises(SinklensError, match="--answer-column"):
        read(row)
    assert read(row, answer_column=name) == [GAS]


def test_text_against_position_is_named_as_the_cause(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "question,A,B,C,D,answer\n1+1?,2,3,4,1,2\n2+2?,4,1,3,2,4"
    )
    with pytest.raises(SinklensError, match=r"texts or their positions.*letter\. Only if"):
        read_prompts(path)


@pytest.mark.parametrize("rest", ["A) iron\nB) neon\nAnswer: B", "(a) iron\n(b) neon", "Ans: neon"])
def test_a_typed_quiz_is_refused(tmp_path, rest):
    (path := tmp_path / "a.txt").write_text(f"1. {Q}\n{rest}")
    with pytest.raises(SinklensError, match=r"row 2 looks like a choice.*as CSV"):
        read_prompts(path)


def test_class_labels_that_are_letters_need_no_option():
    dataset = datasets.Dataset.from_list([{"question": Q, "choices": FOUR, "answer": 1}])
    assert read_prompts(dataset.cast_column("answer", datasets.ClassLabel(names=ABCD))) == [GAS]


def test_a_right_answer_among_wrong_ones_moves_about(read):
    rows = [{"Question": Q, "Correct Answer": "neon", **WRONG}] * 40
    prompts = read(*rows)
    assert prompts == read(*rows, choices_column=",".join(["Correct Answer", *WRONG]))
    assert {prompt.correct for prompt in prompts} == {0, 1, 2, 3}
    assert all(sorted(x.choices) == FOUR and x.choices[x.correct] == "neon" for x in prompts)
    assert [x.choices for x in read(*rows, answer_column="")] == [x.choices for x in prompts]


def test_options_name_columns_or_read_none(read):
    row = {"Text davor": "Text.", "question": Q, **keyed("wxyz"), "answer": "B"}
    [prompt] = read(row, context_column="Text davor", choices_column="w, x,y,z")
    assert prompt == Prompt(f"Text.\n\n{Q}", "B", choices=FOUR)
    row = {"body": "Text.", "question": Q, "choices": FOUR, "answer": "B"}
    assert read(row, context_column="", choices_column="") == [Prompt(Q, "B")]


@pytest.mark.parametrize(
    ("more", "keyword"),
    [
        ({"premise": "x"}, "context_column"),
        ({"context": {"title": ["x"]}}, "context_column"),
        ({"candidates": FOUR}, "choices_column"),
        ({"output": "x"}, "answer_column"),
    ],
)
def test_an_unread_part_is_refused(read, more, keyword):
    with pytest.raises(SinklensError, match=f"{next(iter(more))}.*{keyword}="):
        read({"question": Q, **more})
    assert read({"question": Q, **more}, **{keyword: ""}) == [Prompt(Q)]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"context": "x", "passage": "y"}, "--context-column"),
        ({"choices": FOUR, "options": FOUR}, "--choices-column"),
        ({"choices": "iron or neon"}, "--choices-column"),
        ({"choices": FOUR, "answer": "E"}, "'E' in row 1 .*none of its 4"),
        ({"choices": FOUR, "answer": ["A", "B"]}, "several right choices"),
        ({"choices": FOUR, "answer": "A", "correct": 1}, "different choices"),
        ({"choices": ["B", "A"], "answer": "A"}, "labels or their texts"),
        ({"target_scores": {"x": 1, "y": 1}}, "2 choices in row 1 .*score 1"),
        ({"A": "x", "B": "", "C": "y"}, "choice 'B' in row 1 .*empty"),
    ],
)
def test_what_is_ambiguous_is_refused(read, more, message):
    with pytest.raises(SinklensError, match=message):
        read({"question": Q, **more})


@pytest.mark.parametrize("text", ["\frac12", "\boxed{1}", "2 \times 3", "a \neq b", "\right)"])
def test_an_unescaped_command_is_refused(read, text):
    for row in ({"question": text}, {"question": Q, "answers": ["1", text]}):
        with pytest.raises(SinklensError, match="control character in row 2"):
            read({"question": Q}, row)


def test_tabs_and_line_breaks_are_text(read):
    assert read({"question": "a\tb\r\nequal"}) == [Prompt("a\tb\r\nequal")]


def test_real_benchmarks(reference_data):
    for name in ("arc-challenge-test.jsonl", "gsm8k-test.jsonl"):
        rows = map(json.loads, (reference_data / name).read_bytes().splitlines())
        read = [
            (x.question, x.answer, list(x.choices)) for x in read_prompts(reference_data / name)
        ]
        assert read == [(row["question"], row["answer"], row.get("choices", [])) for row in rows]


TEXTS = st.sampled_from(
    ["A", "B", "A. x", "B. y", "0", "1", "-1", " x ", '["a", "b"]', "é\n", "", " "]
)
PARTS = st.tuples(
    TEXTS.filter(str.strip),
    st.lists(st.tuples(st.sampled_from(ROLES), TEXTS), max_size=2),
    st.fixed_dictionaries(
        {"answer": st.none() | TEXTS, "other_answers": st.lists(TEXTS, max_size=2)}
    )
    | st.fixed_dictionaries(
        {
            "choices": st.lists(TEXTS, min_size=2, max_size=3),
            "correct": st.sampled_from([None, 0, 1]),
        }
    ),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(PARTS, min_size=1, max_size=3))
def test_records_read_back(tmp_path_factory, parts):
    prompts = [Prompt(question, history=history, **rest) for question, history, rest in parts]
    (path := tmp_path_factory.getbasetemp() / "records.jsonl").write_text(as_json_lines(prompts))
    assert read_prompts(path) == prompts
