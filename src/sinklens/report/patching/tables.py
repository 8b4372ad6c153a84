"""The tables of patching: the top heads one by one, and sets of heads together."""

import xarray as xr
from markupsafe import Markup

from sinklens.report.blocks import Table
from sinklens.report.estimates import count, quote
from sinklens.report.heads import head_title
from sinklens.report.patching import wording
from sinklens.report.patching.effects import (
    CHANGES,
    RATIOS,
    defined,
    effect,
    is_estimate,
    top_heads,
)

_HEADS_NAMED = 12


def top_heads_table(patching: xr.Dataset, viewable_layers: list[int]) -> Table:
    confirmed = defined(patching, tuple(f"exact_{name}" for name in RATIOS))
    variables = [*defined(patching), *confirmed]
    effects = [effect(patching, variable) for variable in variables]
    heads = top_heads(patching)
    rows = [
        [
            _head_link(layer, head) if layer in viewable_layers else head_title(layer, head),
            *(_cell(means.sel(layer=layer, head=head)) for means in effects),
        ]
        for layer, head in heads
    ]
    caption = (
        f"The {count(len(heads), 'head')} whose projection is largest in size, with 95% intervals. "
        "They were picked on these same prompts, which flatters them."
        + (" A dash marks a head that was not confirmed by an exact patch." if confirmed else "")
        + (" A link opens the head's attention pattern." if viewable_layers else "")
        + f" {wording.scope(patching, 'projection')}"
    )
    columns = ["Head", *(wording.measure_name(patching, variable) for variable in variables)]
    title = "Top heads (estimates)" if is_estimate(patching) else "Top heads"
    return Table(f"{title}: {wording.label(patching)}", caption, columns, rows)


def head_sets_table(head_sets: list[xr.Dataset]) -> Table:
    variables = [*RATIOS, *(name for name in CHANGES if any(name in each for each in head_sets))]
    rows = [
        [
            _head_list(each.attrs["heads"]),
            wording.label(each)
            + (", with positions" if each.attrs["position_embedding"] == "patched" else ""),
            wording.prompts(each, "recovery"),
            *(_cell(effect(each, name)) if name in defined(each) else "-" for name in variables),
        ]
        for each in head_sets
    ]
    names = [wording.measure_name(head_sets[0], name) for name in variables]
    caption = (
        "Each row's heads (layer.head) are patched at once, at the question tokens; 'with "
        "positions' patches the position embedding too. A dash marks what is undefined or was not "
        "measured. Brackets hold 95% intervals over prompts."
    )
    return Table("Sets of heads", caption, ["Heads", "Patch", "Pooled over", *names], rows)


def _head_link(layer: int, head: int) -> Markup:
    link = Markup('<a href="#viewer" data-head="{}.{}">{}</a>')
    return link.format(layer, head, head_title(layer, head))


def _head_list(heads: str) -> str:
    names = heads.split(", ")
    rest = f" and {len(names) - _HEADS_NAMED} more" if names[_HEADS_NAMED:] else ""
    return ", ".join(names[:_HEADS_NAMED]) + rest


def _cell(means: xr.Dataset) -> str:
    return "-" if means["mean"].isnull() else quote(means)
