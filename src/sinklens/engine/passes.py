"""The one pass over the layers that every measurement shares.

A batch of pairs goes through block 0 in every condition, then through block 1, and so on, so a
streamed model reads each block once for many prompts. After each call of a block, the analyses
(`Observer`s) are shown its activations one `QueryBlock` at a time. They reduce those to a few
numbers, and the activations are dropped.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import nan

import torch
from jaxtyping import Float
from torch import Tensor

from sinklens.engine.layers import VALUES, missing_hook, run_layers, summed_loss, unembed
from sinklens.engine.prompt_spans import PromptSpans, SpanMaker, common_start, needs_whole_prompts
from sinklens.engine.sizing import CARRIED_BYTES, CHUNK_SIZE, pass_need
from sinklens.engine.spans import Activations, Changes, Span
from sinklens.models.backend import KEYS, PATTERN, RESID_PRE, SCORES, Backend, V, Z
from sinklens.models.backend_choice import backend_for
from sinklens.models.config import has_learned_sinks
from sinklens.models.devices import at_least_single, full_precision
from sinklens.models.hooked.streaming import reserve
from sinklens.models.memory import residual_bytes
from sinklens.models.model import Model
from sinklens.progress import steps
from sinklens.prompts.answers import read_positions
from sinklens.prompts.pairs import Pair

Conditions = Mapping[str, Changes]
"""What each condition changes, by the name of its filler. "plain" and "filled" can be left out."""

_UP_TO_Z = {RESID_PRE, "attn.hook_q", "attn.hook_k", KEYS, V, SCORES, PATTERN, Z, VALUES}


@dataclass(frozen=True)
class QueryBlock:
    """Consecutive queries of one prompt in one condition and layer, with the keys before them.

    Index it with a hook name, such as `block["attn.hook_z"]`, for those queries' activation.

    Attributes:
        activations: What the block computed for the span that holds these queries.
        layer: The block's number.
        queries: The queries' positions in the prompt.
        filler: The filler's positions in the prompt.
        is_softmax: Whether the pattern is the softmax of the scores. A hook can make it otherwise.
        has_sink: Whether each head has a learned sink: a key outside the filler, with no value.
    """

    activations: Activations
    layer: int
    queries: slice
    filler: slice
    is_softmax: bool
    has_sink: bool = False

    def __getitem__(self, hook_name: str) -> Float[Tensor, "..."]:
        """Return these queries' activation at a hook, with no batch axis, in float32 at least."""
        if hook_name not in self.activations.by_hook:
            raise missing_hook(hook_name, self.layer)
        activation, start = self.activations.by_hook[hook_name][0], self.activations.start
        rows = slice(self.queries.start - start, self.queries.stop - start)
        if hook_name in (SCORES, PATTERN):
            return at_least_single(activation[:, rows, : self.queries.stop])
        if hook_name == VALUES:
            return at_least_single(activation[:, : self.queries.stop])
        return at_least_single(activation[rows])

    @cached_property
    def pattern(self) -> Float[Tensor, "head query key"]:
        return self[PATTERN]

    @cached_property
    def filler_mass(self) -> Float[Tensor, "head query"]:
        """The attention that each query gives to the filler."""
        return self.pattern[..., self.filler].sum(-1)

    @cached_property
    def kept_mass(self) -> Float[Tensor, "head query"]:
        """The attention outside the filler. Unlike 1 - `filler_mass`, it is exact when tiny."""
        before = self.pattern[..., : self.filler.start].sum(-1)
        after = self.pattern[..., self.filler.stop :].sum(-1)
        return before + after + self.sink_mass if self.has_sink else before + after

    @cached_property
    def sink_mass(self) -> Float[Tensor, "head query"]:
        """The attention that goes to the head's learned sink, and so to no token."""
        return (1 - self.pattern.sum(-1)).clamp(min=0)

    @cached_property
    def renormalised(self) -> Float[Tensor, "head query other_key"]:
        """The pattern over the keys outside the filler, scaled to sum to 1."""
        if self.filler.start == self.filler.stop:
            return self.pattern
        if self.has_sink:
            return without(self.pattern, self.filler, -1) / self.kept_mass.unsqueeze(-1)
        # The mass outside the filler can underflow, so a new softmax is better than dividing by it.
        if self.is_softmax:
            return without(self[SCORES], self.filler, -1).softmax(-1)
        outside = without(self.pattern, self.filler, -1)
        total = outside.sum(-1, keepdim=True)
        return outside / total.where(total != 0, 1)


