"""What the displacement figure shows: each head's outputs in both runs, on one PCA plane."""

from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from sinklens.analysis.inputs import prompt_labels
from sinklens.models.blocks import Model
from sinklens.models.streams import Rows
from sinklens.prompts.pairs import Pair
from sinklens.prompts.tokens import token_texts
from sinklens.results.tables import Table

# More arrows than this cannot be told apart, so a longer question is sampled evenly.
_MAX_QUERIES = 128


def principal_plane(
    points: Float[Tensor, "head point d_head"],
) -> tuple[Float[Tensor, "head point component"], Float[Tensor, "head component"]]:
    """Coordinates on the first two principal components, and the variance that each explains."""
    points = points.cpu().double()
    left, singular, _ = torch.linalg.svd(points - points.mean(1, keepdim=True), full_matrices=False)
    plane = left[..., :2] * singular[:, None, :2]
    # A component's sign is arbitrary. Fixing it keeps the figure the same from run to run.
    plane *= plane.gather(1, plane.abs().argmax(1, keepdim=True)).sign()
    return plane, singular[:, :2].square() / singular.square().sum(-1, keepdim=True)


class DisplacementExamples:
    def __init__(self, model: Model, pairs: Sequence[Pair], layers: Sequence[int]) -> None:
        self.labels = prompt_labels(pairs)
        self.queries = [_sampled(len(pair.question)) for pair in pairs]
        self.outputs: dict[int, Tensor] = {}
        self.table = table = Table(
            example=self.labels,
            condition=["plain", "filled"],
            layer=layers,
            head=range(model.cfg.n_heads),
            query=range(max(map(len, self.queries), default=0)),
            component=[0, 1],
        )
        table.declare("plane", "example condition layer head query component", "PCA coordinate")
        table.declare("explained_variance", "example layer head component", "explained variance")
        table.declare("query_token", "example query", "question token", "")
        for label, pair, queries in zip(self.labels, pairs, self.queries, strict=True):
            tokens = token_texts(model.tokenizer, [pair.question[query] for query in queries])
            table.put("query_token", np.array(tokens, object), example=label)

    def keep(self, row: int, baseline: Rows, filled: Rows) -> None:
        if row >= len(self.labels):
            return
        z, start = filled.z, filled.queries.start - filled.filler.stop
        # Allocated once, because a tensor kept from every stretch would fragment the heap.
        if row not in self.outputs:
            self.outputs[row] = z.new_empty(2, self.queries[row][-1] + 1, *z.shape[1:])
        self.outputs[row][:, start : start + len(z)] = torch.stack([baseline.z, z])

    def finish_layer(self, row: int, layer: int) -> None:
        if row not in self.outputs:
            return
        outputs = self.outputs.pop(row)[:, self.queries[row]]
        plane, explained = principal_plane(outputs.flatten(0, 1).transpose(0, 1))
        cell = {"example": self.labels[row], "layer": layer}
        self.table.put("plane", plane.unflatten(1, (2, -1)).transpose(0, 1), **cell)
        self.table.put("explained_variance", explained, **cell)

    def dataset(self) -> xr.Dataset:
        return self.table.dataset({}) if self.labels else xr.Dataset()


def _sampled(n_queries: int) -> list[int]:
    return np.linspace(0, n_queries - 1, min(n_queries, _MAX_QUERIES)).round().astype(int).tolist()
