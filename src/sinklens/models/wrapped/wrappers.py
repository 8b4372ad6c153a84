"""Seeing through what is put around a model to compile, distribute, adapt or train it.

Nothing here changes the model. `twin` uses it to leave the wrappers out of its copy.
"""

import inspect
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from sinklens.errors import SinklensError

# Each wrapper's class, with the child that it wraps. By name, since few of them are installed.
_WRAPPED_CHILD = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "PeftModel": "base_model",
    "PeftMixedModel": "base_model",
    "BaseTuner": "model",
}
# The code that torch.compile and mixed precision put around a module's forward.
_FORWARD_WRAPPERS = ("torch._dynamo.", "torch.amp.", "accelerate.utils.operations")


def unwrap(model: Any) -> Any:
    """Get the model inside torch.compile's, DDP's and peft's wrappers, with its adapters.

    A model that cannot be run apart from them is refused.
    """
    if not isinstance(model, nn.Module):
        return model
    for module in model.modules():
        _check_whole(module)
        if _wrapped_child(module) == "base_model":
            _check_adapters(module)
    return inner_module(model)


def _check_whole(module: nn.Module) -> None:
    weights = [weight for weight in module._parameters.values() if weight is not None]
    # DeepSpeed gives each weight that it has partitioned a ds_id.
    if vars(module).get("_is_fsdp_managed_module") or any(
        type(weight).__name__ == "DTensor" or hasattr(weight, "ds_id") for weight in weights
    ):
        raise SinklensError(
            "This model's weights are sharded over processes, as by FSDP, ZeRO-3 or tensor "
            "parallelism, so no process holds the whole model. Measure its saved checkpoints."
        )


def _check_adapters(peft_model: Any) -> None:
    for name in peft_model.active_adapters:
        config = peft_model.peft_config[name]
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise SinklensError(
                f"peft applies the adapter {name!r} from outside the model's layers, as it does "
                "for prompt tuning and aLoRA, so sinklens cannot run it."
            )


def inner_module(module: Any) -> Any:
    """Get the module that does a wrapper's work. Any other module is returned as it is."""
    if child := _wrapped_child(module):
        return inner_module(module._modules[child])
    # A TransformerBridge keeps it as a child, and accelerate's regional compilation beside them.
    inner = module._modules.get("_original_component", vars(module).get("_orig_mod"))
    return module if inner is None else inner_module(inner)


def _wrapped_child(module: nn.Module) -> str | None:
    for base in type(module).__mro__:
        if base.__name__ in _WRAPPED_CHILD:
            return _WRAPPED_CHILD[base.__name__]
    return None


def is_adapted(module: nn.Module) -> bool:
    """Whether this is a layer of peft's, whose `weight` lacks the adapter."""
    return hasattr(type(module), "get_base_layer")


def with_adapter_merged(module: Any) -> Any:
    """Turn a layer of peft's into a plain one, whose weight is a copy with the adapter in it."""
    # peft puts one more wrapper around an embedding of which only some tokens are trained.
    module = module._modules.get("token_adapter", module)
    if not is_adapted(module):
        return module
    layer = deepcopy(module)
    try:
        if layer.disable_adapters and layer.merged:
            layer.unmerge()
        elif not layer.disable_adapters and not layer.merged:
            layer.merge()
    except (NotImplementedError, ValueError) as error:
        raise SinklensError(
            f"The analyses read a model's weights, and peft cannot merge this adapter: {error}"
        ) from error
    return with_adapter_merged(layer.base_layer)


def forward_method(module: nn.Module) -> Callable[..., Any] | None:
    """Get the method behind a `forward` that was set on a module, to bind it to a copy of that.

    Compilation and autocast are left out. It is None if it would still run the module itself.
    """
    forward, is_method = vars(module)["forward"], False
    if _home_of(forward).startswith("transformer_lens."):
        # A bridge patches some modules so that they call its hooks.
        return type(module).forward
    while getattr(forward, "__self__", module) is module:
        is_method |= inspect.ismethod(forward)
        function = getattr(forward, "__func__", forward)
        if function is type(module).forward:
            return function
        if not _home_of(function).startswith(_FORWARD_WRAPPERS):
            is_plain = is_method and inspect.isfunction(function)
            return function if is_plain and not _may_hold_module(function) else None
        forward = getattr(function, "__wrapped__", None)
    return None


def _may_hold_module(function: Callable[..., Any]) -> bool:
    """Whether a function can reach a module that is not its `self`, as through an old `forward`."""
    names = inspect.getclosurevars(function)
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    holders = nn.Module | MethodType | partial | dict | list | tuple
    return any(isinstance(value, holders) for value in (*names.globals.values(), *defaults)) or any(
        isinstance(value, holders | FunctionType) for value in names.nonlocals.values()
    )


def _home_of(function: Any) -> str:
    """Name the Python module that defines a function. `functools.wraps` overwrites `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", type(function).__module__)


def plain_attention(config: Any) -> str:
    """Name the attention that computes what the config's does, and shows its pattern.

    That is "eager", unless the user registered a function, which may compute something else.
    """
    name = config._attn_implementation or "eager"
    function = ALL_ATTENTION_FUNCTIONS.get(name)
    # A name with a slash is that of a kernel from the hub.
    if function is None or "/" in name or _home_of(function).startswith("transformers."):
        return "eager"
    return name