def without(values: Float[Tensor, "..."], cut: slice, dim: int) -> Float[Tensor, "..."]:
    """Return the tensor with a slice of one dimension cut out."""
    if cut.start == cut.stop:
        return values
    before, _, after = values.tensor_split([cut.start, cut.stop], dim)
    return torch.cat([before, after], dim)


class Observer:
    """An analysis that reads the pass. It overrides the methods that it needs.

    In each method, `row` is a pair's place in the list that `run_pass` was given.

    Attributes:
        conditions: The names of the conditions that it needs.
        layers: The layers that it reads, which may be none.
        reads: The hook names that it reads in those layers.
        reads_output: Whether it reads the logits.
        reads_loss: Whether it reads the loss.
    """

    conditions: Sequence[str]
    layers: Sequence[int]
    reads: Collection[str] = ()
    reads_output = False
    reads_loss = False

    def read_context(self, row: int, condition: str, block: QueryBlock, /) -> None:
        """Read some of the queries up to the filler's end. They come in order of position."""

    def read_question(self, row: int, blocks: Mapping[str, QueryBlock], /) -> None:
        """Read the next queries after the filler, which are the same tokens in every condition."""

    def finish_layer(self, row: int, layer: int) -> None:
        """Conclude a layer, once all of a pair's queries have been shown."""

    def read_output(self, row: int, logits: Mapping[str, Tensor]) -> None:
        """Read each condition's logits, at the last prompt token and before each answer token."""

    def read_loss(self, row: int, losses: Mapping[str, float]) -> None:
        """Read each condition's mean loss over the question's tokens."""


@torch.no_grad()
@full_precision()
def run_pass(
    model: Model,
    pairs: Sequence[Pair],
    conditions: Conditions,
    observers: Sequence[Observer],
    chunk_size: int = CHUNK_SIZE,
) -> None:
    """Run the pairs in every condition that an observer needs, and show them to the observers.

    A condition's tokens come from each pair, and what it changes from `conditions`. The pass
    stops after the last layer that is read. No batch crosses two chunks of `chunk_size` pairs, so
    a pair's numbers do not depend on which other chunks are run with it.
    """
    cfg = model.cfg
    known = {"plain": Changes(), "filled": Changes(), **conditions}
    conditions = {name: known[name] for observer in observers for name in observer.conditions}
    edits = [edit for changes in conditions.values() for edit in changes.edits]
    reads = {hook_name for observer in observers for hook_name in observer.reads} - {VALUES}
    backend = backend_for(model, reads | {edit.hook_name for edit in edits})
    layers_read = {layer for observer in observers for layer in observer.layers}
    output_readers = [observer for observer in observers if observer.reads_output]
    loss_readers = [observer for observer in observers if observer.reads_loss]
    unembeds = bool(output_readers or loss_readers)
    n_layers = cfg.n_layers if unembeds else 1 + max(layers_read, default=0)

    whole_prompts = needs_whole_prompts(backend, edits)
    need = pass_need(cfg, pairs, n_layers, len(conditions), unembeds, whole_prompts)
    spare_bytes = reserve(model, need)
    shares_questions = not layers_read
    sized_batches = _batches(backend, pairs, conditions, chunk_size, shares_questions)
    waves = _waves(sized_batches, spare_bytes or 0)
    for wave in steps(waves, [sum(map(len, wave)) for wave in waves]):
        batches = [
            _Batch(model, backend, pairs, rows, conditions, bool(output_readers), shares_questions)
            for rows in wave
        ]
        for layer in steps(range(n_layers)):
            readers = [observer for observer in observers if layer in observer.layers]
            is_end = layer == n_layers - 1 and not unembeds
            for batch in batches:
                batch.run_layer(layer, readers, is_end)
        for batch in batches:
            for row, logits in batch.logits() if output_readers else ():
                for observer in output_readers:
                    observer.read_output(row, logits)
            for row, losses in batch.losses() if loss_readers else ():
                for observer in loss_readers:
                    observer.read_loss(row, losses)


