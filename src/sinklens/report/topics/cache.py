"""The evidence for a plan for the KV cache, and how to use the plan."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from markupsafe import Markup

from sinklens.report import style
from sinklens.report.blocks import Block, Chart, Html, Note, Options, Table
from sinklens.report.charts import Line, layer_head_map, line_chart
from sinklens.report.head.facts import head_values
from sinklens.report.topic import HeadFact, Topic
from sinklens.results.exports import CONFIG_FILE, HEADS_FILE
from sinklens.results.findings.cache import (
    LABELS,
    at_greater_length,
    beside_controls,
    saves_anything,
)
from sinklens.results.kvpress_lines import KVPRESS_ARCHITECTURES, KVPRESS_LINES
from sinklens.results.lookup import Results
from sinklens.results.means import estimate
from sinklens.results.sink_audit import perplexity_rises
from sinklens.results.statistics import share_interval
from sinklens.results.wording import count, listed, number, percent, quote

_SELECTIONS = {
    "plain": "whole cache",
    "plan": "plan",
    "no first": "plan without the first tokens",
    "ranked": "least important heads",
    "all": "all heads",
    "random": "random heads",
}
_MARKERS: dict[str, dict[str, Any]] = {
    "plan": {"symbol": "star", "size": 15, "color": style.RED},
    "random": {"symbol": "x-thin", "size": 7, "line": {"color": style.INK, "width": 1.5}},
    "all": {"symbol": "square-open", "size": 11, "color": style.INK},
}
_WINDOW_COLOURS = (style.BLUE, style.GREEN, style.ORANGE, style.PINK)
_RECALL_COLOURS = {"plain": style.BLUE, "plan": style.RED, "random": style.GREY}
_IMPORTANCE = "Importance (nats)"
_N_DEPTHS = 3
_ASSUMED = (
    "Every figure here is for a mask that acts on every query, with each kept key at its own "
    "position. It does not describe StreamingLLM, which renumbers the keys, nor the positions that "
    "transformers gives by default after a cache is trimmed. kvpress evicts once, after it has "
    "read the whole context, so its cost and recall can differ."
)


def _costs(plan: xr.Dataset) -> xr.Dataset:
    """Return each cache's rise in perplexity with what it holds, the smallest cache first."""
    rises = perplexity_rises(plan).reindex(condition=plan["condition"], fill_value=0)
    costs = rises.merge(plan[["selection", "n_keys", "n_windowed", "cache_share", "context_share"]])
    return costs.sortby("cache_share")


def _ranked(costs: xr.Dataset, n_keys: int) -> xr.Dataset:
    """Return the costs of one window size, from all heads windowed to none."""
    is_ranked = costs["selection"].isin(["ranked", "plan", "all"]) & (costs["n_keys"] == n_keys)
    shown = costs.isel(condition=is_ranked | (costs["selection"] == "plain"))
    return shown.swap_dims(condition="cache_share")


def _cost_figure(lines: Sequence[Line]) -> go.Figure:
    figure = line_chart({"": lines}, "cache_share", "Rise in perplexity")
    figure.update_xaxes(tickformat="~%", range=[0, 1.02])
    figure.update_traces(hovertemplate="%{y:.1%} at %{x:.0%}", selector={"mode": "lines+markers"})
    return figure.update_layout(
        height=440, showlegend=True, hovermode="closest", yaxis_tickformat="~%"
    )


def _mark(figure: go.Figure, costs: xr.Dataset, selection: str, **trace: Any) -> None:
    """Add a marker for each cache whose heads were chosen in this way."""
    marked = costs.isel(condition=costs["selection"] == selection)
    figure.add_scatter(
        name=_SELECTIONS[selection],
        x=marked["cache_share"].values,
        y=marked["mean"].values,
        mode="markers",
        marker=_MARKERS[selection],
        hovertemplate="%{y:.1%} at %{x:.0%}",
        **trace,
    )


def _cost_chart(plan: xr.Dataset) -> Chart:
    costs, attrs = _costs(plan), plan.attrs
    sizes = zip(np.unique(costs["n_keys"]), cycle(_WINDOW_COLOURS))
    lines = [Line(f"window of {size}", _ranked(costs, size), colour) for size, colour in sizes]
    figure = _cost_figure(lines[::-1])
    figure.update_xaxes(title=f"Share of the whole cache, at {attrs['window_tokens']:,} tokens")
    for selection in _MARKERS:
        _mark(figure, costs, selection)
    figure.add_hline(attrs["tolerance"], line={"color": style.GREY, "dash": "dot", "width": 1})
    caption = (
        "Along each line, from the right, more and more heads are windowed, the least important "
        f"first. Each cross is one random ranking, with a window of {attrs['recent_keys']}, and "
        f"the dotted line is the tolerance. Sizes and costs are at {attrs['window_tokens']:,} "
        f"tokens. Bands are 95% intervals over {count(plan.sizes['prompt'], 'window')} of text "
        "that did not choose the plan. A cache that looks better than the plan may lose recall."
    )
    return Chart("Cost against cache size", caption, figure)


