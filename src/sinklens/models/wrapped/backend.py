"""Running one layer of a transformers model at a time.

Architectures differ in all that surrounds their layers: how they embed, which arguments they give a
layer, and how they make logits. None of that is written again here. The model's own forward pass
is run on a *frame*, a copy of the model whose layers are stand-ins that compute nothing. The
stand-ins note the embedding and the arguments that they are given, or return a chosen residual so
that the frame unembeds it. The real layers are then called one by one, with those arguments.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import copy
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from sinklens.models.backend import (
    KEYS,
    PATTERN,
    RESID_POST,
    RESID_PRE,
    SCORES,
    BlockTap,
    Tap,
    V,
    Z,
)
from sinklens.models.hooks import hooked
from sinklens.models.kernels import fast_products
from sinklens.models.linears import input_hook, output_hook, weight_hook
from sinklens.models.masks import KeyMask
from sinklens.models.wrapped.attention import NAME, Intercepting, handing_to
from sinklens.models.wrapped.model import TransformersModel, layers_of, twin
from sinklens.models.wrapped.recording import first_tensor, hidden_of

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the keyword arguments with which a layer is called."""


class _PastTheLayers(BaseException):
    """Raised at the frame's last layer, when its logits are not wanted."""


class TransformersBackend:
    """A `Backend` that calls the layers of a transformers model.

    Args:
        model: The model, which is left as it is.
        has_user_code: Whether it carries hooks of the user's.
        with_hooks: Whether those hooks are to act.
    """

    def __init__(
        self, model: TransformersModel, has_user_code: bool, with_hooks: bool = True
    ) -> None:
        self.model, self.cfg, self.has_user_code = model, model.cfg, has_user_code
        self.can_pack = not has_user_code and not model.cfg.uncached
        self.can_gate = not has_user_code and not model.has_own_attention
        self.taps_linears = True
        self.frame = twin(model.original, "eager" if model.has_own_attention else NAME, with_hooks)
        for module in self.frame.modules():
            # Llama 4 would scale a query by its place in the packed row, and not by its position.
            if hasattr(module, "attn_temperature_tuning"):
                module.attn_temperature_tuning = False
        frame_layers = self.frame.get_submodule(layers_of(self.frame))
        self.layers = list(frame_layers)
        for layer, module in enumerate(self.layers):
            frame_layers[layer] = stand_in = copy(module)
            stand_in._forward_hooks, stand_in._forward_pre_hooks = OrderedDict(), OrderedDict()
            stand_in.forward = partial(self._stand_in, layer)
        self._calls: list[Call] = []
        self._residual: Float[Tensor, "batch pos d_model"] | None = None
        self._arguments = lru_cache(maxsize=64)(self._find_arguments)

    def _stand_in(self, layer: int, *args: Any, **kwargs: Any) -> Any:
        """Note a layer's arguments, and return its input or else the residual to unembed."""
        self._calls.append((args, kwargs))
        if self._residual is None and layer == len(self.layers) - 1:
            raise _PastTheLayers
        output = hidden_of(args, kwargs) if self._residual is None else self._residual
        return (output, None, None) if self.model.layers[layer].returns_tuple else output

    def _run_frame(self, tokens: Int[Tensor, "batch pos"], **arguments: Any) -> Any:
        self._calls, tokens = [], tokens.to(self.cfg.device)
        no_padding = torch.ones_like(tokens)
        return self.frame(input_ids=tokens, attention_mask=no_padding, use_cache=False, **arguments)

    def _layer_calls(
        self, tokens: Int[Tensor, "batch padded_pos"], positions: Int[Tensor, "batch pos"]
    ) -> list[Call]:
        """Return what the model's forward pass would give each layer for these tokens."""
        self._residual = None
        with suppress(_PastTheLayers):
            if self.model.has_own_attention:
                # Such a model always runs from its first token, and may take no position_ids.
                self._run_frame(tokens)
            else:
                self._run_frame(tokens, position_ids=positions.to(self.cfg.device))
        return self._calls

    def _find_arguments(self, position_rows: tuple[tuple[int, ...], ...]) -> list[Call]:
        """Return each layer's arguments besides its input, for tokens at these positions."""
        positions = torch.tensor(position_rows)
        with torch.no_grad():
            calls = self._layer_calls(torch.zeros_like(positions), positions)
        found = [_without_input(args, kwargs) for args, kwargs in calls]
        # A layer's own embedding depends on the tokens, so `embed` has the runs carry it.
        return [
            (args[1:] if anatomy.d_embedding else args, kwargs)
            for anatomy, (args, kwargs) in zip(self.model.layers, found, strict=True)
        ]

    def embed(
        self, tokens: Int[Tensor, "batch pos"], positions: Int[Tensor, "batch pos"], tap: Tap
    ) -> Float[Tensor, "batch pos d_model"]:
        # A model with attention of its own counts positions itself, so it is given padding.
        n_padding = int(positions[0, 0]) if self.model.has_own_attention else 0
        padded = torch.nn.functional.pad(tokens, (n_padding, 0))

        def tap_tokens(embedded: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
            tapped = tap("hook_embed", embedded[:, n_padding:])
            return torch.cat([embedded[:, :n_padding], tapped], dim=1)

        with hooked([(self.frame.get_input_embeddings(), tap_tokens)]):
            calls = self._layer_calls(padded, positions)
        for layer, (args, _) in enumerate(calls):
            if self.model.layers[layer].d_embedding:
                tap.carry(f"embedding {layer}", args[1])
        return hidden_of(*calls[0])[:, n_padding:]

    def unembed(
        self, residual: Float[Tensor, "batch pos d_model"], tap: Tap
    ) -> Float[Tensor, "batch pos vocab"]:
        if self.has_user_code:
            self._residual = residual
        else:
            # Each token is a sequence, as there may be more of them than the model has positions.
            self._residual = residual.reshape(-1, 1, residual.shape[-1])
        with fast_products():
            logits = self._run_frame(torch.zeros(self._residual.shape[:2], dtype=torch.long)).logits
        return logits.reshape(*residual.shape[:2], -1)

    def block(
        self, layer: int, residual: Float[Tensor, "batch pos d_model"], tap: BlockTap
    ) -> Float[Tensor, "batch pos d_model"]:
        args, kwargs = self._arguments(tuple(map(tuple, tap.positions.tolist())))[layer]
        anatomy, resid_pre = self.model.layers[layer], tap(RESID_PRE, residual)
        if anatomy.d_embedding:
            args = (tap.carried(f"embedding {layer}"), *args)
        if "shared_kv_states" in kwargs:
            kwargs = kwargs | {"shared_kv_states": _shared_keys(anatomy.keys_from, tap)}
        with fast_products(), ExitStack() as stack:
            if not anatomy.attends:
                self._show_nan(residual, tap)
                if (mask := tap.mask.of_recurrent_layers).hidden and anatomy.mixer:
                    mixer = self.layers[layer].get_submodule(anatomy.mixer)
                    hook = partial(_mask_recurrent_layer, mask, layer)
                    stack.enter_context(mixer.register_forward_hook(hook, with_kwargs=True))
            elif self.model.has_own_attention:
                batch, n_tokens, _ = residual.shape
                stack.enter_context(Intercepting(batch, n_tokens, partial(_tap_intercepted, tap)))
            else:
                stack.enter_context(handing_to(partial(self._attend, layer, tap)))
            self._add_hooks(stack, layer, resid_pre, tap)
            self._tap_linears(stack, layer, resid_pre.shape[:2], tap)
            return tap(RESID_POST, first_tensor(self.layers[layer](resid_pre, *args, **kwargs)))

    def _attend(
        self,
        layer: int,
        tap: BlockTap,
        query: Float[Tensor, "batch pos head d_head"],
        key: Float[Tensor, "batch pos kv_head d_head"],
        value: Float[Tensor, "batch pos kv_head d_value"],
        _mask: Any,
        options: Any,
    ) -> Float[Tensor, "batch pos head d_value"]:
        """Hand a layer's attention to the engine. The query and key have already been rotated."""
        anatomy = self.model.layers[layer]
        query, key, value = tap("attn.hook_rot_q", query), tap(KEYS, key), tap(V, value)
        if any(later.keys_from == layer for later in self.model.layers):
            tap.carry(f"keys {layer}", key)
            tap.carry(f"values {layer}", value)
        return tap.attend(query, key, value, window=anatomy.window, **options)

    def _add_hooks(
        self, stack: ExitStack, layer: int, resid_pre: Float[Tensor, "batch pos d_model"], tap: Tap
    ) -> None:
        """Hook the layer's modules for what the tap asks for, until `stack` closes."""
        anatomy = self.model.layers[layer]
        hooks = {name: partial(tap, name) for name in anatomy.points if name in tap.hook_names}
        head_counts = {"attn.hook_q": self.cfg.n_heads, "attn.hook_k": anatomy.n_kv_heads}
        for hook_name, n_heads in head_counts.items():
            if hook_name in hooks:
                hooks[hook_name] = partial(_by_head, hooks[hook_name], n_heads)
        if "hook_resid_mid" in tap.hook_names and anatomy.is_sequential:
            hooks["hook_attn_out"] = partial(_tap_resid_mid, tap, resid_pre)
        for hook_name, hook in hooks.items():
            path, side = anatomy.points[hook_name]
            module = self.layers[layer].get_submodule(path)
            if side == "input":
                stack.enter_context(module.register_forward_pre_hook(partial(_on_first, hook)))
            else:
                stack.enter_context(module.register_forward_hook(partial(_on_first, hook)))

    def _tap_linears(self, stack: ExitStack, layer: int, rows: torch.Size, tap: BlockTap) -> None:
        """Let the tap compute the linear modules that it asks for, until `stack` closes."""
        for path in self.model.layers[layer].linears:
            if any(hook(path) in tap.hook_names for hook in (input_hook, weight_hook, output_hook)):
                # This is the frame's copy of the module, and not the user's.
                module = self.layers[layer].get_submodule(path)
                weight = self.model.matrix(layer, path)
                module.forward = partial(_through_tap, tap, path, rows, weight, module.bias)
                stack.callback(delattr, module, "forward")

    def _show_nan(self, residual: Float[Tensor, "batch pos d_model"], tap: BlockTap) -> None:
        """Give the tap NaN for every activation of the heads, in a layer that has no heads."""
        (batch, n_tokens, _), cfg = residual.shape, self.cfg
        per_head = batch, n_tokens, cfg.n_heads, cfg.d_head
        per_kv_head = batch, n_tokens, cfg.n_key_value_heads, cfg.d_head
        shapes = dict.fromkeys((SCORES, PATTERN), (batch, cfg.n_heads, n_tokens, n_tokens))
        shapes |= dict.fromkeys((Z, "attn.hook_q", "attn.hook_rot_q"), per_head)
        shapes |= dict.fromkeys(("attn.hook_k", KEYS, V), per_kv_head)
        for hook_name in shapes.keys() & set(tap.hook_names):
            tap(hook_name, residual.new_full(shapes[hook_name], torch.nan))
        no_keys = residual.new_full(per_kv_head, torch.nan)
        tap.extend(no_keys, no_keys)


def _through_tap(
    tap: BlockTap,
    path: str,
    rows: torch.Size,
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, " d_out"] | None,
    inputs: Float[Tensor, "*rows d_in"],
) -> Float[Tensor, "*rows d_out"]:
    # Some layers fold the batch and the positions into one axis.
    by_token = tap.input_of(path, inputs.reshape(*rows, -1))
    return tap.project(path, by_token, weight, bias).reshape(*inputs.shape[:-1], -1)


