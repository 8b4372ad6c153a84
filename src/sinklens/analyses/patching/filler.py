"""Patching at the filler's own positions, and hiding them from one head."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch
import xarray as xr

from sinklens.analyses.base.conditions import POSITION
from sinklens.analyses.base.declaration import ResultSpec
from sinklens.analyses.base.inputs import (
    Layers,
    as_list,
    check_layers,
    check_pairs,
    is_index,
    warn_if_processed,
)
from sinklens.analyses.patching.experiment import PATCHING_VARIABLES, Experiment, Runs
from sinklens.analyses.patching.metrics import Metric
from sinklens.engine.patches import Replacement
from sinklens.errors import SinklensError, check_choice, warn
from sinklens.models.config import ModelConfig, n_kv_heads
from sinklens.models.model import Model
from sinklens.models.parts import Part, require
from sinklens.prompts.fillers import Filler
from sinklens.prompts.pairing import stand_in
from sinklens.prompts.pairs import Pair
from sinklens.prompts.tokens import tokenizer_of
from sinklens.results.variables import Question

SITES = {"resid": ["resid"], "k": ["k"], "v": ["v"], "kv": ["k", "v"], "z": ["z"], "mlp": ["mlp"]}
ABLATIONS = ("zero", "mean")
TRANSPLANT = "transplant"
_OTHER_FILLER = Filler(" .")

_OF_HEADS_ALONE = {"controls", "arm", "site", "method", "direction", "confirm", "n_random", "sizes"}
FILLER_PATCHING = ResultSpec(
    name="filler_patching",
    question=Question.COMPUTES,
    topic="Patching the filler",
    variables=PATCHING_VARIABLES,
    method_version=2,
    ignores={*_OF_HEADS_ALONE, "segments"},
)
FILLER_SEGMENTS = replace(
    FILLER_PATCHING, name="filler_segments", ignores={*_OF_HEADS_ALONE, "filler_sites"}
)
FILLER_KV_HEADS = replace(
    FILLER_PATCHING, name="filler_kv_heads", ignores={*FILLER_PATCHING.ignores, "filler_sites"}
)
HIDING = replace(FILLER_PATCHING, name="hiding", ignores={*FILLER_KV_HEADS.ignores, "donor"})


def patch_filler(
    model: Model,
    pairs: Iterable[Pair],
    donor: Filler | str | Pair | Sequence[Pair] = _OTHER_FILLER,
    site: str | Sequence[str] = "resid",
    *,
    layers: Layers = None,
    heads: Sequence[int] | str | None = None,
    segments: int | None = None,
    onward: bool = False,
    metric: Metric | None = None,
    answers: bool | None = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Replace the filled run's activations at the filler's positions, one layer at a time.

    A list of sites, `heads` and `segments` each add a dimension to the result.

    Args:
        model, pairs, layers, metric, answers, batch_size, progress: As for `patch_heads`.
        donor: The filler whose run gives the activations, and is the source of the metrics. "zero",
            or "mean" over the filler's positions, ablates them; the source is then the position
            control. "transplant" takes them from another prompt's filled run: the pair before, or
            for the first the second. A `Pair`, or one for each pair, names that prompt.
        site: "resid" (a block's input, which carries on upwards), "k", "v", "kv", "z" or "mlp".
        heads: "each", or a list, to patch one at a time. For keys and values they are KV heads.
        segments: The number of equal parts to cut each prompt's filler into, and patch singly.
        onward: Whether to patch each layer together with all later ones.
    """
    experiment = Experiment(model, pairs, metric, answers, batch_size, progress)
    axes = filler_axes(model.cfg, experiment.pairs, site, layers, heads, segments)
    if "kv_head" in axes:
        require(model, [Part.KV_HEADS], "Patching single KV heads")
    points = {point for name in as_list(site) for point in SITES[name]}
    lengths = [len(pair.fillers["filled"]) for pair in experiment.pairs]
    starts = [len(pair.prefix) for pair in experiment.pairs]
    if isinstance(donor, Filler):
        source: str | list[Any] = [
            pair.prefix
            + stand_in(tokenizer_of(model), donor, length, pair.prompt.question)
            + pair.question
            for length, pair in zip(lengths, experiment.pairs, strict=True)
        ]
        length = experiment.pairs[0].settings["filler_tokens"]
        names = {"donor": donor.describe(length), "source": "donor"}
    elif not isinstance(donor, str) or donor == TRANSPLANT:
        others = _other_prompts(model, experiment.pairs, donor, "k" in points)
        source, starts = [each.filled_ids for each in others], [len(each.prefix) for each in others]
        donor, names = TRANSPLANT, {"donor": "another prompt", "source": TRANSPLANT}
    else:
        check_choice("donor (or a Filler)", donor, [*ABLATIONS, TRANSPLANT])
        if donor == "zero":
            warn_if_processed(model, "what zero means")
        if donor == "mean" and "k" in points:
            require(model, [Part.UNROTATED_KEYS], "Taking the mean of keys")
        source, names = POSITION.name, {"donor": donor, "source": POSITION.name}

    result = experiment.new_result(axes)
    experiment.include_metrics(result, axes)
    cells = [dict(zip(axes, labels, strict=True)) for labels in product(*axes.values())]
    with experiment.running("patching"):
        for runs in experiment.runs(
            result, source, "filled", [_point(name, donor) for name in points]
        ):
            patches = [
                _edits(runs, donor, starts[runs.row], {"site": site} | cell, segments or 1, onward)
                for cell in cells
            ]
            values = experiment.exact(runs, patches)
            shape = [len(labels) for labels in axes.values()]
            experiment.put(result, runs, {name: each.view(shape) for name, each in values.items()})
    names |= {"site": ", ".join(as_list(site)), "destination": "filled", "token_scope": "filler"}
    names |= {"layers_patched": "this and all later" if onward else "one at a time"}
    return experiment.dataset(result, FILLER_PATCHING, dict(names))


