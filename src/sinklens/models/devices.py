"""Choosing a device and a dtype, and keeping the arithmetic as precise as that dtype."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from sinklens.errors import SinklensError, SinklensWarning, check_choice
from sinklens.models.config import ModelConfig

_DTYPES = ("float32", "float64", "bfloat16", "float16")
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_NEED_FLOAT32 = {
    "GPTNeoX": "Pythia's attention scores reach 1e5",
    "Qwen": "Qwen's keys have very large entries, most of all in its first layer",
}


def choose_device(device: str | torch.device | None) -> torch.device:
    """Check that the device works. None stands for a CUDA GPU if there is one, else the CPU."""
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


def check_precision(cfg: ModelConfig) -> None:
    """Warn if the model is of a family that half precision is known to spoil."""
    for family, why in _NEED_FLOAT32.items():
        if str(cfg.original_architecture).startswith(family) and cfg.dtype.itemsize < 4:
            message = f"{why}, so half precision gives wrong patterns or NaN. Use float32."
            warnings.warn(message, SinklensWarning, stacklevel=1)


@contextmanager
def full_precision() -> Iterator[None]:
    """Keep float32 products in float32. TF32 would leave them 10 bits, and autocast 7."""
    # torch has one global switch and a newer one for each operation. Both are set and restored.
    switches_before: dict[Any, str] = {}
    for library, operation in (("cuda", "matmul"), ("mkldnn", "matmul"), ("cudnn", "conv")):
        switch: Any = getattr(getattr(torch.backends, library), operation, None)
        if precision := getattr(switch, "fp32_precision", None):
            switches_before[switch] = precision
    global_before = "highest"
    # torch refuses to read the global switch once the others disagree with it.
    with suppress(RuntimeError):
        global_before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    for switch in switches_before:
        switch.fp32_precision = "ieee"
    try:
        with ExitStack() as stack:
            for device_type in _AUTOCAST_DEVICES:
                if torch.is_autocast_enabled(device_type):
                    stack.enter_context(torch.autocast(device_type, enabled=False))
            yield
    finally:
        torch.set_float32_matmul_precision(global_before)
        for switch, precision in switches_before.items():
            switch.fp32_precision = precision


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def at_least_single(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Widen half precision to float32, as is done before any statistic is taken."""
    return values if values.itemsize >= 4 else values.float()


def double(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Widen to float64. Apple's MPS has no such dtype, so its tensors move to the CPU."""
    return (values.cpu() if values.is_mps else values).double()
