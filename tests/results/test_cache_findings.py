"""What is said of a plan for the KV cache, on results whose numbers are set by hand."""

import json
from math import exp

import numpy as np
import pytest
import xarray as xr

import sinklens as sl
from sinklens.report.head.page import facts_of
from sinklens.report.topics.cache import CACHE
from sinklens.results.findings import audit
from sinklens.results.findings.cache import findings
from sinklens.results.variables import Question

# Each cache's selection, window, windowed heads, added loss and recalled facts of 3.
CACHES = {
    "plain": ("plain", 32, 0, 0.0, 3),
    "plan": ("plan", 32, 3, 0.03, 3),
    "window_32_on_all": ("all", 32, 4, 0.4, 0),
    "plan_without_first": ("no first", 32, 3, 2.0, 0),
    "random_0_on_3": ("random", 32, 3, 0.1, 2),
    "random_1_on_3": ("random", 32, 3, 0.3, 0),
    "random_0_on_2": ("random", 32, 2, 0.05, 3),
    "window_64_on_all": ("all", 64, 4, 0.2, np.nan),
}


def judged(caches, n_windows):
    selection, n_keys, n_windowed, added, n_recalled = map(
        np.array, zip(*caches.values(), strict=True)
    )
    recalled = np.tile(np.clip(n_recalled - np.arange(3)[:, None], 0, 1.0), (n_windows, 1, 1))
    return xr.Dataset(
        {
            "selection": ("condition", selection),
            "n_keys": ("condition", n_keys),
            "n_windowed": ("condition", n_windowed),
            "context_share": ("condition", 1 - n_windowed / 4),
            "cache_share": ("condition", 1 - n_windowed / 4 * (1 - (n_keys + 4) / 256)),
            "loss": (("prompt", "condition"), np.arange(2, 2 + n_windows)[:, None] + added),
            "recall": (("prompt", "condition"), recalled.mean(1), {"interval": "wilson"}),
            "recalled": (("prompt", "fact", "condition"), recalled),
            "distance": (("prompt", "fact"), np.tile([50.0, 120, 200], (n_windows, 1))),
        },
        {"prompt": range(n_windows), "fact": range(3), "condition": list(caches)},
    )


def plan_result(longer=(0.04, 3), **caches):
    """A plan for 2 layers of 2 KV heads. `longer` is its added loss and recall in 1,021 tokens."""
    caches = CACHES | caches
    n_windowed, heads = caches["plan"][2], ("layer", "kv_head")
    importance = np.array([[0.1, 0.2], [0.9, 0.3]])
    result = judged(caches, 4).assign_coords(layer=[0, 1], kv_head=[0, 1])
    result["importance"] = heads, importance
    result["windowed"] = heads, np.array([[0, 1], [3, 2]]) < n_windowed
    result["keys_held"] = "layer", [8192.0, 8192.0]
    if longer:
        long = judged({"plain": CACHES["plain"], "plan": ("plan", 32, n_windowed, *longer)}, 1)
        result = result.merge(long.rename({name: f"long_{name}" for name in long.variables}))
    return result.assign_attrs(
        analysis="cache",
        question=Question.CACHE.value,
        topic="KV cache",
        method_version=1,
        model="by-hand",
        n_layers=2,
        n_heads=4,
        window_tokens=256,
        filler_tokens=0,
        recent_keys=32,
        first_keys=4,
        tolerance=0.05,
        least_recall=0.9,
        context_tokens=8192,
        whole_bytes=8_000_000,
        plan_bytes=8_000_000 - 2_000_000 * n_windowed,
        long_tokens=1021 if longer else 0,
    )


def found(**changes):
    return {finding.key: finding for finding in findings({"cache": plan_result(**changes)})}