def neighbours(pairs: Sequence[Pair]) -> list[Pair]:
    """The pair before each, or for the first the second, which more pairs never change."""
    if len(pairs) < 2:
        raise SinklensError("A transplant needs two prompts or more.")
    return [pairs[1], *pairs[:-1]]


def check_donors(pairs: Sequence[Pair], donors: Sequence[Pair]) -> None:
    """Refuse a transplant between fillers that do not align token for token."""
    if len(donors) != len(pairs):
        raise SinklensError("Give one donor, or one for each pair, with a filler of equal length.")
    for pair, donor in zip(pairs, donors, strict=True):
        length, donors_length = len(pair.fillers["filled"]), len(donor.fillers["filled"])
        if length != donors_length:
            raise SinklensError(
                f"A transplant needs fillers of equal length, but that of the prompt in "
                f"{pair.label} has {length} tokens and its donor's {donors_length}. Patch from "
                "another filler, such as dots, or use the swap, which finds donors that fit."
            )


def _other_prompts(model: Model, pairs: list[Pair], donor: Any, with_keys: bool) -> list[Pair]:
    others = neighbours(pairs) if isinstance(donor, str) else check_pairs(model, donor)
    others = others * len(pairs) if isinstance(donor, Pair) else others
    check_donors(pairs, others)
    if with_keys:
        require(model, [Part.UNROTATED_KEYS], "Transplanting keys")
    if all(a.context("filled") == b.context("filled") for a, b in zip(pairs, others, strict=True)):
        warn(
            "The filler comes before all that differs between these prompts, so a transplant "
            "changes nothing. Put it after the question."
        )
    return others


