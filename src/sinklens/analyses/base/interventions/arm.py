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

from sinklens.analyses.base.inputs import check_layers
from sinklens.analyses.base.interventions.intervention import Intervention
from sinklens.engine.spans import Edit
from sinklens.errors import SinklensError
from sinklens.models.backend import ACT
from sinklens.models.config import uncached_layers
from sinklens.models.devices import double
from sinklens.models.hooks import hooked_nonlinearity
from sinklens.models.kernels import sorted_rows
from sinklens.models.model import Model, check_model
from sinklens.models.parts import ModelOrCheckpoint, Part, missing_part
from sinklens.prompts.pairs import Pair

_MAD_TO_SIGMA = 1.4826
_LEAST_SHARE, _MOST_SHARE = 0.02, 0.25


@dataclass(frozen=True)
class Arm(Intervention):
    """ARM's settings, for the analyses that run it as a condition beside the filler.

    Args:
        layer: The block whose MLP it acts on.
        c: Scales the size below which an activation counts as near zero.
        q: The percentile of the activations that bounds the new positive sizes.
        seed: The seed from which the new sizes are drawn.
    """

    kind, runs_whole = "arm", True
    layer: int = 0
    c: int | float = 0.13
    q: int | float = 99.5
    seed: int = 0

    def __post_init__(self) -> None:
        if not (self.c > 0 and 0 < self.q <= 100 and self.seed >= 0):
            raise SinklensError(
                f"ARM needs c > 0, a percentile q up to 100 and a seed from 0; got {self}."
            )

    def redistribute(
        self, activations: Float[Tensor, "batch pos d_mlp"], starts: Sequence[int]
    ) -> Float[Tensor, "batch pos d_mlp"]:
        """The activations, with each sequence's smallest given random sizes.

        `starts` has the position of each sequence's first token. No activation leaves its device.
        """
        values = double(activations.detach()).flatten(1)
        lowest = values.amin(-1, keepdim=True)
        # A GELU's negative tail rounds to 0, from a point that depends on the processor's kernel.
        is_negative = (values <= 0) & (lowest < 0)
        highest = _percentile(sorted_rows(values), self.q).clamp(min=0)
        # A draw for every entry, so that rounding in the choice of one does not shift the others.
        # They are NumPy's, since torch's differ from one kind of device to another.
        draws = np.empty(values.shape)
        for row, start in zip(draws, starts, strict=True):
            np.random.default_rng([self.seed, start]).random(out=row)
        replaced = torch.from_numpy(draws).to(values.device) * lowest.where(is_negative, highest)
        is_replaced = self._is_among_smallest(values.abs()).to(activations.device)
        # Gradients still flow through the entries that are left alone.
        changed = torch.where(is_replaced, replaced.to(activations), activations.flatten(1))
        return changed.reshape(activations.shape)

    def _is_among_smallest(
        self, sizes: Float[Tensor, "batch entry"]
    ) -> Bool[Tensor, "batch entry"]:
        """Which entries of each sequence ARM replaces. Of equal sizes, the earliest go first."""
        rising, n_entries = sorted_rows(sizes), sizes.shape[1]
        deviation = _percentile(sorted_rows((sizes - _percentile(rising, 50)).abs()), 50)
        n_near_zero = (sizes < _MAD_TO_SIGMA * self.c * deviation).sum(-1, keepdim=True)
        fewest, most = (max(round(share * n_entries), 1) for share in (_LEAST_SHARE, _MOST_SHARE))
        count = n_near_zero.clamp(fewest, most)
        largest_replaced = rising.gather(-1, count - 1)
        is_below, is_tied = sizes < largest_replaced, sizes == largest_replaced
        n_tied_wanted = count - is_below.sum(-1, keepdim=True)
        return is_below | (is_tied & (is_tied.cumsum(-1) <= n_tied_wanted))

    def edits(self, model: Model) -> list[Edit]:
        return [Edit(check_layers(model.cfg, self.layer)[0], ACT, self.redistribute)]

    def describe(self, model: Model) -> str:
        return f"ARM in layer {self.layer}"

    def obstacle(self, model: ModelOrCheckpoint, pairs: Sequence[Pair] = ()) -> str | None:
        if self.layer in uncached_layers(model.cfg):
            return f"layer {self.layer} reads earlier tokens again, which ARM would then treat anew"
        return missing_part(model, [Part.MLP])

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
                return self.redistribute(x, [call.get("n_before", 0)] * len(x))
            is_token, n_new = call["mask"].bool().cpu(), x.shape[1]
            starts, changed = is_token[:, :-n_new].sum(1).tolist(), x.clone()
            for row, (start, kept) in enumerate(zip(starts, is_token[:, -n_new:], strict=True)):
                if kept.any():
                    changed[row, kept] = self.redistribute(x[row, kept][None], [start])[0]
            return changed

        with (
            block.attn.register_forward_pre_hook(note_call, with_kwargs=True),
            hooked_nonlinearity(block, replace),
        ):
            yield


def _percentile(rising: Float[Tensor, "batch entry"], q: int | float) -> Float[Tensor, "batch 1"]:
    """The percentile of each sorted row, interpolated as NumPy does it."""
    last = rising.shape[1] - 1
    below, fraction = divmod(last * q / 100, 1)
    above = min(int(below) + 1, last)
    return rising[:, int(below), None].lerp(rising[:, above, None], fraction)


def arm(
    model: Model, layer: int = 0, *, c: int | float = 0.13, q: int | float = 99.5, seed: int = 0
) -> AbstractContextManager[None]:
    """Apply ARM to one layer's MLP within a `with` block, also during generation.

    Each call of the block is treated alone: the prompt, then every generated token. Padding is left
    out when the model is given an attention mask. The other arguments are `Arm`'s.
    """
    return Arm(layer, c, q, seed).on(model)
