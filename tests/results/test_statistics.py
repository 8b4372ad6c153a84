import numpy as np
import pytest
import xarray as xr
from scipy import stats

import sinklens as sl
from sinklens.results.statistics import mean_interval
from sinklens.results.storage import from_bytes, join_prompts, to_bytes


def per_prompt(values):
    return xr.DataArray(np.array(values, float), dims=["prompt", "head"][: np.ndim(values)])


def test_intervals_equal_scipys_percentile_bootstrap():
    values = np.random.default_rng(0).exponential(size=(40, 3))
    ours = mean_interval(per_prompt(values), n_resamples=20000)
    theirs = stats.bootstrap((values,), np.mean, n_resamples=20000, method="percentile", rng=1)
    np.testing.assert_allclose(ours["mean"], values.mean(0))
    np.testing.assert_allclose([ours.ci_low, ours.ci_high], theirs.confidence_interval, atol=0.015)


def test_constant_single_and_missing_values():
    nan = np.nan
    summary = mean_interval(per_prompt([[2, 5, nan], [2, nan, nan], [2, nan, nan]]))
    np.testing.assert_allclose(summary["mean"], [2, 5, nan])
    np.testing.assert_allclose(summary.ci_low, [2, nan, nan])
    assert summary.n_prompts.values.tolist() == [3, 1, 0]


def test_weights_give_a_ratio_of_sums():
    numerators, denominators = per_prompt([1, 1, 6]), per_prompt([0.1, 2, 3])
    assert mean_interval(numerators / denominators, denominators)["mean"] == pytest.approx(8 / 5.1)


def test_controls_stand_beside_the_effect(llama):
    result = sl.measure_displacement(llama.model, llama.pairs, controls=sl.CONTROLS)
    rows = sl.summarize(result).query("variable == 'relative_norm' and layer == 1 and head == 2")
    cell = result.sel(layer=1, head=2).mean("prompt")
    assert rows.condition.tolist() == ["filled", *sl.CONTROLS]
    np.testing.assert_allclose(
        rows["mean"], [cell.relative_norm, *cell.control_relative_norm], 1e-6
    )
    assert ((rows.ci_low < rows["mean"]) & (rows["mean"] < rows.ci_high)).all()


def test_results_survive_storage_with_any_text(llama):
    pairs = sl.make_pairs(llama.model, ["NUL \0 and 雪"], instruction="\0")
    result = sl.measure_attention(llama.model, pairs)
    xr.testing.assert_identical(from_bytes(to_bytes(result)), result)


def test_results_with_other_settings_are_not_joined(llama):
    result = sl.measure_attention(llama.model, llama.pairs)
    with pytest.raises(sl.SinklensError, match="differ in their filler"):
        join_prompts([result, result.assign_attrs(filler="other")])


@pytest.mark.parametrize("n_prompts", [4000, 5000])
def test_many_prompts_get_the_normal_interval_however_far_from_zero(n_prompts):
    values = 1e6 + 1e-3 * np.random.default_rng(0).normal(size=n_prompts)
    interval = mean_interval(xr.DataArray(values, dims="prompt"))
    width = 2 * 1.96 * values.std() / n_prompts**0.5
    assert (interval["ci_high"] - interval["ci_low"]).item() == pytest.approx(width, rel=0.07)
