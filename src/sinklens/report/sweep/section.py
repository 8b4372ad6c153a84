"""The report's section on sweeps."""

from collections.abc import Callable

import plotly.graph_objects as go
import xarray as xr

from sinklens.report.blocks import Chart, Options, Results, Section
from sinklens.report.estimates import count, number, quote, signed
from sinklens.report.sweep.plots import dose_response, response, revision_response

_READING = {
    "accuracy_change": ("Accuracy", "The change in greedy accuracy from the plain run."),
    "answer_logprob_change": (
        "Gold answer's log-probability",
        "The change from the plain run. Above 0, the filler makes the gold answer likelier.",
    ),
    "kl": (
        "KL divergence",
        "How far the next token's distribution at the end of the prompt moves.",
    ),
    "filler_mass": (
        "Filler mass",
        "The share of attention that the tokens after the filler give it, over all heads.",
    ),
    "relative_norm": (
        "Displacement",
        "How far a head's output at the last token moves, relative to its size, over all heads.",
    ),
}


def _findings(results: Results) -> list[str]:
    sweep, at = results["sweep"].sortby("length"), ""
    if "revision" in sweep.dims:
        sweep = sweep.isel(revision=-1)
        at = f" at revision {sweep['revision'].item()}"
    # The first filler and place, not the strongest: picking by the result would flatter it.
    first = sweep.isel(filler=0, place=0)
    lengths = [length for length in first["length"].values.tolist() if length] or [0]
    ends = sorted({lengths[0], lengths[-1]})

    def at_ends(variable: str, form: Callable[[float], str]) -> str:
        means = response(first, variable)
        return " and ".join(
            f"{quote(means.sel(length=length), form)} nats at {count(length, 'token')}"
            for length in ends
        )

    sentence = (
        f"In the sweep{at}, {first['filler'].item()} as filler (place: {first['place'].item()}) "
        f"gives a KL divergence of {at_ends('kl', number)}."
    )
    if first["answer_logprob_change"].notnull().any():
        sentence += (
            " It changes the gold answer's log-probability by "
            f"{at_ends('answer_logprob_change', signed)}."
        )
    return [sentence]


def _blocks(results: Results, options: Options) -> list[Chart]:
    sweep = results["sweep"]
    by_length = "Lengths are spaced by log(1 + length)."
    if sweep.sizes.get("revision", 1) == 1:
        return _charts(sweep, dose_response, "length", by_length)
    by_revision = (
        f"The filler has {count(int(sweep['length'].max()), 'token')}. Revisions are evenly "
        "spaced in the order given, each against its own plain run."
    )
    charts = _charts(sweep, revision_response, "revision", by_revision)
    if sweep.sizes["length"] == 1:
        return charts
    by_length += f" The revision is {sweep['revision'].values[-1]}."
    return _charts(sweep, dose_response, "length", by_length) + charts


def _charts(
    sweep: xr.Dataset, draw: Callable[[xr.Dataset, str], go.Figure], by: str, method: str
) -> list[Chart]:
    n_known = {name: _n_prompts(sweep[name]) for name in _READING if name in sweep}
    return [
        Chart(
            f"{_READING[name][0]} by {by}",
            f"{_READING[name][1]} {method} Bands or bars are 95% intervals over "
            f"{count(n_known[name], 'prompt')}.",
            draw(sweep, name),
            half_width=sweep.sizes["place"] == 1,
            starts_row=at == 0,
        )
        for at, name in enumerate(filter(n_known.get, n_known))
    ]


def _n_prompts(values: xr.DataArray) -> int:
    return int(values.count("prompt").max())


SWEEP = Section("Sweep", ("sweep",), _blocks, _findings)
