"""Activation patching: record a sequence, then run it again with some activations replaced.

A patched run starts at the first layer and position that it changes, and takes everything before
them from the recording. Patches that start at the same place run as one batch. A user's hook may
index positions, so under one every patched run starts at position 0 and runs alone.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from sinklens.engine.layers import embed, missing_hook, run_block, run_layers, unembed
from sinklens.engine.prompt_spans import check_can_mask
from sinklens.engine.sizing import CARRIED_BYTES, most_tokens
from sinklens.engine.spans import Edit, KVCache, Span
from sinklens.models.backend import KEYS, PATTERN, RESID_POST, RESID_PRE, SCORES, Backend, V, Z
from sinklens.models.masks import NO_MASK, KeyMask
from sinklens.models.memory import residual_bytes
from sinklens.progress import steps

SITES = {
    "resid": RESID_PRE,
    "k": KEYS,
    "unrotated_k": "attn.hook_k",
    "v": V,
    "scores": SCORES,
    "pattern": PATTERN,
    "z": Z,
    "mlp": "hook_mlp_out",
    "neurons": "mlp.hook_post",
    "output": RESID_POST,
}
"""The hook name of each site, which is an activation that can be patched."""


def by_position(site: str, activation: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
    """Return a view of one sequence's activation with positions first, then any heads."""
    return activation.transpose(0, 1) if site in ("scores", "pattern") else activation


@dataclass
class Recording:
    """One sequence's unpatched run, with all that a patched run needs to start in its middle.

    Attributes:
        ids: The sequence's tokens.
        read: The positions whose logits are wanted, counted from the end: -1 is the last.
        mask: What is hidden from attention, here and in every patched run of this sequence.
        cache: The keys and values of every layer.
        inputs: The input of each block.
        activations: For each layer, the recorded activations by hook name.
        carried: What its span carried besides the residual.
        logits: The logits at the positions in `read`.
    """

    ids: Sequence[int]
    read: Sequence[int]
    mask: KeyMask = NO_MASK
    cache: KVCache = field(default_factory=KVCache)
    inputs: list[Tensor] = field(default_factory=list)
    activations: list[dict[str, Tensor]] = field(default_factory=list)
    carried: dict[str, Tensor] = field(default_factory=dict)
    logits: Tensor = field(init=False)

    @property
    def first_read(self) -> int:
        """The first position whose logits are wanted, counted from the start."""
        return len(self.ids) + min(self.read)

    def carried_at(self, positions: slice, n_rows: int = 1) -> dict[str, Tensor]:
        """Return what a span of these positions carries, for each of its rows."""
        return {
            name: values[:, positions].expand(n_rows, -1, *values.shape[2:])
            for name, values in self.carried.items()
        }

    def get(self, layer: int, site: str) -> Float[Tensor, "pos ..."]:
        """Return a recorded activation, with positions first."""
        if SITES[site] not in self.activations[layer]:
            raise missing_hook(SITES[site], layer)
        return by_position(site, self.activations[layer][SITES[site]][0])


@dataclass(frozen=True)
class Replacement:
    """New values for some positions of one activation.

    Attributes:
        layer: The block's number.
        site: A name from `SITES`.
        positions: The positions to replace. For scores and patterns, these are queries.
        values: One number, or an activation for those positions with all its heads.
        head: If given, only this head is replaced.
        keys: If given, only these entries of the last dimension are replaced: a pattern's keys, or
            an MLP's neurons.
        known: A recording that the patched run equals up to `positions.stop`, from this layer on.
            Those positions are then taken from it, and only the later ones are run.
    """

    layer: int
    site: str
    positions: slice
    values: Tensor | float
    head: int | None = None
    keys: slice | list[int] | None = None
    known: Recording | None = None

    def apply(
        self, row: int, activation: Float[Tensor, "batch ..."], starts: Sequence[int]
    ) -> None:
        """Write the values into one row of a span's activation, at the positions that it has."""
        start = self.positions.start - starts[row]
        stop = max(self.positions.stop - starts[row], 0)
        target = by_position(self.site, activation[row])[max(start, 0) : stop]
        values = self.values
        if isinstance(values, Tensor):
            n_before_span = max(-start, 0)
            values = values[n_before_span:][: len(target), ..., : target.shape[-1]]
            if self.head is not None:
                values = values[:, self.head]
        if self.head is not None:
            target = target[:, self.head]
        target[..., self.keys or slice(None)] = values


