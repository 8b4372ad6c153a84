"""The logit lens: at the prompt's end, and at the filler's own positions."""

import xarray as xr

from sinklens.report.blocks import Block, Options, Table
from sinklens.report.charts import Curve, draw
from sinklens.report.topic import Topic
from sinklens.report.topics.described import described
from sinklens.report.viewer.tokens import PART
from sinklens.results.lookup import Results
from sinklens.results.means import changes
from sinklens.results.wording import count, percent, quote, quote_others, signed


def _findings(results: Results) -> list[str]:
    change = changes(results["lens"], "entropy")
    filled, last = change.sel(condition="filled"), change.isel(layer=-1)
    largest = filled.sel(layer=abs(filled["mean"]).idxmax())
    return [
        "The logit lens reads each block's output as a guess at the next token. The filler changes "
        f"that guess's entropy most after layer {largest['layer'].item()}, by "
        f"{quote(largest, signed)} nats.",
        f"After layer {last['layer'].item()}, the last measured, the entropy changes by "
        f"{quote(last.sel(condition='filled'), signed)} nats.{quote_others(last, signed)}",
    ]


def _blocks(results: Results, options: Options) -> list[Block]:
    lens, blocks = results["lens"], list[Block]()
    for name in described(lens):
        charts = draw(lens, *(Curve("layer", name, "condition", x) for x in (False, True)))
        # Ranks span the vocabulary, and the few that matter are near 0.
        if name == "answer_rank" and charts and lens[name].mean("prompt").min() > 0:
            charts[0].figure.update_yaxes(type="log", tickformat=",~r", dtick="D2")
        blocks += charts
    n_examples = lens.sizes["example"] if "filler_token" in lens else 0
    return [*blocks, *(_at_the_filler(lens, example) for example in range(n_examples))]


def _at_the_filler(lens: xr.Dataset, example: int) -> Table:
    own = lens.drop_dims("prompt").isel(example=example, rank=0).transpose("layer", "sample", ...)
    own = own.isel(sample=own["filler_position"].values >= 0)
    rows = []
    for layer in own["layer"].values.tolist():
        tokens, chances = (
            own[f"filler_{x}"].sel(layer=layer).values for x in ("token", "probability")
        )
        cells = zip(tokens.tolist(), chances, strict=True)
        rows.append(
            [
                layer,
                *(
                    f"{token!r} ({percent(chance)})".replace("\ufffd", PART)
                    for token, chance in cells
                ),
            ]
        )
    caption = (
        "The likeliest next token by the lens, with its probability, at some of the filler's own "
        f"tokens in prompt {own['example'].item()}. They count from 0, and each layer is read at "
        f"its output. The run kept this for {count(lens.sizes['example'], 'prompt')} only."
    )
    places = [f"Filler token {at}" for at in own["filler_position"].values]
    title = f"What the filler's positions hold in prompt {own['example'].item()}"
    return Table(title, caption, ["Layer", *places], rows)


LENS = Topic("Logit lens", ("lens",), _blocks, _findings, order=50)
