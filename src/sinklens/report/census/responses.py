"""Response types: their maps, and the report's section on them."""

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from sinklens.report import style
from sinklens.report.blocks import Chart, Options, Results, Section
from sinklens.report.census.types import RESPONSE_LOOKS, category_map, tally, types_of
from sinklens.report.estimates import count
from sinklens.report.maps import layer_head_map


def response_map(responses: xr.Dataset, prose: bool = False) -> go.Figure:
    """How each head treats the filler, or the `prose` control."""
    prefix = "prose_" if prose else ""
    types = types_of(responses, f"{prefix}response_type")
    figure = category_map(types, RESPONSE_LOOKS, "undefined")
    ratio, divergence = (
        responses[prefix + name].transpose(*types.dims) for name in ("mass_ratio", "js_divergence")
    )
    figure.update_layout(legend_title="Prose:" if prose else "Filler:", legend_font_size=11)
    return figure.update_traces(
        customdata=np.stack([ratio, divergence], axis=-1),
        hovertemplate="Layer %{y}, head %{x}: %{hovertext}<br>r = %{customdata[0]:.3g}, "
        "JS = %{customdata[1]:.3g} bits<extra></extra>",
        selector={"type": "heatmap"},
    )


def stability_map(responses: xr.Dataset, prose: bool = False) -> go.Figure:
    """The share of bootstrap resamples of the prompts in which each head keeps its type."""
    prefix = "prose_" if prose else ""
    types = types_of(responses, f"{prefix}response_type")
    stability = responses[f"{prefix}stability"].where(types != "")
    label = f"Resamples that keep the type ({'prose' if prose else 'filler'})"
    # The scale stops short of white, which is an undefined head.
    colours = ["#3F007D", "#807DBA", style.PALE]
    return layer_head_map(stability, label, colorscale=colours, zmax=1, xgap=1, ygap=1)


def _summary(responses: xr.Dataset) -> str:
    types = responses["response_type"]
    n_undefined = int((types == "").sum())
    undefined = f" ({n_undefined} more are undefined)" if n_undefined else ""
    return (
        f"{count(types.size - n_undefined, 'head')}{undefined} divide into "
        f"{tally(types, RESPONSE_LOOKS)}"
    )


def _under_prose(responses: xr.Dataset) -> str:
    types = responses["response_type"]
    same = (types == responses["prose_response_type"]) & (types != "")
    return f"{int(same.sum()):,} of {int((types != '').sum()):,} keep their type under prose"


def _findings(results: Results) -> list[str]:
    if "census" in results and "displacement" in results:
        return []  # the finding on displacement by type speaks for the filler
    responses = results["responses"]
    prose = f"; {_under_prose(responses)}" if "prose_response_type" in responses else ""
    return [
        "By how they treat the filler, in a taxonomy that is sinklens's own, "
        f"{_summary(responses)}{prose}."
    ]


def _blocks(results: Results, options: Options) -> list[Chart]:
    responses = results["responses"]
    limits, has_prose = responses.attrs, "prose_response_type" in responses
    has_stability = bool(responses["stability"].notnull().any())
    charts = [
        Chart(
            "Response types with the filler",
            "This taxonomy is sinklens's own, with empirical thresholds. With r the head's "
            "attention to the filler over that of uniform attention, the first rule that holds "
            f"decides: absorb, r ≥ {limits['absorb_ratio']:g}; redistribute, Jensen-Shannon "
            f"divergence outside the filler ≥ {limits['redistribute_js']:g} bits; avoid, r ≤ "
            f"{limits['avoid_ratio']:g}; else neutral. The {_summary(responses)}."
            + ("" if has_stability else " With one prompt, their stability is unknown.")
            + ("" if has_prose else " The prose control was not run."),
            response_map(responses),
            half_width=has_prose or has_stability,
        )
    ]
    if has_prose:
        caption = (
            "The same rules, with unrelated text of the filler's length in its place: "
            f"{_under_prose(responses)}. Such a head's type does not depend on the filler's lack "
            "of meaning."
        )
        figure = response_map(responses, prose=True)
        charts.append(Chart("Response types with prose", caption, figure, half_width=True))
    if has_stability:
        charts += [_stability(responses, prose) for prose in (False, True)[: 1 + has_prose]]
    return charts


def _stability(responses: xr.Dataset, prose: bool) -> Chart:
    stability = responses["prose_stability" if prose else "stability"]
    return Chart(
        f"Stability with {'prose' if prose else 'the filler'}",
        "The share of bootstrap resamples of the prompts in which a head keeps its type. Dark "
        "heads lie near a threshold, and other prompts may change their type. It is under 90% in "
        f"{int((stability < 0.9).sum()):,} of {count(int(stability.count()), 'head')}.",
        stability_map(responses, prose),
        half_width=True,
    )


RESPONSES = Section("Response types", ("responses",), _blocks, _findings)
