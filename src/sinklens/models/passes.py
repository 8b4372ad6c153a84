"""The one pass that every measurement shares.

A chunk of pairs goes through block 0 in every condition, then through block 1, and so on. Observers
reduce what each block computed, and its tensors are dropped.

Ordinarily the tokens before the question run once for all the pairs that share them, and questions
run in padded batches. A user's hook may index positions, so a model that has one runs each prompt
whole and alone, just as `model(tokens)` would.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from tqdm.auto import tqdm

from sinklens.models import blocks
from sinklens.models.batches import (
    CHUNK_SIZE,
    Batch,
    context_key,
    pass_need,
    piece_lengths,
    plan_sweeps,
)
from sinklens.models.blocks import KeyValues, Model
from sinklens.models.hooks import user_hooks
from sinklens.models.on_demand import reserve
from sinklens.models.streams import Rows, Step, Stream
from sinklens.prompts.pairs import Pair


class Observer:
    """Reads the pass. `row` is a pair's place in the list that the pass was given."""

    conditions: Sequence[str]
    layers: Sequence[int]

    def read_rows(self, row: int, layer: int, condition: str, rows: Rows) -> None:
        """Called with every stretch of queries of every run, in order of position."""

    def compare_rows(self, row: int, layer: int, runs: Mapping[str, Rows]) -> None:
        """Called with every stretch of question queries: the same tokens in all conditions."""

    def finish_layer(self, row: int, layer: int) -> None:
        """Called once a pair has gone through a layer."""


def run_pass(
    model: Model,
    pairs: Sequence[Pair],
    observers: Sequence[Observer],
    chunk_size: int = CHUNK_SIZE,
    progress: bool = False,
) -> None:
    conditions = list(dict.fromkeys(name for each in observers for name in each.conditions))
    n_layers = 1 + max(layer for each in observers for layer in each.layers)
    spare = reserve(model, pass_need(model.cfg, pairs, n_layers, len(conditions)))
    bar = tqdm(total=len(pairs) * n_layers, desc="Blocks", leave=False, disable=not progress)
    with bar, blocks.inference():
        for sweep in plan_sweeps(model.cfg, pairs, conditions, chunk_size, spare):
            groups = _make_groups(model, sweep, conditions)
            for layer in range(n_layers):
                watching = [each for each in observers if layer in each.layers]
                for group in groups:
                    group.advance(_Visit(layer, watching, attention_only=layer == n_layers - 1))
                bar.update(sum(len(batch.rows) for batch in sweep))


class _Visit:
    """One layer's turn, and the observers that want it."""

    def __init__(self, layer: int, observers: Sequence[Observer], attention_only: bool) -> None:
        self.layer, self.observers, self.attention_only = layer, observers, attention_only

    def run(self, stream: Stream, cache: KeyValues) -> Iterator[Step]:
        return stream.advance(self.layer, cache, self.attention_only)

    def read_context(self, batches: Sequence[Batch], condition: str, step: Step) -> None:
        filler = batches[0].pairs[0].filler_slice(condition)
        if self.observers and (rows := step.rows(0, slice(0, filler.stop), filler)):
            for row in (row for batch in batches for row in batch.rows):
                self._read(row, condition, rows)

    def read_questions(self, batch: Batch, steps: Mapping[str, Step]) -> None:
        for sequence, (row, pair) in enumerate(zip(batch.rows, batch.pairs, strict=True)):
            runs = {}
            for condition, step in steps.items():
                filler = pair.filler_slice(condition)
                question = slice(filler.stop, filler.stop + len(pair.question))
                if self.observers and (rows := step.rows(sequence, question, filler)):
                    runs[condition] = rows
                    self._read(row, condition, rows)
            for observer in self.observers if runs else ():
                observer.compare_rows(row, self.layer, runs)

    def finish(self, batch: Batch) -> None:
        for observer in self.observers:
            for row in batch.rows:
                observer.finish_layer(row, self.layer)

    def _read(self, row: int, condition: str, rows: Rows) -> None:
        for observer in self.observers:
            if condition in observer.conditions:
                observer.read_rows(row, self.layer, condition, rows)


class _SharedContext:
    """Batches whose tokens before the question are the same."""

    def __init__(self, model: Model, batches: list[Batch], conditions: Sequence[str]) -> None:
        self.model, self.batches = model, batches
        pair = batches[0].pairs[0]
        self.context_of = {name: pair.context(name) for name in conditions}
        self.contexts = {
            ids: Stream(model, [ids], piece_lengths(model.cfg, len(ids), len(ids)))
            for ids in dict.fromkeys(self.context_of.values())
            if ids
        }
        self.questions = [self._question_streams(batch) for batch in batches]

    def _question_streams(self, batch: Batch) -> dict[str, Stream]:
        questions = [pair.question for pair in batch.pairs]
        longest = max(map(len, questions))
        n_keys = longest + max(map(len, self.context_of.values()))
        lengths = piece_lengths(self.model.cfg, longest, n_keys)
        return {
            name: Stream(self.model, questions, lengths, len(ids), batch.pairs[0].hidden(name))
            for name, ids in self.context_of.items()
        }

    def advance(self, visit: _Visit) -> None:
        caches = {}
        for ids, stream in self.contexts.items():
            caches[ids] = blocks.key_values(self.model, visit.layer, 1)
            for step in visit.run(stream, caches[ids]):
                for name in (name for name, own in self.context_of.items() if own == ids):
                    visit.read_context(self.batches, name, step)
        for batch, streams in zip(self.batches, self.questions, strict=True):
            runs = []
            for name, stream in streams.items():
                past = caches.get(self.context_of[name])
                cache = blocks.key_values(self.model, visit.layer, len(batch.rows), past)
                runs.append(visit.run(stream, cache))
            for steps in zip(*runs, strict=True):
                visit.read_questions(batch, dict(zip(streams, steps, strict=True)))
            visit.finish(batch)


class _WholePrompt:
    """One pair, each of its runs in a single call."""

    def __init__(self, model: Model, row: int, pair: Pair, conditions: Sequence[str]) -> None:
        self.model, self.batch = model, Batch([row], [pair])
        self.streams = {
            name: Stream(model, [pair.ids(name)], [len(pair.ids(name))], 0, pair.hidden(name))
            for name in conditions
        }

    def advance(self, visit: _Visit) -> None:
        steps = {}
        for name, stream in self.streams.items():
            steps[name], *_ = visit.run(stream, blocks.key_values(self.model, visit.layer, 1))
            visit.read_context([self.batch], name, steps[name])
        visit.read_questions(self.batch, steps)
        visit.finish(self.batch)


def _make_groups(
    model: Model, batches: list[Batch], conditions: Sequence[str]
) -> Sequence[_SharedContext | _WholePrompt]:
    if user_hooks(model):
        members = (each for batch in batches for each in zip(batch.rows, batch.pairs, strict=True))
        return [_WholePrompt(model, row, pair, conditions) for row, pair in members]
    groups = groupby(batches, lambda batch: context_key(batch.pairs[0], conditions))
    return [_SharedContext(model, list(same), conditions) for _, same in groups]