Patch = Sequence[Replacement]
"""The replacements that are made together in one patched run."""


def record(
    backend: Backend,
    sequences: Sequence[Sequence[int]],
    read: Sequence[int],
    sites: Collection[str] = (),
    masks: Sequence[KeyMask] = (),
) -> list[Recording]:
    """Run the sequences, each under its entry of any `masks`, and record them at these sites."""
    recordings = {}
    for ids, mask in zip(sequences, masks or [NO_MASK] * len(sequences), strict=True):
        check_can_mask(backend, mask)
        recording = Recording(ids, read, mask)
        recordings[embed(backend, ids, recording.cache, masks=[mask])] = recording
    spans, hook_names = list(recordings), {SITES[site] for site in sites}
    for layer in range(backend.cfg.n_layers):
        for span, recording in recordings.items():
            recording.inputs.append(span.residual.clone())
        for _, span, activations in run_layers(backend, spans, [layer], hook_names):
            recordings[span].activations.append(activations.by_hook)
    for span, logits in zip(spans, unembed(backend, spans, [read] * len(spans)), strict=True):
        recordings[span].logits, recordings[span].carried = logits[0], span.carried
    return list(recordings.values())


def run_patches(
    backend: Backend,
    recorded: Recording,
    patches: Sequence[Patch],
    batch_size: int | None = None,
) -> Iterator[tuple[list[int], Float[Tensor, "patch read vocab"]]]:
    """Yield each batch of patched runs' logits, after the batch's indices in `patches`."""
    n_layers, trims_last_block = backend.cfg.n_layers, not backend.has_user_code
    for wave in _waves(backend, recorded, patches, batch_size):
        spans = [
            _patched_span(backend, recorded, [patches[index] for index in batch]) for batch in wave
        ]
        for _ in run_layers(backend, spans, range(n_layers - 1 if trims_last_block else n_layers)):
            pass
        if trims_last_block:
            for span in spans:
                _run_last_block(backend, recorded.first_read, span)
        yield from zip(wave, unembed(backend, spans, [recorded.read] * len(spans)), strict=True)


def rerun(
    backend: Backend, recorded: Recording, patches: Sequence[Patch], layer: int, position: int
) -> Iterator[tuple[Float[Tensor, " d_model"], Float[Tensor, "read vocab"]]]:
    """Yield, for each patch, the output of one block at one position, and the logits."""
    spans = [_patched_span(backend, recorded, [patch]) for patch in patches]
    outputs = {
        span: span.residual[0, position - span.start].clone()
        for finished_layer, span, _ in run_layers(backend, spans, range(backend.cfg.n_layers))
        if finished_layer == layer
    }
    all_logits = unembed(backend, spans, [recorded.read] * len(spans))
    return ((outputs[span], logits[0]) for span, logits in zip(spans, all_logits, strict=True))


class _Start(NamedTuple):
    """Where a patched run starts, and whether its earlier keys come from a `known` recording."""

    layer: int
    position: int
    follows_known: bool


def _start_of(backend: Backend, recorded: Recording, patch: Patch) -> _Start:
    layer = min(replacement.layer for replacement in patch)
    if backend.has_user_code:
        return _Start(layer, 0, False)
    # What is carried past the patch is this sequence's own, so later layers equal no other's.
    if len(patch) == 1 and patch[0].known and not recorded.carried:
        return _Start(layer, patch[0].positions.stop, True)
    first_changed = min(replacement.positions.start for replacement in patch)
    return _Start(layer, min(first_changed, recorded.first_read), False)


