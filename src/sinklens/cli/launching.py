"""What `sinklens run` and `sinklens tokens` do once their studies are read."""

import os
from collections.abc import Mapping
from pathlib import Path

import typer

from sinklens.cli.failures import PARTIAL, fail
from sinklens.errors import SinklensError
from sinklens.study.ranks import my_share
from sinklens.study.settings import Study


def launch(
    studies: Mapping[str, Study], out: Path, shard: str | None, overwrite: bool, jobs: int
) -> None:
    if len(studies) == 1:
        _run_one(next(iter(studies.values())), out, shard, overwrite)
    elif shard or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise SinklensError("Shards and ranks share out one study of one model. Run each alone.")
    else:
        _run_several(studies, out, overwrite, jobs)


def show_tokens(study: Study, indices: list[int], as_ids: bool) -> None:
    prompts = study.read_prompts()
    if not all(0 <= index < len(prompts) for index in indices):
        raise SinklensError(f"--index counts the prompts from 0 to {len(prompts) - 1}.")
    from sinklens.analyses.base.conditions import as_controls, with_fillers
    from sinklens.models.checkpoint import Checkpoint
    from sinklens.study.shared_pass import choose

    checkpoint = Checkpoint(study.model, device="cpu", revision=study.revision)
    controls = as_controls(choose(study).controls)
    pairs = study.make_pairs(checkpoint, prompts)
    pairs = with_fillers(checkpoint, pairs, [each for each in controls.values() if each])
    typer.echo(study.model)
    for index in indices:
        typer.echo(pairs[index].show(["plain", "filled", *controls], as_ids))


def _run_one(study: Study, out: Path, shard: str | None, overwrite: bool) -> None:
    # Read before torch is imported, so that a bad file is refused at once.
    prompts = study.read_prompts()
    with my_share(shard, study.device) as share:
        from sinklens.study.downloads import announce_downloads
        from sinklens.study.plan import make_plan
        from sinklens.study.running import run_study

        plan = make_plan(study.model_copy(update={"device": share.device or study.device}), prompts)
        if share.leads:
            announce_downloads([plan])
        if report := run_study(plan, out, share, overwrite):
            typer.echo(f"Report: {report}")
        elif shard:
            typer.echo(f"Shard {shard} is done. When all are: sinklens merge {out}")


def _run_several(studies: Mapping[str, Study], out: Path, overwrite: bool, jobs: int) -> None:
    from sinklens.study.suites import INDEX, run_suite

    entries = run_suite(studies, out, overwrite, jobs)
    typer.echo(f"Index: {out / INDEX}")
    if failures := [f"  {entry.title}: {entry.failure}" for entry in entries if entry.failure]:
        fail("\n".join(["The run is partial. These studies failed:", *failures]), PARTIAL)
