"""Tables and findings that must say no more, and no less, than their data."""

import pytest

import sinklens as sl
from sinklens.report.blocks import Options, Table
from sinklens.report.head.page import facts_of
from sinklens.report.sections import by_analysis, findings_in
from sinklens.report.topics.head_patching import HEAD_PATCHING
from sinklens.report.topics.lens import LENS
from tests.conftest import QUESTIONS
from tests.report import patching_results as patched


def lens_results(model, with_texts=True, filler=None, **layout):
    prompts = [*QUESTIONS, sl.Prompt("What is 1 + 1?", "2")]
    pairs = sl.make_pairs(model, prompts, filler or sl.Filler(" .", 3), **layout)
    texts = [sl.measure_sinks(model, pairs)] if with_texts else []
    return by_analysis([sl.measure_lens(model, pairs), *texts])


@pytest.mark.parametrize(
    ("options", "tables", "n_linked", "why"),
    [
        ({}, ["every prompt"], 4, "stands before the question"),
        ({"with_texts": False}, ["prompts 0, 1 and 2"], 3, "stands before the question"),
        ({"place": "after"}, ["prompt 0", "prompt 1", "prompt 2"], 3, "neither decoded nor"),
        (
            {"filler": sl.Filler(kind="question", n_tokens=4)},
            ["prompt 0", "prompt 1", "prompt 2"],
            3,
            "neither decoded nor",
        ),
    ],
)
def test_the_lens_says_of_which_prompts_it_is_and_tests_no_computation(
    llama, options, tables, n_linked, why
):
    results = lens_results(llama.model, **options)
    titles = [block.title for block in LENS.blocks(results, Options()) if isinstance(block, Table)]
    assert [title.partition(" hold in ")[2] for title in titles] == tables
    part_of = LENS.prompt_parts(results)
    assert sum("#logit-lens" in part_of(prompt).markup for prompt in range(4)) == n_linked
    first = next(finding for finding in findings_in(results) if finding.evidence == "logit-lens")
    assert first.verdict == "not tested" and why in first.remark


def test_an_exact_patch_comes_before_the_estimate_on_every_page():
    ranks = {"ranked_layer": ("rank", [2, 0]), "ranked_head": ("rank", [1, 0])}
    estimated = patched.heads_result(method="attribution")
    results = by_analysis([estimated, patched.top_heads_result().assign(ranks)])
    assert "by number of heads" in HEAD_PATCHING.blocks(results, Options())[1].title
    facts = facts_of(results)
    exact, estimate = facts[2, 1].tables
    assert exact.rows[0][1].numbers[0] == pytest.approx(0.3) and "(estimate)" in estimate.rows[0][0]
    assert len(facts[0, 0].tables) == 1
