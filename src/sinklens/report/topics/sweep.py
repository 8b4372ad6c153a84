"""Dose and response: a measure over the filler's length, or over the model's revisions."""

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from jaxtyping import Real

from sinklens.errors import SinklensError, check_choice
from sinklens.report import style
from sinklens.report.blocks import Chart, Options
from sinklens.report.charts import line_chart, lines_of
from sinklens.report.selections import with_dimensions
from sinklens.report.settings import provenance_rows
from sinklens.report.topic import Topic
from sinklens.results.experiment import PLACES_IN_WORDS
from sinklens.results.lookup import Results
from sinklens.results.means import dose_means, is_defined, n_prompts
from sinklens.results.noise import one_letter_warning
from sinklens.results.variables import Interval, interval_of
from sinklens.results.wording import count, percent

_LABELS = {
    "accuracy_change": "Change in accuracy (points)",
    "correct_change": "Change in accuracy (points)",
    "choice_mass_change": "Change in the letters' probability",
    "answer_logprob_change": "Change in log-probability (nats)",
    "kl": "KL from the plain run (nats)",
    "filler_mass": "Filler mass",
    "relative_norm": "Displacement / output size",
}
# Each variable's title and caption.
_WORDS = {
    "accuracy_change": ("Accuracy", "The change in greedy accuracy from the plain run."),
    "correct_change": ("Multiple-choice accuracy", "The change from the plain run."),
    "choice_mass_change": ("The letters' total probability", "This is format, and no skill."),
    "answer_logprob_change": ("Gold answer's log-probability", "Above 0, the filler raises it."),
    "kl": ("KL divergence", "How far the next token's distribution moves, at the prompt's end."),
    "filler_mass": ("Filler mass", "Its share of later tokens' attention, over all heads."),
    "relative_norm": ("Displacement", "How far outputs move at the last token, over all heads."),
}


def dose_response(
    sweep: xr.Dataset, variable: str = "kl", revision: str | None = None
) -> go.Figure:
    """Draw `variable` over length, with a line per filler and a panel per place.

    If revisions were swept, it is that of `revision`; by default, the last.
    """
    sweep = with_dimensions(sweep).sortby("length")
    if "revision" in sweep.dims or revision is not None:
        revisions = _revisions(sweep)
        check_choice("revision", revision or revisions[-1], revisions)
        sweep = sweep.sel(revision=revision or revisions[-1])
    # Lengths grow by multiples, and a log axis would have no room for 0.
    positions = np.log1p(sweep["length"].values)
    return _panels(sweep, variable, "length", positions, "Filler length (tokens)")


def revision_response(
    sweep: xr.Dataset, variable: str = "kl", length: int | None = None
) -> go.Figure:
    """Draw `variable` over revisions, in their order, at `length`; by default, the longest."""
    sweep = with_dimensions(sweep)
    lengths = sweep["length"].values.tolist()
    if length is not None and length not in lengths:
        raise SinklensError(f"Length {length} was not swept. Choose from {lengths}.")
    sweep = sweep.sel(length=max(lengths) if length is None else length)
    return _panels(sweep, variable, "revision", np.arange(len(_revisions(sweep))), "Revision")


def _revisions(sweep: xr.Dataset) -> list[str]:
    if "revision" not in sweep.dims:
        raise SinklensError("This sweep has no revisions. List them in a study's sweep settings.")
    return sweep["revision"].values.tolist()


def _panels(
    sweep: xr.Dataset, variable: str, along: str, positions: Real[np.ndarray, " point"], title: str
) -> go.Figure:
    check_choice("variable", variable, [name for name in _WORDS if name in sweep])
    means = dose_means(sweep, variable).assign_coords({along: positions})
    panels = {
        PLACES_IN_WORDS[place].capitalize(): lines_of(
            means.sel(place=place), "filler", style.FILLER_COLOURS
        )
        for place in means["place"].values.tolist()
    }
    axis = style.ticks(sweep[along].values.tolist())
    axis |= {"title": title, "tickvals": positions.tolist()}
    axis["range"] = [positions[0] - 0.2, positions[-1] + 0.2]
    gap = 0.0 if len(positions) > 1 else 0.04
    figure = line_chart(panels, along, _LABELS[variable], gap, **axis)
    return figure.update_traces(mode="lines+markers", selector={"mode": "lines"})


def _flips(sweep: xr.Dataset, variable: str) -> str:
    if interval_of(sweep[variable]) is not Interval.BONETT_PRICE or sweep.sizes["length"] < 2:
        return ""
    warning = one_letter_warning(sweep) if variable == "correct_change" else ""
    flips = float(abs(sweep[variable].sortby("length").diff("length")).mean())
    return f" From one length to the next, {percent(flips)} of the answers flip.{warning}"


def _blocks(results: Results, options: Options) -> list[Chart]:
    sweep, kinds = results["sweep"], []
    has_revisions = sweep.sizes.get("revision", 1) > 1
    if sweep.sizes["length"] > 1 or not has_revisions:
        which = f" The revision is {sweep['revision'].values[-1]}." if has_revisions else ""
        kinds.append(("length", f"Lengths are spaced by log(1 + length).{which}"))
    if has_revisions:
        size = f"The filler has {count(int(sweep['length'].max()), 'token')}."
        order = "Revisions are evenly spaced in the order given, each against its own plain run."
        kinds.append(("revision", f"{size} {order}"))
    return [
        Chart(
            f"{_WORDS[name][0]} by {by}",
            f"{_WORDS[name][1]} {method} Bands or bars are 95% intervals over "
            f"{count(n_prompts(sweep, name), 'prompt')}.{_flips(sweep, name)}",
            (dose_response if by == "length" else revision_response)(sweep, name),
            half_width=sweep.sizes["place"] == 1,
            starts_row=number == 0,
        )
        for by, method in kinds
        for number, name in enumerate(name for name in _WORDS if is_defined(sweep, name))
    ]


def _settings(sweep: xr.Dataset) -> dict[str, str]:
    swept = [name for name in ("length", "filler", "revision") if name in sweep.dims]
    lines = [f"{name}s: {', '.join(map(str, sweep[name].values))}" for name in swept]
    return provenance_rows(sweep) | {"Sweep": "\n".join(lines)}


SWEEP = Topic("Sweep", ("sweep",), _blocks, order=90, settings=_settings)
