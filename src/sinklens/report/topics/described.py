"""Results that describe themselves, such as a researcher's own: any variable with a `caption`."""

from functools import cache

import xarray as xr

from sinklens.report.blocks import Chart, Options, Results, Section
from sinklens.report.charts import Bars, Curve, Map, Plot, draw, n_known
from sinklens.report.estimates import quote, quote_each, signed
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
        return [c for each, name in measured(results) for c in draw(each, *plots_for(each, name))]

    def findings(results: Results) -> list[str]:
        return [finding_for(each, name) for each, name in measured(results)]

    return Section(title, analyses, blocks, findings)


def plots_for(result: xr.Dataset, name: str) -> list[Plot]:
    """The charts that suit a variable's dimensions."""
    dims = result[name].dims
    if "condition" not in dims:
        return [Map("layer", "head", name)]
    kinds = (False, True) if _has_changes(result) else (False,)
    if "layer" not in dims:
        return [Bars("condition", name, change) for change in kinds]
    shown = result["condition"].values.tolist()[:2] if "head" in dims else []
    maps = [Map("layer", "head", name, {"condition": each}) for each in shown]
    return [*(Curve("layer", name, "condition", change) for change in kinds), *maps]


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
