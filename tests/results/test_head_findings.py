"""The findings on attention, patching and kinds of head, against means taken by hand."""

import numpy as np
import pytest
import xarray as xr
from pytest import approx

from sinklens.report.rendering import slug
from sinklens.report.sections import by_analysis, topics_for
from sinklens.results.findings.subjects import findings_of
from tests.report import census_results as census
from tests.report import patching_results as patched
from tests.report.results import attention_result, displacement_result


def by_key(*results):
    named = by_analysis(results)
    found = findings_of(named)
    assert {finding.evidence for finding in found} <= {slug(t.title) for t in topics_for(named)}
    return {finding.key: finding for finding in found}


def controls(finding):
    return {control.name: control.estimate.mean for control in finding.controls}


def test_attention_findings_hold_the_data():
    attention = attention_result(layers=(3, 4, 8))
    mass = attention["filler_mass"].values.mean(0)
    row, head = np.unravel_index(mass.argmax(), mass.shape)
    plain, filled = attention["first_token_mass"].values.mean((0, 2, 3))
    _, other, prose = attention["control_filler_mass"].values.mean((0, 2, 3))
    overall, strongest, first_token, divergence = by_key(attention).values()

    assert overall.estimate.mean == approx(mass.mean()) and overall.count == 6
    # The position shift hides the filler, and so is no control of its mass.
    expected = {"uniform attention": 0.6, "the other filler": other, "prose": prose}
    assert controls(overall) == approx(expected)
    assert strongest.estimate.mean == approx(mass.max())
    assert f"layer {(3, 4, 8)[row]}, head {head}." in strongest.note
    assert f"Of 12 heads measured, {(mass > 0.6).sum()} give " in strongest.note
    assert first_token.estimate.mean == approx(filled)
    assert controls(first_token)["the plain run"] == approx(plain)
    assert divergence.estimate.mean == approx(attention["js_divergence"].values.mean())


def test_displacement_stands_beside_the_position_shift_first():
    shift = displacement_result(n_prompts=1)
    norms, errors = shift["relative_norm"].values[0], shift["affine_error"].values[0]
    layer, head = np.unravel_index(norms.argmax(), norms.shape)
    found = by_key(shift.sel(control=["prose", "position"]))

    average, largest = found["displacement"], found["highest_displacement"]
    assert average.is_headline and average.estimate.mean == approx(norms.mean())
    position = shift["control_relative_norm"].values[0, 0].mean()
    assert next(iter(controls(average).items())) == ("the position shift", approx(position))
    assert largest.estimate.mean == approx(norms.max())
    assert f"layer {layer}, head {head}." in largest.note
    assert found["first_affine_error_plain"].estimate.mean == approx(errors[0].mean())
    assert found["later_affine_error_position"].estimate.mean == approx(errors[1:].mean() / 4)


def test_what_holds_by_construction_has_no_estimate():
    first = by_key(displacement_result())["first_affine_error_position"]
    assert np.isnan(first.estimate.mean) and "by construction" in first.note
    first = by_key(displacement_result(layers=(1, 2)))["first_affine_error_position"]
    assert first.estimate.mean > 0 and "construction" not in first.note


def test_findings_hold_when_the_filler_does_nothing():
    attention, shift = attention_result(controls=False), displacement_result(controls=False)
    attention["filler_mass"][:] = 0
    shift["affine_error"][:] = np.nan
    found = by_key(attention, shift)
    assert "none gives the filler more" in found["highest_filler_mass"].note
    assert not found["displacement"].controls and not found["js_divergence"].controls
    assert "nan" not in " ".join(map(str, found.values()))


def test_patches_are_pooled_as_a_ratio_of_sums():
    found = by_key(patched.swap_result(), patched.heads_result(), patched.top_heads_result())
    depth, peak = found["filler_resid_depth"], found["filler_kv_peak"]
    assert depth.estimate.mean == approx(0.2)
    assert "in layer 2; in layer 0 it is 1 by construction" in depth.note
    # The two prompts lie 0.4 apart, so the standard error is 0.2, and t is 12.7.
    assert list(vars(peak.estimate).values()) == approx([0.4, -2.14, 2.94], abs=0.01)
    assert "in layer 1." in peak.note
    best, together = found["best_head"], found["top_heads"]
    assert best.estimate.mean == approx(0.9) and "layer 2, head 3" in best.note
    assert together.estimate.mean == approx(0.6) and "k = 2," in together.note
    expected = {"the mean of 2 draws of 2 random heads": 0.2, "the best draw": 0.3}
    assert controls(together) == approx(expected)
    assert found["top_head"].estimate.mean == approx(0.3)
    assert "filler_resid_depth" not in by_key(patched.swap_result(donor="zero", source="position"))


def test_exact_patches_come_before_an_attribution_estimate():
    estimated = patched.heads_result(-patched.HEADS, method="attribution")
    ranks = {"ranked_layer": ("rank", [2, 0]), "ranked_head": ("rank", [1, 0])}
    found = by_key(estimated, patched.top_heads_result().assign(ranks))
    assert list(found) == ["top_head", "top_heads", "estimated_best_head"]
    assert "layer 2, head 1" in found["top_head"].measure
    assert "estimated by attribution" in found["estimated_best_head"].measure
    estimated["exact_projection"] = -estimated["projection"]
    exact, estimate = by_key(estimated).values()
    assert (exact.estimate.mean, estimate.estimate.mean) == approx((-0.2, 0.2))


