"""Memory that loading adds to the process at its peak, over the size of the weights."""

from collections.abc import Iterator

import psutil

from benchmarks.measuring import GB, GPT2, PYTHIA, SMOLLM2, Figure, in_fresh_process, peak_bytes


def run() -> Iterator[Figure]:
    for name in (SMOLLM2, PYTHIA, GPT2):
        added, weights = in_fresh_process(_load, name)
        detail = f"{added / GB:.2f} GB for {weights / GB:.2f} GB of weights"
        yield Figure(f"Peak memory of loading {name}", added / weights, detail, at_most=1.3)


def _load(name: str) -> tuple[int, int]:
    from sinklens import load_model

    before = psutil.Process().memory_info().rss
    model = load_model(name, device="cpu")
    weights = sum(weight.nbytes for weight in model.parameters())
    # Tied matrices count once.
    return peak_bytes() - before, weights - model.W_U.nbytes * model.checkpoint.is_tied
