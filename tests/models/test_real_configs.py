"""Random checkpoints with the settings of real models, and only their sizes shrunk.

real-configs.json has each config.json's settings that bear on the arithmetic, under the keys that
the file itself uses, which are often older than those that transformers now writes. `layer_types`
is cut to one period.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import sinklens as sl
from tests.conftest import QUESTIONS
from tests.oracles import assert_pass_equals_transformers
from tests.tiny import VOCABULARY, WINDOW, tokenizer_of

CONFIGS = json.loads((Path(__file__).parents[1] / "data" / "real-configs.json").read_text())
FIRST_BACK_END = ("qwen2", "qwen3", "gemma2", "gemma3", "mistral", "llama")
_SIZES = {
    **dict.fromkeys(("hidden_size", "out_hidden_size"), 64),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 32),
    **dict.fromkeys(("num_attention_heads", "num_heads", "num_experts", "num_local_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "experts_per_token"), 2),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **{"vocab_size": VOCABULARY, "pad_token_id": 2, "depth": 1, "image_size": 224},
}


def shrunk(real):
    small = {
        key: shrunk(each) if key.endswith("_config") else _SIZES.get(key, each)
        for key, each in real.items()
    }
    if "num_hidden_layers" in real:
        period = real.get("sliding_window_pattern") or len(real.get("layer_types", ()))
        small["num_hidden_layers"] = period or 2
    if "max_window_layers" in real:
        small["max_window_layers"] = small["num_hidden_layers"]
    if "num_key_value_heads" in real:
        is_grouped = real["num_key_value_heads"] < real["num_attention_heads"]
        small["num_key_value_heads"] = 2 if is_grouped else 4
    if (window := real.get("sliding_window")) and window <= real["max_position_embeddings"]:
        small["sliding_window"] = WINDOW
    if rope := real.get("rope_scaling"):
        # Phi-4 has a factor for each pair of a head's dimensions, of which an eighth are left.
        small["rope_scaling"] = {k: v[::8] if isinstance(v, list) else v for k, v in rope.items()}
    return small


def pack_experts(path):
    """Put random MXFP4 experts in place of the plain ones."""
    state = load_file(path)
    for name in [key for key in state if key.endswith(("gate_up_proj", "down_proj"))]:
        n_experts, d_in, d_out = state.pop(name).shape
        shape = n_experts, d_out, d_in // 32
        state[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        state[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
    save_file(state, path, {"format": "pt"})


def save(written, folder):
    """Returns what transformers loads from the folder."""
    auto = hf.AutoModelForImageTextToText if "text_config" in written else hf.AutoModelForCausalLM
    (folder / "config.json").write_text(text := json.dumps(written))
    torch.manual_seed(0)
    model = auto.from_config(hf.AutoConfig.from_pretrained(folder, trust_remote_code=False))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.bfloat16().save_pretrained(folder)
    tokenizer_of(written["model_type"]).save_pretrained(folder)
    (folder / "config.json").write_text(text)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": False}
    if "quantization_config" in written:
        pack_experts(folder / "model.safetensors")
        options["quantization_config"] = hf.Mxfp4Config(dequantize=True)
    return auto.from_pretrained(folder, **options).float()


@pytest.mark.parametrize("name", CONFIGS)
def test_a_real_config_gives_transformers_numbers(name, tmp_path):
    written = shrunk(CONFIGS[name])
    reference, model = save(written, tmp_path), sl.load_model(tmp_path, device="cpu")
    assert hasattr(model, "blocks") == (written["model_type"] in FIRST_BACK_END)
    context = written.get("text_config", written)["max_position_embeddings"]
    assert model.cfg.n_ctx == written.get("original_max_position_embeddings", context)
    pairs = sl.make_pairs(model, QUESTIONS[:2], sl.Filler(" /", 7), instruction="Solve it.")
    assert len(pairs[1].filled_ids) > WINDOW
    tiny = SimpleNamespace(model=model, reference=reference, pairs=pairs)
    assert_pass_equals_transformers(tiny)
    if "text_config" in written:
        assert_pass_equals_transformers(tiny, sl.wrap_model(reference, model.tokenizer))


@pytest.mark.parametrize("name", ["Llama-3.1-8B", "gemma-3-4b-it"])
def test_scaled_angles_hold_past_transformer_lenss_first_table(name, tmp_path):
    written = shrunk(CONFIGS[name])
    if text := written.get("text_config"):
        text |= {"num_hidden_layers": 2, "sliding_window_pattern": 2, "head_dim": 16}
    reference, model = save(written, tmp_path), sl.load_model(tmp_path, device="cpu")
    pairs = sl.make_pairs(model, QUESTIONS[:2], sl.Filler(" /", 2050), instruction="Solve it.")
    assert_pass_equals_transformers(SimpleNamespace(model=model, reference=reference, pairs=pairs))