def _cost_table(plan: xr.Dataset) -> Table:
    caches = _costs(plan).to_dataframe().sort_values(["n_keys", "cache_share"], kind="stable")
    recalls, rows = estimate(plan, "recall").to_dataframe(), []
    for selection, label in _SELECTIONS.items():
        for name, cache in caches[caches["selection"] == selection].iterrows():
            recall = recalls.loc[str(name)]
            rows.append(
                [
                    label,
                    None if name == "plain" else int(cache["n_keys"]),
                    int(cache["n_windowed"]),
                    percent(cache["cache_share"]),
                    percent(cache["context_share"]),
                    None if name == "plain" else quote(cache, percent),
                    None if np.isnan(recall["mean"]) else quote(recall, percent),
                ]
            )
    sizes = [f"Size at {plan.attrs[name]:,} tokens" for name in ("window_tokens", "context_tokens")]
    columns = ["Cache", "Window", "Windowed KV heads", *sizes, "Rise in perplexity", "Recall"]
    caption = (
        f"At {plan.attrs['window_tokens']:,} tokens, with 95% intervals over windows of text. "
        "Recall is measured with the plan's window, beyond which the facts lie."
    )
    return Table("Every cache that was tried", caption, columns, rows)


def _by_depth(judged: xr.Dataset) -> list[Line]:
    """Return each condition's recall in a few bins of distance, with as many facts in each."""
    distance = judged["distance"]
    edges = np.nanquantile(distance, np.linspace(0, 1, _N_DEPTHS + 1)[1:-1])
    bins = distance.copy(data=np.searchsorted(edges, distance)).where(distance.notnull())
    means = [
        share_interval(judged["recalled"].where(bins == depth).mean("fact")).expand_dims(
            distance=[round(float(distance.where(bins == depth).mean()))]
        )
        for depth in range(_N_DEPTHS)
        if (bins == depth).any()
    ]
    by_depth = xr.concat(means, "distance")
    return [
        Line(LABELS[name].removeprefix("the "), by_depth.sel(condition=name), colour)
        for name, colour in _RECALL_COLOURS.items()
        if name in judged["condition"]
    ]


def _recall_chart(plan: xr.Dataset) -> Chart:
    length = plan.attrs["window_tokens"]
    panels = {f"In {length:,} tokens": _by_depth(beside_controls(plan))}
    if (longer := at_greater_length(plan)) is not None:
        panels[f"In {plan.attrs['long_tokens']:,} tokens"] = _by_depth(longer)
    figure = line_chart(panels, "distance", "Facts recalled", gap=length / 48)
    figure.update_xaxes(title="Tokens since the fact was stated", rangemode="tozero")
    caption = (
        "A code, a name or a thing is stated in the text, and asked for at its end, in words that "
        "the heads were not ranked on. The facts are grouped by distance. Bars are 95% intervals, "
        "in which a window of text counts as one trial."
    )
    return Chart("Recall by depth", caption, figure.update_yaxes(tickformat="~%"))


