"""Tiny random checkpoints of every family, saved as transformers saves the real ones."""

from copy import deepcopy
from functools import cache

import tokenizers
import torch
import transformers as hf

from sinklens import read_prompts
from sinklens.models.hooked.families import FAMILIES

CHAT_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
VOCABULARY = 520  # More than the tokenizer has, as in most real checkpoints.
WINDOW = 24

SHAPE = {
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
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}


# What runs on transformers' own layers, with the settings that make each small.
_EXPERTS = {"num_key_value_heads": 2, "num_experts_per_tok": 2}
_LINEAR = {f"linear_{key}_head_dim": 8 for key in ("key", "value")}
_LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
OTHERS = {
    "olmo2": {"num_key_value_heads": 2},
    "phi3": {"num_key_value_heads": 2, "sliding_window": WINDOW},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "gpt_oss": _EXPERTS | {"num_local_experts": 4, "head_dim": 16, "sliding_window": WINDOW},
    "qwen3_5_text": _LINEAR
    | {"num_key_value_heads": 2, "head_dim": 16}
    | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    "gptj": {"rotary_dim": 4},
}


def config_of(family, **changes):
    if family == "gemma3-multimodal":
        text = SHAPE | deepcopy(FAMILIES["gemma3"].tiny) | changes
        return hf.Gemma3Config(text_config=text, vision_config=VISION, mm_tokens_per_image=4)
    own = FAMILIES.get(family)
    kind, settings = (own.model_types[0], own.tiny) if own else (family, OTHERS.get(family, {}))
    return hf.AutoConfig.for_model(kind, **SHAPE | deepcopy(settings) | changes)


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
        bos_token=None if family.startswith("qwen") else "<|bos|>",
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


def save_with_sink(folder):
    """Returns a Llama whose first layer's queries all seek a key that only the BOS has."""
    model = save_tiny("llama", folder)
    embedding, attention = model.model.embed_tokens.weight, model.model.layers[0].self_attn
    slowest = attention.head_dim // 2 - 1
    with torch.no_grad():
        embedding[:, 0], embedding[:, 1], embedding[0, 1] = 1, 0, 3
        attention.q_proj.weight[slowest :: attention.head_dim, 0] = 1
        attention.k_proj.weight[slowest :: attention.head_dim, 1] = 2
    model.save_pretrained(folder)
    tokenizer = tokenizer_of("llama")
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(folder)
    return model
