"""Running several studies, one after another or side by side in processes of their own."""

import multiprocessing
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from sinklens.errors import SinklensWarning, noting_warnings, reason_for, warn
from sinklens.models.devices import choose_device
from sinklens.models.memory import Budget, allot
from sinklens.progress import relay, show_relayed, showing, steps
from sinklens.study.planning.plan import Plan, make_plan
from sinklens.study.ranks import Share
from sinklens.study.running import run_study
from sinklens.study.settings.study import Study

_KILLED = "A worker process was killed, perhaps for memory. Repeat the command with --jobs 1."

Report = tuple[str | None, list[str]]
"""What comes back from a process: why its study failed, if it did, and its warnings."""


@dataclass(frozen=True)
class Assignment:
    """A study to run in a folder. `cost` estimates the work that is left there.

    A first look runs a study's quick analyses on a few prompts, before another runs all of it.
    """

    name: str
    study: Study
    folder: Path
    overwrite: bool
    cost: float
    is_first_look: bool = False

    @property
    def label(self) -> str:
        return f"{self.name}, first look" if self.is_first_look else self.name


def plan_of(study: Study) -> Plan:
    with noting_warnings():
        return make_plan(study, study.read_prompts())


def run_each(
    assignments: Sequence[Assignment], jobs: int
) -> Iterator[tuple[Assignment, str | None]]:
    """Yield each assignment as it finishes, with why it failed if it did."""
    assignments = sorted(assignments, key=lambda assignment: not assignment.is_first_look)
    costs = [assignment.cost for assignment in assignments]
    with showing("Studies", 0, wanted=True):
        if jobs > 1 and sum(map(bool, costs)) > 1:
            yield from _run_side_by_side(assignments, jobs)
            return
        for assignment in steps(assignments, costs):
            tqdm.write(f"{assignment.label}: {assignment.study.model}")
            yield assignment, _attempt(assignment)


def _run_side_by_side(
    assignments: Sequence[Assignment], jobs: int
) -> Iterator[tuple[Assignment, str | None]]:
    # The memory is divided here, since a worker would find only what the others have left.
    devices = {str(choose_device(assignment.study.device)) for assignment in assignments}
    budgets = {device: Budget.for_one_of(jobs, device) for device in devices}
    n_threads = max(torch.get_num_threads() // jobs, 1)
    costs = {assignment.label: assignment.cost for assignment in assignments}
    # After the first looks, the longest go first, so that the processes finish together.
    waiting = sorted(assignments, key=lambda work: (not work.is_first_look, -work.cost))
    running: dict[Future[Report], Assignment] = {}
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
        shared = manager.dict()
        while waiting or running:
            # No study waits in the pool's own queue, from which it would start after Ctrl-C.
            while waiting and len(running) < jobs:
                busy = {work.folder for work in running.values()}
                assignment = next((work for work in waiting if work.folder not in busy), None)
                if assignment is None:
                    break
                waiting.remove(assignment)
                try:
                    running[pool.submit(_work, assignment, budgets, n_threads, shared)] = assignment
                except BrokenProcessPool:
                    yield assignment, _KILLED
            for done in wait(running, timeout=0.5, return_when=FIRST_COMPLETED).done:
                yield running.pop(done), _failure_of(done)
            show_relayed(shared.copy(), costs)


def _work(
    assignment: Assignment, budgets: Mapping[str, Budget], n_threads: int, shared: Any
) -> Report:
    """Run one study in a process of its own, with its share of the cores and the memory."""
    for device, budget in budgets.items():
        allot(device, budget)
    torch.set_num_threads(n_threads)
    relay(shared, assignment.label)
    with warnings.catch_warnings(record=True) as caught:
        failure = _attempt(assignment)
    return failure, [str(note.message) for note in caught if note.category is SinklensWarning]


def _failure_of(done: Future[Report]) -> str | None:
    try:
        failure, messages = done.result()
    except BrokenProcessPool:
        return _KILLED
    for message in messages:
        warn(message)
    return failure


def _attempt(assignment: Assignment) -> str | None:
    try:
        run_study(plan_of(assignment.study), assignment.folder, Share(), assignment.overwrite)
    except Exception as error:
        return reason_for(error)
    return None
