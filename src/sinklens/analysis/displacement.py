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

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from sinklens.analysis.displacement_examples import DisplacementExamples
from sinklens.analysis.inputs import Layers, provenance, warn_if_processed
from sinklens.analysis.measurement import N_EXAMPLES, Measurement
from sinklens.errors import SinklensWarning, check_choice
from sinklens.models.blocks import Model
from sinklens.models.devices import double
from sinklens.models.streams import Rows, without
from sinklens.prompts.pairs import Pair

BASELINES = ("plain", "position")
TERMS = ("scale", "bias", "reweighting", "value")
_WITH_CONTROLS = {
    "relative_norm": "displacement over the output's norm",
    "cosine": "cosine between the two outputs",
    "lambda": "attention left outside the filler",
    "affine_error": "displacement that the affine claim misses",
}


def measure_displacement(
    model: Model,
    pairs: Iterable[Pair],
    layers: Layers = None,
    baseline: str = "plain",
    *,
    controls: Sequence[str] = (),
    n_examples: int = N_EXAMPLES,
    progress: bool = False,
) -> xr.Dataset:
    """Per prompt and head: how far its output moves on the question tokens, and by which terms.

    `baseline` is the "plain" run, or the "position" control, which takes the shift in position out.
    `share` is signed and sums to 1 over the terms. `affine_error` is 0 where the claim holds.
    Both are NaN for a head that moves by no more than rounding error.
    """
    return Displacement(model, pairs, layers, baseline, controls, n_examples).run(progress)


def decompose(base: Rows, run: Rows) -> Float[Tensor, "head term query d_head"]:
    kept = _kept_mass(run).unsqueeze(-1)
    # 1 - lambda loses every digit when the filler gets almost no attention.
    lost = 1 - kept if run.scores is None else run.filler_mass.unsqueeze(-1)
    values, new_values = without(base.values, base.filler, 0), without(run.values, run.filler, 0)
    terms = [
        -lost * base.z.transpose(0, 1),
        _mix(run.pattern[..., run.filler], run.values[run.filler]),
        kept * _mix(run.renormalised - base.renormalised, values),
        kept * _mix(run.renormalised, new_values - values),
    ]
    return torch.stack(terms, dim=1)


def _kept_mass(run: Rows) -> Float[Tensor, "head query"]:
    before, after = run.pattern[..., : run.filler.start], run.pattern[..., run.filler.stop :]
    return before.sum(-1) + after.sum(-1)


def _mix(
    weights: Float[Tensor, "head query key"], values: Float[Tensor, "key kv_head d_head"]
) -> Float[Tensor, "head query d_head"]:
    n_heads, n_queries, n_keys = weights.shape
    _, n_groups, d_head = values.shape
    grouped = weights.reshape(n_groups, n_heads // n_groups * n_queries, n_keys)
    return (grouped @ values.transpose(0, 1)).view(n_heads, n_queries, d_head)


def _inner_products(base: Rows, run: Rows) -> Float[Tensor, "head vector vector"]:
    """Of the four terms, the baseline's output, the run's output, and their difference."""
    outputs = torch.stack([base.z, run.z, run.z - base.z]).permute(2, 0, 1, 3)
    vectors = double(torch.cat([decompose(base, run), outputs], dim=1)).flatten(2)
    return vectors @ vectors.mT


class Displacement(Measurement):
    def __init__(
        self,
        model: Model,
        pairs: Iterable[Pair],
        layers: Layers,
        baseline: str,
        controls: Sequence[str],
        n_examples: int,
    ) -> None:
        check_choice("baseline", baseline, BASELINES)
        super().__init__(model, pairs, layers, controls)
        warn_if_processed(model, "its values, and so its displacement")
        self.baseline = baseline
        baselines = list(BASELINES) if "position" in self.controls else [baseline]
        self.conditions = list(dict.fromkeys([*baselines, "filled", *self.controls]))
        self.comparisons = [(name, "filled") for name in baselines]
        self.comparisons += [(baseline, name) for name in self.controls]
        self.examples = DisplacementExamples(model, self.pairs[: max(n_examples, 0)], self.layers)
        self.broken: dict[int, set[int]] = defaultdict(set)

        self.table = table = self.make_table(term=TERMS, baseline=baselines)
        for name, long_name in _WITH_CONTROLS.items():
            self.declare_with_controls(table, name, "layer head", long_name)
        table.declare("share", "prompt layer head term", "share of the displacement")
        table.declare(
            "affine_error_by_baseline", "prompt baseline layer head", _WITH_CONTROLS["affine_error"]
        )

    def compare_rows(self, row: int, layer: int, runs: Mapping[str, Rows]) -> None:
        for baseline, name in self.comparisons:
            self.add(row, (baseline, name), _inner_products(runs[baseline], runs[name]))
        for name in ("filled", *self.controls):
            self.add(row, name, _kept_mass(runs[name]).sum(-1))
        self.examples.keep(row, runs[self.baseline], runs["filled"])

    def finish_layer(self, row: int, layer: int) -> None:
        sums = self.sums.pop(row)
        cell = {"prompt": self.prompts[row], "layer": layer}
        for baseline, name in self.comparisons:
            values = self._statistics(layer, sums[baseline, name])
            values["lambda"] = sums[name] / len(self.pairs[row].question)
            if name == "filled":
                error = values["affine_error"]
                self.table.put("affine_error_by_baseline", error, baseline=baseline, **cell)
            else:
                del values["share"]
            if baseline == self.baseline:
                self.record(self.table, row, layer, name, values)
        self.examples.finish_layer(row, layer)

    def _statistics(
        self, layer: int, products: Float[Tensor, "head vector vector"]
    ) -> dict[str, Tensor]:
        base, run, moved = products.diagonal(dim1=1, dim2=2)[:, 4:].T
        projections = products[:, :4, :4].sum(-1)
        total, missed = projections.sum(-1), products[:, 2:4, 2:4].sum((1, 2)).clamp(min=0)

        epsilon = torch.finfo(self.model.cfg.dtype).eps
        # The affine terms stay exact however small; the other two are differences, and do not.
        only_noise = (missed > 0) & (total < epsilon**2 * base)
        unexplained = total - 2 * products[:, :4, 6].sum(-1) + moved
        broken = unexplained > max(1e-3, 8 * epsilon) ** 2 * (base + run)
        if broken.any():
            self.broken[layer].update(broken.nonzero().flatten().tolist())
        total = total.masked_fill(only_noise | broken | (total <= 0), torch.nan)
        return {
            "relative_norm": (moved / base.masked_fill(base == 0, torch.nan)).sqrt(),
            "cosine": products[:, 4, 5] / (base * run).sqrt(),
            "affine_error": (missed / total).sqrt(),
            "share": projections / total.unsqueeze(-1),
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
        attrs = provenance("displacement", self.model, self.pairs)
        attrs |= {"token_scope": "question", "baseline": self.baseline, "space": "hook_z"}
        return self.table.dataset(attrs).assign(self.examples.dataset().data_vars)
