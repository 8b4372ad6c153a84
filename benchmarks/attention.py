"""The shared pass on GPT-2: against three baselines, and all analyses at once."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import sinklens as sl
from benchmarks.baselines import against_both
from benchmarks.measuring import (
    GPT2,
    Figure,
    best_times,
    gsm8k,
    speed_up,
)
from sinklens.analyses.base.declaration import declared
from sinklens.analyses.base.measurement import Setup
from sinklens.analyses.base.measuring import measure_together
from sinklens.models.kernels import linear

_ON_THE_PASS = ("attention", "displacement", "sinks", "mlp", "outputs")
_BATCH = 8
_PRODUCT, _N_PRODUCTS = (2048, 768, 3072), 10


def run() -> Iterator[Figure]:
    model = sl.load_model(GPT2, device="cpu")
    pairs = sl.make_pairs(model, gsm8k(64))
    eager = AutoModelForCausalLM.from_pretrained(GPT2, attn_implementation="eager").transformer
    everything = [(declared(name), {}) for name in _ON_THE_PASS]
    attention = partial(sl.measure_attention, model, pairs)
    ours, on_default_products, together, theirs, *products = best_times(
        attention,
        partial(_without_onednn, attention),
        lambda: measure_together(Setup(model, pairs), everything),
        partial(_eager_patterns, eager, pairs),
        partial(_products, F.linear),
        partial(_products, linear),
        rounds=3,
    )
    rate = _needed_operations(model.cfg, pairs) / ours
    best = 2 * _N_PRODUCTS * torch.Size(_PRODUCT).numel() / min(products)
    detail = f"{rate / 1e9:.0f} against {best / 1e9:.0f} GFLOP/s"
    yield Figure("Attention, share of the best matrix-product rate", rate / best, detail, 0.75)
    yield speed_up("Attention, over eager transformers in sorted batches", theirs, ours, 2.2)
    # Transformers' float32 products never go to oneDNN, so its time serves both ratios.
    yield speed_up("The same without oneDNN", theirs, on_default_products, 0)
    detail = f"{together:.2f} s against {ours:.2f} s"
    yield Figure("Five analyses over attention alone, time", together / ours, detail, at_most=2)

    @torch.no_grad()
    def cache_every_prompt(model: Any) -> None:
        for pair in pairs[:32]:
            for ids in (pair.plain_ids, pair.filled_ids):
                model.run_with_cache(torch.tensor([ids]))

    work = partial(sl.measure_attention, model, pairs[:32])
    yield from against_both(model, cache_every_prompt, {"Attention": (work, 4)})


def _without_onednn(work: Callable[[], object]) -> None:
    mkldnn: Any = torch.backends.mkldnn
    was_enabled, mkldnn.enabled = mkldnn.enabled, False
    try:
        work()
    finally:
        mkldnn.enabled = was_enabled


def _needed_operations(cfg: Any, pairs: list[sl.Pair]) -> int:
    """Of the weights' products: shared tokens count once, and the last block ends at its keys."""
    n_tokens = len(pairs[0].context("filled")) + 2 * sum(len(pair.question) for pair in pairs)
    block = cfg.d_model * (4 * cfg.d_model + 2 * cfg.d_mlp)
    return 2 * n_tokens * ((cfg.n_layers - 1) * block + 2 * cfg.d_model**2)


@torch.no_grad()
def _products(multiply: Any) -> None:
    n_rows, d_in, d_out = _PRODUCT
    inputs, weight = torch.full((n_rows, d_in), 0.5), torch.full((d_out, d_in), 0.25)
    for _ in range(_N_PRODUCTS):
        multiply(inputs, weight)


@torch.no_grad()
def _eager_patterns(model: Any, pairs: list[sl.Pair]) -> None:
    """Every pattern of both prompts of each pair, with no logits and no statistics."""
    prompts = sorted((pair.ids(name) for pair in pairs for name in ("plain", "filled")), key=len)
    for start in range(0, len(prompts), _BATCH):
        batch = [torch.tensor(ids) for ids in prompts[start : start + _BATCH]]
        padded = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
        model(padded, output_attentions=True, use_cache=False)
