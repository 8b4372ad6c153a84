"""Running a HookedTransformer's blocks through its own modules, and choosing when to.

`ModuleBackend` calls the modules, so a user's hooks, methods and subclasses all act. It reaches
activations by torch hooks that last for one call, and leaves the model as it was. Where the model
has no code of the user's, the faster `FusedBackend` runs it instead.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import HookedTransformer
from transformer_lens.utilities.activation_functions import apply_softcap

from sinklens.errors import SinklensError
from sinklens.models.backend import ACT, KEYS, Backend, BlockTap, Tap, check_finite
from sinklens.models.hooked.fused import FusedBackend, can_fuse
from sinklens.models.hooks import hooked, hooked_nonlinearity, user_hooks
from sinklens.models.kernels import fast_products
from sinklens.models.linears import is_of_linear
from sinklens.models.model import device_of

_ByKVHead = Float[Tensor, "batch pos kv_head d_head"]


def hooked_backend_for(model: HookedTransformer, hook_names: Collection[str] = ()) -> Backend:
    """Make the fastest back end that runs this model exactly, and has these hooks."""
    has_user_code = bool(user_hooks(model))
    if not has_user_code and can_fuse(model, hook_names):
        return FusedBackend(model)
    if any(map(is_of_linear, hook_names)):
        raise SinklensError(
            "Rounding cannot be simulated beside hooks on the model, or beside hooks inside its "
            'norms and heads. Load the model with backend="transformers", or leave those out.'
        )
    return ModuleBackend(model, has_user_code)


class ModuleBackend:
    """A `Backend` that calls a HookedTransformer's own modules, on one run at a time."""

    can_pack, can_gate, taps_linears = False, False, False

    def __init__(self, model: HookedTransformer, has_user_code: bool) -> None:
        self.model, self.cfg, self.has_user_code = model, model.cfg, has_user_code

    def embed(
        self, tokens: Int[Tensor, "batch pos"], positions: Int[Tensor, "batch pos"], tap: Tap
    ) -> Float[Tensor, "batch pos d_model"]:
        model, tokens = self.model, tokens.to(device_of(self.model))
        with _tapped(model, tap):
            if model.cfg.use_hook_tokens:
                tokens = model.hook_tokens(tokens)
            embedded, start = model.hook_embed(model.embed(tokens)), int(positions[0, 0])
            return model.get_residual(
                embedded, start, tokens=tokens, return_shortformer_pos_embed=False
            )

    def block(
        self, layer: int, residual: Float[Tensor, "batch pos d_model"], tap: BlockTap
    ) -> Float[Tensor, "batch pos d_model"]:
        block = self.model.blocks[layer]
        cache = _Cache(tap, self.cfg.positional_embedding_type == "rotary")

        def check_scores(scores: Float[Tensor, "batch head query key"]) -> None:
            # TransformerLens would turn a row of NaN into zeros.
            check_finite(self.cfg, scores.amax(-1).clamp(min=0), f"The attention of layer {layer}")

        checks = []
        if hasattr(block.attn, "hook_attn_scores"):
            checks.append((block.attn.hook_attn_scores, check_scores))
        rotated = [(block.attn.hook_rot_k, cache.take_rotated)] if cache.is_rotary else []
        with hooked(checks), hooked(rotated, first=True), _tapped(block, tap), fast_products():
            return block(residual.to(device_of(self.model, layer)), past_kv_cache_entry=cache)

    def unembed(
        self, residual: Float[Tensor, "batch pos d_model"], tap: Tap
    ) -> Float[Tensor, "batch pos vocab"]:
        model = self.model
        with _tapped(model, tap), fast_products():
            residual = residual.to(device_of(model, -1))
            if model.cfg.normalization_type:
                residual = model.ln_final(residual)
            return apply_softcap(model.unembed(residual), model.cfg.output_logits_soft_cap)


class _Cache:
    """Stands in for TransformerLens's cache, of which a block asks only its length and `append`.

    TransformerLens caches keys before their rotation, and the engine after it. So in a rotary model
    `append` returns zeros in the place of earlier tokens, and `take_rotated` fills them in.
    """

    def __init__(self, tap: BlockTap, is_rotary: bool) -> None:
        self.tap, self.is_rotary, self.n_earlier = tap, is_rotary, int(tap.positions[0, 0])
        self.past_keys = torch.empty(0, self.n_earlier)
        self.new_values: Tensor | None = None

    def append(self, key: _ByKVHead, value: _ByKVHead) -> tuple[Tensor, Tensor]:
        if not self.is_rotary:
            return self.tap.extend(self.tap(KEYS, key), value)
        padding = (0, 0, 0, 0, self.n_earlier, 0)
        self.new_values, self.all_values = value, F.pad(value, padding)
        return F.pad(key, padding), self.all_values

    def take_rotated(self, padded_keys: _ByKVHead) -> Float[Tensor, "batch key kv_head d_head"]:
        if self.new_values is None:
            # A user's own attention has ignored the cache, so these keys are all new.
            return self.tap(KEYS, padded_keys)
        new_keys = self.tap(KEYS, padded_keys[:, self.n_earlier :])
        keys, values = self.tap.extend(new_keys, self.new_values)
        self.all_values.copy_(values)
        # A user's hook on the model comes next, and may change them in place.
        return keys.clone()


@contextmanager
def _tapped(module: nn.Module, tap: Tap) -> Iterator[None]:
    """Pass the activations that the tap asks for through it, while this module runs."""
    with ExitStack() as stack:
        for hook_name in set(tap.hook_names) - {KEYS}:
            hook = partial(tap, hook_name)
            if hook_name == ACT:
                stack.enter_context(hooked_nonlinearity(module, hook))
            else:
                stack.enter_context(hooked([(module.get_submodule(hook_name), hook)]))
        yield
