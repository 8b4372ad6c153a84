"""What a sink audit found: where the sinks are, what makes them, and what they are needed for."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import xarray as xr

from sinklens.results.experiment import experiment_of
from sinklens.results.findings.finding import Control, Estimate, Finding, Unit
from sinklens.results.findings.sinks import first_token_finding
from sinklens.results.lookup import Results
from sinklens.results.means import commonest, estimate, overall
from sinklens.results.new_sinks import first_layer_of_half
from sinklens.results.sink_audit import (
    CONTROL,
    FORMED_AFTER,
    LEARNED,
    LEAST_MARKED,
    LEAST_SHARE,
    MOST,
    POSITIONS,
    VARYING,
    first_tokens,
    has_massive,
    has_sink,
    kept_windows,
    loss_changes,
    main_sink,
    main_sink_shares,
    massive_layer,
    peaks_by_layer,
    perplexity_rises,
    share_above_threshold,
    sink_positions,
    sink_shares,
    tokens_of,
    undone,
    worth_showing,
)
from sinklens.results.statistics import mean_interval
from sinklens.results.wording import count, listed, percent, span

_EVIDENCE = "sink-audit"
_LEAST_LOSS = 0.01
# Each intervention's question, what it does, and what its control does.
_ABLATIONS = {
    "hidden_late": (
        "What breaks without them?",
        f"the sink is hidden after {FORMED_AFTER} tokens, once it has formed,",
        "an ordinary token",
    ),
    "hidden": ("Can another token take over?", "the sink is always hidden", "an ordinary token"),
    "values_zero": ("Is the sink's content used?", "its values are zero", "an ordinary token"),
    "activation_zero": (
        "Is the largest activation needed?",
        "it is set to zero",
        "ordinary entries",
    ),
    "activation_mean": ("Is it only a constant?", "it is set to its mean", "ordinary entries"),
}


def findings(results: Results) -> list[Finding]:
    """Return the audit's findings. Where it is an aside to a study, only the first is headline."""
    shown = worth_showing(results)
    found: list[Finding] = []
    if "audit" in shown:
        found += _of_survey(shown["audit"])
    if "sink_neurons" in shown:
        neurons = first_token_finding(shown["sink_neurons"], "sink_neurons", _EVIDENCE)
        found.append(replace(neurons, question="What makes them?", is_headline=True))
    if "sink_ablations" in shown:
        found += _of_ablations(shown["sink_ablations"])
        found.append(_what_to_keep(shown["sink_ablations"]))
    if found and any(experiment_of(result) != found[0].experiment for result in results.values()):
        return [found[0], *(replace(finding, is_headline=False) for finding in found[1:])]
    return found


def sink_share(survey: xr.Dataset) -> Estimate:
    """Return the share of heads that rest on the main sink."""
    return Estimate.of(mean_interval(main_sink_shares(survey)).clip(0, 1))


def gu_sink_rate(survey: xr.Dataset) -> Estimate:
    return Estimate.of(overall(survey, "gu_sink_rate").clip(0, 1))


def peak(survey: xr.Dataset) -> Estimate:
    """Return the mean of the windows' largest activations, in the block where that is largest."""
    return Estimate.of(estimate(_at_peak(survey), "peak_activation"))


def median_at_peak(survey: xr.Dataset) -> float:
    return float(_at_peak(survey)["median_activation"].mean())


def _at_peak(survey: xr.Dataset) -> xr.Dataset:
    return survey.sel(layer=peaks_by_layer(survey).idxmax())


def _about(result: xr.Dataset) -> partial[Finding]:
    """Return `Finding`, with what all findings of this result share filled in."""
    n_windows = result.sizes["prompt"]
    return partial(Finding, experiment=experiment_of(result), evidence=_EVIDENCE, count=n_windows)


def _of_survey(survey: xr.Dataset) -> Iterator[Finding]:
    yield _where(survey)
    if has_sink(survey) or survey["n_massive"].any():
        yield _peak(survey)
    if not has_sink(survey):
        return
    if "own_window" in survey and survey["own_window"].any():
        yield _sliding(survey)
    if "gu_sink_rate" in survey:
        yield _about(survey)(
            key="gu_sink_rate",
            question="How many heads rest on the first token?",
            measure="Gu et al.'s sink rate",
            estimate=gu_sink_rate(survey),
            unit=Unit.SHARE,
        )


