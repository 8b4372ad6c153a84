"""Batched generation against a loop over transformers' `generate`, as the paper's code has it."""

from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM

import sinklens as sl
from benchmarks.measuring import SMOLLM2, Figure, seconds, speed_up

_NEW_TOKENS = 64


def run() -> Iterator[Figure]:
    model = sl.load_model(SMOLLM2, device="cpu")
    reference = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    pairs = sl.make_pairs(model)[:32]

    def one_at_a_time() -> None:
        for pair in pairs:
            for ids in map(torch.tensor, ([pair.plain_ids], [pair.filled_ids])):
                mask = torch.ones_like(ids)
                reference.generate(
                    ids, attention_mask=mask, max_new_tokens=_NEW_TOKENS, do_sample=False
                )

    def batched() -> None:
        sl.measure_behaviour(model, pairs, controls=(), arm=False, max_new_tokens=_NEW_TOKENS)

    yield speed_up("Generation, speed-up", seconds(one_at_a_time), seconds(batched), 3)
