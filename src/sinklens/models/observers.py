"""What a measurement sees of the pass."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import MappingProxyType

from torch import Tensor

from sinklens.models.batches import Batch
from sinklens.models.streams import Reach, Rows, Step

Intervention = Callable[[], AbstractContextManager[None]]


class Observer:
    """Reads the pass. `row` is a pair's place in the list that the pass was given."""

    conditions: Sequence[str]
    layers: Sequence[int]
    interventions: Mapping[str, Intervention] = MappingProxyType({})
    """Those of its conditions that are the plain prompt under some hooks."""
    reads_block = False
    """Whether it reads anything that a block computes after its attention."""
    reads_mlp = False
    reads_output = False

    def read_rows(self, row: int, layer: int, condition: str, rows: Rows) -> None:
        """Called with every stretch of queries of every run, in order of position."""

    def compare_rows(self, row: int, layer: int, runs: Mapping[str, Rows]) -> None:
        """Called with every stretch of question queries: the same tokens in all conditions."""

    def finish_layer(self, row: int, layer: int) -> None:
        """Called once a pair has gone through a layer."""

    def read_output(self, row: int, logits: Mapping[str, Tensor]) -> None:
        """Each condition's logits at the last prompt token, then before each answer token."""


@dataclass(frozen=True)
class Visit:
    """One layer's turn, and the observers that want it."""

    layer: int
    observers: Sequence[Observer]
    reach: Reach

    def read_context(self, batches: Sequence[Batch], condition: str, step: Step) -> None:
        filler = batches[0].pairs[0].filler_slice(condition)
        if self.observers and (rows := step.rows(0, slice(0, filler.stop), filler)):
            for row in (row for batch in batches for row in batch.rows):
                self._read(row, condition, rows)

    def read_questions(self, batch: Batch, steps: Mapping[str, Step], compare: bool) -> None:
        for sequence, (row, pair) in enumerate(zip(batch.rows, batch.pairs, strict=True)):
            runs = {}
            for condition, step in steps.items():
                filler = pair.filler_slice(condition)
                question = slice(filler.stop, filler.stop + len(pair.question))
                if self.observers and (rows := step.rows(sequence, question, filler)):
                    runs[condition] = rows
                    self._read(row, condition, rows)
            for observer in self.observers if runs and compare else ():
                observer.compare_rows(row, self.layer, runs)

    def finish(self, row: int) -> None:
        for observer in self.observers:
            observer.finish_layer(row, self.layer)

    def _read(self, row: int, condition: str, rows: Rows) -> None:
        for observer in self.observers:
            if condition in observer.conditions:
                observer.read_rows(row, self.layer, condition, rows)
