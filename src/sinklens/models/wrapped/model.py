"""A transformers model, dressed so that every analysis can take it.

The user's model is never changed. Whatever runs it, or hooks it, works on a `twin`.
"""

from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from types import MethodType
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint
from transformers import PreTrainedConfig

from sinklens.errors import SinklensError
from sinklens.models.linears import Linear
from sinklens.models.wrapped.wrappers import (
    forward_method,
    inner_module,
    plain_attention,
    with_adapter_merged,
)

# The context of a model whose config sets no limit.
_LONGEST_CONTEXT = 2**17


@dataclass
class WrappedConfig:
    """The `cfg` of a TransformersModel: a `ModelConfig`, with what is special to this back end.

    Attributes:
        n_key_value_heads, d_head: The largest, where layers differ in them.
        weights_per_block: The mean number of weights in a layer.
        patternless: The layers with no softmax attention.
        uncached: The layers whose state cannot be kept, so that they read all earlier tokens again.
        learned_sinks: Whether each head has a learned score that takes attention from all keys.
        first_mlp_sees_attention: Whether the first MLP's input depends on more than its token.
        d_carried: The width of what a token takes through the layers beside its residual.
        unreached_matrices: The modules, besides the embeddings, whose matrix cannot be rounded.
        lacks: Each `Part` that the model does not have, with the reason.

    Those after `weights_per_block` are filled in when the model is first run, by `anatomy.dissect`.
    """

    model_name: str
    original_architecture: str
    dtype: torch.dtype
    device: str
    n_layers: int
    n_heads: int
    n_key_value_heads: int
    d_model: int
    d_head: int
    d_mlp: int
    d_vocab: int
    n_ctx: int
    weights_per_block: int
    can_stream: bool = False
    patternless: tuple[int, ...] = ()
    uncached: tuple[int, ...] = ()
    learned_sinks: bool = False
    first_mlp_sees_attention: bool = True
    d_carried: int = 0
    unreached_matrices: tuple[str, ...] = ()
    lacks: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Any, name: str, dtype: torch.dtype, device: torch.device) -> "WrappedConfig":
        """Read the sizes of a transformers model, which may be on the meta device."""
        config = model.config.get_text_config()
        if getattr(config, "is_heterogeneous", False):
            # Such a config refuses to give a size in which its layers differ.
            config = config.per_layer_config[0]
        layers = model.get_submodule(layers_of(model))
        n_heads = getattr(config, "num_attention_heads", None)
        has_attention = any("att" in type(module).__name__.lower() for module in layers.modules())
        if not n_heads or not has_attention:
            raise no_attention(name)
        d_mlp = getattr(config, "intermediate_size", None)
        return cls(
            model_name=name,
            original_architecture=type(model).__name__,
            dtype=dtype,
            device=str(device),
            n_layers=len(layers),
            n_heads=n_heads,
            n_key_value_heads=getattr(config, "num_key_value_heads", None) or n_heads,
            d_model=config.hidden_size,
            d_head=getattr(config, "head_dim", None) or config.hidden_size // n_heads,
            d_mlp=d_mlp if isinstance(d_mlp, int) else 4 * config.hidden_size,
            d_vocab=model.get_output_embeddings().weight.shape[0],
            n_ctx=_context_length(config),
            weights_per_block=_count_weights(layers) // len(layers),
        )


def _context_length(config: Any) -> int:
    n_ctx = (
        getattr(config, "max_position_embeddings", None)
        or getattr(config, "max_seq_len", None)
        or _LONGEST_CONTEXT
    )
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length LongRoPE's angles depend on the prompt's, so no prefix could be shared.
        return rope.get("original_max_position_embeddings", n_ctx)
    if getattr(config, "attn_temperature_tuning", False):
        # From this position on Llama 4 scales its queries, which the back end does not.
        return min(n_ctx, config.floor_scale - 1)
    return n_ctx


@dataclass
class Anatomy:
    """Which modules of one decoder layer do what. A module is named by its path within the layer.

    Attributes:
        points: For a hook such as "hook_mlp_out", the module whose "input" or "output" it is.
        mixer: The module through which tokens see each other: attention, or a recurrent layer.
        attends: Whether that module has softmax attention.
        window: How many keys a query can see, or None for all.
        n_kv_heads, d_head: The number of its heads of values, and their size.
        keys_from: The earlier layer whose keys and values it reuses, as Gemma 4's last layers do.
        d_embedding: The width of the layer's own embedding of each token, if it is given one.
        is_sequential: Whether the MLP reads what attention has written, and does not run beside it.
        returns_tuple: Whether the layer returns its residual inside a tuple.
        output_projection: The linear module that is W_O, if one is.
        value_projection: The linear module that holds W_V, if one does.
        value_rows: The rows of its weight that are W_V. Others may give queries and keys.
        mlp: A dense MLP with any norms before and after it, in the order that they run.
        d_mlp: The number of its neurons.
        linears: The plain linear modules that every token goes through, in the order that they run.
    """

    points: dict[str, tuple[str, str]] = field(default_factory=dict)
    mixer: str = ""
    attends: bool = False
    window: int | None = None
    n_kv_heads: int = 0
    d_head: int = 0
    keys_from: int | None = None
    d_embedding: int = 0
    is_sequential: bool = False
    returns_tuple: bool = False
    output_projection: str = ""
    value_projection: str = ""
    value_rows: list[int] = field(default_factory=list)
    mlp: list[str] = field(default_factory=list)
    d_mlp: int = 0
    linears: list[str] = field(default_factory=list)


