"""What carries the filler's effect: which layers at the filler, and which heads at the question."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import xarray as xr

from sinklens.results import effects, patch_wording
from sinklens.results.effects import effect, is_estimate
from sinklens.results.experiment import experiment_of
from sinklens.results.findings.attention import head_name
from sinklens.results.findings.finding import Control, Estimate, Finding
from sinklens.results.lookup import Results, results_of
from sinklens.results.means import highest, is_defined, n_prompts
from sinklens.results.paired import LEVEL
from sinklens.results.wording import count, p_value, quote

_PLACES = {"layer": "layer", "head": "head", "kv_head": "KV head", "segment": "segment"}
_ENOUGH = 0.5
# Beating n random draws has p = 1 / (n + 1) at best.
_FEWEST_DRAWS = round(1 / LEVEL) - 1
# Two orders of the same heads may differ by this much in recovery, from rounding alone.
_ROUNDING = 1e-4


def findings(results: Results) -> list[Finding]:
    """Return the findings of each kind of patch, from its first result that has a recovery."""
    by_head = results_of(results, "patching")
    # An attribution estimate can have the wrong size or sign, so exact patches come before it.
    kinds = [
        (effects.filler_swaps(results), _swapped_sites),
        (results_of(results, "hiding"), _hidden_filler),
        ([patching for patching in by_head if not is_estimate(patching)], _best_head),
        (results_of(results, "top_heads"), _top_heads),
        (results_of(results, "head_set"), _head_set),
        ([patching for patching in by_head if is_estimate(patching)], _best_head),
    ]
    found: list[Finding] = []
    for patches, findings_from in kinds:
        if defined := [patch for patch in patches if is_defined(patch, "recovery")]:
            found += findings_from(defined[0])
        elif patches:
            key, question = patches[0].attrs["analysis"], "What does the patch recover?"
            note = patch_wording.undefined(patches[0])
            found.append(_finding(patches[0], f"{key}_undefined", question=question, note=note))
    return found


def _finding(patch: xr.Dataset, key: str, note: str, **fields: Any) -> Finding:
    n_pooled = n_prompts(patch, "recovery")
    if 0 < n_pooled < patch.sizes["prompt"]:
        note += f" It is defined on {patch_wording.prompts(patch, 'recovery')}."
    is_at_filler = patch.attrs["analysis"] in ("filler_patching", "hiding")
    return Finding(
        key=key,
        experiment=experiment_of(patch),
        evidence="patching-the-filler" if is_at_filler else "patching-heads",
        count=n_pooled,
        note=note,
        **fields,
    )


def _place(cell: xr.Dataset) -> str:
    return ", ".join(f"{noun} {cell[dim].item()}" for dim, noun in _PLACES.items() if dim in cell)


def _swapped_sites(swap: xr.Dataset) -> Iterator[Finding]:
    layers = "From one layer on" if effects.is_onward(swap) else "In one layer at a time"
    method = f"{layers}, the filler's activations are {patch_wording.replacement(swap)}."
    for site in effects.split(swap, "site"):
        if not is_defined(site, "recovery"):
            continue
        recovery, name = effect(site, "recovery").sortby("layer"), patch_wording.site_name(site)
        if effects.gives_source(site):
            key, question = "depth", f"How deep does a patch of the filler's {name} work?"
            below = recovery.isel(layer=recovery["mean"] < _ENOUGH)
            if below.sizes["layer"]:
                cell, measure = below.isel(layer=0), f"the first recovery below {_ENOUGH}"
            else:
                cell, measure = recovery.isel(recovery["mean"].argmin(...)), "the lowest recovery"
            note = f"That is in {_place(cell)}; in layer 0 it is 1 by construction. {method}"
        else:
            key, question = "peak", f"Where does a patch of the filler's {name} work best?"
            cell, measure = highest(recovery), "the highest recovery"
            note = f"That is in {_place(cell)}. {method}"
        yield _finding(
            site,
            f"filler_{effects.sites_of(site)[0]}_{key}",
            question=question,
            measure=measure,
            estimate=Estimate.of(cell),
            note=note,
        )


def _hidden_filler(hiding: xr.Dataset) -> Iterator[Finding]:
    best = highest(effect(hiding, "recovery"))
    yield _finding(
        hiding,
        "hidden_filler",
        question="Which head reads the filler?",
        measure="the highest recovery, with the filler hidden from one head,",
        estimate=Estimate.of(best),
        note=f"That is {head_name(best)}.",
    )


def _best_head(patching: xr.Dataset) -> Iterator[Finding]:
    projections = effect(patching, "projection")
    best = highest(projections)
    head = patching.sel(layer=best["layer"].item(), head=best["head"].item())
    source = patch_wording.RUNS[patching.attrs["source"]]
    finding = partial(
        _finding, patching, question=f"Which head moves the output furthest towards {source}?"
    )
    note = f"That is {head_name(best)} ({patch_wording.label(patching)})."
    if is_defined(head, "exact_projection"):
        yield finding(
            "confirmed_best_head",
            measure="the exact projection of the head that attribution ranks first",
            estimate=Estimate.of(effect(head, "exact_projection")),
            note=note,
        )
    estimated = ", as estimated by attribution," if is_estimate(patching) else ""
    yield finding(
        "estimated_best_head" if estimated else "best_head",
        measure=f"the highest projection of one head{estimated}",
        estimate=Estimate.of(best),
        controls=(Control("the median head", Estimate(float(projections["mean"].median()))),),
        note=f"{note} Its recovery{estimated} is {quote(effect(head, 'recovery'))}.",
    )


def _top_heads(together: xr.Dataset) -> Iterator[Finding]:
    top = effect(together, "recovery").sel(selection="top").sortby("k")
    enough = top.isel(k=top["mean"] >= _ENOUGH)
    cell = enough.isel(k=0) if enough.sizes["k"] else highest(top)
    reach = "first reaches" if enough.sizes["k"] else "is highest, though still below"
    if 1 in top["k"].values:
        yield _top_head(together, Estimate.of(top.sel(k=1)))
    k = cell["k"].item()
    # Since k is picked by the result, a draw gets the same freedom: any k that the top heads had.
    sizes = top["k"].values[top["k"].values <= k] if enough.sizes["k"] else top["k"].values
    _, test = _beats_random(together, sizes.tolist(), min(float(cell["mean"]), _ENOUGH))
    yield _finding(
        together,
        "top_heads",
        question="How many heads carry the filler's effect?",
        measure="the recovery from an exact patch of the top k heads together",
        estimate=Estimate.of(cell),
        controls=_random_heads(together, k),
        note=f"That is at k = {k}, where it {reach} {_ENOUGH}. They were chosen on other prompts. "
        f"{test}",
    )


def _top_head(together: xr.Dataset, recovery: Estimate) -> Finding:
    name = "the top head"
    if head := effects.first_ranked(together):
        name = f"layer {head[0]}, head {head[1]}"
    beats_random, test = _beats_random(together, [1], recovery.mean)
    verdict = "undecided"
    if recovery.ci_high < _ENOUGH:
        verdict = "no"
    elif recovery.ci_low > _ENOUGH and beats_random:
        verdict = "yes"
    by = "an attribution estimate" if together.attrs["ranked_by"] == "attribution" else "patching"
    return _finding(
        together,
        "top_head",
        question="Does the top head carry most of the filler's effect?",
        verdict=verdict,
        measure=f"with an exact patch of {name}, the recovery",
        estimate=recovery,
        controls=_random_heads(together, 1),
        note=f"It was chosen by {by} on other prompts. {test}",
    )


def _beats_random(together: xr.Dataset, sizes: list[int], recovery: float) -> tuple[bool, str]:
    """Test the top heads by how many random draws reach this recovery at any of these k."""
    draws = effect(together, "recovery")["mean"].drop_sel(selection="top").sel(k=sizes).max("k")
    n_draws, n_as_good = draws.size, int((draws >= recovery - _ROUNDING).sum())
    tally = f"{n_as_good} of {count(n_draws, 'draw')} {'does' if n_as_good == 1 else 'do'} as well"
    if n_draws < _FEWEST_DRAWS:
        return False, (
            f"Whether that beats random heads is undecided: {tally}, and a test takes "
            f"{_FEWEST_DRAWS} (patching.n_random)."
        )
    p = (1 + n_as_good) / (1 + n_draws)
    outcome = "beats" if p <= LEVEL else "does not clearly beat"
    return p <= LEVEL, f"That {outcome} random heads: {tally} ({p_value(p)})."


def _random_heads(together: xr.Dataset, k: int) -> tuple[Control, ...]:
    """Return the best draw and the mean of all, with no interval: a few draws give none."""
    if (n_draws := together.sizes["selection"] - 1) < 1:
        return ()
    draws = effects.random_heads(together, "recovery").sel(k=k)
    name = f"{count(n_draws, 'draw')} of {count(k, 'random head')}"
    mean = Control(f"the mean of {name}", Estimate(float(draws["mean"])))
    return mean, Control("the best draw", Estimate(float(draws["ci_high"])))


def _head_set(head_set: xr.Dataset) -> Iterator[Finding]:
    patched = count(len(effects.patched_heads(head_set)), "head")
    if head_set.attrs["position_embedding"] == "patched":
        patched += " and the position embedding"
    yield _finding(
        head_set,
        "head_set",
        question="Does the chosen set of heads carry the filler's effect?",
        measure="the recovery",
        estimate=Estimate.of(effect(head_set, "recovery")),
        note=f"The patch is of {patched} ({patch_wording.label(head_set)}).",
    )
