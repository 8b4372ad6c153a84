"""Whether float16 overflows, where, and with how much room.

transformers' own code runs with eager attention, whichever back end the model has. A float32 pass
gives the true size of every step's result. A float16 pass says which of those results the code
holds in float16, and gives the verdict. Each pass holds one block's copy of the weights at a time.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from math import inf, isfinite, nan
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr
from accelerate import init_empty_weights
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from sinklens.errors import SinklensError
from sinklens.models.checkpoints.checkpoint import Checkpoint
from sinklens.models.checkpoints.names import short_name
from sinklens.models.hooked.reading import read_module
from sinklens.models.hooked.streaming import inner_modules, release, reserve, store_of
from sinklens.models.hooks import user_hooks
from sinklens.models.memory import Need, block_bytes, call_bytes, vocabulary_bytes
from sinklens.models.model import Model, checkpoint_behind, read_weights
from sinklens.models.wrapped.model import (
    TransformersModel,
    embedding_and_head_names,
    layers_of,
    twin,
)
from sinklens.prompts.pairs import Pair
from sinklens.results.builder import ResultBuilder
from sinklens.results.variables import Variable

VARIABLES = [
    Variable("float16_peak", "tensor", "largest size that it would have to hold in float16"),
    Variable("float16_layer", "tensor", "its layer, or -1 outside the blocks", -1),
]
LARGEST = torch.finfo(torch.float16).max

_SCORES, _INTERMEDIATE = "attention scores", "intermediate values"
_PRODUCTS = {"linear", "addmm", "matmul", "__matmul__", "bmm", "baddbmm", "einsum"}
# These make no new values.
_REARRANGING = {"view", "reshape", "transpose", "permute", "contiguous", "expand", "flatten"}
_REARRANGING |= {"squeeze", "unsqueeze", "cat", "stack", "dropout", "__getitem__", "__get__"}
# transformers masks with the lowest finite number, or with -inf.
_MASKED_BELOW = torch.finfo(torch.float32).min / 2

ReadWeight = Callable[[str], Tensor]
StepKey = tuple[str, str, int]
"""A step's module, its torch function, and how many calls of that the module has made before."""


def float16_peaks(model: Model, windows: Sequence[Pair]) -> xr.Dataset:
    """Find the peak of each tensor that transformers holds in float16, and whether any overflows.

    The peaks are over all windows. The verdict and the change of loss are those of a float16 pass
    on the window with the highest peak.
    """
    ids = [torch.tensor([window.plain_ids], device=model.cfg.device) for window in windows]
    try:
        network, read = _network_of(model, ids[0].shape[1])
        exact = [_run(network, read, tokens, torch.float32) for tokens in ids]
        if not all(isfinite(run.loss) for run in exact):
            raise SinklensError("Even in float32, the logits are not finite.")
        # A few tokens show which steps are in float16, and so which window has the highest peak.
        held = _run(network, read, ids[0][:, :4], torch.float16).float16_steps()
        highest = int(np.argmax([max(map(run.peak, held)) for run in exact]))
        real = _run(network, read, ids[highest], torch.float16)
    except (SinklensError, torch.OutOfMemoryError) as error:
        return _dataset({}, {}, "not run", note=f"Float16 was not tried. {error}")

    peaks: dict[str, float] = {}
    overflowed = []
    for key, step in real.float16_steps().items():
        if peak := max(run.peak(key) for run in exact):
            peaks[step.label] = max(peak, peaks.get(step.label, 0))
        has_mask = key in exact[highest].steps and exact[highest].steps[key].has_mask
        if not step.highest < inf or (step.lowest == -inf and not has_mask):
            overflowed.append(step.label)
    blocks = f"{layers_of(network)}."
    layers = {label: _layer_of(label, blocks) for label in peaks}
    too_large = [label for label, peak in peaks.items() if peak > LARGEST]
    only_scores = bool(too_large) and all(label.endswith(_SCORES) for label in too_large)

    if not isfinite(real.loss):
        note = ""
        if only_scores:
            note = (
                "Only eager attention's scores are too large. Fused attention kernels keep those "
                "in float32."
            )
        return _dataset(peaks, layers, "overflows", next(iter(overflowed), ""), note=note)
    loss_change = real.loss - exact[highest].loss
    # A score of -inf only takes a key out of the softmax. A norm's infinite squares erase a token.
    if harmful := [label for label in overflowed if not label.endswith(_SCORES)]:
        note = "The logits stay finite, so nothing would warn of the overflow."
        return _dataset(peaks, layers, "overflows", harmful[0], loss_change, note)
    note = ""
    if too_large:
        note = f"In float32, {too_large[0]} passes {LARGEST:,.0f}, yet the float16 pass is finite."
    return _dataset(peaks, layers, "finite", "", loss_change, note)


