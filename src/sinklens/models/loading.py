"""Loading a checkpoint as an unprocessed HookedTransformer."""

import os
import warnings

import torch
from accelerate import init_empty_weights
from transformer_lens import HookedTransformer

from sinklens.errors import SinklensError
from sinklens.models.checkpoint import Checkpoint
from sinklens.models.devices import check_precision
from sinklens.models.weights import State


def load_model(
    name: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype = "float32",
    device: str | torch.device | None = None,
    revision: str | None = None,
) -> HookedTransformer:
    """Load a Qwen2, Llama, Gemma 3, Pythia or GPT-2 checkpoint from a hub id or a local folder.

    No weight is folded or centred, so `hook_v` and `hook_z` are the model's own. `device` defaults
    to a GPU when there is one. `revision` is a hub branch or commit, such as Pythia's "step1000".
    """
    return build_model(Checkpoint(name, dtype, device, revision))


def build_model(checkpoint: Checkpoint) -> HookedTransformer:
    cfg = checkpoint.cfg
    check_precision(cfg)
    with init_empty_weights(include_buffers=False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "HookedTransformer is deprecated")
        model = HookedTransformer(cfg, move_to_device=False)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(cfg.device))
    model.tokenizer = checkpoint.tokenizer
    model.checkpoint = checkpoint

    # The largest tensors come first, so that their stored copies never add to a full model.
    _assign(model, "embed", checkpoint.read_part("embed"))
    _load_unembedding(model, checkpoint)
    parts = [part for part in ("pos_embed", "ln_final") if hasattr(model, part)]
    for part in [*parts, *(f"blocks.{layer}" for layer in range(cfg.n_layers))]:
        _assign(model, part, checkpoint.read_part(part))
    return model.eval()


def _load_unembedding(model: HookedTransformer, checkpoint: Checkpoint) -> None:
    family = checkpoint.family
    if checkpoint.unembedding != family.embedding or family.gemma_scaling:
        _assign(model, "unembed", checkpoint.read_part("unembed"))
        return
    tied = model.embed.W_E.detach()
    _assign(model, "unembed", {"W_U": tied.T, "b_U": tied.new_zeros(len(tied))})
    model.register_load_state_dict_pre_hook(_untie)


def _untie(model: HookedTransformer, *_: object) -> None:
    # Weight processing writes different values into W_E and W_U, in place.
    model.unembed.W_U.data = model.unembed.W_U.data.clone()


def _assign(model: HookedTransformer, part: str, state: State) -> None:
    module = model.get_submodule(part)
    for name, empty in module.named_parameters():
        if state[name].shape != empty.shape:
            raise SinklensError(
                f"{part}.{name} of {model.cfg.model_name} has the shape {tuple(state[name].shape)}"
                f", but its config.json calls for {tuple(empty.shape)}. The config and the weights "
                "do not belong together: download or save them again."
            )
    module.load_state_dict(state, assign=True, strict=False)
