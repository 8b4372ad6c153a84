"""Where a model's sinks and massive activations are, on windows of text."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from sinklens.analyses.base.measurement import Measurement, Setup
from sinklens.analyses.base.sink_rules import (
    SINK_SCORE,
    ReceivedAttention,
    largest_entries,
    share_with_sink,
)
from sinklens.engine.passes import QueryBlock, run_pass
from sinklens.models.backend import PATTERN, RESID_POST
from sinklens.models.config import patternless
from sinklens.models.model import Model, window_of
from sinklens.prompts.pairs import Pair
from sinklens.prompts.tokens import adds_bos, token_texts
from sinklens.prompts.windows import with_tokens
from sinklens.results.variables import Variable

N_LARGEST = 5
FEWEST_QUERIES = 32
"""A sink needs this many tokens after it. With only a few, any token can look like one."""
GU_TOKENS = 64

_HEAD, _LAYER, _RANKED = "prompt layer head", "prompt layer", "prompt layer rank"
_GU_SINK_RATE = Variable(
    "gu_sink_rate", _LAYER, "Gu et al.'s sink rate, of the first token", compared="plain"
)
SURVEY_VARIABLES = [
    Variable("sink_score", _HEAD, "attention on the head's most attended token", compared="plain"),
    Variable("sink_position", _HEAD, "that token's position", -1),
    Variable("first_token_score", _HEAD, "attention on the first token"),
    Variable("learned_sink_score", _HEAD, "attention on the head's learned sink", summary=False),
    Variable(
        "late_sink_score",
        _HEAD,
        "attention on the most attended token, once the first is out of a sliding layer's view",
        summary=False,
    ),
    Variable("late_sink_position", _HEAD, "that token's position", -1),
    Variable("sink_rate", _LAYER, "share of heads that have a sink", compared="plain"),
    _GU_SINK_RATE,
    Variable("token_sink_rate", "prompt token", "share of heads whose sink it is", summary=False),
    Variable("peak_activation", _LAYER, "size of the block's largest entry", compared="plain"),
    Variable("median_activation", _LAYER, "median size of an entry of the block's output"),
    Variable("n_massive", _LAYER, "massive entries in the block's output"),
    Variable("largest_value", _RANKED, "the largest entries, with their signs", summary=False),
    Variable("largest_position", _RANKED, "their positions", -1),
    Variable("largest_dimension", _RANKED, "their dimensions", -1),
    Variable("ordinary_value", _RANKED, "a random entry of the same token", summary=False),
    Variable("ordinary_dimension", _RANKED, "its dimension", -1),
    Variable("own_window", "layer", "the layer's sliding window, or 0 if it has none", 0),
    Variable("tokens", "prompt", "the window's tokens, as a JSON list", ""),
]


def survey_sinks(model: Model, windows: Sequence[Pair], seed: int) -> xr.Dataset:
    """Measure every variable of `SURVEY_VARIABLES` on these windows."""
    survey = _Survey(Setup(model, windows), seed)
    gu_rate = _GuSinkRate(Setup(model, [_as_gu_et_al_cut_it(window) for window in windows]))
    for observer in (survey, gu_rate):
        run_pass(model, observer.pairs, {}, [observer])
    return survey.dataset().assign(gu_rate.dataset().data_vars)


@dataclass(frozen=True)
class LayerSinks:
    """What one layer shows of one window in one condition.

    Attributes:
        scores: The score of each key that has enough tokens after it.
        learned: The mean attention that goes to the head's learned sink, which is 0 without one.
        output: The block's output, on the model's device.
    """

    scores: Float[np.ndarray, "head key"]
    learned: Float[np.ndarray, " head"]
    output: Float[Tensor, "pos d_model"]


class SinkObserver(Measurement):
    """Scores the keys of each window, layer and condition, and hands them to `read_layer`."""

    reads = (PATTERN, RESID_POST)

    def __init__(self, setup: Setup, conditions: Sequence[str]) -> None:
        super().__init__(setup)
        self.conditions = list(conditions)
        self.n_tokens = len(self.pairs[0].plain_ids)
        self.n_scored = self.n_tokens - FEWEST_QUERIES
        self._received: dict[tuple[int, str], ReceivedAttention] = {}
        self._outputs: dict[tuple[int, str], list[Tensor]] = defaultdict(list)

    def read_layer(self, row: int, layer: int, condition: str, sinks: LayerSinks) -> None:
        raise NotImplementedError

    def read_context(self, row: int, condition: str, block: QueryBlock) -> None:
        if (row, condition) not in self._received:
            window = window_of(self.model, block.layer)
            queries = range(self.n_tokens)
            self._received[row, condition] = ReceivedAttention(self.n_scored, queries, window)
        self._received[row, condition].add(block)
        self._outputs[row, condition].append(block[RESID_POST])
        if block.has_sink:
            self.add(row, condition, block.sink_mass.sum(-1))

    def read_question(self, row: int, blocks: Mapping[str, QueryBlock]) -> None:
        for condition in self.conditions:
            self.read_context(row, condition, blocks[condition])

    def finish_layer(self, row: int, layer: int) -> None:
        on_learned_sinks = self.sums.pop(row, {})
        for condition in self.conditions:
            scores = self._received.pop((row, condition)).scores()
            # A layer with no attention keeps its NaN.
            learned = 0 * scores[:, 0]
            if on_learned_sinks:
                learned = on_learned_sinks[condition].cpu().numpy() / self.n_tokens
            output = torch.cat(self._outputs.pop((row, condition)))
            self.read_layer(row, layer, condition, LayerSinks(scores, learned, output))


class SinkCounts:
    """Counts, over layers, the heads whose sink is each token, and those with a learned one."""

    def __init__(self, n_keys: int) -> None:
        self._n_by_token, self._n_learned, self._n_heads = np.zeros(n_keys), 0, 0

    def add(self, sinks: LayerSinks) -> None:
        self._n_by_token += (sinks.scores > SINK_SCORE).sum(0)
        self._n_learned += int((sinks.learned > SINK_SCORE).sum())
        # A layer with no attention has NaN for its scores.
        self._n_heads += int(np.isfinite(sinks.learned).sum())

    @property
    def token_shares(self) -> Float[np.ndarray, " key"]:
        return self._n_by_token / self._n_heads

    @property
    def learned_share(self) -> float:
        return self._n_learned / self._n_heads


class _Survey(SinkObserver):
    def __init__(self, setup: Setup, seed: int) -> None:
        super().__init__(setup, ["plain"])
        self.result = self.new_result(
            SURVEY_VARIABLES, token=range(self.n_scored), rank=range(N_LARGEST)
        )
        self.counts = [SinkCounts(self.n_scored) for _ in self.pairs]
        self.random_dimensions = np.random.default_rng(seed).permutation(self.model.cfg.d_model)
        self._from_late_queries: dict[int, ReceivedAttention] = {}

    def read_context(self, row: int, condition: str, block: QueryBlock) -> None:
        super().read_context(row, condition, block)
        window = window_of(self.model, block.layer)
        if window is None or self.n_tokens - window < FEWEST_QUERIES:
            return
        if row not in self._from_late_queries:
            queries = range(window, self.n_tokens)
            self._from_late_queries[row] = ReceivedAttention(self.n_scored, queries, window)
        self._from_late_queries[row].add(block)

    def read_layer(self, row: int, layer: int, condition: str, sinks: LayerSinks) -> None:
        self.counts[row].add(sinks)
        best = sinks.scores.max(-1)
        values = {
            "sink_score": best,
            "sink_position": np.where(np.isnan(best), -1, sinks.scores.argmax(-1)),
            "first_token_score": sinks.scores[:, 0],
            "learned_sink_score": sinks.learned,
            "sink_rate": share_with_sink(np.maximum(best, sinks.learned)),
        }
        if late := self._from_late_queries.pop(row, None):
            # In a window of fewer keys than that, a key can have no more queries than the window.
            has_enough = late.n_queries >= min(FEWEST_QUERIES, late.n_queries.max())
            late_scores = late.scores() * has_enough
            values["late_sink_score"] = late_scores.max(-1)
            values["late_sink_position"] = late_scores.argmax(-1)
        for name, value in (values | self._largest(sinks.output)).items():
            self.result.put(name, value, prompt=self.prompts[row], layer=layer)

    def _largest(self, output: Float[Tensor, "pos d_model"]) -> dict[str, object]:
        largest = largest_entries(output, N_LARGEST)
        is_ordinary = ~np.isin(self.random_dimensions, largest.dimensions)
        # A very narrow model has too few other dimensions, which then repeat.
        ordinary = np.resize(self.random_dimensions[is_ordinary], N_LARGEST)
        return {
            "peak_activation": abs(largest.values[0]),
            "median_activation": largest.median,
            "n_massive": largest.n_massive,
            "largest_value": largest.values,
            "largest_position": largest.positions,
            "largest_dimension": largest.dimensions,
            "ordinary_value": output[largest.positions.tolist(), ordinary.tolist()],
            "ordinary_dimension": ordinary,
        }

    def dataset(self) -> xr.Dataset:
        for label, pair, counts in zip(self.prompts, self.pairs, self.counts, strict=True):
            tokens = json.dumps(token_texts(pair.tokenizer, pair.plain_ids))
            self.result.put("token_sink_rate", counts.token_shares, prompt=label)
            self.result.put("tokens", tokens, prompt=label)
        for layer in set(self.layers) - set(patternless(self.model.cfg)):
            self.result.put("own_window", window_of(self.model, layer) or 0, layer=layer)
        return self.result.dataset(self.setup.attrs() | {"sink_threshold": SINK_SCORE})


class _GuSinkRate(Measurement):
    """Gu et al.'s own rule: the first token's mean attention from every query, its own too."""

    reads = (PATTERN,)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.conditions, self.result = ["plain"], self.new_result([_GU_SINK_RATE])

    def read_context(self, row: int, condition: str, block: QueryBlock) -> None:
        self.add(row, condition, block.pattern[..., 0].sum(-1))

    def read_question(self, row: int, blocks: Mapping[str, QueryBlock]) -> None:
        self.read_context(row, "plain", blocks["plain"])

    def finish_layer(self, row: int, layer: int) -> None:
        scores = self.sums.pop(row)["plain"].cpu().numpy() / len(self.pairs[row].plain_ids)
        rate = share_with_sink(scores)
        self.result.put("gu_sink_rate", rate, prompt=self.prompts[row], layer=layer)

    def dataset(self) -> xr.Dataset:
        return self.result.dataset({})


def _as_gu_et_al_cut_it(window: Pair) -> Pair:
    """Return the window's first 64 tokens, with a BOS only if the tokenizer itself adds one."""
    tokenizer = window.tokenizer
    text = window.plain_ids[1:] if window.settings["bos"] == "yes" else window.plain_ids
    own_start = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
    return with_tokens(window, [*own_start, *text][:GU_TOKENS])
