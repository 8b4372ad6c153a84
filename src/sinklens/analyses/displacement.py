"""How filler moves each head's output, and whether the move is affine (Shi et al. 2025).

The baseline run has pattern a and values v; the filled run has b and v'. With R the keys outside
the filler F, lambda = sum_R b, c = b / lambda on R and sigma = sum_F b v':

    z_filled - z_baseline = (lambda - 1) z_baseline       scale
                          + sigma                         bias
                          + lambda sum_R (c - a) v        reweighting
                          + lambda sum_R c (v' - v)       value

The paper's claim keeps the first two terms. Everything here is at `hook_z`, before W_O.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from sinklens.analyses.base.conditions import PLAIN, POSITION, Controls
from sinklens.analyses.base.declaration import Analysis
from sinklens.analyses.base.inputs import Layers, prompt_labels, warn_if_processed
from sinklens.analyses.base.measurement import N_EXAMPLES, Measurement, Setup
from sinklens.analyses.base.measuring import measure_alone
from sinklens.engine.layers import VALUES
from sinklens.engine.passes import QueryBlock, without
from sinklens.errors import SinklensWarning, Undefined, check_choice
from sinklens.models.backend import PATTERN, SCORES, Z
from sinklens.models.config import patternless
from sinklens.models.devices import double
from sinklens.models.model import Model
from sinklens.models.parts import Part, require
from sinklens.prompts.pairs import Pair
from sinklens.prompts.tokens import token_texts
from sinklens.results.builder import ResultBuilder
from sinklens.results.controls import split_controls
from sinklens.results.variables import Question, Variable

# More arrows than this cannot be told apart, so a longer question is sampled evenly.
_MAX_QUERIES = 128
BASELINES = {condition.name: condition for condition in (PLAIN, POSITION)}
TERMS = ("scale", "bias", "reweighting", "value")
_PER_HEAD, _MISSED = "prompt condition layer head", "displacement that the affine claim misses"
_PER_PROMPT = [
    Variable(
        "relative_norm",
        _PER_HEAD,
        "displacement over the output's norm",
        compared="filled",
        needs_contrast=True,
    ),
    Variable("cosine", _PER_HEAD, "cosine between the two outputs", needs_contrast=True),
    Variable("lambda", _PER_HEAD, "attention left outside the filler", needs_filler=True),
    Variable("affine_error", _PER_HEAD, _MISSED, compared="filled", needs_filler=True),
    Variable("share", "prompt layer head term", "share of the displacement", needs_filler=True),
    Variable("affine_error_by_baseline", "prompt baseline layer head", _MISSED, needs_filler=True),
]
_PER_EXAMPLE = [
    Variable(
        "plane", "example condition layer head query component", "PCA coordinate", needs_filler=True
    ),
    Variable(
        "explained_variance",
        "example layer head component",
        "explained variance",
        needs_filler=True,
    ),
    Variable("query_token", "example query", "question token", "", needs_filler=True),
]


def measure_displacement(
    model: Model,
    pairs: Iterable[Pair],
    layers: Layers = None,
    baseline: str = "plain",
    *,
    controls: Controls = (),
    n_examples: int = N_EXAMPLES,
    progress: bool = False,
) -> xr.Dataset:
    """Per prompt and head: how far its output moves on the question tokens, and by which terms.

    `share` is signed and sums to 1 over the terms. `affine_error` is 0 where the claim holds.
    Both are NaN for a head that moves by no more than rounding error.

    Args:
        model, pairs, layers, controls, progress: As for `measure_attention`.
        baseline: The "plain" run, or the "position" control, which takes the shift in position out.
        n_examples: How many of the first prompts also get their outputs on a PCA `plane`.
    """
    setup = Setup(model, pairs, layers, controls, n_examples=n_examples)
    return measure_alone(DISPLACEMENT, setup, progress, baseline=baseline)


def _inner_products(base: QueryBlock, run: QueryBlock) -> Float[Tensor, "head vector vector"]:
    """Of the four terms, the baseline's output, the run's output, and their difference."""
    kept = run.kept_mass.unsqueeze(-1)
    # 1 - lambda loses every digit when the filler gets almost no attention.
    lost = run.filler_mass.unsqueeze(-1) if run.is_softmax else 1 - kept
    before, after, all_values = base[Z].transpose(0, 1), run[Z].transpose(0, 1), run[VALUES]
    values, new_values = without(base[VALUES], base.filler, 1), without(all_values, run.filler, 1)
    vectors = before.new_empty(7, *before.shape)
    torch.mul(before, -lost, out=vectors[0])
    vectors[1] = _mix(run.pattern[..., run.filler], all_values[:, run.filler])
    torch.mul(_mix(run.renormalised - base.renormalised, values), kept, out=vectors[2])
    torch.mul(_mix(run.renormalised, new_values - values), kept, out=vectors[3])
    vectors[4], vectors[5] = before, after
    torch.sub(vectors[5], vectors[4], out=vectors[6])
    flat = double(vectors).flatten(2).transpose(0, 1)
    return flat @ flat.mT


def _mix(
    weights: Float[Tensor, "head query key"], values: Float[Tensor, "kv_head key d_head"]
) -> Float[Tensor, "head query d_head"]:
    n_heads, n_queries, n_keys = weights.shape
    grouped = weights.reshape(len(values), n_heads // len(values) * n_queries, n_keys)
    return (grouped @ values).view(n_heads, n_queries, -1)


class Displacement(Measurement):
    reads = (SCORES, PATTERN, Z, VALUES)

    def __init__(self, setup: Setup, baseline: str = "plain") -> None:
        check_choice("baseline", baseline, BASELINES)
        super().__init__(setup)
        self.compared = [name for name in self.conditions if name != "plain"]
        if not self.compared:
            raise Undefined(
                "Displacement is a change from the plain run, and there is no other. Give a filler "
                "of one token or more, or a condition such as keep_window(32).",
                result="displacement",
            )
        if not setup.has_filler:
            baseline = "plain"
        warn_if_processed(self.model, "its values, and so its displacement")
        if BASELINES[baseline].interventions:
            require(self.model, [Part.KEY_MASKS], f"The {baseline} baseline")
        self.baseline = baseline
        baselines = list(BASELINES) if POSITION in setup.controls else [baseline]
        self.conditions = list(dict.fromkeys([*baselines, *self.compared]))
        self.comparisons = [(name, "filled") for name in baselines] if setup.has_filler else []
        self.comparisons += [(baseline, name) for name in self.controls]
        n_examples = setup.n_examples if setup.has_filler else 0
        self.examples = _Examples(self.model, self.pairs[:n_examples], self.layers)
        self.layers = [each for each in self.layers if each not in patternless(self.model.cfg)]
        self.broken: dict[int, set[int]] = defaultdict(set)
        self.result = self.new_result(
            _PER_PROMPT,
            condition=self.compared,
            layer=setup.layers,
            term=TERMS,
            baseline=baselines,
        )

    def read_question(self, row: int, runs: Mapping[str, QueryBlock]) -> None:
        for baseline, name in self.comparisons:
            self.add(row, (baseline, name), _inner_products(runs[baseline], runs[name]))
        for name in self.compared:
            self.add(row, name, runs[name].kept_mass.sum(-1))
        if self.setup.has_filler:
            self.examples.keep(row, runs[self.baseline], runs["filled"])

    def finish_layer(self, row: int, layer: int) -> None:
        sums = self.sums.pop(row)
        cell = {"prompt": self.prompts[row], "layer": layer}
        for baseline, name in self.comparisons:
            values = self._statistics(layer, sums[baseline, name].cpu().numpy())
            values["lambda"] = sums[name] / len(self.pairs[row].question)
            if name == "filled":
                error = values["affine_error"]
                self.result.put("affine_error_by_baseline", error, baseline=baseline, **cell)
            else:
                del values["share"]
            if baseline == self.baseline:
                self.record(self.result, row, layer, name, values)
        self.examples.finish_layer(row, layer)

    @np.errstate(invalid="ignore", divide="ignore")
    def _statistics(
        self, layer: int, products: Float[np.ndarray, "head vector vector"]
    ) -> dict[str, Any]:
        base, run, moved = products.diagonal(0, 1, 2)[:, 4:].T
        projections = products[:, :4, :4].sum(-1)
        total, missed = projections.sum(-1), np.maximum(products[:, 2:4, 2:4].sum((1, 2)), 0)

        epsilon = torch.finfo(self.model.cfg.dtype).eps
        # The affine terms stay exact however small; the other two are differences, and do not.
        only_noise = (missed > 0) & (total < epsilon**2 * base)
        unexplained = total - 2 * products[:, :4, 6].sum(-1) + moved
        broken = unexplained > max(1e-3, 8 * epsilon) ** 2 * (base + run)
        if broken.any():
            self.broken[layer].update(np.flatnonzero(broken).tolist())
        total = np.where(only_noise | broken | (total <= 0), np.nan, total)
        return {
            "relative_norm": np.sqrt(moved / np.where(base == 0, np.nan, base)),
            "cosine": products[:, 4, 5] / np.sqrt(base * run),
            "affine_error": np.sqrt(missed / total),
            "share": projections / total[:, None],
        }

    def dataset(self) -> xr.Dataset:
        if self.broken:
            heads = [f"{layer}.{head}" for layer, each in self.broken.items() for head in each]
            warnings.warn(
                f"The output of {len(heads)} heads ({', '.join(heads[:5])}) is not their pattern "
                "times their values, as happens under a hook on hook_z. Their shares and affine "
                "errors are NaN.",
                SinklensWarning,
                stacklevel=4,
            )
        attrs = self.setup.attrs()
        attrs |= {"token_scope": "question", "baseline": self.baseline, "space": "hook_z"}
        filled_only = [variable.name for variable in _PER_PROMPT]
        result = split_controls(self.result.dataset(attrs), self.controls, filled_only)
        return result.assign(self.examples.dataset().data_vars)


DISPLACEMENT = Analysis(
    name="displacement",
    question=Question.ATTENTION,
    topic="Displacement",
    variables=[*_PER_PROMPT, *_PER_EXAMPLE],
    ignores={"arm"},
    study_keys=["baseline"],
    measurement=Displacement,
)


def principal_plane(
    points: Float[Tensor, "head point d_head"],
) -> tuple[Float[Tensor, "head point component"], Float[Tensor, "head component"]]:
    """Coordinates on the first two principal components, and the variance that each explains."""
    points = points.cpu().double()
    points = points - points.mean(1, keepdim=True)
    variances, axes = torch.linalg.eigh(points.mT @ points)
    plane = points @ axes[..., [-1, -2]]
    # A component's sign is arbitrary. Fixing it keeps the figure the same from run to run.
    plane *= plane.gather(1, plane.abs().argmax(1, keepdim=True)).sign()
    return plane, variances[:, [-1, -2]].clamp(min=0) / variances.sum(-1, keepdim=True)


class _Examples:
    """What the figure shows: each head's outputs in both runs, on one PCA plane."""

    def __init__(self, model: Model, pairs: Sequence[Pair], layers: Sequence[int]) -> None:
        self.labels = prompt_labels(pairs)
        self.queries = [_sampled(len(pair.question)) for pair in pairs]
        self.outputs: dict[int, Tensor] = {}
        self.result = result = ResultBuilder(
            _PER_EXAMPLE,
            example=self.labels,
            condition=["plain", "filled"],
            layer=layers,
            head=range(model.cfg.n_heads),
            query=range(max(map(len, self.queries), default=0)),
            component=[0, 1],
        ).ragged("query")
        for label, pair, queries in zip(self.labels, pairs, self.queries, strict=True):
            tokens = token_texts(model.tokenizer, [pair.question[query] for query in queries])
            result.put("query_token", np.array(tokens, object), example=label)

    def keep(self, row: int, baseline: QueryBlock, filled: QueryBlock) -> None:
        if row >= len(self.labels):
            return
        z, start = filled[Z], filled.queries.start - filled.filler.stop
        # Allocated once, because a tensor kept from every block of queries would fragment the heap.
        if row not in self.outputs:
            self.outputs[row] = z.new_empty(2, self.queries[row][-1] + 1, *z.shape[1:])
        self.outputs[row][:, start : start + len(z)] = torch.stack([baseline[Z], z])

    def finish_layer(self, row: int, layer: int) -> None:
        if row not in self.outputs:
            return
        outputs = self.outputs.pop(row)[:, self.queries[row]]
        plane, explained = principal_plane(outputs.flatten(0, 1).transpose(0, 1))
        cell = {"example": self.labels[row], "layer": layer}
        self.result.put("plane", plane.unflatten(1, (2, -1)).transpose(0, 1), **cell)
        self.result.put("explained_variance", explained, **cell)

    def dataset(self) -> xr.Dataset:
        return self.result.dataset({}) if self.labels else xr.Dataset()


def _sampled(n_queries: int) -> list[int]:
    return np.linspace(0, n_queries - 1, min(n_queries, _MAX_QUERIES)).round().astype(int).tolist()
