"""Which chunks a study needs in a folder, given those that the folder's run has already.

Stored numbers are kept wherever the study would compute the same ones. If it would change or drop
any, it is refused. A result that has failed is the exception: it may be mended or left out.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, groupby
from pathlib import Path

from sinklens.analyses.base.tasks import Task
from sinklens.digests import digest
from sinklens.errors import SinklensError
from sinklens.results.manifest import Chunk, Manifest
from sinklens.results.runs import read_run_prompts
from sinklens.study.planning.identity import (
    deciding_record,
    prompts_digest,
    same_weights,
    tokens_digest,
)
from sinklens.study.planning.plan import Plan
from sinklens.study.settings.reading import ReadingSettings
from sinklens.study.settings.study import Study
from sinklens.study.storage.chunks import ChunkStore
from sinklens.study.storage.differences import differences, first_changed_prompt

_OTHER_PROMPTS = "a list of prompts may only have new ones added at its end"


class IncompatibleRun(SinklensError):
    """The folder holds numbers that the study would change or drop."""


@dataclass(frozen=True)
class Growth:
    """A study's manifest in a folder, and the stored chunks that it keeps."""

    manifest: Manifest
    kept: Collection[str] = ()


def fresh_run(plan: Plan) -> Growth:
    return Growth(_with_chunks(plan, plan.empty_manifest(), {}))


def grown_run(plan: Plan, folder: Path, stored: Manifest, altered: Collection[str] = ()) -> Growth:
    """Keep every chunk of `stored` that still holds, and add the missing ones.

    `altered` names the results that have given other numbers when they were computed again.
    """
    if not stored["identity"]["results"]:
        raise IncompatibleRun(
            f"{folder} holds a run of sinklens 0.1, whose methods have been corrected since, so it "
            "cannot grow. It still opens. Choose another --out."
        )
    manifest, store = plan.empty_manifest(), ChunkStore(folder, stored)
    tasks = {task.name: task for task in plan.tasks}
    failed = {
        *stored["failures"],
        *(result for name in store.stamps for result in store.failures(name)),
    }
    same_size = stored["settings"]["chunk_size"] == plan.study.chunk_size
    kept: dict[str, Chunk] = {}
    objections: list[str] = []
    for name, chunk in stored["contents"].items():
        task = tasks.get(chunk["task"])
        is_done = name in stored["merged"] or store.path(name).exists()
        with_numbers = set(chunk["results"]) - set(store.failures(name)) if is_done else set()
        still_holding = []
        for result in chunk["results"]:
            study_changes, result_changes = _changes(
                stored, manifest, chunk, task, result, result in altered
            )
            if not study_changes and not result_changes:
                still_holding.append(result)
            elif result in with_numbers:
                objections += study_changes if result in failed else study_changes + result_changes
        # One that is only planned is kept too: another shard may be computing it.
        if task and still_holding and (is_done or same_size) and _can_stay(chunk, task):
            kept[name] = chunk | {"results": still_holding}
    if _OTHER_PROMPTS in objections:
        records = list(map(deciding_record, plan.pairs))
        changes = _source_changes(stored, manifest)
        with suppress(SinklensError):
            changes += first_changed_prompt(read_run_prompts(folder), records)
        others = [phrase for phrase in objections if phrase != _OTHER_PROMPTS]
        objections = [*others, *(changes or ["an analysis's own prompts differ"]), _OTHER_PROMPTS]
    if objections:
        raise IncompatibleRun(
            f"{folder} holds another run: {'; '.join(dict.fromkeys(objections))}. Choose another "
            "--out, or pass --overwrite to replace it."
        )
    before, now = stored["settings"], manifest["settings"]
    # What `sinklens report` was given stays, unless the run's own setting has changed since.
    manifest["report"] = {
        key: value
        for key, value in stored.get("report", {}).items()
        if before.get(key) == now.get(key)
    }
    manifest["results"] = stored["results"]
    manifest["merged"] = [name for name in stored["merged"] if name in kept]
    for key in ("failures", "undefined"):
        manifest[key] = {
            name: reason
            for name, reason in stored[key].items()
            if name in manifest["expected_results"]
        }
    return Growth(_with_chunks(plan, manifest, kept), kept)


