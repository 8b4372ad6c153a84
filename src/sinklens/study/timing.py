"""Estimating how long a study's chunks will take, with no weight read."""

from time import perf_counter

import torch

from sinklens.models.config import ModelConfig
from sinklens.models.kernels import linear
from sinklens.study.computing import Chunks, cost
from sinklens.study.planning.plan import Plan

# Attention, norms, logits and statistics take the rest of a run's time.
_SHARE_OF_TIME_IN_PRODUCTS = 0.5
_SECONDS_OF_MEASURING = 0.2
_ROUND_NUMBERS = (1, 2, 3, 5, 10, 15, 20, 30, 45)


def seconds_for(plan: Plan, chunks: Chunks) -> float:
    """Estimate the time of these chunks from a multiplication for each token and weight."""
    cfg = plan.checkpoint.cfg
    n_multiplications = cost(plan, chunks) / cfg.dtype.itemsize
    return n_multiplications / multiplications_per_second(cfg) / _SHARE_OF_TIME_IN_PRODUCTS


def multiplications_per_second(cfg: ModelConfig) -> float:
    """Time matrix products on the model's device and in its precision, for a moment."""
    n_tokens, width = 256, min(cfg.d_model, 1024) if cfg.device == "cpu" else cfg.d_model
    inputs = torch.ones(n_tokens, width, device=cfg.device, dtype=cfg.dtype)
    weight = torch.ones(2 * width, width, device=cfg.device, dtype=cfg.dtype)

    def multiply() -> None:
        # Reading an entry waits for a GPU to finish.
        linear(inputs, weight)[0, 0].item()

    with torch.no_grad():
        multiply()  # The first product sets up its kernel.
        start, n_products = perf_counter(), 0
        while not n_products or perf_counter() - start < _SECONDS_OF_MEASURING:
            multiply()
            n_products += 1
    return n_products * n_tokens * weight.numel() / (perf_counter() - start)


def roughly(seconds: float) -> str:
    """Write a time as a round number, as in "about 20 minutes"."""
    if seconds < 45:
        return "under a minute"
    unit, amount = "minute", seconds / 60
    if amount > 52:
        unit, amount = "hour", amount / 60
    if unit == "hour" and amount > 24:
        unit, amount = "day", amount / 24
    rounded = min(_ROUND_NUMBERS, key=lambda number: abs(number - amount))
    if amount > 52:
        rounded = int(float(f"{amount:.1g}"))
    return f"about {rounded:,} {unit}{'' if rounded == 1 else 's'}"
