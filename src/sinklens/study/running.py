"""Running a study: compute the chunks that its folder lacks, then put them together."""

from collections.abc import Collection, Iterator
from pathlib import Path

import xarray as xr

from sinklens.models.backend import Model
from sinklens.models.loading import model_on_demand
from sinklens.models.memory import block_bytes
from sinklens.progress import showing, steps
from sinklens.prompts.prompt import as_json_lines
from sinklens.results.storage import join_results
from sinklens.study import folder as folders
from sinklens.study.chunks import FOLDER, ChunkStore
from sinklens.study.merging import merge
from sinklens.study.plan import Plan
from sinklens.study.ranks import Share
from sinklens.study.task import Results, Task


def run_study(plan: Plan, out: Path, share: Share, overwrite: bool = False) -> Path | None:
    """Run or resume a study in `out`. Returns its report's path, if this process writes it."""
    folders.check_input_is_safe(out, plan.study.prompts)
    manifest = plan.manifest()
    with folders.locked(out, f"shard-{share.index}-of-{share.count}", wait=False):
        if share.leads:
            prompts = as_json_lines(pair.prompt for pair in plan.pairs)
            # Shards start in any order, and must not clear each other's chunks.
            folders.claim(out, manifest, prompts, overwrite, keep_same=not share.merges)
        share.wait_for_all()
        _compute_missing(plan, ChunkStore(out, manifest), share.of(manifest["chunks"]))
        share.wait_for_all()
        return merge([out], out) if share.merges else None


def work_left(plan: Plan, out: Path) -> float:
    """In units that compare between models, for the time left."""
    done = {path.stem for path in (out / FOLDER).glob("*.zip")}
    costs = (_cost(task, task.chunks.keys() - done) for task in plan.tasks)
    return sum(costs) * block_bytes(plan.checkpoint.cfg)


def _cost(task: Task, chunks: Collection[str]) -> float:
    return task.cost * len(chunks) / len(task.chunks)


def _compute_missing(plan: Plan, store: ChunkStore, mine: set[str]) -> None:
    model = model_on_demand(plan.checkpoint, plan.budget)
    work = [
        (task, [name for name in task.chunks if name in mine and not store.is_sound(name)])
        for task in plan.tasks
    ]
    work = [(task, missing) for task, missing in work if missing]
    with showing(plan.study.model, 0, wanted=bool(work)):
        for task, missing in steps(work, [_cost(*each) for each in work]):
            chunks, title = task.chunks, task.name
            with showing(title, sum(len(chunks[name]) for name in missing), wanted=True):
                for start in steps(range(0, len(missing), task.chunks_at_once)):
                    names = missing[start : start + task.chunks_at_once]
                    earlier = [_results_of(task.after, model, store)] if task.after else []
                    pairs = [pair for name in names for pair in chunks[name]]
                    results = task.compute(model, pairs, *earlier)
                    for name, part in zip(
                        names, _split(results, task.chunk_size, len(names)), strict=True
                    ):
                        store.write(name, part)
    model.weight_store.release()


def _split(results: Results, size: int, n_chunks: int) -> Iterator[Results]:
    """What is not per prompt, such as the examples, goes with the first chunk."""

    def part(result: xr.Dataset, number: int) -> xr.Dataset:
        own = result.isel(prompt=slice(number * size, (number + 1) * size), missing_dims="ignore")
        return (
            own[[name for name in own.data_vars if "prompt" in own[name].dims]] if number else own
        )

    for number in range(n_chunks):
        yield {name: part(result, number) for name, result in results.items()}


def _results_of(task: Task, model: Model, store: ChunkStore) -> Results:
    """Chunks that belong to another shard, and are not there yet, are computed but not stored."""
    return join_results(
        store.read(name) if store.is_sound(name) else task.compute(model, pairs)
        for name, pairs in task.chunks.items()
    )
