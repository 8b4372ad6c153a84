"""Sinks at any position: the pass that finds what there is to trace."""

from collections.abc import Mapping

import numpy as np
import torch
import xarray as xr

from sinklens.analyses.base.measurement import Measurement, Setup
from sinklens.analyses.base.sink_rules import ReceivedAttention, share_with_sink
from sinklens.analyses.sinks import are_new_sinks
from sinklens.engine.passes import QueryBlock
from sinklens.models.backend import PATTERN, RESID_POST
from sinklens.models.model import window_of
from sinklens.results.variables import Variable

_TOKEN = "prompt condition layer token"
SURVEY_VARIABLES = [
    Variable("sink_rate", _TOKEN, "share of heads for which this token is a sink", summary=False),
    Variable(
        "first_token_cosine",
        _TOKEN,
        "cosine between this token's residual and the first token's",
        summary=False,
    ),
    Variable("n_sinks", "prompt", "question tokens that became sinks", needs_filler=True),
]


class Survey(Measurement):
    reads = (PATTERN, RESID_POST)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        n_tokens = max(len(pair.filled_ids) for pair in self.pairs)
        self.result = self.new_result(SURVEY_VARIABLES, token=range(n_tokens)).ragged("token")
        self.outputs: dict[tuple[int, str], list[torch.Tensor]] = {}
        self.received: dict[tuple[int, str], ReceivedAttention] = {}
        self.norms: dict[tuple[int, str], list[np.ndarray]] = {}
        """Of every token, after each block."""

    def read_context(self, row: int, condition: str, block: QueryBlock) -> None:
        if (row, condition) not in self.received:
            n_tokens = len(self.pairs[row].ids(condition))
            window = window_of(self.model, block.layer)
            self.received[row, condition] = ReceivedAttention(n_tokens, range(n_tokens), window)
        self.received[row, condition].add(block)
        self.outputs.setdefault((row, condition), []).append(block[RESID_POST])

    def read_question(self, row: int, runs: Mapping[str, QueryBlock]) -> None:
        for condition in self.conditions:
            self.read_context(row, condition, runs[condition])

    def finish_layer(self, row: int, layer: int) -> None:
        for condition in self.conditions:
            output = torch.cat(self.outputs.pop((row, condition)))
            norms = output.norm(dim=-1)
            values = {
                "sink_rate": share_with_sink(self.received.pop((row, condition)).scores()),
                "first_token_cosine": output @ output[0] / (norms * norms[0]),
            }
            self.record(self.result, row, layer, condition, values)
            self.norms.setdefault((row, condition), []).append(norms.cpu().numpy())

    def new_sinks(self, row: int) -> list[tuple[int, int]]:
        """Each one's place in the question and the block where its norm jumps, largest first."""
        if not self.setup.has_filler:
            return []
        n_tokens = len(self.pairs[row].question)
        norms = [np.stack(self.norms[row, name])[:, -n_tokens:] for name in self.conditions]
        plain, filled = (each / np.median(each, axis=1, keepdims=True) for each in norms)
        found = np.flatnonzero(are_new_sinks(plain, filled)).tolist()
        self.result.put("n_sinks", len(found), prompt=self.prompts[row])
        jumps = {at: _jump(norms[1][: filled[:, at].argmax() + 1, at]) for at in found}
        return sorted(jumps.items(), key=lambda each: -norms[1][each[1], each[0]])

    def first_token_jump(self, row: int) -> int:
        norms = np.stack(self.norms[row, "plain"])
        return _jump(norms[: (norms[:, 0] / np.median(norms, axis=1)).argmax() + 1, 0])

    def dataset(self) -> xr.Dataset:
        return self.result.dataset(self.setup.attrs())


def _jump(norms: np.ndarray) -> int:
    return int(np.diff(norms, prepend=0).argmax())
