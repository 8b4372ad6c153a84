"""Choosing a device and a precision."""

import warnings
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from sinklens.errors import SinklensError, SinklensWarning, check_choice

_DTYPES = ("float32", "float64", "bfloat16", "float16")


def choose_device(device: str | torch.device | None) -> torch.device:
    # Apple's MPS has to be asked for: TransformerLens warns that it can give wrong results.
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SinklensError(
            f"The device {str(device)!r} is not available here. Use 'cpu', or leave the device out "
            "to take a GPU when there is one."
        ) from error
    return probe.device


def choose_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = dtype_name(dtype)
    check_choice("dtype", name, _DTYPES)
    return getattr(torch, name)


def check_precision(cfg: Any) -> None:
    if cfg.original_architecture == "GPTNeoXForCausalLM" and cfg.dtype.itemsize < 4:
        warnings.warn(
            "Pythia's attention scores reach 1e5, so half precision gives wrong patterns or NaN. "
            "Use float32.",
            SinklensWarning,
            stacklevel=1,
        )


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def at_least_single(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Half-precision activations are widened before any statistic is taken of them."""
    return values if values.itemsize >= 4 else values.float()


def double(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    return (values.cpu() if values.is_mps else values).double()
