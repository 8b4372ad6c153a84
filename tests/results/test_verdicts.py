import numpy as np
import pytest
import xarray as xr
from scipy import stats

import sinklens as sl
from sinklens.analyses.sweep import SWEEP
from sinklens.report.answers import column_of
from sinklens.report.blocks import Options
from sinklens.report.rendering import slug
from sinklens.report.topics.attention import ATTENTION
from sinklens.results.findings.attention import findings
from sinklens.results.findings.claims import claims_of
from sinklens.results.upgrade import as_current
from tests.report.results import attention_result
from tests.results.test_filler_verdicts import answers, protocol


def behaviour(n_gained, n_lost, n_prompts, finished=1.0, n_always_right=0):
    plain, filled = np.zeros((2, n_prompts))
    filled[:n_gained], plain[n_gained : n_gained + n_lost] = 1, 1
    plain[n_prompts - n_always_right :] = filled[n_prompts - n_always_right :] = 1
    accuracy = (("condition", "prompt"), [plain, filled])
    return xr.Dataset(
        {"accuracy": accuracy, "finished": finished},
        {"condition": ["plain", "filled"]},
        {"analysis": "behaviour"},
    )


def test_right_and_wrong_answers_get_mcnemars_exact_test():
    (row,) = sl.compare_conditions(behaviour(9, 2, 100), "accuracy").to_dict("records")
    assert row["mean"] == pytest.approx(0.07)
    assert row["p_value"] == pytest.approx(stats.binomtest(9, 11).pvalue)
    gained, lost = 10 / 102, 3 / 102
    margin = 1.96 * np.sqrt((gained + lost - (gained - lost) ** 2) / 102)
    assert row["ci_high"] == pytest.approx(gained - lost + margin, 1e-4)


def test_the_detectable_effect_is_found_four_times_in_five():
    noise = np.random.default_rng(0).normal(size=(400, 2000))

    def compared(shift):
        values = (("condition", "prompt", "trial"), [noise[:, :500] * 0, noise[:, :500] + shift])
        return sl.compare_conditions(
            xr.Dataset({"x": values}, {"condition": ["plain", "filled"]}), "x"
        )

    null = compared(0)
    assert (compared(null.detectable.mean()).ci_low > 0).mean() == pytest.approx(0.8, abs=0.06)
    assert (null.p_value < 0.05).any() and not (null.q_value < 0.05).any()


@pytest.mark.parametrize(
    ("counts", "verdict"),
    [
        ((20, 2, 200), "holds"),
        ((2, 20, 200), "fails"),
        ((0, 0, 32), "undecided"),
        ((1, 1, 500, 1.0, 250), "fails"),
        ((1, 1, 500), "undecided"),
        ((0, 0, 500, 1.0, 500), "undecided"),
        ((0, 0, 500), "undecided"),
        ((1, 1, 500, 0.2, 250), "undecided"),
    ],
)
def test_the_verdict_on_answers(counts, verdict):
    table = sl.judge_claims(behaviour(*counts)).set_index("claim")
    assert table.verdict["Answers improve"] == verdict
    assert table.drop("Answers improve").note.str.startswith("Not measured").all()


def sweep(n_changed, n_prose_gains=0):
    """Of 100 answers, this many turn right with 4 dots, or wrong if it is negative."""
    changes = np.zeros((100, 2, 1, 2))
    changes[: abs(n_changed), 0, 0, 1], changes[:n_prose_gains, 1, 0, 1] = np.sign(n_changed), 1
    axes = {"prompt": range(100), "filler": ["dots", "prose"], "place": ["after"], "length": [0, 4]}
    return SWEEP.describe(xr.Dataset({"accuracy_change": (list(axes), changes)}, axes))