def _batches(
    backend: Backend,
    pairs: Sequence[Pair],
    conditions: Conditions,
    chunk_size: int,
    shares_questions: bool,
) -> Iterator[tuple[list[int], int]]:
    """Yield the rows of each batch, with the bytes of residual stream that it carries at most.

    A batch is a chunk, or as much of one as fits in `CARRIED_BYTES`.
    """
    cfg = backend.cfg
    for first_row in range(0, len(pairs), chunk_size):
        chunk = pairs[first_row : first_row + chunk_size]
        # The start that all prompts share is carried once, however many of them the batch has.
        n_common = sum(
            common_start(chunk, name, changes, shares_questions)
            for name, changes in conditions.items()
            if not needs_whole_prompts(backend, changes.edits)
        )
        rows: list[int] = []
        n_tokens = n_common
        for row, pair in enumerate(chunk, first_row):
            n_added = sum(len(pair.ids(name)) for name in conditions) - n_common
            if rows and residual_bytes(cfg, n_tokens + n_added) > CARRIED_BYTES:
                yield rows, residual_bytes(cfg, n_tokens)
                rows, n_tokens = [], n_common
            rows.append(row)
            n_tokens += n_added
        yield rows, residual_bytes(cfg, n_tokens)


def _waves(batches: Iterator[tuple[list[int], int]], spare_bytes: int) -> list[list[list[int]]]:
    """Group the batches into waves, each of which goes through a block before the next block.

    A streamed block, once read, so serves as many batches as fit in the spare memory. The batches
    themselves are the same whatever the memory, and so are the numbers.
    """
    waves: list[list[list[int]]] = []
    wave_bytes = 0
    for rows, n_bytes in batches:
        if not waves or wave_bytes > spare_bytes:
            waves.append([])
            wave_bytes = 0
        waves[-1].append(rows)
        wave_bytes += n_bytes
    return waves


