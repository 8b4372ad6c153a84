"""Finding which module of a transformers model gives each of TransformerLens's hooks.

Architectures name their modules as they please, so a module is known by what it does in a short
recorded run. For example, the MLP's output is the tensor that, added to attention's output, makes
up the layer's change of the residual. What cannot be found that way is listed in `cfg.lacks`.
"""

from itertools import product
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint
from transformers.pytorch_utils import Conv1D

from sinklens.errors import SinklensError
from sinklens.models.backend import ACT, PATTERN, RESID_POST, RESID_PRE, SCORES, Z
from sinklens.models.parts import Part
from sinklens.models.wrapped.attention import NAME, Mask
from sinklens.models.wrapped.model import (
    Anatomy,
    TransformersModel,
    WrappedConfig,
    layers_of,
    no_attention,
    twin,
)
from sinklens.models.wrapped.recording import Call, LayerRecord, record_layers

# The Python modules in which the classes of non-linearities are defined.
_ACTIVATION_MODULES = ("transformers.activations", "torch.nn.modules.activation")


@torch.no_grad()
def dissect(model: TransformersModel, tokens: Int[Tensor, "1 pos"]) -> None:
    """Fill in the model's `layers` and `hook_dict`, and what only a run can tell of its `cfg`."""
    cfg = model.cfg
    unhooked = twin(model.original, "eager" if model.has_own_attention else NAME, with_hooks=False)
    layers = unhooked.get_submodule(layers_of(unhooked))
    records = record_layers(unhooked, tokens, model.has_own_attention)

    _note_heads(cfg, [record.attention for record in records if record.attention])
    model.layers = [
        _anatomy_of(layer, record, cfg) for layer, record in zip(layers, records, strict=True)
    ]
    _find_shared_keys(model.layers, records)
    lenders = {layer.keys_from for layer in model.layers if layer.keys_from is not None}
    cfg.d_carried = sum(layer.d_embedding for layer in model.layers)
    cfg.d_carried += len(lenders) * 2 * cfg.n_key_value_heads * cfg.d_head
    cfg.patternless = tuple(index for index, layer in enumerate(model.layers) if not layer.attends)
    cfg.uncached = tuple(range(cfg.n_layers)) if model.has_own_attention else cfg.patternless

    runs_beside_attention = bool(model.layers[0].mlp) and not model.layers[0].is_sequential
    embedded = unhooked.get_input_embeddings()(tokens)
    residual_has_no_position = _equal(embedded, records[0].whole_layer.input)
    cfg.first_mlp_sees_attention = not (runs_beside_attention and residual_has_no_position)

    model.hook_dict = {name: HookPoint() for name in _hook_names(model)}
    for name, hook_point in model.hook_dict.items():
        hook_point.name = name
    cfg.unreached_matrices = _unreached_matrices(model, unhooked)
    cfg.lacks = _missing_parts(model)


def _note_heads(cfg: WrappedConfig, attentions: list[dict[str, Any]]) -> None:
    """Take the heads' number and size from the run, since configs do not all say them alike."""
    if not attentions:
        raise no_attention(cfg.model_name)
    head_counts = {attention["n_heads"] for attention in attentions}
    if len(head_counts) > 1:
        raise SinklensError(f"The layers of {cfg.model_name} differ in their number of heads.")
    cfg.n_heads = head_counts.pop()
    cfg.n_key_value_heads = max(attention["value"].shape[2] for attention in attentions)
    cfg.d_head = max(attention["value"].shape[3] for attention in attentions)
    cfg.learned_sinks = any(attention.get("sinks") is not None for attention in attentions)


