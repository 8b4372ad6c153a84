"""What the engine asks of a model: to embed tokens, to run one block, and to unembed.

A `Backend` does those three things for one kind of model. As it computes, it passes each activation
through a `Tap`, which is the engine's stand-in for all of TransformerLens's hooks: it may keep the
activation, or return an edited one. A hook name here is TransformerLens's without the block's
prefix, such as "attn.hook_z".
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, runtime_checkable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from sinklens.errors import SinklensError
from sinklens.models.config import ModelConfig
from sinklens.models.devices import dtype_name
from sinklens.models.masks import KeyMask

RESID_PRE, RESID_POST = "hook_resid_pre", "hook_resid_post"
SCORES, PATTERN, Z = "attn.hook_attn_scores", "attn.hook_pattern", "attn.hook_z"
KEYS, V = "attn.hook_rot_k", "attn.hook_v"
"""The new tokens' keys and values as they enter the KV cache, after any norm and rotation."""
ACT = "mlp.hook_act"
"""What leaves an MLP's non-linearity. In a gated MLP that is act(gate), which has no hook."""

_waiting_checks: ContextVar[list[tuple[str, Tensor]] | None] = ContextVar("checks", default=None)


@runtime_checkable
class Tap(Protocol):
    """A back end passes its activations through this, for the engine to read or edit them."""

    @property
    def hook_names(self) -> Collection[str]:
        """The hooks that something reads or edits. A back end may skip the others."""

    def __call__(self, hook_name: str, activation: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
        """Return the activation that the back end is to go on with."""

    def carry(self, name: str, values: Float[Tensor, "batch pos ..."]) -> None:
        """Keep something of these tokens for a later block, such as keys that it reuses."""


class _NoTap:
    hook_names: Collection[str] = ()

    def __call__(self, hook_name: str, activation: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
        return activation

    def carry(self, name: str, values: Float[Tensor, "batch pos ..."]) -> None:
        """No block follows such a call."""


NO_TAP: Tap = _NoTap()
"""The tap of a call in which nothing is read or edited."""


@runtime_checkable
class BlockTap(Tap, Protocol):
    """The tap of one call of a block, which also knows the earlier tokens' keys and values.

    A back end calls either `attend` or `extend`, once.

    Attributes:
        mask: What is hidden from attention. The tap applies it to the scores by itself, so only a
            layer that mixes tokens without scores needs to look at it.
    """

    mask: KeyMask

    @property
    def positions(self) -> Int[Tensor, "batch pos"]:
        """Each token's position in its sequence, on the CPU."""

    def input_of(
        self, path: str, inputs: Float[Tensor, "batch pos d_in"]
    ) -> Float[Tensor, "batch pos d_in"]:
        """Return what the linear module at this path is to read. `inputs` stay as they are."""

    def project(
        self,
        path: str,
        inputs: Float[Tensor, "batch pos d_in"],
        weight: Float[Tensor, "d_out d_in"],
        bias: Float[Tensor, " d_out"] | None = None,
    ) -> Float[Tensor, "batch pos d_out"]:
        """Compute that module, or one part of a fused one, on what `input_of` gave."""

    def carried(self, name: str) -> Float[Tensor, "batch pos ..."]:
        """Return what was given to `carry` under this name, for these tokens."""

    def attend(
        self,
        query: Float[Tensor, "batch pos head d_head"],
        key: Float[Tensor, "batch pos kv_head d_head"],
        value: Float[Tensor, "batch pos kv_head d_value"],
        **options: Any,
    ) -> Float[Tensor, "batch pos head d_value"]:
        """Compute attention, and return `z`. The options are those of `engine.attention.attend`."""

    def extend(
        self,
        key: Float[Tensor, "batch pos kv_head d_head"],
        value: Float[Tensor, "batch pos kv_head d_head"],
    ) -> tuple[Tensor, Tensor]:
        """Return the keys and values of all tokens so far, for a block that attends by itself."""


@runtime_checkable
class Backend(Protocol):
    """One way to run a model's parts. `backend_for` chooses it.

    Attributes:
        can_pack: Whether tokens of several prompts can go through a block side by side in one row.
        can_gate: Whether it leaves attention to `BlockTap.attend`, which can mix two outputs.
        taps_linears: Whether its linear modules go through `BlockTap.project`.
        has_user_code: Whether the model carries a user's hooks, methods or classes. They may index
            positions, so each prompt then runs whole and alone.
    """

    can_pack: bool
    can_gate: bool
    taps_linears: bool
    has_user_code: bool

    @property
    def cfg(self) -> ModelConfig: ...

    def embed(
        self, tokens: Int[Tensor, "batch pos"], positions: Int[Tensor, "batch pos"], tap: Tap
    ) -> Float[Tensor, "batch pos d_model"]:
        """Return the first block's input for tokens at these positions."""

    def block(
        self, layer: int, residual: Float[Tensor, "batch pos d_model"], tap: BlockTap
    ) -> Float[Tensor, "batch pos d_model"]:
        """Return one block's output."""

    def unembed(
        self, residual: Float[Tensor, "batch pos d_model"], tap: Tap
    ) -> Float[Tensor, "batch pos vocab"]:
        """Return the logits of the last block's output, after the final norm."""


def check_finite(cfg: ModelConfig, values: Float[Tensor, "..."], what: str) -> None:
    """Refuse values that hold NaN or infinity. `what` names them at the start of the message."""
    extremes = torch.stack(values.detach().aminmax())
    if (waiting := _waiting_checks.get()) is not None:
        waiting.append((what, extremes))
    elif not extremes.isfinite().all():
        raise _not_finite(cfg, what)


@contextmanager
def checking_finite_once(cfg: ModelConfig) -> Iterator[None]:
    """Put off every `check_finite` to the end of this context, so that a GPU is read only once."""
    waiting: list[tuple[str, Tensor]] = []
    token = _waiting_checks.set(waiting)
    try:
        yield
    finally:
        _waiting_checks.reset(token)
    device = waiting[0][1].device
    extremes = torch.stack([pair.to(device) for _, pair in waiting])
    for (what, _), is_finite in zip(waiting, extremes.isfinite().all(-1).tolist(), strict=True):
        if not is_finite:
            raise _not_finite(cfg, what)


def _not_finite(cfg: ModelConfig, what: str) -> SinklensError:
    fix = "Use float32." if cfg.dtype.itemsize < 4 else "Check the weights and any hooks."
    return SinklensError(
        f"{what} holds NaN or infinite activations in {dtype_name(cfg.dtype)}. {fix}"
    )