@pytest.mark.parametrize(
    ("results", "verdict", "change", "evidence"),
    [
        (lambda: [protocol(232, {4: 152, 16: 160})], "fails", -0.18, "short-answers"),
        (lambda: [answers(plain=100, filled=200)], "holds", 0.25, "short-answers"),
        (lambda: [answers(plain=0, filled=0)], "undecided", 0, "short-answers"),
        (lambda: [behaviour(0, 0, 32), protocol(100, {4: 200})], "holds", 0.25, "short-answers"),
        (lambda: [behaviour(2, 20, 200), protocol(100, {4: 200})], "fails", -0.09, "behaviour"),
        (lambda: [sweep(20)], "holds", 0.2, "sweep"),
        (lambda: [sweep(-20)], "fails", -0.2, "sweep"),
        (lambda: [sweep(0, n_prose_gains=30)], "undecided", 0, "sweep"),
    ],
)
def test_the_claim_on_answers_takes_the_test_that_the_run_has(results, verdict, change, evidence):
    claim = claims_of(results())[4]
    assert (claim.verdict, claim.evidence) == (verdict, evidence)
    assert claim.estimate.mean == pytest.approx(change)
    assert evidence == "behaviour" or "tokens of dots" in claim.experiment.describe()


def test_the_readings_are_judged_in_the_first_layer_and_are_no_claims():
    attention = as_current(attention_result(layers=(0, 1), controls=False))
    assert "a new run of attention" in sl.judge_claims(attention)["note"][7]
    ones = xr.ones_like(attention["filler_mass"])

    def by_layer(*values):
        return ones * xr.DataArray(list(values), dims="layer")

    attention = attention.assign(
        filler_mass=by_layer(0.45, 0.03),
        edge_mass=xr.concat([by_layer(0.1, 0.3), by_layer(0.15, 0.15)], attention["condition"]),
        edge_change=by_layer(0.05, -0.15),
        spread_log_ratio=by_layer(-1, 3),
    )
    table = sl.judge_claims(attention)
    assert table["is_reading"].tolist() == [False] * 6 + [True] * 3
    judged = table.dropna(subset="mean")
    assert judged["verdict"].tolist() == ["holds", "fails", "holds", "holds"]
    np.testing.assert_allclose(judged["mean"], [0.4, 0.75, 1.5, 0.5])
    remarks = [claim.remark for claim in claims_of([attention]) if claim.verdict]
    assert remarks == [
        "0.75 in layer 0 alone",
        *(f"all layers: {n}" for n in ("0.40", "0.75", "2.0")),
    ]
    found = {finding.key: finding for finding in findings({"attention": attention})}
    assert found["filler_mass"].remark == "45% in layer 0 alone"
    assert found["edge_ratio"].estimate.mean == pytest.approx(0.75)
    assert found["spread_ratio"].estimate.mean == pytest.approx(2)
    charts = ATTENTION.blocks({"attention": attention}, Options())
    addresses = {f"attention&figure={slug(chart.title)}" for chart in charts}
    assert {claim.evidence for claim in claims_of([attention]) if claim.verdict} <= addresses
    tally = column_of("tiny", {"attention": attention}).cells[-1].finding
    assert tally.verdict == "1 holds" and "the 6 claims" in tally.question
    assert sl.judge_claims(attention.sel(layer=[1]))["mean"][6:].isnull().all()


def test_verdicts_quote_the_results(llama):
    model, pairs = llama.model, llama.pairs * 2
    attention, shift = sl.measure_attention(model, pairs), sl.measure_displacement(model, pairs)
    mlp, swap = sl.measure_mlp(model, pairs), sl.patch_filler(model, pairs, site="kv")
    residual = sl.patch_filler(model, pairs)
    expected = [
        attention.filler_mass.mean() / attention.uniform_filler_mass.mean(),
        shift.affine_error.sel(layer=0).mean(),
        mlp.near_zero.sel(layer=0).diff("condition").mean(),
        swap.projection.sel(layer=0).weighted(swap.baseline_variance).mean(),
    ]
    table = sl.judge_claims(attention, shift, mlp, residual, swap)
    np.testing.assert_allclose(table["mean"][:4], expected, atol=1e-6)
    attention["filler_mass"] = attention.filler_mass / 10
    assert (table.verdict[0], sl.judge_claims(attention).verdict[0]) == ("fails", "holds")
    assert sl.judge_claims(attention.isel(prompt=range(5))).verdict[0] == "undecided"