class TransformersModel:
    """What `wrap_model` gives. Calling it gives the logits of `original`, which is never changed.

    Attributes:
        original: The transformers model.
        cfg: Its sizes, and in `cfg.lacks` what cannot be done for it.
        hook_dict: The hooks that a `Condition` or a `View` can name.
        layers: Which modules do what, in each decoder layer.
        has_own_attention: Whether the layers compute attention in their own code, as GPT-J's do.
            Most leave it to a function that sinklens can replace.
        checkpoint: What `load_model` read it from, or None if the user loaded it.
    """

    def __init__(self, original: Any, tokenizer: Any, cfg: WrappedConfig) -> None:
        self.original, self.tokenizer, self.cfg = original, tokenizer, cfg
        self.checkpoint: Any = None
        self.has_own_attention = False
        self.layers: list[Anatomy] = []
        self.hook_dict: dict[str, HookPoint] = {}

    def __call__(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        network = twin(self.original, merges_adapters=False)
        return network(input_ids=tokens.to(self.cfg.device), use_cache=False).logits

    def __repr__(self) -> str:
        return f"<TransformersModel {self.cfg.model_name}: {self.cfg.original_architecture}>"

    def matrix(self, layer: int, path: str) -> Float[Tensor, "d_out d_in"]:
        """Get the weight of a linear module, by its path within a layer."""
        module = self.module(layer, path)
        # GPT-2's Conv1D alone stores [input, output].
        return module.weight.detach() if isinstance(module, nn.Linear) else module.weight.detach().T

    def module(self, layer: int, path: str) -> Any:
        """Get a module of the original model, by its path within a layer."""
        module = self.original
        for name in f"{self._layers_path}.{layer}.{path}".split("."):
            module = inner_module(with_adapter_merged(module._modules[name]))
        return module

    def linears(self) -> list[Linear]:
        return [
            Linear(
                f"{self._layers_path}.{layer}.{path}", layer, path, self.matrix(layer, path).numel()
            )
            for layer, anatomy in enumerate(self.layers)
            for path in anatomy.linears
        ]

    @cached_property
    def _layers_path(self) -> str:
        return layers_of(twin(self.original, merges_adapters=False))


def twin(
    model: Any, attention: str | None = None, with_hooks: bool = True, merges_adapters: bool = True
) -> Any:
    """Copy a transformers model's modules, but not its weights, so that the copy can be changed.

    The copy is in eval mode, is not compiled, and has none of the wrappers of `wrappers.py`.

    Args:
        attention: The name under which transformers knows the attention function to use. By
            default it is the eager one, or one that the user registered and gave the model.
        with_hooks: Whether the user's torch hooks act on the copy too.
        merges_adapters: Whether peft's layers become plain ones. Their weights are then copied.
    """
    # deepcopy notes here the copy of each nested config, under the id of its original.
    copied_configs: dict[int, Any] = {}

    def copy_config(config: Any) -> Any:
        if id(config) not in copied_configs:
            duplicate = deepcopy(config, copied_configs)
            duplicate._attn_implementation = attention or plain_attention(config)
            duplicate._experts_implementation = "eager"
        return copied_configs[id(config)]

    def copy_module(outer: Any, path: str) -> Any:
        module = inner_module(with_adapter_merged(outer) if merges_adapters else outer)
        # Not `copy`, which torch refuses for a module with a parametrised weight.
        duplicate = object.__new__(type(module))
        state = vars(duplicate)
        state.update(vars(module), training=False, _compiled_call_impl=None)
        if "forward" in state:
            if method := forward_method(module):
                state["forward"] = MethodType(method, duplicate)
            elif module._modules:
                raise _replaced_forward(module, path)
        # A hook on a compiled block or on a layer of peft's acts on what stands for it.
        inherits_hooks = outer is not module and "_original_component" not in outer._modules
        for attribute, value in vars(module).items():
            if "hooks" in attribute and isinstance(value, dict):
                state[attribute] = value.copy() if with_hooks else type(value)()
                if with_hooks and inherits_hooks:
                    state[attribute].update(vars(outer).get(attribute, {}))
            elif PreTrainedConfig in type(value).__mro__:
                state[attribute] = copy_config(value)
        # A dynamic rotary embedding replaces its buffers as it runs.
        state["_buffers"] = dict(module._buffers)
        state["_modules"] = {
            name: None if child is None else copy_module(child, f"{path}.{name}".lstrip("."))
            for name, child in module._modules.items()
        }
        return duplicate

    copy_config(model.config)
    return copy_module(model, "")


def _replaced_forward(module: nn.Module, path: str) -> SinklensError:
    if hasattr(module, "_hf_hook"):
        cause, fix = ", as device_map does", "Load the model on one device."
    else:
        cause, fix = " by a function that holds on to the model", "Use a hook or a subclass."
    return SinklensError(
        f"The forward of {path or 'this model'} was replaced{cause}, so sinklens cannot see "
        f"inside it. {fix}"
    )


def layers_of(model: Any) -> str:
    """Find the path of a transformers model's list of decoder layers, such as "model.layers"."""
    n_layers = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    weight_counts = {
        path: _count_weights(module)
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == n_layers
    }
    if not weight_counts:
        raise SinklensError(f"{type(model).__name__} is no stack of decoder layers, as is needed.")
    # A list of experts, or a vision tower, can have the same length.
    return max(weight_counts, key=weight_counts.__getitem__)


def _count_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def embedding_and_head_names(model: Any) -> tuple[str, str]:
    """Name the weight of a transformers model's embedding, and that of its unembedding."""
    names = {module: f"{path}.weight" for path, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def no_attention(name: str) -> SinklensError:
    return SinklensError(f"{name} has no softmax attention, which is what sinklens measures.")