def _anatomy_of(layer: nn.Module, record: LayerRecord, cfg: WrappedConfig) -> Anatomy:
    children = record.children()
    anatomy = Anatomy(
        mixer=record.attention.get("mixer") or _first_with_a_matrix(layer, children),
        attends=bool(record.attention),
        returns_tuple=record.returns_tuple,
        d_embedding=getattr(layer, "hidden_size_per_layer_input", None) or 0,
        linears=_plain_linears(layer, record),
    )
    if anatomy.attends:
        anatomy.n_kv_heads, anatomy.d_head = record.attention["value"].shape[2:]
        if isinstance(mask := record.attention.get("mask"), Mask):
            _find_window(anatomy, mask, cfg)
        else:
            anatomy.window = _window_in_buffer(layer)
        _find_projections(anatomy, layer, record, cfg)
    if summands := _find_summands(record, anatomy.mixer):
        attention_end, mlp_end = summands
        anatomy.points["hook_attn_out"] = attention_end, "output"
        anatomy.points["hook_mlp_out"] = mlp_end, "output"
        resid_mid = record.whole_layer.input + children[attention_end].output
        anatomy.is_sequential = any(_equal(resid_mid, call.input) for call in children.values())
        _find_mlp(anatomy, layer, record, mlp_end, cfg)
    return anatomy


def _first_with_a_matrix(layer: nn.Module, children: dict[str, Call]) -> str:
    """Name the mixer of a layer with no attention: the first child to run that is not a norm."""
    for name in children:
        if any(weight.ndim > 1 for weight in layer.get_submodule(name).parameters()):
            return name
    return ""


def _find_summands(record: LayerRecord, mixer: str) -> tuple[str, str] | None:
    """Name the two children whose outputs the layer adds to the residual, if it does just that.

    The first is the mixer, or a norm after it. The second is the MLP, or a norm after that.
    """
    children = record.children()
    resid_pre, resid_post = record.whole_layer
    outputs = {
        name: call.output
        for name, call in children.items()
        if call.output.shape == resid_post.shape
    }
    if mixer not in outputs:
        return None
    after_mixer = [name for name, call in children.items() if _equal(call.input, outputs[mixer])]
    attention_ends = [name for name in (mixer, *after_mixer) if name in outputs]
    mlp_ends = [name for name in outputs if name not in attention_ends]
    errors = {
        (first, second): (resid_pre + outputs[first] + outputs[second] - resid_post).norm().item()
        for first, second in product(attention_ends, mlp_ends)
    }
    best = min(errors, key=errors.__getitem__, default=None)
    rounding = 4 * torch.finfo(resid_post.dtype).eps * resid_post.norm()
    return best if best and errors[best] <= rounding else None


def _find_window(anatomy: Anatomy, mask: Mask, cfg: WrappedConfig) -> None:
    """Ask the mask's rule how many queries can see the first key. Fewer than all means a window."""
    positions = torch.arange(cfg.n_ctx, device=cfg.device)
    zero = positions[0]

    def sees(query: Tensor, key: Tensor) -> Tensor:
        return mask.rule(zero, zero, query, key)

    reach = int(sees(positions, zero).sum())
    if reach >= cfg.n_ctx:
        return
    # The first query that loses key 0 keeps key 1 if the window slides, but not if a chunk ends.
    if sees(zero + reach, zero + 1):
        anatomy.window = reach
    else:
        # Attention in chunks is plain attention within the first chunk.
        cfg.n_ctx = reach


def _window_in_buffer(layer: nn.Module) -> int | None:
    """Find the window of a layer that keeps its causal mask as a buffer, as GPT-Neo's do."""
    for buffer in layer.buffers():
        if buffer.dtype == torch.bool and buffer.ndim == 4:
            sees_first_key = buffer[0, 0, :, 0]
            if not sees_first_key.all():
                return int(sees_first_key.sum())
    return None


def _find_shared_keys(layers: list[Anatomy], records: list[LayerRecord]) -> None:
    """Note each layer that attended with the very tensor of keys that an earlier one made."""
    maker_of: dict[int, int] = {}
    for index, (layer, record) in enumerate(zip(layers, records, strict=True)):
        if "key" in record.attention:
            maker = maker_of.setdefault(record.attention["key"].data_ptr(), index)
            if maker != index:
                layer.keys_from = maker