def _without_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Return a layer's arguments without its input, which comes first or as `hidden_states`."""
    return args[1:], {name: value for name, value in kwargs.items() if name != "hidden_states"}


def _shared_keys(maker: int | None, tap: BlockTap) -> dict[str, tuple[Tensor, ...]]:
    """Make the mapping in which a layer looks up an earlier one's keys and values, by any name."""
    if maker is None:
        return {}
    shared = tuple(tap.carried(f"{kind} {maker}").transpose(1, 2) for kind in ("keys", "values"))
    return defaultdict(lambda: shared)


def _tap_intercepted(
    tap: BlockTap, name: str, activation: Float[Tensor, "batch head pos width"]
) -> Float[Tensor, "batch head pos width"]:
    """Pass what `Intercepting` has caught through the tap, in TransformerLens's layout."""
    if name == "scores":
        return tap(SCORES, activation)
    if name == "pattern":
        return tap(PATTERN, activation)
    by_position = activation.transpose(1, 2)
    if name == "z":
        return tap(Z, by_position).transpose(1, 2)
    values = tap(V, by_position)
    # This layer never reads the cache, which holds the values only for the analyses.
    tap.extend(values, values)
    return values.transpose(1, 2)


def _on_first(hook: Callable[[Tensor], Tensor], module: Any, *inputs_and_output: Any) -> Any:
    """Apply `hook` to a module's first input as a torch pre-hook, or else to its first output."""
    given = inputs_and_output[-1]
    return (hook(given[0]), *given[1:]) if isinstance(given, tuple) else hook(given)


