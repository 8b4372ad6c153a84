"""The supported architectures, by the `model_type` of their config.json."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sinklens.models import configs, weights


@dataclass(frozen=True)
class Family:
    settings: Callable[[Any], configs.Settings]
    block: Callable[[weights.Read, Any, Any], weights.State]
    blocks: str = "layers"
    embedding: str = "embed_tokens.weight"
    final_norm: str = "norm"
    unembeddings: tuple[str, ...] = ("lm_head.weight",)
    gemma_scaling: bool = False
    """Embeddings are multiplied by sqrt(d_model), and a norm's gain is stored less 1."""


_GEMMA3 = Family(configs.gemma3, weights.gemma3, gemma_scaling=True)

FAMILIES = {
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gpt2": Family(configs.gpt2, weights.gpt2, "h", "wte.weight", "ln_f"),
    "gpt_neox": Family(
        configs.pythia,
        weights.pythia,
        embedding="embed_in.weight",
        final_norm="final_layer_norm",
        unembeddings=("embed_out.weight", "lm_head.weight"),
    ),
    "llama": Family(configs.llama, weights.llama),
    "qwen2": Family(configs.qwen2, weights.qwen2),
}
