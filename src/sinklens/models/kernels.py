"""Faster float32 matrix products on the CPU.

torch sends them to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which torch also
ships, uses it there and is about twice as fast. On Intel's it gains nothing.
`torch.backends.mkldnn.enabled = False` opts out.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Below this many weights, preparing a kernel costs more than it saves.
_MIN_WEIGHTS = 2**15


def fast_kernels() -> AbstractContextManager[Any]:
    """Within this context, `F.linear` and `torch.addmm` run on oneDNN where that helps."""
    usable = (
        torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and not _is_intel()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )
    return _OneDnnLinear() if usable else nullcontext()


@cache
def _is_intel() -> bool:
    described = hasattr(torch.cpu, "get_capabilities")
    return described and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and not kwargs and _suits(*args):
            return _linear(*args)
        if func is torch.addmm and not kwargs and _suits(args[1], args[2].T, args[0]):
            return _linear(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))


def _suits(
    inputs: Float[Tensor, "..."],
    weight: Float[Tensor, "..."],
    bias: Float[Tensor, "..."] | None = None,
) -> bool:
    return (
        not torch.is_grad_enabled()
        and inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and inputs.ndim >= weight.ndim == 2
        and inputs.numel() > 0
        and weight.numel() >= _MIN_WEIGHTS
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
    )


def _linear(
    inputs: Float[Tensor, "*batch d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, " d_out"] | None = None,
) -> Float[Tensor, "*batch d_out"]:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
