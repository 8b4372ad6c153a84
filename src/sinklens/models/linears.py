"""The linear modules of a model's blocks, under transformers' names on every back end.

Other tools go by those names. A module that transformers fuses, such as GPT-2's `c_attn`, is one
module here too, though a HookedTransformer holds its three parts apart.
"""

from dataclasses import dataclass
from typing import Any

from sinklens.models.config import ModelConfig

_PREFIX = "linear."


def input_hook(path: str) -> str:
    """Name the hook on the input of the module at this path within a block."""
    return f"{_PREFIX}{path}.hook_in"


def weight_hook(path: str) -> str:
    """Name the hook on its weight, as [d_out, d_in]. A fused module's may come in several parts."""
    return f"{_PREFIX}{path}.hook_weight"


def output_hook(path: str) -> str:
    """Name the hook on its output, which comes in the same parts."""
    return f"{_PREFIX}{path}.hook_out"


def is_of_linear(hook_name: str) -> bool:
    return hook_name.startswith(_PREFIX)


@dataclass(frozen=True)
class Linear:
    """One linear module.

    Attributes:
        name: Its full name, such as "model.layers.28.mlp.down_proj".
        layer: Its block's number.
        path: The part of its name that lies within the block.
        n_weights: The size of its matrix.
    """

    name: str
    layer: int
    path: str
    n_weights: int


@dataclass(frozen=True)
class BlockPaths:
    """Where transformers keeps each matrix of a hooked block. Fused ones share a path."""

    layers: str
    query: str
    key: str
    value: str
    output: str
    up: str
    down: str
    gate: str = ""


_GATED = BlockPaths(
    layers="model.layers",
    query="self_attn.q_proj",
    key="self_attn.k_proj",
    value="self_attn.v_proj",
    output="self_attn.o_proj",
    up="mlp.up_proj",
    down="mlp.down_proj",
    gate="mlp.gate_proj",
)
_PATHS = {
    "GPT2": BlockPaths(
        layers="transformer.h",
        query="attn.c_attn",
        key="attn.c_attn",
        value="attn.c_attn",
        output="attn.c_proj",
        up="mlp.c_fc",
        down="mlp.c_proj",
    ),
    "GPTNeoX": BlockPaths(
        layers="gpt_neox.layers",
        query="attention.query_key_value",
        key="attention.query_key_value",
        value="attention.query_key_value",
        output="attention.dense",
        up="mlp.dense_h_to_4h",
        down="mlp.dense_4h_to_h",
    ),
}


def block_paths(cfg: ModelConfig) -> BlockPaths:
    """Return the paths for a HookedTransformer of one of the families that sinklens loads."""
    architecture = str(cfg.original_architecture)
    return next((paths for name, paths in _PATHS.items() if architecture.startswith(name)), _GATED)


def hooked_linears(cfg: Any, layers_path: str | None = None) -> list[Linear]:
    """List a HookedTransformer's linear modules, from its config alone."""
    paths, sizes = block_paths(cfg), dict[str, int]()
    d_heads, d_kv_heads = (
        n * cfg.d_head for n in (cfg.n_heads, cfg.n_key_value_heads or cfg.n_heads)
    )
    for path, width in (
        (paths.query, d_heads),
        (paths.key, d_kv_heads),
        (paths.value, d_kv_heads),
        (paths.output, d_heads),
        (paths.gate, cfg.d_mlp),
        (paths.up, cfg.d_mlp),
        (paths.down, cfg.d_mlp),
    ):
        if path:
            sizes[path] = sizes.get(path, 0) + width * cfg.d_model
    return [
        Linear(f"{layers_path or paths.layers}.{layer}.{path}", layer, path, size)
        for layer in range(cfg.n_layers)
        for path, size in sizes.items()
    ]