def _find_projections(
    anatomy: Anatomy, layer: nn.Module, record: LayerRecord, cfg: WrappedConfig
) -> None:
    """Find W_O by its shape, W_V by the values that it gave, and W_Q and W_K by their names."""
    attention = record.attention
    for path, call in _linear_calls(layer, record, anatomy.mixer).items():
        d_in, d_out = call.input.shape[-1], call.output.shape[-1]
        if d_in == cfg.n_heads * anatomy.d_head and d_out == cfg.d_model:
            anatomy.output_projection = path
        # These come before any norm and rotation, as TransformerLens's hooks do.
        for letter, kind in (("q", "query"), ("k", "key")):
            is_named = path.rpartition(".")[2] == f"{letter}_proj"
            if is_named and kind in attention and call.output.numel() == attention[kind].numel():
                anatomy.points[f"attn.hook_{letter}"] = path, "output"
        if d_in == cfg.d_model and (rows := _rows_that_gave(attention["value"], call.output)):
            anatomy.value_projection, anatomy.value_rows = path, rows
    # Where Gemma 4 has no v_proj, k_proj gives the values too, so an edit there would reach both.
    mixer = layer.get_submodule(anatomy.mixer)
    if hasattr(mixer, "v_proj") and mixer.v_proj is None:
        anatomy.points.pop("attn.hook_k", None)


def _rows_that_gave(
    values: Float[Tensor, "1 pos kv_head d_value"], output: Float[Tensor, "..."]
) -> list[int] | None:
    """Find each dimension of the values among a linear module's outputs, or return None."""
    output_dimensions = output.flatten(0, -2).T.tolist()
    row_of = {tuple(over_tokens): row for row, over_tokens in enumerate(output_dimensions)}
    value_dimensions = [tuple(over_tokens) for over_tokens in values[0].flatten(1).T.tolist()]
    if all(dimension in row_of for dimension in value_dimensions):
        return [row_of[dimension] for dimension in value_dimensions]
    return None


def _find_mlp(
    anatomy: Anatomy, layer: nn.Module, record: LayerRecord, mlp_end: str, cfg: WrappedConfig
) -> None:
    """Find a dense MLP's hooks. `mlp_end` is the MLP, or the norm that follows it."""
    mlp = mlp_end
    if not _linear_calls(layer, record, mlp_end):
        mlp = _child_before(record, mlp_end) or mlp_end
    linears = _linear_calls(layer, record, mlp)
    has_experts = any("expert" in name for name, _ in layer.get_submodule(mlp).named_modules())
    # A plain MLP has two matrices, and a gated one has three.
    if len(linears) not in (2, 3) or has_experts:
        return
    *input_paths, output_path = linears
    cfg.d_mlp = anatomy.d_mlp = linears[output_path].input.shape[-1]
    steps = (_child_before(record, mlp), mlp, mlp_end)
    anatomy.mlp = list(dict.fromkeys(name for name in steps if name))
    anatomy.points["mlp.hook_post"] = output_path, "input"
    for path, call in record.within(mlp).items():
        if type(layer.get_submodule(path)).__module__ not in _ACTIVATION_MODULES:
            continue
        anatomy.points["mlp.hook_pre"] = path, "input"
        anatomy.points[ACT] = path, "output"
        ungated = [name for name in input_paths if not _equal(linears[name].output, call.input)]
        if len(input_paths) == 2 and len(ungated) == 1:
            anatomy.points["mlp.hook_pre_linear"] = ungated[0], "output"


def _child_before(record: LayerRecord, child: str) -> str | None:
    """Name the child of the layer whose output is this child's input, if there is one."""
    children = record.children()
    for name, call in children.items():
        if _equal(call.output, children[child].input):
            return name
    return None


def _linear_calls(layer: nn.Module, record: LayerRecord, child: str) -> dict[str, Call]:
    """Get the calls of the linear modules inside a child of the layer, in the order they ran."""
    return {
        path: call
        for path, call in record.within(child).items()
        if isinstance(layer.get_submodule(path), nn.Linear | Conv1D)
    }


def _plain_linears(layer: nn.Module, record: LayerRecord) -> list[str]:
    """List the linear modules that ran once, on one row for each token, and did no more."""
    n_tokens = record.whole_layer.input.shape[:2].numel()
    return [
        path
        for path, (call, *more) in record.calls.items()
        if type(layer.get_submodule(path)).__name__ in ("Linear", "Conv1D", "FalconLinear")
        and not more
        and call.input.shape[:-1].numel() == n_tokens
    ]


