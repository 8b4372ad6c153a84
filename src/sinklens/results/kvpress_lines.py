"""How kvpress loads a plan for the KV cache, and for which models it can."""

KVPRESS_LINES = """\
import json
from pathlib import Path

import numpy as np
from kvpress import DuoAttentionPress
from transformers import pipeline

plan = Path("duo-attention")
config = json.loads((plan / "config.json").read_text())


class PlannedPress(DuoAttentionPress):
    def load_attention_pattern(self, model):
        scores = np.loadtxt(plan / "full_attention_heads.tsv", ndmin=2)
        return config["sink_size"], config["recent_size"], scores


press = PlannedPress(head_compression_ratio=config["head_compression_ratio"])
pipe = pipeline("kv-press-text-generation", model=model_name)
answer = pipe(context, question=question, press=press)["answer"]
"""
"""Its reader supplies `model_name`, `context` and `question`. `make test-kvpress` runs it."""

KVPRESS_ARCHITECTURES = (
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Phi3ForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
)
"""The models for which kvpress supports DuoAttention, as `original_architecture` names them."""
