"""The logit lens: at the prompt's end, and at the filler's own positions."""

import xarray as xr

from sinklens.report.blocks import Block, Options, Table
from sinklens.report.charts import Curve, draw
from sinklens.report.topic import Topic
from sinklens.report.topics.described import described
from sinklens.report.viewer.tokens import PART
from sinklens.results.lookup import Results
from sinklens.results.wording import count, percent


def _blocks(results: Results, options: Options) -> list[Block]:
    lens, blocks = results["lens"], list[Block]()
    for name in described(lens):
        curves = [Curve("layer", name, "condition", change) for change in (False, True)]
        charts = draw(lens, *curves)
        # Ranks span the vocabulary, and the few that matter are near 0.
        if name == "answer_rank" and charts and lens[name].mean("prompt").min() > 0:
            charts[0].figure.update_yaxes(type="log", tickformat=",~r", dtick="D2")
        blocks += charts
    n_examples = lens.sizes["example"] if "filler_token" in lens else 0
    return [*blocks, *(_at_the_filler(lens, example) for example in range(n_examples))]


def _at_the_filler(lens: xr.Dataset, example: int) -> Table:
    shown = lens.drop_dims("prompt").isel(example=example, rank=0).transpose("layer", "sample", ...)
    shown = shown.isel(sample=shown["filler_position"].values >= 0)
    rows = []
    for layer in shown["layer"].values.tolist():
        read, row = shown.sel(layer=layer), [layer]
        tokens, chances = read["filler_token"].values.tolist(), read["filler_probability"].values
        for token, chance in zip(tokens, chances, strict=True):
            row += [repr(token).replace("\ufffd", PART), percent(chance)]
        rows.append(row)
    caption = (
        "The likeliest next token by the lens, with its probability P, at some of the filler's "
        f"own tokens in prompt {shown['example'].item()}. They count from 0, and each layer is "
        f"read at its output. The run kept this for {count(lens.sizes['example'], 'prompt')} only."
    )
    columns = ["Layer"]
    for position in shown["filler_position"].values:
        columns += [f"Token {position}", f"P({position})"]
    title = f"What the filler's positions hold in prompt {shown['example'].item()}"
    return Table(title, caption, columns, rows)


LENS = Topic("Logit lens", ("lens",), _blocks, order=50)
