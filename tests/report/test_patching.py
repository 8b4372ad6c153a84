"""Patching's figures and tables, against results pooled by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sinklens.errors import SinklensError
from sinklens.report import figures
from sinklens.report.page import write_report
from sinklens.report.sections import by_analysis, settings_rows
from sinklens.report.topics.head_patching import top_heads_table
from tests.report.patching_results import (
    HEADS,
    SWAP,
    head_set_result,
    heads_result,
    kv_heads_result,
    patch_result,
    swap_result,
    top_heads_result,
)


def lines(figure):
    return {trace.name: trace.y for trace in figure.data}


def page_of(tmp_path, *results):
    return write_report(tmp_path / "report.html", *results).read_text("utf-8")


def test_curves_pool_prompts_as_a_ratio_of_sums():
    assert_allclose(lines(figures.filler_curves(swap_result()))["residual"], [1, 0.7, 0.2])
    projections = lines(figures.filler_curves(swap_result(), "projection"))
    assert_allclose(projections["keys and values"], [0.2, 0.8, 0.6])


def test_maps_are_centred_on_zero_and_show_the_answers_change():
    (cells,) = figures.patching_map(heads_result(HEADS + 1)).data
    assert_allclose(cells.z, HEADS + 1)
    assert (cells.zmin, cells.zmax) == pytest.approx((-1.45, 1.45))
    assert_allclose(
        figures.patching_map(heads_result(), "answer_logprob").data[0].z, HEADS - 0.1, atol=1e-9
    )


def test_one_disruptive_head_does_not_set_the_scale_of_recovery():
    recovery = np.linspace(0, 0.4, 40).reshape(10, 4)
    recovery[0, 0] = -6
    result = patch_result("patching", recovery, {"layer": range(10), "head": range(4)})
    (cells,) = figures.patching_map(result).data
    assert (cells.zmin, cells.zmax, cells.z[0, 0]) == pytest.approx((-0.4, 0.4, -6))
    assert "clipped (lowest: -6.0)" in cells.colorbar.title.text


def test_the_top_k_curve_lies_beside_the_mean_of_random_heads():
    figure = figures.top_k_curve(top_heads_result())
    assert figure.layout.xaxis.type == "log"
    assert_allclose(lines(figure)["top k heads"], [0.3, 0.6, 0.9])
    assert_allclose(lines(figure)["k random heads, mean of 2"], [0.05, 0.2, 0.9])


def test_the_rank_correlation_is_spearmans():
    estimates = HEADS**3
    estimates[0, 0], estimates[2, 3] = estimates[2, 3], estimates[0, 0]
    figure = figures.attribution_scatter(
        heads_result(), heads_result(estimates, method="attribution")
    )
    assert figure.layout.annotations[0].text.endswith(f"{1 - 6 * 2 * 11**2 / (12 * 143):.2f}")


def test_estimates_are_marked_and_confirmed_heads_shown():
    estimated = heads_result(-HEADS, method="attribution")
    estimated["exact_recovery"] = estimated["recovery"].where(estimated["head"] == 3)
    table = top_heads_table(estimated)
    assert table.columns[1] == "Recovery (estimate)" and table.columns[-1] == "Exact recovery"
    assert [table.rows[at][0].names() for at in (0, 4)] == [
        ["Layer 2, head 3"],
        ["Layer 1, head 3"],
    ]
    assert [row[-1] for row in table.rows[:2]] == ["-0.45 [-3.0, 2.1]", "-"]
    assert "(estimate)" in figures.patching_map(estimated).data[0].colorbar.title.text


def test_several_patches_share_a_page_and_leave_the_settings_tidy(tmp_path):
    axes = {"site": ["k", "v"], "layer": [0, 1, 2], "segment": [0, 1]}
    results = [
        *(heads_result(), heads_result(method="attribution")),
        heads_result(site="pattern", source="filled", destination="plain"),
        *(swap_result(), kv_heads_result(), head_set_result(), head_set_result(site="pattern")),
        patch_result("filler_patching", np.zeros((2, 3, 2)), axes, **SWAP),
        heads_result(source="position").assign_attrs(analysis="hiding"),
    ]
    page = page_of(tmp_path, *results)
    assert "by head: pattern, filled into plain" in page and "values, by segment" in page
    assert page.count("<b>Estimated against exact recovery") == 1
    groups = settings_rows(by_analysis(results), {}).values()
    assert not any("\n" in value for rows in groups for value in rows.values())


@pytest.mark.parametrize("make", [heads_result, swap_result, top_heads_result, head_set_result])
def test_undefined_prompts_are_said_to_be_so(tmp_path, make):
    result = make()
    for prompt, expected in enumerate(["1 of 2 prompts", "Recovery and projection are undefined"]):
        result["recovery"][prompt] = result["projection"][prompt] = np.nan
        page = page_of(tmp_path, result)
        assert expected in page
    assert 'data-name="recovery' not in page


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: figures.patching_map(swap_result()), "one value per layer and head"),
        (lambda: figures.patching_map(heads_result(HEADS * np.nan)), "NaN on every prompt"),
        (lambda: figures.filler_curves(kv_heads_result()), "use patching_map"),
        (lambda: figures.top_k_curve(heads_result()), "patch_top_heads"),
        (lambda: figures.attribution_scatter(heads_result(), heads_result()), "an attribution"),
    ],
)
def test_the_wrong_result_for_a_figure_is_explained(draw, message):
    with pytest.raises(SinklensError, match=message):
        draw()
