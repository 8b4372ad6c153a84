"""The report's section on results that describe themselves, such as a researcher's own."""

import xarray as xr

from sinklens.report.blocks import Block, Chart, Options, Results, Section
from sinklens.report.conditions import changes
from sinklens.report.lines import READING_INTERVALS, by_layer, condition_lines, layer_lines
from sinklens.report.maps import head_map


def described(result: xr.Dataset) -> list[str]:
    """The variables by condition and layer that carry a caption."""
    return [
        str(name)
        for name, variable in result.data_vars.items()
        if "caption" in variable.attrs and {"condition", "layer"} <= set(variable.dims)
    ]


def _blocks(results: Results, options: Options) -> list[Block]:
    blocks: list[Block] = []
    for result in results.values():
        for name in described(result):
            title, caption = name.replace("_", " "), result[name].attrs["caption"]
            blocks.append(
                Chart(title, f"{caption} {READING_INTERVALS}", by_layer(result, name), True)
            )
            means = result[[name]].mean("head") if "head" in result[name].dims else result
            lines = layer_lines(condition_lines(changes(means, name)), "Change from plain")
            blocks.append(Chart(f"{title}: change", "Paired by prompt.", lines, True))
            if "head" in result[name].dims:
                figure = head_map(result, name, condition="filled")
                blocks.append(Chart(f"{title}: each head, filled", caption, figure))
    return blocks


DESCRIBED = Section("Your analyses", (), _blocks)
