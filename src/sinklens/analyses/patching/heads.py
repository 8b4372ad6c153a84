"""Patching one head at a time, exactly or by attribution."""

from collections.abc import Iterable
from itertools import product

import torch
import xarray as xr
from torch import Tensor

from sinklens.analyses.base.declaration import ResultSpec
from sinklens.analyses.base.inputs import Layers, check_layers
from sinklens.analyses.patching.aligned import Alignment
from sinklens.analyses.patching.experiment import PATCHING_VARIABLES, Experiment, Runs
from sinklens.analyses.patching.metrics import Metric
from sinklens.engine.patches import by_position, run_with_gradients
from sinklens.errors import SinklensError, check_choice
from sinklens.models.backend import Backend
from sinklens.models.config import patternless
from sinklens.models.devices import double
from sinklens.models.model import Model
from sinklens.prompts.pairs import Pair
from sinklens.results.builder import ResultBuilder
from sinklens.results.statistics import pooled
from sinklens.results.variables import Question

METHODS = ("exact", "attribution")
HEAD_PATCHING = ResultSpec(
    name="patching",
    question=Question.HEADS,
    topic="Patching heads",
    variables=PATCHING_VARIABLES,
    method_version=2,
    ignores={"controls", "arm", "donor", "filler_sites", "segments", "n_random", "sizes"},
)


def patch_heads(
    model: Model,
    pairs: Iterable[Pair],
    site: str = "z",
    method: str = "exact",
    *,
    direction: str = "plain_to_filled",
    layers: Layers = None,
    confirm: int = 0,
    metric: Metric | None = None,
    answers: bool | None = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Give each head in turn the source run's "z" or "pattern" on the question tokens.

    `recovery` and `projection` are 0 if the patch changes nothing and 1 if it gives the source's
    output. By default the source is plain, so a high value marks a head that carries the filler's
    effect. `rounding_kl` is what a patch that changes nothing but rounding gives.

    Args:
        model: What `load_model` gives.
        pairs: What `make_pairs` gives.
        site: "z" or "pattern".
        method: "exact", or "attribution" to estimate all heads at once from the metrics' gradients.
        direction: "plain_to_filled" or "filled_to_plain": the source, then the destination.
        layers: By default, all.
        confirm: How many of the largest estimates to patch exactly, into `exact_<metric>`.
        metric: A function of yours, from the last prompt token's logits to a number.
        answers: Whether to score the gold answers. By default, wherever that can be done.
        batch_size: How many patches share a batch. It changes no result.
        progress: Whether to show a bar.
    """
    check_choice("method", method, METHODS)
    if confirm < 0 or (confirm and method == "exact"):
        raise SinklensError('confirm takes a number of heads, and goes with method="attribution".')
    alignment = Alignment(site, direction)
    experiment = Experiment(model, pairs, metric, answers, batch_size, progress)
    layers = check_layers(model.cfg, layers)
    axes = {"layer": layers, "head": range(model.cfg.n_heads)}
    result = experiment.new_result(axes)
    experiment.include_metrics(result, axes, exact=method == "exact")
    with experiment.running("patching"):
        conditions = alignment.source, alignment.destination
        for runs in experiment.runs(result, *conditions, [site], gradients=method != "exact"):
            if method == "exact":
                edits = alignment.edits(runs, product(layers, axes["head"]))
                values = experiment.exact(runs, [[edit] for edit in edits])
            else:
                values = _attribute(experiment.backend, runs, alignment, layers)
            experiment.put(result, runs, {k: v.view(len(layers), -1) for k, v in values.items()})
        if confirm:
            experiment.include_metrics(result, axes, prefix="exact_")
            _confirm(
                experiment,
                result,
                alignment,
                rank_heads(result.dataset({}), by_size=True)[:confirm],
            )
    return experiment.dataset(result, HEAD_PATCHING, alignment.attrs | {"method": method})


def rank_heads(effect: xr.Dataset, by_size: bool = False) -> list[tuple[int, int]]:
    """Heads by their pooled projection, highest first; `by_size` ignores its sign."""
    means = pooled(effect, "projection")["mean"].transpose("layer", "head").to_series()
    ranked = (
        (means.abs() if by_size else means).dropna().sort_values(ascending=False, kind="stable")
    )
    return [(int(layer), int(head)) for layer, head in ranked.index]


def _attribute(
    backend: Backend, runs: Runs, alignment: Alignment, layers: list[int]
) -> dict[str, Tensor]:
    """metric + gradient . (source - destination), per head.

    The KL is taken from the source: one from the destination has no gradient where this starts.
    """
    positions, site = alignment.positions(runs), alignment.site
    n_positions = positions.stop - positions.start
    with torch.enable_grad():
        logits, activations = run_with_gradients(backend, runs.destination, site, positions.start)
        starts = runs.scorer.measured(logits[None])
    n_layers, places = (
        len(layers),
        [n for n, at in enumerate(layers) if at not in patternless(backend.cfg)],
    )
    layers = [layers[place] for place in places]
    activations = [activations[layer] for layer in layers]
    steps = [
        double(alignment.values(runs, layer) - by_position(site, activation[0])[-n_positions:])
        for layer, activation in zip(layers, activations, strict=True)
    ]
    estimates = {}
    for name, start in starts.items():
        if not start.requires_grad:
            raise SinklensError(
                "Attribution needs a metric with a gradient. Return a tensor computed from the "
                'logits, without .item(), or use method="exact".'
            )
        estimates[name] = torch.full((n_layers, backend.cfg.n_heads), torch.nan, dtype=torch.double)
        if not layers:
            continue
        gradients = torch.autograd.grad(start, activations, retain_graph=True)
        changes = [
            (step * double(by_position(site, gradient[0])[-n_positions:])).sum((0, 2)).cpu()
            for step, gradient in zip(steps, gradients, strict=True)
        ]
        estimates[name][places] = start.item() + torch.stack(changes)
    return estimates


def _confirm(
    experiment: Experiment,
    result: ResultBuilder,
    alignment: Alignment,
    heads: list[tuple[int, int]],
) -> None:
    for runs in experiment.runs(result, alignment.source, alignment.destination, [alignment.site]):
        values = experiment.exact(runs, [[edit] for edit in alignment.edits(runs, heads)])
        for index, (layer, head) in enumerate(heads):
            of_head = {name: each[index] for name, each in values.items()}
            experiment.put(result, runs, of_head, "exact_", layer=layer, head=head)
