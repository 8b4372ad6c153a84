"""The numbers of the census's figures, against counts by hand."""

import numpy as np
import pytest

from sinklens.errors import SinklensError, SinklensWarning
from sinklens.report import figures
from sinklens.report.export import write_figures
from sinklens.results.head_types import check_layer_ranges, shuffle_test
from sinklens.results.labels import with_labels
from sinklens.results.type_estimates import estimate_type_counts
from tests.report.census_results import (
    RELATIONS,
    census_result,
    labelled_result,
    relations_result,
    responses_result,
    uncertain_result,
)
from tests.report.results import displacement_result


@pytest.mark.parametrize(
    ("depth", "ranges", "edges"),
    [
        (32, 4, [0, 8, 16, 24, 32]),
        (30, 4, [0, 7, 15, 22, 30]),
        (3, 4, [0, 1, 2, 3]),
        (1, np.int64(4), [0, 1]),
        (12, (0, 2, 6, 12), [0, 2, 6, 12]),
    ],
)
def test_ranges_cover_every_layer_once(depth, ranges, edges):
    assert check_layer_ranges(ranges, depth) == edges


@pytest.mark.parametrize("ranges", [0, -1, 2.5, "4", None, [], [4], [0, 6, 6], [0, 13], [0, 1.5]])
def test_bad_ranges_are_explained(ranges):
    with pytest.raises(SinklensError, match="rising edges between 0 and 12"):
        check_layer_ranges(ranges, 12)


def test_bars_leave_none_out_and_stand_beside_the_published_counts():
    figure = figures.type_bars(census_result(), [0, 2, 3])
    ours, published = figure.data[:4], figure.data[4:]
    assert [bar.y for bar in ours] == [(4, 0), (1, 0), (1, 1), (1, 0)]
    assert figure.layout.yaxis.range == (0, 7) and figure.layout.yaxis2.range == (0, 20)
    assert ours[0].text == ("4 (57%)", "0 (0%)")
    assert figure.layout.xaxis.ticktext[1] == "[2, 3)<br>n = 1<br>+ 3 none"
    assert [bar.text[0] for bar in published] == ["4 (31%)", "2 (15%)", "1 (8%)", "6 (46%)"]
    assert "different measurement" in figure.layout.annotations[1].text
    (too_thin,) = figure.layout.annotations[2:]
    assert (too_thin.text, too_thin.x, too_thin.y) == ("semantic 1 (8%)", "[0, 8)", 13)


def test_the_bars_state_the_estimates_only_for_the_present_classifier():
    def title(census):
        return figures.type_bars(census).layout.annotations[0].text

    language = estimate_type_counts(uncertain_result()).sel(type="language")
    numbers = (int(language[name]) for name in ("mean", "ci_low", "ci_high"))
    assert "language {} [{}, {}]".format(*numbers) in title(uncertain_result())
    for census in (census_result(), labelled_result(), uncertain_result().sel(layer=[0, 1])):
        assert "estimated" not in title(census)


def test_a_strip_marks_the_uncertain_part_of_each_segment():
    (strips,) = figures.type_bars(uncertain_result(), [0, 2, 3]).select_traces(
        {"name": "uncertain"}
    )
    assert strips.x == ("[0, 2)", "[0, 2)") and strips.xaxis == "x"
    assert (strips.base, strips.y) == ((0, 6), (2, 1))
    assert strips.hovertext == ("general: 2 of 4 uncertain", "unnatural: 1 of 1 uncertain")


def test_a_researchers_labels_are_certain_and_an_older_census_has_no_strips():
    labelled = with_labels(uncertain_result(), labelled_result().function_type.values, "mine.csv")
    np.testing.assert_array_equal(labelled.confidence[0], [1, 1, 1, np.nan])
    for census in (labelled, census_result()):
        assert "uncertain" not in [trace.name for trace in figures.type_bars(census).data]


def test_ranges_divide_the_model_and_not_the_layers_measured():
    figure = figures.type_bars(census_result(layers=(0, 1, 7), n_layers=8), published=False)
    assert list(figure.data[2].y) == [1, 0, 0, 1]
    assert figure.layout.xaxis.ticktext[1] == "[2, 4)<br>no labels"


