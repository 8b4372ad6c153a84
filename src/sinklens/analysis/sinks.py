"""Attention sinks (Gu et al. 2024) and massive activations (Sun et al. 2024), under filler."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from sinklens.analysis.inputs import Layers, provenance, warn_if_processed
from sinklens.analysis.measurement import Measurement
from sinklens.analysis.new_sinks import NORM_RATIO, NewSinks
from sinklens.models.blocks import Model
from sinklens.models.devices import at_least_single
from sinklens.models.streams import Rows, without
from sinklens.prompts.pairs import Pair

SINK_SCORE, SINK_TOKENS = 0.3, 64
MASSIVE_SIZE, MASSIVE_RATIO = 100, 1000
_PER_LAYER = {
    "sink_rate": "share of heads for which the first token is a sink",
    "peak_activation": "size of the largest entry of the block's output",
    "median_activation": "median size of an entry of the block's output",
    "n_massive": "massive entries in the block's output",
}
_PER_HEAD = {
    "sink_score": "attention on the first token, over the first 64 tokens",
    "first_token_value_drain": "first token's value norm over the others' mean",
    "filler_value_drain": "filler's mean value norm over the others'",
    "first_token_weighted_mass": "first token's share of norm-weighted attention",
    "filler_weighted_mass": "filler's share of norm-weighted attention",
}


def measure_sinks(
    model: Model,
    pairs: Iterable[Pair],
    layers: Layers = None,
    *,
    controls: Sequence[str] = (),
    progress: bool = False,
) -> xr.Dataset:
    """Per condition and layer: sink rate, massive activations, value drain, weighted attention.

    Positions are each run's own. `sinklens.list_new_sinks` lists the question tokens that only the
    filler turns into sinks.
    """
    return Sinks(model, pairs, layers, controls).run(progress)


class Sinks(Measurement):
    reads_block = True

    def __init__(
        self, model: Model, pairs: Iterable[Pair], layers: Layers, controls: Sequence[str]
    ) -> None:
        super().__init__(model, pairs, layers, controls)
        warn_if_processed(model, "its values and its residual stream")
        self.outputs: dict[tuple[int, str], list[np.ndarray]] = defaultdict(list)
        self.values: dict[tuple[int, str], Tensor] = {}
        self.gram: dict[int, Tensor] = {}
        self.new_sinks = NewSinks(model, self.pairs, self.conditions)
        self.table = table = self.make_table(condition=self.conditions)
        for name, long_name in _PER_LAYER.items():
            table.declare(name, "prompt condition layer", long_name)
        for name in ("dimension", "position"):
            table.declare(
                f"peak_{name}", "prompt condition layer", f"{name} of the largest entry", -1
            )
        for name, long_name in _PER_HEAD.items():
            table.declare(name, "prompt condition layer head", long_name)

    def read_rows(self, row: int, layer: int, condition: str, rows: Rows) -> None:
        self.outputs[row, condition].append(rows.numpy("output"))
        self.values[row, condition] = rows.values
        # Unlike in the profile, a token's attention to itself counts.
        opening = rows.pattern[:, : max(SINK_TOKENS - rows.queries.start, 0), 0]
        self.add(row, (condition, "sink_score"), opening.sum(-1))

    def compare_rows(self, row: int, layer: int, runs: Mapping[str, Rows]) -> None:
        for condition in self.conditions:
            run = runs[condition]
            weighted = run.pattern * self._output_norms(layer, run.values)[:, None]
            shares = weighted / weighted.sum(-1, keepdim=True)
            self.add(row, (condition, "first_token_weighted_mass"), shares[..., 0].sum(-1))
            self.add(row, (condition, "filler_weighted_mass"), shares[..., run.filler].sum((1, 2)))
            self.new_sinks.add_attention(row, condition, run)

    def _output_norms(
        self, layer: int, values: Float[Tensor, "key kv_head d_head"]
    ) -> Float[Tensor, "head key"]:
        """|v W_O| of every key."""
        if layer not in self.gram:
            W_O = at_least_single(self.model.blocks[layer].attn.W_O)
            self.gram = {layer: W_O @ W_O.mT}
        own = self._per_head(values.transpose(0, 1))
        return ((own @ self.gram[layer]) * own).sum(-1).clamp(min=0).sqrt()

    def _per_head(self, grouped: Float[Tensor, "kv_head ..."]) -> Float[Tensor, "head ..."]:
        return grouped.repeat_interleave(self.model.cfg.n_heads // len(grouped), dim=0)

    def finish_layer(self, row: int, layer: int) -> None:
        pair, sums = self.pairs[row], self.sums.pop(row)
        for condition in self.conditions:
            output = np.concatenate(self.outputs.pop((row, condition)))
            self.new_sinks.finish_layer(row, layer, condition, output[-len(pair.question) :])
            score = sums[condition, "sink_score"] / min(len(output), SINK_TOKENS)
            values = {"sink_score": score, "sink_rate": (score > SINK_SCORE).double().mean()}
            for name in ("first_token_weighted_mass", "filler_weighted_mass"):
                values[name] = sums[condition, name] / len(pair.question)
            norms = self._per_head(self.values.pop((row, condition)).norm(dim=-1).T)
            values["first_token_value_drain"] = _drain(norms, slice(0, 1))
            values["filler_value_drain"] = _drain(norms, pair.filler_slice(condition))
            self.record(self.table, row, layer, condition, {**values, **_massive(output)})
        if layer == self.layers[-1]:
            self.new_sinks.finish(row)

    def dataset(self) -> xr.Dataset:
        attrs = provenance("sinks", self.model, self.pairs)
        attrs |= {
            "token_scope": "all; question for weighted attention and new sinks",
            "sink_threshold": SINK_SCORE,
            "new_sink_norm_ratio": NORM_RATIO,
        }
        return self.table.dataset(attrs).assign(self.new_sinks.table.dataset({}).data_vars)


def _drain(norms: Float[Tensor, "head key"], span: slice) -> Float[Tensor, " head"]:
    if span.start == span.stop:
        return torch.full((len(norms),), torch.nan)
    return norms[:, span].mean(-1) / without(norms, span, -1).mean(-1)


def _massive(output: Float[np.ndarray, "pos d_model"]) -> dict[str, object]:
    sizes = np.abs(output)
    position, dimension = np.unravel_index(sizes.argmax(), sizes.shape)
    median = np.partition(sizes, sizes.size // 2, axis=None)[sizes.size // 2]
    return {
        "peak_activation": sizes[position, dimension],
        "peak_dimension": dimension,
        "peak_position": position,
        "median_activation": median,
        "n_massive": np.count_nonzero(sizes > max(MASSIVE_SIZE, MASSIVE_RATIO * median)),
    }
