"""Simulated quantisation: rounding to the nearest level, and no cleverer method.

Numbers are rounded and scaled back as they are used, so the model's weights stay as they are and
the arithmetic stays in the model's dtype. The embedding and the unembedding are never rounded.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from sinklens.analyses.base.interventions.intervention import Intervention
from sinklens.analyses.base.peaks import input_peaks
from sinklens.digests import digest
from sinklens.engine.spans import Edit
from sinklens.models.backend import KEYS, V
from sinklens.models.backend_choice import backend_for
from sinklens.models.config import patternless
from sinklens.models.devices import at_least_single
from sinklens.models.linears import Linear, input_hook, weight_hook
from sinklens.models.model import UNPROCESSED_FIX, Model, is_processed, linears_of
from sinklens.models.parts import ModelOrCheckpoint, Part, missing_part
from sinklens.prompts.pairs import Pair, check_fits, check_tokenizer

LARGEST_LEVEL = {"int8": 127, "int4": 7, "fp8": 448}
"""The whole numbers are symmetric about 0, and "fp8" is float8 e4m3."""


def rounded(
    values: Float[Tensor, "*rows entry"], number_format: str, peak: float | None = None
) -> Float[Tensor, "*rows entry"]:
    """Round to the nearest level, on a scale whose largest level is `peak`. Larger values are cut.

    Without a peak, each row's own largest size is taken.
    """
    largest, exact = LARGEST_LEVEL[number_format], at_least_single(values)
    if peak is None:
        scale = exact.detach().abs().amax(-1, keepdim=True) / largest
    else:
        scale = exact.new_full((), peak / largest)
    scale = scale.clamp(min=torch.finfo(scale.dtype).tiny)
    levels = (exact.detach() / scale).clamp_(-largest, largest)
    if number_format == "fp8":
        levels = levels.to(torch.float8_e4m3fn).to(exact.dtype)
    else:
        levels.round_()
    result = levels.mul_(scale).to(values.dtype)
    if values.requires_grad and torch.is_grad_enabled():
        # Rounding has no gradient, so it is passed straight through.
        return result + (values - values.detach())
    return result


def _round_weight(
    number_format: str, weight: Float[Tensor, "d_out d_in"], starts: Sequence[int]
) -> Float[Tensor, "d_out d_in"]:
    return rounded(weight.detach(), number_format)


# One function for each format, so that conditions with the same weights round them once.
_ROUND_WEIGHT = {name: partial(_round_weight, name) for name in LARGEST_LEVEL}


@dataclass(frozen=True)
class Quantize(Intervention):
    """Weights, the inputs of linear modules, or cached keys and values are rounded.

    Its fields are the arguments of `quantize`, and these:

    Attributes:
        peaks: Each module's static scale, as its largest input, where that is already known.
        exact_tokens: Further positions that stay exact, by the pair's index.
    """

    kind = "quantize"
    weights: str | None = None
    activations: str | None = None
    kv: str | None = None
    scale: str = "token"
    skip: tuple[str, ...] = ()
    keep_first: int = 0
    calibration: tuple[Pair, ...] = field(default=(), repr=False)
    peaks: Mapping[str, float] | None = field(default=None, repr=False)
    exact_tokens: Mapping[int, Sequence[int]] | None = field(default=None, repr=False)

    def edits(self, model: Model) -> list[Edit]:
        edits = []
        modules = linears_of(model) if self.weights or self.activations else []
        modules = [module for module in modules if module.name not in self.skip]
        if self.weights:
            change = _ROUND_WEIGHT[self.weights]
            edits += [
                Edit(module.layer, weight_hook(module.path), change, first_position=0)
                for module in modules
            ]
        if self.activations:
            peaks = self._peaks(model)
            for module in modules:
                hook_name = input_hook(module.path)
                edits += self._rounding(
                    module.layer, hook_name, self.activations, peaks[module.name]
                )
        if self.kv:
            for layer in sorted(set(range(model.cfg.n_layers)) - set(patternless(model.cfg))):
                edits += self._rounding(layer, KEYS, self.kv) + self._rounding(layer, V, self.kv)
        return edits

    def _peaks(self, model: Model) -> Mapping[str, float | None]:
        if self.scale == "token":
            return defaultdict(lambda: None)
        if self.peaks is not None:
            return self.peaks
        found = input_peaks(model, self.calibration)
        sizes = found["size"].isel(token=slice(self.keep_first, None))
        return sizes.max(["prompt", "token"]).to_series().to_dict()

    def round_inputs(
        self, module: Linear, pairs: Sequence[Pair], inputs: Float[Tensor, "pair pos d_in"]
    ) -> Float[Tensor, "pair pos d_in"]:
        """Return a module's inputs for some whole prompts, as its edits would round them."""
        assert self.activations and self.peaks
        peak = self.peaks[module.name] if self.scale == "static" else None
        result = rounded(inputs, self.activations, peak)
        for row, pair in enumerate(pairs):
            exact = [*range(self.keep_first), *(self.exact_tokens or {}).get(pair.index, ())]
            result[row, exact] = inputs[row, exact]
        return result

    def _rounding(
        self, layer: int, hook_name: str, number_format: str, peak: float | None = None
    ) -> list[Edit]:
        exact_by_pair = [(None, [])] if self.exact_tokens is None else self.exact_tokens.items()
        return [
            Edit(
                layer,
                hook_name,
                partial(_round_tokens, number_format, peak, [*range(self.keep_first), *exact]),
                first_position=0,
                pair_index=pair_index,
            )
            for pair_index, exact in exact_by_pair
        ]

    def obstacle(self, model: ModelOrCheckpoint, pairs: Sequence[Pair] = ()) -> str | None:
        rounds_modules = self.weights or self.activations
        needed = [Part.LINEARS] if rounds_modules else []
        if self.kv:
            needed.append(Part.KV_CACHE)
        if reason := missing_part(model, needed):
            return reason
        # A study asks before the weights are read, and again afterwards.
        if not isinstance(model, Model):
            return None
        for pair in self.calibration:
            check_fits(model.cfg, pair)
            check_tokenizer(model.tokenizer, pair)
        if is_processed(model):
            return (
                f"its weights were processed, which changes what is rounded. {UNPROCESSED_FIX[:-1]}"
            )
        if rounds_modules and not backend_for(model).taps_linears:
            return "it has hooks, or a layout that sinklens does not know, so its own modules run"
        names = [module.name for module in linears_of(model)] if rounds_modules else []
        if unknown := set(self.skip) - {*names, "lm_head", "embed_out"}:
            name = min(unknown)
            closest = get_close_matches(name, names, n=1, cutoff=0)
            return f"it rounds no module named {name!r}" + "".join(
                f"; the closest name is {close!r}" for close in closest
            )
        return None

    def describe(self, model: Model) -> str:
        scale = "each token" if self.scale == "token" else "each module"
        parts = {
            f"{self.weights} weights": self.weights,
            f"{self.activations} inputs with a scale for {scale}": self.activations,
            f"{self.kv} keys and values": self.kv,
            f"{len(self.skip)} of the modules skipped": self.skip,
            f"the first {self.keep_first} of the tokens exact": self.keep_first,
        }
        if self.weights or self.activations:
            n_left_out = len(getattr(model.cfg, "unreached_matrices", ()))
            parts[f"{n_left_out} matrices left out, as they are no linear modules"] = n_left_out
        return ", ".join(words for words, applies in parts.items() if applies)

    def parameters(self) -> dict[str, object]:
        parameters = super().parameters()
        if self.calibration:
            parameters["calibration"] = digest([pair.plain_ids for pair in self.calibration])
        return parameters


def _round_tokens(
    number_format: str,
    peak: float | None,
    exact_positions: Sequence[int],
    activation: Float[Tensor, "batch pos ..."],
    starts: Sequence[int],
) -> Float[Tensor, "batch pos ..."]:
    result = rounded(activation, number_format, peak)
    for row, start in enumerate(starts):
        for position in exact_positions:
            if 0 <= position - start < activation.shape[1]:
                result[row, position - start] = activation[row, position - start]
    return result
