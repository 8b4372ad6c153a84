"""From a run's chunks, in one folder or several, to its results. No model is needed."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xarray as xr

from sinklens.errors import SinklensError, Undefined, noting_warnings, warn
from sinklens.results.csv import write_csv
from sinklens.results.experiment import with_experiments
from sinklens.results.exports import EXPORTED_FILES, write_exports
from sinklens.results.files import write_atomically
from sinklens.results.manifest import Manifest, with_notes
from sinklens.results.responses import classify_responses
from sinklens.results.runs import (
    PROMPTS,
    REPORT,
    SUCCESSOR,
    failures_in_words,
    read_manifest,
    read_run_prompts,
)
from sinklens.results.storage import join_results, to_bytes
from sinklens.results.summary import summarize
from sinklens.study.reporting import write_run_report
from sinklens.study.storage import folder as folders
from sinklens.study.storage import successor
from sinklens.study.storage.chunks import ChunkStore, Outcome
from sinklens.study.storage.differences import differences

DERIVED_RESULTS = {"responses": (("attention", "census"), classify_responses)}
"""Results that need no model: each with those that it needs, and its function of the first."""


@dataclass(frozen=True)
class Ending:
    """How a command on a run ended: with its report, if it wrote one, and with what failed."""

    report: Path | None
    failures: Mapping[str, str]


def derived_from(results: Collection[str]) -> list[str]:
    return [name for name, (needed, _) in DERIVED_RESULTS.items() if set(needed) <= set(results)]


def merge(shards: Sequence[Path], out: Path) -> Ending:
    """Put the shards in these folders together, as the run in `out`."""
    if list(shards) == [out]:
        return finish(out, of_successor=True)
    _gather(shards, out)
    return finish(out, of_successor=False)


def finish(out: Path, of_successor: bool) -> Ending:
    """Write the results, the summary and the report of the run in `out`, or of its successor."""
    # Read first, so that no lock is left in a folder that holds no run.
    read_manifest(out)
    with folders.locked(out, "manifest", wait=True):
        successor.finish_replacing(out)
        # Another rank may have moved the successor in by now.
        if not of_successor or successor.newest(out) == out:
            return _write_results(out)
        has_results = bool(read_manifest(out)["results"])
        try:
            ending = _write_results(out / SUCCESSOR, must_be_whole=has_results)
        except SinklensError as error:
            if not _has_numbers(out / SUCCESSOR):
                successor.discard(out / SUCCESSOR)
            raise SinklensError(
                f"{error}\nThe earlier run in {out} is kept, since the new one is not whole. Mend "
                "that and repeat the command, or choose another --out."
            ) from error
        successor.replace_run(out)
        return Ending(out / REPORT, ending.failures)


def _has_numbers(folder: Path) -> bool:
    """Whether a run holds any result, or lacks a chunk that a shard may yet write."""
    store = ChunkStore(folder, read_manifest(folder))
    return any(not store.is_sound(name) or store.read(name).results for name in store.contents)


def _write_results(folder: Path, must_be_whole: bool = False) -> Ending:
    """Join a folder's chunks. If a result that it had has failed, all stay as they were."""
    manifest = read_manifest(folder)
    with noting_warnings() as notes:
        chunks = {name: store.read(name) for name, store in _locate(manifest, [folder]).items()}
        outcome = _joined(manifest, list(chunks.values()))
        results, failures = outcome.results, outcome.failures
        versions = _versions(manifest, results)
    for name, chunk in chunks.items():
        if chunk.notes:
            manifest["contents"][name]["notes"] = chunk.notes
    manifest = with_notes(manifest, notes)
    manifest["failures"], manifest["undefined"] = failures, outcome.undefined
    would_lose_results = bool(failures.keys() & set(manifest["results"]))
    if not results or would_lose_results or (must_be_whole and failures):
        folders.write_manifest(folder, manifest)
        cause = failures_in_words(failures) or " ".join(dict.fromkeys(outcome.undefined.values()))
        kept = f"\nThe run in {folder} keeps its earlier results." if would_lose_results else ""
        raise SinklensError(cause + kept)
    for name, result in results.items():
        write_atomically(folder / f"{name}.nc", to_bytes(result))
        if name in EXPORTED_FILES:
            write_exports(folder, result)
    write_csv(summarize(*results.values()), folder / folders.SUMMARY)
    if "behaviour" in results:
        write_atomically(folder / folders.GENERATIONS, _generations(results["behaviour"]))
    if "own_reasoning" in results:
        text = _with_reasoning(read_run_prompts(folder), results["own_reasoning"])
        write_atomically(folder / folders.REASONED_PROMPTS, text)
    # A server computes in a dtype of its own.
    if dtypes := {result.attrs["dtype"] for result in results.values() if "dtype" in result.attrs}:
        manifest["dtype"] = "; ".join(sorted(dtypes))
    manifest["results"], manifest["merged"] = list(results), manifest["chunks"]
    manifest["finished"], manifest["versions"] = True, versions
    folders.write_manifest(folder, manifest)
    folders.remove_partial(folder, manifest)
    return Ending(write_run_report(folder, manifest, results), failures)


