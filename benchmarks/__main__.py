"""`python -m benchmarks [NAME ...]`. Exits with 1 if a figure misses its target."""

import sys
from importlib import import_module

from sinklens.errors import check_choice

BENCHMARKS = (
    "loading",
    "attention",
    "census",
    "classifier",
    "patching",
    "generation",
    "trace",
    "filler",
    "reasoning",
    "audit",
    "training",
    "cache",
    "precision",
    "corpus",
    "backends",
    "scale",
    "long",
    "page",
    "large",
)

missed = False
for name in sys.argv[1:] or BENCHMARKS:
    check_choice("benchmark", name, BENCHMARKS)
    for figure in import_module(f"benchmarks.{name}").run():
        print(figure, flush=True)
        missed |= not figure.met
sys.exit(missed)
