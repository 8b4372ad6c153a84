"""The rules of `judge_filler`, on hand-built results."""

import numpy as np
import pytest
import xarray as xr

import sinklens as sl
from sinklens.analyses.answers import ANSWERS
from sinklens.analyses.decode.analysis import DECODE
from sinklens.analyses.protocol import PROTOCOL
from sinklens.analyses.swap.analysis import SWAP
from sinklens.report.blocks import Options
from sinklens.report.topics.answers import SHORT_ANSWERS
from sinklens.results.findings.subjects import findings_of

ATTRS = {"model": "hand-built", "filler_tokens": 8, "filler": "8 tokens of dots", "place": "after"}


def first(n_ones, n=400):
    return np.arange(n) < n_ones


def answers(n=400, **n_right):
    result = ANSWERS.new_result(prompt=range(n), condition=list(n_right))
    for condition, count in n_right.items():
        result.put("correct", first(count, n), condition=condition)
    return ANSWERS.describe(result.dataset(ATTRS))


def protocol(plain, n_right_by_length):
    lengths = list(n_right_by_length)
    result = PROTOCOL.new_result(
        prompt=range(400), filler=["dots"], place=["after"], length=lengths
    )
    result.put("plain_correct", first(plain))
    for length, count in n_right_by_length.items():
        result.put("correct", first(count), filler="dots", place="after", length=length)
    return PROTOCOL.describe(result.dataset({"model": "hand-built"}))


def decoded(thresholds, n_sharing_token=0):
    axes = {"intermediate": ["sum"], "layer": [0], "position": [0], "outside": [0], "draw": [0]}
    result = DECODE.new_result(reader=["lens", "probe"], **axes)
    result.put("accuracy", np.full((2, 1, 1, 1), 0.2))
    result.put("threshold", np.array(thresholds)[:, None])
    result.put("n_values", [10])
    result.put("n_sharing_token", [n_sharing_token])
    sizes = {"n_prompts": 400, "n_problems": 200, "n_layers": 1, "filler_length": 1}
    return DECODE.describe(result.dataset(ATTRS | sizes))


def with_gold(result, n_values):
    return result.assign(answer=("prompt", (np.arange(400) % n_values).astype(str)))


def swapped(follows, keeps, correct=400, varied="left"):
    result = SWAP.new_result(prompt=range(400))
    result.put("follows_donor", first(follows)[::-1])
    result.put("keeps_own", first(keeps))
    result.put("unswapped_follows_donor", first(0))
    result.put("correct", first(correct))
    result.put("donor_correct", first(correct))
    result.put("answer", np.array([str(row % 10) for row in range(400)], object))
    result.put("varied", np.broadcast_to(np.array(varied, object), 400))
    return SWAP.describe(result.dataset(ATTRS))


@pytest.mark.parametrize(
    ("result", "verdict", "words"),
    [
        (answers(plain=100, filled=200, blind=200), "yes", "no work on the question"),
        (answers(plain=100, filled=200, blind=100), "yes", "rests on work"),
        (answers(plain=300, filled=300), "no", "rules out"),
        (answers(200, plain=200, filled=200), "undecided", "ceiling"),
        (answers(plain=396, filled=397), "undecided", "99.0% right without filler"),
        (answers(plain=400, filled=200), "no", "clear loss"),
        (answers(plain=393, filled=400), "yes", "is +1.8 ["),
        (answers(plain=300, filled=200), "no", "clear loss"),
        (answers(200, plain=0, filled=0), "undecided", "no answer right"),
        (answers(plain=3, filled=3), "undecided", "floor"),
        (with_gold(answers(plain=200, filled=200), 2), "undecided", "guessing (50%)"),
        (with_gold(answers(plain=200, filled=200), 10), "no", "rules out"),
        (protocol(0, {4: 0, 8: 0}), "undecided", "floor"),
        (protocol(400, {4: 400, 8: 300}), "undecided", "ceiling"),
        (protocol(400, {4: 350, 8: 300}), "no", "clear loss"),
        (answers(50, plain=25, filled=25), "undecided", "does not rule out"),
        (answers(10, plain=0, filled=10), "undecided", "takes 20 prompts"),
    ],
)
def test_helps(result, verdict, words):
    row = sl.judge_filler(result).loc["helps"]
    assert row["verdict"] == verdict and words in row["reason"]


