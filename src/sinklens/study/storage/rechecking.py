"""Before a run goes on, seeing that a user's code still gives the numbers that are stored.

Such code may import or read anything, so no list of files can vouch for it. One stored prompt is
computed again instead.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import xarray as xr

from sinklens.analyses.base.tasks import Task
from sinklens.errors import SinklensError
from sinklens.models.model import Model
from sinklens.results.manifest import Chunk
from sinklens.results.runs import read_result
from sinklens.results.storage import some_prompts
from sinklens.results.upgrade import up_to_date
from sinklens.study.planning.plan import Plan
from sinklens.study.settings.user_code import DIGEST_OF
from sinklens.study.storage.chunks import ChunkStore
from sinklens.study.storage.growth import Growth

# Shares of a variable's largest value. A prompt alone is rounded otherwise than among others, so
# one that misses the first tolerance is computed once more, in its own chunk.
_ALONE, _IN_ITS_CHUNK = 1e-5, 1e-4


def altered_results(plan: Plan, model: Model, folder: Path, growth: Growth) -> list[str]:
    """Name the stored results that depend on a user's code, and now get other numbers."""
    store, tasks = ChunkStore(folder, growth.manifest), {task.name: task for task in plan.tasks}
    unchecked = {
        result
        for result, identity in growth.manifest["identity"]["results"].items()
        if any(key.startswith(DIGEST_OF) for key in identity)
    }
    altered = []
    for name in growth.kept:
        chunk = store.contents[name]
        task, wanted = tasks[chunk["task"]], unchecked & set(chunk["results"])
        # A task that follows another is as right as that one's results.
        if not wanted or task.after:
            continue
        for result, stored in _stored(store, name, folder, growth).items():
            if result in wanted:
                unchecked.remove(result)
                if not _is_reproduced(task, model, chunk, result, stored):
                    altered.append(result)
    return altered


def _stored(store: ChunkStore, name: str, folder: Path, growth: Growth) -> dict[str, xr.Dataset]:
    """Read a chunk from its file, or else from the results that it was merged into."""
    if store.is_sound(name):
        stored = store.read(name).results
        return {result: up_to_date(result, part) for result, part in stored.items()}
    if name not in growth.manifest["merged"]:
        return {}
    chunk = store.contents[name]
    return {
        result: some_prompts(
            read_result(folder / f"{result}.nc"), slice(chunk["start"], chunk["stop"])
        )
        for result in chunk["results"]
        if result in growth.manifest["results"] and (folder / f"{result}.nc").exists()
    }


def _is_reproduced(task: Task, model: Model, chunk: Chunk, result: str, stored: xr.Dataset) -> bool:
    pairs = list(task.pairs[chunk["start"] : chunk["stop"]])
    rounding = 8 * torch.finfo(model.cfg.dtype).eps
    attempts: Sequence[tuple[int, float]] = [
        (1, _ALONE),
        (len(pairs), max(_IN_ITS_CHUNK, rounding)),
    ]
    for n_prompts, tolerance in attempts:
        try:
            again = task.compute(model, pairs[:n_prompts], [result])[result]
        except SinklensError:
            return False
        if _agree(some_prompts(stored, slice(n_prompts)), again, tolerance):
            return True
    return False


def _agree(stored: xr.Dataset, again: xr.Dataset, tolerance: float) -> bool:
    def per_prompt(result: xr.Dataset) -> dict[object, xr.DataArray]:
        return {
            name: values
            for name, values in result.data_vars.items()
            if "prompt" in values.dims and values.dtype.kind == "f"
        }

    before, now = per_prompt(stored), per_prompt(again)
    if before.keys() != now.keys():
        return False
    for name, old in before.items():
        if old.dims != now[name].dims:
            return False
        # A stored prompt is padded to the longest of its chunk.
        old, new = xr.align(old, now[name], join="inner")
        scale = np.abs(old.values[np.isfinite(old.values)]).max(initial=0)
        if not np.allclose(new, old, rtol=0, atol=tolerance * scale, equal_nan=True):
            return False
    return True
