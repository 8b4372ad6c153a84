"""Interventions that overwrite activations at chosen positions.

They treat every token separately. So, unlike a user's hooks, they let a prompt run in query blocks
and share the tokens before the first edited one. A position past a prompt's end is never reached.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from jaxtyping import Float
from torch import Tensor

from sinklens.analyses.base.interventions.intervention import Intervention
from sinklens.engine.spans import Edit
from sinklens.models.backend import RESID_POST, V
from sinklens.models.model import Model

Entry = tuple[int, int | slice, float | Tensor]
"""A position, an index into the activation's next axis, and the value to put there."""


@dataclass(frozen=True)
class ZeroValues(Intervention):
    """One token's values are zero in every head, and its keys still draw attention.

    `positions` has that token's position by the pair's index.
    """

    kind = "zero_values"
    positions: Mapping[int, int] = field(repr=False)

    def edits(self, model: Model) -> list[Edit]:
        return [
            overwriting(layer, V, [(position, slice(None), 0.0)], pair_index)
            for pair_index, position in self.positions.items()
            for layer in range(model.cfg.n_layers)
        ]

    def describe(self, model: Model) -> str:
        return "one token's values set to zero"


@dataclass(frozen=True)
class SetActivations(Intervention):
    """Some entries of one block's output are overwritten.

    Attributes:
        layer: The block's number.
        entries: For the pair of each index, its entries as (position, dimension, value).
    """

    kind = "set_activations"
    layer: int
    entries: Mapping[int, Sequence[Entry]] = field(repr=False)

    def edits(self, model: Model) -> list[Edit]:
        return [
            overwriting(self.layer, RESID_POST, entries, pair_index)
            for pair_index, entries in self.entries.items()
            if entries
        ]

    def describe(self, model: Model) -> str:
        return f"some entries of layer {self.layer}'s output overwritten"


def overwriting(
    layer: int, hook_name: str, entries: Sequence[Entry], pair_index: int | None = None
) -> Edit:
    """Return the edit that writes these entries. With `pair_index`, only that pair is edited."""
    first = min(position for position, _, _ in entries)
    change = partial(_overwrite, entries)
    return Edit(layer, hook_name, change, first_position=first, pair_index=pair_index)


def _overwrite(
    entries: Sequence[Entry], activation: Float[Tensor, "batch pos ..."], starts: Sequence[int]
) -> Float[Tensor, "batch pos ..."] | None:
    reached = [
        (row, position - start, index, value)
        for row, start in enumerate(starts)
        for position, index, value in entries
        if 0 <= position - start < activation.shape[1]
    ]
    if not reached:
        return None
    # The activation may share its memory with another, such as the keys.
    edited = activation.clone()
    for row, offset, index, value in reached:
        edited[row, offset, index] = value
    return edited