@pytest.mark.parametrize(
    ("top", "draws", "verdict", "words"),
    [
        (0.9, [0.1] * 19, "yes", "beats random heads: 0 of 19 draws do as well (p = 0.050)"),
        (0.9, [0.1] * 18, "undecided", "is undecided: 0 of 18 draws do as well"),
        (0.9, [0.1] * 18 + [0.95], "undecided", "does not clearly beat random heads: 1 of 19"),
        (0.2, [0.1] * 19, "no", "beats random heads"),
        (-0.1, [], "no", "a test takes 19"),
    ],
)
def test_the_top_head_is_tested_against_enough_draws(top, draws, verdict, words):
    axes = {"selection": ["top", *(f"random {n}" for n in range(len(draws)))], "k": [1, 2]}
    recovery = np.array([[first, 1] for first in (top, *draws)])
    together = patched.patch_result("top_heads", recovery, axes, ranked_by="exact")
    together["recovery"].values[:] = [recovery - 0.003, recovery + 0.001]
    found = by_key(together)
    assert found["top_head"].verdict == verdict and words in found["top_head"].note
    if top < 0.5 and draws:
        assert "19 of 19 draws do as well" in found["top_heads"].note


def test_findings_count_the_heads():
    results = census.census_result(), census.relations_result(), census.responses_result()
    types, relations, responses, prose = by_key(*results).values()
    assert types.estimate.mean == approx(8 / 12) and "confidence" not in types.note
    assert "4 general, 1 language, 2 semantic and 1 unnatural, and 4 with no pattern" in types.note
    assert relations.estimate.mean == 1
    assert "2 relations scored (1 more had too few pairs)" in relations.note
    assert "0.90, for <b>bold</b> in layer 1, head 2" in relations.note
    assert (responses.estimate.mean, prose.estimate.mean) == approx((3 / 11, 7 / 11))
    assert "3 absorb, 1 redistribute, 1 avoid and 6 neutral" in responses.note
    assert "sinklens's own" in responses.note


def test_the_census_says_how_far_to_trust_its_types():
    (types,) = by_key(census.uncertain_result()).values()
    assert "confidence is below 70% for 4 of them" in types.note
    types, agreement = by_key(census.labelled_result()).values()
    assert "Among 4 heads" in types.note and types.estimate.mean == approx(3 / 4)
    assert agreement.estimate.mean == 0.75 and "kappa is 0.56" in agreement.note


def test_relations_that_all_score_zero_name_no_head():
    relations = census.relations_result()
    (finding,) = by_key(relations.assign(score=0 * relations["score"])).values()
    assert finding.estimate.mean == 0 and "head" not in finding.note


@pytest.mark.parametrize(
    ("rows", "gap", "verdict", "note"),
    [
        (["gggg--ss"] * 3, 0.25, "yes", "general heads, and chance would seldom give it (p < 0.0"),
        (["gggg--ss"] * 3, 0, "undecided", "chance could give it"),
        (["g" * 8, "s" * 8, "-" * 8], 0.25, "undecided", "cannot be told from depth"),
    ],
)
def test_the_finding_says_whether_type_matters(rows, gap, verdict, note):
    types, shift = census.census_result(rows), displacement_result(n_heads=8)
    general = types["function_type"] == "general"
    shift["relative_norm"] = 0 * shift["relative_norm"] + 0.1 * shift["layer"] + gap * general
    finding = by_key(types, shift)["types_moved"]
    assert finding.verdict == verdict and note in finding.note
    if verdict == "yes":
        assert finding.estimate.mean == approx(gap)


def test_a_kind_that_stands_out_is_set_beside_the_position_shift():
    shift = displacement_result(n_heads=8)
    is_induction = (shift["head"] < 3) & (shift["layer"] >= 0)
    shift["relative_norm"] = 0 * shift["relative_norm"] + 0.5 - 0.4 * is_induction
    shift["control_relative_norm"] = 0 * shift["control_relative_norm"] + 0.8 * is_induction
    kinds = {"previous_token": 0, "duplicate_token": 0, "induction": 0.9}
    scores = xr.Dataset({kind: score * is_induction for kind, score in kinds.items()})
    found = {f.key: f for f in findings_of({"head_scores": scores, "displacement": shift})}
    assert found["highest_induction_score"].verdict == "yes"
    assert found["highest_previous_token_score"].verdict == "no"
    moved = found["induction_heads_relative_norm"]
    assert moved.verdict == "less" and moved.estimate.mean == approx(-0.4 * 5 / 8)
    assert next(iter(controls(moved).items())) == ("the position shift", approx(0.8 * 5 / 8))
    assert moved.remark == "The position shift alone reverses the gap."
    assert "Their mean is 10%, against 35%" in moved.note
