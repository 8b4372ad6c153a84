"""Hooks that last for one `with` block, and finding the hooks that a user added."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

Hook = Callable[[Tensor], Tensor | None]


@contextmanager
def hooked(hooks: Iterable[tuple[nn.Module, Hook]], first: bool = False) -> Iterator[None]:
    """Pass each module's output through a function, after the user's hooks unless `first`.

    These are torch hooks, so TransformerLens's own book-keeping of hooks is left as it was.
    """
    with ExitStack() as stack:
        for module, hook in hooks:
            stack.enter_context(module.register_forward_hook(_on_output(hook), prepend=first))
        yield


def _on_output(hook: Hook) -> Callable[..., Any]:
    return lambda module, inputs, output: hook(output)


def keeper(store: dict[str, Tensor], name: str) -> Hook:
    return lambda activation: store.__setitem__(name, activation)


def user_hooks(model: nn.Module) -> list[str]:
    """Names of the modules that carry a forward hook, from TransformerLens or from torch."""
    return [
        name or "model"
        for name, module in model.named_modules()
        if module._forward_hooks or module._forward_pre_hooks
    ]


def hide_keys(
    scores: Float[Tensor, "*heads query key"], hidden: slice
) -> Float[Tensor, "*heads query key"]:
    """Hide some keys from all later queries, in place. The queries are the last of the keys.

    Zeros in an attention mask would also renumber the positions.
    """
    first_query = scores.shape[-1] - scores.shape[-2]
    scores[..., max(hidden.stop - first_query, 0) :, hidden] = -torch.inf
    return scores


@contextmanager
def without_hooks(model: nn.Module) -> Iterator[None]:
    """Set the user's hooks aside, for what is read from the weights alone."""
    held = {module: module._forward_hooks for module in model.modules() if module._forward_hooks}
    try:
        for module, hooks in held.items():
            module._forward_hooks = type(hooks)()
        yield
    finally:
        for module, hooks in held.items():
            module._forward_hooks = hooks