def test_maps_tell_a_missing_type_from_none():
    heatmap, *legend = figures.type_map(labelled_result()).data
    assert heatmap.z.tolist() == [[0, 0, 2, 5], [5, 5, 5, 5], [4, 5, 5, 5]]
    assert [entry.name for entry in legend[4:]] == ["none", "not labelled"]
    assert figures.response_map(responses_result()).data[0].hovertext[1][3] == "undefined"
    assert figures.response_map(responses_result(), prose=True).data[0].z[2, 3] == 0
    assert np.isnan(figures.stability_map(responses_result()).data[0].z[1, 3])


def test_relation_maps_show_the_best_head_and_no_zero_for_the_unscored():
    figure = figures.relation_scores(relations_result())
    (heatmap,) = figure.data
    np.testing.assert_array_equal(heatmap.z, [[0, 0.9, 0], [0, 0, 0.1], [np.nan] * 3])
    assert [list(row) for row in heatmap.text] == [["", "h2", ""], [""] * 3, [""] * 3]
    (note,) = figure.layout.annotations
    assert note.y == 2 and "not scored" in note.text
    assert figures.relation_scores(relations_result(), "suppression").data[0].z[0, 2] == 0.5
    assert figures.relation_map(relations_result(), RELATIONS[0]).data[0].z[1, 3] == 0.15


def test_types_are_crossed_in_the_layers_that_both_results_have():
    filler, prose = figures.type_by_response(
        census_result(), responses_result().sel(layer=[0, 1])
    ).data
    assert list(filler.text[0]) == ["3 (75%)", "1 (25%)", "0 (0%)", "0 (0%)"]
    assert list(filler.text[3]) == ["0"] * 4
    np.testing.assert_allclose(prose.z[0], [0.25, 0.5, 0, 0.25])


def test_the_adjusted_difference_is_a_regression_with_a_constant_per_layer():
    census, shift = census_result(["ggg-", "gs-.", "---s"]), displacement_result()
    types = census["function_type"].values
    figure = figures.displacement_by_type(census, shift)
    runs = {"filler": shift["relative_norm"], "prose": shift["control_relative_norm"][:, 2]}
    for run, values in runs.items():
        raw, adjusted = figure.select_traces({"name": run})
        means = values.values.mean(0)
        for at, name in enumerate(["general", "semantic", "none"]):
            design = np.c_[(types == name).ravel(), np.repeat(np.eye(3), 4, axis=0)]
            slope = np.linalg.lstsq(design[types.ravel() != ""], means[types != ""])[0][0]
            assert (raw.y[at], adjusted.y[at]) == pytest.approx(
                (means[types == name].mean(), slope)
            )
        assert (adjusted.error_y.array > 0).all()


def test_depth_alone_does_not_pass_for_an_effect_of_type():
    types = census_result(["ggggggg-", "gggg----", "g-------"])["function_type"]
    norms = displacement_result(n_heads=8)["relative_norm"]
    by_depth = 0 * norms + 0.1 * norms["layer"]
    assert shuffle_test(by_depth, types)[1] == 1
    assert shuffle_test(by_depth + (types == "general"), types)[1] < 0.01


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: figures.type_bars(relations_result()), "classify_heads"),
        (lambda: figures.relation_scores(census_result()), "score_relations"),
        (lambda: figures.relation_map(relations_result(), "rare"), "not scored"),
        (lambda: figures.response_map(responses_result(prose=False), prose=True), "prose control"),
        (
            lambda: figures.type_by_response(census_result(["gggg"], [9]), responses_result()),
            "same",
        ),
    ],
)
def test_bad_requests_are_explained(draw, message):
    with pytest.raises(SinklensError, match=message):
        draw()


def test_panels_exported_at_a_columns_width_are_shrunk_whole(tmp_path):
    with pytest.warns(SinklensWarning, match="drawn 5.5 inches wide and shrunk to 3.3"):
        bars, *_ = write_figures(tmp_path, uncertain_result(), format="png", width=3.3)
    # A PNG's header gives its width in pixels, here at 400 an inch.
    assert int.from_bytes(bars.read_bytes()[16:20]) == pytest.approx(3.3 * 400, abs=1)
