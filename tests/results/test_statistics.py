import numpy as np
import pytest
import xarray as xr
from scipy import stats

import sinklens as sl
from sinklens.results.paired import paired_summary
from sinklens.results.statistics import mean_interval
from sinklens.results.storage import from_bytes, join_prompts, to_bytes
from sinklens.results.variables import Variable


def per_prompt(values):
    return xr.DataArray(np.array(values, float), dims=["prompt", "head"][: np.ndim(values)])


def coverage(summary, truth):
    return float(((summary["ci_low"] <= truth) & (truth <= summary["ci_high"])).mean())


@pytest.mark.parametrize("confidence", [0.8, 0.95])
def test_intervals_equal_scipys_t_interval(confidence):
    values = np.random.default_rng(0).exponential(size=(9, 3))
    values[:2, 0] = np.nan
    ours = mean_interval(per_prompt(values), confidence=confidence)
    theirs = stats.ttest_1samp(values, 0, nan_policy="omit").confidence_interval(confidence)
    np.testing.assert_allclose(ours["mean"], np.nanmean(values, 0))
    np.testing.assert_allclose([ours.ci_low, ours.ci_high], theirs)


@pytest.mark.parametrize("n_prompts", [6, 7, 9, 16, 50, 200])
def test_intervals_cover_at_least_93_in_100(n_prompts):
    """Each of 5,000 heads is one experiment."""
    draws, shape = np.random.default_rng(n_prompts), (n_prompts, 5000)
    values = per_prompt(draws.normal(3, 2, shape))
    assert 0.93 < coverage(sl.summarize(values.to_dataset(name="loss")), 3) < 0.97
    assert 0.93 < coverage(paired_summary(values - per_prompt(draws.normal(2, 1, shape))), 1) < 0.97

    denominators = per_prompt(draws.normal(10, 2, shape))
    assert 0.93 < coverage(mean_interval(values / denominators, denominators), 0.3) < 0.97
    uneven = per_prompt(draws.lognormal(0, 1, shape))
    assert 0.93 < coverage(mean_interval(values, uneven), 3) < 0.97


def test_constant_single_and_missing_values():
    nan = np.nan
    summary = mean_interval(per_prompt([[2, 5, nan], [2, nan, nan], [2, nan, nan]]))
    np.testing.assert_allclose(summary["mean"], [2, 5, nan])
    np.testing.assert_allclose(summary.ci_low, [2, nan, nan])
    assert summary.n_prompts.values.tolist() == [3, 1, 0]


def test_weights_give_a_ratio_of_sums():
    numerators, denominators = per_prompt([1, 1, 6]), per_prompt([0.1, 2, 3])
    ratio = mean_interval(numerators / denominators, denominators)
    without_each = np.array([7 / 5, 7 / 3.1, 2 / 2.1])
    # These weights are worth just under 2 prompts, which leaves the least degrees of freedom.
    margin = stats.t.ppf(0.975, 1) * np.sqrt(2 * without_each.var())
    assert ratio["mean"] == pytest.approx(8 / 5.1)
    assert ratio["ci_high"] == pytest.approx(8 / 5.1 + margin)


@pytest.mark.parametrize("name", ["method", "tolerance", "drop"])
def test_no_dimension_is_named_as_a_keyword_of_sel(name):
    with pytest.raises(sl.SinklensError, match=f"dimension called '{name}'"):
        Variable("score", f"prompt {name}", "a score")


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
    assert (interval["ci_high"] - interval["ci_low"]).item() == pytest.approx(width, rel=0.001)
