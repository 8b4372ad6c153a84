"""One study at several steps of a model's training, and the page that draws them by step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from sinklens.errors import SinklensError, warn
from sinklens.results.steps import is_checkpoint, step_of
from sinklens.study.settings.study import Study

# What may differ between the runs of one curve.
_OF_ONE_STEP = ("model", "revision", "title", "limit", "device", "max_memory")


@dataclass(frozen=True)
class Step:
    """The study at one step of training. Its run lies in a folder of this `name`."""

    number: int
    name: str
    study: Study


def checkpoints_in(folder: Path) -> list[Path]:
    """List the folders within this one whose names give a step of training, in order."""
    found = [path for path in folder.glob("*/") if step_of(path.name) is not None]
    return sorted(found, key=lambda path: (step_of(path.name), path.name))


def steps_of_folder(study: Study) -> list[Step]:
    """Return the study of each checkpoint in the folder that `study.model` names."""
    folder = Path(study.model).expanduser()
    if not (found := checkpoints_in(folder)):
        own = (
            " It is one itself, so give the folder above it." if is_checkpoint(folder.name) else ""
        )
        raise SinklensError(
            f"{folder} is no folder with checkpoints named like checkpoint-500 or step500.{own} "
            "For a hub id, give --model and --revisions."
        )
    return steps_of_revisions(study, [path.name for path in found])


def steps_of_revisions(study: Study, revisions: Sequence[str]) -> list[Step]:
    """Return the study of each revision, given as "step1000" or as "main=143000".

    A local model's revisions are folders within its own.
    """
    if study.revision is not None:
        raise SinklensError(f"Leave the revision {study.revision!r} out, or put it in the list.")
    steps: dict[int, Step] = {}
    for given in dict.fromkeys(revisions):
        revision, _, written = given.partition("=")
        number = int(written) if written.isdecimal() else step_of(revision)
        if number is None or (written and not written.isdecimal()):
            raise SinklensError(
                f"{given!r} does not say its step of training. Write it as {revision}=143000."
            )
        if number in steps:
            raise SinklensError(
                f"{steps[number].name} and {revision} are both of step {number:,}. Name the ones "
                "that you want, with --model and --revisions."
            )
        name = revision if is_checkpoint(revision) and not written else f"step{number}"
        steps[number] = Step(number, name, study.at_revision(revision))
    return [steps[number] for number in sorted(steps)]


def run_series(
    steps: Sequence[Step], out: Path, overwrite: bool, jobs: int
) -> tuple[dict[int, Path], dict[str, str]]:
    """Run, resume or grow each step's study. Return the finished runs by step, and the failures.

    Earlier runs in `out` count too, since a Trainer deletes its older checkpoints.
    """
    from sinklens.results.runs import read_manifest
    from sinklens.study.workers import Assignment, run_each

    numbers = {step.name: step.number for step in steps}
    work = [Assignment(step.name, step.study, out / step.name, overwrite, 1) for step in steps]
    finished, failures = {}, {}
    for assignment, failure in run_each(work, jobs):
        if failure:
            failures[assignment.name] = failure
            continue
        manifest = read_manifest(assignment.folder)
        failures |= {
            f"{assignment.name}, {name}": reason for name, reason in manifest["failures"].items()
        }
        if manifest["results"]:
            finished[numbers[assignment.name]] = assignment.folder
    if finished:
        earlier = _earlier_runs(out, set(numbers.values()), finished[max(finished)])
        finished |= earlier
    return dict(sorted(finished.items())), failures


def _earlier_runs(out: Path, asked: set[int], newest: Path) -> dict[int, Path]:
    """Return the stored runs of steps that were not asked for, if they are of the same study."""
    from sinklens.study.storage.folder import stored_manifest

    wanted, runs = _shared_by_steps(stored_manifest(newest) or {}), {}
    for folder in checkpoints_in(out):
        number, manifest = step_of(folder.name) or 0, stored_manifest(folder)
        if number in asked or not (manifest and manifest["results"]):
            continue
        stored = _shared_by_steps(manifest)
        if differing := [key for key in wanted if stored.get(key) != wanted[key]]:
            warn(f"The stored run {folder.name} is left out: it differs in {differing[0]}.")
        else:
            runs[number] = folder
    return runs


def _shared_by_steps(manifest: Mapping[str, Any]) -> dict[str, Any]:
    settings = manifest["settings"]
    shared = {key: value for key, value in settings.items() if key not in _OF_ONE_STEP}
    # A local step's model is a folder within the model's own, which may have been moved since.
    model = settings["model"] if settings["revision"] else PurePath(settings["model"]).parent.name
    return {"model": model} | shared
