"""The memory that 16 windows take from a corpus of 2 GB, above that of the model."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

import sinklens as sl
from benchmarks.measuring import GB, GPT2, Figure, in_fresh_process, peak_bytes


def run() -> Iterator[Figure]:
    text = sl.read_text()
    forms = {
        "JSON lines": ("corpus.jsonl", json.dumps({"text": text}) + "\n"),
        "text with no line break": ("corpus.txt", text.replace("\n", " ")),
    }
    for form, (name, repeated) in forms.items():
        with TemporaryDirectory() as scratch:
            path, block = Path(scratch, name), (100 * repeated).encode()
            with path.open("wb") as file:
                while file.tell() < 2 * GB:
                    file.write(block)
            taken, added = in_fresh_process(_cost_of_windows, path)
        label = f"16 windows from 2 GB of {form}, MB above the model"
        yield Figure(label, added / 1e6, f"{taken:.1f} s", at_most=200)


def _cost_of_windows(path: Path) -> tuple[float, int]:
    """Return the seconds, and the peak memory less what the process held with the model alone."""
    model = sl.load_model(GPT2, device="cpu")
    held, start = psutil.Process().memory_info().rss, time.perf_counter()
    assert len(sl.make_windows(model, path, limit=16)) == 16
    return time.perf_counter() - start, peak_bytes() - held
