"""Tracing SmolLM2's new sinks, against measuring them."""

from collections.abc import Iterator
from functools import partial

import sinklens as sl
from benchmarks.measuring import SMOLLM2, Figure, best_times, gsm8k


def run() -> Iterator[Figure]:
    model = sl.load_model(SMOLLM2, device="cpu")
    pairs = sl.make_pairs(model, gsm8k(24))
    works = (partial(each, model, pairs) for each in (sl.trace_sinks, sl.measure_sinks))
    traced, measured = best_times(*works, rounds=1)
    detail = f"{traced:.1f} s against {measured:.1f} s"
    yield Figure(
        "Tracing 24 prompts over measuring sinks, time", traced / measured, detail, at_most=4
    )
