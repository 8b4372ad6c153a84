"""From a run's chunks, in one folder or several, to its results. No model is needed."""

from collections.abc import Sequence
from pathlib import Path

import xarray as xr

from sinklens.errors import SinklensError
from sinklens.results.csv import write_csv
from sinklens.results.files import PARTIAL_SUFFIX, write_atomically
from sinklens.results.responses import classify_responses
from sinklens.results.runs import Manifest, read_manifest
from sinklens.results.storage import join_results, to_bytes
from sinklens.results.summary import summarize
from sinklens.study import folder as folders
from sinklens.study.chunks import ChunkStore
from sinklens.study.identity import differences
from sinklens.study.reporting import write_run_report


def merge(shards: Sequence[Path], out: Path) -> Path:
    """Write the results, the summary and the report into `out`, and return the report's path."""
    if list(shards) != [out]:
        _gather(shards, out)
    read_manifest(out)
    with folders.locked(out, "manifest", wait=True):
        manifest = read_manifest(out)
        stores = _locate(manifest, [out])
        results = join_results(store.read(name) for name, store in stores.items())
        if "responses" in manifest["expected_results"]:
            results["responses"] = classify_responses(results["attention"])
        for name, result in results.items():
            write_atomically(out / f"{name}.nc", to_bytes(result))
        write_csv(summarize(*results.values()), out / folders.SUMMARY)
        if "behaviour" in results:
            write_atomically(out / folders.GENERATIONS, _generations(results["behaviour"]))
        folders.write_manifest(out, manifest | {"results": list(results)})
        for left_by_a_kill in out.glob(f"chunks/.*{PARTIAL_SUFFIX}"):
            left_by_a_kill.unlink(missing_ok=True)
        return write_run_report(out, manifest, results)


def _generations(behaviour: xr.Dataset) -> str:
    table = behaviour[["generation", "answer", "correct", "finished", "n_tokens"]].to_dataframe()
    return table.reset_index().to_json(orient="records", lines=True)


def _gather(shards: Sequence[Path], out: Path) -> None:
    if out.resolve() in [shard.resolve() for shard in shards]:
        raise SinklensError(f"{out} is one of the shards. Merge them into a folder of its own.")
    manifest = read_manifest(shards[0])
    for shard in shards[1:]:
        if changes := differences(manifest["identity"], read_manifest(shard)["identity"]):
            raise SinklensError(
                f"{shards[0]} and {shard} hold different runs: {'; '.join(changes)}. Merge only "
                "the shards of one command."
            )
    stores = _locate(manifest, shards)
    prompts = (shards[0] / folders.PROMPTS).read_text()
    folders.claim(out, manifest | {"results": []}, prompts, overwrite=False)
    for name, store in stores.items():
        write_atomically(ChunkStore(out, manifest).path(name), store.path(name).read_bytes())


def _locate(manifest: Manifest, shards: Sequence[Path]) -> dict[str, ChunkStore]:
    """The one store that has each chunk."""
    stores = [ChunkStore(shard, manifest) for shard in shards]
    found = {name: [each for each in stores if each.is_sound(name)] for name in manifest["chunks"]}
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
