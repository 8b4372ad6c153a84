"""Everything about a run that can be known, and refused, before a weight is read."""

from collections.abc import Iterator
from dataclasses import dataclass

from sinklens.analyses.base.inputs import check_layers
from sinklens.models.checkpoint import Checkpoint
from sinklens.models.memory import Budget
from sinklens.models.source import Source
from sinklens.prompts.pairs import Pair, check_aligned
from sinklens.prompts.prompt import Prompt
from sinklens.prompts.relations import Relation, read_relations
from sinklens.report.census.ranges import check_layer_ranges
from sinklens.results.provenance import library_versions
from sinklens.results.runs import FORMAT_VERSION, Manifest
from sinklens.study.identity import digest, files_digest
from sinklens.study.reporting import check_heads
from sinklens.study.settings import Study
from sinklens.study.shared_pass import choose
from sinklens.study.task import Task
from sinklens.study.tasks import plan_tasks


@dataclass(frozen=True)
class Plan:
    study: Study
    checkpoint: Checkpoint
    budget: Budget
    pairs: list[Pair]
    relations: list[Relation]
    tasks: list[Task]
    own_code: dict[str, str]
    """The digest of each of the user's files."""

    def weight_files(self) -> Iterator[tuple[Source, list[str]]]:
        """The files that this study reads, of its model and of any revisions that it sweeps."""
        needs = [task.need for task in self.tasks]
        last_layer = check_layers(self.checkpoint.cfg, self.study.layers)[-1]
        n_blocks = max(last_layer + 1, *(need.n_blocks for need in needs))
        unembeds = "census" in self.study.analyses or any(need.unembeds for need in needs)
        others = [each for task in self.tasks for each in task.other_checkpoints]
        for checkpoint in (self.checkpoint, *others):
            yield checkpoint.source, checkpoint.weight_files(n_blocks, unembeds)

    def _weights_identity(self) -> str:
        return ", ".join(
            source.commit or files_digest(source.folder / name for name in ["config.json", *files])
            for source, files in self.weight_files()
        )

    def manifest(self) -> Manifest:
        study, pairs, versions = self.study, self.pairs, library_versions()
        texts = [list(pair.prompt.as_record().values()) for pair in pairs]
        return {
            "format_version": FORMAT_VERSION,
            "model": study.model,
            "revision": self.checkpoint.version,
            "dtype": study.dtype,
            "versions": versions,
            "settings": study.model_dump(mode="json"),
            "identity": study.deciding
            | {
                "prompts": f"{len(pairs)} with digest {digest(texts)}",
                "model": study.model if self.checkpoint.source.commit else "a local folder",
                "tokens": digest([pair.filled_ids for pair in pairs]),
                "relations": digest([(each.name, each.pairs) for each in self.relations]),
                "weights": self._weights_identity(),
                "own_code": self.own_code,
                "sinklens": versions["sinklens"],
            },
            "chunks": [name for task in self.tasks for name in task.chunks],
            "expected_results": [name for task in self.tasks for name in task.results],
            "results": [],
        }


def make_plan(study: Study, prompts: list[Prompt]) -> Plan:
    relations = _read_relations(study) if "census" in study.analyses else []
    checkpoint = Checkpoint(study.model, study.dtype, study.device, study.revision)
    layers = check_layers(checkpoint.cfg, study.layers)
    check_layer_ranges(study.layer_ranges, checkpoint.cfg.n_layers)
    check_heads(study.heads, layers, checkpoint.cfg.n_heads)
    pairs = study.make_pairs(checkpoint, prompts)
    if set(study.analyses) - {"behaviour", "outputs", "census"}:
        check_aligned(pairs)
    budget = Budget.of(study.max_memory, checkpoint.cfg.device)
    chosen = choose(study)
    tasks = plan_tasks(study, chosen, checkpoint, budget, pairs, relations)
    for task in tasks:
        budget.check(task.need)
    return Plan(study, checkpoint, budget, pairs, relations, tasks, chosen.digests)


def _read_relations(study: Study) -> list[Relation]:
    # The encoding and the delimiter are the prompt file's, where there is one.
    if study.relations is None or study.prompts:
        return read_relations(study.relations)
    return read_relations(study.relations, encoding=study.encoding, delimiter=study.delimiter)
