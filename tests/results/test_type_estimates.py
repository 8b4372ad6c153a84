"""Each type's estimated number, against model-labelled heads that the fit has not seen."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.classifier import COUNTED, FEATURES_FILE, Counting, labels
from sinklens import estimate_type_counts
from sinklens.analyses.census.features import FEATURES
from sinklens.errors import SinklensError
from sinklens.results.findings.heads import findings
from sinklens.results.labels import with_labels
from sinklens.results.type_estimates import Adjustment, fitted_adjustment
from tests.report.census_results import (
    census_result,
    labelled_result,
    relations_result,
    uncertain_result,
)


@pytest.fixture(scope="module")
def counting():
    return Counting(labels().merge(pd.read_csv(FEATURES_FILE), validate="1:1"))


@pytest.mark.parametrize(("model", "language"), list(zip(COUNTED, [36, 27, 53], strict=True)))
def test_the_intervals_cover_the_labelled_counts_of_a_model_left_out(counting, model, language):
    estimate, low, high = counting.adjustment([model]).estimates(counting.scores(model))
    labelled = counting.truth(model).sum(0)
    assert (low <= labelled).all() and (labelled <= high).all()
    # As docs/classifier.md gives it.
    assert estimate[1] == pytest.approx(language, abs=1)


def test_nothing_is_fitted_to_the_model_left_out(counting):
    model, heads = COUNTED[1], counting.heads.copy()
    heads.loc[heads["model"] == model, ["type", *FEATURES]] = ["language", *[0.5] * len(FEATURES)]
    spoilt, sound = Counting(heads).adjustment([model]), counting.adjustment([model])
    np.testing.assert_equal(vars(spoilt), vars(sound))


def test_the_adjustment_that_ships_is_the_fit_to_all_three_models(counting):
    for name, value in vars(counting.adjustment()).items():
        assert getattr(fitted_adjustment(), name) == pytest.approx(value, abs=0.01)


def test_an_estimate_by_hand_and_a_type_that_no_head_scores_for():
    scores = np.tile([0.25, 0.75, 0], (100, 1))
    estimates = Adjustment(slope=1, biases=np.log([3, 1, 1]), margin=0.7).estimates(scores)
    # Even odds, times or divided by exp(hypot(0.7, 1.96 * sqrt(2 / 50.5))) = 2.23.
    assert estimates.T.tolist() == [[50, 30, 70], [50, 30, 70], [0, 0, 9]]


def test_the_finding_gives_the_estimates_and_says_what_they_rest_on():
    census = uncertain_result()
    (finding,), estimates = findings({"census": census}), estimate_type_counts(census)
    mean, low, high, counted = estimates.sel(type="none").to_dataarray().values
    assert counted == 4
    assert [*vars(finding.estimate).values()] == pytest.approx(1 - np.array([mean, high, low]) / 12)
    assert "{} [{}, {}] language".format(*estimates.to_dataarray().values[:, 1]) in finding.note
    assert "model-labelled" in finding.note and "model-labelled" in finding.remark
    shuffled = census.transpose("type", "head", ...).isel(type=[4, 2, 0, 1, 3])
    assert estimate_type_counts(shuffled).equals(estimates)


def test_a_researchers_labels_are_counted_exactly():
    types = census_result(["llll", "lll-", "g--u"])["function_type"].values
    estimates = estimate_type_counts(with_labels(uncertain_result(), types, "mine.csv"))
    assert estimates.to_dataarray().values.tolist() == [[1, 7, 0, 1, 3]] * 4


@pytest.mark.parametrize(
    ("census", "reason"),
    [
        (uncertain_result().sel(layer=[0, 2]), "8 of its 12 heads. Take the census of every layer"),
        (labelled_result(), "4 of its 12 heads. Label every head"),
        (census_result(), "Take the census again"),
    ],
)
def test_a_census_that_cannot_give_the_models_numbers_says_why(census, reason):
    with pytest.raises(SinklensError, match=reason):
        estimate_type_counts(census)
    finding = findings({"census": census})[0]
    assert reason in finding.note and np.isnan(finding.estimate.ci_low)


def test_another_result_is_refused():
    with pytest.raises(SinklensError, match="classify_heads"):
        estimate_type_counts(relations_result())
