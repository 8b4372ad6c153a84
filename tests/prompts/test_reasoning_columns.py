"""Reading a problem's reasoning from a column."""

import json

import pandas as pd
import pytest

from sinklens.errors import SinklensError, SinklensWarning
from sinklens.prompts.prompt import Prompt, as_json_lines
from sinklens.prompts.reading.prompts import read_prompts
from sinklens.study.settings.study import Study

pytestmark = pytest.mark.filterwarnings("error::sinklens.errors.SinklensWarning")

ROW = {"question": "What is 2 + 3 + 4?", "answer": "9"}
STEPS = ["First, 2 and 3 make 5.", "Then 5 and 4 make 9."]
TEXT = "\n".join(STEPS)
PLAIN, REASONED = Prompt(**ROW), Prompt(**ROW, reasoning=TEXT)


@pytest.fixture
def write(tmp_path):
    def write(*rows, suffix="jsonl"):
        path = tmp_path / f"prompts.{suffix}"
        if suffix == "jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        else:
            method = "to_excel" if suffix == "xlsx" else f"to_{suffix}"
            getattr(pd.DataFrame(rows), method)(path, index=False)
        return path

    return write


@pytest.mark.parametrize(
    "name",
    ["reasoning", "CoT", " Chain of Thought ", "Rationale", "explanation", "steps", "solution"],
)
def test_the_usual_names(write, name):
    assert read_prompts(write(ROW | {name: TEXT}, ROW, suffix="csv")) == [REASONED, PLAIN]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "xlsx", "parquet"])
@pytest.mark.parametrize("cell", [TEXT, STEPS])
def test_a_text_or_a_list_of_steps_in_every_format(write, suffix, cell):
    assert read_prompts(write(ROW | {"steps": cell}, suffix=suffix)) == [REASONED]


@pytest.mark.parametrize("cell", [2, True, "N/A"])
def test_a_count_or_a_flag_is_no_reasoning(write, cell):
    assert read_prompts(write(ROW | {"steps": cell})) == [PLAIN]
    assert read_prompts(write(ROW | {"steps": cell, "cot": TEXT})) == [REASONED]


@pytest.mark.parametrize("name", ["Rechenweg", "context", "text"])
def test_a_named_column_stays_out_of_the_question(write, name):
    assert read_prompts(write(ROW | {name: TEXT}), reasoning_column=name) == [REASONED]
    with pytest.raises(SinklensError, match="--reasoning-column"):
        read_prompts(write(ROW), reasoning_column=name)


def test_a_worked_answer_gives_its_working(write):
    worked = TEXT.replace("5.", "<<2+3=5>>5.") + "\n#### 9"
    assert read_prompts(write(ROW | {"answer": worked}))[0].reasoning == TEXT
    assert read_prompts(write(ROW | {"solution": worked})) == [REASONED]
    assert read_prompts(write({"problem": "Q", "solution": TEXT})) == [Prompt("Q", TEXT)]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"cot": TEXT, "rationale": "Add them."}, "More than one.*--reasoning-column"),
        ({"steps": [{"add": 2}]}, "not text"),
        ({"cot": "So \boxed{9}"}, "control character"),
    ],
)
def test_a_fault_in_the_reasoning_stops_only_a_study_that_uses_it(write, cells, cause):
    path = write(ROW | cells)
    with pytest.warns(SinklensWarning, match=cause):
        assert read_prompts(path) == [PLAIN]
    assert read_prompts(path, reasoning_column="") == [PLAIN]
    assert Study(model="gpt2").read_prompt_file(str(path)) == [PLAIN]
    with pytest.raises(SinklensError, match=cause):
        Study(model="gpt2", filler={"kind": "reasoning"}).read_prompt_file(str(path))


def test_records_read_back(tmp_path):
    prompts = [REASONED, PLAIN, Prompt("Q", "1", reasoning="#### Plan\nAdd.\n#### Sum\n1")]
    (tmp_path / "prompts.jsonl").write_text(as_json_lines(prompts))
    assert read_prompts(tmp_path / "prompts.jsonl") == prompts
