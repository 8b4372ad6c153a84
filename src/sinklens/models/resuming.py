"""Recording a run, and resuming it in the middle with some activations replaced.

A patched run starts at the first layer and position that it changes, and takes everything before
them from the recording. A model with a user's hook, which may index positions, resumes whole
prompts one at a time.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, product
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from sinklens.models import blocks
from sinklens.models.batches import rows_per_batch
from sinklens.models.blocks import KeyValues, Model
from sinklens.models.hooks import Hook, hide_keys, hooked, keeper, user_hooks
from sinklens.models.memory import Need, call_bytes, key_value_bytes, residual_bytes
from sinklens.models.on_demand import store_of

_POINTS = {
    "resid": "hook_resid_pre",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "scores": "attn.hook_attn_scores",
    "pattern": "attn.hook_pattern",
    "z": "attn.hook_z",
    "mlp": "hook_mlp_out",
}


def hook_point(model: Model, layer: int, point: str) -> nn.Module:
    return model.blocks[layer].get_submodule(_POINTS[point])


def by_position(point: str, activation: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
    """A view of one sequence's activation with positions first, then heads if it has them."""
    return activation.transpose(0, 1) if point in ("scores", "pattern") else activation


@dataclass
class Recording:
    """One sequence's run: what each block was given, and the activations that were asked for."""

    ids: Sequence[int]
    read: Sequence[int]
    """The positions whose logits are wanted, counted from the end: -1 is the last."""
    inputs: list[Tensor] = field(default_factory=list)
    caches: list[KeyValues] = field(default_factory=list)
    activations: list[dict[str, Tensor]] = field(default_factory=list)
    logits: Tensor = field(init=False)

    def get(self, layer: int, point: str) -> Float[Tensor, "pos ..."]:
        return by_position(point, self.activations[layer][point][0])


@dataclass(frozen=True)
class Edit:
    layer: int
    point: str
    positions: slice
    values: Tensor | float
    """What those positions get: one number, or an activation with all its heads."""
    head: int | None = None
    keys: slice | None = None

    def apply(self, activation: Float[Tensor, "..."], first: int) -> None:
        """Change one sequence's activation, which begins at position `first`, in place."""
        positions = slice(self.positions.start - first, self.positions.stop - first)
        target, values = by_position(self.point, activation)[positions], self.values
        if self.head is not None:
            target = target[:, self.head]
            values = values[:, self.head] if isinstance(values, Tensor) else values
        target[..., self.keys or slice(None)] = values


Patch = Sequence[Edit]


def record(
    model: Model,
    ids: Sequence[int],
    read: Sequence[int],
    points: Collection[str] = (),
    hidden: slice | None = None,
) -> Recording:
    run = Recording(ids, read)
    residual = blocks.embed(model, blocks.padded([ids]))
    for layer in range(model.cfg.n_layers):
        kept: dict[str, Tensor] = {}
        hooks = [(hook_point(model, layer, point), keeper(kept, point)) for point in points]
        if hidden is not None:
            hooks.append((hook_point(model, layer, "scores"), partial(hide_keys, hidden=hidden)))
        run.inputs.append(residual)
        run.caches.append(blocks.key_values(model, layer, 1))
        run.activations.append(kept)
        with hooked(hooks):
            # A copy, because a user's hook may change the residual in place.
            residual = blocks.run_block(model, layer, residual.clone(), run.caches[-1])
    run.logits = blocks.logits_at(model, residual, read)[0]
    return run


def resume(
    model: Model, run: Recording, patches: Sequence[Patch], batch_size: int | None = None
) -> Iterator[tuple[list[int], Float[Tensor, "patch read vocab"]]]:
    """Yield the logits of each patch, a batch at a time, with their places in `patches`."""
    whole = bool(user_hooks(model))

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
            batches = [_Batch(model, run, [patches[i] for i in each], first) for each in wave]
            for layer, batch in product(range(model.cfg.n_layers), batches):
                batch.advance(layer)
            for each, batch in zip(wave, batches, strict=True):
                yield each, blocks.logits_at(model, batch.residual, run.read)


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

    def __init__(self, model: Model, run: Recording, patches: Sequence[Patch], first: int) -> None:
        self.model, self.run, self.patches, self.first = model, run, patches, first
        self.residual = run.inputs[0][:0, first:]

    def advance(self, layer: int) -> None:
        n_started = sum(_start(patch) <= layer for patch in self.patches)
        if not n_started:
            return
        recorded = self.run.inputs[layer][:, self.first :]
        joining = recorded.expand(n_started - len(self.residual), -1, -1)
        residual = torch.cat([self.residual.to(joining.device), joining])
        cache = blocks.key_values(self.model, layer, n_started, self.run.caches[layer], self.first)
        with hooked(self._hooks(layer)):
            self.residual = blocks.run_block(self.model, layer, residual, cache)

    def _hooks(self, layer: int) -> Iterator[tuple[nn.Module, Hook]]:
        for row, patch in enumerate(self.patches):
            for edit in patch:
                if edit.layer == layer:
                    yield hook_point(self.model, layer, edit.point), partial(self._apply, row, edit)

    def _apply(self, row: int, edit: Edit, activation: Float[Tensor, "batch ..."]) -> None:
        edit.apply(activation[row], self.first)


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
