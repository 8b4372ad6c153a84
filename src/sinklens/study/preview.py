"""Saying what a study will do, before it does."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from sinklens.errors import SinklensError
from sinklens.limits import format_size
from sinklens.results.manifest import Chunk
from sinklens.study.planning.plan import Plan
from sinklens.study.ranks import Share
from sinklens.study.running import missing_chunks, next_run
from sinklens.study.storage.chunks import ChunkStore
from sinklens.study.storage.folder import stored_manifest
from sinklens.study.storage.growth import Growth
from sinklens.study.timing import roughly, seconds_for


def downloads(plans: Sequence[Plan]) -> str:
    sizes: dict[str, dict[Path, int]] = {}
    for plan in plans:
        # A file that cannot be reached is reported by the study that needs it.
        with suppress(SinklensError):
            for source, files in plan.sources():
                for file in files:
                    if size := source.download_size(file):
                        sizes.setdefault(source.name, {})[source.folder / file] = size
    totals = {name: sum(files.values()) for name, files in sizes.items()}
    models = ", ".join(f"{name} {format_size(size)}" for name, size in totals.items())
    amount = f"{format_size(sum(totals.values()))} ({models})" if totals else "nothing"
    return f"To download: {amount}."


def work_left(plan: Plan, out: Path, share: Share, overwrite: bool) -> dict[str, Chunk]:
    """Return the chunks that a run would compute. Nothing is written."""
    folder, growth = next_run(plan, out, share, overwrite)
    return _chunks_left(growth, folder, share)


def _chunks_left(growth: Growth, out: Path, share: Share) -> dict[str, Chunk]:
    manifest = growth.manifest
    store, missing, left = ChunkStore(out, manifest), missing_chunks(out, manifest, share), {}
    for name in share.of(manifest["chunks"]):
        is_restored = name in manifest["merged"] and not store.path(name).exists()
        if name not in growth.kept:
            left[name] = manifest["contents"][name]
        elif name in missing and not is_restored:
            left[name] = missing[name]
    return left


def describe(plan: Plan, out: Path, share: Share, overwrite: bool) -> Iterator[str]:
    """Yield the lines of `--dry-run`."""
    stored = stored_manifest(out)
    folder, growth = next_run(plan, out, share, overwrite)
    cfg, left = plan.checkpoint.cfg, _chunks_left(growth, folder, share)
    longest = max(len(pair.filled_ids) for pair in plan.pairs)
    where = "a server" if plan.parts.is_remote else f"{cfg.device}, in {plan.study.dtype}"
    yield f"{plan.study.model} on {where}, into {out}"
    if plan.study.reads_windows:
        yield f"Windows: {len(plan.pairs):,}, of {longest:,} tokens."
    else:
        yield f"Prompts: {len(plan.pairs):,}, of up to {longest:,} tokens with the filler."
    if stored and folder != out:
        names_stored = ", ".join(stored["expected_results"])
        yield f"The stored run would be deleted, once this one is whole: {names_stored}."
    for task in plan.tasks:
        for name in task.results:
            lacking = [chunk for chunk in left.values() if name in chunk["results"]]
            todo = [chunk["stop"] - chunk["start"] for chunk in lacking]
            rest = "done already" if share.count == 1 else "done or another shard's"
            counts = f"{sum(todo):,} prompts to compute, {len(task.pairs) - sum(todo):,} {rest}"
            yield f"  {name}: {counts if task.pairs else 'to compute' if todo else rest}"
    names = {chunk["task"] for chunk in left.values()}
    local = {task.name: task.need for task in plan.tasks if not task.need.is_remote}
    busy = [need for name, need in local.items() if name in names]
    streams = any(plan.budget.streams(need) for need in busy)
    peak = max(map(plan.budget.peak, busy), default=0)
    if busy:
        how = ", a block at a time" if streams else ""
        yield (
            f"Expected peak memory: {format_size(peak)}{how}. "
            f"The budget is {format_size(plan.budget.limit)}."
        )
        here = {name: chunk for name, chunk in left.items() if chunk["task"] in local}
        besides = "reading the weights again and again" if streams else "loading"
        if not names <= set(local):
            besides += ", the server's work"
        yield (
            f"Expected time: {roughly(seconds_for(plan, here))}, besides {besides} and the report. "
            "This is a rough estimate."
        )
    else:
        yield "Expected peak memory: only what the report takes. No model has to run here."
