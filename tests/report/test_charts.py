"""Declared charts, results that describe themselves, and what opens a report."""

import re

import numpy as np
import pytest
import xarray as xr

from sinklens.report import figures, sections
from sinklens.report.blocks import Chart, Options
from sinklens.report.charts import Bars, Curve, Line, Map, draw, layer_lines
from sinklens.results.findings.claims import judge_claims
from sinklens.results.means import estimate
from tests.report import claims_results as made
from tests.report.census_results import census_result
from tests.report.results import attention_result, displacement_result, findings, said

CONDITIONS = ["plain", "filled", "<b>dots</b>", "no_bias"]


def own_result(*dims, **attrs):
    """Each condition adds 1 to the one before."""
    axes = {"prompt": range(8), "condition": CONDITIONS, "layer": range(4), "head": range(2)}
    coords = {name: list(axes[name]) for name in dims}
    values = xr.DataArray(np.random.default_rng(0).random([*map(len, coords.values())]), coords)
    if "condition" in dims:
        values = values + values["condition"].copy(data=np.arange(4))
    values.attrs = {"long_name": "spread", "units": "nats", "caption": "How wide.", **attrs}
    return xr.Dataset({"spread": values}, attrs={"analysis": "mine", "model": "lab/tiny"})


def charts_of(*results):
    named = sections.by_analysis(results)
    blocks = [b for each in sections.topics_for(named) for b in each.blocks(named, Options())]
    return {block.title: block for block in blocks if isinstance(block, Chart)}


def test_a_chart_takes_its_words_from_the_result():
    result = own_result("prompt", "condition", "layer")
    (chart,) = draw(result, Curve(x="layer", y="spread", by="condition"), Map("layer", "head", "x"))
    assert chart.title == "Spread by layer" and chart.caption.startswith("How wide.")
    assert chart.figure.layout.yaxis.title.text == "Spread (nats)"
    lines = {trace.name: trace for trace in chart.figure.data if trace.line.color}
    assert set(lines) == {"plain", "filler", "&lt;b&gt;dots&lt;/b&gt;", "no_bias"}
    assert len({trace.line.color for trace in lines.values()}) == 4
    np.testing.assert_allclose(lines["no_bias"].y, result["spread"].values[:, 3].mean(0))


@pytest.mark.parametrize(
    ("dims", "titles"),
    [
        ("prompt condition", ["Spread", "Change in spread"]),
        ("prompt condition layer", ["Spread by layer", "Change in spread by layer"]),
        ("layer head", ["Spread by head"]),
        ("prompt condition layer head", ["Change in spread by head, no_bias less plain"]),
    ],
)
def test_a_result_that_describes_itself_is_drawn_and_quoted(dims, titles):
    result = own_result(*dims.split())
    assert list(charts_of(result))[-len(titles) :] == titles
    named = sections.by_analysis([result])
    finding, *levels = sections.findings_in(named)
    if "prompt" in dims:
        means = result["spread"].mean([name for name in result.dims if name != "condition"]).values
        for found, expected in ((finding, means[1:] - means[0]), (levels[0], means)):
            estimates = [found.estimate, *(control.estimate for control in found.controls)]
            assert [estimate.mean for estimate in estimates] == pytest.approx(expected)
            assert found.controls[-1].name == "no_bias" and found.count == 8
    else:
        layer, head = np.unravel_index(result["spread"].values.argmax(), (4, 2))
        assert finding.estimate.mean == result["spread"].max() and "in nats" in finding.measure
        assert finding.note == f"That is layer {layer}, head {head}."
    assert finding.estimate.in_words(finding.unit) in said(result)


def test_own_maps_show_the_plain_run_and_each_change_on_one_scale():
    result = own_result("prompt", "condition", "layer", "head")
    plain, *changed = (x.figure.data[0] for k, x in charts_of(result).items() if "by head" in k)
    means = result["spread"].values.mean(0)
    assert plain.zmin == pytest.approx(means[0].min())
    np.testing.assert_allclose([each.z for each in changed], means[1:] - means[0])
    assert {(each.zmin, each.zmax) for each in changed} == {
        (-changed[2].z.max(), changed[2].z.max())
    }


