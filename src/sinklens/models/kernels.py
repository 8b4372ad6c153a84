"""What torch is slow at on a CPU, done another way: matrix products, a GELU, and sorting."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Below this many weights, preparing a kernel costs more than it saves.
_FEWEST_WEIGHTS = 2**15
_GELU_SLOPE = torch.tensor(2 * math.sqrt(2 / math.pi), dtype=torch.float32, device="cpu")
_weights_are_constant: ContextVar[bool] = ContextVar("constant weights", default=False)


def linear(
    inputs: Float[Tensor, "*batch d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, " d_out"] | None = None,
) -> Float[Tensor, "*batch d_out"]:
    """Compute `F.linear`, with oneDNN where that is faster.

    torch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN,
    which torch also ships, uses it and is twice as fast there.
    """
    if (
        inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and weight.numel() >= _FEWEST_WEIGHTS
        and inputs.ndim >= 2
        and inputs.numel()
        and _wants_onednn()
        # oneDNN asks for writable memory, which would copy a tied unembedding.
        and not torch._C._is_cow_tensor(weight)  # type: ignore[attr-defined]
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and (bias is None or bias.is_contiguous())
    ):
        if not torch.is_grad_enabled():
            return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        if _weights_are_constant.get():
            return _LinearOfInputs.apply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


@contextmanager
def constant_weights() -> Iterator[None]:
    """Promise that no gradient by a weight is wanted, so that `linear` can be fast in a graph."""
    token = _weights_are_constant.set(True)
    try:
        yield
    finally:
        _weights_are_constant.reset(token)


class _LinearOfInputs(torch.autograd.Function):
    """`linear` with the gradient by its inputs, which oneDNN's kernel does not have."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *by_output: Tensor) -> tuple[Tensor, None, None]:
        return linear(by_output[0].contiguous(), context.weight.T), None, None


def fast_products() -> AbstractContextManager[Any]:
    """Return a context in which other libraries' `F.linear` and `torch.addmm` use `linear`."""
    return _ThroughLinear() if _wants_onednn() else nullcontext()


class _ThroughLinear(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and not kwargs and args[1].ndim == 2:
            return linear(*args)
        if func is torch.addmm and not kwargs and args[0].shape == args[2].shape[1:]:
            bias, inputs, weight = args
            return linear(inputs, weight.T, bias)
        return func(*args, **(kwargs or {}))


def _wants_onednn() -> bool:
    return bool(torch.backends.mkldnn.enabled) and _onednn_is_faster()


@cache
def _onednn_is_faster() -> bool:
    processor: Any = getattr(torch.cpu, "get_capabilities", dict)()
    return (
        torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "Intel" not in processor.get("cpu_name", "")
    )


def tanh_gelu(inputs: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Compute GPT-2's GELU, with sigmoid(2u) in place of the equal and slower (1 + tanh u) / 2."""
    if not inputs.is_cpu or inputs.dtype != torch.float32 or inputs.requires_grad:
        return F.gelu(inputs, approximate="tanh")
    slope = torch.addcmul(_GELU_SLOPE, inputs, inputs, value=0.044715 * _GELU_SLOPE.item())
    return slope.mul_(inputs).sigmoid_().mul_(inputs)


def sorted_rows(values: Float[Tensor, "row entry"]) -> Float[Tensor, "row entry"]:
    """Sort each row in rising order, on its own device. On a CPU, NumPy is much faster at it."""
    if values.is_cpu:
        return torch.from_numpy(np.sort(values.numpy()))
    return values.sort().values


def largest_and_median(
    values: Float[Tensor, " entry"], n_largest: int
) -> tuple[Int[Tensor, " rank"], float]:
    """Return the indices of the largest values, largest first, and the upper median of all."""
    middle = len(values) // 2
    if not values.is_cpu:
        return values.topk(n_largest).indices, float(values.kthvalue(middle + 1).values)
    # NumPy is many times faster than torch at both on a CPU.
    array = values.numpy()
    largest = array.argmax(0, keepdims=True) if n_largest == 1 else array.argpartition(-n_largest)
    largest = largest[-n_largest:]
    in_order = largest[np.argsort(-array[largest])]
    return torch.from_numpy(in_order), float(np.partition(array, middle)[middle])
