"""Where a TransformersModel keeps its weights. `models/model.py` describes each method."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from jaxtyping import Float
from torch import Tensor, nn

from sinklens.models.linears import Linear
from sinklens.models.wrapped.model import TransformersModel, layers_of, twin
from sinklens.models.writers import Writer


class TransformersInternals:
    backend_name = "transformers"

    def __init__(self, model: TransformersModel) -> None:
        self.model, self.cfg = model, model.cfg

    def device(self, layer: int) -> torch.device:
        return torch.device(self.cfg.device)

    def window(self, layer: int) -> int | None:
        return self.model.layers[layer].window

    def linears(self) -> list[Linear]:
        return self.model.linears()

    def is_processed(self) -> bool:
        # `wrap_model` refuses a bridge whose weights were processed.
        return False

    def output_weights(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        matrix = self.model.matrix(layer, self.model.layers[layer].output_projection)
        return matrix.T.unflatten(0, (self.cfg.n_heads, -1))

    def writers(self, layer: int) -> tuple[Writer, Writer]:
        cfg, anatomy = self.cfg, self.model.layers[layer]
        if anatomy.attends:
            w_o = self.output_weights(layer).flatten(0, 1)
        else:
            w_o = torch.zeros(cfg.n_heads * cfg.d_head, cfg.d_model, device=cfg.device)
        path_of_w_out, _ = anatomy.points["mlp.hook_post"]
        w_out = self.model.matrix(layer, path_of_w_out).T
        attention = Writer(w_o.float(), self._norm_at(layer, "hook_attn_out"))
        mlp = Writer(w_out.float(), self._norm_at(layer, "hook_mlp_out"))
        return attention, mlp

    def _norm_at(self, layer: int, hook_name: str) -> nn.Module | None:
        """Get the module that gives this hook's activation, if that module is a norm."""
        path, _ = self.model.layers[layer].points[hook_name]
        module = self.model.module(layer, path)
        return module if "Norm" in type(module).__name__ else None

    def read_weights(self, module_name: str) -> dict[str, Tensor]:
        model = self.model
        if module_name == "unembed":
            return {"W_U": twin(model.original).get_output_embeddings().weight.detach().T}
        layer = int(module_name.split(".")[1])
        anatomy = model.layers[layer]
        value_rows = model.matrix(layer, anatomy.value_projection)[anatomy.value_rows]
        w_v = value_rows.unflatten(0, (-1, anatomy.d_head)).mT
        return {"W_V": w_v, "W_O": self.output_weights(layer)}

    @contextmanager
    def token_reader(self, through_mlp: bool) -> Iterator[Callable[[Tensor], Tensor]]:
        unhooked = twin(self.model.original, with_hooks=False)
        embed = unhooked.get_input_embeddings()
        if not through_mlp:
            yield embed
            return
        first_layer = unhooked.get_submodule(layers_of(unhooked))[0]
        yield nn.Sequential(embed, *map(first_layer.get_submodule, self.model.layers[0].mlp))
