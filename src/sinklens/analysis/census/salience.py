"""Each head's salient mappings: the tokens that it amplifies most, and what it promotes for them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from sinklens.analysis.census.circuits import TOKENS_AT_ONCE, Circuits, Heads

N_SOURCES, N_TARGETS = 30, 5


@dataclass(frozen=True)
class Mappings:
    """Token ids, the most salient source and the most promoted target first."""

    sources: Int[Tensor, "head source"]
    targets: Int[Tensor, "head source target"]
    salience: Float[Tensor, "head source"]
    """|e W_V W_O| / |e|."""


def salient_mappings(circuits: Circuits, layers: Sequence[int]) -> Iterator[tuple[int, Mappings]]:
    embedded = None
    for layer in layers:
        if embedded is None:
            embedded = circuits.embed(circuits.ids, layer)
        yield layer, _mappings(circuits, circuits.heads(layer), embedded)
        if layer == 0:
            embedded = None


def _mappings(
    circuits: Circuits, heads: Heads, embedded: Float[Tensor, "token d_model"]
) -> Mappings:
    # |v W_O|^2 = v (W_O W_O^T) v^T, which never forms a d_model vector per token and head.
    gram = heads.W_O @ heads.W_O.mT
    gains = []
    for part in embedded.split(TOKENS_AT_ONCE):
        values = heads.values(part)
        gains.append(((values @ gram) * values).sum(-1) / part.square().sum(-1))
    squared, sources = torch.cat(gains, dim=1).nan_to_num(0).topk(min(N_SOURCES, len(embedded)))

    group_size = len(heads.W_O) // len(heads.W_V)
    outputs = torch.stack(
        [
            embedded[chosen] @ heads.W_V[head // group_size] @ heads.W_O[head]
            for head, chosen in enumerate(sources)
        ]
    )
    targets = [
        F.linear(part, circuits.unembedding).topk(N_TARGETS).indices for part in outputs.split(8)
    ]
    return Mappings(circuits.ids[sources], circuits.ids[torch.cat(targets)], squared.sqrt())