def _unreached_matrices(model: TransformersModel, unhooked: Any) -> tuple[str, ...]:
    reached = {module.name for module in model.linears()}
    return tuple(
        name
        for name, module in unhooked.named_modules()
        if getattr(getattr(module, "weight", None), "ndim", 0) >= 2
        and name not in reached
        and not isinstance(module, nn.Embedding)
        and module is not unhooked.get_output_embeddings()
        and "Norm" not in type(module).__name__
    )


def _has_experts(model: TransformersModel) -> bool:
    """Whether any weight is named for experts, or is a stack of matrices in a mixture's block."""
    return any(
        "expert" in name or ("moe" in name and weight.ndim == 3)
        for name, weight in model.original.named_parameters()
    )


def _equal(first: Float[Tensor, "..."], second: Float[Tensor, "..."]) -> bool:
    return first.shape == second.shape and torch.equal(first, second)


def _hook_names(model: TransformersModel) -> list[str]:
    """List the full names of the hooks that a user can read or change."""
    full_names = ["hook_embed"]
    for index, layer in enumerate(model.layers):
        names = [RESID_PRE, "attn.hook_v", SCORES, PATTERN, Z, *layer.points, RESID_POST]
        if not model.has_own_attention:
            names += ["attn.hook_rot_q", "attn.hook_rot_k"]
        if layer.is_sequential:
            names.append("hook_resid_mid")
        # ACT is sinklens's own name, and no hook of TransformerLens.
        full_names += [f"blocks.{index}.{name}" for name in names if name != ACT]
    return full_names


def _missing_parts(model: TransformersModel) -> dict[str, str]:
    """Give the reason for each `Part` that the model lacks. Loading tries the key masks itself."""
    layers = model.layers
    attending = [layer for layer in layers if layer.attends]
    reasons = {}
    if any(ACT not in layer.points for layer in layers):
        reasons[Part.MLP] = "not every layer has a plain MLP"
    elif len({layer.d_mlp for layer in layers}) > 1:
        reasons[Part.MLP] = "its MLPs differ in width"
    if any("hook_mlp_out" not in layer.points for layer in layers):
        reasons[Part.MLP_OUTPUTS] = "its layers are no plain sum of attention's output and an MLP's"
    if model.has_own_attention:
        reasons[Part.KEYS] = "its attention does not show its keys"
    if any("attn.hook_k" not in layer.points for layer in attending):
        reasons[Part.UNROTATED_KEYS] = "its keys are seen only after their rotation"
    if len({layer.n_kv_heads for layer in attending}) > 1:
        reasons[Part.KV_HEADS] = "its layers differ in their number of KV heads"
    if model.has_own_attention:
        reasons[Part.KV_CACHE] = "its attention does not show its keys"
    elif any(layer.keys_from is not None for layer in layers):
        reasons[Part.KV_CACHE] = "some of its layers reuse an earlier layer's cache"
    elif getattr(model.original.config, "kv_lora_rank", None):
        reasons[Part.KV_CACHE] = "its heads share one latent cache, so no head has its own to trim"
    elif len({layer.d_head for layer in attending}) > 1:
        reasons[Part.KV_CACHE] = "its layers differ in the size of their heads"
    if _has_experts(model):
        reasons[Part.LINEARS] = "it is a mixture of experts, whose experts sinklens cannot round"
    if not all(layer.output_projection for layer in attending):
        reasons[Part.OUTPUT_WEIGHTS] = "its heads have no plain W_O"
    if not layers[0].mlp:
        reasons[Part.CIRCUITS] = "it has no plain first MLP to read tokens through"
    elif len(attending) < len(layers):
        reasons[Part.CIRCUITS] = "some of its layers have no heads"
    elif not all(layer.value_projection and layer.output_projection for layer in layers):
        reasons[Part.CIRCUITS] = "its heads have no plain W_V and W_O"
    # Plain strings, since users print this.
    return {part.value: reason for part, reason in reasons.items()}