def _layer_of(label: str, blocks: str) -> int:
    if not label.startswith(blocks):
        return -1
    return int(label.removeprefix(blocks).partition(":")[0].partition(".")[0])


def _dataset(
    peaks: dict[str, float],
    layers: dict[str, int],
    verdict: str,
    overflow: str = "",
    loss_change: float = nan,
    note: str = "",
) -> xr.Dataset:
    result = ResultBuilder(VARIABLES, tensor=list(peaks))
    result.put("float16_peak", list(peaks.values()))
    result.put("float16_layer", list(layers.values()))
    attrs: dict[str, str | float] = {
        "float16_pass": verdict,
        "float16_overflow": overflow,
        "float16_loss_change": loss_change,
        "float16_note": note,
    }
    return result.dataset(attrs).assign_coords(tensor=np.array(list(peaks), str))


def _network_of(model: Model, n_tokens: int) -> tuple[Any, ReadWeight]:
    """Return transformers' modules, which may be changed, and a reader of their weights by name."""
    if isinstance(model, TransformersModel):
        network = twin(model.original)
        return network, dict(network.named_parameters(remove_duplicate=False)).__getitem__
    checkpoint = _faithful_checkpoint(model)
    cfg = model.cfg
    # The largest module's weights are held in both types, and so are the logits.
    copy_bytes = max(block_bytes(cfg), vocabulary_bytes(cfg)) * 4 // cfg.dtype.itemsize
    working = copy_bytes + call_bytes(cfg, n_tokens, n_tokens) + 3 * 4 * n_tokens * cfg.d_vocab
    reserve(model, Need("A float16 pass", cfg, working, n_blocks=1, unembeds=True))
    release(model)
    with init_empty_weights(include_buffers=False):
        network = AutoModelForCausalLM.from_config(
            deepcopy(checkpoint.whole_config), attn_implementation="eager", dtype=torch.float32
        )
    for module in network.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(cfg.device))
    _, head = embedding_and_head_names(network)

    def read(name: str) -> Tensor:
        return checkpoint.tensors.read(checkpoint.unembedding if name == head else short_name(name))

    return network.eval(), read


def _faithful_checkpoint(model: Model) -> Checkpoint:
    """Return a HookedTransformer's checkpoint, or refuse if that is no longer the same model."""
    fix = "Pass a transformers model to sinklens.wrap_model, or a checkpoint to load_model."
    checkpoint = checkpoint_behind(model)
    if checkpoint is None:
        raise SinklensError(
            f"That takes transformers' code, and this HookedTransformer has no checkpoint. {fix}"
        )
    if hooked := user_hooks(model):
        raise SinklensError(
            f"That takes transformers' code, where the hook on {hooked[0]} would not act. {fix}"
        )
    # A model that streams refuses edits itself.
    if store_of(model) is None:
        for name in ("embed", *inner_modules(model), "unembed"):
            weights, stored = read_weights(model, name), read_module(checkpoint, name)
            shared = weights.keys() & stored.keys()
            if not all(weights[key].equal(stored[key].to(weights[key])) for key in shared):
                raise SinklensError(
                    f"That takes the checkpoint's weights, and those of {name} were edited. {fix}"
                )
    return checkpoint


@dataclass
class _Step:
    """The result of one call of a torch function. `lowest` leaves out float32's mask constants."""

    module: str
    role: str
    is_product: bool
    is_float16: bool
    n_entries: int
    lowest: float
    highest: float
    has_mask: bool

    @property
    def label(self) -> str:
        return f"{self.module}: {self.role}"


