"""A place to hook what leaves an MLP's non-linearity."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jaxtyping import Float
from torch import Tensor, nn

from sinklens.errors import SinklensError
from sinklens.models.blocks import Model


class _Gate(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, gate: Float[Tensor, "batch pos d_mlp"]) -> Float[Tensor, "batch pos d_mlp"]:
        return self.function(gate)


@contextmanager
def nonlinearity(model: Model, layer: int) -> Iterator[nn.Module]:
    """The module whose output is act(x), or in a gated MLP act(gate).

    A gated MLP's `hook_post` is already multiplied by the other branch, so for the length of this
    block its activation function is wrapped in a module.
    """
    if model.cfg.attn_only or model.cfg.num_experts:
        raise SinklensError("This model has no dense MLP, so it has no MLP activations to read.")
    mlp = model.blocks[layer].mlp
    function = mlp.act_fn
    if not model.cfg.gated_mlp:
        yield mlp.hook_post
    elif isinstance(function, nn.Module):
        yield function
    else:
        try:
            mlp.act_fn = _Gate(function)
            yield mlp.act_fn
        finally:
            del mlp.act_fn
            mlp.act_fn = function
