"""The two matrices through which a block writes to the residual, on either back end."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from sinklens.models.backend import Model
from sinklens.models.on_demand import part_of
from sinklens.models.wrapped.model import TransformersModel


@dataclass(frozen=True)
class Writer:
    weight: Float[Tensor, "d_in d_model"]
    norm: Any
    """An RMS norm between it and the residual, as Gemma has; or None."""

    def gain(self, inputs: Float[Tensor, "..."]) -> Float[Tensor, " d_model"]:
        """What that norm multiplies the output of these inputs by."""
        if self.norm is None:
            return torch.ones_like(self.weight[0])
        output = inputs.flatten() @ self.weight
        normed = self.norm.forward(output[None, None].to(next(self.norm.parameters())))[0, 0]
        return (normed / output).nan_to_num()


def writers(model: Model, layer: int) -> tuple[Writer, Writer]:
    """Attention's W_O and the MLP's W_out, in float32."""
    if isinstance(model, TransformersModel):
        own = model.layers[layer]
        ends = [model.module(layer, own.points[f"hook_{name}_out"][0]) for name in ("attn", "mlp")]
        norms = [each if "Norm" in type(each).__name__ else None for each in ends]
        nothing = torch.zeros(model.cfg.d_model, model.cfg.n_heads * model.cfg.d_head)
        heads = model.matrix(layer, own.output) if own.attends else nothing.to(model.cfg.device)
        weights = [heads.T, model.matrix(layer, own.points["mlp.hook_post"][0]).T]
    else:
        block = part_of(model, f"blocks.{layer}")
        norms = [getattr(block, name, None) for name in ("ln1_post", "ln2_post")]
        weights = [block.attn.W_O.flatten(0, 1), block.mlp.W_out]
    return Writer(weights[0].float(), norms[0]), Writer(weights[1].float(), norms[1])
