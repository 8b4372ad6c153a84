"""Checking what an analysis is given, and recording it on the result."""

import warnings
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from sinklens.errors import SinklensError, SinklensWarning
from sinklens.models.config import ModelConfig
from sinklens.models.devices import dtype_name
from sinklens.models.hooks import user_hooks
from sinklens.models.model import (
    UNPROCESSED_FIX,
    Model,
    backend_name,
    check_model,
    checkpoint_behind,
    device_of,
    is_processed,
)
from sinklens.prompts.pairs import Pair, check_fits, check_tokenizer
from sinklens.prompts.tokens import decode, storable
from sinklens.prompts.windows import are_windows
from sinklens.results.experiment import EXAMPLE, example_text
from sinklens.results.provenance import PROMPT_DIGESTS, digests_text, library_versions

Attributes = dict[str, str | int | float]
Layers = Iterable[int] | int | None


def check_pairs(model: Any, pairs: Iterable[object] | Pair) -> list[Pair]:
    check_model(model)
    checked = []
    for pair in [pairs] if isinstance(pairs, Pair) else pairs:
        if not isinstance(pair, Pair):
            raise SinklensError(
                f"Expected pairs, got a {type(pair).__name__}. Pass what "
                "sinklens.make_pairs(model, prompts) or sinklens.make_windows(model, text) gives."
            )
        check_fits(model.cfg, pair)
        check_tokenizer(model.tokenizer, pair)
        checked.append(pair)
    if not checked:
        raise SinklensError("There are no pairs to measure. Give at least one prompt.")
    return checked


def check_windows(model: Any, windows: Iterable[object] | Pair) -> list[Pair]:
    checked = check_pairs(model, windows)
    if not are_windows(checked) or len({len(window.plain_ids) for window in checked}) > 1:
        raise SinklensError(
            "Expected windows of a text, all of one length. Pass what "
            "sinklens.make_windows(model, text) gives."
        )
    return checked


def warn_if_processed(model: Model, affected: str) -> None:
    if is_processed(model):
        warnings.warn(
            f"This model's weights were processed, which changes {affected}. {UNPROCESSED_FIX}",
            SinklensWarning,
            stacklevel=7,
        )


def check_batch_size(size: object) -> None:
    if not isinstance(size, Integral) or int(size) < 1:
        raise SinklensError(f"batch_size must be 1 or more, as an integer; got {size!r}.")


def check_layers(cfg: ModelConfig, layers: Any) -> list[int]:
    """Return the chosen layers in order, each once. None chooses all."""
    if layers is None:
        return list(range(cfg.n_layers))
    chosen = as_list(layers)
    for layer in chosen:
        if not is_index(layer, cfg.n_layers):
            raise SinklensError(
                f"Unknown layer {layer!r}: {cfg.model_name} has layers 0 to {cfg.n_layers - 1}."
            )
    if not chosen:
        raise SinklensError("No layer was chosen. Name at least one, or leave layers out for all.")
    return sorted(set(chosen))


def as_list(values: Any) -> list[Any]:
    """Return plain Python values from one value, or from a sequence, array or tensor of them."""
    values = getattr(values, "data", values) if hasattr(values, "dims") else values
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Iterable) or isinstance(values, str):
        return [values]
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]


def is_index(value: object, size: int) -> bool:
    # A bool is an int to Python, but a list of them is a mask and not a list of indices.
    return type(value) is int and 0 <= value < size


def prompt_labels(pairs: Sequence[Pair]) -> list[int]:
    """Return each prompt's place in its set, or in this list if that mixes several sets."""
    indices = [pair.index for pair in pairs]
    return indices if len(set(indices)) == len(indices) else list(range(len(pairs)))


def example_of(pair: Pair) -> Attributes:
    """Return the attribute from which a report shows what this pair looks like."""
    if pair.tokenizer is None:
        return {}
    ids, filler, asked = pair.filled_ids, pair.filler_slice("filled"), pair.asked_when_filled

    def text(start: int, stop: int | None = None) -> str:
        return storable(decode(pair.tokenizer, ids[start:stop]))

    def left_out(start: int, stop: int) -> str:
        """An instruction, examples or a chat template's marks would hide the question."""
        return "… " if text(start, stop).strip() else text(start, stop)

    if filler.start == filler.stop:
        return {EXAMPLE: example_text("", "", text(0 if are_windows([pair]) else asked.start))}
    before = left_out(0, filler.start)
    if pair.filler_sees_question:
        end = min(asked.stop, filler.start)
        before = text(asked.start, end) + left_out(end, filler.start)
    return {EXAMPLE: example_text(before, text(filler.start, filler.stop), text(filler.stop))}


def provenance(model: Model, pairs: Sequence[Pair] = ()) -> Attributes:
    checkpoint = checkpoint_behind(model)
    attrs: Attributes = {
        "model": model.cfg.model_name,
        "revision": checkpoint.version if checkpoint else "unknown",
        "dtype": dtype_name(model.cfg.dtype),
        "device": device_of(model).type,
        "weights": "processed" if is_processed(model) else "unprocessed",
        "n_layers": model.cfg.n_layers,
        "n_heads": model.cfg.n_heads,
        "user_hooks": ", ".join(user_hooks(model)),
        "tf32": "off",
    }
    if checkpoint and checkpoint.adapter:
        attrs["adapter"] = f"{checkpoint.adapter.description}, merged into {checkpoint.source.name}"
    if backend_name(model) == "transformers":
        attrs["backend"] = "transformers"
    for key in pairs[0].settings if pairs else ():
        values = list(dict.fromkeys(pair.settings[key] for pair in pairs))
        attrs[key] = values[0] if len(values) == 1 else "; ".join(map(str, values))
        if isinstance(text := attrs[key], str):
            attrs[key] = storable(text)
    if pairs:
        records = (pair.prompt.as_record() for pair in pairs)
        attrs[PROMPT_DIGESTS] = digests_text(zip(prompt_labels(pairs), records, strict=True))
        attrs |= example_of(pairs[0])
    return attrs | {f"{name}_version": version for name, version in library_versions().items()}
