"""Splitting a change in one token's residual among the heads and neurons that wrote it."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from sinklens.engine.layers import run_block
from sinklens.engine.patches import SITES, Recording
from sinklens.engine.spans import Edit, KVCache, Span
from sinklens.models.backend import Backend, Z
from sinklens.models.model import Model, writers


@dataclass(frozen=True)
class Token:
    """One position of a recorded run."""

    recording: Recording
    position: int

    def at(self, layer: int, site: str) -> Float[Tensor, "..."]:
        # A layer with no heads writes nothing through them.
        return self.recording.get(layer, site)[self.position].float().nan_to_num()


@dataclass(frozen=True)
class Shares:
    """Each part's share of the change along its own direction. With the rest, they sum to 1."""

    neurons: Float[Tensor, "layer neuron"]
    heads: Float[Tensor, "layer head"]
    head_changes: Float[Tensor, "layer head d_model"]
    """How much more each head wrote."""


def split(model: Model, token: Token, base: Token | None, last: int) -> Shares:
    """The output of block `last` less that of `base`; with no base, the output itself."""
    sides = [(1, token), *([(-1, base)] if base else [])]
    change = token.at(last, "output") - (base.at(last, "output") if base else 0)
    direction = change / change.square().sum()
    neurons: list[Any] = []
    written: list[Any] = []
    for layer in range(last + 1):
        attention, mlp = writers(model, layer)
        own = [(sign, each.at(layer, "neurons"), each.at(layer, "z")) for sign, each in sides]
        neurons.append(sum(s * x * (mlp.weight @ (mlp.gain(x) * direction)) for s, x, _ in own))
        by_head = attention.weight.unflatten(0, (model.cfg.n_heads, -1))
        written.append(sum(s * (z[:, None] @ by_head)[:, 0] * attention.gain(z) for s, _, z in own))
    changes = torch.stack(written)
    return Shares(torch.stack(neurons), changes @ direction, changes)


@torch.enable_grad()
def feeding(
    backend: Backend, token: Token, base: Token, shares: Shares, layer: int, neuron: int
) -> Float[Tensor, "layer head"]:
    """Each head's share of the change in a neuron's activation, to first order and directly.

    The rest comes from earlier MLPs and the embedding.
    """
    recorded, position = token.recording, token.position
    residual = recorded.inputs[layer][:, : position + 1].clone().requires_grad_()
    z = recorded.get(layer, "z")[None, : position + 1].clone().requires_grad_()
    # With z held fixed, the residual reaches the neuron by the direct path alone.
    span = Span(residual, KVCache(), edits=[Edit(layer, Z, lambda *_: z)])
    span.carried = recorded.carried_at(slice(position + 1))
    (read,) = run_block(backend, layer, [span], {SITES["neurons"]})
    activation = read.by_hook[SITES["neurons"]][0, position, neuron]
    gradients = torch.autograd.grad(activation, [residual, z], materialize_grads=True)
    by_residual, by_z = (each[0, position].float() for each in gradients)
    own = (by_z * (token.at(layer, "z") - base.at(layer, "z"))).sum(-1)
    before = recorded.inputs[layer][0, position] - base.recording.inputs[layer][0, base.position]
    total = before.float() @ by_residual + own.sum()
    return torch.cat([shares.head_changes[:layer] @ by_residual, own[None]]) / total
