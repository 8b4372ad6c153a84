"""Running a study: claim its folder, compute the chunks that it lacks, and put them together."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from sinklens.engine.loading import open_model
from sinklens.errors import SinklensError, noting_warnings
from sinklens.models.model import Model
from sinklens.models.wrapped.model import TransformersModel
from sinklens.progress import stages
from sinklens.results.files import write_atomically
from sinklens.results.manifest import Chunk, Manifest, with_notes
from sinklens.results.runs import PROMPTS, SUCCESSOR, read_result
from sinklens.results.storage import some_prompts
from sinklens.study.computing import compute_chunks
from sinklens.study.planning.identity import deciding_record
from sinklens.study.planning.plan import Plan
from sinklens.study.ranks import Share
from sinklens.study.storage import folder as folders
from sinklens.study.storage import successor
from sinklens.study.storage.chunks import ChunkStore, Outcome
from sinklens.study.storage.growth import Growth, IncompatibleRun, fresh_run, grown_run
from sinklens.study.storage.merging import Ending, finish
from sinklens.study.storage.rechecking import altered_results
from sinklens.study.trying import try_a_few_prompts


def run_study(plan: Plan, out: Path, share: Share, overwrite: bool = False) -> Ending:
    """Run, resume or grow a study in `out`. It is merged unless others are to do that."""
    with folders.locked(out, share.lock, wait=False):
        with noting_warnings() as loading_notes:
            model = _model_of(plan)
        folder, manifest = _claim(plan, model, out, share, overwrite, loading_notes)
        store = ChunkStore(folder, manifest)
        missing = missing_chunks(folder, manifest, share)
        # The trial takes no part of a progress bar that is open.
        with stages(0, 1) as next_stage:
            if share.index == 0:
                try_a_few_prompts(plan, model, missing)
            next_stage()
            compute_chunks(plan, model, store, missing)
        is_last = not share.is_rank or all(map(store.is_sound, manifest["chunks"]))
        if share.merges and is_last:
            return finish(out, of_successor=folder != out)
        failures: dict[str, str] = {}
        for name in share.of(manifest["chunks"]):
            failures |= store.failures(name)
        return Ending(None, failures)


def next_run(
    plan: Plan, out: Path, share: Share, overwrite: bool, altered: Collection[str] = ()
) -> tuple[Path, Growth]:
    """Return the folder that the study would work in, and what it would make of it.

    That is `out`, unless the study replaces the run that is there.
    """
    stored = folders.stored_manifest(out)
    folder, growth = out, None
    # Shards start in any order, and must not clear each other's chunks. An unfinished run resumes.
    if stored and (not overwrite or share.count > 1 or not stored["results"]):
        try:
            growth = grown_run(plan, out, stored, altered)
        except IncompatibleRun:
            if not overwrite:
                raise
    if stored and growth is None:
        folder = out / SUCCESSOR
        if begun := folders.stored_manifest(folder):
            with suppress(IncompatibleRun):
                growth = grown_run(plan, folder, begun, altered)
    growth = growth or fresh_run(plan)
    folders.check_free(out, stored, growth.manifest, plan.study.input_files)
    return folder, growth


def missing_chunks(out: Path, manifest: Manifest, share: Share) -> dict[str, Chunk]:
    """Return this process's chunks that lack something, each with the results that it lacks."""
    store, missing = ChunkStore(out, manifest), {}
    for name in share.of(manifest["chunks"]):
        chunk = manifest["contents"][name]
        if not store.is_sound(name):
            missing[name] = chunk
        elif failures := store.failures(name):
            missing[name] = chunk | {"results": list(failures)}
    return missing


def _model_of(plan: Plan) -> Model:
    checkpoint = plan.checkpoint
    if checkpoint.family or not plan.parts.is_remote:
        return open_model(checkpoint, plan.budget)
    model = TransformersModel(checkpoint.skeleton, checkpoint.tokenizer, checkpoint.cfg)
    model.checkpoint = checkpoint
    return model


def _claim(
    plan: Plan, model: Model, out: Path, share: Share, overwrite: bool, loading_notes: list[str]
) -> tuple[Path, Manifest]:
    """Make a folder this study's, and return it with its manifest."""
    with folders.locked(out, "manifest", wait=True):
        successor.finish_replacing(out)
        folder, growth = next_run(plan, out, share, overwrite)
        altered: set[str] = set()
        # What rules out the stored run may lead to a successor, whose numbers need the check too.
        while found := set(altered_results(plan, model, folder, growth)) - altered:
            altered |= found
            folder, growth = next_run(plan, out, share, overwrite, altered)
        # `sinklens merge` would take an abandoned successor for these shards' work.
        is_abandoned = folder == out and not share.merges
        if is_abandoned or (folder != out and not growth.kept):
            successor.discard(out / SUCCESSOR)
        if stored := folders.stored_manifest(folder):
            store = ChunkStore(folder, stored)
            dropped = [store.path(name) for name in stored["chunks"] if name not in growth.kept]
            folders.remove(folder, [path.relative_to(folder).as_posix() for path in dropped])
        manifest = with_notes(growth.manifest, loading_notes)
        if plan.parts.is_remote and not manifest["results"]:
            manifest["dtype"] = "unknown"
        elif plan.parts.is_remote and stored:
            manifest["dtype"] = stored["dtype"]
        folders.write_manifest(folder, manifest)
        lines = (json.dumps(deciding_record(pair)) + "\n" for pair in plan.pairs)
        write_atomically(folder / PROMPTS, "".join(lines))
        _restore_chunks(folder, manifest)
    return folder, manifest


def _restore_chunks(out: Path, manifest: Manifest) -> None:
    """Cut the chunks whose files are gone out of the results that they were merged into."""
    store, merged_results = ChunkStore(out, manifest), {}
    for name in manifest["merged"]:
        if store.path(name).exists():
            continue
        chunk = manifest["contents"][name]
        outcome = Outcome(notes=chunk.get("notes", []))
        with suppress(SinklensError):
            for result in chunk["results"]:
                # Stored as a failure, it is computed again.
                if reason := (manifest["failures"] | manifest["undefined"]).get(result):
                    outcome.failures[result] = reason
                    continue
                if result not in merged_results:
                    merged_results[result] = read_result(out / f"{result}.nc")
                rows = slice(chunk["start"], chunk["stop"])
                outcome.results[result] = some_prompts(merged_results[result], rows)
            store.write(name, outcome)