@pytest.mark.parametrize(
    ("result", "verdict", "words"),
    [
        (swapped(52, 340), "yes", "13%"),
        (swapped(0, 400), "no", "keeps its own"),
        (swapped(7, 390), "no", "keeps its own"),
        (swapped(2, 100), "undecided", "third answer"),
        (swapped(0, 400, correct=45), "undecided", "not well above"),
        (swapped(0, 370, varied=["left"] * 370 + ["right"] * 30), "undecided", "third answer"),
    ],
)
def test_uses(result, verdict, words):
    row = sl.judge_filler(result).loc["uses"]
    assert row["verdict"] == verdict and words in row["reason"]


@pytest.mark.parametrize(
    ("follows", "keeps", "remark"),
    [
        (200, 200, "uses 'right', and does not use 'left'"),
        (400, 0, "uses 'left' and 'right'"),
        (200, 50, "uses 'right', and may or may not use 'left'"),
    ],
)
def test_uses_says_which_intermediates(follows, keeps, remark):
    result = swapped(follows, keeps, varied=["left"] * 200 + ["right"] * 200)
    (uses,) = findings_of({"swap": result})
    assert (uses.verdict, uses.remark) == ("yes", remark)
    assert "100% of 200 prompts for 'right'" in uses.note


def test_the_step_to_some_filler_is_no_part_of_the_trend():
    result = protocol(240, {4: 160, 16: 160})
    result["correct_change"].values[:] = result["correct"] - result["plain_correct"]
    result["answer_logprob_change"].values[:] = np.log2([4, 16])
    _, trend, _ = SHORT_ANSWERS.blocks({"protocol": result}, Options())
    ((*_, step, slope, _, nats),) = trend.rows
    assert [cell.numbers[0] for cell in (step, slope, nats)] == pytest.approx([-20, 0, 1])
    one_length = SHORT_ANSWERS.blocks({"protocol": result.sel(length=[4])}, Options())
    assert trend.title not in [block.title for block in one_length]


def test_a_grids_finding_names_its_own_place_and_shows_no_other():
    grid = protocol(240, {4: 160}).assign_attrs(example_prompt='["a", " .", "b"]')
    before = grid.assign_coords(place=["before"])
    helps, _ = findings_of({"protocol": before})
    assert helps.experiment.describe().endswith("before the question") and helps.experiment.example
    both = xr.concat([before, grid], "place", data_vars="minimal")
    helps, _ = findings_of({"protocol": both})
    assert helps.experiment.place == "after" and not helps.experiment.example


def test_any_results_go_in_any_order_and_the_rest_is_undecided():
    table = sl.judge_filler(swapped(400, 0), None, answers(plain=0, filled=400))
    assert table["verdict"].to_dict() == {"helps": "yes", "holds": "undecided", "uses": "yes"}
    with pytest.raises(sl.SinklensError, match="different models"):
        sl.judge_filler(swapped(0, 0), answers(plain=0, filled=0).assign_attrs(model="other"))


def test_a_control_explains_only_its_own_filler():
    def reason(filled):
        own = answers(plain=100, filled=filled, blind=50)
        return sl.judge_filler(own, protocol(100, {64: 300})).loc["helps", "reason"]

    assert "rests on work" not in reason(100) and "only with 8 tokens of dots" in reason(100)
    assert "The gain with 8 tokens of dots shrinks" in reason(200)
    assert "The gain shrinks" in reason(350)


def test_a_filler_that_is_also_in_the_protocol_is_one_test():
    """Seven gains and no loss give p = 0.016, which passes among three tests and not among four."""
    own, grid = answers(plain=100, filled=107), protocol(100, {4: 100, 8: 107, 16: 100})
    row = sl.judge_filler(own, grid).loc["helps"]
    assert row["verdict"] == "yes" and "the 3 fillers tried" in row["reason"]
    for other in (own.assign_attrs(place="between"), own.assign_attrs(examples=2)):
        row = sl.judge_filler(other, grid).loc["helps"]
        assert row["verdict"] == "undecided" and "the 4 fillers tried" in row["reason"]


@pytest.mark.parametrize(
    ("result", "verdict", "words"),
    [
        (decoded([0.3, 0.3]), "no", "Neither the lens nor a probe finds 'sum'"),
        (decoded([0.3, 1]), "undecided", "A probe could not have found 'sum'"),
        (decoded([1, 0.3]), "no", "The lens could not have found 'sum'"),
        (decoded([0.3, 0.3], n_sharing_token=4), "no", "share their first token"),
    ],
)
def test_holds(result, verdict, words):
    row = sl.judge_filler(result).loc["holds"]
    assert row["verdict"] == verdict and words in row["reason"]
    assert ("Neither" in row["reason"]) != ("could not have" in row["reason"])
