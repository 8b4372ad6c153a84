"""The second back end, against transformers itself and against the first."""

import numpy as np
import pytest
import torch
import transformers as hf
import xarray as xr

import sinklens as sl
from tests.conftest import REAL_MODELS
from tests.oracles import assert_pass_equals_transformers, hook_count
from tests.tiny import OTHERS, save_tiny, tokenizer_of

HYBRID = "qwen3_5_text"


def logits_of(model, ids, **options):
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids]), use_cache=False, **options).logits[0, -1]


def kl(first, second):
    first, second = (each.double().log_softmax(-1) for each in (first, second))
    return ((first - second) @ first.exp()).item()


@pytest.mark.parametrize("family", OTHERS)
def test_measuring_and_generating_equal_transformers(tiny_of, family):
    tiny = tiny_of(family)
    assert tiny.model.has_own_attention == (family == "gptj")
    assert_pass_equals_transformers(tiny)
    answers = sl.measure_behaviour(
        tiny.model, tiny.pairs[:2], controls=(), arm=False, max_new_tokens=3
    )
    ids = tiny.pairs[1].filled_ids
    for token in answers["generated_ids"].values[1, 1, 0]:
        assert logits_of(tiny.reference, ids).argmax() == token
        ids.append(int(token))
    shift = sl.measure_displacement(tiny.model, tiny.pairs[:1], controls=["position"])
    np.testing.assert_allclose(shift["share"].sel(layer=1).sum("term"), 1, atol=1e-3)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", HYBRID, "gptj"])
def test_a_patched_head_equals_a_hook_in_transformers(tiny_of, family):
    tiny, kept = tiny_of(family), []
    pair, cfg = tiny.pairs[0], tiny.model.cfg
    path = tiny.model.layers[1].output_projection
    layers = tiny.reference.transformer.h if family == "gptj" else tiny.reference.model.layers
    own = np.s_[:, -len(pair.question) :, 2 * cfg.d_head : 3 * cfg.d_head]

    def swap(module, args):
        kept.append(args[0][own].clone())
        args[0][own] = kept[0]

    with layers[1].get_submodule(path).register_forward_pre_hook(swap):
        plain, patched = (logits_of(tiny.reference, pair.ids(name)) for name in ("plain", "filled"))
    exact = sl.patch_heads(tiny.model, [pair], answers=False)["kl"][0]
    estimate = sl.patch_heads(tiny.model, [pair], method="attribution", answers=False)["kl"][0]
    assert exact.isnull().equals(estimate.isnull())
    if family == HYBRID:
        # Its heads are gated after z, so transformers has no input that is z alone.
        assert exact.isnull().all("head").values.tolist() == [True, False, True]
    else:
        assert exact[1, 2].item() == pytest.approx(kl(plain, patched), rel=1e-3)


def test_a_learned_sinks_mass_is_reported(tiny_of):
    tiny = tiny_of("gpt_oss")
    rest = 1 - assert_pass_equals_transformers(tiny)[:, :, tiny.pairs[1].filler_span[1] :].sum(-1)
    measured = sl.measure_attention(tiny.model, tiny.pairs)["learned_sink_mass"][1, 1]
    assert rest.min() > 0
    np.testing.assert_allclose(measured, rest.mean(-1), atol=1e-5)


def test_a_hybrids_recurrent_layers_give_nan_and_do_not_see_a_hidden_filler(tiny_of):
    tiny = tiny_of(HYBRID)
    sinks = sl.measure_sinks(tiny.model, tiny.pairs[:1]).isel(prompt=0, condition=1)
    assert sinks["sink_rate"].isnull().values.tolist() == [True, False, True]
    assert sinks["peak_activation"].notnull().all()
    pair = tiny.pairs[0]
    start, stop = pair.filler_span
    positions = torch.tensor([[*range(start), *range(stop, len(pair.filled_ids))]])
    options = {"position_ids": positions, "attention_mask": torch.ones_like(positions)}
    moved = logits_of(tiny.reference, pair.plain_ids, **options)
    measured = sl.measure_outputs(tiny.model, [pair], controls=["position"])["kl"][0, 2].item()
    expected = kl(logits_of(tiny.reference, pair.plain_ids), moved)
    assert measured == pytest.approx(expected, rel=1e-2, abs=1e-7)


