"""What an analysis can require of a model, and why a model may not have it.

A HookedTransformer has every part. A model on transformers' layers is examined as it loads, and
lists what it does not have in `cfg.lacks`. This module imports no torch.
"""

from collections.abc import Collection
from enum import StrEnum
from typing import Any, Protocol, runtime_checkable

from sinklens.errors import SinklensError


class Part(StrEnum):
    """A feature of an architecture that some analyses cannot do without."""

    KEY_MASKS = "key masks"
    """Masking a key hides its token from all later ones, as the position control needs."""
    MLP = "mlp"
    """Every layer has a dense MLP, whose activations can be read and changed."""
    MLP_OUTPUTS = "mlp outputs"
    """Every layer adds attention's output and an MLP's output to the residual, and no more."""
    OUTPUT_WEIGHTS = "output weights"
    """Every head writes to the residual through a matrix W_O."""
    KEYS = "keys"
    """The keys can be read and changed."""
    UNROTATED_KEYS = "unrotated keys"
    """The keys can be read and changed before the rotary embedding gives them a position."""
    KV_HEADS = "kv heads"
    """Every layer has the same number of KV heads."""
    KV_CACHE = "kv cache"
    """Every attention layer caches keys and values of its own, of one size, for each KV head."""
    LINEARS = "linears"
    """The bulk of its weights are in linear modules, which can be rounded."""
    CIRCUITS = "circuits"
    """A head's effect on a token can be read from the first MLP, W_V and W_O, in every layer."""


@runtime_checkable
class ModelOrCheckpoint(Protocol):
    """A model, or a `Checkpoint`. A checkpoint lacks nothing until its model has been loaded."""

    @property
    def cfg(self) -> Any: ...


def missing_part(model: ModelOrCheckpoint, parts: Collection[Part]) -> str | None:
    """Say why the model lacks one of these parts, or return None if it has them all.

    The reason reads on from "cannot be done for this model: ".
    """
    reasons = getattr(model.cfg, "lacks", {})
    # In the enum's order, so that a set of parts always gives the same reason.
    for part in Part:
        if part in parts and part in reasons:
            return reasons[part]
    return None


def require(model: ModelOrCheckpoint, parts: Collection[Part], analysis_name: str) -> None:
    """Refuse the analysis, with the reason, if the model lacks one of these parts."""
    if reason := missing_part(model, parts):
        raise SinklensError(
            f"{analysis_name} cannot be done for {model.cfg.model_name}: {reason}. Leave it out."
        )
