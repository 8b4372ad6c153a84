"""A model's architecture with fresh random weights, as a control for what a probe can read.

Each weight is drawn from a normal distribution with the mean and spread of the one that it stands
in for, so the control has the model's scales and nothing that it has learned. Only one block's
random weights exist at a time, and the model has its own back after every call. They are drawn on
the model's device, so a seed gives other weights on a GPU than on a CPU.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from sinklens.models.backend import NO_TAP, BlockTap, Tap
from sinklens.models.backend_choice import backend_for
from sinklens.models.hooked.streaming import loaded_module
from sinklens.models.model import Model
from sinklens.models.wrapped.backend import TransformersBackend


class UntrainedBackend:
    """A `Backend` for one draw of random weights. It knows only the tokens that it is made with.

    Its unembedding is its embedding, as in a tied model, where the lens can read a copied token.
    """

    def __init__(self, model: Model, token_ids: Sequence[int], seed: int) -> None:
        self.model, self.cfg, self._backend = model, model.cfg, backend_for(model)
        self.can_pack, self.has_user_code = self._backend.can_pack, self._backend.has_user_code
        self.can_gate, self.taps_linears = False, False
        self._token_ids = torch.tensor(sorted(set(token_ids)))
        tokens = self._token_ids[:, None]
        # Position 0 would not do: where positions are learned, its embedding is an outlier.
        trained = self._backend.embed(tokens, torch.ones_like(tokens), NO_TAP)[:, 0]
        spread = float((trained - trained.mean(0)).std())
        try:
            self._draws = torch.Generator(trained.device).manual_seed(seed)
        except RuntimeError:
            # Some devices have no generator of their own.
            self._draws = torch.Generator().manual_seed(seed)
        self._embeddings = (spread * self._standard_normal(trained.shape)).to(trained)
        self._offsets = self._embeddings - trained
        self._layer: int | None = None
        self._weights: list[nn.Parameter] = []

    def embeddings(self, token_ids: Sequence[int]) -> Float[Tensor, "token d_model"]:
        return self._embeddings[torch.searchsorted(self._token_ids, torch.tensor(token_ids))]

    def embed(
        self, tokens: Int[Tensor, "batch pos"], positions: Int[Tensor, "batch pos"], tap: Tap
    ) -> Float[Tensor, "batch pos d_model"]:
        # Adding an offset exchanges the token's embedding, and keeps any of its position.
        offsets = self._offsets[torch.searchsorted(self._token_ids, tokens)]
        return self._backend.embed(tokens, positions, tap) + offsets

    def block(
        self, layer: int, residual: Float[Tensor, "batch pos d_model"], tap: BlockTap
    ) -> Float[Tensor, "batch pos d_model"]:
        if layer != self._layer:
            # Freed first, since a streamed model is about to read its next block.
            self._weights = []
        slots = [
            (module._parameters, name, weight)
            for module in self._module(layer).modules()
            for name, weight in module._parameters.items()
            if weight is not None and weight.is_floating_point()
        ]
        if layer != self._layer:
            self._layer, self._weights = layer, [self._drawn_like(slot[2]) for slot in slots]
        try:
            for (parameters, name, _), drawn in zip(slots, self._weights, strict=True):
                parameters[name] = drawn
            return self._backend.block(layer, residual, tap)
        finally:
            for parameters, name, trained in slots:
                parameters[name] = trained

    def unembed(
        self, residual: Float[Tensor, "batch pos d_model"], tap: Tap
    ) -> Float[Tensor, "batch pos vocab"]:
        """Return a logit for each of the tokens that it knows, in the order of their ids."""
        return residual @ self._embeddings.T

    def _module(self, layer: int) -> nn.Module:
        if isinstance(self._backend, TransformersBackend):
            return self._backend.layers[layer]
        return loaded_module(self.model, f"blocks.{layer}")

    def _standard_normal(self, shape: torch.Size) -> Float[Tensor, "..."]:
        return torch.randn(shape, generator=self._draws, device=self._draws.device)

    def _drawn_like(self, weight: Float[Tensor, "..."]) -> nn.Parameter:
        spread, mean = map(float, torch.std_mean(weight, correction=0))
        drawn = self._standard_normal(weight.shape).mul_(spread).add_(mean)
        # The layout in memory is kept, since a back end may rely on it.
        return nn.Parameter(torch.empty_like(weight).copy_(drawn), requires_grad=False)
