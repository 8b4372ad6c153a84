"""What breaks without the sink: the loss under each intervention, and under its control.

An intervention can be undone, by another token that takes the sink's role or by a later block that
writes the activation again. So the sinks are measured again under each.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from sinklens.analyses.audit.survey import LayerSinks, SinkCounts, SinkObserver
from sinklens.analyses.base.conditions import Condition, keep_window
from sinklens.analyses.base.declaration import ResultSpec
from sinklens.analyses.base.interventions.activations import SetActivations, ZeroValues
from sinklens.analyses.base.interventions.keys import HideLearnedSinks, HideOwnKey
from sinklens.analyses.base.measurement import Setup
from sinklens.analyses.base.sink_rules import is_massive
from sinklens.analyses.loss import Loss
from sinklens.engine.passes import run_pass
from sinklens.models.model import Model
from sinklens.prompts.pairs import Pair
from sinklens.results.sink_audit import (
    CONTROL,
    FORMED_AFTER,
    LEARNED,
    main_sink,
    massive_layer,
    sink_positions,
)
from sinklens.results.variables import Question, Variable

# The control token is an early one, so that about as many queries lose it as lose the sink.
_CONTROL_POSITIONS = range(4, 12)
_RUN = "prompt condition"
SINK_ABLATIONS = ResultSpec(
    name="sink_ablations",
    question=Question.SINKS,
    topic="Sink audit",
    variables=[
        Variable("loss", _RUN, "loss", compared="plain", units="nats"),
        Variable("sink_rate", _RUN, "share of heads that still have the sink"),
        Variable("other_sink_rate", _RUN, "the same for the strongest other token"),
        Variable("other_sink_position", _RUN, "that token's position", -1),
        Variable("later_peak", _RUN, "the largest entry after the massive activation's block"),
    ],
    method_version=2,
    ignores={"layers", "controls", "arm"},
)


def ablate(
    model: Model, windows: Sequence[Pair], survey: xr.Dataset, window: int, first: Sequence[int]
) -> xr.Dataset:
    """Measure the loss of these windows under every intervention that the whole survey suggests."""
    sink, layer = main_sink(survey), massive_layer(survey)
    rates = survey["token_sink_rate"].mean("prompt")
    ordinary = min(set(_CONTROL_POSITIONS) - {sink}, key=lambda at: (float(rates[at]), at))
    positions = sink_positions(survey)
    controls = _of_keys(dict.fromkeys(positions, ordinary), CONTROL)
    if sink == LEARNED:
        # A learned sink has no values, so they need no control.
        of_sink = [
            Condition("hidden", interventions=[HideLearnedSinks()]),
            Condition("hidden_late", interventions=[HideLearnedSinks(FORMED_AFTER)]),
            *controls[:2],
        ]
    else:
        of_sink = _of_keys(positions, "") + controls
    entries = _changed_entries(survey.sel(layer=layer))
    why_no_mean = _why_no_mean(entries)
    for target in ("zero",) if why_no_mean else ("zero", "mean"):
        of_sink += _of_activations(entries, layer, target)
    in_windows = [
        keep_window(window, n_first, f"window_first_{n_first}") for n_first in (0, *first)
    ]
    # As many keys as the widest of those has, all of them recent.
    in_windows.append(keep_window(window + max(first), name=f"window{CONTROL}"))
    if in_windows[0].changes_nothing(model):
        in_windows = []

    setup = Setup(model, windows, None, [*of_sink, *in_windows])
    loss = Loss(setup)
    result = SINK_ABLATIONS.new_result(prompt=setup.prompts, condition=loss.conditions)
    # Patterns cost time, so they are kept only in a pass of the runs whose sinks are looked at.
    watched = ["plain", *(each.name for each in of_sink if not each.name.endswith(CONTROL))]
    again = _SinksAgain(setup, watched, layer)
    others = [name for name in loss.conditions if name not in watched]
    loss.conditions = watched
    run_pass(model, setup.pairs, setup.changes, [loss, again])
    loss.conditions = others
    run_pass(model, setup.pairs, setup.changes, [loss])

    result.put("loss", loss.dataset()["loss"].values)
    if not why_no_mean:
        # Nothing was changed in these windows, so they would only water the effect down.
        with_mean = set(entries.dropna(subset="largest_mean")["prompt"])
        for prompt in set(setup.prompts) - with_mean:
            for ending in ("", CONTROL):
                result.put("loss", np.nan, prompt=prompt, condition=f"activation_mean{ending}")
    for (row, name), counts in again.counts.items():
        cell, shares = {"prompt": setup.prompts[row], "condition": name}, counts.token_shares
        if sink == LEARNED:
            result.put("sink_rate", counts.learned_share, **cell)
        else:
            position = positions[setup.prompts[row]]
            result.put("sink_rate", shares[position], **cell)
            shares[position] = -1
        result.put("other_sink_rate", shares.max(), **cell)
        result.put("other_sink_position", shares.argmax(), **cell)
        result.put("later_peak", again.peaks.get((row, name), np.nan), **cell)
    attrs = {key: value for key, value in setup.attrs().items() if key != "own_conditions"}
    attrs |= {"control_position": ordinary, "sliding_window": window, "why_no_mean": why_no_mean}
    return SINK_ABLATIONS.describe(result.dataset(attrs))


def _of_keys(positions: Mapping[int, int], ending: str) -> list[Condition]:
    """Return the conditions that hide one key of each window, and that zero its values."""
    return [
        Condition(f"hidden{ending}", interventions=[HideOwnKey(positions)]),
        Condition(f"hidden_late{ending}", interventions=[HideOwnKey(positions, FORMED_AFTER)]),
        Condition(f"values_zero{ending}", interventions=[ZeroValues(positions)]),
    ]


def _changed_entries(at_layer: xr.Dataset) -> pd.DataFrame:
    """List each window's massive entries and their controls, with what other windows have there.

    `largest_mean` and `ordinary_mean` are means over the other windows' entries in the same
    dimension, and NaN where there are none.
    """
    ranked = at_layer[[name for name, values in at_layer.items() if "rank" in values.dims]]
    table = ranked.to_dataframe(["prompt", "rank"]).reset_index()
    medians = at_layer["median_activation"].to_series()
    is_chosen = [
        # Where nothing is massive, the largest entry stands in.
        row.rank == 0
        or bool(is_massive(np.array([row.largest_value]), float(medians[row.prompt]))[0])
        for row in table.itertuples()
    ]
    table = table[is_chosen].copy()
    # The first token's activations are of another size than any later sink's.
    table["is_first"] = table["largest_position"] == 0
    for kind in ("largest", "ordinary"):
        values, alike = table[f"{kind}_value"].astype(float), ["is_first", f"{kind}_dimension"]
        in_all = values.groupby([table[column] for column in alike])
        in_own = values.groupby([table[column] for column in (*alike, "prompt")])
        n_others = in_all.transform("size") - in_own.transform("size")
        total = in_all.transform("sum") - in_own.transform("sum")
        table[f"{kind}_mean"] = total / n_others.where(n_others > 0)
    return table


def _why_no_mean(entries: pd.DataFrame) -> str:
    """Say why setting the entries to their mean would tell nothing, or return an empty text."""
    with_mean = entries.dropna(subset="largest_mean")
    if with_mean.empty:
        return "No two windows have their peak in one dimension, so it has no mean to be set to."
    if np.allclose(with_mean["largest_mean"], with_mean["largest_value"], rtol=1e-3):
        return (
            "The peak is the same in every window that has it, as a BOS's is, so setting it to its "
            "mean would change nothing."
        )
    return ""


def _of_activations(entries: pd.DataFrame, layer: int, target: str) -> list[Condition]:
    """Return the condition that sets the entries to "zero" or to their "mean", and its control."""
    conditions: list[Condition] = []
    for kind, ending in (("largest", ""), ("ordinary", CONTROL)):
        table = entries.assign(target=0.0)
        if target == "mean":
            table["target"] = table[f"{kind}_mean"]
            table = table.dropna(subset=["largest_mean", "target"])
        columns = ["largest_position", f"{kind}_dimension", "target"]
        by_window = {
            prompt: list(own[columns].itertuples(index=False, name=None))
            for prompt, own in table.groupby("prompt")
        }
        setting = SetActivations(layer, by_window)
        conditions.append(Condition(f"activation_{target}{ending}", interventions=[setting]))
    return conditions


class _SinksAgain(SinkObserver):
    """Counts each token's heads, and finds the largest entry after the edited block."""

    def __init__(self, setup: Setup, conditions: Sequence[str], edited_layer: int) -> None:
        super().__init__(setup, conditions)
        self.edited_layer = edited_layer
        self.counts: dict[tuple[int, str], SinkCounts] = {}
        self.peaks: dict[tuple[int, str], float] = {}

    def read_layer(self, row: int, layer: int, condition: str, sinks: LayerSinks) -> None:
        self.counts.setdefault((row, condition), SinkCounts(self.n_scored)).add(sinks)
        # The last block's output is large at many tokens, for the unembedding.
        if self.edited_layer < layer < self.model.cfg.n_layers - 1:
            peak = float(sinks.output.abs().max())
            self.peaks[row, condition] = max(self.peaks.get((row, condition), 0), peak)
