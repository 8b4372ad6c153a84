"""The data that the engine carries from one layer to the next.

A `Span` is some consecutive tokens with their residual stream. A prompt is cut into several spans,
so that prompts can share their first tokens and a long prompt needs little memory at once. A later
span attends to the earlier ones through its `KVCache`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from sinklens.models.masks import NO_MASK, KeyMask
from sinklens.prompts.pairs import Pair

KeysOrValues = Float[Tensor, "batch kv_head _ _"]


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to the activation at one hook of one layer.

    Attributes:
        layer: The block's number, or None for a hook outside the blocks, such as "hook_embed".
        hook_name: TransformerLens's name without the block's prefix, such as "attn.hook_z".
        change: Gets the activation, with its batch dimension, and the position of the first token
            of each of its sequences. It edits in place, or returns a new activation.
        is_user_hook: Whether `change` is a user's code. It then sees one sequence at a time, with
            no padding.
        first_position: Give this if `change` treats every token separately, and leaves the tokens
            before this position as they are. The prompt then still runs in query blocks, and shares
            those earlier tokens. Without it, `change` gets the whole prompt in one call.
        pair_index: If given, only the pair with this `index` is edited.
    """

    layer: int | None
    hook_name: str
    change: Callable[[Tensor, Sequence[int]], Tensor | None]
    is_user_hook: bool = False
    first_position: int | None = None
    pair_index: int | None = None


@dataclass(frozen=True)
class Changes:
    """What a condition does to the model: its edits, and the mask that it gives each pair."""

    edits: Sequence[Edit] = ()
    mask_of: Callable[[Pair], KeyMask] = lambda pair: NO_MASK


@dataclass(frozen=True, eq=False)
class Gates:
    """Each KV head gives its share `values` of its own output, and the rest as under `mask`."""

    mask: KeyMask
    values: Float[Tensor, "layer kv_head"]


class KVCache:
    """The keys and values of a sequence so far, by layer.

    Args:
        shared: Another cache, from which this one goes on. Many caches can go on from the same one.
        n_shared: How many of the first positions are read from `shared`.
        stores: Whether to store new keys and values. A span that nothing follows need not.
    """

    def __init__(
        self, shared: "KVCache | None" = None, n_shared: int = 0, stores: bool = True
    ) -> None:
        self.shared = shared if n_shared else None
        self.n_shared, self.stores = n_shared, stores
        self.keys_and_values: dict[int, tuple[Tensor, Tensor]] = {}
        self.inputs: dict[int, Tensor] = {}
        """The inputs of each layer that cannot use cached keys, and so reads every token again."""

    def extend(self, layer: int, keys: KeysOrValues, values: KeysOrValues) -> tuple[Tensor, Tensor]:
        """Add the next tokens' keys and values, and return those of all tokens so far."""
        earlier = self.keys_and_values.get(layer)
        if earlier is None and self.shared:
            shared_keys, shared_values = self.shared.keys_and_values[layer]
            earlier = shared_keys[:, :, : self.n_shared], shared_values[:, :, : self.n_shared]
        if earlier is not None:
            keys, values = (
                torch.cat([old.expand(len(new), -1, -1, -1), new], dim=2)
                for old, new in zip(earlier, (keys, values), strict=True)
            )
        if self.stores:
            self.keys_and_values[layer] = keys, values
        return keys, values

    def earlier_inputs(self, layer: int) -> Float[Tensor, "batch pos d_model"] | None:
        """Return the earlier tokens' inputs to a layer, if it has to read them again."""
        if layer not in self.inputs and self.shared and layer in self.shared.inputs:
            return self.shared.inputs[layer][:, : self.n_shared]
        return self.inputs.get(layer)

    def clear(self) -> None:
        self.keys_and_values.clear()
        self.inputs.clear()


@dataclass(eq=False)
class Span:
    """Consecutive tokens of one or more sequences, part of the way through the model.

    Attributes:
        residual: The input of the next block that these tokens go through.
        cache: The keys and values of the tokens before them.
        start: How many keys come before the first token, padding included.
        edits: The changes to make to these tokens' activations.
        masks: What is hidden from their queries, besides the future: one mask for all sequences, or
            one for each.
        first_layer: The first layer to run. A patched run starts where its patch is.
        padding: How many of the first keys are padding, in all sequences or in each.
        carried: What later blocks need of these tokens besides the residual, as [batch, pos, ...].
        gates: If given, the span must hold whole sequences.
    """

    residual: Float[Tensor, "batch pos d_model"]
    cache: KVCache
    start: int = 0
    edits: Sequence[Edit] = ()
    masks: Sequence[KeyMask] = (NO_MASK,)
    first_layer: int = 0
    padding: Sequence[int] = (0,)
    carried: dict[str, Tensor] = field(default_factory=dict)
    gates: Gates | None = None
    hidden_keys: Bool[Tensor, "..."] | None = field(default=None, init=False)
    """Attention may keep here what the masks and the padding hide, for the next layer."""

    @property
    def n_tokens(self) -> int:
        return self.residual.shape[0] * self.residual.shape[1]

    @property
    def stop(self) -> int:
        return self.start + self.residual.shape[1]

    @property
    def starts(self) -> list[int]:
        """The position of each sequence's first token, which does not count padding."""
        starts = [self.start - n_padding for n_padding in self.padding]
        return starts * (len(self.residual) // len(starts))

    def positions(self) -> Int[Tensor, "batch pos"]:
        return torch.tensor(self.starts)[:, None] + torch.arange(self.residual.shape[1])


@dataclass(frozen=True)
class Activations:
    """The activations that one block computed for the tokens from `start` up to `stop`."""

    start: int
    stop: int
    by_hook: dict[str, Any] = field(default_factory=dict)
