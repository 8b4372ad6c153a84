import numpy as np
import pytest
import torch
import xarray as xr

import sinklens as sl
from sinklens.engine import sizing


@torch.no_grad()
def cache_of(model, ids):
    cache = model.run_with_cache(torch.tensor([ids]))[1]
    names = ("pattern", "resid_post", "v", "pre")
    return {(name, layer): cache[name, layer][0] for name in names for layer in range(3)}


def test_sink_statistics_equal_their_definitions(tiny):
    model = tiny.model
    (pair,) = sl.make_pairs(model, sl.read_prompts()[:1], sl.Filler(n_tokens=9))
    result = sl.measure_sinks(model, [pair]).sel(prompt=0, condition="filled")
    cache, (start, stop) = cache_of(model, pair.filled_ids), pair.filler_span
    assert len(pair.filled_ids) > 64
    for layer in range(3):
        pattern, sizes = cache["pattern", layer], cache["resid_post", layer].abs()
        values = cache["v", layer].repeat_interleave(4 // cache["v", layer].shape[1], 1)
        carried = torch.einsum("hqk,khd,hdm->hqkm", pattern, values, model.W_O[layer].detach())
        shares = carried.norm(dim=-1) / carried.norm(dim=-1).sum(-1, keepdim=True)
        norms = values.norm(dim=-1)
        # In a sliding layer, only the first few of these queries can see the first token.
        on_first = pattern[:, stop : stop + 64, 0]
        score = on_first.sum(-1) / (on_first > 0).sum(-1).clamp(min=1)
        expected = {
            "sink_score": score,
            "sink_rate": (score > 0.3).float().mean(),
            "peak_activation": sizes.max(),
            "peak_position": sizes.amax(1).argmax(),
            "peak_dimension": sizes.amax(0).argmax(),
            "first_token_value_drain": norms[0] / norms[1:].mean(0),
            "filler_value_drain": norms[start:stop].mean(0)
            / torch.cat([norms[:start], norms[stop:]]).mean(0),
            "first_token_weighted_mass": shares[:, stop:, 0].mean(-1),
            "filler_weighted_mass": shares[:, stop:, start:stop].sum(-1).mean(-1),
        }
        for name, value in expected.items():
            np.testing.assert_allclose(result[name][layer], value, 1e-4, 1e-6, err_msg=name)


def test_gpt2_has_its_published_massive_activation(real):
    result = sl.measure_sinks(real("gpt2"), sl.make_pairs(real("gpt2"))[:2], range(2, 10))
    assert (result.peak_dimension == 447).all() and (result.peak_position == 0).all()
    assert ((result.peak_activation > 2400) & (result.peak_activation < 3100)).all()
    assert (result.n_massive >= 1).all()


def test_a_planted_new_sink_is_listed_and_an_old_one_is_not(llama):
    model, pair = llama.model, llama.pairs[1]
    n = len(pair.question)

    def inflate(residual, hook):
        residual[0, -n + 5] *= 20
        if residual.shape[1] == len(pair.filled_ids):
            residual[0, -n + 2] *= 20

    with model.hooks([("blocks.2.hook_resid_post", inflate)]):
        result = sl.measure_sinks(model, [pair])
        cache = cache_of(model, pair.filled_ids)
    (found,) = sl.list_new_sinks(result).to_dict("records")
    assert (found["prompt"], found["condition"], found["index"], found["layer"]) == (
        1,
        "filled",
        2,
        2,
    )
    assert found["token"] == model.tokenizer.decode(pair.question[2])
    assert found["norm"] == pytest.approx(cache["resid_post", 2][-n + 2].norm().item(), 1e-4)
    attention = max(cache["pattern", layer][:, -n + 3 :, -n + 2].mean() for layer in range(3))
    assert found["attention"] == pytest.approx(attention.item(), 1e-4)


@pytest.mark.parametrize("scope", ["question", "all"])
def test_mlp_statistics_equal_their_definitions(tiny, scope):
    model, pair = tiny.model, tiny.pairs[0]
    result = sl.measure_mlp(model, tiny.pairs, scope=scope, arm=True).sel(prompt=0, layer=1)
    function = model.blocks[1].mlp.act_fn

    def sizes(ids):
        activations = function(cache_of(model, ids)["pre", 1]).abs().double().numpy()
        return activations[-len(pair.question) * (scope == "question") :].ravel()

    runs = {"plain": sizes(pair.plain_ids), "filled": sizes(pair.filled_ids)}
    with sl.arm(model):
        runs["arm"] = sizes(pair.plain_ids)
    for condition, x in runs.items():
        cell = result.sel(condition=condition)
        assert cell.near_zero == pytest.approx((x < np.median(runs["plain"])).mean(), abs=2e-3)
        gini = np.abs(x[:, None] - x).mean() / (2 * x.mean())
        expected = [x.mean(), np.sqrt((x**2).mean()), gini]
        np.testing.assert_allclose([cell.l1, cell.l2, cell.gini], expected, 1e-4)
        assert cell.histogram.sel(size=slice(0.1)).sum() == pytest.approx(
            (x < 0.1).mean(), abs=2e-3
        )


def test_pythias_first_mlp_changes_only_if_the_filler_is_counted(real):
    pairs = sl.make_pairs(real("pythia"))[:6]
    question, everything = (
        sl.measure_mlp(real("pythia"), pairs, 0, scope=s) for s in ("question", "all")
    )
    plain, filled = (question.sel(condition=name, drop=True) for name in ("plain", "filled"))
    xr.testing.assert_equal(plain, filled)
    assert (abs(everything.l1.diff("condition")) > 1e-3).all()
    assert sl.judge_claims(question).verdict[2] == "does not apply"


@pytest.mark.parametrize("measure", [sl.measure_sinks, sl.measure_mlp, sl.measure_outputs])
def test_sharing_and_pieces_change_nothing(llama, monkeypatch, measure):
    pairs = sl.make_pairs(llama.model, sl.read_prompts()[:3], sl.Filler(n_tokens=20))
    with llama.model.hooks([("hook_embed", lambda activation, hook: activation)]):
        whole = measure(llama.model, pairs, controls=sl.CONTROLS)
    monkeypatch.setattr(sizing, "_PATTERN_ENTRIES", 1)
    xr.testing.assert_allclose(measure(llama.model, pairs, controls=sl.CONTROLS), whole, atol=1e-3)
