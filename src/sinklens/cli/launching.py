"""What `sinklens run` and `sinklens tokens` do once their studies are read."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from sinklens.cli.failures import fail_if_partial
from sinklens.errors import SinklensError, noting_warnings
from sinklens.study.ranks import Share, my_share
from sinklens.study.settings.study import Study

if TYPE_CHECKING:
    from sinklens.report.answers import Answers
    from sinklens.results.lookup import Results
    from sinklens.study.planning.plan import Plan


def launch(
    studies: Mapping[str, Study],
    out: Path,
    shard: str | None,
    overwrite: bool,
    jobs: int,
    dry_run: bool,
) -> None:
    share = my_share(shard)
    if len(studies) > 1 and (shard or share.is_rank):
        raise SinklensError("Shards and ranks share out one study of one model. Run each alone.")
    if dry_run:
        _preview(studies, out, share, overwrite, apart=len(studies) > 1)
    elif len(studies) == 1:
        _run_one(next(iter(studies.values())), out, share, overwrite)
    else:
        _run_several(studies, out, overwrite, jobs)


def launch_series(
    studies: Mapping[str, Study],
    revisions: list[str] | None,
    out: Path,
    shard: str | None,
    overwrite: bool,
    jobs: int,
    dry_run: bool,
) -> None:
    """Run one study at these revisions or, with None, at every checkpoint in its model's folder."""
    from sinklens.study.series import run_series, steps_of_folder, steps_of_revisions

    share = my_share(shard)
    if len(studies) > 1 or shard or share.is_rank:
        raise SinklensError("Steps are run for one study, with no shards or ranks. Try --jobs.")
    if revisions == []:
        raise SinklensError("Name the revisions, as in --revisions step1000,step2000.")
    (study,) = studies.values()
    steps = steps_of_revisions(study, revisions) if revisions else steps_of_folder(study)
    # A fault that all steps share is told once, before torch is imported.
    study.read_prompts()
    if dry_run:
        _preview({step.name: step.study for step in steps}, out, share, overwrite, apart=True)
        return
    from sinklens.report.compare import write_opened
    from sinklens.results.compared_runs import open_runs
    from sinklens.results.files import check_page_replaceable
    from sinklens.results.runs import COMPARISON, REPORT

    check_page_replaceable(out / COMPARISON, "comparison")
    finished, failures = run_series(steps, out, overwrite, jobs)
    if len(finished) > 1:
        _say(write_opened(out / COMPARISON, open_runs([finished]), failures=failures))
        typer.echo(f"By step: {out / COMPARISON}")
    elif finished:
        (folder,) = finished.values()
        say_answers(folder)
        typer.echo(f"Report: {folder / REPORT}\nWith a second step, the same command draws curves.")
    fail_if_partial(failures)


def show_tokens(study: Study, indices: list[int], as_ids: bool) -> None:
    prompts = study.read_prompts()
    from sinklens.analyses.base.conditions import prepared, spelled_controls
    from sinklens.study.planning.parts import find_parts
    from sinklens.study.planning.tasks import open_checkpoint

    parts = find_parts(study)
    checkpoint = open_checkpoint(study.model_copy(update={"device": "cpu"}))
    pairs = study.make_pairs(checkpoint, prompts)
    if not all(0 <= index < len(pairs) for index in indices):
        raise SinklensError(f"--index counts the prompts from 0 to {len(pairs) - 1}.")
    controls = spelled_controls(parts.controls, pairs)
    pairs = prepared(checkpoint, pairs, controls)
    names = ["plain", "filled", *(control.name for control in controls)]
    if study.reads_windows:
        names = ["plain"]
    typer.echo(study.model)
    for index in indices:
        typer.echo(pairs[index].show(names, as_ids))


def _plan(study: Study, share: Share, may_download: bool) -> "Plan":
    with noting_warnings():
        # Read before torch is imported, so that a bad file is refused at once.
        prompts = study.read_prompts()
        from sinklens.study.planning.plan import make_plan

        placed = study.model_copy(update={"device": share.device(study.device)})
        return make_plan(placed, prompts, may_download)


def _preview(
    studies: Mapping[str, Study], out: Path, share: Share, overwrite: bool, apart: bool
) -> None:
    """Say what would be done. Studies that lie `apart` each have a folder within `out`."""
    from sinklens.models.built import needs_training

    plans = {}
    for name, study in studies.items():
        if needs_training(study.model):
            typer.echo(f"{study.model} would be trained first, in about half a minute.")
        else:
            plans[name] = _plan(study, share, may_download=False)
    from sinklens.study.preview import describe, downloads

    for name, plan in plans.items():
        folder = out / name if apart else out
        typer.echo("\n".join(describe(plan, folder, share, overwrite)))
    typer.echo(downloads(list(plans.values())))


def _run_one(study: Study, out: Path, share: Share, overwrite: bool) -> None:
    plan = _plan(study, share, may_download=True)
    from sinklens.study.preview import downloads
    from sinklens.study.running import run_study

    if not (share.is_rank and share.index):
        typer.echo(downloads([plan]))
    ending = run_study(plan, out, share, overwrite)
    if ending.report:
        say_answers(out)
        typer.echo(f"Report: {ending.report}")
    elif share.is_rank:
        typer.echo(f"Rank {share.index} is done. The last to finish writes the report.")
    else:
        typer.echo(f"Shard {share.index}/{share.count} is done. When all are: sinklens merge {out}")
    fail_if_partial(ending.failures)


def say_answers(folder: Path, results: "Results | None" = None) -> None:
    from sinklens.study.reporting import run_answers

    _say(run_answers(folder, results))


def compare_folders(folders: list[Path], out: Path) -> None:
    from sinklens.report.compare import write_opened
    from sinklens.results.compared_runs import open_runs
    from sinklens.results.files import check_page_replaceable

    check_page_replaceable(out, "comparison")
    _say(write_opened(out, open_runs(folders)))
    typer.echo(f"Comparison: {out}")


def _say(answers: "Answers") -> None:
    from sinklens.report.terminal import as_text

    typer.echo(f"\n{as_text(answers)}\n")


def _run_several(studies: Mapping[str, Study], out: Path, overwrite: bool, jobs: int) -> None:
    from sinklens.report.index import index_answers
    from sinklens.results.runs import INDEX
    from sinklens.study.suites import run_suite

    entries = run_suite(studies, out, overwrite, jobs)
    _say(index_answers(entries))
    typer.echo(f"Index: {out / INDEX}")
    failures = {entry.title: entry.failure for entry in entries if entry.failure}
    for entry in entries:
        failures |= {f"{entry.title}, {name}": reason for name, reason in entry.failures.items()}
    fail_if_partial(failures)
