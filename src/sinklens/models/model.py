"""What an analysis may ask of a model, whichever back end runs it.

A model is a HookedTransformer, from `load_model` or the user's own, or a `TransformersModel` from
`wrap_model`. The two keep their weights in different places. The functions here hide that.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

import torch
from jaxtyping import Float
from torch import Tensor, nn

from sinklens.errors import SinklensError
from sinklens.models.checkpoints.checkpoint import Checkpoint
from sinklens.models.config import ModelConfig
from sinklens.models.devices import check_precision
from sinklens.models.hooked.internals import HookedInternals
from sinklens.models.hooked.library import HAS_HOOKED_TRANSFORMER, is_hooked_transformer
from sinklens.models.linears import Linear
from sinklens.models.wrapped.internals import TransformersInternals
from sinklens.models.wrapped.model import TransformersModel
from sinklens.models.writers import Writer

UNPROCESSED_FIX = (
    "Load it with sinklens.load_model, or with HookedTransformer.from_pretrained_no_processing."
)


@runtime_checkable
class Model(Protocol):
    """What every analysis takes. A plain HookedTransformer is one as it stands."""

    @property
    def cfg(self) -> ModelConfig: ...

    @property
    def tokenizer(self) -> Any:
        """A tokenizer of transformers, or None if the model came without one."""

    @property
    def hook_dict(self) -> Mapping[str, nn.Module]:
        """The model's HookPoints by full name, such as "blocks.0.attn.hook_z"."""


def check_model(model: object) -> None:
    """Refuse anything that sinklens cannot measure, and warn if its precision is too low."""
    if isinstance(model, TransformersModel):
        check_precision(model.cfg)
    elif is_hooked_transformer(model):
        HookedInternals(model).check()
    else:
        expected = "a HookedTransformer" if HAS_HOOKED_TRANSFORMER else "a model of sinklens"
        raise SinklensError(
            f"Expected {expected}, got a {type(model).__name__}. Pass "
            "sinklens.load_model(name), or sinklens.wrap_model(model, tokenizer) for this one."
        )


def _internals(model: Model) -> HookedInternals | TransformersInternals:
    if isinstance(model, TransformersModel):
        return TransformersInternals(model)
    return HookedInternals(model)


def backend_name(model: Model | Checkpoint) -> str:
    """Name the back end that runs the model: "hooked" or "transformers".

    For a checkpoint this is what `backend="auto"` has come to, and no weight is read.
    """
    if isinstance(model, Checkpoint):
        return "hooked" if model.family else "transformers"
    return _internals(model).backend_name


def checkpoint_behind(model: Model) -> Checkpoint | None:
    """Get the checkpoint that `load_model` read, or None if the user built or wrapped the model."""
    return getattr(model, "checkpoint", None)


def device_of(model: Model, layer: int = 0) -> torch.device:
    """Get the device of a layer. TransformerLens can spread a model's layers over several."""
    return _internals(model).device(layer)


def window_of(model: Model, layer: int) -> int | None:
    """Count the keys that a query of this layer can see, its own included. None means all."""
    return _internals(model).window(layer)


def linears_of(model: Model) -> list[Linear]:
    """List the linear modules of all blocks, under transformers' names."""
    return _internals(model).linears()


def is_processed(model: Model) -> bool:
    """Whether TransformerLens has folded the model's norms, or centred its (un)embedding."""
    return _internals(model).is_processed()


def output_weights(model: Model, layer: int) -> Float[Tensor, "head d_head d_model"]:
    """Get a layer's W_O. A model that streams has it only while that layer runs."""
    return _internals(model).output_weights(layer)


def writers(model: Model, layer: int) -> tuple[Writer, Writer]:
    """Get the two matrices through which a layer writes, W_O and then W_out, in float32."""
    return _internals(model).writers(layer)


def read_weights(model: Model, module_name: str) -> dict[str, Tensor]:
    """Get the weights of "unembed", or of a module such as "blocks.3.attn", by their names.

    A model that streams reads them from its checkpoint, and does not keep them.
    """
    return _internals(model).read_weights(module_name)


def token_reader(
    model: Model, through_mlp: bool
) -> AbstractContextManager[Callable[[Tensor], Tensor]]:
    """Give a function from token ids to their embeddings, with the user's hooks set aside.

    With `through_mlp`, it gives the first MLP's output on each embedding alone.
    """
    return _internals(model).token_reader(through_mlp)
