"""A backward pass that holds one block's graph at a time.

The forward pass keeps only each block's input, and each block is run again as the gradient comes
back to it. So a long prompt needs little memory, and a streamed model can be used.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from sinklens.engine.layers import run_block, unembed
from sinklens.engine.spans import KVCache, Span
from sinklens.models.backend import Backend
from sinklens.models.devices import at_least_single
from sinklens.models.kernels import constant_weights

Loss = Callable[[Float[Tensor, "batch read vocab"], range], Float[Tensor, ""]]
"""Gives the part of a loss that is due to the logits at some positions."""

_LOGITS_AT_ONCE = 2**23


@torch.no_grad()
def after_last_block(backend: Backend, span: Span) -> Span:
    """Return a span of whole sequences as it leaves the model. The given one stays as it is."""
    for layer in range(backend.cfg.n_layers):
        span = _through_block(backend, layer, span, span.residual.clone())
    return span


def backpropagate(
    loss: Loss, backend: Backend, span: Span, parameters: Sequence[Tensor] = ()
) -> None:
    """Take the gradient of a loss back through every block.

    The span holds whole sequences, and is ready for the first block. Its edits may hook the
    gradients of activations, and the `parameters` that its gates use get theirs in `grad`.
    """
    inputs = []
    with torch.no_grad():
        for layer in range(backend.cfg.n_layers):
            inputs.append(span.residual)
            span = _through_block(backend, layer, span, span.residual.clone())
    with torch.enable_grad(), constant_weights():
        by_residual: Tensor | None = _gradient_at_the_end(loss, backend, span)
        for layer in reversed(range(backend.cfg.n_layers)):
            residual = inputs.pop().detach().requires_grad_()
            output = _through_block(backend, layer, span, residual).residual
            output.backward(by_residual, inputs=[residual, *parameters])
            by_residual = residual.grad


def _through_block(
    backend: Backend, layer: int, span: Span, residual: Float[Tensor, "batch pos d_model"]
) -> Span:
    span = replace(span, residual=residual, cache=KVCache(stores=False))
    run_block(backend, layer, [span])
    return span


def _gradient_at_the_end(
    loss: Loss, backend: Backend, span: Span
) -> Float[Tensor, "batch pos d_model"]:
    """Return the gradient by the last block's output. Only a few logits exist at a time."""
    residual = span.residual.detach().requires_grad_()
    gradient = torch.zeros_like(residual)
    n_sequences, n_tokens, _ = residual.shape
    size = max(_LOGITS_AT_ONCE // (n_sequences * backend.cfg.d_vocab), 1)
    for start in range(0, n_tokens, size):
        positions = range(start, min(start + size, n_tokens))
        logits = logits_at(backend, replace(span, residual=residual), positions)
        gradient += torch.autograd.grad(loss(logits, positions), residual)[0]
    return gradient


def logits_at(backend: Backend, span: Span, positions: range) -> Float[Tensor, "batch read vocab"]:
    """Return some logits of a span that has left the last block, in float32 at least."""
    return at_least_single(next(unembed(backend, [span], [positions])))
