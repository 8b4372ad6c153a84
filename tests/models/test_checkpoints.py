"""Checkpoints as people have them."""

import json
import re
import shutil
from functools import partial

import pytest
import torch
import xarray as xr
from safetensors.torch import load_file, save_file

import sinklens as sl
from sinklens.models.checkpoints.checkpoint import Checkpoint
from tests.families import save_released
from tests.tiny import save_tiny

TOKENS = torch.arange(3, 40)[None]
WAYS = {"resident": {}, "streamed": {"on_demand": True}, "wrapped": {"backend": "transformers"}}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def assert_loads_as(folder, reference, **options):
    model = sl.load_model(folder, device="cpu", **options)
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS), reference(TOKENS).logits, atol=1e-4, rtol=1e-4)
    return model


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_prefixes_and_a_tied_head_alone_load(tmp_path, family):
    reference = save_tiny(family, tmp_path, tie_word_embeddings=True)
    tensors = load_file(weights := tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file({f"module._orig_mod.{key}": each for key, each in tensors.items()}, weights)
    assert_loads_as(tmp_path, reference)


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_a_model_without_its_head_says_so(tiny_of, tmp_path, family):
    tiny_of(family).reference.model.save_pretrained(tmp_path)
    with pytest.raises(sl.SinklensError, match="without its language-model head"):
        sl.load_model(tmp_path)


def rewritten(source, folder, change):
    """A copy of a checkpoint, with the tensors that `change` makes of its own."""
    weights = shutil.copytree(source, folder, dirs_exist_ok=True) / "model.safetensors"
    save_file(change(load_file(source / weights.name)), weights)
    return folder


def assert_refused(folder, message, **options):
    with pytest.raises(sl.SinklensError, match=message):
        sl.load_model(folder, device="cpu", **options)(TOKENS)


@pytest.mark.parametrize(
    ("family", "way"), [*(("llama", way) for way in WAYS), ("mixtral", "wrapped")]
)
@pytest.mark.parametrize(
    "name",
    [
        "layers.0.self_attn.q_proj.bias",
        "layers.3.input_layernorm.weight",
        "layers.1.self_attn.learned_key",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_the_config_does_not_call_for_is_named(tiny_of, tmp_path, family, way, name):
    extra = {f"model.{name}": torch.ones(32)}
    rewritten(tiny_of(family).folder, tmp_path, lambda tensors: tensors | extra)
    with pytest.raises(sl.SinklensError, match=f"does not call for: '{name}'"):
        sl.load_model(tmp_path, **WAYS[way])


@every_way
def test_a_tensor_that_the_index_omits_or_that_is_stored_twice_is_named(llama, tmp_path, way):
    save_tiny("llama", tmp_path / "shards", shard_size="100KB")
    shard = min((tmp_path / "shards").glob("*.safetensors"))
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    save_file(tensors | {"lm_head.bias": torch.ones(520)}, shard)
    assert_refused(shard.parent, "does not call for: 'lm_head.bias'", **way)
    second = {"module.model.norm.weight": torch.ones(32)}
    twice = rewritten(llama.folder, tmp_path / "twice", lambda tensors: tensors | second)
    assert_refused(twice, "one weight twice.*'module.model.norm.weight'", **way)


@pytest.mark.parametrize(
    ("name", "unused"),
    [
        ("Llama", ["model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight"]),
        ("GPT-2", ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"]),
        ("GPT-J", ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"]),
        ("GPT-Neo", ["transformer.h.0.attn.attention.masked_bias"]),
        ("CodeGen", ["transformer.h.0.attn.causal_mask"]),
        ("XGLM", ["model.embed_positions.weights"]),
        ("Qwen3.5", ["mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight"]),
        ("DeepSeek-V3", ["model.layers.3.eh_proj.weight", "model.layers.3.enorm.weight"]),
        ("Gemma 4", ["model.language_model.layers.3.self_attn.k_proj.weight"]),
    ],
)
def test_what_released_checkpoints_hold_besides_their_weights_is_passed_over(
    tmp_path, name, unused
):
    reference = save_released(name, tmp_path / "plain")
    extra = {key: torch.ones(4) for key in unused}
    folder = rewritten(tmp_path / "plain", tmp_path / "more", lambda tensors: tensors | extra)
    assert_loads_as(folder, reference)


@every_way
def test_an_old_file_beside_newer_shards_is_refused(llama, tmp_path, way):
    save_tiny("llama", tmp_path, seed=1, shard_size="100KB")
    shutil.copy(llama.folder / "model.safetensors", tmp_path)
    assert_refused(tmp_path, "in model.safetensors and in model.safetensors.index.json", **way)
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    assert_loads_as(tmp_path, llama.reference, **way)


def test_two_formats_load_only_if_they_hold_one_model(llama, tmp_path):
    pickled = shutil.copytree(llama.folder, tmp_path / "model") / "pytorch_model.bin"
    tensors = llama.reference.state_dict()
    torch.save({key: tensor.half() for key, tensor in tensors.items()}, pickled)
    assert_loads_as(pickled.parent, llama.reference)
    pickled.write_text("version https://git-lfs.github.com/spec/v1")
    assert_loads_as(pickled.parent, llama.reference)
    torch.save(tensors | {"model.norm.weight": torch.ones(32)}, pickled)
    assert_refused(pickled.parent, "in model.safetensors and in pytorch_model.bin")


@every_way
def test_what_a_training_script_saves_loads(llama, tmp_path, way):
    def as_trained(key):
        wrappers = r"\1_fsdp_wrapped_module._checkpoint_wrapped_module."
        return "model._fsdp_wrapped_module." + re.sub(r"(layers\.\d\.)", wrappers, key)

    tensors = {as_trained(key): tensor for key, tensor in llama.reference.state_dict().items()}
    rewritten(llama.folder, tmp_path, lambda _: tensors)
    assert_loads_as(tmp_path, llama.reference, **way)
    (tmp_path / "model.safetensors").unlink()
    training = {"step": 7, "optimizer": {"state": {}}}
    torch.save(training | {"model": llama.reference.state_dict()}, tmp_path / "pytorch_model.bin")
    assert_loads_as(tmp_path, llama.reference, **way)
    torch.save(training, tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, "holds no state dict", **way)


@every_way
def test_transposed_matrices_are_named(tiny_of, tmp_path, way):
    def transposed(tensors):
        matrices = [key for key in tensors if ".c_" in key and key.endswith("weight")]
        return tensors | {key: tensors[key].T.contiguous() for key in matrices}

    rewritten(tiny_of("gpt2").folder, tmp_path, transposed)
    assert_refused(tmp_path, r"'h.0.attn.c_attn.weight'.*\(96, 32\).*stored transposed", **way)


@every_way
@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (torch.nan, "float32", "NaN or infinite values, in the tensor 'layers.1.mlp.up_proj"),
        (1e6, "float16", "'layers.1.mlp.up_proj.weight' .* too large for float16"),
    ],
)
def test_a_weight_that_is_not_finite_is_named(llama, tmp_path, way, value, dtype, message):
    def spoiled(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = value
        return tensors

    assert_refused(rewritten(llama.folder, tmp_path, spoiled), message, dtype=dtype, **way)


@pytest.mark.parametrize(
    ("way", "analysis"),
    [
        ("resident", sl.measure_displacement),
        ("resident", sl.measure_lens),
        ("resident", partial(sl.patch_heads, method="attribution")),
        ("streamed", sl.measure_sinks),
        ("wrapped", sl.measure_loss),
    ],
)
def test_autocast_is_off_while_measuring(llama, way, analysis):
    def measured():
        return analysis(sl.load_model(llama.folder, device="cpu", **WAYS[way]), llama.pairs[:1])

    with torch.autocast("cpu", torch.bfloat16):
        inside = measured()
        assert torch.is_autocast_enabled("cpu")
    xr.testing.assert_identical(inside, measured())


def test_short_names_and_a_cache_that_transformers_filled(real, tmp_path, monkeypatch):
    assert Checkpoint("gpt2-small").source.commit == real("gpt2").checkpoint.source.commit
    source = Checkpoint("pythia-160m").source
    snapshot = tmp_path / "models--EleutherAI--pythia-160m" / "snapshots" / source.commit
    shutil.copytree(
        source.folder.parents[1], snapshot.parents[1], symlinks=True, ignore=lambda *_: ["blobs"]
    )
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (snapshot / name).unlink()
        shutil.copy(source.folder / name, snapshot)
    for link in [each for each in snapshot.iterdir() if each.is_symlink()]:
        link.unlink()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert Checkpoint("pythia-160m").source.folder == snapshot


def test_gemmas_embedding_is_held_once_until_it_is_asked_for(tiny_of):
    tiny = tiny_of("gemma3")
    model = assert_loads_as(tiny.folder, tiny.reference)
    sl.measure_attention(model, tiny.pairs[:1])
    assert torch._C._is_cow_tensor(model.embed.unscaled)
    torch.testing.assert_close(model.state_dict()["embed.W_E"], model.W_U.T * 32**0.5)
    model.W_E.data.zero_()
    assert not model.embed(TOKENS).any() and model.W_U.any()


def test_measuring_leaves_a_tied_embedding_shared():
    model = sl.load_model("gpt2-small", device="cpu")
    pairs = sl.make_pairs(model, ["Why?"], sl.Filler(n_tokens=1), instruction="")
    sl.measure_behaviour(model, pairs, controls=(), arm=False, max_new_tokens=2)
    sl.patch_heads(model, pairs, method="attribution", layers=[11])
    assert torch._C._is_cow_tensor(model.W_E) and torch._C._is_cow_tensor(model.W_U)


def test_revisions_with_the_same_weights_are_refused(cli, llama, tmp_path):
    folder = shutil.copytree(llama.folder, tmp_path / "model")
    for name in "ab":
        shutil.copytree(llama.folder, folder / name)
    flags = ["--set", "sweep.revisions=['a','b']", "--set", "sweep.lengths=[2]", "--limit", 1]
    result = cli("run", "--model", folder, "--analyses", "sweep", *flags, "--out", tmp_path / "run")
    assert result.exit_code == 1 and "a and b hold the same weights" in result.output


def test_remote_code_runs_only_when_asked(tiny_of, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    tiny, ran = tiny_of("olmo2"), tmp_path / "ran"
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    (folder / "mine.py").write_text(
        f"import transformers as hf\nopen({str(ran)!r}, 'w').close()\n"
        "class Config(hf.Olmo2Config):\n    model_type = 'mine'\n"
        "class Model(hf.Olmo2ForCausalLM):\n    config_class = Config\n"
    )
    own = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "mine", "auto_map": own})
    )
    with pytest.raises(sl.SinklensError, match="trust"):
        sl.load_model(folder)
    assert not ran.exists()
    assert_loads_as(folder, tiny.reference, trust_remote_code=True)


def test_tf32_is_off_while_measuring_and_qwen_warns_of_half_precision(tiny_of):
    def is_exact(view):
        return torch.get_float32_matmul_precision() == "highest"

    tiny = tiny_of("qwen2")
    torch.set_float32_matmul_precision("high")
    try:
        result = sl.measure(tiny.model, tiny.pairs[:1], is_exact)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert result["is_exact"].all() and result.tf32 == "off"
    with pytest.warns(sl.SinklensWarning, match="Qwen"):
        sl.load_model(tiny.folder, dtype="bfloat16")
