"""Running a study: compute the chunks that its folder lacks, then put them together."""

from collections.abc import Iterator
from pathlib import Path

import xarray as xr
from tqdm.auto import tqdm

from sinklens.models.blocks import Model
from sinklens.models.loading import model_on_demand
from sinklens.prompts.prompt import as_json_lines
from sinklens.results.storage import join_results
from sinklens.study import folder as folders
from sinklens.study.chunks import ChunkStore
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


def _compute_missing(plan: Plan, store: ChunkStore, mine: set[str]) -> None:
    model = model_on_demand(plan.checkpoint, plan.budget)
    for task in plan.tasks:
        chunks = {name: pairs for name, pairs in task.chunks.items() if name in mine}
        missing = [name for name in chunks if not store.is_sound(name)]
        with tqdm(
            None, task.name, len(chunks), initial=len(chunks) - len(missing), unit="chunk"
        ) as bar:
            for start in range(0, len(missing), task.chunks_at_once):
                names = missing[start : start + task.chunks_at_once]
                earlier = [_results_of(task.after, model, store)] if task.after else []
                pairs = [pair for name in names for pair in chunks[name]]
                parts = _split(task.compute(model, pairs, *earlier), task.chunk_size, len(names))
                for name, part in zip(names, parts, strict=True):
                    store.write(name, part)
                    bar.update()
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
