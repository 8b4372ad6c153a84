"""An adapter gives the logits that peft gives on loading it, or is refused with the cause."""

import json
import random
import shutil

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import sinklens as sl
from sinklens.models.hooked.families import FAMILIES
from tests.tiny import VOCABULARY, save_tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def load_base(folder, n_tokens=None):
    model = hf.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    if n_tokens:
        model.resize_token_embeddings(n_tokens, mean_resizing=False)
    return model


def save_adapter(base, folder, config=None, n_tokens=None, saving=None, **settings):
    """Saves an adapter in which every trained tensor has moved."""
    torch.manual_seed(1)
    config = config or peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings)
    model = peft.get_peft_model(load_base(base, n_tokens), config)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder, **saving or {})
    return folder


@torch.no_grad()
def assert_equals_peft(base, folder, n_tokens=None):
    """On both back ends, and with layers read on demand."""
    last_token = (n_tokens or VOCABULARY) - 1
    tokens = torch.tensor([[*range(3, 30), last_token, 5]])
    reference = peft.PeftModel.from_pretrained(load_base(base, n_tokens), folder)
    expected = reference.eval()(input_ids=tokens).logits
    models = [sl.load_model(folder, device="cpu")]
    if models[0].checkpoint.family:
        models.append(sl.load_model(folder, device="cpu", on_demand=True))
        models.append(sl.load_model(folder, device="cpu", backend="transformers"))
    for model in models:
        torch.testing.assert_close(model(tokens), expected, atol=2e-4, rtol=2e-4)


def rewrite_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"target_modules": ["attn.c_proj", "lm_head"]}),
        ("pythia", {"modules_to_save": ["lm_head"]}),
        ("llama", {"n_tokens": VOCABULARY + 5}),
        ("gpt2", {"n_tokens": VOCABULARY + 5}),
        ("gemma3", {"n_tokens": VOCABULARY + 5, "target_modules": ["embed_tokens", "q_proj"]}),
        ("qwen2", {"n_tokens": VOCABULARY - 8, "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("gemma3-multimodal", {"target_modules": ["q_proj", "v_proj"]}),
        ("olmo2", {"target_modules": "all-linear"}),
        ("mixtral", {"target_modules": r".*\.1\..*[qo]_proj"}),
        ("llama", {"layers_to_transform": [0, 2], "saving": {"safe_serialization": False}}),
    ],
)
def test_common_adapters_equal_pefts(tiny_of, tmp_path, family, settings):
    base = tiny_of(family).folder
    assert_equals_peft(base, save_adapter(base, tmp_path, **settings), settings.get("n_tokens"))


def random_settings(model, draw):
    """LoRA on some kinds of module, and whole copies of some others."""
    paths = {module: path for path, module in model.named_modules()}
    ends = [paths[model.get_input_embeddings()], paths[model.get_output_embeddings()]]
    ends = [path.split(".")[-1] for path in ends]
    in_a_layer = {
        path.split(".1.")[1]: module.weight.ndim
        for module, path in paths.items()
        if ".1." in path and hasattr(module, "weight")
    }
    matrices = [name for name, ndim in in_a_layer.items() if ndim == 2]
    norms = [name for name, ndim in in_a_layer.items() if ndim == 1]
    targets = draw.sample(matrices, 2)
    copied = draw.sample(norms, draw.randint(0, 1))
    for end in ends:
        draw.choice([targets, copied, []]).append(end)
    return {
        "target_modules": targets,
        "modules_to_save": copied or None,
        "r": draw.randint(1, 5),
        "lora_alpha": draw.randint(1, 6),
        "rank_pattern": {draw.choice(targets): draw.randint(1, 5)},
        "alpha_pattern": {rf"1\.{draw.choice(matrices)}": 2.5, draw.choice(targets): 3},
        "use_rslora": draw.random() < 0.5,
        "bias": draw.choice(["none", "all", "lora_only"]),
    }


KINDS = [*FAMILIES, "gemma3-multimodal", "olmo2", "gptj", "phi3"]


@pytest.mark.parametrize("seed", range(2 * len(KINDS)))
def test_random_adapters_equal_pefts(tmp_path, seed):
    draw, base = random.Random(seed), tmp_path / "base"
    is_tied = seed // len(KINDS) % 2 == 1
    model = save_tiny(KINDS[seed % len(KINDS)], base, tie_word_embeddings=is_tied)
    settings = random_settings(model, draw)
    # Without a tie, peft does not always save both ends of a resized model.
    can_resize = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    n_tokens = VOCABULARY + 3 if can_resize and draw.random() < 0.5 else None
    saving = {"save_embedding_layers": True} if n_tokens else {}
    folder = save_adapter(base, tmp_path / "adapter", n_tokens=n_tokens, saving=saving, **settings)
    assert_equals_peft(base, folder, n_tokens)


def test_an_adapter_is_merged_into_the_weights_beside_it(llama, tmp_path):
    folder = save_adapter(llama.folder, shutil.copytree(llama.folder, tmp_path / "beside"))
    rewrite_config(folder, base_model_name_or_path=str(tmp_path / "gone"))
    assert_equals_peft(llama.folder, folder)
    assert "LoRA of rank 4" in sl.measure_outputs(sl.load_model(folder), llama.pairs[:1]).adapter