def _where(survey: xr.Dataset) -> Finding:
    where = partial(_about(survey), key="sink", question="Where are the sinks?", is_headline=True)
    has_bos = survey.attrs["bos"] == "yes"
    bos = f"The windows {'start with the BOS' if has_bos else 'have no BOS'}."
    if not has_sink(survey):
        note = (
            "This model has no sink: no position is one for more than "
            f"{percent(max(sink_shares(survey).values()))} of the heads, and a sink takes "
            f"{percent(LEAST_SHARE)}. {bos}"
        )
        return where(verdict="nowhere", note=note)
    notes = []
    if (learned := float(survey["learned_sink_score"].mean())) > LEAST_MARKED:
        notes.append(f"The heads' learned sinks take {percent(learned)} of all attention.")
    if (layer := first_layer_of_half(survey["sink_rate"])) is not None:
        on_first = (survey["first_token_score"] > survey.attrs["sink_threshold"]).mean("head")
        notes.append(f"On this text, half of the heads first have a sink in layer {layer}.")
        if (later := first_layer_of_half(on_first)) not in (None, layer):
            notes.append(f"For a sink on the first token, that is layer {later}.")
    if others := _other_sinks(survey):
        notes.append(f"Other sinks lie at {others}.")
    place, token = _the_sink(survey)
    return where(
        verdict=place,
        measure="the share of heads that rest there",
        remark=f"{token}, with {'the' if has_bos else 'no'} BOS",
        estimate=sink_share(survey),
        unit=Unit.SHARE,
        note=" ".join([f"That is {token}.", *notes, bos]),
    )


def _the_sink(survey: xr.Dataset) -> tuple[str, str]:
    """Return where the main sink is, and what stands there."""
    if (sink := main_sink(survey)) == LEARNED:
        return "in the heads' weights", "their learned sink"
    positions = zip(tokens_of(survey), sink_positions(survey).values(), strict=True)
    at_sink = Counter(tokens[position] for tokens, position in positions)
    token = repr(at_sink.most_common(1)[0][0])
    if sink == VARYING:
        return "at no fixed position", f"one token of each window, most often {token}"
    return f"position {sink}", token if len(at_sink) == 1 else "whatever token stands there"


def _other_sinks(survey: xr.Dataset) -> str:
    others: Counter[str] = Counter()
    by_window = tokens_of(survey), survey["token_sink_rate"].values, sink_positions(survey).values()
    for tokens, rates, sink in zip(*by_window, strict=True):
        others.update({tokens[at] for at in np.flatnonzero(rates >= LEAST_MARKED) if at != sink})
    named = [f"{token!r} ({count(n, 'window')})" for token, n in others.most_common(3)]
    return listed(named) if named else ""


def _sliding(survey: xr.Dataset) -> Finding:
    """Say how many layers slide, and what they rest on once the first token is out of view."""
    sliding = survey.isel(layer=survey["own_window"] > 0)
    sizes = span(sliding["own_window"].values.tolist(), "{:,}".format)
    layers = f"{sliding.sizes['layer']} of {count(survey.sizes['layer'], 'layer')}"
    note = f"Attention slides over {sizes} keys in {layers}."
    question = "What do sliding layers rest on once the first token is out of view?"
    finding = partial(_about(survey), key="late_sink", question=question, is_headline=True)
    if main_sink(survey) == LEARNED:
        return finding(note=f"Their learned sinks, which never leave it. {note}")
    if not sliding["late_sink_score"].count():
        note += " These windows are too short to show it: raise --window-tokens."
        return finding(verdict="undecided", note=note)
    shares = share_above_threshold(sliding, "late_sink_score")
    if shares.mean() < LEAST_SHARE:
        note = f"No token takes its place. {note}"
    else:
        is_sink = sliding["late_sink_score"] > survey.attrs["sink_threshold"]
        positions = sliding["late_sink_position"].where(is_sink, -1).values
        taking_over = Counter(
            tokens[position]
            for tokens, of_window in zip(tokens_of(survey), positions, strict=True)
            for position in of_window[of_window >= 0]
        )
        named = listed(repr(token) for token, _ in taking_over.most_common(3))
        note = f"It is most often {named}. {note}"
    return finding(
        measure="the share of their heads that then have another sink",
        estimate=Estimate.of(mean_interval(shares).clip(0, 1)),
        unit=Unit.SHARE,
        note=note,
    )


