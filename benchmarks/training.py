"""`sink_metrics` against a plain eager forward pass that returns its attentions."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import sinklens as sl
from benchmarks.measuring import SMOLLM2, Figure, best_times

TINY_LLAMA = LlamaConfig(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=384,
    num_hidden_layers=4,
    num_attention_heads=4,
)


def run() -> Iterator[Figure]:
    torch.manual_seed(0)
    tokens = torch.randint(3, TINY_LLAMA.vocab_size, (8, 64))
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    for name, model, rounds in (
        ("a tiny Llama", AutoModelForCausalLM.from_config(TINY_LLAMA, **options).eval(), 50),
        (SMOLLM2, AutoModelForCausalLM.from_pretrained(SMOLLM2, **options), 3),
    ):
        ours, plain = best_times(
            partial(sl.sink_metrics, model, tokens),
            partial(_plain_pass, model, tokens),
            rounds=rounds,
        )
        detail = f"{ours:.3f} s against {plain:.3f} s"
        yield Figure(
            f"sink_metrics on {name}, over a plain pass", ours / plain, detail, at_most=1.5
        )


@torch.no_grad()
def _plain_pass(model: Any, tokens: torch.Tensor) -> None:
    model(tokens, output_attentions=True, use_cache=False)
