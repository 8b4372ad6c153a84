"""Attention sinks (Gu et al. 2024) and massive activations (Sun et al. 2024), under filler."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float
from torch import Tensor

from sinklens.analyses.base.conditions import Controls
from sinklens.analyses.base.declaration import Analysis
from sinklens.analyses.base.inputs import Layers, prompt_labels, warn_if_processed
from sinklens.analyses.base.measurement import TEXT_VARIABLES, Measurement, Setup, put_texts
from sinklens.analyses.base.measuring import measure_alone
from sinklens.analyses.base.sink_rules import (
    SINK_SCORE,
    ReceivedAttention,
    largest_entries,
    share_with_sink,
)
from sinklens.engine.layers import VALUES
from sinklens.engine.passes import QueryBlock
from sinklens.models.backend import PATTERN, RESID_POST
from sinklens.models.config import patternless
from sinklens.models.devices import at_least_single
from sinklens.models.model import Model, output_weights, window_of
from sinklens.models.parts import Part
from sinklens.prompts.pairs import Pair
from sinklens.prompts.tokens import token_texts
from sinklens.results.builder import ResultBuilder
from sinklens.results.variables import Question, Variable

NORM_RATIO = 4
# So that a token on either side of the threshold is not taken for a change.
_LEAST_GROWTH = 2
_SLOTS = 8
SINK_TOKENS = 64

_LAYER, _HEAD = "prompt condition layer", "prompt condition layer head"
_SLOT = "prompt condition slot"
_OF_EACH_RUN = [
    Variable(
        "sink_rate", _LAYER, "share of heads for which the first token is a sink", compared="change"
    ),
    Variable(
        "peak_activation",
        _LAYER,
        "size of the largest entry of the block's output",
        compared="plain",
    ),
    Variable("median_activation", _LAYER, "median size of an entry of the block's output"),
    Variable("n_massive", _LAYER, "massive entries in the block's output"),
    Variable("peak_dimension", _LAYER, "dimension of the largest entry", -1),
    Variable("peak_position", _LAYER, "position of the largest entry", -1),
    Variable("sink_score", _HEAD, "attention on the first token, from 64 question tokens"),
    Variable("first_token_value_drain", _HEAD, "first token's value norm over the others' mean"),
    Variable(
        "filler_value_drain", _HEAD, "filler's mean value norm over the others'", needs_filler=True
    ),
    Variable("first_token_weighted_mass", _HEAD, "first token's share of norm-weighted attention"),
    Variable(
        "filler_weighted_mass",
        _HEAD,
        "filler's share of norm-weighted attention",
        needs_filler=True,
    ),
]
_OF_NEW_SINKS = [
    Variable(
        "n_new_sinks", "prompt condition", "question tokens that became sinks", compared="filled"
    ),
    Variable("new_sink_token", _SLOT, "the token, largest norm first", ""),
    Variable("new_sink_index", _SLOT, "its place among the question tokens", -1),
    Variable("new_sink_layer", _SLOT, "the layer after which its norm stands out most", -1),
    Variable("new_sink_norm", _SLOT, "its residual norm", summary=False),
    Variable("new_sink_plain_norm", _SLOT, "its residual norm in the plain run", summary=False),
    Variable(
        "new_sink_attention",
        _SLOT,
        "attention from later tokens, mean of heads, in its strongest layer",
        summary=False,
    ),
    Variable("new_sink_plain_attention", _SLOT, "the same in the plain run", summary=False),
]
_VARIABLES = [
    *_OF_EACH_RUN,
    *(replace(variable, needs_contrast=True) for variable in _OF_NEW_SINKS),
    *TEXT_VARIABLES,
]


def measure_sinks(
    model: Model,
    pairs: Iterable[Pair],
    layers: Layers = None,
    *,
    controls: Controls = (),
    progress: bool = False,
) -> xr.Dataset:
    """Per condition and layer: sink rate, massive activations, value drain, weighted attention.

    Positions are each run's own. `sinklens.list_new_sinks` lists the question tokens that only the
    filler turns into sinks.

    Args:
        model, pairs, layers, controls, progress: As for `measure_attention`.
    """
    return measure_alone(SINKS, Setup(model, pairs, layers, controls), progress)


class Sinks(Measurement):
    reads = (PATTERN, VALUES, RESID_POST)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        warn_if_processed(self.model, "its values and its residual stream")
        self.outputs: dict[tuple[int, str], list[Tensor]] = defaultdict(list)
        self.on_first_token: dict[tuple[int, str], ReceivedAttention] = {}
        self.values: dict[tuple[int, str], Tensor] = {}
        self.roots: dict[int, Tensor] = {}
        self.totals: dict[tuple[int, str], dict[str, Any]] = defaultdict(dict)
        self.result = self.new_result(_VARIABLES, slot=range(_SLOTS)).ragged("slot")
        self.new_sinks = _NewSinks(self.model, self.pairs, self.conditions, self.result)

    def read_context(self, row: int, condition: str, block: QueryBlock) -> None:
        self.outputs[row, condition].append(block[RESID_POST])

    def read_question(self, row: int, runs: Mapping[str, QueryBlock]) -> None:
        for condition in self.conditions:
            run = runs[condition]
            self.read_context(row, condition, run)
            if (row, condition) not in self.on_first_token:
                # These are the same tokens in every condition, however long its filler is.
                n_counted = min(len(self.pairs[row].question), SINK_TOKENS)
                queries = range(run.filler.stop, run.filler.stop + n_counted)
                window = window_of(self.model, run.layer)
                self.on_first_token[row, condition] = ReceivedAttention(1, queries, window)
            self.on_first_token[row, condition].add(run)
            self.values[row, condition] = values = run[VALUES]
            norms = self._output_norms(run.layer, values).unsqueeze(-1)
            # Each key's share of |A v W_O|, summed over the queries.
            shares = (
                ((run.pattern @ norms).reciprocal_().mT @ run.pattern * norms.mT)[:, 0]
                .cpu()
                .numpy()
            )
            self._add(row, condition, "first_token_weighted_mass", shares[:, 0])
            self._add(row, condition, "filler_weighted_mass", shares[:, run.filler].sum(-1))
            self.new_sinks.add_attention(row, condition, run)

    def _add(self, row: int, condition: str, name: str, part: Float[np.ndarray, " head"]) -> None:
        totals = self.totals[row, condition]
        totals[name] = totals.get(name, 0) + part

    def _output_norms(
        self, layer: int, values: Float[Tensor, "kv_head key d_head"]
    ) -> Float[Tensor, "head key"]:
        """|v W_O| of every key."""
        if layer in patternless(self.model.cfg):
            return values.new_full((self.model.cfg.n_heads, values.shape[1]), torch.nan)
        if layer not in self.roots:
            # R of W_O^T = Q R has the same norms, and is only d_head wide.
            W_O = at_least_single(output_weights(self.model, layer))
            roots = torch.linalg.qr(W_O.mT.cpu(), mode="r").R.mT.to(W_O.device)
            self.roots = {layer: roots.unflatten(0, (len(values), -1)).transpose(1, 2).flatten(2)}
        projected = (values @ self.roots[layer]).unflatten(
            -1, (self.model.cfg.n_heads // len(values), -1)
        )
        return torch.linalg.vector_norm(projected, dim=-1).mT.flatten(0, 1)

    def finish_layer(self, row: int, layer: int) -> None:
        pair, n_heads = self.pairs[row], self.model.cfg.n_heads
        for condition in self.conditions:
            output = torch.cat(self.outputs.pop((row, condition)))
            self.new_sinks.finish_layer(row, layer, condition, output[-len(pair.question) :])
            totals = self.totals.pop((row, condition))
            score = self.on_first_token.pop((row, condition)).scores()[:, 0]
            values = {name: total / len(pair.question) for name, total in totals.items()}
            values |= {"sink_score": score, "sink_rate": share_with_sink(score)}
            norms = (
                torch.linalg.vector_norm(self.values.pop((row, condition)), dim=-1).cpu().numpy()
            )
            for name, span in (
                ("first_token", slice(0, 1)),
                ("filler", pair.filler_slice(condition)),
            ):
                values[f"{name}_value_drain"] = _drain(norms, span).repeat(n_heads // len(norms))
            self.record(self.result, row, layer, condition, {**values, **_massive(output)})
        if layer == self.layers[-1]:
            self.new_sinks.finish(row)

    def dataset(self) -> xr.Dataset:
        attrs = self.setup.attrs()
        attrs |= {
            "token_scope": "all; question for the sink rate, weighted attention and new sinks",
            "sink_threshold": SINK_SCORE,
            "sink_rate_over": f"the first {SINK_TOKENS} question tokens, the same in every run",
            "new_sink_norm_ratio": NORM_RATIO,
        }
        put_texts(self.result, self.pairs)
        return self.result.dataset(attrs)


SINKS = Analysis(
    name="sinks",
    question=Question.SINKS,
    topic="Sinks",
    variables=_VARIABLES,
    method_version=3,
    ignores={"arm"},
    requires={Part.OUTPUT_WEIGHTS},
    measurement=Sinks,
)


@np.errstate(invalid="ignore", divide="ignore")
def _drain(norms: Float[np.ndarray, "head key"], span: slice) -> Float[np.ndarray, " head"]:
    """The mean norm within the span over that outside it; NaN where either is empty."""
    inside, n_inside = norms[:, span].sum(-1, dtype=float), span.stop - span.start
    outside = norms.sum(-1, dtype=float) - inside
    return (inside / n_inside) / (outside / (norms.shape[1] - n_inside))


def _median(values: Float[np.ndarray, " size"]) -> Any:
    """As `np.median`, which takes many times as long on a few values."""
    ordered = np.sort(values)
    return (ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def _massive(output: Float[Tensor, "pos d_model"]) -> dict[str, object]:
    largest = largest_entries(output, 1)
    return {
        "peak_activation": abs(largest.values[0]),
        "peak_dimension": largest.dimensions[0],
        "peak_position": largest.positions[0],
        "median_activation": largest.median,
        "n_massive": largest.n_massive,
    }


def are_new_sinks(
    plain: Float[np.ndarray, "layer token"], filled: Float[np.ndarray, "layer token"]
) -> Bool[np.ndarray, " token"]:
    """From each question token's residual norm over the question's median, in both runs."""
    peak = filled.argmax(0), np.arange(filled.shape[1])
    has_grown = filled[peak] >= _LEAST_GROWTH * plain[peak]
    return (filled[peak] >= NORM_RATIO) & (plain.max(0) < NORM_RATIO) & has_grown


class _NewSinks:
    """Question tokens that are sinks only when something is put before the question.

    A token counts as a sink if, after some block, its residual norm is 4 times the question's
    median. Attention would not do: the last tokens have few queries, and any can look like one.
    """

    def __init__(
        self, model: Model, pairs: Sequence[Pair], conditions: Sequence[str], result: ResultBuilder
    ) -> None:
        self.model, self.pairs, self.conditions, self.result = model, pairs, conditions, result
        self.prompts = prompt_labels(pairs)
        self.received: dict[tuple[int, str], np.ndarray] = {}
        self.history: dict[tuple[int, str], dict[int, np.ndarray]] = defaultdict(dict)

    def add_attention(self, row: int, condition: str, rows: QueryBlock) -> None:
        total = self.received.setdefault((row, condition), np.zeros(len(self.pairs[row].question)))
        from_later = (
            rows.pattern[..., rows.filler.stop :]
            .sum(0)
            .tril_(rows.queries.start - rows.filler.stop - 1)
        )
        total[: from_later.shape[1]] += from_later.sum(0).cpu().numpy() / len(rows.pattern)

    def finish_layer(
        self, row: int, layer: int, condition: str, question: Float[Tensor, "query d_model"]
    ) -> None:
        norms = torch.linalg.vector_norm(question, dim=-1).cpu().numpy()
        n_later = np.arange(len(norms))[::-1].clip(min=1)
        attention = self.received.pop((row, condition)) / n_later
        self.history[row, condition][layer] = np.stack([norms, norms / _median(norms), attention])

    def finish(self, row: int) -> None:
        layers = list(self.history[row, "plain"])
        runs = {
            name: np.stack(list(self.history.pop((row, name)).values()), axis=1)
            for name in self.conditions
        }
        plain_norms, plain_ratios, plain_attention = runs["plain"]
        for condition, (norms, ratios, attention) in runs.items():
            peak = ratios.argmax(0), np.arange(ratios.shape[1])
            is_new = are_new_sinks(plain_ratios, ratios)
            cell = {"prompt": self.prompts[row], "condition": condition}
            self.result.put("n_new_sinks", is_new.sum(), **cell)
            found = sorted(np.flatnonzero(is_new), key=lambda index: -norms[peak][index])[:_SLOTS]
            if not found:
                continue
            tokens = token_texts(self.model.tokenizer, [self.pairs[row].question[i] for i in found])
            details = {
                "token": np.array(tokens, object),
                "index": found,
                "layer": np.array(layers)[peak[0][found]],
                "norm": norms[peak][found],
                "plain_norm": plain_norms[peak][found],
                "attention": np.fmax.reduce(attention)[found],
                "plain_attention": np.fmax.reduce(plain_attention)[found],
            }
            for name, values in details.items():
                self.result.put(f"new_sink_{name}", values, **cell)
