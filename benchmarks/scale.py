"""Many prompts: a whole run at ten times the size."""

from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import sinklens as sl
from benchmarks.measuring import GB, GPT2, Figure, command_cost
from sinklens.prompts.prompt import as_json_lines


def run() -> Iterator[Figure]:
    costs = []
    for size in (32, 320):
        with TemporaryDirectory() as scratch:
            prompts = Path(scratch, "prompts.jsonl")
            prompts.write_text(as_json_lines(islice(cycle(sl.read_prompts()), size)))
            flags = f"--prompts {prompts} --analyses attention --controls none"
            costs.append(command_cost(GPT2, flags.split(), Path(scratch, "run")))
    (few_time, few_peak), (time, peak) = costs
    detail = f"{time:.0f} s against {few_time:.0f} s"
    yield Figure("Ten times the prompts, to the report, time", time / few_time, detail, at_most=11)
    detail = f"{peak / GB:.2f} GB against {few_peak / GB:.2f} GB"
    yield Figure("The same, memory", peak / few_peak, detail, at_most=1.2)
