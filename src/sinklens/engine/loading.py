"""Getting a model for the analyses: from a checkpoint, or from one that is in memory already."""

import os
from copy import deepcopy
from typing import Any

import torch

from sinklens.engine.verification import dissect_and_verify, verify_bridge
from sinklens.errors import SinklensError, warn
from sinklens.limits import format_size
from sinklens.models.checkpoints.checkpoint import Checkpoint
from sinklens.models.devices import full_precision
from sinklens.models.hooked.families import family_of
from sinklens.models.hooked.library import HAS_HOOKED_TRANSFORMER, is_hooked_transformer
from sinklens.models.memory import Budget, Need, weight_bytes
from sinklens.models.model import Model
from sinklens.models.wrapped.model import TransformersModel, WrappedConfig, twin
from sinklens.models.wrapped.wrappers import unwrap

# A model keeps all its weights in memory if this many times their size fits, for its activations.
_HEADROOM = 1.1


@full_precision()
def load_model(
    name: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype = "float32",
    device: str | torch.device | None = None,
    revision: str | None = None,
    max_memory: str | int | None = None,
    on_demand: bool = False,
    backend: str = "auto",
    trust_remote_code: bool = False,
) -> Model:
    """Load a causal language model, with no weight folded or centred.

    GPT-2, Pythia, Llama, Mistral, Qwen2, Qwen3, Gemma 2 and Gemma 3 give a HookedTransformer. Any
    other runs on transformers' own layers, as with `wrap_model`. Under TransformerLens 4, which has
    no HookedTransformer, they all do.

    Args:
        name: A hub id, a folder, or one of TransformerLens's short names. A LoRA adapter there is
            merged into the weights beside it, or into the base model that it names.
        dtype: The precision of the weights and the arithmetic.
        device: Where the model runs. By default that is a GPU, when there is one.
        revision: A hub branch or commit, such as Pythia's "step1000".
        max_memory: Such as "6GB"; by default, what is free. A HookedTransformer that does not fit
            reads each block when it is called, and its weights cannot be read or edited.
        on_demand: Whether to read blocks that way even if they fit. Only the shards in use are then
            downloaded.
        backend: "transformers" runs even the families above on transformers' layers.
        trust_remote_code: Whether to run code that comes with the checkpoint.
    """
    checkpoint = Checkpoint(name, dtype, device, revision, backend, trust_remote_code)
    cfg = checkpoint.cfg
    budget = Budget.of(max_memory, cfg.device)
    if on_demand and not checkpoint.family:
        raise SinklensError(
            f"{cfg.model_name} runs on transformers' layers, which cannot stream. Leave on_demand "
            f"out.{_how_to_stream(checkpoint)}"
        )
    # A streamed model would otherwise be refused only at its first use.
    checkpoint.tensors.check_names()
    if checkpoint.family and not on_demand:
        if budget.spare(int(weight_bytes(cfg) * _HEADROOM)) >= 0:
            # Imported here, because it needs TransformerLens 3.
            from sinklens.models.hooked.building import resident_model

            return resident_model(checkpoint)
        if max_memory is None:
            warn(
                f"{cfg.model_name} takes {format_size(weight_bytes(cfg))} and "
                f"{format_size(budget.limit)} is free, so its blocks will be read as they are "
                "called."
            )
    return open_model(checkpoint, budget)


def open_model(checkpoint: Checkpoint, budget: Budget) -> Model:
    """Make the checkpoint's model, and read its weights as late as its back end allows.

    A HookedTransformer reads each block when it is called. transformers reads them all now.
    """
    if checkpoint.family:
        # Imported here, because it needs TransformerLens 3.
        from sinklens.models.hooked.building import model_on_demand

        return model_on_demand(checkpoint, budget)
    cfg = checkpoint.cfg
    try:
        budget.check(Need("Loading", cfg, working=0, n_blocks=cfg.n_layers, unembeds=True))
    except SinklensError as error:
        raise SinklensError(f"{error}{_how_to_stream(checkpoint)}") from None
    model = TransformersModel(checkpoint.load_with_transformers(), checkpoint.tokenizer, cfg)
    model.checkpoint = checkpoint
    dissect_and_verify(model)
    return model


def _how_to_stream(checkpoint: Checkpoint) -> str:
    """Give a sentence to add to an error, if only TransformerLens 4 keeps this from streaming."""
    if HAS_HOOKED_TRANSFORMER or not family_of(checkpoint.whole_config.model_type):
        return ""
    return (
        " Streaming needs a HookedTransformer, which TransformerLens 4 does not have: "
        "pip install 'transformer-lens>=3.9,<4'."
    )


def wrap_model(model: Any, tokenizer: Any = None) -> Model:
    """Make a model that you have loaded fit for every analysis, without changing or copying it.

    It runs on its own decoder layers, under TransformerLens's hook names, and your hooks on it act.
    A short check compares that pass with the model's own, and refuses it if they differ.

    Args:
        model: A transformers model with its language-model head, or a TransformerBridge. It may be
            compiled, wrapped in DDP or peft, and in train mode. An analysis takes its weights as
            they are then, in eval mode, with any adapter merged into a copy of those it adapts.
        tokenizer: Its tokenizer. A TransformerBridge brings its own.
    """
    if isinstance(model, TransformersModel) or is_hooked_transformer(model):
        return model
    is_bridge = hasattr(model, "original_model")
    original = unwrap(model.original_model if is_bridge else model)
    if tokenizer is None and getattr(model, "tokenizer", None) is not None:
        tokenizer = _without_invented_bos(model.tokenizer)
    _check_wrappable(model, original)
    if tokenizer is None:
        raise SinklensError("Give wrap_model the model's tokenizer too.")
    # A bridge's wrappers are left out of the twin, so that its sizes are read as any other's.
    plain = twin(original)
    weight = plain.get_input_embeddings().weight
    name = original.config.name_or_path or type(original).__name__
    cfg = WrappedConfig.of(plain, name, weight.dtype, weight.device)
    wrapped = TransformersModel(original, tokenizer, cfg)
    dissect_and_verify(wrapped)
    if is_bridge:
        verify_bridge(wrapped, bridge=model)
    return wrapped


def _without_invented_bos(tokenizer: Any) -> Any:
    """A bridge gives a tokenizer that has no BOS its EOS as one, which the model never saw."""
    if tokenizer.bos_token is None or tokenizer.init_kwargs.get("bos_token") is not None:
        return tokenizer
    as_saved = deepcopy(tokenizer)
    as_saved.bos_token = None
    return as_saved


def _check_wrappable(given: Any, original: Any) -> None:
    """Refuse what cannot be wrapped. `original` is `given`, or the model inside it."""
    if not hasattr(original, "get_output_embeddings") or original.get_output_embeddings() is None:
        raise SinklensError(
            f"Got a {type(original).__name__}, which has no language-model head. Pass what "
            "transformers' AutoModelForCausalLM loads, or TransformerBridge.boot_transformers."
        )
    if getattr(given, "_weights_processed", False):
        raise SinklensError(
            "This bridge's weights were processed, as enable_compatibility_mode() does. Boot it "
            "again, and wrap it without that."
        )
