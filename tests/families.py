"""A tiny checkpoint of every family in docs/models.md, in the shape in which it was released.

Each has the settings that bear on its arithmetic, such as its sliding layers, grouped queries and
multipliers, with only the sizes shrunk. Every window is `WINDOW` tokens long.
"""

from copy import deepcopy
from dataclasses import dataclass, field

import torch
import transformers as hf

from tests.tiny import SHAPE, VISION, VOCABULARY, WINDOW, tokenizer_of


@dataclass(frozen=True)
class Shape:
    """A family's `model_type`, and its text model's settings where they differ from `SHAPE`.

    Attributes:
        bos: "added" if the tokenizer starts each text with a BOS, "unused" if it has one that it
            does not add, "eos" if that one is its EOS too, and None if it has none.
        towers: The rest of the config, if the family was released as a multimodal model.
    """

    model_type: str
    settings: dict = field(default_factory=dict)
    bos: str | None = "added"
    towers: dict | None = None


_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_GROUPED = {"num_key_value_heads": 2}
_UNGROUPED = {"num_key_value_heads": 4}
_TIED = {"tie_word_embeddings": True}
_SLIDING = {"sliding_window": WINDOW}
_ALTERNATING = _SLIDING | {"layer_types": [_LOCAL, _GLOBAL, _LOCAL]}
_WIDE_HEADS = _GROUPED | {"head_dim": 16}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA_NET = _WIDE_HEADS | {
    "layer_types": ["linear_attention", _GLOBAL, "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_GEMMA_4 = _SLIDING | {
    "num_hidden_layers": 4,
    "layer_types": [_LOCAL, _GLOBAL, _LOCAL, _GLOBAL],
    "head_dim": 8,
    "global_head_dim": 16,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": VOCABULARY,
    "pad_token_id": 1,
}
_LARGE_GEMMA_4 = _GEMMA_4 | {
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_GEMMA_4_TOWERS = {
    "vision_config": VISION
    | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 16}
}


def _long_rope(n_frequencies):
    return {
        "max_position_embeddings": 2048,
        "original_max_position_embeddings": 512,
        "rope_parameters": {
            "rope_type": "longrope",
            "original_max_position_embeddings": 512,
            "short_factor": [1.0 + index / 10 for index in range(n_frequencies)],
            "long_factor": [1.0 + index for index in range(n_frequencies)],
        },
    }


_PHI_MOE_ROPE = _long_rope(4)
_PHI_MOE_ROPE["rope_parameters"] |= {"short_mscale": 1.24, "long_mscale": 1.24}

RELEASED_SHAPES = {
    "Llama": Shape("llama", _GROUPED | {"rope_parameters": _LLAMA_3_ROPE}),
    "SmolLM2": Shape("llama", _GROUPED | _TIED, bos="eos"),
    "Pythia": Shape("gpt_neox", {"rotary_pct": 0.25}, bos="eos"),
    "GPT-2": Shape("gpt2", bos="eos"),
    "Qwen2.5": Shape("qwen2", _GROUPED | _TIED | _SLIDING | {"use_sliding_window": False}, None),
    "Qwen3": Shape("qwen3", _WIDE_HEADS | _TIED, bos=None),
    "Gemma 2": Shape("gemma2", _WIDE_HEADS | _SLIDING | {"query_pre_attn_scalar": 16}),
    "Gemma 3": Shape(
        "gemma3",
        _WIDE_HEADS
        | _ALTERNATING
        | {"query_pre_attn_scalar": 16, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        towers={"vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "Mistral": Shape("mistral", _GROUPED | _SLIDING),
    "OLMo": Shape("olmo", {"clip_qkv": 8.0}, bos=None),
    "OLMo 2": Shape("olmo2", bos="eos"),
    "OLMo 3": Shape("olmo3", _ALTERNATING | {"rope_scaling": _YARN}, bos="eos"),
    "Phi-2": Shape("phi", {"partial_rotary_factor": 0.5}, bos="eos"),
    "Gemma": Shape("gemma", {"num_key_value_heads": 1, "head_dim": 16}),
    "Cohere": Shape("cohere", _GROUPED | {"use_qk_norm": True}),
    "Cohere 2": Shape("cohere2", _GROUPED | _ALTERNATING | {"logit_scale": 0.25}),
    "StableLM": Shape("stablelm", _UNGROUPED | {"use_qkv_bias": True}, bos="eos"),
    "StarCoder2": Shape("starcoder2", _GROUPED | _SLIDING, bos="eos"),
    "SmolLM3": Shape("smollm3", _GROUPED | {"no_rope_layer_interval": 2}, bos=None),
    "GLM-4": Shape("glm4", _GROUPED | {"head_dim": 8}, bos=None),
    "Phi-3": Shape("phi3", _SLIDING, bos="unused"),
    "Phi-4-mini": Shape(
        "phi3",
        _GROUPED | _TIED | _long_rope(3) | {"partial_rotary_factor": 0.75, "sliding_window": 4096},
        bos="eos",
    ),
    "GPT-BigCode": Shape("gpt_bigcode", bos="eos"),
    # E2B and E4B: each layer has embeddings of its own, and the last reuse earlier layers' keys.
    "Gemma 4": Shape(
        "gemma4",
        _GEMMA_4
        | {"num_key_value_heads": 1, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 8},
        towers=_GEMMA_4_TOWERS,
    ),
    "Gemma 4 31B": Shape("gemma4", _LARGE_GEMMA_4, towers=_GEMMA_4_TOWERS),
    "Gemma 4 26B-A4B": Shape(
        "gemma4",
        _LARGE_GEMMA_4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 16},
        towers=_GEMMA_4_TOWERS,
    ),
    "Granite": Shape(
        "granite",
        _GROUPED
        | _TIED
        | {"embedding_multiplier": 12.0, "residual_multiplier": 0.22}
        | {"attention_multiplier": 0.125, "logits_scaling": 8.0},
        bos="eos",
    ),
    "OPT": Shape("opt", {"ffn_dim": 48, "pad_token_id": 1}),
    "Qwen3-MoE": Shape("qwen3_moe", _WIDE_HEADS | _QWEN_EXPERTS | {"norm_topk_prob": True}, None),
    "gpt-oss": Shape(
        "gpt_oss", _WIDE_HEADS | _EXPERTS | _SLIDING | {"rope_parameters": _YARN}, bos="unused"
    ),
    "Qwen2-MoE": Shape(
        "qwen2_moe", _UNGROUPED | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 16}, bos=None
    ),
    "Mixtral": Shape("mixtral", _GROUPED | _EXPERTS),
    "OLMoE": Shape("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}, bos=None),
    "Phi-MoE": Shape(
        "phimoe",
        _GROUPED | _EXPERTS | _PHI_MOE_ROPE | {"attention_bias": True, "lm_head_bias": True},
        bos="unused",
    ),
    "DeepSeek-V3": Shape(
        "deepseek_v3",
        _UNGROUPED
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
        | {"moe_intermediate_size": 16, "first_k_dense_replace": 1}
        | {"q_lora_rank": 24, "kv_lora_rank": 16}
        | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
        | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "Llama 4": Shape(
        "llama4",
        _GROUPED
        | {"head_dim": 8, "num_local_experts": 4, "intermediate_size_mlp": 48}
        | {"no_rope_layer_interval": 2, "attention_chunk_size": 256, "floor_scale": 256},
        towers={
            "vision_config": VISION
            | {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}
        },
    ),
    "Qwen3.5": Shape(
        "qwen3_5",
        _DELTA_NET | _TIED,
        bos=None,
        towers=_TIED
        | {
            "vision_config": {"depth": 1, "hidden_size": 8, "intermediate_size": 8}
            | {"num_heads": 1, "out_hidden_size": 32, "patch_size": 4}
        },
    ),
    "RecurrentGemma": Shape(
        "recurrent_gemma",
        {"num_key_value_heads": 1, "attention_window_size": WINDOW, "num_hidden_layers": 4},
    ),
    "Qwen3-Next": Shape(
        "qwen3_next", _DELTA_NET | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 16}, None
    ),
    "Jamba": Shape(
        "jamba",
        _GROUPED
        | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4},
    ),
    "LFM2": Shape("lfm2", _GROUPED | {"full_attn_idxs": [1], "block_multiple_of": 16}),
    "Granite hybrids": Shape(
        "granitemoehybrid",
        _GROUPED
        | _TIED
        | _EXPERTS
        | _MAMBA_2
        | {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"}
        | {"shared_intermediate_size": 16, "embedding_multiplier": 12.0}
        | {"residual_multiplier": 0.22, "attention_multiplier": 0.125, "logits_scaling": 6.0},
        bos="eos",
    ),
    "Nemotron-H": Shape(
        "nemotron_h",
        _GROUPED
        | {"hybrid_override_pattern": "M*-", "head_dim": 8, "mamba_num_heads": 8}
        | {"mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 16},
    ),
    "GPT-J": Shape("gptj", {"rotary_dim": 4}, bos="eos"),
    "GPT-Neo": Shape(
        "gpt_neo",
        {"num_hidden_layers": 4, "num_layers": 4, "window_size": WINDOW}
        | {"attention_types": [[["global", "local"], 2]]},
        bos="eos",
    ),
    "CodeGen": Shape("codegen", {"rotary_dim": 4}, bos="eos"),
    "Falcon": Shape("falcon", bos=None),
    "XGLM": Shape("xglm", {"ffn_dim": 48, "pad_token_id": 1}),
    "BLOOM": Shape("bloom", bos="unused"),
    "MPT": Shape("mpt", {"max_seq_len": 512}, bos="eos"),
    "GPT-1": Shape("openai-gpt", bos=None),
    "Falcon-H1": Shape(
        "falcon_h1",
        _WIDE_HEADS
        | _MAMBA_2
        | {"mamba_d_ssm": 64, "embedding_multiplier": 5.66, "lm_head_multiplier": 0.4}
        | {"key_multiplier": 0.39, "attention_out_multiplier": 0.94},
        bos="unused",
    ),
}


def save_released(name, folder, **changes):
    """Saves the family with a tokenizer, and returns the eager transformers model."""
    shape = RELEASED_SHAPES[name]
    settings = deepcopy(SHAPE | shape.settings | changes)
    auto = hf.AutoModelForCausalLM
    if shape.towers:
        auto = hf.AutoModelForImageTextToText
        settings = deepcopy(shape.towers) | {"text_config": settings}
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(shape.model_type, **settings)
    model = auto.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
        for path, buffer in model.named_buffers():
            # Gemma 4 multiplies each layer's output by this, which starts at 1.
            if path.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1)
    model.save_pretrained(folder)
    tokenizer = tokenizer_of(shape.model_type)
    tokenizer.bos_token = {None: None, "eos": tokenizer.eos_token}.get(shape.bos, "<|bos|>")
    tokenizer.add_bos_token = shape.bos == "added"
    tokenizer.save_pretrained(folder)
    return model.eval()
