"""Hooks that last for one `with` block, and finding what a user has added to a model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from jaxtyping import Float
from torch import Tensor, nn

from sinklens.errors import SinklensError
from sinklens.models.wrapped.model import TransformersModel

Hook = Callable[[Tensor], Tensor | None]

_ON_GATE: WeakKeyDictionary[nn.Module, list[Hook]] = WeakKeyDictionary()
_LIBRARIES = ("transformer_lens.", "torch.nn.", "transformers.", "sinklens.")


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


@contextmanager
def hooked_nonlinearity(block: Any, hook: Hook) -> Iterator[None]:
    """Pass what leaves a block's non-linearity through `hook`: act(x), or act(gate) if gated."""
    mlp = getattr(block, "mlp", None)
    if not hasattr(mlp, "hook_post"):
        raise SinklensError("This model has no dense MLP, so it has no MLP activations to read.")
    with _hooked_gate(mlp, hook) if block.cfg.gated_mlp else hooked([(mlp.hook_post, hook)]):  # type: ignore[union-attr]
        yield


@contextmanager
def _hooked_gate(mlp: Any, hook: Hook) -> Iterator[None]:
    """`hook_post` is already multiplied by the other branch, so it is made again from both."""
    chain = _ON_GATE.setdefault(mlp, [])
    branches: list[Tensor] = []

    def remake(post: Float[Tensor, "batch pos d_mlp"]) -> Float[Tensor, "batch pos d_mlp"]:
        linear, gate = branches.pop(), mlp.act_fn(branches.pop())
        for each in chain:
            gate = gate if (changed := each(gate)) is None else changed
        return gate * linear + mlp.b_in

    with ExitStack() as stack:
        if not chain:
            points = (mlp.hook_pre, mlp.hook_pre_linear)
            stack.enter_context(hooked((point, branches.append) for point in points))
            stack.enter_context(hooked([(mlp.hook_post, remake)], first=True))
        chain.append(hook)
        stack.callback(chain.pop)
        yield


def user_hooks(model: Any) -> list[str]:
    """Names of the modules that carry a user's code: a hook, a method or a class of their own."""
    if isinstance(model, TransformersModel):
        return _on_transformers(model.original)
    own = getattr(getattr(model, "weight_store", None), "forwards", [])
    return [
        name or "model"
        for name, module in model.named_modules()
        if module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or (name and not type(module).__module__.startswith(_LIBRARIES))
        or any(
            callable(value) and callable(getattr(type(module), key, None)) and value not in own
            for key, value in vars(module).items()
        )
    ]


def _on_transformers(model: nn.Module) -> list[str]:
    names = []
    for name, module in model.named_modules():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        # transformers leaves hooks of its own once it has been asked for attentions.
        if any(not getattr(each, "__module__", "").startswith("transformers.") for each in hooks):
            if type(module).__module__.startswith("transformer_lens."):
                raise SinklensError(
                    f"This bridge has a hook on {name}, which would not run. Remove it, and give "
                    "it as a sinklens.Condition."
                )
            names.append(name or "model")
    return names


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
