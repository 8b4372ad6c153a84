"""Running one layer of a transformers model at a time.

The model's own forward pass supplies all that surrounds its layers. With stand-ins for them, it
gives the embedding, each layer's further arguments, and the logits of a residual.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import copy
from functools import lru_cache, partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from sinklens.models.backend import PATTERN, RESID_POST, RESID_PRE, SCORES, BlockTap, Tap, Z
from sinklens.models.hooks import hooked
from sinklens.models.kernels import fast_kernels
from sinklens.models.wrapped.anatomy import first_tensor, hidden_of
from sinklens.models.wrapped.attention import NAME, Intercepting, handing_to
from sinklens.models.wrapped.model import TransformersModel, layers_of, twin

Call = tuple[tuple[Any, ...], dict[str, Any]]


class _PastTheLayers(BaseException):
    """Leaves a forward pass whose logits are not wanted."""


class TransformersBackend:
    thread_safe = False

    def __init__(self, model: TransformersModel, whole: bool, with_hooks: bool = True) -> None:
        self.model, self.cfg, self.whole = model, model.cfg, whole
        self.packs = not whole and not model.cfg.uncached
        self.frame = twin(model.original, "eager" if model.has_own_attention else NAME, with_hooks)
        stack = self.frame.get_submodule(layers_of(self.frame))
        self.layers = list(stack)
        for at, layer in enumerate(self.layers):
            stack[at] = stand_in = copy(layer)
            stand_in._forward_hooks, stand_in._forward_pre_hooks = OrderedDict(), OrderedDict()
            stand_in.forward = partial(self._stand_in, at)
        self._calls: list[Call] = []
        self._residual: Float[Tensor, "batch pos d_model"] | None = None
        self._arguments = lru_cache(maxsize=64)(self._find_arguments)

    def _stand_in(self, at: int, *args: Any, **kwargs: Any) -> Any:
        self._calls.append((args, kwargs))
        if self._residual is None and at == len(self.layers) - 1:
            raise _PastTheLayers
        hidden = hidden_of(args, kwargs) if self._residual is None else self._residual
        return (hidden, None, None) if self.model.layers[at].returns_tuple else hidden

    def _forward(
        self,
        tokens: Int[Tensor, "batch pos"],
        positions: Int[Tensor, "batch pos"] | None,
        residual: Float[Tensor, "batch pos d_model"] | None,
    ) -> Any:
        self._calls, self._residual = [], residual
        tokens = tokens.to(self.cfg.device)
        placed = {} if positions is None else {"position_ids": positions.to(self.cfg.device)}
        with suppress(_PastTheLayers):
            ones = torch.ones_like(tokens)
            return self.frame(
                input_ids=tokens, attention_mask=ones, use_cache=False, **placed
            ).logits
        return self._calls

    def _find_arguments(self, rows: tuple[tuple[int, ...], ...]) -> list[Call]:
        positions = torch.tensor(rows)
        given = None if self.model.has_own_attention else positions
        with torch.no_grad():
            calls = self._forward(torch.zeros_like(positions), given, None)
        return [(args[1:], kwargs | {"hidden_states": None}) for args, kwargs in calls]

    def embed(
        self, tokens: Int[Tensor, "batch pos"], positions: Int[Tensor, "batch pos"], tap: Tap
    ) -> Float[Tensor, "batch pos d_model"]:
        # A model with attention of its own may count positions itself, so it is given padding.
        start = int(positions[0, 0]) * self.model.has_own_attention
        padded = torch.nn.functional.pad(tokens, (start, 0))

        def visit(own: Float[Tensor, "batch padded width"]) -> Float[Tensor, "batch padded width"]:
            return torch.cat([own[:, :start], tap("hook_embed", own[:, start:])], dim=1)

        with hooked([(self.frame.get_input_embeddings(), visit)]):
            calls = self._forward(padded, None if self.model.has_own_attention else positions, None)
        return hidden_of(*calls[0])[:, start:]

    def unembed(
        self, residual: Float[Tensor, "batch pos d_model"], tap: Tap
    ) -> Float[Tensor, "batch pos vocab"]:
        # Each token stands alone, as there may be more of them than the model has positions.
        rows = residual if self.whole else residual.reshape(-1, 1, residual.shape[-1])
        with fast_kernels():
            logits = self._forward(torch.zeros(rows.shape[:2], dtype=torch.long), None, rows)
        return logits.reshape(*residual.shape[:2], -1)

    def block(
        self, layer: int, residual: Float[Tensor, "batch pos d_model"], tap: BlockTap
    ) -> Float[Tensor, "batch pos d_model"]:
        args, kwargs = self._arguments(tuple(map(tuple, tap.positions.tolist())))[layer]
        kwargs = {key: each for key, each in kwargs.items() if key != "hidden_states"}
        anatomy, before = self.model.layers[layer], tap(RESID_PRE, residual)
        with ExitStack() as stack:
            stack.enter_context(fast_kernels())
            if not anatomy.attends:
                self._show_nothing(residual, tap)
                if tap.hidden and anatomy.mixer:
                    mixer, hook = (
                        self.layers[layer].get_submodule(anatomy.mixer),
                        _skipping(tap.hidden),
                    )
                    stack.enter_context(mixer.register_forward_hook(hook, with_kwargs=True))
            elif self.model.has_own_attention:
                stack.enter_context(
                    Intercepting(len(residual), residual.shape[1], partial(_visit, tap))
                )
            else:
                stack.enter_context(handing_to(partial(self._attend, layer, tap)))
            self._hook(stack, layer, before, tap)
            return tap(RESID_POST, first_tensor(self.layers[layer](before, *args, **kwargs)))

    def _attend(
        self,
        layer: int,
        tap: BlockTap,
        query: Float[Tensor, "batch pos head d_head"],
        key: Float[Tensor, "batch pos kv_head d_head"],
        value: Float[Tensor, "batch pos kv_head d_value"],
        _: Any,
        own: Any,
    ) -> Float[Tensor, "batch pos head d_value"]:
        anatomy = self.model.layers[layer]
        if "attn.hook_k" not in anatomy.points:
            key = tap("attn.hook_k", key)
        heads = tap("attn.hook_rot_q", query), tap("attn.hook_rot_k", key)
        return tap.attend(*heads, tap("attn.hook_v", value), window=anatomy.window, **own)

    def _hook(
        self, stack: ExitStack, layer: int, before: Float[Tensor, "batch pos d_model"], tap: Tap
    ) -> None:
        points = self.model.layers[layer].points
        visits = {point: partial(tap, point) for point in points if point in tap.points}
        for point, n_heads in (("q", self.cfg.n_heads), ("k", self.cfg.n_key_value_heads)):
            if visit := visits.get(f"attn.hook_{point}"):
                visits[f"attn.hook_{point}"] = partial(_by_head, visit, n_heads)
        if "hook_resid_mid" in tap.points and self.model.layers[layer].is_sequential:
            visits["hook_attn_out"] = partial(_with_middle, tap, before)
        for point, own in visits.items():
            path, end = points[point]
            module = self.layers[layer].get_submodule(path)
            if end == "input":
                stack.enter_context(module.register_forward_pre_hook(partial(_on_first, own)))
            else:
                stack.enter_context(module.register_forward_hook(partial(_on_first, own)))

    def _show_nothing(self, residual: Float[Tensor, "batch pos d_model"], tap: BlockTap) -> None:
        """A layer with no heads gives NaN for all that they would have."""
        (batch, n_tokens, _), cfg = residual.shape, self.cfg
        per_head = batch, n_tokens, cfg.n_heads, cfg.d_head
        per_kv_head = batch, n_tokens, cfg.n_key_value_heads, cfg.d_head
        shapes = dict.fromkeys((SCORES, PATTERN), (batch, cfg.n_heads, n_tokens, n_tokens))
        shapes |= dict.fromkeys((Z, "attn.hook_q", "attn.hook_rot_q"), per_head)
        shapes |= dict.fromkeys(("attn.hook_k", "attn.hook_rot_k", "attn.hook_v"), per_kv_head)
        for point in shapes.keys() & set(tap.points):
            tap(point, residual.new_full(shapes[point], torch.nan))
        tap.extend(*[residual.new_full(per_kv_head, torch.nan)] * 2)


def _visit(
    tap: BlockTap, name: str, own: Float[Tensor, "batch head pos width"]
) -> Float[Tensor, "batch head pos width"]:
    if name in ("scores", "pattern"):
        return tap(SCORES if name == "scores" else PATTERN, own)
    own = tap(Z if name == "z" else "attn.hook_v", own.transpose(1, 2))
    if name == "values":
        tap.extend(own, own)
    return own.transpose(1, 2)


def _on_first(visit: Callable[[Tensor], Tensor], module: Any, *ends: Any) -> Any:
    """A torch hook that passes on a module's first input, or its first output."""
    own = ends[-1]
    return (visit(own[0]), *own[1:]) if isinstance(own, tuple) else visit(own)


