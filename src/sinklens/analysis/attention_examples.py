"""What figures show of single prompts: attention profiles, and whole patterns for head views."""

from collections.abc import Sequence
from itertools import pairwise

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

_CONDITIONS = ["plain", "filled"]
# A head view takes seconds to draw per hundred tokens, so longer stretches are folded.
_VIEW_CELLS = {"prefix": 48, "filler": 3, "question": 80}


class AttentionExamples:
    def __init__(self, model: Model, pairs: Sequence[Pair], layers: Sequence[int]) -> None:
        self.model, self.pairs, self.layers = model, pairs, list(layers)
        shape = (len(layers), model.cfg.n_heads)
        self.received = {
            (row, name): torch.zeros(*shape, len(pair.ids(name)))
            for row, pair in enumerate(pairs)
            for name in _CONDITIONS
        }
        self.edges = {name: view_edges(pair, name) for pair in pairs[:1] for name in _CONDITIONS}
        self.views = {
            name: torch.zeros(*shape, len(edges) - 1, len(edges) - 1)
            for name, edges in self.edges.items()
        }

    def read_rows(self, row: int, layer: int, condition: str, rows: Rows) -> None:
        if (row, condition) not in self.received:
            return
        place, queries = self.layers.index(layer), rows.queries
        from_later = rows.pattern.tril(queries.start - 1).sum(-2)
        self.received[row, condition][place, :, : queries.stop] += from_later.cpu()
        if row == 0:
            members = _members(self.edges[condition]).to(rows.pattern)
            averaging = (members / members.sum(0))[queries].T
            folded = averaging @ rows.pattern @ members[: queries.stop]
            self.views[condition][place] += folded.cpu()

    def dataset(self) -> xr.Dataset:
        if not self.pairs:
            return xr.Dataset()
        labels, cells = prompt_labels(self.pairs), range(len(self.edges["filled"]) - 1)
        table = Table(
            example=labels,
            condition=_CONDITIONS,
            layer=self.layers,
            head=range(self.model.cfg.n_heads),
            position=range(max(len(pair.filled_ids) for pair in self.pairs)),
            view_query=cells,
            view_key=cells,
        )
        table.declare(
            "profile", "example condition layer head position", "average attention weight"
        )
        table.declare("token", "example condition position", "token", "")
        table.declare("filler_start", "example", "first position of the filler", 0)
        table.declare("filler_stop", "example", "first position after the filler", 0)
        table.declare("view_pattern", "condition layer head view_query view_key", "folded pattern")
        table.declare("view_token", "condition view_key", "token or folded stretch", "")
        for (row, name), received in self.received.items():
            pair, example = self.pairs[row], labels[row]
            tokens = token_texts(self.model.tokenizer, pair.ids(name))
            n_later = torch.arange(len(tokens) - 1, 0, -1)
            table.put("profile", received[..., :-1] / n_later, example=example, condition=name)
            table.put("token", np.array(tokens, object), example=example, condition=name)
            table.put("filler_start", pair.filler_span[0], example=example)
            table.put("filler_stop", pair.filler_span[1], example=example)
            if row == 0:
                names = _view_labels(tokens, self.edges[name], pair.filler_slice(name))
                table.put("view_pattern", self.views[name], condition=name)
                table.put("view_token", np.array(names, object), condition=name)
        return table.dataset({})


def view_edges(pair: Pair, condition: str) -> list[int]:
    """The positions that bound a view's cells. A long stretch has its middle folded."""
    stretches = {
        "prefix": pair.prefix,
        "filler": pair.fillers[condition],
        "question": pair.question,
    }
    edges = [0]
    for name, ids in stretches.items():
        ends = list(range(edges[-1] + 1, edges[-1] + len(ids) + 1))
        if len(ends) > (most := _VIEW_CELLS[name]):
            ends = ends[: most // 2] + ends[most // 2 - most :]
        edges += ends
    return edges


def _members(edges: list[int]) -> Float[Tensor, "position cell"]:
    sizes = torch.tensor(edges).diff()
    return torch.eye(len(sizes)).repeat_interleave(sizes, dim=0)


def _view_labels(tokens: list[str], edges: list[int], filler: slice) -> list[str]:
    def label(start: int, stop: int) -> str:
        kind = "filler tokens" if filler.start <= start < filler.stop else "tokens"
        return tokens[start] if stop - start == 1 else f" [{stop - start} {kind}]"

    return [label(start, stop) for start, stop in pairwise(edges)]
