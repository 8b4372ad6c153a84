import numpy as np
import pytest
import xarray as xr
from scipy import stats

import sinklens as sl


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
