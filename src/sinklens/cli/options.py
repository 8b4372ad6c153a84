"""The flags, and how their text becomes settings."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sinklens.errors import SinklensError

_MAX_LAYER = 10_000


def _option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, show_default=False, **more)


Text = str | None
Model = Annotated[Text, _option("Model", "A hub id or a local folder.")]
Revision = Annotated[Text, _option("Model", "A hub branch or commit, such as step1000.")]
Dtype = Annotated[Text, _option("Model", "float32 (default), float64, bfloat16 or float16.")]
Device = Annotated[Text, _option("Model", "Such as cpu or cuda:1. Default: a GPU if there is one.")]
MaxMemory = Annotated[Text, _option("Model", "Such as 6GB. Default: what is free on the device.")]
Local = Annotated[
    list[str] | None,
    _option("Model", "A folder that stands in for a hub id. Repeatable.", metavar="ID=FOLDER"),
]

Prompts = Annotated[Text, _option("Prompts", "A file or a hub data set. Default: 64 built in.")]
Column = Annotated[Text, _option("Prompts", "The questions' column.")]
AnswerColumn = Annotated[Text, _option("Prompts", "The answers' column.")]
Split = Annotated[Text, _option("Prompts", "A data set's split, or a workbook's sheet.")]
Subset = Annotated[Text, _option("Prompts", "A hub data set's configuration.")]
Encoding = Annotated[Text, _option("Prompts", "The file's encoding, if it is an unusual one.")]
Delimiter = Annotated[Text, _option("Prompts", "What separates the file's values.")]
Limit = Annotated[int | None, _option("Prompts", "Use the first N prompts.")]
Instruction = Annotated[Text, _option("Prompts", "What the model is told before the question.")]

FillerText = Annotated[
    Text, _option("Filler", 'The text to repeat, with no escapes. Default: " /".', "--filler")
]
FillerTokens = Annotated[int | None, _option("Filler", "Its length in tokens. Default: 55.")]
FillerKind = Annotated[Text, _option("Filler", "repeat (default), random or prose.")]
Place = Annotated[Text, _option("Filler", "between (default), before or after.")]
Controls = Annotated[Text, _option("Filler", "Of position,other_filler,prose (default), or none.")]

Analyses = Annotated[
    Text,
    _option(
        "Analyses",
        "Of attention,displacement,census (default), patching,sinks,mlp,behaviour,sweep; or all.",
    ),
]
Layers = Annotated[Text, _option("Analyses", "From 0, such as 0,1 or 0-3. Default: all.")]
Heads = Annotated[Text, _option("Analyses", "Heads to draw, as layer.head: 0.3,0.7.")]
Relations = Annotated[
    list[str] | None, _option("Analyses", "A relation file, in place of the battery. Repeatable.")
]
LayerRanges = Annotated[
    Text, _option("Analyses", "The census's ranges: how many (default 4), or edges like 0,2,12.")
]
Assignments = Annotated[
    list[str] | None,
    _option("Analyses", "Any other key of a study file.", "--set", metavar="KEY=VALUE"),
]

RunFolder = Annotated[Path, Argument(help="A run's folder.")]
Out = Annotated[Path, _option("Output", "The folder for the results.")]
Shard = Annotated[Text, _option("Output", "Compute one share of the chunks, as i/n.")]
Overwrite = Annotated[bool, _option("Output", "Replace the run that it holds.", "--overwrite")]


def names(text: str | None) -> list[str] | None:
    if text is None:
        return None
    return [name for part in text.split(",") if (name := part.strip()) not in ("", "none")]


def layer_list(text: str | None) -> list[int] | None:
    if text is None:
        return None
    layers: list[int] = []
    for part in names(text) or ():
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MAX_LAYER:
            raise SinklensError(f"Unknown layer {part!r}. Give numbers from 0, as in 0,1 or 0-3.")
        layers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return layers


def range_edges(text: str | None) -> int | list[int] | None:
    edges = layer_list(text)
    return edges[0] if edges and len(edges) == 1 else edges


def head_list(text: str | None) -> list[tuple[int, int]] | None:
    if text is None:
        return None
    heads = []
    for part in names(text) or ():
        if not (match := re.fullmatch(r"([0-9]+)\.([0-9]+)", part)):
            raise SinklensError(f"Unknown head {part!r}. Write layer.head, as in 0.3,0.7.")
        heads.append((int(match[1]), int(match[2])))
    return heads
