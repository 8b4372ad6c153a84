"""Where a HookedTransformer keeps its weights. `models/model.py` describes each method."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from sinklens.errors import SinklensError
from sinklens.models.devices import at_least_single, check_precision
from sinklens.models.hooked.reading import read_module
from sinklens.models.hooked.streaming import holding, loaded_module, store_of
from sinklens.models.hooks import without_hooks
from sinklens.models.linears import Linear, hooked_linears
from sinklens.models.writers import Writer


class HookedInternals:
    backend_name = "hooked"

    def __init__(self, model: Any) -> None:
        self.model = model

    def check(self) -> None:
        """Refuse the kinds of HookedTransformer that the engine cannot run."""
        cfg = self.model.cfg
        if cfg.positional_embedding_type == "shortformer" or cfg.attention_dir != "causal":
            raise SinklensError(
                "Only causal models whose positions are learned, rotary or ALiBi can be measured. "
                "Pass one from sinklens.load_model."
            )
        check_precision(cfg)

    def device(self, layer: int) -> torch.device:
        # A buffer, since the weights of a model that streams are on the meta device.
        return self.model.blocks[layer].attn.IGNORE.device

    def window(self, layer: int) -> int | None:
        if self.model.blocks[layer].attn.attn_type == "local":
            return self.model.cfg.window_size
        return None

    def linears(self) -> list[Linear]:
        checkpoint = getattr(self.model, "checkpoint", None)
        if checkpoint and hasattr(checkpoint.whole_config, "text_config"):
            return hooked_linears(self.model.cfg, "model.language_model.layers")
        return hooked_linears(self.model.cfg)

    def is_processed(self) -> bool:
        model = self.model
        if str(model.cfg.normalization_type).endswith("Pre"):
            return True
        # Asking Gemma for its W_E would make a copy of it.
        embedding = next(chain(model.embed.parameters(), model.embed.buffers()))
        return _is_centred(embedding[:256]) or _is_centred(model.unembed.W_U[:8])

    def output_weights(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        return self.model.blocks[layer].attn.W_O

    def writers(self, layer: int) -> tuple[Writer, Writer]:
        block = loaded_module(self.model, f"blocks.{layer}")
        attention = Writer(block.attn.W_O.flatten(0, 1).float(), getattr(block, "ln1_post", None))
        mlp = Writer(block.mlp.W_out.float(), getattr(block, "ln2_post", None))
        return attention, mlp

    def read_weights(self, module_name: str) -> dict[str, Tensor]:
        if store := store_of(self.model):
            return read_module(store.checkpoint, module_name)
        weights = self.model.get_submodule(module_name).named_parameters()
        return {name: weight.detach() for name, weight in weights}

    @contextmanager
    def token_reader(self, through_mlp: bool) -> Iterator[Callable[[Tensor], Tensor]]:
        model = self.model
        with without_hooks(model):
            if not through_mlp or model.cfg.attn_only:
                yield model.embed
                return
            with holding(model, "blocks.0") as block:
                # Gemma normalises an MLP's output before it joins the residual.
                names = [name for name in ("ln2", "mlp", "ln2_post") if hasattr(block, name)]
                yield nn.Sequential(model.embed, *(getattr(block, name) for name in names))


def _is_centred(rows: Float[Tensor, "row column"]) -> bool:
    """Whether the mean of every row is zero, as TransformerLens's processing leaves it."""
    if rows.is_meta:
        return False
    rows = at_least_single(rows.detach())
    return bool(rows.mean(-1).abs().max() < 1e-5 * rows.std())
