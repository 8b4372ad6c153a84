"""Where attention goes when filler is added.

Every statistic is a mean over question queries. Filler queries are left out: they would count the
filler attending to itself.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import pairwise

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from sinklens.analyses.base.conditions import Controls
from sinklens.analyses.base.declaration import Analysis
from sinklens.analyses.base.inputs import Layers, prompt_labels
from sinklens.analyses.base.measurement import (
    N_EXAMPLES,
    TEXT_VARIABLES,
    Measurement,
    Setup,
    put_texts,
)
from sinklens.analyses.base.measuring import measure_alone
from sinklens.engine.passes import QueryBlock, without
from sinklens.models.backend import PATTERN, SCORES
from sinklens.models.config import has_learned_sinks, patternless
from sinklens.models.model import Model, window_of
from sinklens.prompts.pairs import Pair
from sinklens.prompts.tokens import token_texts
from sinklens.results.builder import ResultBuilder
from sinklens.results.controls import split_controls
from sinklens.results.variables import Question, Variable

# A large model's views would make the result too large, so it keeps the first example's alone.
_MOST_VIEW_CELLS = 2**23
# A head view takes seconds to draw per hundred tokens, so longer stretches are folded.
_VIEW_CELLS = {"prefix": 48, "filler": 3, "question": 80}
_EDGE_TOKENS = 3
# The spread of fewer keys is hardly more than the gap between two of them.
_FEWEST_KEYS = 4
# A profile whose spread is this share of its mean is flat, and any less is rounding error.
_FLAT = 1e-3

_PER_HEAD = "prompt condition layer head"
_LEARNED_SINK = Variable(
    "learned_sink_mass", _PER_HEAD, "attention on the learned sink", optional=True
)
_PER_PROMPT = [
    Variable(
        "filler_mass", _PER_HEAD, "attention on the filler", compared="filled", needs_filler=True
    ),
    Variable(
        "js_divergence",
        _PER_HEAD,
        "JS divergence outside the filler (bits)",
        compared="filled",
        needs_contrast=True,
    ),
    Variable("first_token_mass", _PER_HEAD, "attention on the first token"),
    Variable("edge_mass", _PER_HEAD, "attention at the filler's edges", needs_filler=True),
    Variable(
        "edge_change",
        _PER_HEAD,
        "change in attention at the filler's edges",
        compared="filled",
        needs_filler=True,
    ),
    Variable(
        "edge_change_before",
        _PER_HEAD,
        "change in attention on the token before the filler",
        needs_filler=True,
    ),
    Variable(
        "spread_log_ratio",
        _PER_HEAD,
        "log2 of the profile's spread over its plain spread",
        compared="filled",
        needs_filler=True,
    ),
    Variable(
        "uniform_filler_mass", "prompt layer", "filler mass of uniform attention", needs_filler=True
    ),
    _LEARNED_SINK,
    *TEXT_VARIABLES,
]
_NOT_OF_THE_PLAIN_RUN = {
    "filler_mass",
    "js_divergence",
    "edge_change",
    "edge_change_before",
    "spread_log_ratio",
}
_PER_EXAMPLE = [
    Variable("profile", "example condition layer head position", "average attention weight"),
    Variable("token", "example condition position", "token", ""),
    Variable("filler_start", "example", "first position of the filler", 0, needs_filler=True),
    Variable("filler_stop", "example", "first position after the filler", 0, needs_filler=True),
    Variable(
        "view_pattern", "view_example condition layer head view_query view_key", "folded pattern"
    ),
    Variable("view_token", "view_example condition view_key", "token or folded stretch", ""),
]


def measure_attention(
    model: Model,
    pairs: Iterable[Pair],
    layers: Layers = None,
    *,
    controls: Controls = (),
    n_examples: int = N_EXAMPLES,
    progress: bool = False,
) -> xr.Dataset:
    """Per prompt and head: the attention that the filler gets, and how the rest of it moves.

    `edge_change` is above 0 where attention gathers at the filler's edges, and `spread_log_ratio`
    is below 0 where the filler flattens the profile over the question.

    Args:
        model: What `load_model` gives.
        pairs: What `make_pairs` gives.
        layers: By default, all.
        controls: Names from `CONTROLS`, and `Condition`s. Each costs one more run per prompt, and
            is stored under `control_<variable>`.
        n_examples: How many of the first prompts also get a `profile`.
        progress: Whether to show a bar.
    """
    setup = Setup(model, pairs, layers, controls, n_examples=n_examples)
    return measure_alone(ATTENTION, setup, progress)


def js_divergence(
    first: Float[Tensor, "*rows key"], second: Float[Tensor, "*rows key"]
) -> Float[Tensor, "*rows"]:
    """Return the Jensen-Shannon divergence in bits: 0 for equal rows, 1 for disjoint ones."""
    tiny = torch.finfo(first.dtype).tiny
    mean = (first + second).mul_(0.5).clamp_(min=tiny)
    of_first, of_second = (
        (weights / mean).clamp_(min=tiny).log2_().mul_(weights) for weights in (first, second)
    )
    return of_first.add_(of_second).sum(-1).mul_(0.5).clamp_(min=0)


def _with_sink(pattern: Float[Tensor, "head query key"]) -> Float[Tensor, "head query key+1"]:
    """Return the pattern with what it leaves to the learned sink as one more key."""
    return torch.cat([pattern, (1 - pattern.sum(-1, keepdim=True)).clamp(min=0)], -1)


@cache
def uniform_filler_mass(start: int, stop: int, n_queries: int, window: int | None) -> float:
    """Return the filler mass of a head that attends evenly to the keys that it can see."""
    n_keys = np.arange(stop, stop + n_queries) + 1
    first_key = np.zeros_like(n_keys) if window is None else np.maximum(n_keys - window, 0)
    n_filler = np.maximum(stop - np.maximum(first_key, start), 0)
    return float(np.mean(n_filler / (n_keys - first_key)))


def _counted(pair: Pair, queries: slice, window: int | None) -> Bool[np.ndarray, "query key"]:
    """Return which weights the readings of the profile count, by positions in the plain prompt.

    They are the same in every run. As in the profile, a token's attention to itself is left out.
    So is the first token, whose sink would dwarf the rest, and a key that the filler pushes out
    of a sliding window, which would lose its attention whatever the head does.
    """
    keys = np.arange(queries.stop)
    distance = np.arange(queries.start, queries.stop)[:, None] - keys
    counted = (distance > 0) & (keys > 0)
    if window is not None:
        distance[:, : len(pair.prefix)] += len(pair.fillers["filled"])
        counted &= distance < window
    return counted


def _profile_readings(
    pair: Pair,
    received: Float[np.ndarray, "condition head key"],
    n_queries: Float[np.ndarray, " key"],
) -> dict[str, Float[np.ndarray, "condition head"]]:
    """Return those of the readings that this prompt has the tokens for.

    Args:
        pair: The prompt.
        received: The sum of each key's counted weights. The plain run comes first.
        n_queries: How many weights each sum has.
    """
    readings, start = {}, len(pair.prefix)
    keys = np.flatnonzero(n_queries)
    edges = keys[(keys >= start - 1) & (keys < start + _EDGE_TOKENS)]
    if edges.size:
        mass = received[..., edges] / len(pair.question)
        readings["edge_mass"], readings["edge_change"] = mass.sum(-1), (mass - mass[0]).sum(-1)
        if edges[0] < start:
            readings["edge_change_before"] = (mass - mass[0])[..., 0]
    asked = keys[(keys >= pair.asked.start) & (keys < pair.asked.stop)]
    if asked.size >= _FEWEST_KEYS:
        profile = received[..., asked] / n_queries[asked]
        # A head that gives these keys nothing has no profile to scale.
        with np.errstate(invalid="ignore"):
            spread = (profile.std(-1) / profile.mean(-1)).clip(min=_FLAT)
        readings["spread_log_ratio"] = np.log2(spread / spread[0])
    return readings


class Attention(Measurement):
    reads = (SCORES, PATTERN)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        drawn = [name for name in self.conditions if name not in self.controls]
        self.examples = _Examples(self.model, self.pairs[: setup.n_examples], self.layers, drawn)
        self.result = self.new_result(_PER_PROMPT)
        if has_learned_sinks(self.model.cfg):
            self.result.include(_LEARNED_SINK)

    def read_context(self, row: int, condition: str, block: QueryBlock) -> None:
        self.examples.read(row, condition, block)

    def read_question(self, row: int, blocks: Mapping[str, QueryBlock]) -> None:
        by_query = {}
        for condition in self.conditions:
            block = blocks[condition]
            self.examples.read(row, condition, block)
            by_query[condition, "first_token_mass"] = block.pattern[..., 0]
            if block.has_sink:
                by_query[condition, "learned_sink_mass"] = block.sink_mass
            if condition != "plain":
                patterns = [blocks["plain"].pattern, block.renormalised]
                if block.has_sink:
                    patterns = [_with_sink(pattern) for pattern in patterns]
                by_query[condition, "filler_mass"] = block.filler_mass
                by_query[condition, "js_divergence"] = js_divergence(*patterns)
        # As one tensor, the statistics are summed in one step and read from a GPU once.
        self.add(row, tuple(by_query), torch.stack(list(by_query.values())).sum(-1))
        if len(self.conditions) > 1:
            self._add_received(row, blocks)

    def _add_received(self, row: int, blocks: Mapping[str, QueryBlock]) -> None:
        """Sum what each key outside the filler gets, which lines the runs up token by token."""
        pair, plain = self.pairs[row], blocks["plain"]
        counted = _counted(pair, plain.queries, window_of(self.model, plain.layer))
        weights = torch.from_numpy(counted).to(plain.pattern)
        received = [
            (without(blocks[name].pattern, blocks[name].filler, -1) * weights).sum(-2)
            for name in self.conditions
        ]
        to_last_key = (0, len(pair.prefix) + len(pair.question) - plain.queries.stop)
        self.add(row, "received", pad(torch.stack(received), to_last_key))
        self.add(row, "n_queries", pad(weights.sum(0), to_last_key))

    def finish_layer(self, row: int, layer: int) -> None:
        pair, sums = self.pairs[row], self.sums.pop(row)
        if layer in patternless(self.model.cfg):
            return
        if "received" in sums:
            received = sums.pop("received").numpy(force=True)
            n_queries = sums.pop("n_queries").numpy(force=True)
            for name, by_run in _profile_readings(pair, received, n_queries).items():
                for condition, values in zip(self.conditions, by_run, strict=True):
                    self.record(self.result, row, layer, condition, {name: values})
        statistics, totals = sums.popitem()
        means = totals.numpy(force=True) / len(pair.question)
        for (condition, name), mean in zip(statistics, means, strict=True):
            self.record(self.result, row, layer, condition, {name: mean})
        uniform = uniform_filler_mass(
            *pair.filler_span, len(pair.question), window_of(self.model, layer)
        )
        self.record(self.result, row, layer, "filled", {"uniform_filler_mass": uniform})

    def dataset(self) -> xr.Dataset:
        put_texts(self.result, self.pairs)
        result = self.result.dataset(self.setup.attrs() | {"token_scope": "question"})
        result = split_controls(result, self.controls, filled_only=_NOT_OF_THE_PLAIN_RUN)
        return result.assign(self.examples.dataset().data_vars)


ATTENTION = Analysis(
    name="attention",
    question=Question.ATTENTION,
    topic="Attention",
    variables=[*_PER_PROMPT, *_PER_EXAMPLE],
    ignores={"arm"},
    measurement=Attention,
)


class _Examples:
    """What figures show of single prompts: profiles, and whole patterns for head views."""

    def __init__(
        self, model: Model, pairs: Sequence[Pair], layers: Sequence[int], conditions: Sequence[str]
    ) -> None:
        self.model, self.pairs, self.layers = model, pairs, list(layers)
        self.conditions, longest = conditions, conditions[-1]
        shape = (len(layers), model.cfg.n_heads)
        self.received = {
            (row, name): torch.zeros(*shape, len(pair.ids(name)))
            for row, pair in enumerate(pairs)
            for name in conditions
        }
        self.edges = {(row, name): view_edges(pairs[row], name) for row, name in self.received}
        self.views = {
            (row, name): torch.zeros(*shape, len(edges) - 1, len(edges) - 1)
            for (row, name), edges in self.edges.items()
            if not row or math.prod(shape) * len(self.edges[row, longest]) ** 2 <= _MOST_VIEW_CELLS
        }
        self.members = {key: _members(self.edges[key]) for key in self.views}

    def read(self, row: int, condition: str, block: QueryBlock) -> None:
        if (row, condition) not in self.received:
            return
        place, queries = self.layers.index(block.layer), block.queries
        from_later = block.pattern.tril(queries.start - 1).sum(-2)
        self.received[row, condition][place, :, : queries.stop].add_(from_later.cpu())
        if (row, condition) in self.views:
            edges = self.edges[row, condition]
            # Only the cells of these queries, and of the keys up to them, get anything.
            first, stop = bisect_right(edges, queries.start) - 1, bisect_left(edges, queries.stop)
            members = self.members[row, condition][:, :stop].to(block.pattern)
            averaging = (members[queries] / members.sum(0))[:, first:].T
            folded = averaging @ block.pattern @ members[: queries.stop]
            self.views[row, condition][place, :, first:stop, :stop].add_(folded.cpu())

    def dataset(self) -> xr.Dataset:
        if not self.pairs:
            return xr.Dataset()
        labels = prompt_labels(self.pairs)
        cells = range(max(len(self.edges[key]) - 1 for key in self.views))
        result = ResultBuilder(
            _PER_EXAMPLE,
            example=labels,
            condition=self.conditions,
            layer=self.layers,
            head=range(self.model.cfg.n_heads),
            position=range(max(len(pair.filled_ids) for pair in self.pairs)),
            view_example=[labels[row] for row, name in self.views if name == "plain"],
            view_query=cells,
            view_key=cells,
        ).ragged("position", "view_query", "view_key")
        for (row, name), received in self.received.items():
            pair, example = self.pairs[row], labels[row]
            tokens = token_texts(self.model.tokenizer, pair.ids(name))
            n_later = torch.arange(len(tokens) - 1, 0, -1)
            result.put("profile", received[..., :-1] / n_later, example=example, condition=name)
            result.put("token", np.array(tokens, object), example=example, condition=name)
            result.put("filler_start", pair.filler_span[0], example=example)
            result.put("filler_stop", pair.filler_span[1], example=example)
            if (row, name) in self.views:
                names = _view_labels(tokens, self.edges[row, name], pair.filler_slice(name))
                cell = {"view_example": example, "condition": name}
                result.put("view_pattern", self.views[row, name], **cell)
                result.put("view_token", np.array(names, object), **cell)
        return result.dataset({})


def view_edges(pair: Pair, condition: str) -> list[int]:
    """Return the positions that bound a view's cells. A long stretch has its middle folded."""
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
