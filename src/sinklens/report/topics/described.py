"""Results that describe themselves, such as a researcher's own: any variable with a `caption`."""

from functools import cache

import xarray as xr

from sinklens.report.blocks import Chart, Options, Results, Section
from sinklens.report.charts import Bars, Curve, Map, Plot, draw, layer_head_map, n_known
from sinklens.report.estimates import CONTROL_LABELS, quote, quote_each, signed
from sinklens.results.means import changes, estimate, highest, overall

_PAIRED = {"prompt", "condition"}
_SHAPES = (_PAIRED, {*_PAIRED, "layer"}, {*_PAIRED, "layer", "head"}, {"layer", "head"})


def described(result: xr.Dataset) -> list[str]:
    """The variables that carry a caption, and whose dimensions can be drawn."""
    return [
        str(name)
        for name, variable in result.data_vars.items()
        if "caption" in variable.attrs and set(variable.dims) in _SHAPES
    ]


@cache
def described_section(title: str, *analyses: str) -> Section:
    """A section drawn and worded from nothing but the descriptions in these analyses' results."""

    def measured(results: Results) -> list[tuple[xr.Dataset, str]]:
        given = [results[name] for name in analyses if name in results]
        return [(each, name) for each in given for name in described(each) if n_known(each, name)]

    def blocks(results: Results, options: Options) -> list[Chart]:
        return [
            chart
            for each, name in measured(results)
            for chart in (*draw(each, *plots_for(each, name)), *_change_maps(each, name))
        ]

    def findings(results: Results) -> list[str]:
        return [finding_for(each, name) for each, name in measured(results)]

    return Section(title, analyses, blocks, findings)


def plots_for(result: xr.Dataset, name: str) -> list[Plot]:
    """The charts that suit a variable's dimensions."""
    dims = result[name].dims
    if "condition" not in dims:
        return [Map("layer", "head", name, from_zero=False)]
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
