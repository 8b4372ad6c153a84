"""Many prompts: the time of their summary, and a whole run at ten times the size."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import xarray as xr

import sinklens as sl
from benchmarks.measuring import GB, GPT2, Figure, command_cost, seconds, speed_up
from sinklens.prompts.prompt import as_json_lines

_N_PROMPTS, _N_RESAMPLES = 13_000, 2_000


def run() -> Iterator[Figure]:
    model = sl.load_model(GPT2, device="cpu")
    few = sl.measure_attention(model, sl.make_pairs(model)[:8], controls=sl.CONTROLS, n_examples=0)
    many = few.isel(prompt=np.arange(_N_PROMPTS) % 8).assign_coords(prompt=range(_N_PROMPTS))
    ours, plain = seconds(partial(sl.summarize, many)), seconds(partial(_plain_bootstrap, many))
    yield speed_up("Summary of 13,000 prompts, over a plain bootstrap", plain, ours, 5)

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


def _plain_bootstrap(result: xr.Dataset) -> None:
    """Each variable with draws of its own, and its sums and counts as float64 products."""
    for variable in result.data_vars.values():
        if variable.dtype.kind == "f":
            values, chances = variable.values.reshape(_N_PROMPTS, -1), [1 / _N_PROMPTS] * _N_PROMPTS
            counts = np.random.default_rng(0).multinomial(_N_PROMPTS, chances, _N_RESAMPLES) * 1.0
            means = counts @ np.nan_to_num(values) / (counts @ ~np.isnan(values))
            np.quantile(means, [0.025, 0.975], axis=0)
