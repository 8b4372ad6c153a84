"""Estimating what it costs to round each linear module, for all of them in one backward pass.

At each token, the gradient of the loss by a module's output is multiplied by the error that
rounding would leave there. Half the mean of the squares is the rise in loss to second order, with
the empirical Fisher matrix in place of the Hessian.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from sinklens.analyses.base.interventions.quantize import Quantize, rounded
from sinklens.engine.gradients import backpropagate
from sinklens.engine.layers import embed
from sinklens.engine.sizing import gradient_need, most_tokens
from sinklens.engine.spans import Edit, KVCache
from sinklens.models.backend_choice import backend_for
from sinklens.models.devices import at_least_single, full_precision
from sinklens.models.hooked.streaming import reserve
from sinklens.models.kernels import linear
from sinklens.models.linears import Linear, input_hook, output_hook, weight_hook
from sinklens.models.model import Model, device_of, linears_of
from sinklens.progress import steps
from sinklens.prompts.pairs import Pair

JOB = "Estimating the modules' sensitivities"


@torch.no_grad()
@full_precision()
def sensitivities(
    model: Model, windows: Sequence[Pair], roundings: Sequence[Quantize]
) -> Float[np.ndarray, "rounding module"]:
    """Return the nats that each module is estimated to add, if it alone is rounded in each way."""
    cfg, backend, modules = model.cfg, backend_for(model), linears_of(model)
    n_tokens = len(windows[0].plain_ids)
    reserve(model, gradient_need(cfg, JOB, n_tokens))
    squares = torch.zeros(len(roundings), len(modules), device=device_of(model))
    batch_size = max(most_tokens(cfg) // n_tokens, 1)
    for start in steps(range(0, len(windows), batch_size)):
        batch = windows[start : start + batch_size]
        tokens = torch.tensor([window.plain_ids for window in batch])
        effects = squares.new_zeros(len(modules), len(roundings), *tokens.shape)
        edits = [
            edit
            for module, of_module in zip(modules, effects, strict=True)
            for edit in _Probe(module, batch, roundings, of_module).edits()
        ]
        span = embed(backend, tokens, KVCache(), edits=edits)
        backpropagate(partial(_summed_loss, tokens), backend, span)
        squares += effects.square().sum((2, 3)).T
    return (squares / (2 * len(windows) * (n_tokens - 1))).numpy(force=True)


def _summed_loss(
    tokens: Int[Tensor, "batch pos"], logits: Float[Tensor, "batch read vocab"], positions: range
) -> Float[Tensor, ""]:
    targets = tokens[:, positions.start + 1 : positions.stop + 1].to(logits.device)
    scored = logits[:, : targets.shape[1]]
    return F.cross_entropy(scored.flatten(0, 1), targets.flatten(), reduction="sum")


class _Probe:
    """Notes a module's input and weight, and adds to `effects` when its gradient comes back."""

    def __init__(
        self,
        module: Linear,
        windows: Sequence[Pair],
        roundings: Sequence[Quantize],
        effects: Float[Tensor, "rounding batch pos"],
    ) -> None:
        self.module, self.windows, self.roundings, self.effects = (
            module,
            windows,
            roundings,
            effects,
        )
        self.noted: dict[str, Tensor] = {}
        self.n_waiting = 0

    def edits(self) -> list[Edit]:
        layer, path = self.module.layer, self.module.path
        return [
            Edit(layer, input_hook(path), partial(self._note, "inputs")),
            Edit(layer, weight_hook(path), partial(self._note, "weight")),
            Edit(layer, output_hook(path), self._await_gradient),
        ]

    def _note(self, name: str, values: Float[Tensor, "..."], starts: Sequence[int]) -> None:
        if torch.is_grad_enabled():
            self.noted[name] = values.detach()

    def _await_gradient(self, output: Float[Tensor, "..."], starts: Sequence[int]) -> None:
        if output.requires_grad:
            self.n_waiting += 1
            output.register_hook(partial(self._add_effects, [self.noted.pop("weight")]))

    def _add_effects(self, weights: list[Tensor], gradient: Float[Tensor, "..."]) -> None:
        # Nothing may outlive the block's graph, or a streamed model would hold every weight.
        weight, inputs = weights.pop(), self.noted["inputs"]
        self.n_waiting -= 1
        if not self.n_waiting:
            self.noted.clear()

        def by_inputs(matrix: Float[Tensor, "d_out d_in"]) -> Float[Tensor, "batch pos d_in"]:
            return linear(at_least_single(gradient).contiguous(), at_least_single(matrix).T)

        formats = {rounding.weights for rounding in self.roundings}
        through = {
            name: by_inputs(rounded(weight, name) if name else weight) for name in formats | {None}
        }
        for effects, rounding in zip(self.effects, self.roundings, strict=True):
            rounded_inputs = rounding.round_inputs(self.module, self.windows, inputs)
            errors = through[rounding.weights] * rounded_inputs - through[None] * inputs
            effects += errors.sum(-1).to(effects.device)
