"""What the filler holds: each intermediate's map of layer by filler position."""

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from sinklens.errors import SinklensError, check_choice
from sinklens.report.blocks import Block, Chart, Note, Options, Table
from sinklens.report.cells import prompt_cells
from sinklens.report.charts import layer_head_map
from sinklens.report.topic import Topic
from sinklens.results.findings.filler import is_found
from sinklens.results.lookup import Results
from sinklens.results.upgrade import as_current
from sinklens.results.wording import count, p_cell, percent

_OUTSIDE_LABELS = {"question": "Q", "answer": "A"}
_READERS = {
    "lens": "The logit lens picks the likeliest of the values that it takes in these prompts.",
    "probe": "A linear probe is fitted on four fifths of the prompts, and tested on the rest.",
}


def decoding_map(
    decoded: xr.Dataset, intermediate: str | None = None, method: str = "lens"
) -> go.Figure:
    """Draw how well one intermediate is read, by layer and position; by default, the first.

    A dot marks the cells above the threshold. Q and A are the last tokens of the question and of
    the prompt. `method` is the reader: "lens" or "probe".
    """
    if "accuracy" not in decoded:
        raise SinklensError("These prompts had no intermediates, so there is no map to draw.")
    names = decoded["intermediate"].values.tolist()
    check_choice("intermediate", intermediate or names[0], names)
    check_choice("method", method, _READERS)
    chosen = as_current(decoded).sel(intermediate=intermediate or names[0], reader=method)
    inside = chosen["accuracy"].assign_coords(position=chosen["position"].astype(str))
    outside = chosen["outside_accuracy"].rename(outside="position")
    outside = outside.assign_coords(
        position=[_OUTSIDE_LABELS[name] for name in outside["position"].values]
    )
    cells = xr.concat(
        [outside.sel(position=["Q"]), inside, outside.sel(position=["A"])], "position"
    )
    cells = cells.transpose("layer", "position")
    # The threshold was set for the filler's cells alone.
    passes = (cells > chosen["threshold"]) & cells["position"].isin(inside["position"])
    figure = layer_head_map(
        cells,
        "Accuracy",
        ("layer", "position"),
        zmax=1,
        text=np.where(passes, "•", "").tolist(),
        texttemplate="%{text}",
        colorbar={"tickformat": "~%"},
    )
    labels = cells["position"].values.tolist()
    step = 1 + len(labels) // 20
    shown = [labels[0], *labels[1 + step // 2 : -1 - step // 2 : step], labels[-1]]
    title = "Filler position, from the end" if _from_the_end(decoded) else "Filler position"
    return figure.update_xaxes(title=title, tickvals=shown).update_yaxes(title="After layer")


def _from_the_end(decoded: xr.Dataset) -> bool:
    return bool(decoded["position"].min() < 0)


def _map(decoded: xr.Dataset, name: str, reader: str) -> Chart:
    threshold = float(decoded["threshold"].sel(intermediate=name, reader=reader))
    caption = (
        f"The share of {count(decoded.attrs['n_prompts'], 'prompt')} in which {name!r} is read "
        f"from a block's output. {_READERS[reader]} A dot marks a filler cell above the "
        f"threshold of {percent(threshold)}. Q is the question's last token and A the "
        "prompt's last, which show whether the filler has anything that they lack."
    )
    figure = decoding_map(decoded, name, reader)
    return Chart(f"Reading {name} by {reader}", caption, figure, half_width=True)


def _thresholds(decoded: xr.Dataset) -> Table:
    maps = decoded[["shuffled_threshold", "untrained_threshold", "p_value", "chance"]].assign(
        best=decoded["accuracy"].max(["layer", "position"]),
        outside=decoded["outside_accuracy"].max(["layer", "outside"]),
        found=is_found(decoded),
    )
    shares = ["best", "outside", "chance", "shuffled_threshold", "untrained_threshold"]
    rows = [
        [
            *labels,
            *(percent(row[name]) for name in shares),
            p_cell(row["p_value"]),
            "yes" if row["found"] else "no",
        ]
        for labels, row in maps.to_dataframe(["intermediate", "reader"]).iterrows()
    ]
    caption = (
        "Chance is the share of the commonest value. 'Shuffled' is the 95th percentile of the best "
        "cell over shuffles of the labels. 'Untrained' is the most that the same reader would get "
        "from this architecture with random weights, where a probe can do a sum itself. A value is "
        "found if its best cell passes both, and p, which allows for every map, is 0.05 or less."
    )
    columns = ["Best in filler", "Best at Q or A", "Chance", "Shuffled", "Untrained", "p", "Found"]
    return Table(
        "Each reading against its thresholds", caption, ["Value", "Reader", *columns], rows
    )


def _top_tokens(decoded: xr.Dataset) -> Table:
    columns = ["question", "top_token", "top_excess", "top_layer"]
    tokens = decoded[columns].to_dataframe(decoded["top_token"].dims).reset_index()
    cells = {int(cell): cell for cell in prompt_cells(decoded)}
    rows = [
        [
            cells[top.prompt],
            top.question,
            repr(top.top_token),
            percent(top.top_excess),
            top.top_layer,
        ]
        for top in tokens.itertuples()
    ]
    caption = (
        "The tokens whose lens probability, somewhere in the filler, is furthest above its mean "
        "over prompts. They are leads and no test: give the prompts intermediates for that."
    )
    return Table(
        "What stands out in each filler",
        caption,
        ["Prompt", "Question", "Token", "Above its mean", "After layer"],
        rows,
    )


def _blocks(results: Results, options: Options) -> list[Block]:
    decoded = results["decode"]
    if "accuracy" not in decoded:
        return [_top_tokens(decoded)]
    names = decoded["intermediate"].values.tolist()
    blocks: list[Block] = [_map(decoded, name, reader) for name in names for reader in _READERS]
    n_spanned = decoded.attrs["filler_length"]
    if _from_the_end(decoded):
        n_spanned = -int(decoded["position"].min())
        blocks.append(
            Note(
                f"Each filler was read within its last {count(n_spanned, 'token')}, of up to "
                f"{decoded.attrs['filler_length']}. Position -1 is its last."
            )
        )
    if decoded.sizes["position"] < n_spanned:
        blocks.append(Note("The filler was read at evenly spaced positions, and not at them all."))
    return [*blocks, _thresholds(decoded)]


DECODING = Topic("Decoding the filler", ("decode",), _blocks, order=2)
