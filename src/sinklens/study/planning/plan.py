"""Everything about a run that can be known, and refused, before a weight is read."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sinklens.analyses.base.conditions import useful_controls
from sinklens.analyses.base.inputs import check_layers
from sinklens.analyses.base.interventions.arm import Arm
from sinklens.analyses.base.tasks import Task
from sinklens.digests import digest
from sinklens.engine.loading import open_model
from sinklens.errors import SinklensError, noting_warnings
from sinklens.models.checkpoints.checkpoint import Checkpoint
from sinklens.models.checkpoints.source import Source
from sinklens.models.hooked.library import HAS_HOOKED_TRANSFORMER
from sinklens.models.memory import Budget
from sinklens.prompts.pairs import Pair, check_aligned, lack_filler
from sinklens.prompts.prompt import Prompt
from sinklens.prompts.tokens import storable
from sinklens.results.head_types import check_layer_ranges
from sinklens.results.manifest import Identity, Manifest
from sinklens.results.provenance import library_versions
from sinklens.results.runs import FORMAT_VERSION
from sinklens.study.planning.identity import deciding_record, result_identity, weights_identity
from sinklens.study.planning.parts import StudyParts, find_parts
from sinklens.study.planning.tasks import can_stay, open_checkpoint, plan_tasks
from sinklens.study.reporting import check_heads
from sinklens.study.settings.study import Study
from sinklens.study.storage.merging import derived_from


@dataclass(frozen=True)
class Plan:
    study: Study
    parts: StudyParts
    checkpoint: Checkpoint
    budget: Budget
    pairs: list[Pair]
    tasks: list[Task]
    notes: list[str]
    """The warnings that were given as the prompts and the study were read."""
    given: dict[str, Any]
    """The settings that were given, from which the same study would be planned again."""

    @property
    def depth(self) -> tuple[int, bool]:
        """How many blocks the study reads, and whether it reads the unembedding."""
        needs = [task.need for task in self.tasks]
        last_layer = check_layers(self.checkpoint.cfg, self.study.layers)[-1]
        # What runs no block works on the weights themselves, as the census does.
        unembeds = any(need.unembeds or not (need.n_blocks or need.is_remote) for need in needs)
        return max(last_layer + 1, *(need.n_blocks for need in needs)), unembeds

    def weight_files(self, checkpoint: Checkpoint) -> list[str]:
        """List the files that the study reads of its model, or of another revision."""
        return [] if self.parts.is_remote else checkpoint.weight_files(*self.depth)

    def sources(self) -> Iterator[tuple[Source, list[str]]]:
        """Yield every checkpoint's source, with the files that the study reads of it."""
        others = [checkpoint for task in self.tasks for checkpoint in task.other_checkpoints]
        for checkpoint in (self.checkpoint, *others):
            yield checkpoint.source, self.weight_files(checkpoint)

    @cached_property
    def identity(self) -> Identity:
        results = {}
        for task in self.tasks:
            for name in task.results:
                results[name] = self._identity_of(name) | dict(task.decided_by.get(name, {}))
                if self.checkpoint.adapter:
                    results[name]["adapter"] = self.checkpoint.adapter.digest
                if task.other_checkpoints:
                    results[name]["the revisions' weights"] = self._digest_of_revisions(task)
        weights = weights_identity(self.checkpoint.source, self.weight_files(self.checkpoint))
        return {"weights": weights, "results": results}

    def _identity_of(self, result: str) -> dict[str, Any]:
        analyses = self.parts.analyses.values()
        owner = next(analysis for analysis in analyses if result in analysis.results)
        return result_identity(self.study, self.parts, owner.name, owner.results[result])

    def _digest_of_revisions(self, task: Task) -> str:
        others = task.other_checkpoints
        weights = [weights_identity(other.source, self.weight_files(other)) for other in others]
        return digest([*weights, *(other.adapter.digest for other in others if other.adapter)])

    def _own_prompts(self) -> dict[str, list[dict[str, Any]]]:
        of_run = self.pairs[0].settings["prompt_set"]
        return {
            result: [deciding_record(pair) for pair in task.pairs]
            for task in self.tasks
            if task.pairs and task.pairs[0].settings["prompt_set"] != of_run
            for result in task.results
        }

    def empty_manifest(self) -> Manifest:
        """Make the study's manifest, but for its chunks, which depend on what the folder holds."""
        settings = self.study.model_dump(mode="json")
        for name, section in self.parts.settings.items():
            if values := section.model_dump(mode="json"):
                settings[name] = values
        results = list(self.identity["results"])
        # What is derived is the heads' response to a filler.
        derived = [] if lack_filler(self.pairs) else derived_from(results)
        return {
            "format_version": FORMAT_VERSION,
            "model": self.study.model,
            "revision": self.checkpoint.version,
            "dtype": self.study.dtype,
            "versions": library_versions(),
            "settings": settings,
            "study": self.given,
            "own_prompts": self._own_prompts(),
            "prompt_set": storable(str(self.pairs[0].settings["prompt_set"])),
            "notes": self.notes,
            "identity": self.identity,
            "expected_results": [*results, *derived],
            "results": [],
            "merged": [],
            "chunks": [],
            "contents": {},
            "finished": False,
            "failures": {},
            "undefined": {},
        }


