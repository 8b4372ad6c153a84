"""How the pairs of a sweep go through one block.

Ordinarily the tokens before the question run once for all the pairs that share them, and questions
run in padded batches. A hook may index positions, so under one each prompt runs whole and alone,
just as in `model(tokens)`.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from torch import Tensor

from sinklens.models import blocks
from sinklens.models.batches import Batch, piece_lengths
from sinklens.models.blocks import Model
from sinklens.models.observers import Intervention, Visit
from sinklens.models.streams import Stream
from sinklens.prompts.pairs import Pair


@dataclass(frozen=True)
class Route:
    model: Model
    conditions: Sequence[str]
    interventions: Mapping[str, Intervention]
    """Further conditions: the plain prompt, each under its own hooks."""
    with_answers: bool

    def tail(self, pair: Pair) -> tuple[int, ...]:
        return pair.answer_inputs if self.with_answers else ()


class WholePrompts:
    """Each of a batch's prompts in a call of its own. An answer follows as in generation."""

    def __init__(self, route: Route, batch: Batch, conditions: Sequence[str]) -> None:
        self.route, self.batch = route, batch
        self.streams = [
            {name: self._stream(pair, name) for name in conditions} for pair in batch.pairs
        ]

    def _stream(self, pair: Pair, condition: str) -> Stream:
        ids, tail = pair.ids(condition), self.route.tail(pair)
        lengths = [len(ids), len(tail)] if tail else [len(ids)]
        return Stream(self.route.model, [[*ids, *tail]], lengths, 0, pair.hidden(condition))

    def advance_one(self, visit: Visit, index: int, compare: bool) -> None:
        alone, steps = Batch([self.batch.rows[index]], [self.batch.pairs[index]]), {}
        for name, stream in self.streams[index].items():
            cache = blocks.key_values(self.route.model, visit.layer, 1)
            with self.route.interventions.get(name, nullcontext)():
                steps[name], *_ = stream.advance(visit.layer, cache, visit.reach)
            visit.read_context([alone], name, steps[name])
        visit.read_questions(alone, steps, compare)

    def final_residuals(self, index: int) -> dict[str, Tensor]:
        return {name: stream.residual_of(0) for name, stream in self.streams[index].items()}


class Unshared:
    """One batch of a model that has a user's hook."""

    def __init__(self, route: Route, batch: Batch) -> None:
        self.batches = [batch]
        self.runs = WholePrompts(route, batch, route.conditions)
        self.intervened = WholePrompts(route, batch, list(route.interventions))

    def advance(self, visit: Visit) -> None:
        for index, row in enumerate(self.batches[0].rows):
            self.runs.advance_one(visit, index, compare=True)
            self.intervened.advance_one(visit, index, compare=False)
            visit.finish(row)

    def final_residuals(self, number: int, index: int) -> dict[str, Tensor]:
        return self.runs.final_residuals(index) | self.intervened.final_residuals(index)


class SharedContext:
    """Batches whose tokens before the question are the same."""

    def __init__(self, route: Route, batches: list[Batch]) -> None:
        self.route, self.batches = route, batches
        model, pair = route.model, batches[0].pairs[0]
        self.context_of = {name: pair.context(name) for name in route.conditions}
        self.contexts = {
            ids: Stream(model, [ids], piece_lengths(model.cfg, len(ids), len(ids)))
            for ids in dict.fromkeys(self.context_of.values())
            if ids
        }
        self.questions = [self._question_streams(batch) for batch in batches]
        self.intervened = [
            WholePrompts(route, batch, list(route.interventions)) for batch in batches
        ]

    def _question_streams(self, batch: Batch) -> dict[str, Stream]:
        model = self.route.model
        questions = [pair.question + self.route.tail(pair) for pair in batch.pairs]
        longest = max(map(len, questions))
        n_keys = longest + max(map(len, self.context_of.values()))
        lengths = piece_lengths(model.cfg, longest, n_keys)
        return {
            name: Stream(model, questions, lengths, len(ids), batch.pairs[0].hidden(name))
            for name, ids in self.context_of.items()
        }

    def advance(self, visit: Visit) -> None:
        model, caches = self.route.model, {}
        for ids, stream in self.contexts.items():
            caches[ids] = blocks.key_values(model, visit.layer, 1)
            for step in stream.advance(visit.layer, caches[ids], visit.reach):
                for name in (name for name, own in self.context_of.items() if own == ids):
                    visit.read_context(self.batches, name, step)
        for batch, streams, intervened in zip(
            self.batches, self.questions, self.intervened, strict=True
        ):
            runs = []
            for name, stream in streams.items():
                past = caches.get(self.context_of[name])
                cache = blocks.key_values(model, visit.layer, len(batch.rows), past)
                runs.append(stream.advance(visit.layer, cache, visit.reach))
            for steps in zip(*runs, strict=True):
                visit.read_questions(batch, dict(zip(streams, steps, strict=True)), compare=True)
            for index, row in enumerate(batch.rows):
                intervened.advance_one(visit, index, compare=False)
                visit.finish(row)

    def final_residuals(self, number: int, index: int) -> dict[str, Tensor]:
        own = {name: stream.residual_of(index) for name, stream in self.questions[number].items()}
        return own | self.intervened[number].final_residuals(index)