def test_the_headline_says_when_generations_were_cut_off():
    behaviour = made.behaviour_result()
    behaviour["finished"][:] = 0
    told = said(behaviour)
    assert "+70 [" in told and "But the limit of 64 tokens cut off every generation" in told
    behaviour["accuracy"][:] = behaviour["correct"][:] = 0
    told = said(behaviour)
    assert "cut off every generation" in told and "change" not in told


def test_verdicts_give_accuracy_in_points():
    row = judge_claims(made.behaviour_result()).iloc[4]
    assert row["mean"] == pytest.approx(0.7)
    assert re.match(r"prose: 0 \[-\d\d, \+\d\d\] points", row["controls"])
    assert "accuracy is 20%" in row["note"] and re.search(r"change of \d+ points", row["note"])
    assert "gain of 2 points" in row["rule"]


def test_a_share_gets_wilsons_interval_when_it_asks():
    result = own_result("prompt", "condition", interval="wilson")
    result["spread"][:] = 0
    assert Bars("condition", "spread").figure(result).data[0].error_y.array[0] > 0.3


def test_lines_of_models_of_different_depths_share_a_chart():
    means = estimate(own_result("prompt", "layer"), "spread")
    figure = layer_lines([Line("short", means.isel(layer=[0, 1])), Line("deep", means)], "Spread")
    assert figure.layout.xaxis.tickvals == (0, 1, 2, 3)
    assert len({trace.line.color for trace in figure.data[2:]}) == 2


@pytest.mark.parametrize("blank", [[0, 2], [0, 1, 2, 3]])
def test_layers_with_no_attention_break_no_chart_or_sentence(blank):
    results = [
        make(layers=range(4)).copy(deep=True) for make in (attention_result, displacement_result)
    ]
    results.append(own_result("prompt", "condition", "layer", "head"))
    for values in (each for result in results for each in result.values()):
        if "head" in values.dims:
            values.loc[{"layer": blank}] = np.nan
    named = sections.by_analysis(results)
    text = " ".join([*findings(*results), said(*results)])
    assert not re.search("nan|undefined", text)
    charts = charts_of(*results)
    sections.opening(named, Options())
    sections.opening(named, Options(heads=[(0, 0)]))
    if len(blank) < 4:
        assert "scale layer 1's outputs" in text
        assert {trace.mode for trace in charts["Filler mass by layer"].figure.data} == {"markers"}


def test_the_papers_figures_open_the_report_and_only_the_census_repeats_its_own():
    results = [attention_result(), displacement_result(), census_result()]
    titles = [chart.title for chart in sections.opening(sections.by_analysis(results), Options())]
    assert len(titles) == 3
    assert set(titles) & set(charts_of(*results)) == {"Head types by layer range"}
    (first,) = sections.opening(sections.by_analysis([made.outputs_result()]), Options())
    assert "log-probability" in first.title


def test_the_table_says_what_was_run_what_it_did_and_how_sure_that_is():
    results = [attention_result(n_prompts=12), made.behaviour_result()]
    told = said(*(result.assign_attrs(prompt_set="gsm8k") for result in results))
    assert told.startswith('On gsm8k, with 5 x " /"') and "(12 prompts)" in told
    assert "against 60% for uniform attention" in told and "Yes. +70 [" in told
    assert "1 holds, 1 fails and 1 is undecided" in told
    few = said(made.outputs_result().isel(prompt=[2, 3, 4]))
    assert "no clear change" in few and "leaves out 0" in few


def test_sentences_agree_that_a_claim_does_not_apply():
    mlp = made.mlp_result().assign_attrs(first_mlp="sees its own token alone")
    _, fixed, _ = findings(mlp)
    assert "does not apply" in fixed
    assert "1 does not apply" in said(mlp)


def test_a_run_that_sees_no_filler_has_no_line_for_it_whatever_its_name():
    sinks = made.sinks_result().assign_coords(condition=["plain", "filled", "no_bias"])
    sinks["filler_weighted_mass"][:, [0, 2]] = 0
    figure = figures.sinks_by_layer(sinks, "filler_value_drain")
    assert {trace.legendgroup for trace in figure.data} == {"filler"}


def test_the_census_is_a_headline_only_where_there_is_no_other():
    def headlines(*results):
        found = sections.findings_in(sections.by_analysis(results))
        return [finding.key for finding in found if finding.is_headline]

    assert headlines(census_result()) == ["heads_with_a_pattern"]
    assert headlines(census_result(), attention_result()) == ["filler_mass"]
