"""Two ways into a transformers layer's attention.

Most layers hand their queries, keys and values to a function that is chosen by name, and ours
passes them on. Older ones compute attention in place, so their softmax is intercepted.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "sinklens"
_SOFTMAX = (F.softmax, torch.softmax, Tensor.softmax)
_PRODUCTS = (torch.matmul, torch.bmm, Tensor.matmul, Tensor.bmm, Tensor.__matmul__)
_handler: ContextVar[Callable[..., Tensor]] = ContextVar("handler")


@dataclass(frozen=True)
class Mask:
    """Stands in for a mask: its rule, from a batch, head, query and key to whether it is seen."""

    rule: Callable[..., Tensor]


def _attention(
    module: Any,
    query: Float[Tensor, "batch head pos d_head"],
    key: Float[Tensor, "batch kv_head pos d_head"],
    value: Float[Tensor, "batch kv_head pos d_value"],
    attention_mask: Any = None,
    **given: Any,
) -> tuple[Float[Tensor, "batch pos head d_value"], None]:
    options = {
        "scale": float(given.get("scaling") or query.shape[-1] ** -0.5),
        "soft_cap": given.get("softcap"),
        "sinks": given.get("s_aux"),
    }
    heads = (each.transpose(1, 2) for each in (query, key, value))
    return _handler.get()(*heads, attention_mask, options).contiguous(), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, lambda **given: Mask(given["mask_function"]))


@contextmanager
def handing_to(handler: Callable[..., Tensor]) -> Iterator[None]:
    """`handler` gets query, key and value as [batch, pos, head, d_head], the mask and options."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


class Intercepting(TorchFunctionMode):
    """Passes "scores", "pattern", "values" and "z" through `visit`, each as [batch, head, ...]."""

    def __init__(self, batch: int, n_tokens: int, visit: Callable[[str, Tensor], Tensor]) -> None:
        super().__init__()
        self.batch, self.square, self.visit = batch, (n_tokens, n_tokens), visit
        self.has_pattern = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _SOFTMAX and args[0].ndim > 2 and args[0].shape[-2:] == self.square:
            # transformers masks with the lowest finite number.
            scores = args[0].masked_fill(args[0] < torch.finfo(args[0].dtype).min / 2, -torch.inf)
            pattern = func(self._through("scores", scores), *args[1:], **kwargs)
            pattern = self._through("pattern", pattern)
            self.has_pattern = True
            return pattern
        if func in _PRODUCTS and self.has_pattern and args[0].shape[-2:] == self.square:
            self.has_pattern = False
            return self._through("z", func(args[0], self._through("values", args[1])))
        return func(*args, **kwargs)

    def _through(self, name: str, own: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
        by_head = own.reshape(self.batch, -1, *own.shape[-2:])
        return self.visit(name, by_head).reshape(own.shape)