def _joined(manifest: Manifest, chunks: Sequence[Outcome]) -> Outcome:
    """Join each result's chunks. One that failed or is undefined in any chunk is left out whole."""
    whole = Outcome()
    # In the order of the work, so that a cause comes before what it cost.
    for chunk in chunks:
        for name, reason in chunk.failures.items():
            whole.failures.setdefault(name, reason)
        for name, reason in chunk.undefined.items():
            whole.undefined.setdefault(name, reason)
    # The same weights may have been given under several names.
    names = {"model": manifest["model"], "revision": manifest["revision"]}
    for name in manifest["expected_results"]:
        parts = [{name: chunk.results[name]} for chunk in chunks if name in chunk.results]
        if not parts or name in whole.failures or name in whole.undefined:
            continue
        try:
            result = whole.results[name] = join_results(parts)[name]
        except SinklensError as error:
            whole.failures[name] = str(error)
            continue
        result.attrs |= {key: value for key, value in names.items() if key in result.attrs}
    for name in derived_from(whole.results):
        if name in manifest["expected_results"]:
            needed, derive = DERIVED_RESULTS[name]
            try:
                whole.results[name] = derive(whole.results[needed[0]])
            except Undefined as error:
                whole.undefined[name] = str(error)
    whole.results = with_experiments(whole.results, manifest["prompt_set"])
    return whole


def _versions(manifest: Manifest, results: dict[str, xr.Dataset]) -> dict[str, str]:
    """Return each library's versions in the chunks, with "; " between them if there are several."""
    used = {}
    for library, planned in manifest["versions"].items():
        written = (result.attrs.get(f"{library}_version", planned) for result in results.values())
        used[library] = "; ".join(sorted(set("; ".join(written).split("; "))))
    if mixed := [f"{library} {versions}" for library, versions in used.items() if ";" in versions]:
        warn(f"This run's chunks come from several library versions: {', '.join(mixed)}.")
    return used


def _generations(behaviour: xr.Dataset) -> str:
    table = behaviour[["generation", "answer", "correct", "finished", "n_tokens"]].to_dataframe()
    return table.reset_index().to_json(orient="records", lines=True)


def _with_reasoning(records: Sequence[Mapping[str, Any]], written: xr.Dataset) -> str:
    """Return the prompts that have reasoning, the model's own included, as a file of prompts."""
    return "".join(
        json.dumps({**records[index], "reasoning": reasoning}) + "\n"
        for index, reasoning in written["reasoning"].to_series().to_dict().items()
        if reasoning
    )


def _gather(shards: Sequence[Path], out: Path) -> None:
    if out.resolve() in [shard.resolve() for shard in shards]:
        raise SinklensError(f"{out} is one of the shards. Merge them into a folder of its own.")
    shards = [successor.newest(shard) for shard in shards]
    manifest, stored = read_manifest(shards[0]), folders.stored_manifest(out)
    stamps = ChunkStore(out, manifest).stamps
    others = {shard: read_manifest(shard) for shard in shards[1:]}
    for shard, other in (others | ({out: stored} if stored else {})).items():
        others_stamps = ChunkStore(shard, other).stamps
        # An earlier merge of the same run, before it grew, may lie in `out`.
        if others_stamps != stamps and not (
            shard == out and others_stamps.items() <= stamps.items()
        ):
            changes = list(differences(manifest["identity"], other["identity"]).values())
            raise SinklensError(
                f"{shards[0]} and {shard} hold different runs: "
                f"{'; '.join(changes[:3]) or 'their chunks differ'}. Merge only the shards of one "
                "command, into a folder with no other run."
            )
    stores = _locate(manifest, shards)
    folders.check_free(out, stored, manifest)
    with folders.locked(out, "manifest", wait=True):
        successor.finish_replacing(out)
        # An earlier merge stays open until this one is whole.
        manifest["results"] = stored["results"] if stored else []
        manifest["merged"] = stored["merged"] if stored else []
        manifest["finished"] = False
        notes = [note for other in others.values() for note in other["notes"]]
        folders.write_manifest(out, with_notes(manifest, notes))
        write_atomically(out / PROMPTS, (shards[0] / PROMPTS).read_bytes())
        target = ChunkStore(out, manifest)
        for name, store in stores.items():
            write_atomically(target.path(name), store.path(name).read_bytes())


def _locate(manifest: Manifest, shards: Sequence[Path]) -> dict[str, ChunkStore]:
    """Find the one store that has each chunk."""
    stores = [ChunkStore(shard, manifest) for shard in shards]
    found = {
        name: [store for store in stores if store.is_sound(name)] for name in manifest["chunks"]
    }
    for name, holders in found.items():
        if len(holders) > 1:
            raise SinklensError(
                f"The chunk {name} is duplicated: it is in {holders[0].folder} and in "
                f"{holders[1].folder}. Give each shard once, and all with the same n."
            )
    if gaps := [name for name, holders in found.items() if not holders]:
        raise SinklensError(
            f"{len(gaps)} of {len(found)} chunks are missing or damaged ({', '.join(gaps[:5])}). "
            "Run the shards that lack them again, and give `sinklens merge` every folder."
        )
    return {name: holders[0] for name, holders in found.items()}
