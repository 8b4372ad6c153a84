"""Peak memory of whole commands at the papers' widths, and what streaming costs in time.

Streamed, memory does not grow with depth, so 8 layers are used unless SINKLENS_BENCH_LAYERS says
otherwise. The real models have 32, which takes 16 GB of temporary disk space.
"""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import sinklens as sl
from benchmarks.checkpoints import llama_8b, pythia_7b
from benchmarks.measuring import GB, Figure, best_times, command_figure

N_LAYERS = int(os.environ.get("SINKLENS_BENCH_LAYERS", 8))


def run() -> Iterator[Figure]:
    with TemporaryDirectory() as scratch:
        model = llama_8b(Path(scratch), N_LAYERS)
        yield command_figure("Llama 8B, layer 0 with its census", 4, model, "--layers 0 --limit 8")
        flags = "--analyses attention,displacement --limit 4"
        yield command_figure(f"Llama 8B, {N_LAYERS} layers", 6, model, flags)
    with TemporaryDirectory() as scratch:
        model = pythia_7b(Path(scratch), N_LAYERS)
        yield command_figure(
            f"Pythia 6.9B census, {N_LAYERS} layers", 6, model, "--analyses census"
        )
    with TemporaryDirectory() as scratch:
        yield _streaming_cost(llama_8b(Path(scratch), n_layers=3))


def _streaming_cost(folder: Path) -> Figure:
    streamed, resident = (
        sl.load_model(folder, device="cpu", max_memory=limit) for limit in (int(3 * GB), None)
    )
    pairs = sl.make_pairs(resident)
    works = [partial(sl.measure_attention, model, pairs) for model in (streamed, resident)]
    times = best_times(*works, rounds=2)
    if not streamed.blocks[0].attn.W_O.is_meta or resident.blocks[0].attn.W_O.is_meta:
        raise AssertionError("The models were not streamed and resident, as planned.")
    detail = f"{times[0]:.1f} s against {times[1]:.1f} s, 64 prompts, 3 layers at Llama 8B's width"
    return Figure("Streamed over resident, time", times[0] / times[1], detail, at_most=1.3)