def _changes(
    old: Manifest, new: Manifest, chunk: Chunk, task: Task | None, result: str, is_altered: bool
) -> tuple[list[str], list[str]]:
    """Say why a chunk's numbers for one result would not be the study's.

    The first list has the changes to the whole study, and the second those to this result alone.
    """
    study_changes, result_changes = [], []
    if not same_weights(old["identity"]["weights"], new["identity"]["weights"]):
        if old["revision"] != new["revision"]:
            study_changes.append(f'weights was "{old["revision"]}" and is now "{new["revision"]}"')
        else:
            study_changes.append(f"weights was {old['model']} as it then stood, and now differs")
    before, now = old["identity"]["results"][result], new["identity"]["results"].get(result)
    if now is None or task is None:
        result_changes.append(
            f"it has {result}, which these analyses leave out (name it too, to keep it)"
        )
        return study_changes, result_changes
    if before["method_version"] != now["method_version"]:
        result_changes.append(
            f"the method of {result} was version {before['method_version']} and is now version "
            f"{now['method_version']}, which gives other numbers (see CHANGELOG.md)"
        )
        return study_changes, result_changes
    for key, phrase in differences(before, now).items():
        is_shared = key.partition(".")[0] in set(Study.model_fields) - {"options", "controls"}
        (study_changes if is_shared else result_changes).append(phrase)
    if is_altered:
        result_changes.append(
            f"a stored prompt of {result} now gets other numbers, so your code, or something that "
            "it reads, has changed (or it draws random numbers with no seed)"
        )
    if not task.after or task.n_consulted:
        study_changes += _prompt_changes(
            chunk, task, is_explained=bool(study_changes or result_changes)
        )
    return study_changes, result_changes


def _source_changes(old: Manifest, new: Manifest) -> list[str]:
    """Say which of the settings that choose the prompts differ."""
    keys = ["prompts", "text", "window_tokens", "task", "difficulty", "task_seed", "examples"]
    keys += ["shots", *ReadingSettings.model_fields]
    before, now = ({key: run["settings"].get(key) for key in keys} for run in (old, new))
    return list(differences(before, now).values())


def _prompt_changes(chunk: Chunk, task: Task, is_explained: bool) -> Iterator[str]:
    pairs = task.pairs[chunk["start"] : chunk["stop"]]
    if chunk["stop"] > len(task.pairs):
        names = ", ".join(chunk["results"])
        yield f"it has more prompts of {names} than this limit of {len(task.pairs)}"
    elif prompts_digest(pairs) != chunk["prompts"]:
        yield _OTHER_PROMPTS
    elif not is_explained and tokens_digest(pairs) != chunk["tokens"].partition("+")[0]:
        yield (
            "the prompts now get other tokens, from other examples, another tokenizer or a "
            "correction in how they are written (see CHANGELOG.md)"
        )


def _can_stay(chunk: Chunk, task: Task) -> bool:
    """False for a chunk that has to be computed again, together with further prompts."""
    if task.n_consulted:
        return chunk["tokens"] == _input_digest(task, chunk["start"], chunk["stop"])
    if task.chunk_size is None:
        return (chunk["stop"], chunk["tokens"]) == (len(task.pairs), _input_digest(task, 0, None))
    # The first chunk must hold all the prompts that figures show as examples.
    return chunk["start"] > 0 or chunk["stop"] >= min(task.n_examples, len(task.pairs))


def _input_digest(task: Task, start: int, stop: int | None) -> str:
    """Digest a chunk's tokens, with the number of any other prompts that it depends on."""
    tokens = tokens_digest(task.pairs[start:stop])
    if task.n_consulted:
        return f"{tokens}+{task.n_consulted}"
    if task.after and task.pairs:
        return digest([tokens, task.pairs[0].index, len(task.after.pairs)])
    return tokens


def _with_chunks(plan: Plan, manifest: Manifest, kept: dict[str, Chunk]) -> Manifest:
    """Return the manifest with the kept chunks, and with new ones for all that those lack."""
    contents, identity = dict(kept), manifest["identity"]
    for task in plan.tasks:
        free_names = (name for n in count() if (name := f"{task.name}-{n:05d}") not in kept)
        for start, stop, results in _gaps(task, kept.values()):
            name = next(free_names)
            chunk: Chunk = {
                "task": task.name,
                "results": results,
                "start": start,
                "stop": stop,
                "prompts": prompts_digest(task.pairs[start:stop]),
                "tokens": _input_digest(task, start, stop),
                "stamp": "",
            }
            deciding = [identity["weights"], *(identity["results"][result] for result in results)]
            contents[name] = chunk | {"stamp": digest([name, chunk, deciding])}
    is_finished = list(contents) == manifest["merged"]
    return manifest | {"chunks": list(contents), "contents": contents, "finished": is_finished}


def _gaps(task: Task, chunks: Collection[Chunk]) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the ranges of prompts that lack the same results, cut where a new run's chunks are."""
    n_prompts = len(task.pairs)
    # A task that reads no prompts has one empty chunk.
    lacking = [list(task.results) for _ in range(n_prompts or 1)]
    for chunk in chunks:
        if chunk["task"] == task.name:
            for row in range(chunk["start"], chunk["stop"] or 1):
                lacking[row] = [name for name in lacking[row] if name not in chunk["results"]]
    size = task.chunk_size or len(lacking)
    for (_, results), rows in groupby(range(len(lacking)), lambda row: (row // size, lacking[row])):
        if results:
            start, *others = rows
            yield start, min(start + len(others) + 1, n_prompts), results