def _by_head(
    hook: Callable[[Tensor], Tensor], n_heads: int, projected: Float[Tensor, "*rows width"]
) -> Float[Tensor, "*rows width"]:
    return hook(projected.unflatten(-1, (n_heads, -1))).flatten(-2)


def _tap_resid_mid(
    tap: Tap,
    resid_pre: Float[Tensor, "batch pos d_model"],
    attention_output: Float[Tensor, "batch pos d_model"],
) -> Float[Tensor, "batch pos d_model"]:
    """Tap hook_resid_mid, which no module returns, and add any edit of it to attention's output."""
    attention_output = tap("hook_attn_out", attention_output)
    edited = tap("hook_resid_mid", resid_pre + attention_output)
    return attention_output + (edited - (resid_pre + attention_output))


def _mask_recurrent_layer(
    mask: KeyMask, layer: int, mixer: Any, args: Any, kwargs: Any, output: Any
) -> Any:
    """Make each token of a recurrent layer read only the tokens that the mask lets it see.

    This is a torch hook on the layer's mixer, which has no scores to mask. The mixer is run again,
    without the hidden tokens, for each span of queries from which the same tokens are hidden.
    """
    inputs, (other_args, other_kwargs) = hidden_of(args, kwargs), _without_input(args, kwargs)
    positions = torch.arange(inputs.shape[1])
    is_hidden = mask.hides(layer, positions[:, None], positions)
    span_starts = positions[1:][(is_hidden[1:] != is_hidden[:-1]).any(-1)].tolist()
    masked = first_tensor(output).clone()
    for start, stop in pairwise([*span_starts, len(positions)]):
        hidden = is_hidden[start]
        # The hidden tokens go to the end, which keeps the length that the other arguments have.
        reordered = inputs[:, torch.cat([positions[~hidden], positions[hidden]])]
        mixed = first_tensor(mixer.forward(reordered, *other_args, **other_kwargs))
        n_hidden = int(hidden.sum())
        masked[:, start:stop] = mixed[:, start - n_hidden : stop - n_hidden]
    return _on_first(lambda _: masked, mixer, output)
