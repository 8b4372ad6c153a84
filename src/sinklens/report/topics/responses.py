"""Response types: how each head treats the filler."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from sinklens.report import style
from sinklens.report.blocks import Chart, Options
from sinklens.report.charts import layer_head_map, type_grid
from sinklens.report.head.facts import head_values
from sinklens.report.settings import provenance_rows
from sinklens.report.style import RESPONSE_LOOKS
from sinklens.report.topic import HeadFact, Topic
from sinklens.results.head_types import types_of
from sinklens.results.lookup import Results
from sinklens.results.means import is_defined
from sinklens.results.wording import count


def response_map(responses: xr.Dataset, prose: bool = False) -> go.Figure:
    """Map how each head treats the filler, or the `prose` control."""
    prefix = "prose_" if prose else ""
    types = types_of(responses, f"{prefix}response_type")
    figure = type_grid(types, RESPONSE_LOOKS, "undefined")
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
    """Map the share of bootstrap resamples of the prompts in which each head keeps its type."""
    prefix = "prose_" if prose else ""
    types = types_of(responses, f"{prefix}response_type")
    stability = responses[f"{prefix}stability"].where(types != "")
    label = f"Resamples that keep the type ({'prose' if prose else 'filler'})"
    # The scale stops short of white, which is an undefined head.
    colours = ["#3F007D", "#807DBA", style.PALE]
    return layer_head_map(stability, label, colorscale=colours, zmax=1, xgap=1, ygap=1)


def _blocks(results: Results, options: Options) -> list[Chart]:
    responses = results["responses"]
    limits, has_prose = responses.attrs, "prose_response_type" in responses
    has_stability = is_defined(responses, "stability")
    caption = (
        "This taxonomy is sinklens's own, with empirical thresholds. With r the head's attention "
        "to the filler over that of uniform attention, the first rule that holds decides: absorb, "
        f"r ≥ {limits['absorb_ratio']:g}; redistribute, Jensen-Shannon divergence outside the "
        f"filler ≥ {limits['redistribute_js']:g} bits; avoid, r ≤ {limits['avoid_ratio']:g}; else "
        "neutral."
        + ("" if has_stability else " With one prompt, their stability is unknown.")
        + ("" if has_prose else " The prose control was not run.")
    )
    half = has_prose or has_stability
    charts = [Chart("Response types with the filler", caption, response_map(responses), half)]
    if has_prose:
        caption = (
            "The same rules, with unrelated text of the filler's length in its place. Where a head "
            "keeps its type, that type does not depend on the filler's lack of meaning."
        )
        figure = response_map(responses, prose=True)
        charts.append(Chart("Response types with prose", caption, figure, half_width=True))
    if has_stability:
        prose = f" With prose: {_unstable(responses['prose_stability'])}." if has_prose else ""
        caption = (
            "The share of bootstrap resamples of the prompts in which a head keeps its type. Dark "
            "heads lie near a threshold, and other prompts may change their type. It is under 90% "
            f"in {_unstable(responses['stability'])}.{prose}"
        )
        charts.append(Chart("Stability with the filler", caption, stability_map(responses), True))
    return charts


def _unstable(stability: xr.DataArray) -> str:
    return f"{int((stability < 0.9).sum()):,} of {count(int(stability.count()), 'head')}"


def _head_facts(results: Results) -> Iterator[HeadFact]:
    for head, kind in head_values(results["responses"]["response_type"]).items():
        if kind:
            yield HeadFact(head, about=f"Response to the filler: {kind}")


RESPONSES = Topic(
    "Response types",
    ("responses",),
    _blocks,
    order=130,
    head_facts=_head_facts,
    settings=partial(
        provenance_rows, labels={"redistribute_js": "Threshold for redistributing (JS divergence)"}
    ),
)