def test_a_plan_within_its_tolerance_stands_beside_its_controls():
    plan, cost, recall, longer, without_first = found().values()
    assert (
        plan.verdict == "the first 4 tokens and the last 32, and everything in 1 of its 4 KV heads"
    )
    assert plan.estimate.mean == 0.25 and "2.0 MB in place of 8.0 MB" in plan.note
    assert "untested beyond 1,021 tokens" in plan.note
    assert [cost.verdict, recall.verdict, longer.verdict] == ["yes"] * 3
    rises = [cost.estimate.mean, *(control.estimate.mean for control in cost.controls)]
    assert rises == pytest.approx([exp(0.03) - 1, exp(0.2) - 1, exp(0.4) - 1])
    assert [control.estimate.mean for control in recall.controls] == pytest.approx([1, 1 / 3])
    assert longer.estimate.mean == pytest.approx(exp(0.04) - 1)
    assert without_first.estimate.mean == pytest.approx(exp(2) - 1)
    assert not without_first.is_headline


@pytest.mark.parametrize(
    ("changes", "key", "verdict", "said"),
    [
        # 0.049 nats is a rise of 5.02%.
        ({"plan": ("plan", 32, 3, 0.049, 3)}, "cache_cost", "no", "is over it"),
        ({"plan": ("plan", 32, 3, 0.03, 1)}, "cache_recall", "no", "must keep 90%"),
        ({"plan": ("plan", 32, 3, 0.03, 2)}, "cache_recall", "undecided", "too few facts"),
        ({"plain": ("plain", 32, 0, 0.0, 0)}, "cache_recall", "undecided", "none of the facts"),
        ({"longer": (0.2, 3)}, "cache_longer", "no", "larger --window-tokens"),
        ({"longer": (0.01, 1)}, "cache_longer", "undecided", "1 of 3 facts"),
        ({"longer": None}, "cache_longer", "undecided", "not tested"),
    ],
)
def test_a_plan_that_falls_short_says_so(changes, key, verdict, said):
    finding = found(**changes)[key]
    assert finding.verdict == verdict and said in finding.note


def test_the_bytes_are_no_promise_where_the_longer_test_fails():
    assert "fails at 1,021" in found(longer=(0.2, 3))["cache_plan"].note


def test_with_nothing_to_save_the_answer_stops():
    nothing = {"plan": ("plan", 32, 0, 0.0, 3)}
    (only,) = found(**nothing).values()
    assert "Nothing can be saved" in only.note
    blocks = CACHE.blocks({"cache": plan_result(**nothing)}, None)
    assert [block.title for block in blocks] == [
        "Cost against cache size",
        "Every cache that was tried",
    ]


def test_each_query_head_has_the_page_of_its_kv_head():
    facts = facts_of({"cache": plan_result()})
    rows = {head: said.tables[0].rows[0] for head, said in facts.items()}
    assert len(rows) == 8
    assert [head for head, row in rows.items() if row[1] == "whole"] == [(1, 0), (1, 1)]
    assert rows[1, 2] == [1, "windowed", "0.30", 2]


def test_a_plan_alone_makes_a_report(tmp_path):
    page = sl.write_report(tmp_path / "plan.html", plan_result(longer=None)).read_text()
    for text in ("The KV cache in by-hand", "Recall by depth", "DuoAttentionPress", 'id="head"'):
        assert text in page


def test_the_audit_gives_the_cost_that_remains_in_perplexity():
    windows = {f"first_{n}": [{"kind": "keep_window", "n_keys": 32, "first": n}] for n in (0, 1, 4)}
    ablations = xr.Dataset(
        {"loss": (("prompt", "condition"), [[3, 5, 3.4, 3.1], [2, 4.1, 2.4, 2.1]])},
        {"prompt": [0, 1], "condition": ["plain", *windows]},
        {"sliding_window": 32, "interventions": json.dumps(windows)},
    )
    (kept,) = audit.findings({"sink_ablations": ablations})
    assert kept.verdict == "the first token" and "sinklens run cache" in kept.note
    assert kept.estimate.mean == pytest.approx(exp(0.4) - 1)
    assert kept.controls[0].estimate.mean == pytest.approx(exp(2.05) - 1)