def _by_head(
    visit: Callable[[Tensor], Tensor], n_heads: int, own: Float[Tensor, "*rows width"]
) -> Float[Tensor, "*rows width"]:
    return visit(own.unflatten(-1, (n_heads, -1))).flatten(-2)


def _with_middle(
    tap: Tap, before: Float[Tensor, "batch pos d_model"], heard: Float[Tensor, "batch pos d_model"]
) -> Float[Tensor, "batch pos d_model"]:
    heard = tap("hook_attn_out", heard)
    return heard + (tap("hook_resid_mid", before + heard) - (before + heard))


def _skipping(hidden: slice) -> Callable[..., Any]:
    """A hook by which a recurrent layer's later tokens do not see the hidden ones."""

    def hook(mixer: Any, args: Any, kwargs: Any, output: Any) -> Any:
        given = hidden_of(args, kwargs)
        rest = torch.cat([given[:, : hidden.start], given[:, hidden.stop :]], dim=1)
        # Padding at the end keeps the length that the other arguments have.
        rest = torch.cat([rest, given[:, hidden]], dim=1)
        others = {key: each for key, each in kwargs.items() if key != "hidden_states"}
        later = first_tensor(mixer.forward(rest, *args[1:], **others))
        later = later[:, hidden.start : hidden.start + max(given.shape[1] - hidden.stop, 0)]
        return _on_first(lambda own: torch.cat([own[:, : hidden.stop], later], 1), mixer, output)

    return hook
