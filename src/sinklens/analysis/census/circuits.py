"""The path from a token, through one head's values and output, to the logits: e W_V W_O W_U.

There are no attention biases and no final norm on it, and only ids that the tokenizer has.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from sinklens.errors import SinklensError
from sinklens.models.blocks import Model, check_model, device_of, weights_of
from sinklens.models.devices import at_least_single
from sinklens.models.hooks import without_hooks
from sinklens.models.processing import UNPROCESSED_FIX, is_processed
from sinklens.prompts.tokens import tokenizer_of

TOKENS_AT_ONCE = 2048


@dataclass(frozen=True)
class Heads:
    """One layer's heads. Under grouped-query attention, several share one W_V."""

    W_V: Float[Tensor, "kv_head d_model d_head"]
    W_O: Float[Tensor, "head d_head d_model"]

    def values(
        self, embedded: Float[Tensor, "token d_model"]
    ) -> Float[Tensor, "head token d_head"]:
        n_groups = len(self.W_V)
        values = F.linear(embedded, self.W_V.mT.flatten(0, 1)).unflatten(1, (n_groups, -1))
        return values.transpose(0, 1).repeat_interleave(len(self.W_O) // n_groups, dim=0)


class Circuits:
    """Reads a model's weights a layer at a time. Use it under `blocks.inference()`."""

    def __init__(self, model: Model) -> None:
        check_model(model)
        self.model, self.tokenizer = model, tokenizer_of(model)
        self.device = device_of(model)
        ids = {index for index in self.tokenizer.get_vocab().values() if index < model.cfg.d_vocab}
        self.ids = torch.tensor(sorted(ids), device=self.device)
        if is_processed(model):
            raise SinklensError(
                "This model's weights were processed (norms folded, or matrices centred), which "
                f"changes what its heads map tokens to. {UNPROCESSED_FIX}"
            )

    @cached_property
    def unembedding(self) -> Float[Tensor, "token d_model"]:
        """W_U's columns, in the order of `ids`."""
        columns = weights_of(self.model, "unembed").W_U.detach().T
        unbroken = int(self.ids[-1]) == len(self.ids) - 1
        columns = columns[: len(self.ids)] if unbroken else columns[self.ids]
        return self._finite(at_least_single(columns).to(self.device).contiguous(), "unembedding")

    def embed(self, ids: Int[Tensor, " token"], layer: int) -> Float[Tensor, "token d_model"]:
        """What a layer's heads read: W_E in layer 0, and above it the first MLP's output alone."""
        model = self.model
        embedded = self.unembedding.new_empty(len(ids), model.cfg.d_model)
        with without_hooks(model):
            for start in range(0, len(ids), TOKENS_AT_ONCE):
                part = model.embed(ids[None, start : start + TOKENS_AT_ONCE])
                if layer > 0 and not model.cfg.attn_only:
                    first = weights_of(model, "blocks.0")
                    part = first.mlp(first.ln2(part))
                embedded[start : start + TOKENS_AT_ONCE] = part[0]
        return self._finite(embedded, "embeddings")

    def heads(self, layer: int) -> Heads:
        attn = weights_of(self.model, f"blocks.{layer}").attn
        weights = (attn._W_V if hasattr(attn, "_W_V") else attn.W_V, attn.W_O)
        W_V, W_O = (at_least_single(each.detach()).to(self.device) for each in weights)
        return Heads(
            self._finite(W_V, f"layer {layer}"), self._finite(W_O.contiguous(), f"layer {layer}")
        )

    def _finite(self, values: Float[Tensor, "*shape"], part: str) -> Float[Tensor, "*shape"]:
        if not values.sum().isfinite():
            raise SinklensError(
                f"There is NaN or infinity in this model's {part}. Check its weights."
            )
        return values
