"""What the name of a stored tensor says: which weight it is, and whether text needs it.

A tensor is asked for by its *short name*, such as "layers.0.mlp.up_proj.weight". That is its key in
the file without prefixes such as "model.", which differ with the class that saved it.
"""

import re
from collections.abc import Collection

from sinklens.errors import SinklensError

# Multimodal Gemma nests its text tower as `language_model.model.` or `model.language_model.`.
_PREFIXES = re.compile(r"^((model|language_model|transformer|gpt_neox)\.)+")
_TRAINING_WRAPPERS = re.compile(
    r"\b(_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module|_forward_module)\."
)
OTHER_TOWERS = re.compile(
    r"((vision|audio)_\w+|visual|multi_modal_projector|embed_(vision|audio))\."
)
"""The parts of a multimodal model that text never passes through."""
# Heads beside the one that gives the logits: for multi-token prediction, or a value for RL.
_OTHER_HEADS = re.compile(r"(mtp|mtp_layers|v_head)\.")
# Masks and tables of positions, which older versions of transformers saved with the weights.
_BUFFERS = re.compile(
    r"(^|\.)((attn|attention)\.(bias|masked_bias|causal_mask)|rotary_emb\.(inv_freq|\w+_cached)"
    r"|position_ids|embed_positions\.weights|normalizer|decoder\.version|_extra_state)$"
)
_SAVE_AGAIN = "The config and the weights do not belong together: download or save them again."


def as_saved(key: str) -> str:
    """Remove what torch.compile, DDP, FSDP and activation checkpointing add to a tensor's name."""
    return re.sub(r"^(module\.)+", "", _TRAINING_WRAPPERS.sub("", key))


def short_name(key: str) -> str:
    return _PREFIXES.sub("", as_saved(key))


def is_unused(name: str) -> bool:
    """Whether the tensor of this short name is known to have no part in the logits of a text."""
    return bool(OTHER_TOWERS.match(name) or _OTHER_HEADS.match(name) or _BUFFERS.search(name))


def refuse_extra(model_name: str, keys: Collection[str]) -> None:
    """Refuse stored tensors that the model has no place for, unless they are known to be unused."""
    names = sorted(map(short_name, keys))
    # DeepSeek stores multi-token prediction as one more layer, which alone has an `eh_proj`.
    predictors = tuple(name.partition("eh_proj")[0] for name in names if ".eh_proj." in name)
    extra = [name for name in names if not is_unused(name) and not name.startswith(predictors)]
    if not extra:
        return
    listed = ", ".join(map(repr, extra[:3]))
    if len(extra) > 3:
        listed += f" and {len(extra) - 3} more"
    raise SinklensError(
        f"{model_name} holds tensors that its config.json does not call for: {listed}. Without "
        "them it would be another model. Mend the config, or if the model has code of its own, "
        "load it yourself and call sinklens.wrap_model."
    )


def missing(model_name: str, name: str) -> SinklensError:
    return SinklensError(
        f"{model_name} has no tensor {name!r}, which its config.json calls for. {_SAVE_AGAIN}"
    )


def misshapen(
    model_name: str, name: str, stored: tuple[int, ...], expected: tuple[int, ...]
) -> SinklensError:
    """Return the error for a tensor whose shape is not the one that the config calls for."""
    cause = _SAVE_AGAIN
    if stored == expected[::-1]:
        cause = "It is stored transposed: transpose each such matrix, and save the model again."
    return SinklensError(
        f"The tensor {name!r} of {model_name} has the shape {stored}, but its config.json calls "
        f"for {expected}. {cause}"
    )
