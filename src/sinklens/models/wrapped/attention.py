"""Two ways into a transformers layer's attention.

Most layers call an attention function that their config chooses by name. The one registered here
passes their queries, keys and values to the handler that `handing_to` has set. Older layers, such
as GPT-J's, compute attention in their own code, so `Intercepting` watches for their softmax.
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
    """What a layer is given in place of its attention mask, so that no mask is ever built.

    Its rule takes a batch index, a head, a query and a key, and says whether the key is seen.
    """

    rule: Callable[..., Tensor]

    def __getitem__(self, _: Any) -> "Mask":
        """Gemma 4 cuts its masks down to the queries whose logits are wanted, which here is all."""
        return self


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
    by_position = (vectors.transpose(1, 2) for vectors in (query, key, value))
    return _handler.get()(*by_position, attention_mask, options).contiguous(), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, lambda **given: Mask(given["mask_function"]))


@contextmanager
def handing_to(handler: Callable[..., Tensor]) -> Iterator[None]:
    """Let `handler` compute the attention of every layer that runs within this context.

    It gets the query, key and value as [batch, pos, head, d_head], the `Mask`, and a dict with the
    layer's `scale`, `soft_cap` and `sinks`. It returns `z`, laid out like the query.
    """
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


class Intercepting(TorchFunctionMode):
    """A context that catches a layer's attention as torch computes it, for `visit` to read or edit.

    A softmax over n_tokens by n_tokens entries is taken for the attention pattern, and the next
    product with such a matrix for the sum of the values. `visit` gets the name "scores", "pattern",
    "values" or "z" with that activation as [batch, head, pos, ...], and returns the one to use.
    """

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

    def _through(self, name: str, activation: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
        # Some layers fold the batch and the heads into one axis.
        by_head = activation.reshape(self.batch, -1, *activation.shape[-2:])
        return self.visit(name, by_head).reshape(activation.shape)
