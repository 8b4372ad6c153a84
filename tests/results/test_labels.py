import codecs
import math

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.results.labels import (
    FUNCTION_TYPES,
    apply_labels,
    cohens_kappa,
    label_agreement,
    write_label_sheet,
)

pytestmark = pytest.mark.filterwarnings("error::sinklens.errors.SinklensWarning")

OURS = [["general", "none", "none"], ["semantic", "general", "language"]]
HEADER = "layer,head,type\n"


@pytest.fixture
def census():
    sources = np.full((2, 3, 30), " France", dtype=object)
    targets = np.full((2, 3, 30, 5), " Paris", dtype=object)
    sources[1, 2, 0], targets[1, 2, 0] = "=", ["\n", "\\n", "\0", "\u00a0", '",語']
    return xr.Dataset(
        {
            "function_type": (("layer", "head"), np.array(OURS)),
            "salient_source": (("layer", "head", "mapping"), sources),
            "salient_target": (("layer", "head", "mapping", "rank"), targets),
        },
        {"layer": [0, 4], "head": [0, 1, 2]},
        {"analysis": "census", "model": "openai-community/gpt2", "labelled_by": "classifier"},
    )


@pytest.fixture
def apply(census, tmp_path):
    def apply(text, to=census):
        (tmp_path / "mine.csv").write_text(text)
        return apply_labels(to, tmp_path / "mine.csv")

    return apply


def test_the_sheet_shows_the_mappings_and_not_our_labels(census, tmp_path):
    write_label_sheet(path := tmp_path / "sheet.csv", census)
    assert path.read_bytes().startswith(codecs.BOM_UTF8 + b"layer,head,type,mapping 1,")
    assert not any(name.encode() in path.read_bytes() for name in FUNCTION_TYPES)
    sheet = pd.read_csv(path).set_index(["layer", "head"])
    assert len(sheet) == 6
    assert sheet["type"].isna().all()
    assert sheet.loc[(0, 1), "mapping 30"] == "[␣France] →" + " ␣Paris" * 5
    assert sheet.loc[(4, 2), "mapping 1"] == r'[=] → \n \\n \x00 \xa0 ",語'


def test_the_sheet_never_replaces_a_file(census, tmp_path):
    (path := tmp_path / "sheet.csv").write_text("a day of work")
    with pytest.raises(SinklensError, match="exists"):
        write_label_sheet(path, census)
    assert path.read_text() == "a day of work"


def test_a_filled_sheet_labels_its_own_model_only(census, tmp_path):
    write_label_sheet(path := tmp_path / "sheet.csv", census)
    with pytest.raises(SinklensError, match="no labels"):
        apply_labels(census, path)
    path.write_bytes(path.read_bytes().replace(b"\n4,1,,", b"\n4,1,Unnatural,"))
    labelled = apply_labels(census, path)
    assert labelled.function_type.values.tolist() == [["", "", ""], ["", "unnatural", ""]]
    with pytest.raises(SinklensError, match=r"no labels for pythia.*'openai-community/gpt2'"):
        apply_labels(census.assign_attrs(model="pythia"), path)


def test_labels_go_on_a_copy_that_keeps_ours(census, apply):
    before = census.copy(deep=True)
    labelled = apply(HEADER + "4.0, 2, NONE \n0,0,\n4,2,none", to=apply(HEADER + "0,1,general"))
    assert labelled.function_type.values.tolist() == [["", "", ""], ["", "", "none"]]
    assert labelled.classifier_type.values.tolist() == OURS
    assert labelled.attrs["labelled_by"] == "mine.csv"
    xr.testing.assert_identical(census, before)


def test_a_model_column_selects_the_rows(apply):
    rows = "GPT2,0,0,none\ngpt2-xl,0,1,none\ngpt2-xl,40,1,none\nopenai-community/gpt2,4,0,general"
    labelled = apply(f"model,{HEADER}{rows}")
    assert labelled.function_type.values.tolist() == [["none", "", ""], ["general", "", ""]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "0,0,none\n0,1,semantics", "row 3 .*Did you mean 'semantic'"),
        (HEADER + "0,3,none", "no head '3'.* row 2 .*0 to 2"),
        (HEADER + "1,0,none", "no layer '1'.* row 2"),
        (HEADER + "0,-1,none", "no head '-1'"),
        (HEADER + "0,1.5,none", "no head '1.5'"),
        (HEADER + "0,0,none\n0,0,general", "none in row 2 .*general in row 3"),
        ("layer,head,kind\n0,0,none", "no labels.*column named 'type'"),
        (f"model,{HEADER}gpt2,0,0,none\nother,0,0,none\n,0,1,none", "model in row 4 .*empty"),
        (f"model,{HEADER}a/gpt2,0,0,none\nb/gpt2,0,1,none", "'a/gpt2', 'b/gpt2'"),
    ],
)
def test_doubtful_labels_are_refused(apply, text, message):
    with pytest.raises(SinklensError, match=message):
        apply(text)


def test_agreement_counts_only_labelled_heads(census, apply):
    rows = "0,0,general\n0,1,none\n0,2,general\n4,0,semantic\n4,1,"
    agreement = label_agreement(apply(HEADER + rows))
    assert (agreement.n_heads, agreement.share) == (4, 0.75)
    assert agreement.kappa == pytest.approx((12 - 5) / (16 - 5))
    recall = dict(zip(FUNCTION_TYPES, [0.5, math.nan, 1, math.nan, 1], strict=True))
    assert agreement.recall == pytest.approx(recall, nan_ok=True)
    assert agreement.confusion.loc["general"].tolist() == [1, 0, 0, 0, 1]
    with pytest.raises(SinklensError, match="apply_labels"):
        label_agreement(census)


def test_kappa():
    first, second = ["y"] * 25 + ["n"] * 25, ["y"] * 20 + ["n"] * 5 + ["y"] * 10 + ["n"] * 15
    assert cohens_kappa(first, second) == pytest.approx((0.7 - 0.5) / (1 - 0.5))
    assert cohens_kappa(np.array([1, 2]), pd.Series([2, 1])) == -1
    assert math.isnan(cohens_kappa(["y", "y"], ["y", "y"]))
    with pytest.raises(SinklensError, match="two labels for each"):
        cohens_kappa(["y"], ["y", "n"])
