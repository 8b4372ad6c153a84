"""The values of the findings on answers, sweeps and activations, on hand-built results."""

import pytest

from sinklens.report.rendering import slug
from sinklens.report.sections import by_analysis, topics_for
from sinklens.results.findings import accuracy, activations, filler
from sinklens.results.findings.finding import Unit
from tests.report import claims_results as made
from tests.results.test_filler_verdicts import answers, decoded, protocol, swapped


def found(subject, *results):
    named = by_analysis(results)
    findings = subject.findings(named)
    addresses = {slug(topic.title) for topic in topics_for(named)}
    assert {finding.evidence for finding in findings} <= addresses
    return {finding.key: finding for finding in findings}


def controls(finding):
    return {control.name: control.estimate.mean for control in finding.controls}


def test_accuracy_counts_only_prompts_with_answers():
    findings = found(accuracy, made.behaviour_result())
    change, cut_off = findings["accuracy_change"], findings["cut_off"]
    assert (change.verdict, change.count, change.unit) == ("yes", 10, Unit.SHARE_CHANGE)
    assert change.estimate.mean == pytest.approx(0.7) and controls(change) == {"prose": 0}
    assert "20% without the filler and 90% with it" in change.note
    assert f"p = {2 / 2**7:.3f}" in change.note
    assert "79 points would show" in findings["accuracy_flips"].note
    assert cut_off.estimate.mean == 0.25 and controls(cut_off) == {"the plain run": 0}


def test_outputs_stand_beside_their_controls():
    findings = found(accuracy, made.outputs_result())
    change, kl = findings["answer_logprob_change"], findings["kl"]
    assert (change.estimate.mean, controls(change)["ARM"]) == pytest.approx((0.5, -1))
    assert kl.estimate.mean == pytest.approx(0.1)
    assert change.is_headline and not kl.is_headline


def test_a_sweep_sets_its_longest_filler_against_its_shortest():
    findings = found(accuracy, made.sweep_result())
    kl = next(finding for finding in findings.values() if finding.unit is Unit.NATS)
    assert kl.estimate.mean == pytest.approx(0.48) and kl.measure.startswith("with 16 tokens")
    assert kl.experiment.filler.startswith("4 to 16 tokens")
    assert controls(kl) == pytest.approx({"4 tokens": 0.12})
    assert any(finding.is_headline for finding in findings.values())
    beside = found(accuracy, made.sweep_result(), made.outputs_result())
    assert not any(beside[key].is_headline for key in findings)


def test_a_first_mlp_that_cannot_change_has_no_estimate():
    findings = found(activations, made.mlp_result())
    assert findings["mlp_near_zero_change"].estimate.mean == pytest.approx(-0.1)
    changed = findings["mlp_layers_changed"]
    assert changed.estimate.mean == 1 and "3 layers" in changed.note
    fixed = made.mlp_result().assign_attrs(first_mlp="sees its own token alone")
    assert list(found(activations, fixed)) == ["computed", "first_mlp_fixed", "mlp_layers_changed"]
    assert "first_mlp_fixed" not in found(activations, fixed.sel(layer=[1, 2]))


def test_a_clear_loss_is_a_finding_of_the_worst_filler():
    findings = found(filler, protocol(400, {4: 350, 8: 300}))
    best, worst = findings["helps"], findings["hurts"]
    assert best.estimate.mean == -0.125 and "with 4 tokens of dots" in best.note
    assert worst.estimate.mean == -0.25 and worst.measure.startswith("with 8 tokens of dots")
    assert best.experiment.filler == worst.experiment.filler == "4 or 8 tokens of dots"
    assert "hurts" not in found(filler, answers(plain=300, filled=300))


def test_the_three_verdicts_are_the_headlines():
    results = answers(plain=0, filled=0), decoded([0.3, 0.3]), swapped(52, 340)
    helps, holds, uses = (
        finding for finding in found(filler, *results).values() if finding.is_headline
    )
    assert helps.reason.startswith("The model gets no answer right")
    assert (holds.estimate.mean, controls(holds)["its threshold"]) == pytest.approx((0.2, 0.3))
    assert (uses.verdict, uses.count, uses.estimate.mean) == ("yes", 400, pytest.approx(0.13))


def test_a_question_whose_analysis_failed_is_undecided():
    reasons = {"swap": "No donors.", "protocol": "Too long."}
    (uses,) = filler.unanswered({"answers": answers(plain=0, filled=0)}, reasons)
    assert (uses.key, uses.verdict, uses.reason) == ("uses", "undecided", "No donors.")