def make_plan(study: Study, prompts: list[Prompt], may_download: bool = True) -> Plan:
    if not HAS_HOOKED_TRANSFORMER:
        study = study.model_copy(update={"backend": "transformers"})
    given = study.as_given()
    with noting_warnings() as notes:
        study = study.given_reasoning_of(prompts)
        parts = find_parts(study)
        n_conditions = 2 + len(parts.controls) + int(study.arm.enabled)
        for name in parts.analyses:
            parts.settings[name].check_size(len(prompts), n_conditions)
        checkpoint = open_checkpoint(study)
        layers = check_layers(checkpoint.cfg, study.layers)
        check_layer_ranges(study.layer_ranges, checkpoint.cfg.n_layers)
        check_heads(study.heads, layers, checkpoint.cfg.n_heads)
        pairs = study.make_pairs(checkpoint, prompts)
        for analysis in parts.analyses.values():
            if analysis.needs_alignment:
                check_aligned(pairs, analysis.needs_same_prefix)
        budget = Budget.of(study.max_memory, checkpoint.cfg.device)
        # Only its weights tell what can be done for a model on transformers' layers.
        is_unknown = not checkpoint.family and not parts.is_remote
        if is_unknown and (may_download or _is_at_hand(checkpoint)):
            open_model(checkpoint, budget)
        study = _drop_impossible_conditions(study, parts, checkpoint, pairs)
        tasks = plan_tasks(study, parts, checkpoint, budget, pairs)
        study = _with_what_stays(study, parts)
        if not tasks:
            raise SinklensError("These settings leave nothing to compute. Raise their limit.")
        for task in tasks:
            budget.check(task.need)
    return Plan(study, parts, checkpoint, budget, pairs, tasks, notes, given)


def _is_at_hand(checkpoint: Checkpoint) -> bool:
    return not any(map(checkpoint.source.download_size, checkpoint.weight_files(0, True)))


def _drop_impossible_conditions(
    study: Study, parts: StudyParts, checkpoint: Checkpoint, pairs: list[Pair]
) -> Study:
    """Take the impossible controls out of `parts`, and return the study less an impossible ARM."""
    useful = useful_controls(parts.controls, pairs)
    for control in list(parts.controls):
        obstacle = control.obstacle(checkpoint, pairs)
        if obstacle and control not in useful:
            # It would not have been run, so there is nothing to warn of.
            parts.controls.remove(control)
        elif not can_stay(control.name, obstacle, study.names(control.name), checkpoint):
            parts.controls.remove(control)
    uses_arm = any("arm" not in analysis.ignores for analysis in parts.analyses.values())
    if study.arm.enabled and uses_arm:
        check_layers(checkpoint.cfg, study.arm.layer)
        obstacle = Arm(study.arm.layer).obstacle(checkpoint)
        if not can_stay("ARM", obstacle, bool(study.arm.model_fields_set), checkpoint):
            return study.model_copy(update={"arm": study.arm.model_copy(update={"enabled": False})})
    return study


def _with_what_stays(study: Study, parts: StudyParts) -> Study:
    dropped = set(study.analyses) & set(parts.settings) - set(parts.analyses)
    staying = tuple(name for name in study.analyses if name not in dropped)
    return study.model_copy(update={"analyses": staying})
