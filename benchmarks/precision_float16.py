"""The default models' float16 verdicts, against a plain float16 pass of transformers."""

import time
from collections.abc import Iterator, Sequence

import torch
from transformers import AutoModelForCausalLM

import sinklens as sl
from benchmarks.measuring import GPT2, PYTHIA, SMOLLM2, Figure
from sinklens.analyses.precision.float16 import LARGEST, float16_peaks


def float16_verdicts() -> Iterator[Figure]:
    for name in (GPT2, PYTHIA, SMOLLM2):
        model = sl.load_model(name, device="cpu")
        windows = sl.make_windows(model, limit=3)
        start = time.perf_counter()
        result = float16_peaks(model, windows)
        taken = time.perf_counter() - start
        # A plain float16 pass takes minutes on a CPU, so it gets a short window.
        short = sl.make_windows(model, n_tokens=64, limit=1)
        expected = _plain_verdict(name, short[0].plain_ids)
        verdicts = {result.float16_pass, float16_peaks(model, short).float16_pass}
        peaks = result["float16_peak"].to_series()
        largest = ", ".join(f"{label} {peak:,.0f}" for label, peak in peaks.nlargest(3).items())
        detail = (
            f"{result.float16_pass} against {expected}, in {taken:.1f} s; room of "
            f"{LARGEST / peaks.max():.2f} times; {largest}; "
            f"{result.float16_overflow or f'{result.float16_loss_change:+.4f} nats'}. "
            f"{result.float16_note}"
        )
        agrees = float(verdicts == {expected})
        yield Figure(f"{name}, float16 verdict agrees", agrees, detail.strip(), at_least=1)


@torch.no_grad()
def _plain_verdict(name: str, ids: Sequence[int]) -> str:
    plain = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float16, attn_implementation="eager"
    )
    return "finite" if plain(torch.tensor([ids])).logits.isfinite().all() else "overflows"
