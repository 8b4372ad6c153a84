"""Head scores, the lens, tracing and transplants, against whole hooked passes."""

import numpy as np
import pytest
import torch
import xarray as xr

import sinklens as sl
from sinklens.analyses.head_scores import _repeated
from sinklens.results.head_kinds import KINDS, effects_by_kind
from sinklens.results.storage import from_bytes, join_prompts, some_prompts, to_bytes
from tests.conftest import QUESTIONS
from tests.oracles import transformers_run


@torch.no_grad()
def cached(model, ids, hooks=()):
    with model.hooks(list(hooks)):
        logits, cache = model.run_with_cache(torch.tensor([ids]))
    return logits[0, -1].double().log_softmax(-1), cache


def test_head_scores_equal_transformers(llama):
    scores = sl.score_heads(llama.model, llama.pairs[:1], n_sequences=1)
    ids = _repeated(llama.model, 1, 0)[0].plain_ids
    assert ids[1:51] == ids[51:]
    patterns, queries = transformers_run(llama.reference, ids).patterns, torch.arange(51, 101)
    for name, back in (("previous_token", 1), ("duplicate_token", 50), ("induction", 49)):
        np.testing.assert_allclose(
            scores[name], patterns[..., queries, queries - back].mean(-1), atol=1e-5
        )
    pair = llama.pairs[0]
    rows = transformers_run(llama.reference, pair.plain_ids).patterns[:, :, len(pair.prefix) :]
    keys = torch.arange(rows.shape[-1])
    expected = {
        "entropy": -torch.xlogy(rows, rows).sum(-1),
        "distance": keys[len(pair.prefix) :] - rows @ keys.float(),
        "self_attention": rows[..., len(pair.prefix) :].diagonal(0, -2, -1),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(scores[name], values.mean(-1), atol=1e-4)


def test_gpt2_has_the_heads_that_wang_et_al_name(real):
    scores = sl.score_heads(
        real("gpt2"), sl.make_pairs(real("gpt2"), ["Why?"]), range(8), n_sequences=3
    )
    assert scores["previous_token"][4, 11] > 0.95 and scores["duplicate_token"][3, 0] > 0.55
    assert all(scores["induction"][head] > 0.85 for head in [(5, 5), (6, 9), (5, 1), (7, 10)])


def test_one_repeated_token_makes_no_sink_in_a_rotary_model(real):
    """Gu et al.: every position then has the same state."""
    model = real("smollm2")
    pairs = sl.make_pairs(
        model, [" the" * 64], sl.Filler(n_tokens=0), template="{filler}{question}", bos=False
    )
    with pytest.warns(sl.SinklensWarning, match="no new sinks"):
        trace = sl.trace_sinks(model, pairs)
    assert trace["first_token_cosine"].min() > 0.9999 and trace["sink_rate"][..., 0].max() == 0


def test_a_kind_of_head_is_set_against_its_own_layers():
    effect = xr.DataArray(
        np.arange(3)[:, None] + np.zeros((1, 3, 20)), dims=("prompt", "layer", "head")
    )
    effect[0, :, 0] += 5
    scores = xr.Dataset({name: xr.zeros_like(effect[0]).rename(name) for name in KINDS})
    scores["induction"][:, 0] = scores["previous_token"][2, :] = 1
    table = effects_by_kind(scores, effect).set_index("kind")
    assert table["p_value"]["induction"] < 0.005 and table["p_value"]["previous_token"] == 1
    assert table.loc["induction", ["effect", "mean"]].tolist() == pytest.approx([6, 1.25], abs=0.06)


@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
def test_the_lens_equals_the_models_own_end(tiny_of, family):
    model = tiny_of(family).model
    _, pair, _ = pairs = sl.make_pairs(model, QUESTIONS, template="{filler}{question}\n")
    lens = sl.measure_lens(model, pairs).sel(prompt=1, example=1, condition="filled")
    final, cache = cached(model, pair.filled_ids)
    with torch.no_grad():
        outputs = torch.cat([cache["resid_post", layer] for layer in range(3)])
        read = model.unembed(model.ln_final(outputs)).double().log_softmax(-1)
    last = read[:, -1]
    np.testing.assert_allclose(lens["entropy"], -(last * last.exp()).sum(-1), atol=1e-4)
    np.testing.assert_allclose(lens["kl_from_final"], (final - last) @ final.exp(), atol=1e-4)
    ranks = last.argsort(descending=True).argsort()[
        :, model.tokenizer.encode(pair.prompt.answer)[0]
    ]
    assert lens["answer_rank"].values.tolist() == ranks.tolist()
    at_end = read[:, pair.filler_span[1] - 1].max(-1).values.exp()
    np.testing.assert_allclose(lens["filler_probability"][-1, :, 0], at_end, atol=1e-5)


def test_the_lens_ranks_the_answer_as_it_would_follow_the_prompt(real):
    model, prompt = real("gpt2"), sl.Prompt("The capital of France", "Paris")
    pairs = sl.make_pairs(model, [prompt], sl.Filler(n_tokens=1), template="{filler}{question} is")
    final, _ = cached(model, pairs[0].plain_ids)
    rank = sl.measure_lens(model, pairs, [11])["answer_rank"][0, 0].item()
    spaced, bare = ((final > final[model.to_single_token(x)]).sum() for x in (" Paris", "Paris"))
    assert rank == spaced != bare


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "olmo2"])
def test_a_traced_change_is_wholly_accounted_for(tiny_of, family, monkeypatch):
    """Random models have no sinks, so the second question token is taken for one."""
    monkeypatch.setattr("sinklens.analyses.trace.survey.Survey.new_sinks", lambda *_: [(1, 2)])
    tiny = tiny_of(family)
    trace = sl.trace_sinks(tiny.model, tiny.pairs)
    if family != "gpt2":
        np.testing.assert_allclose(trace["neurons_share"] + trace["heads_share"], 1, atol=1e-3)
    streamed = sl.load_model(tiny.folder, on_demand=family != "olmo2")
    xr.testing.assert_allclose(sl.trace_sinks(streamed, tiny.pairs), trace, atol=1e-4)
    parts = [from_bytes(to_bytes(some_prompts(trace, rows))) for rows in (slice(1), slice(1, 3))]
    xr.testing.assert_equal(join_prompts(parts), trace)


