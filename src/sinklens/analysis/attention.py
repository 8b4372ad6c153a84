"""Where attention goes when filler is added.

Every statistic is a mean over question queries. Filler queries are left out: they would count the
filler attending to itself.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from sinklens.analysis.attention_examples import AttentionExamples
from sinklens.analysis.inputs import Layers, provenance
from sinklens.analysis.measurement import N_EXAMPLES, Measurement
from sinklens.models.blocks import Model, window_of
from sinklens.models.streams import Rows
from sinklens.prompts.pairs import Pair


def measure_attention(
    model: Model,
    pairs: Iterable[Pair],
    layers: Layers = None,
    *,
    controls: Sequence[str] = (),
    n_examples: int = N_EXAMPLES,
    progress: bool = False,
) -> xr.Dataset:
    """Per prompt and head: the attention that the filler gets, and how the rest of it moves.

    Each of `controls` ("position", "other_filler", "prose") costs one more run per prompt, and is
    stored under `control_<variable>`. The first `n_examples` prompts also get a `profile`.
    """
    return Attention(model, pairs, layers, controls, n_examples).run(progress)


def js_divergence(
    first: Float[Tensor, "*rows key"], second: Float[Tensor, "*rows key"]
) -> Float[Tensor, "*rows"]:
    """Jensen-Shannon divergence in bits: 0 for equal distributions, 1 for disjoint ones."""
    tiny = torch.finfo(first.dtype).tiny
    mean = ((first + second) / 2).clamp_(min=tiny)
    nats = sum((each * (each / mean).clamp_(min=tiny).log_()).sum(-1) for each in (first, second))
    return torch.clamp(torch.as_tensor(nats) / (2 * math.log(2)), min=0)


def uniform_filler_mass(pair: Pair, window: int | None) -> float:
    """The filler mass of a head that spreads its attention evenly over the keys it can see."""
    start, stop = pair.filler_span
    n_keys = np.arange(stop, stop + len(pair.question)) + 1
    first_key = np.zeros_like(n_keys) if window is None else np.maximum(n_keys - window, 0)
    n_filler = np.maximum(stop - np.maximum(first_key, start), 0)
    return float(np.mean(n_filler / (n_keys - first_key)))


class Attention(Measurement):
    def __init__(
        self,
        model: Model,
        pairs: Iterable[Pair],
        layers: Layers,
        controls: Sequence[str],
        n_examples: int,
    ) -> None:
        super().__init__(model, pairs, layers, controls)
        self.examples = AttentionExamples(model, self.pairs[: max(n_examples, 0)], self.layers)
        self.table = table = self.make_table()
        self.declare_with_controls(table, "filler_mass", "layer head", "attention on the filler")
        self.declare_with_controls(
            table, "js_divergence", "layer head", "JS divergence outside the filler (bits)"
        )
        self.declare_with_controls(
            table, "first_token_mass", "condition layer head", "attention on the first token"
        )
        table.declare("uniform_filler_mass", "prompt layer", "filler mass of uniform attention")

    def read_rows(self, row: int, layer: int, condition: str, rows: Rows) -> None:
        self.examples.read_rows(row, layer, condition, rows)

    def compare_rows(self, row: int, layer: int, runs: Mapping[str, Rows]) -> None:
        for condition in self.conditions:
            run = runs[condition]
            self.add(row, (condition, "first_token_mass"), run.pattern[..., 0].sum(-1))
            if condition != "plain":
                divergence = js_divergence(runs["plain"].pattern, run.renormalised)
                self.add(row, (condition, "filler_mass"), run.filler_mass.sum(-1))
                self.add(row, (condition, "js_divergence"), divergence.sum(-1))

    def finish_layer(self, row: int, layer: int) -> None:
        pair = self.pairs[row]
        for (condition, name), total in self.sums.pop(row).items():
            self.record(self.table, row, layer, condition, {name: total / len(pair.question)})
        uniform = uniform_filler_mass(pair, window_of(self.model, layer))
        self.record(self.table, row, layer, "filled", {"uniform_filler_mass": uniform})

    def dataset(self) -> xr.Dataset:
        attrs = provenance("attention", self.model, self.pairs) | {"token_scope": "question"}
        return self.table.dataset(attrs).assign(self.examples.dataset().data_vars)
