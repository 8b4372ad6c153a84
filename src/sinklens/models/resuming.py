"""Resuming a recorded run in the middle with some activations replaced.

A patched run starts at the first layer and position that it changes, and takes everything before
them from the recording. A model with a user's hook, which may index positions, resumes whole
prompts one at a time.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import groupby, product
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from sinklens.models import blocks
from sinklens.models.batches import rows_per_batch
from sinklens.models.blocks import Model
from sinklens.models.hooks import Hook, hooked, user_hooks
from sinklens.models.memory import Need, call_bytes, key_value_bytes, residual_bytes
from sinklens.models.on_demand import store_of
from sinklens.models.recording import Edit, Patch, Recording, hook_point

_LOGITS = 2**20


def resume(
    model: Model, run: Recording, patches: Sequence[Patch], batch_size: int | None = None
) -> Iterator[tuple[list[int], Float[Tensor, "patch read vocab"]]]:
    """Yield the logits of the patches, a few at a time, with their places in `patches`."""
    whole = bool(user_hooks(model))
    # Reading W_U costs as much as using it on dozens of rows, so batches share one reading.
    enough = 1 if whole else _LOGITS // (model.cfg.d_vocab * len(run.read))
    places: list[int] = []
    residuals: list[Tensor] = []
    n_left = len(patches)
    for indices, residual in _final_residuals(model, run, patches, batch_size, whole):
        places += indices
        residuals.append(residual)
        n_left -= len(indices)
        if len(places) >= enough or not n_left:
            yield places, blocks.logits_at(model, torch.cat(residuals), run.read)
            places, residuals = [], []


def _final_residuals(
    model: Model, run: Recording, patches: Sequence[Patch], batch_size: int | None, whole: bool
) -> Iterator[tuple[list[int], Float[Tensor, "patch pos d_model"]]]:
    def first_position(index: int) -> int:
        first = min(edit.positions.start for edit in patches[index])
        return 0 if whole else min(first, len(run.ids) + min(run.read))

    order = sorted(range(len(patches)), key=lambda i: (first_position(i), _start(patches[i])))
    store = store_of(model)
    for first, same in groupby(order, first_position):
        n_queries, indices = len(run.ids) - first, list(same)
        size = 1 if whole else batch_size or rows_per_batch(model.cfg, n_queries, len(run.ids))
        # A streamed block, once read, serves as many batches as there is room for.
        spare = store.spare if store and store.streaming else 0
        n_batches = max(spare // residual_bytes(model.cfg, 2 * size * n_queries), 1)
        for wave in _cut(_cut(indices, size), n_batches):
            batches = [
                _Batch(model, run, [patches[i] for i in each], first, whole) for each in wave
            ]
            for layer, batch in product(range(model.cfg.n_layers), batches):
                batch.advance(layer)
            yield from zip(wave, (batch.residual for batch in batches), strict=True)


def patching_need(cfg: Any, n_tokens: int, points: Collection[str], gradients: bool) -> Need:
    """Two recordings and one batch; for gradients, every block's temporaries and weights too."""
    per_layer = 2 * (residual_bytes(cfg, n_tokens) + key_value_bytes(cfg, n_tokens))
    per_layer += len(points) * residual_bytes(cfg, n_tokens)
    if "pattern" in points:
        per_layer += 2 * cfg.n_heads * n_tokens**2 * cfg.dtype.itemsize
    if gradients:
        per_layer += call_bytes(cfg, n_tokens, n_tokens)
    batch = call_bytes(cfg, rows_per_batch(cfg, n_tokens, n_tokens) * n_tokens, n_tokens)
    job = "Attribution patching" if gradients else "Patching"
    return Need(job, cfg, cfg.n_layers * per_layer + batch, cfg.n_layers, True, not gradients)


def _cut(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _start(patch: Patch) -> int:
    return min(edit.layer for edit in patch)


class _Batch:
    """Patches in the order of their first layers. Each joins the batch when its layer comes."""

    def __init__(
        self, model: Model, run: Recording, patches: Sequence[Patch], first: int, whole: bool
    ) -> None:
        self.model, self.run, self.patches, self.first = model, run, patches, first
        self.residual = run.inputs[0][:0, first:]
        self.whole = whole

    def advance(self, layer: int) -> None:
        n_started = sum(_start(patch) <= layer for patch in self.patches)
        if not n_started:
            return
        edits = [
            (row, edit)
            for row, patch in enumerate(self.patches)
            for edit in patch
            if edit.layer == layer
        ]
        # Runs that first differ in z share one computation of it.
        shared = not len(self.residual) and all(edit.point == "z" for _, edit in edits)
        n_rows = 1 if shared else n_started
        recorded = self.run.inputs[layer][:, self.first :]
        joining = recorded.expand(n_rows - len(self.residual), -1, -1)
        residual = torch.cat([self.residual.to(joining.device), joining])
        cache = blocks.key_values(self.model, layer, n_rows, self.run.caches[layer], self.first)

        # In the last layer, the positions that are not read matter only as keys and values.
        is_last = layer == self.model.cfg.n_layers - 1 and not self.whole
        n_unread = residual.shape[1] + min(self.run.read) if is_last else 0
        if n_unread:
            with hooked(self._hooks(edits, self.first)):
                blocks.extend_cache(self.model, layer, residual[:, :n_unread], cache)
        hooks = self._hooks(edits, self.first + n_unread)
        if n_rows < n_started:
            z = hook_point(self.model, layer, "z")
            hooks.insert(0, (z, lambda one: one.repeat(n_started, 1, 1, 1)))
        with hooked(hooks):
            self.residual = blocks.run_block(self.model, layer, residual[:, n_unread:], cache)

    def _hooks(self, edits: list[tuple[int, Edit]], first: int) -> list[tuple[nn.Module, Hook]]:
        def apply(row: int, edit: Edit, activation: Float[Tensor, "batch ..."]) -> None:
            edit.apply(activation[row], first)

        return [
            (hook_point(self.model, edit.layer, edit.point), partial(apply, row, edit))
            for row, edit in edits
        ]


def resume_with_gradients(
    model: Model, run: Recording, point: str, first: int
) -> tuple[Float[Tensor, "read vocab"], list[Tensor]]:
    """The run again from position `first`, with a graph: its logits and each layer's `point`."""
    first = 0 if user_hooks(model) else first
    residual = run.inputs[0][:, first:].detach().requires_grad_().clone()
    activations: list[Tensor] = []
    for layer in range(model.cfg.n_layers):
        cache = blocks.key_values(model, layer, 1, run.caches[layer], first)
        with hooked([(hook_point(model, layer, point), activations.append)]):
            residual = blocks.run_block(model, layer, residual, cache)
    return blocks.logits_at(model, residual, run.read)[0], activations