def _by_query_head(plan: xr.Dataset) -> xr.Dataset:
    """Return what is known of each KV head, once for every query head that reads it."""
    heads = np.arange(plan.attrs["n_heads"])
    kv_heads = xr.DataArray(heads * plan.sizes["kv_head"] // heads.size, {"head": heads})
    known = plan[["importance", "windowed"]].isel(kv_head=kv_heads)
    return known.isel(layer=plan["keys_held"] > 0)


def _head_map(plan: xr.Dataset) -> Chart:
    heads, n_kv_heads = _by_query_head(plan), plan.sizes["kv_head"]
    figure = layer_head_map(
        heads["importance"],
        _IMPORTANCE,
        colorscale="Viridis",
        zmin=0,
        zmax=max(float(heads["importance"].quantile(0.95)), 1e-6),
        text=np.where(heads["windowed"], "", "●").tolist(),
        texttemplate="%{text}",
        textfont={"size": 9},
    )
    caption = (
        "A KV head's importance is the fall in KL from the plain model that its whole cache "
        "brings. A dot marks those that the plan keeps whole. The top 5% share one colour."
    )
    if (n_sharing := heads.sizes["head"] // n_kv_heads) > 1:
        caption += f" Each KV head spans the {n_sharing} query heads that read it."
        for kv_head in range(1, n_kv_heads):
            figure.add_vline(kv_head * n_sharing - 0.5, line={"color": "white", "width": 3})
    return Chart("Which KV heads need the whole cache", caption, figure, True, starts_row=True)


def _against_induction(plan: xr.Dataset, scores: xr.Dataset) -> Chart:
    heads = _by_query_head(plan).assign(induction=scores["induction"]).to_dataframe().reset_index()
    strongest = heads.dropna().sort_values("induction").groupby(["layer", "kv_head"]).tail(1)
    figure = go.Figure()
    for label, windowed, colour in (("windowed", True, style.GREY), ("whole", False, style.RED)):
        shown = strongest[strongest["windowed"] == windowed]
        figure.add_scatter(
            name=label,
            x=shown["induction"].to_numpy(),
            y=shown["importance"].to_numpy(),
            mode="markers",
            marker={"color": colour, "symbol": "circle-open" if windowed else "circle"},
            hovertext=[f"Layer {row.layer}, head {row.head}" for row in shown.itertuples()],
            hovertemplate="%{hovertext}: %{y:.3g}<extra></extra>",
        )
    style.styled(figure, 400, xaxis={"title": "Induction score"}, yaxis={"title": _IMPORTANCE})
    correlation = strongest[["importance", "induction"]].corr("spearman").to_numpy()[0, 1]
    caption = (
        "Each point is a KV head, with the largest induction score among its query heads. "
        f"Spearman's correlation is {number(correlation)}."
    )
    hint = "Click a point for that query head's page."
    return Chart("Importance against induction", caption, figure, True, hint=hint)


def _export() -> Html:
    models = listed(name.removesuffix("ForCausalLM") for name in KVPRESS_ARCHITECTURES)
    caption = (
        f"The plan is in DuoAttention's format, in {HEADS_FILE} and {CONFIG_FILE} of the run's "
        "folder. From Python, sinklens.write_plan writes them. Supply model_name, context and "
        f"question. kvpress supports this for {models} models. It hides the evicted keys and "
        "frees no memory, so it shows the plan's quality and not its saving."
    )
    return Html(
        "Loading the plan in kvpress", caption, Markup("<pre>{}</pre>").format(KVPRESS_LINES)
    )


def _blocks(results: Results, options: Options) -> list[Block]:
    plan = results["cache"]
    if not saves_anything(plan):
        return [_cost_chart(plan), _cost_table(plan)]
    blocks: list[Block] = [_cost_chart(plan), _head_map(plan)]
    if "induction" in results.get("head_scores", ()):
        blocks.append(_against_induction(plan, results["head_scores"]))
    if plan["recalled"].sum():
        blocks.append(_recall_chart(plan))
    return [*blocks, _cost_table(plan), _export(), Note(_ASSUMED)]


def _head_facts(results: Results) -> Iterator[HeadFact]:
    heads = _by_query_head(results["cache"])
    importance, kv_heads = head_values(heads["importance"]), heads["kv_head"].values
    ranks = results["cache"]["importance"].to_series().rank(ascending=False, method="min")
    columns = ["KV head", "In the plan", _IMPORTANCE, "Rank"]
    caption = "Query heads that read one KV head share these. Rank 1 is the most important."
    for (layer, head), is_windowed in head_values(heads["windowed"]).items():
        kv_head, held = int(kv_heads[head]), "windowed" if is_windowed else "whole"
        row = [kv_head, held, number(importance[layer, head]), int(ranks[layer, kv_head])]
        table = Table("Its KV cache", caption, columns, [row])
        yield HeadFact((layer, head), table, about=f"Its KV cache is {held} in the plan")


def _side_by_side(runs: Sequence[tuple[str, Results]]) -> list[Chart]:
    plans = {label: results["cache"] for label, results in runs if "cache" in results}
    if not plans:
        return []
    lines = [
        Line(label, _ranked(_costs(plan), plan.attrs["recent_keys"]))
        for label, plan in plans.items()
    ]
    figure = _cost_figure(lines)
    for index, plan in enumerate(plans.values()):
        _mark(figure, _costs(plan), "plan", showlegend=index == 0)
    caption = (
        "Each run's line is for its plan's window, on more and more heads, at the length of its "
        "own texts. Bands are 95% intervals over windows of text."
    )
    return [Chart("Cost against cache size", caption, figure)]


CACHE = Topic(
    "KV cache", ("cache",), _blocks, order=27, side_by_side=_side_by_side, head_facts=_head_facts
)
