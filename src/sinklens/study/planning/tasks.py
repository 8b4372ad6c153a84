"""Asking each of a study's analyses for its tasks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sinklens.analyses.base.conditions import useful_controls
from sinklens.analyses.base.declaration import Analysis, Obstacle
from sinklens.analyses.base.interventions.arm import Arm
from sinklens.analyses.base.tasks import Job, Results, Task
from sinklens.errors import DoesNotFit, SinklensError, warn
from sinklens.models.checkpoints.checkpoint import Checkpoint
from sinklens.models.memory import Budget
from sinklens.models.parts import missing_part
from sinklens.prompts.pairs import Pair
from sinklens.study.planning.parts import StudyParts
from sinklens.study.planning.shared_pass import pass_task
from sinklens.study.settings import user_code
from sinklens.study.settings.study import Study


def open_checkpoint(study: Study) -> Checkpoint:
    options = study.model_dump(include={"dtype", "device", "revision", "backend"})
    return Checkpoint(study.model, trust_remote_code=study.trust_remote_code, **options)


def plan_tasks(
    study: Study, parts: StudyParts, checkpoint: Checkpoint, budget: Budget, pairs: list[Pair]
) -> list[Task]:
    """Return the tasks. An analysis that is skipped leaves `parts`."""
    arm = Arm(**study.arm.model_dump(exclude={"enabled"})) if study.arm.enabled else None
    controls = useful_controls(parts.controls, pairs)
    on_the_pass = []
    tasks: list[Task] = []

    def plan(analysis: Analysis) -> Obstacle | None:
        """Add the analysis's work, or return what keeps it from being done."""
        settings = parts.settings[analysis.name]
        study_keys = study.model_dump(include=set(analysis.study_keys))
        defaults = None if study.has_prompts else analysis.default_prompts
        if cause := missing_part(checkpoint, analysis.requires):
            return Obstacle(cause)
        if analysis.obstacle and not defaults and (obstacle := analysis.obstacle(pairs)):
            return obstacle
        if analysis.plan is None:
            on_the_pass.append((analysis, settings.model_dump() | study_keys))
            return None
        asking, asked = study, pairs
        if defaults:
            asking = study if study.template else study.model_copy(update=defaults.layout)
            asked = asking.make_pairs(checkpoint, defaults.read(settings)[: study.limit])
        job = Job(
            name=analysis.name,
            settings=settings,
            study_keys=study_keys,
            given=_given(study, parts),
            checkpoint=checkpoint,
            budget=budget,
            pairs=asked,
            filler=asking.filler.make(),
            layout=asking.pair_options(),
            layers=None if "layers" in analysis.ignores else study.layers,
            controls=[] if "controls" in analysis.ignores else controls,
            arm=None if "arm" in analysis.ignores else arm,
            chunk_size=study.chunk_size,
            # The delimiter is the prompt file's, where there is one.
            reading={
                "encoding": study.encoding,
                "delimiter": None if study.prompts else study.delimiter,
            },
            has_server=any(parts.settings[other].remote() for other in parts.analyses),
            checkpoint_at=lambda revision: open_checkpoint(study.at_revision(revision)),
            load_function=_load_function,
            earlier={task.name: task for task in tasks if task.name in analysis.reads},
        )
        try:
            planned = analysis.plan(job)
        except DoesNotFit as error:
            return Obstacle(str(error).removesuffix("."), "Or leave it out")
        tasks.extend(map(_on_own_prompts, planned) if defaults else planned)
        return None

    for name, analysis in list(parts.analyses.items()):
        if not can_stay(name, plan(analysis), study.names(name), checkpoint):
            del parts.analyses[name]
    if not parts.analyses:
        raise SinklensError(f"None of these analyses can be done for {checkpoint.cfg.model_name}.")
    if on_the_pass:
        shared = pass_task(study, on_the_pass, controls, arm, checkpoint, budget, pairs)
        tasks.insert(0, shared)
    return tasks


def can_stay(
    name: str, obstacle: Obstacle | str | None, is_named: bool, checkpoint: Checkpoint
) -> bool:
    """Return whether an analysis or a condition can be done.

    If not, it is refused where it was asked for by name, and else skipped with a warning.
    """
    if not obstacle:
        return True
    obstacle = Obstacle(obstacle) if isinstance(obstacle, str) else obstacle
    if is_named:
        raise SinklensError(f"{name} cannot be done for {checkpoint.cfg.model_name}: {obstacle}.")
    warn(f"Skipping {name} for {checkpoint.cfg.model_name}: {obstacle.cause}.")
    return False


def _given(study: Study, parts: StudyParts) -> set[str]:
    names = [*parts.analyses, *(control.name for control in parts.controls)]
    return study.model_fields_set | set(filter(study.names, names))


def _on_own_prompts(task: Task) -> Task:
    """Return the same task, whose results say that their prompts are not the run's."""

    def compute(*arguments: Any) -> Results:
        results = task.compute(*arguments)
        return {
            name: result.assign_attrs(own_prompts=result.attrs["prompt_set"])
            for name, result in results.items()
        }

    return replace(task, compute=compute)


def _load_function(text: str) -> tuple[Callable[..., Any], dict[str, str]]:
    _, function_name = user_code.split_name(text) or ("", "")
    if not function_name:
        raise SinklensError(f"Name a file and its function, as in mine.py:logit_gap; got {text!r}.")
    code = user_code.load(text, Callable, "a function")
    return code.found[0], user_code.identity_of([code])
