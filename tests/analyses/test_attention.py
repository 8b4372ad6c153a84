import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon

import sinklens as sl
from sinklens.analyses.attention import js_divergence
from sinklens.models.model import window_of
from sinklens.results.controls import by_condition
from sinklens.results.profile import first_layer
from tests.conftest import QUESTIONS
from tests.oracles import transformers_run


def test_every_statistic_equals_one_from_transformers(tiny):
    result = sl.measure_attention(tiny.model, tiny.pairs, controls=sl.CONTROLS)
    for index, pair in enumerate(tiny.pairs):
        start, stop = pair.filler_span
        plain = transformers_run(tiny.reference, pair.plain_ids).patterns[:, :, start:].double()
        first = result.first_token_mass[index].sel(condition="plain")
        np.testing.assert_allclose(first, plain[..., 0].mean(-1), atol=1e-5)
        for condition in ("filled", *sl.CONTROLS):
            hidden = pair.filler_span if condition == "position" else None
            run = transformers_run(tiny.reference, pair.ids(condition), hidden)
            pattern = run.patterns[:, :, stop:].double().numpy()
            rest = np.delete(pattern, np.s_[start:stop], axis=-1)
            with np.errstate(invalid="ignore"):
                distance = np.nan_to_num(jensenshannon(plain, rest, base=2, axis=-1))
            expected = {
                "filler_mass": pattern[..., start:stop].sum(-1),
                "first_token_mass": pattern[..., 0],
                "js_divergence": distance**2,
            }
            cell = result.sel(prompt=index, condition="filled")
            for name, values in expected.items():
                actual = cell[name]
                if condition != "filled":
                    actual = cell[f"control_{name}"].sel(control=condition)
                np.testing.assert_allclose(actual, values.mean(-1), atol=1e-5)


def test_the_profile_averages_over_later_queries(tiny):
    result, pair = sl.measure_attention(tiny.model, tiny.pairs), tiny.pairs[0]
    for condition in ("plain", "filled"):
        patterns = transformers_run(tiny.reference, pair.ids(condition)).patterns
        last = patterns.shape[-1] - 1
        expected = torch.stack([patterns[:, :, j + 1 :, j].mean(-1) for j in range(last)], -1)
        profile = result.profile.sel(example=0, condition=condition)
        np.testing.assert_allclose(profile[..., :last], expected, atol=1e-5)
        assert profile[..., last:].isnull().all()


def readings_by_hand(pair, pattern, n_filler, window):
    """A layer's attention at the edges, on the token before the filler alone, and its spread."""
    start, n_plain, n_own = len(pair.prefix), len(pair.plain_ids), len(pair.fillers["filled"])

    def moved(position, by):
        return position + by * (position >= start)

    weights = {}
    for key in range(1, n_plain):
        queries = [
            moved(query, n_filler)
            for query in range(max(start, key + 1), n_plain)
            if moved(query, n_own) - moved(key, n_own) < (window or np.inf)
        ]
        if queries:
            weights[key] = pattern[:, queries, moved(key, n_filler)].double().numpy()
    mass = {key: own.sum(-1) / len(pair.question) for key, own in weights.items()}
    edges = [mass[key] for key in range(start - 1, start + 3) if key in mass]
    profile = np.array([weights[key].mean(-1) for key in pair.asked if key in weights])
    spread = (profile / profile.sum(0)).std(0) if len(profile) >= 4 else np.nan
    return sum(edges) if edges else np.nan, mass.get(start - 1, np.nan), spread


def assert_readings_equal_transformers(tiny, pair, controls):
    result = sl.measure_attention(tiny.model, [pair], controls=controls).isel(prompt=0)
    layers = result["filler_mass"].dropna("layer")["layer"].values
    by_run = {}
    for run in ("plain", "filled", *controls):
        mask = torch.ones(1, len(pair.ids(run)), dtype=torch.long)
        if run == "position":
            mask[:, slice(*pair.filler_span)] = 0
        inputs = {"attention_mask": mask, "position_ids": torch.arange(mask.shape[1])[None]}
        with torch.no_grad():
            patterns = tiny.reference(
                torch.tensor([pair.ids(run)]), **inputs, output_attentions=True, use_cache=False
            ).attentions
        patterns = [pattern[0] for pattern in patterns if pattern is not None]
        for layer, pattern in zip(layers, patterns, strict=True):
            window = window_of(tiny.model, int(layer))
            by_run[run, layer] = readings_by_hand(pair, pattern, len(pair.fillers[run]), window)
    for (run, layer), (edges, before, spread) in by_run.items():
        plain_edges, plain_before, plain_spread = by_run["plain", layer]
        expected = {"edge_mass": edges}
        if run != "plain":
            expected["edge_change"] = edges - plain_edges
            expected["edge_change_before"] = before - plain_before
            expected["spread_log_ratio"] = np.log2(spread / plain_spread)
        for name, values in expected.items():
            actual = by_condition(result, name).sel(condition=run, layer=layer)
            np.testing.assert_allclose(actual, values, atol=1e-3 if "log" in name else 1e-5)
    return result


@pytest.mark.parametrize("family", ["gpt2", "pythia", "gemma3", "gpt_oss"])
def test_the_readings_of_the_profile_equal_transformers(tiny_of, family):
    tiny = tiny_of(family)
    result = assert_readings_equal_transformers(tiny, tiny.pairs[1], ["position", "prose"])
    assert result["edge_change_before"].notnull().all()
    assert result["spread_log_ratio"].notnull().all()