def test_a_head_that_is_stored_apart_is_not_tied_to_the_embedding(llama, tmp_path):
    config = shutil.copytree(llama.folder, base := tmp_path / "base") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    assert_equals_peft(base, save_adapter(base, tmp_path / "adapter", target_modules=["lm_head"]))


def test_pythias_head_may_have_the_name_that_its_files_give_it(tiny_of, tmp_path):
    folder = save_adapter(tiny_of("pythia").folder, tmp_path, target_modules=["lm_head"])
    tokens = torch.arange(3, 30)[None]
    expected = sl.load_model(folder, device="cpu")(tokens)
    tensors = load_file(weights := folder / "adapter_model.safetensors")
    save_file({key.replace("lm_head", "embed_out"): tensors[key] for key in tensors}, weights)
    rewrite_config(folder, target_modules=["embed_out"])
    assert sl.load_model(folder, device="cpu")(tokens).equal(expected)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.LoraConfig(use_dora=True), "use_dora"),
        (peft.LoraConfig(init_lora_weights="pissa"), "init_lora_weights=pissa"),
        (peft.LoraConfig(trainable_token_indices=[4]), "trainable_token_indices"),
        (peft.LoraConfig(kasa_config={}), "kasa_config"),
        (peft.IA3Config(), "IA3"),
    ],
)
def test_other_kinds_are_refused_by_name(llama, tmp_path, config, cause):
    with pytest.raises(sl.SinklensError, match=rf"not a plain LoRA adapter \({cause}\)"):
        sl.load_model(save_adapter(llama.folder, tmp_path, config))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_a_later_variant": True}, "use_a_later_variant"),
        ({"task_type": "SEQ_CLS"}, "head for SEQ_CLS"),
        ({"r": 2}, "does not call for"),
        ({"target_modules": ["q_proj"]}, "v_proj, which its adapter_config.json does not call"),
        ({"exclude_modules": ["v_proj"]}, "does not call for"),
        ({"layers_to_transform": 0}, "does not call for"),
    ],
)
def test_a_config_that_the_tensors_do_not_match_is_refused(llama, tmp_path, change, cause):
    rewrite_config(save_adapter(llama.folder, tmp_path), **change)
    with pytest.raises(sl.SinklensError, match=cause):
        sl.load_model(tmp_path)


@pytest.mark.parametrize("backend", ["auto", "transformers"])
@pytest.mark.parametrize("saves_embedding", [True, False])
def test_a_resized_vocabulary_that_was_not_saved_is_named(
    llama, tmp_path, backend, saves_embedding
):
    settings = {"saving": {"save_embedding_layers": saves_embedding}, "n_tokens": VOCABULARY + 5}
    save_adapter(llama.folder, tmp_path, target_modules=["embed_tokens"], **settings)
    with pytest.raises(sl.SinklensError, match="resized vocabulary, but does not hold"):
        sl.load_model(tmp_path, backend=backend)


def test_another_base_and_missing_weights_are_named(tiny_of, llama, tmp_path):
    folder = save_adapter(llama.folder, tmp_path)
    for family, cause in [("gpt2", "its base model lacks"), ("gemma3", "has the shape")]:
        rewrite_config(folder, base_model_name_or_path=str(tiny_of(family).folder))
        with pytest.raises(sl.SinklensError, match=cause):
            sl.load_model(folder)
    save_file({}, folder / "adapter_model.safetensors")
    with pytest.raises(sl.SinklensError, match="saved without its weights"):
        sl.load_model(folder)


def test_an_update_that_peft_would_not_apply_is_refused(tmp_path):
    hybrid = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}
    dense = {"num_experts": 1, "num_experts_per_tok": 1, "num_key_value_heads": 2}
    save_tiny("jamba", base := tmp_path / "base", **hybrid, **dense)
    targets = ["in_proj", "x_proj", "out_proj", "q_proj"]
    assert_equals_peft(base, save_adapter(base, tmp_path / "applied", target_modules=targets))
    with pytest.raises(sl.SinklensError, match="only once it is merged"):
        sl.load_model(save_adapter(base, tmp_path / "skipped", target_modules=["dt_proj"]))


def test_the_weights_of_a_wrapped_model_have_its_adapter(llama):
    model = load_base(llama.folder)
    model.add_adapter(peft.LoraConfig(init_lora_weights=False))
    values = model.model.layers[0].self_attn.v_proj
    before = values.weight.clone()
    matrix = sl.wrap_model(model, llama.model.tokenizer).matrix(0, "self_attn.v_proj")
    torch.testing.assert_close(matrix, values(torch.eye(values.in_features)).T)
    assert torch.equal(values.weight, before)


def test_an_adapter_is_part_of_a_runs_identity(cli, llama, tmp_path):
    folder = shutil.copytree(llama.folder, tmp_path / "model")
    command = ["run", "--model", folder, "--limit", 1, "--analyses", "outputs"]
    assert cli(*command, "--out", tmp_path / "run").exit_code == 0
    save_adapter(llama.folder, folder)
    assert "adapter was null" in cli(*command, "--out", tmp_path / "run").output
