"""The logit lens: at the prompt's end, and at the filler's own positions."""

import xarray as xr

from sinklens.report.blocks import Block, Options, Results, Section, Table
from sinklens.report.charts import Curve, draw
from sinklens.report.estimates import percent, quote, signed
from sinklens.report.topics.described import described
from sinklens.report.viewer.tokens import visible
from sinklens.results.means import changes

_MOST_LAYERS = 12


def _findings(results: Results) -> list[str]:
    change = changes(results["lens"], "entropy").sel(condition="filled")
    largest, last = change.sel(layer=abs(change["mean"]).idxmax()), change.isel(layer=-1)
    return [
        f"Through the logit lens, the filler changes the entropy most after layer "
        f"{largest['layer'].item()}, by {quote(largest, signed)} nats. After layer "
        f"{last['layer'].item()} the change is {quote(last, signed)}."
    ]


def _blocks(results: Results, options: Options) -> list[Block]:
    lens = results["lens"]
    curves = [
        Curve("layer", x, "condition", change) for x in described(lens) for change in (False, True)
    ]
    return [*draw(lens, *curves), *([_at_the_filler(lens)] if "filler_token" in lens else [])]


def _at_the_filler(lens: xr.Dataset) -> Table:
    own = lens.drop_dims("prompt").isel(example=0, rank=0).transpose("layer", "sample", ...)
    own = own.isel(sample=own["filler_position"].values >= 0)
    layers = own["layer"].values[:: -(1 + (own.sizes["layer"] - 1) // _MOST_LAYERS)][::-1]
    rows = []
    for layer in layers.tolist():
        tokens, chances = (
            own[f"filler_{x}"].sel(layer=layer).values for x in ("token", "probability")
        )
        cells = zip(visible(tokens.tolist()), chances, strict=True)
        rows.append([layer, *(f"{token} {percent(chance)}" for token, chance in cells)])
    caption = (
        f"The likeliest next token by the lens, at some of the filler's positions in prompt "
        f"{own['example'].item()}. A space shows as · and a new line as ↵."
    )
    places = [f"Position {at}" for at in own["filler_position"].values]
    return Table("What the filler's positions hold", caption, ["Layer", *places], rows)


LENS = Section("Logit lens", ("lens",), _blocks, _findings)
