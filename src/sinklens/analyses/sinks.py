"""Attention sinks (Gu et al. 2024) and massive activations (Sun et al. 2024), under filler."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from sinklens.analyses.base.conditions import Controls
from sinklens.analyses.base.inputs import Layers, prompt_labels, warn_if_processed
from sinklens.analyses.base.measurement import Measurement, Setup
from sinklens.analyses.base.measuring import analysis, measure
from sinklens.engine.ascent import VALUES
from sinklens.engine.passes import Stretch, without
from sinklens.models.backend import PATTERN, RESID_POST, Model
from sinklens.models.devices import at_least_single
from sinklens.prompts.pairs import Pair
from sinklens.prompts.tokens import token_texts
from sinklens.results.builder import ResultBuilder

NORM_RATIO = 4
# So that a token on either side of the threshold is not taken for a change.
_LEAST_GROWTH = 2
_SLOTS = 8
_DETAILS = {
    "norm": "its residual norm",
    "plain_norm": "its residual norm in the plain run",
    "attention": "attention from later tokens, mean of heads, in its strongest layer",
    "plain_attention": "the same in the plain run",
}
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
    controls: Controls = (),
    progress: bool = False,
) -> xr.Dataset:
    """Per condition and layer: sink rate, massive activations, value drain, weighted attention.

    Positions are each run's own. `sinklens.list_new_sinks` lists the question tokens that only the
    filler turns into sinks.

    Args:
        model, pairs, layers, controls, progress: As for `measure_attention`.
    """
    return measure(model, pairs, SINKS, layers=layers, controls=controls, progress=progress)


class Sinks(Measurement):
    reads = (PATTERN, VALUES, RESID_POST)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        warn_if_processed(self.model, "its values and its residual stream")
        self.outputs: dict[tuple[int, str], list[np.ndarray]] = defaultdict(list)
        self.values: dict[tuple[int, str], Tensor] = {}
        self.gram: dict[int, Tensor] = {}
        self.new_sinks = _NewSinks(self.model, self.pairs, self.conditions)
        self.result = result = self.new_result(condition=self.conditions)
        for name, long_name in _PER_LAYER.items():
            result.declare(name, "prompt condition layer", long_name)
        for name in ("dimension", "position"):
            result.declare(
                f"peak_{name}", "prompt condition layer", f"{name} of the largest entry", -1
            )
        for name, long_name in _PER_HEAD.items():
            result.declare(name, "prompt condition layer head", long_name)

    def read_context(self, row: int, condition: str, stretch: Stretch) -> None:
        # NumPy is many times faster than torch at medians on a CPU.
        self.outputs[row, condition].append(stretch[RESID_POST].cpu().numpy())
        # Unlike in the profile, a token's attention to itself counts.
        opening = stretch.pattern[:, : max(SINK_TOKENS - stretch.queries.start, 0), 0]
        self.add(row, (condition, "sink_score"), opening.sum(-1))

    def read_question(self, row: int, runs: Mapping[str, Stretch]) -> None:
        for condition in self.conditions:
            run = runs[condition]
            self.read_context(row, condition, run)
            self.values[row, condition] = values = run[VALUES]
            weighted = run.pattern * self._output_norms(run.layer, values)[:, None]
            shares = weighted.div_(weighted.sum(-1, keepdim=True)).sum(1)
            self.add(row, (condition, "first_token_weighted_mass"), shares[:, 0])
            self.add(row, (condition, "filler_weighted_mass"), shares[:, run.filler].sum(-1))
            self.new_sinks.add_attention(row, condition, run)

    def _output_norms(
        self, layer: int, values: Float[Tensor, "kv_head key d_head"]
    ) -> Float[Tensor, "head key"]:
        """|v W_O| of every key."""
        if layer not in self.gram:
            W_O = at_least_single(self.model.blocks[layer].attn.W_O)
            self.gram = {layer: W_O @ W_O.mT}
        own = self._per_head(values)
        return torch.linalg.vecdot(own @ self.gram[layer], own).clamp(min=0).sqrt()

    def _per_head(self, grouped: Float[Tensor, "kv_head ..."]) -> Float[Tensor, "head ..."]:
        n_sharing = self.model.cfg.n_heads // len(grouped)
        return grouped.repeat_interleave(n_sharing, dim=0) if n_sharing > 1 else grouped

    def finish_layer(self, row: int, layer: int) -> None:
        pair, sums = self.pairs[row], self.sums.pop(row)
        for condition in self.conditions:
            output = np.concatenate(self.outputs.pop((row, condition)))
            self.new_sinks.finish_layer(row, layer, condition, output[-len(pair.question) :])
            score = sums[condition, "sink_score"] / min(len(output), SINK_TOKENS)
            values = {"sink_score": score, "sink_rate": (score > SINK_SCORE).double().mean()}
            for name in ("first_token_weighted_mass", "filler_weighted_mass"):
                values[name] = sums[condition, name] / len(pair.question)
            norms = self._per_head(self.values.pop((row, condition)).norm(dim=-1))
            values["first_token_value_drain"] = _drain(norms, slice(0, 1))
            values["filler_value_drain"] = _drain(norms, pair.filler_slice(condition))
            self.record(self.result, row, layer, condition, {**values, **_massive(output)})
        if layer == self.layers[-1]:
            self.new_sinks.finish(row)

    def dataset(self) -> xr.Dataset:
        attrs = self.setup.attrs("sinks")
        attrs |= {
            "token_scope": "all; question for weighted attention and new sinks",
            "sink_threshold": SINK_SCORE,
            "new_sink_norm_ratio": NORM_RATIO,
        }
        return self.result.dataset(attrs).assign(self.new_sinks.result.dataset({}).data_vars)


SINKS = analysis(Sinks)


def _drain(norms: Float[Tensor, "head key"], span: slice) -> Float[Tensor, " head"]:
    if span.start == span.stop:
        return torch.full((len(norms),), torch.nan)
    return norms[:, span].mean(-1) / without(norms, span, -1).mean(-1)


def _massive(output: Float[np.ndarray, "pos d_model"]) -> dict[str, object]:
    """Takes `output` as scratch."""
    sizes = np.abs(output, out=output)
    position, dimension = np.unravel_index(sizes.argmax(), sizes.shape)
    peak, sizes = sizes[position, dimension], sizes.ravel()
    sizes.partition(middle := sizes.size // 2)
    median = sizes[middle]
    return {
        "peak_activation": peak,
        "peak_dimension": dimension,
        "peak_position": position,
        "median_activation": median,
        "n_massive": np.count_nonzero(sizes[middle:] > max(MASSIVE_SIZE, MASSIVE_RATIO * median)),
    }


class _NewSinks:
    """Question tokens that are sinks only when something is put before the question.

    A token counts as a sink if, after some block, its residual norm is 4 times the question's
    median. Attention would not do: the last tokens have few queries, and any can look like one.
    """

    def __init__(self, model: Model, pairs: Sequence[Pair], conditions: Sequence[str]) -> None:
        self.model, self.pairs, self.conditions = model, pairs, conditions
        self.prompts = prompt_labels(pairs)
        self.received: dict[tuple[int, str], np.ndarray] = {}
        self.history: dict[tuple[int, str], dict[int, np.ndarray]] = defaultdict(dict)
        self.result = result = ResultBuilder(
            prompt=self.prompts, condition=conditions, slot=range(_SLOTS)
        ).ragged("slot")
        slots = "prompt condition slot"
        result.declare("n_new_sinks", "prompt condition", "question tokens that became sinks")
        result.declare("new_sink_token", slots, "the token, largest norm first", "")
        result.declare("new_sink_index", slots, "its place among the question tokens", -1)
        result.declare(
            "new_sink_layer", slots, "the layer after which its norm stands out most", -1
        )
        for name, long_name in _DETAILS.items():
            result.declare(f"new_sink_{name}", slots, long_name, summary="no")

    def add_attention(self, row: int, condition: str, rows: Stretch) -> None:
        total = self.received.setdefault((row, condition), np.zeros(len(self.pairs[row].question)))
        from_later = rows.pattern.mean(0).tril(rows.queries.start - 1).sum(0)[rows.filler.stop :]
        total[: len(from_later)] += from_later.cpu().numpy()

    def finish_layer(
        self, row: int, layer: int, condition: str, question: Float[np.ndarray, "query d_model"]
    ) -> None:
        norms = np.sqrt(np.vecdot(question, question))
        n_later = np.arange(len(norms))[::-1].clip(min=1)
        attention = self.received.pop((row, condition)) / n_later
        self.history[row, condition][layer] = np.stack([norms, norms / np.median(norms), attention])

    def finish(self, row: int) -> None:
        layers = list(self.history[row, "plain"])
        runs = {
            name: np.stack(list(self.history.pop((row, name)).values()), axis=1)
            for name in self.conditions
        }
        plain_norms, plain_ratios, plain_attention = runs["plain"]
        for condition, (norms, ratios, attention) in runs.items():
            peak = ratios.argmax(0), np.arange(ratios.shape[1])
            is_new = (ratios[peak] >= NORM_RATIO) & (plain_ratios.max(0) < NORM_RATIO)
            is_new &= ratios[peak] >= _LEAST_GROWTH * plain_ratios[peak]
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
                "attention": attention.max(0)[found],
                "plain_attention": plain_attention.max(0)[found],
            }
            for name, values in details.items():
                self.result.put(f"new_sink_{name}", values, **cell)
