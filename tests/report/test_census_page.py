"""What the census's sections say, read without a browser."""

import numpy as np
import pytest
import xarray as xr

from sinklens.report.blocks import Options, Table
from sinklens.report.cells import HeadsCell, csv_rows
from sinklens.report.head.page import facts_of
from sinklens.report.page import write_report
from sinklens.report.settings import heading_name
from sinklens.report.topics.census import CENSUS
from sinklens.report.topics.head_scores import HEAD_SCORES
from sinklens.report.topics.relations import RELATIONS, relation_scores
from sinklens.results.findings.heads import findings
from sinklens.results.type_estimates import estimate_type_counts
from tests.report.census_results import (
    census_result,
    labelled_result,
    relations_result,
    responses_result,
    uncertain_result,
)
from tests.report.results import displacement_result


def tables(section, result):
    blocks = section.blocks({result.attrs["analysis"]: result}, Options())
    return [block.rows for block in blocks if isinstance(block, Table)]


def test_confidence_is_reported_where_the_census_has_it():
    facts = facts_of({"census": uncertain_result()})
    assert facts[0, 1].about == ["Type: general (confidence 69%)"]
    assert facts[0, 3].about == ["Type: language (confidence 99%)"]
    assert facts_of({"census": census_result()})[0, 1].about == ["Type: general"]


def test_the_census_leads_its_question_with_its_bars_estimates_and_heads():
    results = {"census": uncertain_result()}
    bars, estimates, members, *_ = CENSUS.blocks(results, Options())
    assert CENSUS.order < HEAD_SCORES.order and "confidence is the chance" in bars.caption
    header, general, *_ = csv_rows(estimates.columns, estimates.rows)
    expected = estimate_type_counts(results["census"]).sel(type="general")
    assert header[1:4] == ("Estimated heads", "Estimated heads low", "Estimated heads high")
    assert general == ("general", *expected.to_dataarray().values)
    assert [str(cell) for cell in members.rows[0]] == ["general", "4", "1.0, 0.2", "0.1, 0.0"]


def test_heads_of_a_kind_are_listed_and_their_gap_stands_beside_the_position_shifts():
    shift = displacement_result(n_heads=8)
    is_induction = (shift["head"] < 2) & (shift["layer"] >= 0)
    shift["relative_norm"] = 0 * shift["relative_norm"] + 0.5 - 0.4 * is_induction
    shift["control_relative_norm"] = 0 * shift["control_relative_norm"] + 0.8 * is_induction
    kinds = {"previous_token": 0, "duplicate_token": 0, "induction": 0.5 + 0.1 * shift["layer"]}
    scores = xr.Dataset({kind: is_induction * score for kind, score in kinds.items()})
    results = {"head_scores": scores.transpose("layer", "head"), "displacement": shift}
    members, moved, *_ = HEAD_SCORES.blocks(results, Options())
    assert [str(row[2]) for row in members.rows[1:]] == ["no head", "2.0, 2.1, 1.0, 1.1, 0.0, 0.1"]
    assert moved.rows[0][-2:] == ["-0.30", "+0.60"]
    found = {finding.key: finding for finding in findings(results)}
    assert "layer" not in found["highest_previous_token_score"].note


def test_a_researchers_labels_are_counted_and_compared():
    members, counts, confusion = tables(CENSUS, labelled_result())
    assert [str(cell) for cell in members[0]] == ["general", "2", "0.0, 0.1"]
    assert counts[-2] == ["All ranges", 2, 0, 1, 0, 3, 1, "67%", "0%", "33%", "0%"]
    assert counts[-2][7].numbers == pytest.approx((200 / 3,))
    assert confusion[2] == ["semantic", 1, 0, 0, 0, 0, "0%"]


def test_each_relation_has_a_leader_or_is_not_scored():
    ((copy, rare, weak),) = tables(RELATIONS, relations_result())
    leader, suppressor, weak_leader = (
        HeadsCell([head], short=True) for head in ((1, 2), (2, 1), (2, 0))
    )
    assert copy[1:] == ["general", 40, 1, "0.90", leader, 2, "0.50", suppressor]
    assert rare[4:] == ["not scored", "", "", "not scored", ""]
    assert weak[4:] == ["0.10", weak_leader, 0, "0", "no head"]
    assert copy[4].numbers == (0.9,)


def test_the_map_names_no_head_where_a_layers_best_score_is_zero():
    (cells,) = relation_scores(relations_result()).data
    heads = [text.split(", ")[-1] for text in cells.hovertext[0]]
    assert heads == ["no head", "head 2", "no head"]


def test_a_page_from_weights_alone_does_not_speak_of_filler(tmp_path):
    unscored = relations_result().sel(relation=["rare"])
    page = write_report(tmp_path / "a.html", census_result(), unscored, layer_ranges=[1, 3])
    text = page.read_text("utf-8")
    assert "<h1>Attention heads in lab/tiny" in text and "less 4 outside the ranges" in text
    assert "The filler" not in text and "bootstrap intervals" not in text


def test_one_prompt_no_prose_and_no_layer_in_common(tmp_path):
    results = [census_result(["gs-u"], [5], 6), responses_result(prose=False, stability=np.nan)]
    text = write_report(tmp_path / "a.html", *results).read_text("utf-8")
    assert "stability is unknown" in text and "prose control was not run" in text
    assert "Types and the filler" not in text


def test_a_heading_names_a_local_folder_without_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models" / "tiny").mkdir(parents=True)
    for path in ["/data/me/tiny/", "./tiny", "~/tiny", "models/tiny", r"C:\models\tiny"]:
        assert heading_name(path) == "tiny"
    assert heading_name("lab/tiny") == "lab/tiny"
