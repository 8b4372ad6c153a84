"""The topic of a result with no file here, such as a user's own, made from its attributes."""

from collections.abc import Collection, Iterator

import xarray as xr

from sinklens.errors import SinklensError
from sinklens.report.blocks import Chart, Options
from sinklens.report.charts import Bars, Curve, Map, Plot, draw, layer_head_map, n_known
from sinklens.report.head.facts import MEANS, RANKS, ranked_table
from sinklens.report.topic import HeadFact, Topic
from sinklens.results.lookup import Results, is_users
from sinklens.results.means import changes, estimate, highest, overall
from sinklens.results.variables import Interval, interval_of
from sinklens.results.wording import (
    CONTROL_LABELS,
    Form,
    condition_label,
    number,
    quote,
    quote_each,
    signed,
)

_PAIRED = {"prompt", "condition"}
_PER_HEAD = {"layer", "head"}
_SHAPES = (
    *(_PAIRED, {*_PAIRED, "layer"}, _PAIRED | _PER_HEAD),
    *({"prompt"}, {"prompt", "layer"}, {"prompt", *_PER_HEAD}),
    _PER_HEAD,
)
_HEAD_SHAPES = [_PER_HEAD | further for further in (set(), {"prompt"}, {"condition"}, _PAIRED)]
_MOST_IN_HEADLINE = 2


def described(result: xr.Dataset, shapes: Collection[set[str]] = _SHAPES) -> list[str]:
    """Return the variables to show, of those whose dimensions are among `shapes`.

    They are those that have a caption or are compared. If there are none, they are the summary's.
    """
    return [name for name in _meant_to_show(result) if set(result[name].dims) in shapes]


def _meant_to_show(result: xr.Dataset) -> list[str]:
    numbers = {str(name): x for name, x in result.data_vars.items() if x.dtype.kind in "biuf"}
    chosen = [name for name, x in numbers.items() if x.attrs.keys() & {"caption", "compared"}]
    return chosen or [name for name, x in numbers.items() if x.attrs.get("summary") != "no"]


def check_showable(result: xr.Dataset) -> None:
    """Refuse a user's result that has no variable of a shape that a report shows."""
    if not described(result, [*_SHAPES, *_HEAD_SHAPES]):
        causes = _left_out(result) or ["It has no variable of numbers. Add one."]
        raise SinklensError(
            f"A report would show nothing of the {result.attrs['analysis']} result. {causes[0]}"
        )


def _left_out(result: xr.Dataset) -> list[str]:
    """Say of each variable that gets no figure and no finding why that is."""
    sentences, drawn = [], described(result)
    for name in _meant_to_show(result):
        if name not in drawn:
            dims = ", ".join(map(str, result[name].dims)) or "nothing"
            sentences.append(
                f"{name} is not drawn, since it is measured over {dims}. Give it by prompt, with "
                "any of condition, layer, or layer and head; or by layer and head alone."
            )
        elif not n_known(result, name):
            sentences.append(f"{name} has no value: it is NaN throughout.")
    return sentences


def described_topic(title: str, *analyses: str) -> Topic:
    """Return a topic that is drawn and worded from nothing but these results' attributes."""

    def measured(results: Results) -> list[tuple[xr.Dataset, str]]:
        given = [results[name] for name in analyses if name in results]
        return [
            (result, name)
            for result in given
            for name in described(result)
            if n_known(result, name)
        ]

    def blocks(results: Results, options: Options) -> list[Chart]:
        return [
            chart
            for result, name in measured(results)
            for chart in (*draw(result, *plots_for(result, name)), *_change_maps(result, name))
        ]

    def findings(results: Results) -> list[str]:
        sentences = [finding_for(result, name) for result, name in measured(results)]
        for result in (results[name] for name in analyses if name in results):
            if is_users(result):
                sentences += _left_out(result)
        return sentences

    def headline(results: Results) -> list[str]:
        sentences = []
        for result, name in measured(results)[:_MOST_IN_HEADLINE]:
            # The built-in controls are left to the findings, or the sentence would be a table.
            if "condition" in result.dims:
                result = result.drop_sel(condition=list(CONTROL_LABELS), errors="ignore")
            sentences.append(finding_for(result, name))
        return sentences

    def head_facts(results: Results) -> Iterator[HeadFact]:
        for result in (results[name] for name in analyses if name in results):
            for name in described(result, _HEAD_SHAPES):
                yield from _head_tables(result, name)

    return Topic(title, analyses, blocks, findings, headline=headline, head_facts=head_facts)


def _head_tables(result: xr.Dataset, name: str) -> Iterator[HeadFact]:
    """Yield each head's value under every condition, and its change with the filler."""
    values, title = result[name], name.replace("_", " ")
    lines: list[tuple[str, xr.Dataset, str, Form]] = [(title, result, name, number)]
    if "condition" in values.dims:
        runs = {x: result.sel(condition=x, drop=True) for x in values["condition"].values.tolist()}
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
    """The charts that suit a variable's dimensions."""
    dims = result[name].dims
    if "condition" not in dims:
        if "head" in dims:
            return [Map("layer", "head", name, from_zero=False)]
        return [Curve("layer", name)] if "layer" in dims else []
    kinds = (False, True) if _has_changes(result) else (False,)
    if "layer" not in dims:
        return [Bars("condition", name, change) for change in kinds]
    plots: list[Plot] = [Curve("layer", name, "condition", change) for change in kinds]
    if "head" in dims:
        # A measure of the filler has nothing to show in the plain run.
        labels = result["condition"].values.tolist()
        shown = [each for each in labels if result[name].sel(condition=each).fillna(0).any()][:1]
        plots += [Map("layer", "head", name, {"condition": x}, from_zero=False) for x in shown]
    return plots


def _change_maps(result: xr.Dataset, name: str) -> list[Chart]:
    """The paired change under the filler and each of the user's conditions, on one scale."""
    if not {"condition", "head"} <= set(result[name].dims) or not _has_changes(result):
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


def finding_for(result: xr.Dataset, name: str) -> str:
    """A variable's mean and paired change under each condition, or else its highest head."""
    dims, title = result[name].dims, Map("layer", "head", name).axis(result)
    if "condition" not in dims and "head" not in dims:
        return f"{title} averages {quote(overall(result, name))}."
    if "condition" not in dims:
        top = highest(estimate(result, name))
        where = f"layer {top['layer'].item()}, head {top['head'].item()}"
        return f"{title} is highest in {where}: {quote(top)}."
    over = " and ".join(f"{each}s" for each in ("layer", "head") if each in dims)
    sentence = f"{title}{over and f', averaged over {over}'}: {quote_each(overall(result, name))}."
    if not _has_changes(result):
        return sentence
    change = changes(result, name, over=("layer", "head"))
    return f"{sentence} Paired change from the plain run: {quote_each(change, signed)}."


def _has_changes(result: xr.Dataset) -> bool:
    return "plain" in result["condition"].values and result.sizes["condition"] > 1