def test_smollm2s_new_sink_equals_hand_written_hooks(real, tmp_path):
    model = real("smollm2")
    pairs = sl.make_pairs(model, sl.read_prompts()[:4])
    trace = sl.trace_sinks(model, pairs)
    listed = sl.list_new_sinks(sl.measure_sinks(model, pairs))
    assert trace["prompt_index"].values.tolist() == listed["prompt"].tolist() != []
    sink = trace.isel(sink=0)
    pair, at, layer = (
        pairs[int(sink["prompt_index"])],
        int(sink["position"]),
        int(sink["sink_layer"]),
    )
    (plain, before), (_, after) = (cached(model, ids) for ids in (pair.plain_ids, pair.filled_ids))

    def change(name, layer):
        return after[name, layer][0, at] - before[name, layer][0, at - 55]

    moved, hooks = change("resid_post", layer), []
    for own, neuron, share in zip(
        *(sink[x].values for x in ("neuron_layer", "neuron", "contribution")), strict=True
    ):
        written = change("post", own)[neuron] * model.blocks[own].mlp.W_out[neuron].detach()
        assert share == pytest.approx((written @ moved / moved.square().sum()).item(), abs=1e-3)

        def restore(post, hook, neuron=neuron):
            post[0, at, neuron] = before[hook.name][0, at - 55, neuron]

        hooks.append((f"blocks.{own}.mlp.hook_post", restore))
    patched, cache = cached(model, pair.filled_ids, hooks)
    assert sink["norm_patched"] == pytest.approx(
        cache["resid_post", layer][0, at].norm().item(), rel=1e-2
    )
    assert sink["kl_patched"] == pytest.approx(((plain - patched) @ plain.exp()).item(), rel=1e-2)
    assert sink["norm_patched"] < sink["norm"] / 2 < sink["norm_random"]
    assert "neurons that make new sinks" in sl.write_report(tmp_path / "r.html", trace).read_text()


def test_a_transplant_equals_hand_written_hooks(llama):
    pairs = sl.make_pairs(
        llama.model, [p.prompt for p in llama.pairs], sl.Filler(n_tokens=5), place="after"
    )
    result = sl.patch_filler(llama.model, pairs, "transplant", "kv", layers=[1], answers=False)
    (source, donor), (own, _) = (cached(llama.model, pair.filled_ids) for pair in pairs[:2])

    def swap(heads, hook):
        heads[:, slice(*pairs[1].filler_span)] = donor[hook.name][:, slice(*pairs[0].filler_span)]

    patched, _ = cached(
        llama.model, pairs[1].filled_ids, [(f"blocks.1.attn.hook_{x}", swap) for x in "kv"]
    )
    for name, first in (("kl", source), ("kl_from_destination", own)):
        assert result[name][1].item() == pytest.approx(
            ((first - patched) @ first.exp()).item(), rel=1e-3
        )
    with pytest.warns(sl.SinklensWarning, match="transplant changes nothing"):
        sl.patch_filler(llama.model, llama.pairs[:2], "transplant", "kv", layers=[1])