def _peak(survey: xr.Dataset) -> Finding:
    at_peak = _at_peak(survey)
    (dimension,), _ = commonest(at_peak["largest_dimension"].sel(rank=0))
    (position,), n_there = commonest(at_peak["largest_position"].sel(rank=0))
    where = f"position {position}" if 2 * n_there > survey.sizes["prompt"] else "varying positions"
    return _about(survey)(
        key="massive_activation",
        question="Is there a massive activation?",
        verdict="yes" if has_massive(survey) else "no",
        measure="the mean of the windows' largest activations",
        estimate=peak(survey),
        controls=(Control("a median one", Estimate(median_at_peak(survey))),),
        note=f"It lies in dimension {dimension} at {where}, and has half of its size from layer "
        f"{massive_layer(survey)} on.",
        is_headline=True,
    )


def _of_ablations(ablations: xr.Dataset) -> Iterator[Finding]:
    changes = loss_changes(ablations)
    for name, (question, done, control) in _ABLATIONS.items():
        if name not in changes["condition"]:
            continue
        how = undone(ablations, name)
        yield _about(ablations)(
            key=f"sink_{name}",
            question=question,
            measure=f"the change in loss when {done}",
            estimate=Estimate.of(changes.sel(condition=name)),
            unit=Unit.NATS_CHANGE,
            count=int(changes["n_prompts"].sel(condition=name)),
            controls=(Control(control, Estimate.of(changes.sel(condition=name + CONTROL))),),
            note=f"Meanwhile {how}." if how else "",
            is_headline=name == "hidden_late",
        )


def _what_to_keep(ablations: xr.Dataset) -> Finding:
    size, question = (
        ablations.attrs["sliding_window"],
        "What must be kept if every head has a sliding window?",
    )
    finding = partial(
        _about(ablations), key="kept", question=question, unit=Unit.SHARE, is_headline=True
    )
    rises = perplexity_rises(ablations)
    by_first = {
        window["first"]: Estimate.of(rises.sel(condition=name))
        for name, window in kept_windows(ablations).items()
        if window["n_keys"] == size
    }
    if not by_first:
        note = (
            f"No more than the model keeps already: a window of {size} tokens changes nothing, "
            "since every layer's own is as small. Set a smaller audit.window to test one."
        )
        return finding(note=note)
    # What is recovered is judged in nats, which add up where perplexities do not.
    added_loss = {n_first: np.log1p(rise.mean) for n_first, rise in by_first.items()}
    alone, loss_alone = by_first.pop(0), added_loss.pop(0)
    measure = f"the rise in perplexity with a window of {size} tokens"
    advice = f"{POSITIONS} To find the heads that need more than a window: sinklens run cache."
    if loss_alone < _LEAST_LOSS or alone.ci_low <= 0:
        note = f"So there is no clear loss for first tokens to recover. {advice}"
        return finding(measure=measure, estimate=alone, note=note)
    enough = [n_first for n_first, left in added_loss.items() if left <= (1 - MOST) * loss_alone]
    n_first = min(enough) if enough else min(added_loss, key=added_loss.__getitem__)
    too_few = f"No number of first tokens that was tried recovers {percent(MOST)} of the loss."
    return finding(
        verdict=first_tokens(n_first) if enough else "more than first tokens",
        measure=f"{measure} and {first_tokens(n_first)}",
        estimate=by_first[n_first],
        controls=(Control("the window alone", alone),),
        remark=POSITIONS,
        note=advice if enough else f"{too_few} {advice}",
    )
