"""The plan for precision: its agreement with plain hooks, and what it costs in time."""

import time
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from scipy.stats import spearmanr
from transformers import AutoModelForCausalLM

import sinklens as sl
from benchmarks.measuring import SMOLLM2, Figure, against_the_audit, seconds, speed_up
from benchmarks.precision_compressor import against_llm_compressor
from benchmarks.precision_float16 import float16_verdicts
from sinklens.analyses.base.interventions.quantize import Quantize
from sinklens.analyses.base.peaks import input_peaks
from sinklens.analyses.loss import losses_under
from sinklens.analyses.precision.sensitivity import sensitivities
from sinklens.models.model import Model
from sinklens.results.schemes import OF_MODULES, SCHEMES, Scheme


def run() -> Iterator[Figure]:
    model = sl.load_model(SMOLLM2, device="cpu")
    yield from against_plain_hooks(model)
    yield from against_one_module_at_a_time(model)
    yield against_the_audit("precision")
    yield from float16_verdicts()
    yield from against_llm_compressor(model)


def against_plain_hooks(model: Model) -> Iterator[Figure]:
    windows = sl.make_windows(model, n_tokens=128, limit=6)
    calibration, judging = windows[:2], windows[2:]
    reference = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    plain = _loss(reference, judging)
    for name in OF_MODULES:
        rounding = sl.quantize(**asdict(SCHEMES[name]), calibration=calibration)
        ours = losses_under(model, judging, [rounding]).mean() - plain
        theirs = _loss(_with_hooks(reference, SCHEMES[name], calibration), judging) - plain
        yield Figure(
            f"{name} against plain hooks, the gap over what is allowed",
            abs(ours - theirs) / max(abs(theirs) / 5, 0.02),
            f"{ours:.3f} against {theirs:.3f} nats",
            at_most=1,
        )


@torch.no_grad()
def _loss(reference: Any, windows: list[sl.Pair]) -> float:
    tokens = torch.tensor([window.plain_ids for window in windows])
    return float(reference(tokens, labels=tokens, use_cache=False).loss)


def _with_hooks(reference: Any, scheme: Scheme, calibration: list[sl.Pair]) -> Any:
    """Return a copy of a transformers model that rounds as the scheme does."""
    reference, peaks = deepcopy(reference), {}
    modules = [module for module in reference.model.modules() if type(module) is torch.nn.Linear]

    def note_peak(module: Any, inputs: Any) -> None:
        peaks[module] = inputs[0].abs().max()

    def round_to_scheme(values: torch.Tensor, peak: torch.Tensor | None = None) -> torch.Tensor:
        largest = 448 if scheme.weights == "fp8" else 127
        scale = (values.abs().amax(-1, keepdim=True) if peak is None else peak) / largest
        levels = (values / scale).clamp(-largest, largest)
        return scale * (
            levels.to(torch.float8_e4m3fn).float() if largest == 448 else levels.round()
        )

    def round_input(module: Any, inputs: Any) -> torch.Tensor:
        return round_to_scheme(inputs[0], peaks[module] if scheme.scale == "static" else None)

    noting = [module.register_forward_pre_hook(note_peak) for module in modules]
    _loss(reference, calibration)
    for module, hook in zip(modules, noting, strict=True):
        hook.remove()
        module.weight.data = round_to_scheme(module.weight.data)
        module.register_forward_pre_hook(round_input)
    return reference


def against_one_module_at_a_time(model: Model) -> Iterator[Figure]:
    windows = sl.make_windows(model, n_tokens=128, limit=1)
    peaks = input_peaks(model, windows)["size"].max(["prompt", "token"]).to_series().to_dict()
    rounding = Quantize(**asdict(SCHEMES["w8a8-static"]), peaks=peaks)
    estimate = partial(sensitivities, model, windows, [rounding])
    estimated, ours = estimate()[0], seconds(estimate)
    plain, start = losses_under(model, windows, [sl.Condition("none")]).mean(), time.perf_counter()
    costs = []
    for name in peaks:
        alone = replace(rounding, skip=tuple(peaks.keys() - {name}))
        costs.append(losses_under(model, windows, [sl.combine(alone)]).mean() - plain)
    taken = time.perf_counter() - start
    yield speed_up("Sensitivities, over one module at a time", taken, ours, 30)
    with_sign = spearmanr(estimated, costs).statistic
    yield Figure(
        "Their rank correlation with the size of each module's effect on the loss",
        spearmanr(estimated, list(map(abs, costs))).statistic,
        f"{with_sign:.2f} with its sign",
    )
