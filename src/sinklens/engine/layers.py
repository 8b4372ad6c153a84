"""Taking spans through the model: `embed`, then `run_layers`, then `unembed`.

Where the back end allows it, the tokens of several spans are packed side by side into one row, so
that one matrix product serves them all with no padding. The back end hands each activation to a
*tap* (see `models.backend`), which splits that row into its spans again, applies their edits and
keeps what is to be read. Attention is computed for each span separately.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from sinklens.engine.attention import attend, attend_gated, mask_scores
from sinklens.engine.sizing import pack
from sinklens.engine.spans import Activations, KVCache, Span
from sinklens.errors import SinklensError
from sinklens.models.backend import PATTERN, SCORES, Backend, Z, check_finite
from sinklens.models.config import uncached_layers
from sinklens.models.devices import at_least_single
from sinklens.models.kernels import linear
from sinklens.models.linears import input_hook, output_hook, weight_hook

VALUES = "values"
"""Read this like a hook name for the values of all keys so far: [batch, kv_head, key, d_head]."""

# Reading W_U from memory costs as much as using it on dozens of rows, so many rows share a call.
_LOGITS_AT_ONCE = 2**22
_LOGITS_FOR_LOSS = 2**23


def embed(
    backend: Backend,
    tokens: Sequence[int] | Int[Tensor, "batch pos"],
    cache: KVCache,
    **fields: Any,
) -> Span:
    """Return a span of these tokens, ready for the first block. `fields` are passed to `Span`."""
    ids = tokens if isinstance(tokens, Tensor) else torch.tensor([tokens])
    span = Span(torch.empty(*ids.shape, 0), cache, **fields)
    span.residual = backend.embed(ids, span.positions(), _Tap([span], None)).clone()
    return span


def run_layers(
    backend: Backend,
    spans: Sequence[Span],
    layers: Iterable[int],
    reads: Collection[str] = (),
    attention_only: bool = False,
) -> Iterator[tuple[int, Span, Activations]]:
    """Take spans through these layers, and yield each layer and span with its activations.

    A span must come after those whose keys it attends to. The other arguments are `run_block`'s.
    """
    for layer in layers:
        started = [span for span in spans if span.first_layer <= layer]
        for packed in pack(backend, started, with_patterns=PATTERN in reads):
            activations = run_block(backend, layer, packed, reads, attention_only)
            for span, of_span in zip(packed, activations, strict=True):
                yield layer, span, of_span


def run_block(
    backend: Backend,
    layer: int,
    spans: Sequence[Span],
    reads: Collection[str] = (),
    attention_only: bool = False,
) -> list[Activations]:
    """Call one block once on these spans, and replace each span's residual with the block's output.

    Returns each span's activations at the hook names in `reads`. With `attention_only`, the block
    stops at its heads' outputs, so the spans cannot go on to another layer.
    """
    # A model with a layer that cannot use a KV cache is never packed, so it has only this span.
    first_span = spans[0]
    if (earlier := first_span.cache.earlier_inputs(layer)) is not None:
        return _run_from_first_token(backend, layer, first_span, earlier, reads, attention_only)
    if layer in uncached_layers(backend.cfg):
        first_span.cache.inputs[layer] = first_span.residual.clone()
    tap = _BlockTap(backend, spans, layer, reads, attention_only)
    with suppress(_LeaveBlock):
        output = backend.block(layer, tap.join([span.residual for span in spans]), tap)
        check_finite(backend.cfg, output, f"The output of layer {layer}")
        if not tap.has_used_cache:
            # A user's own attention may ignore the cache that it is given.
            first_span.cache.inputs[layer] = first_span.residual.clone()
        for span, residual in zip(spans, tap.split(output), strict=True):
            if residual.requires_grad:
                span.residual = residual
            else:
                # A new tensor that outlived the block's temporaries would fragment the heap.
                span.residual.copy_(residual)
    return tap.activations


def _run_from_first_token(
    backend: Backend,
    layer: int,
    span: Span,
    earlier_inputs: Float[Tensor, "batch earlier d_model"],
    reads: Collection[str],
    attention_only: bool,
) -> list[Activations]:
    """Run a layer that cannot use a KV cache, by giving it the earlier tokens again."""
    residual = torch.cat([earlier_inputs.expand(len(span.residual), -1, -1), span.residual], dim=1)
    from_start = replace(span, residual=residual, cache=KVCache(), start=0)
    activations = run_block(backend, layer, [from_start], reads, attention_only)
    span.cache.inputs[layer] = from_start.cache.inputs[layer]
    span.residual = from_start.residual[:, span.start :]
    return activations


def unembed(
    backend: Backend, spans: Sequence[Span], positions: Sequence[Sequence[int]]
) -> Iterator[Float[Tensor, "batch read vocab"]]:
    """Yield the logits of each span that has left the last block, at its own `positions`."""
    waiting: list[Tensor] = []
    for span, wanted in zip(spans, positions, strict=True):
        tap = _Tap([span], None)
        if backend.has_user_code or tap.hook_names:
            # A hook may index positions, so it is shown them all.
            yield from _unembed_together(backend, waiting)
            waiting = []
            yield _logits(backend, span.residual, tap)[:, list(wanted)]
            continue
        waiting.append(span.residual[:, list(wanted)])
        n_rows = sum(residual.shape[:2].numel() for residual in waiting)
        if n_rows * backend.cfg.d_vocab >= _LOGITS_AT_ONCE:
            yield from _unembed_together(backend, waiting)
            waiting = []
    yield from _unembed_together(backend, waiting)


def summed_loss(backend: Backend, span: Span, targets: Mapping[int, int]) -> float:
    """Return the summed loss of a span that has left the last block.

    `targets` has the token that follows each position of the prompt. Only a few positions' logits
    exist at a time, unless a user's hook has to see them all.
    """
    offsets = [at - span.start for at in range(span.start, span.stop) if at in targets]
    size = max(_LOGITS_FOR_LOSS // backend.cfg.d_vocab, 1)
    if backend.has_user_code or _Tap([span], None).hook_names:
        size = len(offsets) or 1
    total = 0.0
    for first in range(0, len(offsets), size):
        some = offsets[first : first + size]
        logits = at_least_single(next(unembed(backend, [span], [some]))[0])
        tokens = torch.tensor(
            [targets[span.start + offset] for offset in some], device=logits.device
        )
        total += float(F.cross_entropy(logits, tokens, reduction="sum"))
    return total


def _unembed_together(backend: Backend, residuals: Sequence[Tensor]) -> list[Tensor]:
    if not residuals:
        return []
    rows = [residual.flatten(0, 1) for residual in residuals]
    logits = _logits(backend, torch.cat(rows)[None], _Tap([], None))[0]
    return [
        part.unflatten(0, residual.shape[:2])
        for residual, part in zip(residuals, logits.split(list(map(len, rows))), strict=True)
    ]


def _logits(
    backend: Backend, residual: Float[Tensor, "batch pos d_model"], tap: "_Tap"
) -> Float[Tensor, "batch pos vocab"]:
    logits = backend.unembed(residual, tap)
    check_finite(backend.cfg, logits, "The model's output")
    return logits


class _LeaveBlock(BaseException):
    """Raised inside a block once nothing more will be read from it."""


class _Tap:
    """Applies the spans' edits in one layer, and keeps the activations that are to be read."""

    def __init__(
        self, spans: Sequence[Span], layer: int | None, reads: Collection[str] = ()
    ) -> None:
        self.spans, self.reads = spans, reads
        self.edits = [[edit for edit in span.edits if edit.layer == layer] for span in spans]
        edited = {edit.hook_name for edits in self.edits for edit in edits}
        self.hook_names = {*reads, *edited} - {VALUES}
        self.activations = [Activations(span.start, span.stop) for span in spans]

    def __call__(self, hook_name: str, activation: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
        if hook_name not in self.hook_names:
            return activation
        if len(self.spans) == 1:
            return self.edit_and_keep(0, hook_name, activation)
        for index, part in enumerate(self.split(activation)):
            if (edited := self.edit_and_keep(index, hook_name, part)) is not part:
                part.copy_(edited)
        return activation

    def edit_and_keep(
        self, index: int, hook_name: str, activation: Float[Tensor, "..."]
    ) -> Float[Tensor, "..."]:
        """Apply the edits of the span at `index` to its activation, and keep it if it is read."""
        for edit in self.edits[index]:
            if edit.hook_name == hook_name:
                if edit.is_user_hook:
                    # The same tensor may have been kept at an earlier hook, and must not change.
                    activation = activation.clone()
                if (edited := edit.change(activation, self.spans[index].starts)) is not None:
                    activation = edited
        if hook_name in self.reads:
            self.activations[index].by_hook[hook_name] = activation
        return activation

    def carry(self, name: str, values: Float[Tensor, "batch pos ..."]) -> None:
        for span, part in zip(self.spans, self.split(values), strict=True):
            span.carried[name] = part.clone()

    def carried(self, name: str) -> Float[Tensor, "batch pos ..."]:
        return self.join([span.carried[name] for span in self.spans])

    def join(self, parts: Sequence[Tensor]) -> Shaped[Tensor, "..."]:
        """Copy the spans' tokens side by side into one row. A single span keeps its batch shape."""
        if len(parts) == 1:
            # Even this is a copy, because a hook may change it in place.
            return parts[0].clone(memory_format=torch.contiguous_format)
        return torch.cat([part.flatten(0, 1) for part in parts])[None]

    def split(self, joined: Float[Tensor, "..."]) -> Sequence[Tensor]:
        """Return a view of each span's tokens in a row that `join` has laid out."""
        if len(self.spans) == 1:
            return [joined]
        parts = joined.split_with_sizes([span.n_tokens for span in self.spans], dim=1)
        return [
            part if len(span.residual) == 1 else part[0].unflatten(0, span.residual.shape[:2])
            for part, span in zip(parts, self.spans, strict=True)
        ]


class _BlockTap(_Tap):
    """The tap of a block, which also serves its attention from each span's KV cache."""

    def __init__(
        self,
        backend: Backend,
        spans: Sequence[Span],
        layer: int,
        reads: Collection[str],
        attention_only: bool,
    ) -> None:
        super().__init__(spans, layer, reads)
        self.cfg, self.layer, self.attention_only = backend.cfg, layer, attention_only
        self.has_used_cache = False
        # This is for a back end that computes attention itself, which gets one span at a time.
        self.mask = spans[0].masks[0]
        if self.mask.first_query < spans[0].stop:
            self.hook_names.add(SCORES)
        if attention_only:
            self.hook_names.add(Z)

    @cached_property
    def positions(self) -> Int[Tensor, "batch pos"]:
        return self.join([span.positions() for span in self.spans])

    def __call__(self, hook_name: str, activation: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
        # Scores come here only from a back end that computes attention itself.
        if hook_name == SCORES:
            mask_scores(activation, self.spans[0], self.layer)
        activation = super().__call__(hook_name, activation)
        if hook_name == Z and self.attention_only and self.has_used_cache:
            check_finite(self.cfg, activation, f"The head output of layer {self.layer}")
            raise _LeaveBlock
        return activation

    def input_of(
        self, path: str, inputs: Float[Tensor, "batch pos d_in"]
    ) -> Float[Tensor, "batch pos d_in"]:
        if (hook_name := input_hook(path)) not in self.hook_names:
            return inputs
        # Packed spans are edited in place, and other modules may read the same inputs.
        return self(hook_name, inputs.clone() if self.spans[1:] else inputs)

    def project(
        self,
        path: str,
        inputs: Float[Tensor, "batch pos d_in"],
        weight: Float[Tensor, "d_out d_in"],
        bias: Float[Tensor, " d_out"] | None = None,
    ) -> Float[Tensor, "batch pos d_out"]:
        if (hook_name := weight_hook(path)) not in self.hook_names:
            return self(output_hook(path), linear(inputs, weight, bias))
        changes = [
            tuple(edit.change for edit in edits if edit.hook_name == hook_name)
            for edits in self.edits
        ]
        # Spans with the same changes share one copy of the weight.
        weights = {
            of_span: self.edit_and_keep(changes.index(of_span), hook_name, weight)
            for of_span in set(changes)
        }
        if len(weights) == 1:
            return self(output_hook(path), linear(inputs, weights[changes[0]], bias))
        by_span = zip(self.split(inputs), changes, strict=True)
        outputs = [linear(part, weights[of_span], bias) for part, of_span in by_span]
        return self(output_hook(path), self.join(outputs))

    def attend(
        self,
        query: Float[Tensor, "batch pos head d_head"],
        key: Float[Tensor, "batch pos kv_head d_head"],
        value: Float[Tensor, "batch pos kv_head d_value"],
        **options: Any,
    ) -> Float[Tensor, "batch pos head d_value"]:
        outputs = []
        by_span = zip(
            self.spans, self.split(query), self.split(key), self.split(value), strict=True
        )
        for index, (span, queries, new_keys, new_values) in enumerate(by_span):
            hook_names = {*self.reads, *(edit.hook_name for edit in self.edits[index])}
            hook = partial(self.edit_and_keep, index) if hook_names & {SCORES, PATTERN} else None
            keys, values = self._extend_cache(index, new_keys, new_values)
            queries = queries.transpose(1, 2)
            if span.gates:
                z = attend_gated(queries, keys, values, span, self.layer, span.gates, **options)
            else:
                z = attend(queries, keys, values, span, self.layer, hook, **options)
            outputs.append(z.transpose(1, 2))
        return self(Z, self.join(outputs))

    def extend(
        self,
        key: Float[Tensor, "batch pos kv_head d_head"],
        value: Float[Tensor, "batch pos kv_head d_head"],
    ) -> tuple[Tensor, Tensor]:
        keys, values = self._extend_cache(0, key, value)
        return keys.transpose(1, 2), values.transpose(1, 2)

    def _extend_cache(
        self, index: int, key: Float[Tensor, "..."], value: Float[Tensor, "..."]
    ) -> tuple[Tensor, Tensor]:
        cache = self.spans[index].cache
        keys, values = cache.extend(self.layer, key.transpose(1, 2), value.transpose(1, 2))
        if VALUES in self.reads:
            self.activations[index].by_hook[VALUES] = values
        self.has_used_cache = True
        return keys, values


def missing_hook(hook_name: str, layer: int) -> SinklensError:
    """Return the error for an activation that was to be read and that the block never computed."""
    return SinklensError(
        f"Block {layer} of this model never reached {hook_name}. If you gave it code of your own, "
        "have that call the hook point; some hooks also need a setting such as use_attn_result."
    )