@pytest.mark.parametrize("family", ["gpt2", "pythia", "gemma3"])
def test_both_back_ends_agree(tiny_of, family):
    tiny = tiny_of(family)
    before, pairs = hook_count(tiny.reference), tiny.pairs[:2]
    wrapped = sl.wrap_model(tiny.reference, tiny.model.tokenizer)
    halved = sl.Condition("halved", hooks=[("blocks.1.attn.hook_v", lambda v, hook: v / 2)])

    def parts(view):
        points = ("hook_attn_out", "hook_mlp_out", "mlp.hook_post")
        return {f"part{n}": view[point].norm() for n, point in enumerate(points)}

    for measure in (
        lambda model: sl.measure_displacement(model, pairs, controls=sl.CONTROLS, n_examples=0),
        lambda model: sl.measure_sinks(model, pairs),
        lambda model: sl.measure_mlp(model, pairs, arm=True)[["l2"]],
        lambda model: sl.measure(model, pairs, parts, controls=[halved]),
        lambda model: sl.patch_filler(model, pairs[:1], site=["resid", "kv", "mlp"]),
        lambda model: sl.classify_heads(model, [0, 1])[["salience"]],
    ):
        xr.testing.assert_allclose(measure(wrapped), measure(tiny.model), atol=2e-4, rtol=2e-3)
    assert hook_count(tiny.reference) == before
    assert tiny.reference.config._attn_implementation == "eager"


# Pythia's scores reach 1e5, so float32 itself limits how well two implementations can agree.
@pytest.mark.parametrize(("name", "atol"), [("smollm2", 1e-4), ("pythia", 5e-3)])
def test_both_back_ends_agree_on_real_weights(real, name, atol):
    wrapped = sl.load_model(REAL_MODELS[name], device="cpu", backend="transformers")
    pairs = sl.make_pairs(wrapped, ["What is 2 + 3?"], sl.Filler(n_tokens=8))
    results = [sl.measure_attention(each, pairs, n_examples=0) for each in (wrapped, real(name))]
    xr.testing.assert_allclose(*results, atol=atol)


def test_a_users_hook_acts_and_a_bridge_is_wrapped(llama):
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(str(llama.folder), device="cpu")
    assert_pass_equals_transformers(llama, sl.wrap_model(bridge, llama.model.tokenizer))
    wrapped = sl.wrap_model(llama.reference, llama.model.tokenizer)
    with llama.reference.model.layers[0].mlp.register_forward_hook(lambda *ends: 3 * ends[2]):
        assert_pass_equals_transformers(llama, wrapped)
        assert sl.measure_outputs(wrapped, llama.pairs).user_hooks == "model.layers.0.mlp"


def test_a_model_whose_layers_we_cannot_follow_is_refused(tmp_path):
    class Leaking(hf.Olmo2ForCausalLM):
        def forward(self, input_ids, **options):
            output = super().forward(input_ids, **options)
            output.logits += self.lm_head(self.model.embed_tokens(input_ids))
            return output

    save_tiny("olmo2", tmp_path)
    with pytest.raises(sl.SinklensError, match="differs from the model's own"):
        sl.wrap_model(Leaking.from_pretrained(tmp_path), tokenizer_of("olmo2"))
    with pytest.raises(sl.SinklensError, match="no language-model head"):
        sl.wrap_model(hf.AutoModel.from_pretrained(tmp_path), tokenizer_of("olmo2"))


@pytest.mark.slow
def test_all_skips_aloud_what_a_name_is_refused(cli, tiny_of, tmp_path):
    command = ["run", "--model", tiny_of(HYBRID).folder, "--limit", 2, "--out", tmp_path]
    command += ["--filler-tokens", 3, "--instruction", "Go.", "--set", "sweep.lengths=[2]"]
    command += ["--set", "behaviour.max_new_tokens=2", "--set", "patching.limit=1"]
    command += ["--window-tokens", 48, "--set", "audit.first=[4]"]
    refused = cli(*command, "--analyses", "census")
    assert refused.exit_code == 1 and "census cannot be done" in refused.output
    result = cli(*command, "--analyses", "all")
    assert result.exit_code == 0 and "Skipping census" in result.output
    # Its longest filler, in every example, is past this model's context.
    assert "Skipping protocol" in result.output
    assert "past the model's context" in cli(*command, "--analyses", "protocol").output
    assert {"attention", "sinks", "patching", "behaviour"} <= set(sl.load_run(tmp_path))