def test_a_hybrids_readings_start_at_its_first_attention_layer(tiny_of):
    hybrid = tiny_of("qwen3_5_text")
    result = assert_readings_equal_transformers(hybrid, hybrid.pairs[1], []).expand_dims("prompt")
    assert first_layer(result) == 1 and first_layer(result.sel(layer=[1, 2])) is None
    assert result["edge_change"].sel(layer=0).isnull().all()
    table = sl.judge_claims(result)
    assert table["mean"][table["is_reading"]].notnull().all() and table["note"][0].endswith("of 4.")


@pytest.mark.parametrize(
    ("family", "question", "options", "unmeasured"),
    [
        ("gpt2", QUESTIONS[1], {"place": "before"}, ["edge_change_before"]),
        ("gpt2", QUESTIONS[1], {"place": "before", "bos": False}, ["edge_change_before"]),
        ("gpt2", QUESTIONS[1], {"template": "{question}{filler}:"}, []),
        ("gpt2", "7?", {"instruction": "Solve it."}, ["spread_log_ratio"]),
        # The filler is longer than the first layer's window.
        ("gemma3", QUESTIONS[1], {"filler": sl.Filler(" /", 30)}, ["edge_change_before"]),
    ],
)
def test_the_readings_leave_out_what_would_mislead(tiny_of, family, question, options, unmeasured):
    tiny = tiny_of(family)
    (pair,) = sl.make_pairs(tiny.model, [question], **{"filler": sl.Filler(" /", 5)} | options)
    first = assert_readings_equal_transformers(tiny, pair, ["position"]).sel(layer=0)
    names = ["edge_change", "edge_change_before", "spread_log_ratio"]
    assert [name for name in names if first[name].isnull().all()] == unmeasured


def test_the_readings_of_a_pattern_built_by_hand(llama):
    """All keys get 1/1000, and the question's first more. The filler halves that excess."""
    pair = llama.pairs[1]
    start, stop = pair.filler_span

    def build(pattern, hook):
        is_filled = pattern.shape[-1] == len(pair.filled_ids)
        built = torch.full_like(pattern, 0.001)
        built[..., 0] = 0.5 if is_filled else 0.1
        built[..., stop if is_filled else start] += 0.05 if is_filled else 0.1
        return built.tril()

    with llama.model.hooks([("blocks.0.attn.hook_pattern", build)]):
        result = sl.measure_attention(llama.model, [pair], layers=0)
    n_queries, n_keys = len(pair.question), len(pair.asked)
    assert pair.asked.start == start and pair.asked.stop < len(pair.plain_ids)
    np.testing.assert_allclose(result["edge_change"], -0.05 * (1 - 1 / n_queries), atol=1e-6)
    np.testing.assert_allclose(result["edge_change_before"], 0, atol=1e-6)
    ratio = 0.5 * (0.1 + 0.001 * n_keys) / (0.05 + 0.001 * n_keys)
    np.testing.assert_allclose(result["spread_log_ratio"], np.log2(ratio), atol=1e-5)


def test_uniform_attention_has_the_uniform_filler_mass(tiny):
    def flatten(scores, hook):
        return scores.masked_fill(scores.isfinite(), 0)

    with tiny.model.hooks([(lambda name: name.endswith("attn_scores"), flatten)]):
        result = sl.measure_attention(tiny.model, tiny.pairs)
    assert abs(result.filler_mass - result.uniform_filler_mass).max() < 1e-6


def test_views_fold_the_filler_and_keep_rows_whole(llama):
    result, pair = sl.measure_attention(llama.model, llama.pairs), llama.pairs[0]
    start, stop = pair.filler_span
    pattern = transformers_run(llama.reference, pair.filled_ids).patterns
    first = result.sel(condition="filled", view_example=0).isel(prompt=0)
    n_columns = int((first.view_token != "").sum())
    view = first.view_pattern.values[..., :n_columns, :n_columns]
    assert first.view_token[start + 1] == " [5 filler tokens]"
    np.testing.assert_allclose(view.sum(-1), 1, atol=1e-5)
    folded = pattern[:, :, stop:, start + 1 : stop - 1].sum(-1)
    np.testing.assert_allclose(view[:, :, start + 3 :, start + 1], folded, atol=1e-5)


def test_divergence_survives_a_head_that_sees_only_filler(llama):
    pair = llama.pairs[0]

    def absorb(scores, hook):
        if scores.shape[-1] == len(pair.filled_ids):
            scores[..., slice(*pair.filler_span)] += 500

    before = sl.measure_attention(llama.model, [pair], layers=0)
    with llama.model.hooks([("blocks.0.attn.hook_attn_scores", absorb)]):
        after = sl.measure_attention(llama.model, [pair], layers=0)
    np.testing.assert_allclose(after.filler_mass, 1, atol=1e-6)
    np.testing.assert_allclose(after.js_divergence, before.js_divergence, atol=1e-6)


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), max_size=8))
def test_divergence_is_symmetric_and_within_one_bit(counts):
    first, second = torch.tensor([(1, 0), (0, 1), *counts]).T.float()
    first, second = first / first.sum(), second / second.sum()
    assert 0 < js_divergence(first, second) <= 1 + 1e-6
    assert js_divergence(first, second) == js_divergence(second, first)
    assert js_divergence(first, first) == 0
