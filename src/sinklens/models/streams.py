"""Token sequences on their way up through the blocks, a stretch of queries at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from sinklens.models import blocks
from sinklens.models.activations import nonlinearity
from sinklens.models.blocks import KeyValues, Model
from sinklens.models.devices import at_least_single
from sinklens.models.hooks import Hook, hide_keys, hooked, keeper


@dataclass(frozen=True)
class Rows:
    """Consecutive queries of one run in one layer, with every key up to the last of them."""

    pattern: Float[Tensor, "head query key"]
    scores: Float[Tensor, "head query key"] | None
    """None where a user's hook may have made the pattern differ from their softmax."""
    z: Float[Tensor, "query head d_head"]
    values: Float[Tensor, "key kv_head d_head"]
    filler: slice
    later: Mapping[str, Tensor]
    """Per query, if an observer asked: the block's "output", and the "mlp" activations."""

    def numpy(self, name: str) -> Float[np.ndarray, "query width"]:
        """For sorting and medians, at which NumPy is many times faster on a CPU."""
        return at_least_single(self.later[name]).cpu().numpy()

    @property
    def queries(self) -> slice:
        _, n_queries, n_keys = self.pattern.shape
        return slice(n_keys - n_queries, n_keys)

    @cached_property
    def filler_mass(self) -> Float[Tensor, "head query"]:
        return self.pattern[..., self.filler].sum(-1)

    @cached_property
    def renormalised(self) -> Float[Tensor, "head query other_key"]:
        """The pattern over the keys outside the filler, scaled to sum to 1."""
        if self.filler.start == self.filler.stop:
            return self.pattern
        # The mass outside the filler can underflow, so it is divided by only as a last resort.
        if self.scores is not None:
            return without(at_least_single(self.scores), self.filler, -1).softmax(-1)
        rest = without(self.pattern, self.filler, -1)
        return (rest / rest.sum(-1, keepdim=True)).nan_to_num()


def without(values: Float[Tensor, "..."], span: slice, dim: int) -> Float[Tensor, "..."]:
    before, _, after = values.tensor_split([span.start, span.stop], dim)
    return torch.cat([before, after], dim)


@dataclass(frozen=True)
class Step:
    """What one call of a block computed, for a batch of sequences from position `start` on."""

    start: int
    kept: dict[str, Tensor]

    def rows(self, sequence: int, positions: slice, filler: slice) -> Rows | None:
        """One sequence's queries among `positions`, or None if this step has none of them."""
        stop = min(positions.stop, self.start + self.kept["z"].shape[1])
        queries = slice(max(positions.start - self.start, 0), stop - self.start)
        if queries.start >= queries.stop:
            return None
        scores = self.kept.get("scores")
        return Rows(
            at_least_single(self.kept["pattern"][sequence, :, queries, :stop]),
            None if scores is None else scores[sequence, :, queries, :stop],
            at_least_single(self.kept["z"][sequence, queries]),
            at_least_single(self.kept["values"][sequence, :stop]),
            filler,
            {
                name: self.kept[name][sequence, queries]
                for name in ("output", "mlp")
                if name in self.kept
            },
        )


class Reach(Enum):
    """How much of a block is needed: its attention, its output, or its MLP's activations too."""

    ATTENTION = auto()
    BLOCK = auto()
    MLP = auto()


@dataclass
class Stream:
    """A batch of sequences that all begin at position `start`, run in pieces of given lengths."""

    model: Model
    sequences: Sequence[Sequence[int]]
    lengths: Sequence[int]
    start: int = 0
    hidden: slice | None = None
    residuals: list[Tensor] = field(init=False)

    def __post_init__(self) -> None:
        self.residuals, position = [], self.start
        for tokens in blocks.padded(self.sequences).split(list(self.lengths), dim=1):
            self.residuals.append(blocks.embed(self.model, tokens, position))
            position += tokens.shape[1]

    def advance(self, layer: int, cache: KeyValues, reach: Reach) -> Iterator[Step]:
        """Run the next block, piece by piece. `cache` holds the positions before `start`."""
        attn, position = self.model.blocks[layer].attn, self.start
        for index, residual in enumerate(self.residuals):
            kept: dict[str, Tensor] = {}
            hooks: list[tuple[torch.nn.Module, Hook]] = [
                (attn.hook_pattern, keeper(kept, "pattern")),
                (attn.hook_z, keeper(kept, "z")),
            ]
            if self.hidden is not None:
                hooks.append((attn.hook_attn_scores, partial(hide_keys, hidden=self.hidden)))
            if not attn.hook_pattern._forward_hooks:
                hooks.append((attn.hook_attn_scores, keeper(kept, "scores")))
            if reach is Reach.ATTENTION:
                hooks.append((attn.hook_z, _leave_block))
            with ExitStack() as stack, suppress(blocks.LeaveBlock):
                if reach is Reach.MLP:
                    hooks.append(
                        (stack.enter_context(nonlinearity(self.model, layer)), keeper(kept, "mlp"))
                    )
                stack.enter_context(hooked(hooks))
                stack.enter_context(blocks.inference())
                kept["output"] = blocks.run_block(self.model, layer, residual, cache)
                self._store(index, kept["output"])
            kept["values"] = cache.past_values
            yield Step(position, kept)
            position += residual.shape[1]

    def _store(self, index: int, output: Float[Tensor, "batch pos d_model"]) -> None:
        # Kept among the temporaries, a long prompt's many pieces would fragment the heap. A prompt
        # under hooks has two at most, and a hook may have kept the old tensor.
        if len(self.residuals) > 2:
            self.residuals[index].copy_(output)
        else:
            self.residuals[index] = output

    def residual_of(self, sequence: int) -> Float[Tensor, "pos d_model"]:
        return torch.cat([each[sequence] for each in self.residuals])[
            : len(self.sequences[sequence])
        ]


def _leave_block(z: Float[Tensor, "batch pos head d_head"]) -> None:
    raise blocks.LeaveBlock
