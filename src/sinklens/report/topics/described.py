"""The topic of a result with no file here, such as a user's own, made from its attributes."""

from collections.abc import Iterator

import xarray as xr

from sinklens.errors import SinklensError
from sinklens.report.blocks import Chart, Options
from sinklens.report.charts import Bars, Curve, Map, Plot, draw, layer_head_map
from sinklens.report.head.facts import MEANS, RANKS, ranked_table
from sinklens.report.topic import HeadFact, Topic
from sinklens.results.findings.described import (
    HEAD_SHAPES,
    SHAPES,
    described,
    has_changes,
    left_out,
    measured,
)
from sinklens.results.lookup import Results
from sinklens.results.variables import Interval, interval_of
from sinklens.results.wording import CONTROL_LABELS, Form, condition_label, number, signed


def check_showable(result: xr.Dataset) -> None:
    """Refuse a user's result that has no variable of a shape that a report shows."""
    if not described(result, [*SHAPES, *HEAD_SHAPES]):
        cause = next(iter(left_out(result).values()), "It has no variable of numbers. Add one.")
        raise SinklensError(
            f"A report would show nothing of the {result.attrs['analysis']} result. {cause}"
        )


def described_topic(title: str, *analyses: str) -> Topic:
    """Return a topic that is drawn from nothing but these results' attributes."""

    def blocks(results: Results, options: Options) -> list[Chart]:
        return [
            chart
            for result in (results[name] for name in analyses)
            for name in measured(result)
            for chart in (*draw(result, *plots_for(result, name)), *_change_maps(result, name))
        ]

    def head_facts(results: Results) -> Iterator[HeadFact]:
        for result in (results[name] for name in analyses):
            for name in described(result, HEAD_SHAPES):
                yield from _head_tables(result, name)

    return Topic(title, analyses, blocks, head_facts=head_facts)


def _head_tables(result: xr.Dataset, name: str) -> Iterator[HeadFact]:
    """Yield each head's value under every condition, and its change with the filler."""
    values, title = result[name], name.replace("_", " ")
    lines: list[tuple[str, xr.Dataset, str, Form]] = [(title, result, name, number)]
    if "condition" in values.dims:
        labels = values["condition"].values.tolist()
        runs = {label: result.sel(condition=label, drop=True) for label in labels}
        lines = [(condition_label(condition), run, name, number) for condition, run in runs.items()]
        # A ratio of sums has no difference per prompt.
        if {"plain", "filled"} <= set(runs) and "pooled_by" not in values.attrs:
            change = (runs["filled"][name].astype(float) - runs["plain"][name]).drop_attrs()
            if interval_of(values) is Interval.WILSON:
                change.attrs["interval"] = Interval.BONETT_PRICE
            lines.append(("change with the filler", change.to_dataset(name=name), name, signed))
    means = MEANS if "prompt" in values.dims else ""
    caption = " ".join(filter(None, [values.attrs.get("caption"), means, RANKS]))
    return ranked_table(title, caption, "Value", lines)


def plots_for(result: xr.Dataset, name: str) -> list[Plot]:
    """Return the charts that suit a variable's dimensions."""
    dims = result[name].dims
    if "condition" not in dims:
        if "head" in dims:
            return [Map("layer", "head", name, from_zero=False)]
        return [Curve("layer", name)] if "layer" in dims else []
    kinds = (False, True) if has_changes(result) else (False,)
    if "layer" not in dims:
        return [Bars("condition", name, change) for change in kinds]
    plots: list[Plot] = [Curve("layer", name, "condition", change) for change in kinds]
    if "head" in dims:
        # A measure of the filler has nothing to show in the plain run.
        labels = result["condition"].values.tolist()
        shown = [label for label in labels if result[name].sel(condition=label).fillna(0).any()][:1]
        plots += [
            Map("layer", "head", name, {"condition": label}, from_zero=False) for label in shown
        ]
    return plots


def _change_maps(result: xr.Dataset, name: str) -> list[Chart]:
    """Return maps of the change under the filler and the user's conditions, on one scale."""
    if not {"condition", "head"} <= set(result[name].dims) or not has_changes(result):
        return []
    values, words = result[name].astype(float), Map("layer", "head", name)
    means = (values - values.sel(condition="plain", drop=True)).mean("prompt")
    means = means.drop_sel(condition=["plain", *CONTROL_LABELS], errors="ignore")
    means = means.dropna("condition", how="all")
    top = float(abs(means).fillna(0).values.max(initial=0)) or 1.0
    caption = "Means of paired changes: red is a rise and blue a fall, on one scale for every map."
    return [
        Chart(
            f"{words.name(result, True)} by head, {label} less plain",
            caption,
            layer_head_map(own, words.axis(result, True), signed=True, zmin=-top, zmax=top),
            half_width=True,
        )
        for label, own in zip(
            means["condition"].values, means.transpose("condition", ...), strict=True
        )
    ]
