"""ARM (Shi et al. 2025): push an MLP's near-zero activations outwards, in place of a filler.

The paper's text adds the random value and its code replaces, pooling over the batch. This replaces,
takes a seed, and works per sequence, so that a result does not depend on the batch.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from sinklens.analyses.base.inputs import Attributes, check_layers
from sinklens.engine.runs import Edit
from sinklens.errors import SinklensError
from sinklens.models.backend import ACT, Model, lacking
from sinklens.models.hooks import hooked_nonlinearity
from sinklens.models.lens_backends import check_model

_MAD_TO_SIGMA = 1.4826
_LEAST_SHARE, _MOST_SHARE = 0.02, 0.25


@dataclass(frozen=True)
class Arm:
    """ARM's settings, for the analyses that run it as a condition beside the filler.

    Args:
        layer: The block whose MLP it acts on.
        c: Scales the size below which an activation counts as near zero.
        q: The percentile of the activations that bounds the new positive sizes.
        seed: Of those sizes.
    """

    layer: int = 0
    c: float = 0.13
    q: float = 99.5
    seed: int = 0

    def __post_init__(self) -> None:
        if not (self.c > 0 and 0 < self.q <= 100 and self.seed >= 0):
            raise SinklensError(
                f"ARM needs c > 0, a percentile q up to 100 and a seed from 0; got {self}."
            )

    def redistribute(
        self, x: Float[np.ndarray, "pos d_mlp"], position: int
    ) -> Float[np.ndarray, "pos d_mlp"]:
        """One sequence's activations from `position` on, with the smallest given random sizes."""
        sizes = np.abs(x)
        threshold = _MAD_TO_SIGMA * self.c * np.median(np.abs(sizes - np.median(sizes)))
        share = np.clip((sizes < threshold).mean(), _LEAST_SHARE, _MOST_SHARE)
        count = max(round(share * x.size), 1)
        smallest = np.argpartition(sizes, count - 1, axis=None)[:count]
        # A draw for every entry, so that rounding in the choice of one does not shift the others.
        draws = np.random.default_rng([self.seed, position]).random(x.shape)
        # A GELU's negative tail rounds to 0, from a point that depends on the processor's kernel.
        is_negative = (x <= 0) & (x.min() < 0)
        limits = np.where(is_negative, x.min(), max(np.percentile(x, self.q), 0))
        result = x.copy()
        result.flat[smallest] = (draws * limits).flat[smallest]
        return result

    def apply(
        self,
        x: Float[Tensor, "batch pos d_mlp"],
        starts: Sequence[int],
        real: Bool[np.ndarray, "batch pos"] | None = None,
    ) -> Float[Tensor, "batch pos d_mlp"]:
        """Redistribute each sequence's `real` tokens, the first of which is at its start."""
        values = x.detach().cpu().double().numpy().copy()
        real = np.ones(x.shape[:2], bool) if real is None else real
        for row, start, own in zip(values, starts, real, strict=True):
            if own.any():
                row[own] = self.redistribute(row[own], start)
        replaced = torch.from_numpy(values).to(x.dtype).to(x.device)
        # Gradients still flow through the entries that were left alone.
        return torch.where(replaced == x, x, replaced)

    def edit(self, model: Model) -> Edit:
        layer = check_layers(model.cfg, self.layer)[0]
        if why := self.obstacle(model.cfg):
            raise SinklensError(
                f"ARM cannot be done for {model.cfg.model_name}: {why}. Leave it out."
            )
        return Edit(layer, ACT, self.apply)

    def obstacle(self, cfg: Any) -> str | None:
        if self.layer in getattr(cfg, "uncached", ()):
            return f"layer {self.layer} reads earlier tokens again, which ARM would then treat anew"
        return lacking(cfg, "mlp")

    @contextmanager
    def on(self, model: Model) -> Iterator[None]:
        """See `arm`."""
        check_model(model)
        if not hasattr(model, "blocks"):
            raise SinklensError("This needs a HookedTransformer. Give an analysis arm=Arm(...).")
        block = model.blocks[check_layers(model.cfg, self.layer)[0]]
        call: dict[str, Any] = {}

        def note_call(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            cache = kwargs.get("past_kv_cache_entry")
            call["n_before"] = 0 if cache is None else cache.past_keys.shape[1]
            call["mask"] = kwargs.get("attention_mask")

        def replace(x: Float[Tensor, "batch pos d_mlp"]) -> Float[Tensor, "batch pos d_mlp"]:
            if call.get("mask") is None:
                return self.apply(x, [call.get("n_before", 0)] * len(x))
            real, n_new = call["mask"].bool().cpu().numpy(), x.shape[1]
            return self.apply(x, real[:, :-n_new].sum(1).tolist(), real[:, -n_new:])

        with (
            block.attn.register_forward_pre_hook(note_call, with_kwargs=True),
            hooked_nonlinearity(block, replace),
        ):
            yield


def arm(
    model: Model, layer: int = 0, *, c: float = 0.13, q: float = 99.5, seed: int = 0
) -> AbstractContextManager[None]:
    """Apply ARM to one layer's MLP within a `with` block, also during generation.

    Each call of the block is treated alone: the prompt, then every generated token. Padding is left
    out when the model is given an attention mask. The other arguments are `Arm`'s.
    """
    return Arm(layer, c, q, seed).on(model)


def as_arm(setting: Arm | bool | None) -> Arm | None:
    return setting if isinstance(setting, Arm) else Arm() if setting else None


def arm_attrs(setting: Arm | None) -> Attributes:
    if setting is None:
        return {}
    return {"arm": f"layer {setting.layer}, c {setting.c}, q {setting.q}, seed {setting.seed}"}
