"""`measure_attention` on GPT-2: against `run_with_cache`, and with ten times the prompts."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import sinklens as sl
from benchmarks.baselines import against_both
from benchmarks.measuring import (
    GB,
    GPT2,
    Figure,
    gsm8k,
    in_fresh_process,
    peak_bytes,
    seconds,
)


def run() -> Iterator[Figure]:
    model = sl.load_model(GPT2, device="cpu")
    pairs = sl.make_pairs(model, gsm8k(32))

    @torch.no_grad()
    def cache_every_prompt(model: Any) -> None:
        for pair in pairs:
            for ids in (pair.plain_ids, pair.filled_ids):
                model.run_with_cache(torch.tensor([ids]))

    ours = partial(sl.measure_attention, model, pairs)
    yield from against_both(model, cache_every_prompt, {"Attention": (ours, 4)})

    (few_time, few_peak), (time, peak) = (in_fresh_process(_measure, n) for n in (32, 320))
    detail = f"{time:.1f} s against {few_time:.1f} s"
    yield Figure("Ten times the prompts, time", time / few_time, detail, at_most=11)
    detail = f"{peak / GB:.2f} GB against {few_peak / GB:.2f} GB"
    yield Figure("Ten times the prompts, memory", peak / few_peak, detail, at_most=1.2)


def _measure(n_prompts: int) -> tuple[float, int]:
    model = sl.load_model(GPT2, device="cpu")
    pairs = sl.make_pairs(model, gsm8k(n_prompts))
    return seconds(lambda: sl.measure_attention(model, pairs)), peak_bytes()