class _Batch:
    """A batch of pairs in every condition, run one layer at a time.

    Attributes:
        prompts: The spans of each row in each condition.
        row_of: Every span in the order in which it is run, with the first row that has it.
        prompts_of: For each span, the row and condition of every prompt that it is part of.
        last_span: For each row, the span after which it has finished a layer.
        shared_by_rows: The spans that are part of more than one row's prompts.
    """

    def __init__(
        self,
        model: Model,
        backend: Backend,
        pairs: Sequence[Pair],
        rows: list[int],
        conditions: Conditions,
        with_answers: bool,
        shares_questions: bool,
    ) -> None:
        self.model, self.backend, self.pairs, self.conditions = model, backend, pairs, conditions
        self.prompts: dict[int, dict[str, PromptSpans]] = {}
        self.row_of: dict[Span, int] = {}
        self.prompts_of: dict[Span, list[tuple[int, str]]] = defaultdict(list)
        maker = SpanMaker(backend, [pairs[row] for row in rows], shares_questions)
        for row in rows:
            answer = pairs[row].answer_inputs if with_answers else ()
            self.prompts[row] = {
                name: maker.spans(pairs[row], name, changes, answer)
                for name, changes in conditions.items()
            }
            for name, prompt in self.prompts[row].items():
                for span in prompt.in_order:
                    self.prompts_of[span].append((row, name))
            for span in self._running_order(row):
                self.row_of.setdefault(span, row)
        self.last_span = {row: span for span, row in self.row_of.items()}
        self.shared_by_rows = {
            span
            for span, first_row in self.row_of.items()
            if any(row != first_row for row, _ in self.prompts_of[span])
        }

    def _running_order(self, row: int) -> list[Span]:
        """Return a row's spans. Its conditions take turns, so a question is compared as it goes."""
        prompts = self.prompts[row]
        offset_in_question = {
            span: span.start - self.pairs[row].filler_slice(name).stop
            for name, prompt in prompts.items()
            for span in prompt.private
        }
        shareable = [span for prompt in prompts.values() for span in prompt.shareable]
        return shareable + sorted(offset_in_question, key=offset_in_question.__getitem__)

    def run_layer(self, layer: int, observers: Sequence[Observer], is_end: bool) -> None:
        """Take every span through one block, and show the observers each span as it comes out.

        `is_end` says that nothing comes after this block, so that its output may not be needed.
        """
        spans = list(self.row_of)
        reads = {hook_name for observer in observers for hook_name in observer.reads}
        attention_only = is_end and reads <= _UP_TO_Z
        is_softmax = {name: self._is_softmax(layer, name) for name in self.conditions}
        # These two follow the current row: each condition's newest activations of the question,
        # and how many of the question's tokens the observers have seen.
        newest: dict[str, Activations] = {}
        n_shown = 0
        for _, span, activations in run_layers(self.backend, spans, [layer], reads, attention_only):
            row = self.row_of[span]
            if observers:
                self._show_context(layer, observers, span, activations, is_softmax)
                for _, name in self.prompts_of[span]:
                    question_start = self.pairs[row].filler_slice(name).stop
                    question_stop = question_start + len(self.pairs[row].question)
                    if span.stop > question_start and span.start < question_stop:
                        newest[name] = activations
            if len(newest) == len(self.conditions):
                n_shown = self._show_question(layer, observers, row, newest, n_shown, is_softmax)
            if span is self.last_span[row]:
                for observer in observers:
                    observer.finish_layer(row, layer)
                self._free_caches(row)
                newest, n_shown = {}, 0
        for span in self.shared_by_rows:
            span.cache.clear()

    def _is_softmax(self, layer: int, condition: str) -> bool:
        """Return whether nothing can change this layer's pattern after its softmax."""
        hook_point = self.model.hook_dict.get(f"blocks.{layer}.{PATTERN}")
        if self.backend.has_user_code and hook_point is not None and hook_point._forward_hooks:
            return False
        edits = self.conditions[condition].edits
        return not any(edit.layer == layer and edit.hook_name == PATTERN for edit in edits)

    def _show_context(
        self,
        layer: int,
        observers: Sequence[Observer],
        span: Span,
        activations: Activations,
        is_softmax: Mapping[str, bool],
    ) -> None:
        """Show a span's queries up to the filler's end, once for each prompt that has the span."""
        has_sink = has_learned_sinks(self.model.cfg)
        for row, name in self.prompts_of[span]:
            filler = self.pairs[row].filler_slice(name)
            if span.start < filler.stop:
                queries = slice(span.start, min(span.stop, filler.stop))
                block = QueryBlock(activations, layer, queries, filler, is_softmax[name], has_sink)
                for observer in observers:
                    if name in observer.conditions:
                        observer.read_context(row, name, block)

    def _show_question(
        self,
        layer: int,
        observers: Sequence[Observer],
        row: int,
        newest: Mapping[str, Activations],
        n_shown: int,
        is_softmax: Mapping[str, bool],
    ) -> int:
        """Show the question's next queries that all conditions have run, and return the total."""
        pair, has_sink = self.pairs[row], has_learned_sinks(self.model.cfg)
        fillers = {name: pair.filler_slice(name) for name in newest}
        n_run = min(newest[name].stop - filler.stop for name, filler in fillers.items())
        n_ready = min(n_run, len(pair.question))
        if n_ready > n_shown:
            blocks = {}
            for name, filler in fillers.items():
                queries = slice(filler.stop + n_shown, filler.stop + n_ready)
                blocks[name] = QueryBlock(
                    newest[name], layer, queries, filler, is_softmax[name], has_sink
                )
            for observer in observers:
                observer.read_question(row, blocks)
        return n_ready

    def _free_caches(self, row: int) -> None:
        """Drop the keys and values that only this row attends to."""
        for prompt in self.prompts[row].values():
            for span in prompt.in_order:
                if span not in self.shared_by_rows:
                    span.cache.clear()

    def losses(self) -> Iterator[tuple[int, dict[str, float]]]:
        """Yield each row with its question's mean loss in every condition, after the last block."""
        for row, prompts in self.prompts.items():
            pair, losses = self.pairs[row], {}
            # Where nothing comes before the plain prompt's question, nothing predicts its start.
            n_scored = min(len(pair.question), len(pair.plain_ids) - 1)
            for name, prompt in prompts.items():
                ids = pair.ids(name)
                targets = {at - 1: ids[at] for at in range(len(ids) - n_scored, len(ids))}
                total = sum(summed_loss(self.backend, span, targets) for span in prompt.in_order)
                losses[name] = total / n_scored if n_scored else nan
            yield row, losses

    def logits(self) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Yield each row with its logits in every condition, once the last block has run."""
        endings, positions = [], []
        for row, prompts in self.prompts.items():
            for prompt in prompts.values():
                residual = torch.cat([span.residual for span in prompt.private], dim=1)
                endings.append(replace(prompt.private[0], residual=residual))
                positions.append(read_positions(self.pairs[row].answer))
        logits = unembed(self.backend, endings, positions)
        for row, prompts in self.prompts.items():
            yield row, {name: next(logits)[0] for name in prompts}
