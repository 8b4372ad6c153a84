"""Everything about a run that can be known, and refused, before a weight is read."""

from dataclasses import dataclass

from sinklens.analysis.inputs import check_layers
from sinklens.errors import SinklensError
from sinklens.models.checkpoint import Checkpoint
from sinklens.prompts.pairs import Pair, make_pairs
from sinklens.prompts.prompt import Prompt
from sinklens.prompts.relations import Relation, read_relations
from sinklens.results.provenance import library_versions
from sinklens.results.runs import FORMAT_VERSION, Manifest
from sinklens.study.identity import digest
from sinklens.study.settings import Study
from sinklens.study.task import Task
from sinklens.study.tasks import plan_tasks


@dataclass(frozen=True)
class Plan:
    study: Study
    checkpoint: Checkpoint
    pairs: list[Pair]
    relations: list[Relation]
    tasks: list[Task]

    def manifest(self) -> Manifest:
        study, pairs, versions = self.study, self.pairs, library_versions()
        texts = [(pair.prompt.question, pair.prompt.answer) for pair in pairs]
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
                "tokens": digest([pair.filled_ids for pair in pairs]),
                "relations": digest([(each.name, each.pairs) for each in self.relations]),
                "weights": self.checkpoint.version,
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
    for layer, head in study.heads or ():
        if layer not in layers or not 0 <= head < checkpoint.cfg.n_heads:
            raise SinklensError(
                f"Unknown head {layer}.{head}: this study measures heads 0 to "
                f"{checkpoint.cfg.n_heads - 1} of layers {', '.join(map(str, layers))}."
            )
    pairs = make_pairs(
        checkpoint,
        prompts,
        study.filler.make(),
        place=study.place,
        instruction=study.instruction,
        chat_template=study.chat_template,
    )
    return Plan(
        study, checkpoint, pairs, relations, plan_tasks(study, checkpoint.cfg, pairs, relations)
    )


def _read_relations(study: Study) -> list[Relation]:
    if study.relations is None:
        return read_relations()
    return read_relations(study.relations, encoding=study.encoding, delimiter=study.delimiter)
