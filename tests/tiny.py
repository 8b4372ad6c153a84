"""Tiny random checkpoints of every family, saved as transformers saves the real ones."""

from functools import cache

import tokenizers
import torch
import transformers as hf

from sinklens import read_prompts

CHAT_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
VOCABULARY = 520  # More than the tokenizer has, as in most real checkpoints.
WINDOW = 24

_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_GROUPED = _SHAPE | {"num_key_value_heads": 2}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_GEMMA = _GROUPED | {
    "head_dim": 16,
    "query_pre_attn_scalar": 12,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 10000.0},
    },
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}


def config_of(family, **changes):
    if family == "gpt2":
        shape = {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 512}
        return hf.GPT2Config(
            vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=2, **shape | changes
        )
    if family == "gemma3-multimodal":
        return hf.Gemma3Config(
            text_config=_GEMMA | changes, vision_config=_VISION, mm_tokens_per_image=4
        )
    kind, settings = {
        "pythia": (hf.GPTNeoXConfig, _SHAPE | {"rotary_pct": 0.5}),
        "llama": (hf.LlamaConfig, _GROUPED | {"rope_parameters": dict(_LLAMA3_ROPE)}),
        "qwen2": (hf.Qwen2Config, _GROUPED),
        "gemma3": (hf.Gemma3TextConfig, _GEMMA),
    }[family]
    return kind(**settings | changes)


@cache
def _trained_bpe():
    bpe = tokenizers.ByteLevelBPETokenizer()
    texts = [prompt.question for prompt in read_prompts()] + [" / . -" * 50]
    special = ["<|bos|>", "<|turn|>", "<|end|>"]
    bpe.train_from_iterator(texts, 512, show_progress=False, special_tokens=special)
    return bpe.to_str()


def tokenizer_of(family):
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_trained_bpe()),
        bos_token=None if family == "qwen2" else "<|bos|>",
        eos_token="<|end|>",
        unk_token=None,
        pad_token="<|end|>",
        chat_template=None if family in ("gpt2", "pythia") else CHAT_TEMPLATE,
    )


def save_tiny(family, folder, seed=0, shard_size="1GB", **changes):
    """Returns the transformers model. Every bias and gain is random, so none can be left out."""
    torch.manual_seed(seed)
    multimodal = family == "gemma3-multimodal"
    auto = hf.AutoModelForImageTextToText if multimodal else hf.AutoModelForCausalLM
    model = auto.from_config(config_of(family, **changes), attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokenizer_of(family).save_pretrained(folder)
    return model.eval()
