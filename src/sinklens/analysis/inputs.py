"""Checking what an analysis is given, and recording it on the result."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from sinklens.errors import SinklensError
from sinklens.models.blocks import Model, check_model, device_of
from sinklens.models.devices import dtype_name
from sinklens.models.hooks import user_hooks
from sinklens.prompts.pairs import Pair, check_fits
from sinklens.results.provenance import library_versions

Attributes = dict[str, str | int | float]
Layers = Iterable[int] | int | None


def check_pairs(model: object, pairs: Iterable[object] | Pair) -> list[Pair]:
    check_model(model)
    checked = []
    for pair in [pairs] if isinstance(pairs, Pair) else pairs:
        if not isinstance(pair, Pair):
            raise SinklensError(
                f"Expected pairs, got a {type(pair).__name__}. Pass what "
                "sinklens.make_pairs(model, prompts) gives."
            )
        check_fits(model.cfg, pair)  # type: ignore[attr-defined]
        checked.append(pair)
    if not checked:
        raise SinklensError("There are no pairs to measure. Give at least one prompt.")
    return checked


def check_layers(cfg: Any, layers: Any) -> list[int]:
    """The chosen layers in order, each once. None chooses all."""
    if layers is None:
        return list(range(cfg.n_layers))
    chosen = list(layers) if isinstance(layers, Iterable) else [layers]
    for layer in chosen:
        if not isinstance(layer, Integral) or not 0 <= int(layer) < cfg.n_layers:
            raise SinklensError(
                f"Unknown layer {layer!r}: {cfg.model_name} has layers 0 to {cfg.n_layers - 1}."
            )
    if not chosen:
        raise SinklensError("No layer was chosen. Name at least one, or leave layers out for all.")
    return sorted({int(layer) for layer in chosen})


def prompt_labels(pairs: Sequence[Pair]) -> list[int]:
    """Each prompt's place in its prompt set, or in this list if it mixes several sets."""
    indices = [pair.index for pair in pairs]
    return indices if len(set(indices)) == len(indices) else list(range(len(pairs)))


def provenance(analysis: str, model: Model, pairs: Sequence[Pair] = ()) -> Attributes:
    checkpoint = getattr(model, "checkpoint", None)
    attrs: Attributes = {
        "analysis": analysis,
        "model": model.cfg.model_name,
        "revision": checkpoint.version if checkpoint else "unknown",
        "dtype": dtype_name(model.cfg.dtype),
        "device": device_of(model).type,
        "n_layers": model.cfg.n_layers,
        "n_heads": model.cfg.n_heads,
        "user_hooks": ", ".join(user_hooks(model)),
    }
    for key in pairs[0].settings if pairs else ():
        values = list(dict.fromkeys(pair.settings[key] for pair in pairs))
        attrs[key] = values[0] if len(values) == 1 else "; ".join(map(str, values))
        if isinstance(text := attrs[key], str):
            attrs[key] = text.replace("\0", "␀")
    return attrs | {f"{name}_version": version for name, version in library_versions().items()}
