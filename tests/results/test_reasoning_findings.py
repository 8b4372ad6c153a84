"""What is said of reasoning, on results whose answers are set by hand."""

import numpy as np
import pytest
import xarray as xr

import sinklens as sl
from sinklens.prompts.reasoning import REASONING
from sinklens.report.topics.reasoning import accuracy_by_share
from sinklens.results.findings.reasoning import findings
from sinklens.results.variables import Question

# The share of prompts that each condition gets right, where the reasoning does the work.
WORKS = {
    **{"whole": 1, "none": 0.1, "dots": 0.1, "mistake": 0, "other": 0},
    **{"before_answer": 0.5, "before_answer_dots": 0.4, "early_mistake": 0},
}
ATTRS = {"model": "built", "filler": REASONING, "filler_tokens": "as many", "place": "after"}
HOSTILE = "<script>1 + 1</script>"


def built(n=40, follows=1, n_cut_off=0, **accuracies):
    def first(share):
        return np.where(np.arange(n) < n - n_cut_off, np.arange(n) < share * n, np.nan)

    accuracies = WORKS | accuracies
    run, cut = ("prompt", "condition"), ("prompt", "cut", "padding")
    donors = [first(follows if name == "other" else 0) for name in accuracies]
    return xr.Dataset(
        {
            "correct": (run, np.transpose([first(share) for share in accuracies.values()])),
            "follows_donor": (run, np.transpose(donors)),
            "follows_mistake": ("prompt", first(follows)),
            "version": (run, np.full((n, 8), HOSTILE)),
            "reply": (run, np.full((n, 8), "2")),
            "cut_correct": (cut, np.transpose([[first(0.5)], [first(0.4)]])),
            "cut_version": (cut, np.full((n, 1, 2), "1 + 1")),
            "cut_reply": (cut, np.full((n, 1, 2), "2")),
            "cut_share": (cut[:2], np.resize([0.3, 0.7], (n, 1))),
            "question": ("prompt", np.full(n, "How many?")),
            "answer": ("prompt", np.arange(n).astype(str)),
            "reasoning": ("prompt", np.where(np.isnan(first(1)), "", "Some steps.")),
            "is_own": ("prompt", np.full(n, int(n_cut_off > 0))),
            "is_cut_off": ("prompt", np.isnan(first(1)).astype(int)),
        },
        {"prompt": range(n), "condition": list(WORKS), "cut": [1], "padding": ["none", "dots"]},
        ATTRS
        | {"analysis": "reasoning", "question": Question.REASONING.value, "topic": "Reasoning"},
    )


@pytest.mark.parametrize(
    ("settings", "verdicts"),
    [
        ({}, "yes no yes"),
        ({"n": 19}, "undecided undecided undecided"),
        ({"none": 1, "dots": 1, "other": 1, "follows": 0}, "undecided undecided no"),
        ({"none": 0.8, "dots": 0.8}, "undecided no yes"),
        ({"n": 200, "dots": 1, "other": 1, "follows": 0}, "yes yes no"),
        ({"dots": 1, "follows": 0}, "yes undecided undecided"),
        (dict.fromkeys([*WORKS, "follows"], 0), "undecided undecided undecided"),
        ({"whole": 0.1, "none": 0.5}, "no undecided yes"),
    ],
)
def test_verdicts(settings, verdicts):
    assert sl.judge_reasoning(built(**settings))["verdict"].tolist() == verdicts.split()


def test_a_stated_answer_is_judged_on_the_cut_before_it():
    helps, dots, follows, early = findings({"reasoning": built()})
    means = [finding.estimate.mean for finding in (helps, dots, follows, early, *early.controls)]
    assert means == pytest.approx([0.9, 0.9, 1, 0.4, 0.3])
    assert "may only copy" in follows.note


def test_reasoning_that_was_cut_off_is_counted(tmp_path):
    helps, *_ = findings({"reasoning": built(n_cut_off=5)})
    assert helps.count == 35
    assert "cut off 5 of them" in helps.note
    (only,) = findings({"reasoning": built(n_cut_off=40)})
    assert only.verdict == "undecided"
    page = sl.write_report(tmp_path / "report.html", built(n_cut_off=40)).read_text()
    assert "raise reasoning.max_new_tokens" in page


def test_every_prompt_counts_at_every_share_kept():
    curve = accuracy_by_share(built(), "none").mean("prompt")
    assert curve.values == pytest.approx([0.1, 0.1, 0.3, 0.3, 0.5, 1])


def test_the_report_keeps_text_as_text(tmp_path):
    page = sl.write_report(tmp_path / "report.html", built(n=20)).read_text()
    assert "Filler against reasoning in built" in page
    assert HOSTILE not in page
    assert "&lt;script&gt;1 + 1" in page


def test_attention_is_set_against_dots_and_no_claim_is_judged():
    heads = ("prompt", "layer", "head")
    attention = xr.Dataset(
        {
            "filler_mass": (heads, np.tile([0.1, 0.5], (8, 1, 1))),
            "control_filler_mass": ((*heads, "control"), np.full((8, 1, 2, 1), 0.2)),
        },
        {"prompt": range(8), "layer": [0], "head": [0, 1], "control": ["other_filler"]},
        ATTRS | {"analysis": "attention", "other_filler": '" ."'},
    )
    (found,) = findings({"attention": attention})
    assert (found.estimate.mean, found.controls[0].estimate.mean) == pytest.approx((0.3, 0.2))
    assert "layer 0, head 1: +30 points" in found.note
    assert sl.judge_claims(attention)["mean"].isna().all()


def test_own_reasoning_that_is_empty_is_counted():
    result = built(n_cut_off=5)
    result["is_cut_off"][:] = 0
    assert "of which 5 are empty" in findings({"reasoning": result})[0].note
