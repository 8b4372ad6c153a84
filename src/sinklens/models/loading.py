"""Loading a checkpoint as an unprocessed HookedTransformer."""

import os
import warnings

import torch
from accelerate import init_empty_weights
from transformer_lens import HookedTransformer

from sinklens.errors import SinklensWarning
from sinklens.models.checkpoint import Checkpoint
from sinklens.models.devices import check_precision
from sinklens.models.memory import Budget, block_bytes, vocabulary_bytes
from sinklens.models.on_demand import WeightStore, assign, parts_of
from sinklens.sizes import format_size

# Room for activations beside a resident model's weights.
_HEADROOM = 1.1


def load_model(
    name: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype = "float32",
    device: str | torch.device | None = None,
    revision: str | None = None,
    max_memory: str | int | None = None,
    on_demand: bool = False,
) -> HookedTransformer:
    """Load a Qwen2, Llama, Gemma 3, Pythia or GPT-2 checkpoint from a hub id or a local folder.

    No weight is folded or centred, so `hook_v` and `hook_z` are the model's own. `device` defaults
    to a GPU when there is one. `revision` is a hub branch or commit, such as Pythia's "step1000".

    A model that does not fit in `max_memory` (such as "6GB"; by default, what is free) reads each
    block when it is called. `on_demand` asks for that in any case, so that a study of the first
    layers downloads only their shards. Such a model's weights cannot be read or edited in place.
    """
    checkpoint = Checkpoint(name, dtype, device, revision)
    cfg = checkpoint.cfg
    budget = Budget.of(max_memory, cfg.device)
    weights = cfg.n_layers * block_bytes(cfg) + 2 * vocabulary_bytes(cfg)
    if not on_demand and budget.spare(int(weights * _HEADROOM)) >= 0:
        return _resident_model(checkpoint)
    if not on_demand and max_memory is None:
        warnings.warn(
            f"{cfg.model_name} takes {format_size(weights)} and {format_size(budget.limit)} is "
            "free, so its blocks will be read as they are called.",
            SinklensWarning,
            stacklevel=2,
        )
    return model_on_demand(checkpoint, budget)


def model_on_demand(checkpoint: Checkpoint, budget: Budget) -> HookedTransformer:
    model = _empty_model(checkpoint)
    model.weight_store = WeightStore(model, checkpoint, budget)
    return model


def _resident_model(checkpoint: Checkpoint) -> HookedTransformer:
    model = _empty_model(checkpoint)
    assign(model, "embed", checkpoint.read_part("embed"))
    _load_unembedding(model, checkpoint)
    for part in parts_of(model):
        assign(model, part, checkpoint.read_part(part))
    return model


def _empty_model(checkpoint: Checkpoint) -> HookedTransformer:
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
    return model.eval()


def _load_unembedding(model: HookedTransformer, checkpoint: Checkpoint) -> None:
    family = checkpoint.family
    if checkpoint.unembedding != family.embedding or family.gemma_scaling:
        assign(model, "unembed", checkpoint.read_part("unembed"))
        return
    # The two share their memory until one of them is written to.
    tied = torch._lazy_clone(model.embed.W_E.detach())
    assign(model, "unembed", {"W_U": tied.T, "b_U": tied.new_zeros(len(tied))})
