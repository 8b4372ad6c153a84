import csv

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sinklens.results.csv import write_csv


def written(frame, folder, delimiter=","):
    write_csv(frame, folder / "out.csv")
    with (folder / "out.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


@pytest.mark.parametrize("dtype", [object, "string", "category"])
@pytest.mark.parametrize("text", ["=1+1", "+A1", "-1+A1", "@SUM(A1)", "\t=1", "\r=1", " =1", "＝1"])
def test_text_and_headers_cannot_run(tmp_path, text, dtype):
    frame = pd.DataFrame({text: pd.Series([text], dtype=dtype)})
    assert written(frame, tmp_path) == [["'" + text]] * 2
    assert frame[text][0] == text


def test_splitting_at_semicolons_frees_no_formula(tmp_path):
    frame = pd.DataFrame({"text": ["a;=1+1"]})
    assert written(frame, tmp_path, ";")[1] == ["a", "'=1+1"]


def test_numbers_stay_numbers(tmp_path):
    frame = pd.DataFrame(
        {
            "float": pd.Series([-0.1, None], dtype="float32"),
            "int": pd.Series([-3, None], dtype="Int64"),
            "mixed": [-1e-9, "=x"],
            "answer": ["-13", None],
        }
    )
    assert written(frame, tmp_path)[1:] == [["-0.1", "-3", "-1e-09", "-13"], ["", "", "'=x", ""]]


def test_only_a_named_index_is_written(tmp_path):
    frame = pd.DataFrame({"token": ["=", "é"], "mean": [1, 2]})
    assert written(frame.iloc[1:], tmp_path) == [["token", "mean"], ["é", "2"]]
    assert written(frame.set_index("token"), tmp_path) == written(frame, tmp_path)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.text(), min_size=1, max_size=5))
def test_any_text_gains_at_most_apostrophes(tmp_path_factory, texts):
    rows = written(pd.DataFrame({"text": texts, "n": 1}), tmp_path_factory.getbasetemp())[1:]
    assert [row[0].replace("'", "") for row in rows] == [text.replace("'", "") for text in texts]
    assert not any(row[0].lstrip().startswith(("=", "+", "@")) for row in rows)