class _Run(TorchFunctionMode):
    """One pass: the range of every step's result in the order that they ran, and the loss."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: dict[StepKey, _Step] = {}
        self.loss = nan
        self.is_paused = False
        self._modules: list[str] = []
        self._n_calls: Counter[tuple[str, str]] = Counter()

    def float16_steps(self) -> dict[StepKey, _Step]:
        return {key: step for key, step in self.steps.items() if step.is_float16}

    def peak(self, key: StepKey) -> float:
        step = self.steps.get(key)
        return max(step.highest, -step.lowest) if step else 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _PRODUCTS and any(map(_is_cpu_float16, args)):
            # Float16 kernels also sum in float32 and round the result, but most CPUs' are slow.
            widened = [arg.float() if _is_cpu_float16(arg) else arg for arg in args]
            kwargs = {
                key: arg.float() if _is_cpu_float16(arg) else arg for key, arg in kwargs.items()
            }
            output = func(*widened, **kwargs).half()
        else:
            output = func(*args, **kwargs)
        is_new = isinstance(output, Tensor) and output.is_floating_point() and output.numel()
        if is_new and self._modules and not self.is_paused and name not in _REARRANGING:
            self._note(name, output)
        return output

    def _note(self, function: str, output: Float[Tensor, "..."]) -> None:
        module = self._modules[-1]
        if function == "softmax" and output.ndim > 2:
            self._name_scores(module)
        lowest, highest = map(float, output.aminmax())
        has_mask = output.dtype != torch.float16 and lowest < _MASKED_BELOW
        if has_mask:
            lowest, highest = map(float, output.masked_fill(output < _MASKED_BELOW, 0).aminmax())
        is_square = function in ("pow", "__pow__", "square") and "norm" in module.lower()
        self.steps[module, function, self._n_calls[module, function]] = _Step(
            module,
            role="squares" if is_square else _INTERMEDIATE,
            is_product=function in _PRODUCTS,
            is_float16=output.dtype == torch.float16,
            n_entries=output.numel(),
            lowest=lowest,
            highest=highest,
            has_mask=has_mask,
        )
        self._n_calls[module, function] += 1

    def _name_scores(self, module: str) -> None:
        """Name the steps from the product of queries and keys up to the softmax."""
        for step in reversed(self.steps.values()):
            if step.module != module:
                return
            step.role = _SCORES
            if step.is_product:
                return

    def _last_unnamed(self) -> _Step | None:
        """Return the latest step, if it is the running module's own and has no role yet."""
        step = next(reversed(self.steps.values()), None)
        if step and [step.module] == self._modules[-1:] and step.role == _INTERMEDIATE:
            return step
        return None

    def enter(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        step = self._last_unnamed()
        is_linear = isinstance(module, nn.Linear | Conv1D)
        if step and is_linear and args and step.n_entries == args[0].numel():
            step.module, step.role = name, "input"
        self._modules.append(name)

    def leave(self, name: str, module: nn.Module, *_: Any) -> None:
        if step := self._last_unnamed():
            step.role = "output"
        self._modules.pop()
        if type(module).__module__ == "transformers.activations":
            # The cube inside GPT-2's GELU overflows harmlessly, since the tanh of infinity is 1.
            for step in reversed(self.steps.values()):
                if step.module != name:
                    break
                step.is_float16 &= step.role == "output"


def _is_cpu_float16(argument: object) -> bool:
    return isinstance(argument, Tensor) and argument.dtype == torch.float16 and argument.is_cpu


@torch.no_grad()
def _run(network: Any, read: ReadWeight, ids: Int[Tensor, "1 pos"], dtype: torch.dtype) -> _Run:
    """Run one window, with each block's weights in this type for as long as the block runs."""
    run, blocks = _Run(), layers_of(network)
    kept_exact = {
        *(getattr(network, "_keep_in_fp32_modules", None) or ()),
        *(getattr(network, "_keep_in_fp32_modules_strict", None) or ()),
    }

    def put_weights(path: str, are_real: bool, holder: nn.Module, *_: Any) -> None:
        run.is_paused = True
        is_block = path.rpartition(".")[0] == blocks
        for prefix, module in holder.named_modules(prefix=path) if is_block else [(path, holder)]:
            own_dtype = torch.float32 if kept_exact & set(prefix.split(".")) else dtype
            # A new dict, since a twin shares this one with the user's model.
            weights: dict[str, Any] = dict(module._parameters)
            for name, weight in module._parameters.items():
                if weight is None or not weight.is_floating_point():
                    continue
                if are_real:
                    weights[name] = read(f"{prefix}.{name}".lstrip(".")).to(own_dtype)
                else:
                    # It takes no memory, and tells the model's code the right type and device.
                    stand_in = torch.full((), nan, dtype=own_dtype, device=ids.device)
                    weights[name] = stand_in.expand(weight.shape)
            module._parameters = weights
        run.is_paused = False

    with ExitStack() as hooks:
        for path, module in network.named_modules():
            name = path or type(network).__name__
            hooks.enter_context(module.register_forward_pre_hook(partial(run.enter, name)))
            hooks.enter_context(module.register_forward_hook(partial(run.leave, name)))
            if path.rpartition(".")[0] == blocks or not path.startswith(f"{blocks}."):
                put_weights(path, False, module)
                hold, drop = partial(put_weights, path, True), partial(put_weights, path, False)
                hooks.enter_context(module.register_forward_pre_hook(hold))
                hooks.enter_context(module.register_forward_hook(drop))
        with run:
            logits = network(input_ids=ids, use_cache=False).logits[0].float()
    if logits.isfinite().all():
        run.loss = float(F.cross_entropy(logits[:-1], ids[0, 1:]))
    return run
