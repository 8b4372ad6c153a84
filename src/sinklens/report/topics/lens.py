"""The logit lens: at the prompt's end, and at the filler's own positions."""

from collections.abc import Callable

import xarray as xr
from markupsafe import Markup

from sinklens.report.blocks import Block, Options, Table
from sinklens.report.charts import Curve, draw
from sinklens.report.topic import PromptPart, Topic
from sinklens.report.topics.described import described
from sinklens.report.viewer.tokens import PART
from sinklens.results.experiment import experiment_of
from sinklens.results.lookup import Results
from sinklens.results.wording import count, listed, percent


def _blocks(results: Results, options: Options) -> list[Block]:
    lens, blocks = results["lens"], list[Block]()
    for name in described(lens):
        curves = [Curve("layer", name, "condition", change) for change in (False, True)]
        charts = draw(lens, *curves)
        # Ranks span the vocabulary, and the few that matter are near 0.
        if name == "answer_rank" and charts and lens[name].mean("prompt").min() > 0:
            charts[0].figure.update_yaxes(type="log", tickformat=",~r", dtick="D2")
        blocks += charts
    return blocks + [_at_the_filler(lens, *table) for table in _tables(results).items()]


def _tables(results: Results) -> dict[int, list[int] | None]:
    """Map each example that gets a table to the prompts that it is of, or to None for all."""
    lens = results["lens"]
    if "filler_token" not in lens or not (examples := lens["example"].values.tolist()):
        return {}
    if lens.attrs["place"] == "after":
        return {example: [example] for example in examples}
    if _all_start_alike(results):
        return {examples[0]: None}
    readings = lens[["filler_position", "filler_token", "filler_probability"]]
    first, *others = (readings.sel(example=example, drop=True) for example in examples)
    if all(first.equals(other) for other in others):
        return {examples[0]: examples}
    return {example: [example] for example in examples}


def _all_start_alike(results: Results) -> bool:
    """Whether the stored texts show that the lens's prompts are one up to the filler's end."""
    lens = results["lens"]
    for result in results.values():
        if "text_filler" in result and experiment_of(result) == experiment_of(lens):
            texts = result[["text_before", "text_filler"]].to_dataframe()
            if set(lens["prompt"].values) <= set(texts.index):
                return len(texts.drop_duplicates()) == 1
    return False


def _at_the_filler(lens: xr.Dataset, example: int, prompts: list[int] | None) -> Table:
    shown = lens.drop_dims("prompt").sel(example=example).isel(rank=0)
    shown = shown.transpose("layer", "sample", ...)
    shown = shown.isel(sample=shown["filler_position"].values >= 0)
    rows = []
    for layer in shown["layer"].values.tolist():
        read, row = shown.sel(layer=layer), [layer]
        tokens, chances = read["filler_token"].values.tolist(), read["filler_probability"].values
        for token, chance in zip(tokens, chances, strict=True):
            row += [repr(token).replace("\ufffd", PART), percent(chance)]
        rows.append(row)
    if prompts is None:
        where = "every prompt"
        scope = "The filler stands before the question, and all prompts are the same up to its end."
    else:
        where = f"prompt{'s' if prompts[1:] else ''} {listed(map(str, prompts))}"
        scope = f"The run kept this for {count(lens.sizes['example'], 'prompt')} only."
        if lens.attrs["place"] != "after":
            scope += " It holds for any other that is the same up to the filler's end."
    caption = (
        "The likeliest next token by the lens, with its probability P, at some of the filler's "
        f"own tokens. They count from 0, and each layer is read at its output. {scope}"
    )
    columns = ["Layer"]
    for position in shown["filler_position"].values:
        columns += [f"Token {position}", f"P({position})"]
    return Table(f"What the filler's positions hold in {where}", caption, columns, rows)


def _prompt_parts(results: Results) -> Callable[[int], PromptPart]:
    tables = _tables(results).values()
    link = Markup('<p><a href="#logit-lens">See what the lens reads in its filler</a></p>')
    every_prompt = results["lens"]["prompt"].values.tolist()
    linked = {prompt for prompts in tables for prompt in prompts or every_prompt}
    return lambda prompt: PromptPart(link if prompt in linked else Markup())


LENS = Topic("Logit lens", ("lens",), _blocks, order=50, prompt_parts=_prompt_parts)
