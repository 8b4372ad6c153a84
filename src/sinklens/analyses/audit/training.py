"""A few numbers on a model's sinks, cheap enough to take again and again while it trains.

They come from one forward pass of the model's own code, on a `twin`, so nothing of the model that
is being trained is touched. The engine is not used, since it first dissects and verifies a model.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel, TrainerCallback
from transformers.trainer_callback import CallbackHandler

from sinklens.analyses.base.sink_rules import SINK_SCORE, largest_entries, share_with_sink
from sinklens.errors import SinklensError, warn
from sinklens.models.devices import at_least_single, full_precision
from sinklens.models.wrapped.model import TransformersModel, layers_of, no_attention, twin
from sinklens.models.wrapped.recording import first_tensor
from sinklens.models.wrapped.wrappers import plain_attention, unwrap

# In a shorter sequence, a head that attends evenly has a sink's score on the first token.
_FEWEST_TOKENS = 10
_LIBRARIES = ("torch.", "transformers.", "peft.")
_SOFTMAX = (F.softmax, torch.softmax, Tensor.softmax)


def sink_metrics(model: Any, input_ids: Any, attention_mask: Any = None) -> dict[str, float]:
    """Measure a transformers model's sinks and massive activations, and leave it as it was.

    The model may be compiled, wrapped in DDP or peft, and in the middle of training. It is measured
    in eval mode and in its weights' own precision, whatever autocast is on.

    Args:
        model: A causal transformers model.
        input_ids: One sequence of token ids or several, or all that a tokenizer returned.
        attention_mask: 0 for padding, which is left out. Without it, the config's `pad_token_id`
            is padding at either end of a sequence, unless that token is also the BOS or the EOS.

    Returns:
        sink_rate: The share of heads whose mean attention on a sequence's first token is above
            0.3, averaged over the sequences (Gu et al. 2024).
        first_token_attention: That attention, averaged over heads and sequences.
        peak_activation: The size of the largest entry of any block's output.
        peak_to_median: That over the median size of an entry of the same block's output.
        kurtosis: That of a block's entries, averaged over blocks. A normal distribution has 3.

        All are NaN if any activation is not finite.
    """
    original = unwrap(model.original if isinstance(model, TransformersModel) else model)
    if not isinstance(original, PreTrainedModel):
        raise SinklensError(
            f"sink_metrics takes a transformers model, and got a {type(original).__name__}. Pass "
            "what AutoModelForCausalLM makes, or load_model with backend='transformers'."
        )
    network = twin(original, merges_adapters=False)
    sequences = _without_padding(input_ids, attention_mask, network.config.get_text_config())
    _check_fit(sequences, network)
    device = network.get_input_embeddings().weight.device
    accelerators = [] if device.type == "cpu" else [device]
    with (
        torch.no_grad(),
        full_precision(),
        torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"),
        # A compiled function within the model would be compiled again for these shapes.
        torch.compiler.set_stance("force_eager"),
    ):
        return _Probe(network, sequences, device).measure()


class SinkCallback(TrainerCallback):
    """Adds `sink_metrics` to each training loss that a `Trainer` logs, as `sinks/sink_rate` etc.

    Args:
        input_ids, attention_mask: The text to measure on at every step, as for `sink_metrics`.
    """

    def __init__(self, input_ids: Any, attention_mask: Any = None) -> None:
        self.input_ids, self.attention_mask = input_ids, attention_mask

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        # What cannot be measured is refused now, and not hours into the training.
        sink_metrics(model, self.input_ids, self.attention_mask)
        # The Trainer calls TensorBoard and the other reporters before a user's callbacks, and
        # gives a callback no way to reach them. So this one finds its caller, and moves up front.
        frame = inspect.currentframe()
        while frame and not isinstance(frame.f_locals.get("self"), CallbackHandler):
            frame = frame.f_back
        if frame:
            handler = frame.f_locals["self"]
            # A new list, since the handler is going through the old one.
            handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)

    def on_log(
        self, args: Any, state: Any, control: Any, model: Any, logs: dict[str, float], **_: Any
    ) -> None:
        if "loss" not in logs:
            return
        # Every rank measures its own copy, so none waits for another. Only the first reports.
        metrics = sink_metrics(model, self.input_ids, self.attention_mask)
        named = {f"sinks/{name}": value for name, value in metrics.items()}
        logs.update(named)
        # The Trainer has already copied the logs into its history.
        state.log_history[-1].update(named)


def _without_padding(
    input_ids: Any, attention_mask: Any, config: Any
) -> list[Int[Tensor, " _pos"]]:
    """Return the real tokens of each sequence."""
    if isinstance(input_ids, Mapping):
        if attention_mask is None:
            attention_mask = input_ids.get("attention_mask")
        input_ids = input_ids.get("input_ids")
    rows = _rows_of(input_ids, "input_ids")
    if any(row.is_floating_point() and len(row) for row in rows):
        raise SinklensError("input_ids must be whole numbers, as a tokenizer gives them.")
    if attention_mask is None:
        return [_strip_padding(row.long(), config) for row in rows]
    masks = _rows_of(attention_mask, "attention_mask")
    if list(map(len, masks)) != list(map(len, rows)) or not {*torch.cat(masks).tolist()} <= {0, 1}:
        raise SinklensError("attention_mask must hold a 1 or a 0 for each entry of input_ids.")
    return [row.long()[mask.bool()] for row, mask in zip(rows, masks, strict=True)]


def _rows_of(values: Any, name: str) -> list[Tensor]:
    """Read one sequence of numbers, or several that may differ in length."""
    with suppress(TypeError, ValueError, IndexError, RuntimeError):
        is_single = torch.as_tensor(values[0]).ndim == 0
        rows = [torch.as_tensor(row).cpu() for row in ([values] if is_single else values)]
        if all(row.ndim == 1 for row in rows):
            return rows
    raise SinklensError(
        f"{name} must be one sequence of numbers or several, as a tokenizer gives them."
    )


def _strip_padding(row: Int[Tensor, " pos"], config: Any) -> Int[Tensor, " real"]:
    """Take the padding off both ends of a sequence that came with no mask."""
    delimiters: set[int | None] = set()
    for name in ("bos_token_id", "eos_token_id"):
        token = getattr(config, name, None)
        delimiters.update(token if isinstance(token, list | tuple) else [token])
    ids, pad = row.tolist(), getattr(config, "pad_token_id", None)
    if pad is not None and pad not in delimiters:
        real = [position for position, token in enumerate(ids) if token != pad]
        return row[real[0] : real[-1] + 1] if real else row[:0]
    # One BOS or EOS at an end is text. Several are what a tokenizer with no pad token pads with.
    for end in (ids[:2], ids[-2:]):
        if len(end) == 2 and end[0] == end[1] and end[0] in delimiters:
            raise SinklensError(
                f"A sequence starts or ends with several of token {end[0]}, the model's BOS or "
                "EOS, which may be padding. Give attention_mask too."
            )
    return row


def _check_fit(sequences: list[Int[Tensor, " _pos"]], network: Any) -> None:
    """Refuse what the model cannot read. On a GPU, an index out of range would end the training."""
    shortest, longest = min(map(len, sequences)), max(map(len, sequences))
    if not shortest:
        raise SinklensError("A sequence of input_ids is empty, or holds nothing but padding.")
    ids, d_vocab = torch.cat(sequences), len(network.get_input_embeddings().weight)
    if len(unknown := ids[(ids < 0) | (ids >= d_vocab)]):
        raise SinklensError(
            f"input_ids holds {int(unknown[0])}, and the model's tokens are 0 to {d_vocab - 1}."
        )
    config = network.config.get_text_config()
    n_positions = getattr(config, "max_position_embeddings", None) or longest
    if longest > n_positions and not getattr(config, "rope_parameters", None):
        raise SinklensError(
            f"A sequence has {longest} tokens, and the model has only {n_positions} positions."
        )
    if shortest < _FEWEST_TOKENS:
        warn(
            f"In a sequence of {shortest} tokens, even attention gives the first more than "
            f"{SINK_SCORE}, so sink_rate says little. Gu et al. use 64 tokens."
        )


class _PastTheBlocks(BaseException):
    """Raised before the unembedding, whose logits would take much of the time and the memory."""


class _Probe(TorchFunctionMode):
    """Runs a twin once, and reduces each layer's pattern and output to a few numbers as it goes.

    A pattern is what an attention module returns beside its output, so a layer that has something
    else in place of the softmax is measured as it is. A user's layer may return none. For those,
    this is also a torch function mode, which watches for a softmax or torch's fused attention.
    """

    def __init__(
        self, network: Any, sequences: list[Int[Tensor, " _pos"]], device: torch.device
    ) -> None:
        super().__init__()
        self.network = network
        # Padding goes after the text, where no real token of a causal model depends on it.
        tokens = pad_sequence(sequences, batch_first=True, padding_value=-1).to(device)
        self.is_real: Bool[Tensor, "batch pos"] = tokens >= 0
        self.tokens = tokens.where(self.is_real, tokens[:, :1])
        self.is_padded = len({len(sequence) for sequence in sequences}) > 1
        # The current layer's scores: by the module that returned the pattern, and those watched.
        self.returned: dict[str, Float[Tensor, "batch head"]] = {}
        self.watched: list[Float[Tensor, "batch head"]] = []
        self.scores: list[Float[Tensor, "batch head"]] = []
        self.kurtoses: list[float] = []
        self.peak, self.peak_output = -1.0, torch.empty(0)

    def measure(self) -> dict[str, float]:
        self._run()
        if not self.scores:
            raise no_attention(type(self.network).__name__)
        scores = torch.cat(self.scores, dim=1).cpu()
        median = largest_entries(self.peak_output, 1).median if self.peak > 0 else 0
        metrics = {
            "sink_rate": float(share_with_sink(scores.numpy().T).mean()),
            "first_token_attention": float(scores.mean()),
            "peak_activation": self.peak,
            "peak_to_median": self.peak / median if median else math.nan,
            "kurtosis": sum(self.kurtoses) / len(self.kurtoses),
        }
        if not math.isfinite(self.peak):
            return dict.fromkeys(metrics, math.nan)
        return metrics

    def _run(self) -> None:
        network = self.network
        layers = network.get_submodule(layers_of(network))
        has_own_code = plain_attention(network.config) != "eager"
        for index, layer in enumerate(layers):
            for path, module in layer.named_modules():
                home = getattr(module.forward, "__module__", "")
                has_own_code |= not home.startswith(_LIBRARIES)
                if not home.startswith("torch."):
                    module.register_forward_hook(partial(self._read_pattern, path))
            layer.register_forward_hook(partial(self._finish_layer, index))
        if (unembedding := network.get_output_embeddings()) is not None:
            unembedding.register_forward_pre_hook(self._stop)
        # Older layers return their pattern only when asked. Newer ones would then all be kept.
        must_ask = "output_attentions" in inspect.signature(layers[0].forward).parameters
        with suppress(_PastTheBlocks), self if has_own_code else nullcontext():
            network(
                input_ids=self.tokens,
                attention_mask=self.is_real.long(),
                use_cache=False,
                output_attentions=must_ask,
            )

    def _stop(self, *_: Any) -> None:
        raise _PastTheBlocks

    def _is_pattern(self, value: Any) -> bool:
        batch, n_tokens = self.tokens.shape
        return (
            isinstance(value, Tensor)
            and value.ndim == 4
            and (len(value), *value.shape[2:]) == (batch, n_tokens, n_tokens)
            and value.is_floating_point()
            # Keys or values can have that shape too, but the first query sees no later token.
            and not (value[:, :, 0, 1:].abs() > 0).any()
        )

    def _score(self, on_first: Float[Tensor, "batch head query"]) -> Float[Tensor, "batch head"]:
        is_real = self.is_real[:, None]
        return at_least_single(on_first).where(is_real, 0).sum(-1) / is_real.sum(-1)

    def _read_pattern(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        for value in output[1:] if isinstance(output, tuple | list) else ():
            if self._is_pattern(value):
                # A module's pattern stands for those of the modules inside it.
                inside = f"{path}." if path else ""
                self.returned = {
                    other: scores
                    for other, scores in self.returned.items()
                    if not other.startswith(inside)
                }
                self.returned[path] = self._score(value[..., 0])

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in _SOFTMAX and self._is_pattern(result):
            self.watched.append(self._score(result[..., 0]))
        elif func is F.scaled_dot_product_attention:
            names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
            given = dict(zip(names, args, strict=False)) | kwargs
            if result.ndim == 4 and given["key"].shape[2] == self.tokens.shape[1]:
                # With values that are 1 at the first token alone, the output is its attention.
                marker = torch.zeros_like(given["value"])
                marker[:, :, 0] = 1
                self.watched.append(self._score(func(**given | {"value": marker})[..., 0]))
        return result

    def _finish_layer(self, index: int, layer: nn.Module, args: Any, output: Any) -> Any:
        scores = list(self.returned.values()) or self.watched
        self.scores += scores
        self.returned, self.watched = {}, []
        if not scores:
            self._check_has_no_attention(index, layer)
        self._read_residual(first_tensor(output))
        if isinstance(output, tuple | list):
            # The model would keep every pattern that a layer hands it.
            return type(output)(
                None if place and self._is_pattern(value) else value
                for place, value in enumerate(output)
            )
        return None

    def _check_has_no_attention(self, index: int, layer: nn.Module) -> None:
        """A recurrent layer has no heads to count, but one that hides its pattern does."""
        layer_types = getattr(self.network.config.get_text_config(), "layer_types", None)
        if layer_types and layer_types[index] == "linear_attention":
            return
        for name in (type(module).__name__ for module in layer.modules()):
            if "attention" in name.lower() or "attn" in name.lower():
                raise SinklensError(
                    f"{name} in layer {index} shows no causal attention pattern. Have it return "
                    "one beside its output, as [batch, head, query, key]."
                )

    def _read_residual(self, output: Float[Tensor, "batch pos ..."]) -> None:
        real = output[self.is_real] if self.is_padded else output
        entries = at_least_single(real).reshape(-1, output.shape[-1])
        peak = float(entries.abs().amax())
        if math.isnan(peak) or peak > self.peak:
            # A copy, since the next block may add to its input in place.
            self.peak, self.peak_output = peak, entries.clone()
        # Scaled to at most 1, so that the fourth powers of a diverging model do not overflow.
        scaled = entries / peak
        squares = scaled.sub_(scaled.mean()).square_()
        variance = squares.mean()
        self.kurtoses.append(float(squares.square_().mean() / variance**2))