def _waves(
    backend: Backend, recorded: Recording, patches: Sequence[Patch], batch_size: int | None
) -> Iterator[list[list[int]]]:
    """Yield waves, which are batches that all go through one block before any goes to the next.

    A batch holds the indices of patches that start at the same place.
    """
    cfg = backend.cfg
    starts = [_start_of(backend, recorded, patch) for patch in patches]
    in_order = sorted(range(len(patches)), key=starts.__getitem__)
    waves: list[list[list[int]]] = [[]]
    # Each wave's cost, for the progress bar, is the number of blocks that its patches go through.
    costs, wave_bytes = [0], 0
    for start, group in groupby(in_order, starts.__getitem__):
        indices, n_tokens = list(group), len(recorded.ids) - start.position
        if backend.has_user_code:
            size = 1
        else:
            # A batch fills half a call, so that `pack` can still make calls of equal size.
            size = batch_size or max(most_tokens(cfg, len(recorded.ids)) // n_tokens // 2, 1)
        for first in range(0, len(indices), size):
            batch = indices[first : first + size]
            if wave_bytes > CARRIED_BYTES:
                waves.append([])
                costs.append(0)
                wave_bytes = 0
            waves[-1].append(batch)
            wave_bytes += residual_bytes(cfg, len(batch) * n_tokens)
            costs[-1] += len(batch) * (cfg.n_layers - start.layer)
    return steps(waves, costs)


def _patched_span(backend: Backend, recorded: Recording, patches: Sequence[Patch]) -> Span:
    """Return one span with a row for each of these patches, which all start at the same place."""
    layer, position, follows_known = _start_of(backend, recorded, patches[0])
    known = patches[0][0].known if follows_known else None
    edits = [
        Edit(replacement.layer, SITES[replacement.site], partial(replacement.apply, row))
        for row, patch in enumerate(patches)
        for replacement in patch
    ]
    residual = recorded.inputs[layer][:, position:].repeat(len(patches), 1, 1)
    cache = KVCache((known or recorded).cache, position, stores=False)
    carried = recorded.carried_at(slice(position, None), len(patches))
    return Span(
        residual, cache, position, edits, [recorded.mask], first_layer=layer, carried=carried
    )


def _run_last_block(backend: Backend, first_read: int, span: Span) -> None:
    """Run the last block, where the positions before `first_read` are needed only for attention."""
    layer, n_unread = backend.cfg.n_layers - 1, first_read - span.start
    span.cache.stores = True
    if n_unread:
        carried = {name: values[:, :n_unread] for name, values in span.carried.items()}
        unread = replace(span, residual=span.residual[:, :n_unread], carried=carried)
        run_block(backend, layer, [unread], attention_only=True)
    span.residual, span.start = span.residual[:, n_unread:].clone(), first_read
    span.carried = {name: values[:, n_unread:] for name, values in span.carried.items()}
    run_block(backend, layer, [span])
    span.cache.clear()


@torch.enable_grad()
def run_with_gradients(
    backend: Backend, recorded: Recording, site: str, first_position: int
) -> tuple[Float[Tensor, "read vocab"], list[Tensor]]:
    """Run a recording again from one position on, with a graph for gradients.

    Returns its logits, and each layer's activation at `site`.
    """
    start = 0 if backend.has_user_code else first_position
    residual = recorded.inputs[0][:, start:].detach().requires_grad_()
    span = Span(
        residual, KVCache(recorded.cache, start, stores=False), start, masks=[recorded.mask]
    )
    span.carried = recorded.carried_at(slice(start, None))
    layers, hook_name = range(backend.cfg.n_layers), SITES[site]
    by_layer = [
        activations.by_hook[hook_name]
        for _, _, activations in run_layers(backend, [span], layers, {hook_name})
    ]
    return next(unembed(backend, [span], [recorded.read]))[0], by_layer
