"""The two models that a plain TransformerLens loop can be timed on.

`load_model` lays weights out so that TransformerLens need not copy them, and fuses the GELU. That
speeds up anyone's loop, so it makes the harder baseline.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from functools import partial
from typing import Any

from transformer_lens import HookedTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.measuring import GPT2, Figure, best_times, speed_up


def against_both(
    model: Any, loop: Callable[[Any], None], ours: Mapping[str, tuple[Callable[[], object], float]]
) -> Iterator[Figure]:
    """`ours` maps each figure's name to the work and its target."""
    works = [work for work, _ in ours.values()]
    stock, own, *times = best_times(
        partial(loop, _stock_gpt2()), partial(loop, model), *works, rounds=3
    )
    for (name, (_, target)), time in zip(ours.items(), times, strict=True):
        yield speed_up(f"{name}, over a loop on from_pretrained's model", stock, time, target)
        yield speed_up(f"{name}, over a loop on load_model's", own, time, target)


def _stock_gpt2() -> HookedTransformer:
    with warnings.catch_warnings(), redirect_stdout(None):
        warnings.simplefilter("ignore")
        return HookedTransformer.from_pretrained_no_processing(
            "gpt2",
            hf_model=AutoModelForCausalLM.from_pretrained(GPT2),
            tokenizer=AutoTokenizer.from_pretrained(GPT2),
            device="cpu",
        )
