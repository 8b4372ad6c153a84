"""One sequence's run, kept so that it can be resumed, and the edits that a patch makes to it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from jaxtyping import Float
from torch import Tensor, nn

from sinklens.models import blocks
from sinklens.models.blocks import KeyValues, Model
from sinklens.models.hooks import hide_keys, hooked, keeper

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
        """Change, in place, a stretch of one sequence's activation that begins at `first`."""
        target, values = by_position(self.point, activation), self.values
        start, stop = self.positions.start - first, max(self.positions.stop - first, 0)
        target = target[max(start, 0) : stop]
        if isinstance(values, Tensor):
            values = values[max(-start, 0) :][: len(target)]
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
