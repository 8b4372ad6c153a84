"""Computing a run's missing chunks. A result that fails or is undefined costs only itself."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from sinklens.analyses.base.tasks import Results, Task
from sinklens.errors import SinklensError, Undefined, noting_warnings, reason_for
from sinklens.models.hooked.streaming import release
from sinklens.models.memory import block_bytes
from sinklens.models.model import Model
from sinklens.progress import showing, steps
from sinklens.prompts.pairs import Pair
from sinklens.results.manifest import Chunk
from sinklens.results.storage import join_results, some_prompts
from sinklens.study.planning.plan import Plan
from sinklens.study.storage.chunks import ChunkStore, Outcome

Chunks = Mapping[str, Chunk]


def cost(plan: Plan, chunks: Chunks) -> float:
    """Estimate the work of these chunks, in units that compare between models."""
    tasks, total = {task.name: task for task in plan.tasks}, 0.0
    for chunk in chunks.values():
        task = tasks[chunk["task"]]
        total += task.cost * (chunk["stop"] - chunk["start"] or 1) / (len(task.pairs) or 1)
    return total * block_bytes(plan.checkpoint.cfg)


def compute_chunks(plan: Plan, model: Model, store: ChunkStore, missing: Chunks) -> None:
    """Compute and store what these chunks lack. Each lists only the results that it lacks."""
    work = []
    for task in plan.tasks:
        if chunks := {name: chunk for name, chunk in missing.items() if chunk["task"] == task.name}:
            work.append((task, chunks))
    worker = _Worker(model, store)
    with showing(plan.study.model, 0, wanted=bool(work)):
        for task, chunks in steps(work, [cost(plan, chunks) for _, chunks in work]):
            batches = list(_batches(task, chunks))
            n_prompts = sum(chunk["stop"] - chunk["start"] for chunk in chunks.values())
            with showing(task.name, n_prompts, wanted=True):
                for batch in steps(batches, [cost(plan, batch) for batch in batches]):
                    worker.compute_together(task, batch)
    release(model)


def _batches(task: Task, chunks: Chunks) -> Iterator[dict[str, Chunk]]:
    """Group the chunks that can share one reading of a streamed model and keep their numbers."""
    batch: dict[str, Chunk] = {}
    for name, chunk in chunks.items():
        last = next(reversed(batch.values()), None)
        if last and (
            len(batch) == task.chunks_at_once
            or last["stop"] - last["start"] != task.chunk_size
            or last["results"] != chunk["results"]
            or chunk["start"] == 0
        ):
            yield batch
            batch = {}
        batch[name] = chunk
    yield batch


@dataclass
class _Worker:
    model: Model
    store: ChunkStore
    failures: dict[str, str] = field(default_factory=dict)
    """The results that have failed so far. They are not tried on further chunks."""

    def compute_together(self, task: Task, chunks: Chunks) -> None:
        pairs = {name: task.pairs[chunk["start"] : chunk["stop"]] for name, chunk in chunks.items()}
        wanted = next(iter(chunks.values()))["results"]
        all_pairs = [pair for some in pairs.values() for pair in some]
        with noting_warnings() as notes:
            computed = self._attempt(task, all_pairs, wanted)
        start = 0
        for name in chunks:
            rows = slice(start, start + len(pairs[name]))
            start = rows.stop
            results = {key: some_prompts(result, rows) for key, result in computed.results.items()}
            # A chunk in which one result failed before keeps its others.
            outcome = self.store.read(name) if self.store.is_sound(name) else Outcome()
            outcome.update(Outcome(results, computed.failures, computed.undefined, notes))
            self.store.write(name, outcome)

    def _attempt(self, task: Task, pairs: list[Pair], wanted: Sequence[str]) -> Outcome:
        outcome = Outcome(failures={k: v for k, v in self.failures.items() if k in wanted})
        wanted = [name for name in wanted if name not in self.failures]
        if not wanted:
            return outcome
        try:
            earlier = [self._results_of(task.after)] if task.after else []
            outcome.results = task.compute(self.model, pairs, wanted, *earlier)
            return outcome
        # A user's code or a library can raise anything, and the other results are still wanted.
        except Exception as error:
            reason, is_undefined = reason_for(error), isinstance(error, Undefined)
            at_fault = error.result if isinstance(error, Undefined) else ""
        if at_fault in wanted:
            outcome.undefined[at_fault] = reason
            outcome.update(
                self._attempt(task, pairs, [name for name in wanted if name != at_fault])
            )
        elif len(wanted) > 1:
            # Only running each alone tells whose fault it was.
            for name in wanted:
                outcome.update(self._attempt(task, pairs, [name]))
        elif is_undefined:
            outcome.undefined[wanted[0]] = reason
        else:
            outcome.failures[wanted[0]] = self.failures[wanted[0]] = reason
        return outcome

    def _results_of(self, task: Task) -> Results:
        """Join a task's chunks. Another shard's that are not there yet are computed, not stored."""
        parts = []
        for name, chunk in self.store.contents.items():
            if chunk["task"] != task.name:
                continue
            if self.store.is_sound(name):
                outcome = self.store.read(name)
            else:
                pairs = list(task.pairs[chunk["start"] : chunk["stop"]])
                outcome = self._attempt(task, pairs, chunk["results"])
            for needed, reason in outcome.failures.items():
                raise SinklensError(f"It needs {needed}, which failed: {reason}")
            for needed, reason in outcome.undefined.items():
                raise Undefined(f"It needs {needed}, which is undefined: {reason}")
            parts.append(outcome.results)
        return join_results(parts)