def hide_filler(
    model: Model,
    pairs: Iterable[Pair],
    layers: Layers = None,
    *,
    metric: Metric | None = None,
    answers: bool | None = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Hide the filler from the question tokens in one head at a time, with positions kept.

    The source is the position control, which hides it from every head. The arguments are those of
    `patch_heads`.
    """
    experiment = Experiment(model, pairs, metric, answers, batch_size, progress)
    axes = {"layer": check_layers(model.cfg, layers), "head": range(model.cfg.n_heads)}
    result = experiment.new_result(axes)
    experiment.include_metrics(result, axes)
    with experiment.running("patching"):
        for runs in experiment.runs(result, POSITION.name, "filled"):
            filler = runs.pair.filler_slice("filled")
            later = slice(filler.stop, len(runs.destination.ids))
            patches = [
                [Replacement(layer, "scores", later, -torch.inf, head, filler)]
                for layer, head in product(*axes.values())
            ]
            values = experiment.exact(runs, patches)
            experiment.put(
                result, runs, {k: v.view(-1, model.cfg.n_heads) for k, v in values.items()}
            )
    names = {"source": POSITION.name, "destination": "filled", "token_scope": "question"}
    return experiment.dataset(result, HIDING, dict(names))


def filler_axes(
    cfg: ModelConfig,
    pairs: Sequence[Pair],
    site: str | Sequence[str],
    layers: Layers,
    heads: Sequence[int] | str | None,
    segments: int | None,
) -> dict[str, Sequence[Hashable]]:
    """The dimensions of a filler patch, once its arguments are checked."""
    sites = list(dict.fromkeys(as_list(site)))
    for name in sites or [None]:
        check_choice("site", name, SITES)
    axes: dict[str, Sequence[Hashable]] = {} if isinstance(site, str) else {"site": sites}
    axes["layer"] = check_layers(cfg, layers)
    if heads is not None:
        axes |= _head_axis(cfg, sites, heads)
    if segments is not None:
        shortest = min(len(pair.fillers["filled"]) for pair in pairs)
        if not is_index(as_list(segments)[0], shortest + 1) or not segments:
            raise SinklensError(
                f"segments must be from 1 to the filler's {shortest} tokens; got {segments}."
            )
        axes["segment"] = range(segments)
    return axes


def _head_axis(
    cfg: ModelConfig, sites: list[str], heads: Sequence[int] | str
) -> dict[str, Sequence[Hashable]]:
    if sites == ["z"]:
        name, count = "head", cfg.n_heads
    elif set(sites) <= {"k", "v", "kv"}:
        name, count = "kv_head", n_kv_heads(cfg)
    else:
        raise SinklensError('heads goes with the site "z" alone, or with "k", "v" and "kv".')
    chosen = list(range(count)) if as_list(heads) == ["each"] else as_list(heads)
    for head in chosen or [None]:
        if is_index(head, count):
            continue
        if is_index(head, cfg.n_heads):
            raise SinklensError(
                f"{head} is a query head, but keys and values have KV heads 0 to {count - 1}. "
                f"Query head {head} reads KV head {head // (cfg.n_heads // count)}."
            )
        raise SinklensError(
            f'Unknown head {head!r}. Give "each", or numbers from 0 to {count - 1}.'
        )
    return {name: sorted(set(chosen))}


def _point(name: str, donor: Filler | str) -> str:
    """Return the engine's site. Keys from other positions must not bring their rotation along."""
    return "unrotated_k" if name == "k" and donor in ("mean", TRANSPLANT) else name


def _edits(
    runs: Runs, donor: Filler | str, start: int, cell: dict[str, Any], n_segments: int, onward: bool
) -> list[Replacement]:
    filler, segment = runs.pair.filler_slice("filled"), cell.get("segment", 0)
    length = filler.stop - filler.start
    span = slice(*(filler.start + length * edge // n_segments for edge in (segment, segment + 1)))
    stop = len(runs.source.activations) if onward else cell["layer"] + 1
    edits = []
    points = [_point(name, donor) for name in SITES[cell["site"]]]
    for layer, point in product(range(cell["layer"], stop), points):
        # Up to the filler's end, the position control is the filled run.
        recorded = runs.source.get(layer, point)
        values = recorded[start:][span.start - filler.start : span.stop - filler.start]
        if donor == "mean":
            values = recorded[filler].mean(0).expand_as(values)
        head = cell.get("kv_head", cell.get("head"))
        # With the donor's residual from the filler's start on, those tokens run as the donor's did.
        is_donors = point == "resid" and isinstance(donor, Filler) and not segment
        new = 0.0 if donor == "zero" else values
        edits.append(
            Replacement(layer, point, span, new, head, known=runs.source if is_donors else None)
        )
    return edits
