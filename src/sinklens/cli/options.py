"""The flags, and how their text becomes settings."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sinklens.analyses import DEFAULT_ANALYSES, NAMES
from sinklens.cli.failures import plain_messages
from sinklens.errors import SinklensError
from sinklens.prompts.problems import TASKS

_MAX_LAYER = 10_000


def names(text: str) -> list[str]:
    return [name for part in text.split(",") if (name := part.strip()) not in ("", "none")]


def layer_list(text: str) -> list[int]:
    layers: list[int] = []
    for part in names(text):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MAX_LAYER:
            raise SinklensError(f"Unknown layer {part!r}. Give numbers from 0, as in 0,1 or 0-3.")
        layers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return layers


def range_edges(text: str) -> int | list[int]:
    """A number of ranges, their edges as in 0,4,12, or the ranges themselves as in 0-3,4-11."""
    edges = layer_list(text)
    if "-" not in text:
        return edges[0] if len(edges) == 1 else edges
    if edges != list(range(edges[0], edges[-1] + 1)):
        raise SinklensError(
            f"The layer ranges {text!r} overlap or leave a gap. Each takes in its last layer, so "
            "write them as in 0-3,4-7,8-11, or give their edges: 0,4,8,12."
        )
    return [*(layer_list(part)[0] for part in names(text)), edges[-1] + 1]


def head_list(text: str) -> list[tuple[int, int]]:
    heads = []
    for part in names(text):
        if not (match := re.fullmatch(r"([0-9]+)\.([0-9]+)", part)):
            raise SinklensError(f"Unknown head {part!r}. Write layer.head, as in 0.3,0.7.")
        heads.append((int(match[1]), int(match[2])))
    return heads


def _turns(texts: list[str]) -> list[tuple[str, ...]]:
    return [tuple(text.split("=", 1)) for text in texts]


def assignments(texts: list[str]) -> dict[str, Any]:
    from sinklens.study.settings.files import parse_assignment

    return dict(map(parse_assignment, texts))


@dataclass(frozen=True)
class Flag:
    """A flag that sets one key of a study file: by default, the key of its own name."""

    name: str
    help: str
    type: Any = str
    key: str | None = None
    parse: Callable[[Any], Any] = lambda value: value
    metavar: str | None = None


_PANELS = {
    "Model": [
        Flag("model", "A hub id or a local folder."),
        Flag("revision", "A hub branch or commit, such as step1000."),
        Flag("dtype", "float32 (default), float64, bfloat16 or float16."),
        Flag("device", "Such as cpu or cuda:1. Default: a GPU if there is one."),
        Flag("max_memory", "Such as 6GB. Default: what is free on the device."),
        Flag("backend", "auto (default), or transformers to run on its own layers."),
        Flag("trust_remote_code", "Run code that comes with the checkpoint. Default: no.", bool),
    ],
    "Prompts": [
        Flag("prompts", "A file or a hub data set. Default: those built in."),
        Flag("task", f"Generate the prompts: {', '.join(TASKS)}."),
        Flag("difficulty", "The task's number of intermediates. Default: 2.", int),
        Flag(
            "text", "In place of prompts, a file, a folder or a hub data set to cut into windows."
        ),
        Flag("window_tokens", "A window's length. Default: 256.", int),
        Flag("limit", "Use the first N prompts or windows.", int),
    ],
    "Reading": [
        Flag("column", "The questions' column."),
        Flag("answer_column", "The answers' column."),
        Flag("reasoning_column", "The column of the steps that lead to the answer."),
        Flag("context_column", "The columns whose text goes before the question, as a,b."),
        Flag("choices_column", "The choices' column, or their columns as a,b,c."),
        Flag("intermediate_columns", "The columns of values on the way to the answer, as a,b."),
        Flag("answer_base", "0 or 1: what numbered answers count from.", int),
        Flag("split", "A data set's split, a workbook's sheet, or a list in a JSON object."),
        Flag("subset", "A hub data set's configuration."),
        Flag("encoding", "The file's encoding, such as cp1252, if it is not Unicode."),
        Flag("delimiter", "What separates the file's values."),
        Flag("header", "The columns of a file with no header, such as question,answer."),
        Flag("ignore_columns", "Columns that are no part of the problem, as a,b."),
        Flag("skip_bad_rows", "Leave out, and list, the rows that cannot be read.", bool),
    ],
    "Template": [
        Flag("instruction", "What the model is told before the question."),
        Flag("template", "The whole prompt, with {question}, {filler} and any {choices}."),
        Flag(
            "bos",
            "Whether the BOS token comes first. Default: yes; in windows, as tokenised.",
            bool,
        ),
        Flag("chat_template", "Default: the model's own, unless --template is given.", bool),
        Flag("chat_option", "Repeatable.", list[str], "chat_options", assignments, "NAME=VALUE"),
        Flag("assistant_opening", "The start of the model's reply. It may hold {filler}."),
        Flag("examples", "A file of solved prompts to show first."),
        Flag("examples_split", "Their split, sheet or list, as --split is the prompts'."),
        Flag("shots", "How many of the examples. Default: all.", int),
        Flag("fill_examples", "Put the filler in the examples too. Default: no.", bool),
        Flag("turn", "An earlier turn. Repeatable.", list[str], "history", _turns, "ROLE=TEXT"),
        Flag("join", "ids (default), or text to join strings and then tokenise."),
    ],
    "Filler": [
        Flag("filler", 'The text to repeat, with no escapes. Default: " /".', key="filler.text"),
        Flag("filler_ids", "Token ids to repeat, such as 50256.", key="filler.ids", parse=names),
        Flag("filler_tokens", "Its length in tokens. Default: 55.", int, "filler.n_tokens"),
        Flag("filler_kind", "repeat (default), random, prose, count, question.", key="filler.kind"),
        Flag("place", "between (default), before or after."),
        Flag(
            "controls",
            "Of position,other_filler,prose (default), blind, a .py file, or none.",
            parse=names,
        ),
    ],
    "Analyses": [
        Flag(
            "analyses",
            f"Of {', '.join(NAMES)}; all; or a .py file of your own. "
            f"Default: {','.join(DEFAULT_ANALYSES)}.",
            parse=names,
        ),
        Flag("layers", "From 0, such as 0,1 or 0-3. Default: all.", parse=layer_list),
        Flag("relations", "A relation file, in place of the battery. Repeatable.", list[str]),
    ],
    "Report": [
        Flag("heads", "Heads to draw, as layer.head: 0.3,0.7.", parse=head_list),
        Flag("layer_ranges", "The census's: how many, or like 0-1,2-11.", parse=range_edges),
    ],
}
PANELS = tuple(_PANELS)


def with_flags(*chosen: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the flags of these panels or names. It gets those given as `settings`."""
    flags = {
        flag.name: (panel, flag)
        for panel, panel_flags in _PANELS.items()
        for flag in panel_flags
        if panel in chosen or flag.name in chosen
    }

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def call(**given: Any) -> None:
            with plain_messages(has_max_memory="max_memory" in flags):
                settings = {
                    flag.key or name: flag.parse(value)
                    for name, (_, flag) in flags.items()
                    if (value := given.pop(name)) not in (None, [])
                }
                command(settings, **given)

        declared = list(inspect.signature(command).parameters.values())[1:]
        added = [_parameter(panel, flag) for panel, flag in flags.values()]
        call.__signature__ = inspect.Signature(declared + added)  # type: ignore[attr-defined]
        call.__annotations__ = {each.name: each.annotation for each in declared + added}
        return call

    return decorate


def _parameter(panel: str, flag: Flag) -> inspect.Parameter:
    name = flag.name.replace("_", "-")
    spelling = f"--{name}/--no-{name}" if flag.type is bool else f"--{name}"
    annotation = Annotated[flag.type | None, _option(panel, flag.help, spelling, flag.metavar)]  # type: ignore[name-defined]
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(flag.name, kind, default=None, annotation=annotation)


def _option(panel: str, text: str, spelling: str, metavar: str | None = None) -> Any:
    return Option(spelling, help=text, rich_help_panel=panel, show_default=False, metavar=metavar)


Studies = Annotated[
    list[str] | None,
    Argument(help="Study files, a folder of them, or bundled names like gpt2 and paper."),
]
Local = Annotated[
    list[str] | None,
    _option("Model", "A folder that stands in for a hub id. Repeatable.", "--local", "ID=FOLDER"),
]
Assignments = Annotated[
    list[str] | None, _option("Analyses", "Any other key of a study file.", "--set", "KEY=VALUE")
]
Checkpoints = Annotated[
    Path | None,
    _option(
        "Model", "In place of --model, a folder of checkpoint-N to run by step.", "--checkpoints"
    ),
]
Revisions = Annotated[
    str | None,
    _option("Model", "Run by step, at revisions such as step1000,main=143000.", "--revisions"),
]
RunFolder = Annotated[Path, Argument(help="A run's folder.")]
Out = Annotated[Path, _option("Output", "The folder for the results.", "--out")]
Shard = Annotated[str | None, _option("Output", "Compute one share of the chunks: i/n.", "--shard")]
Overwrite = Annotated[bool, _option("Output", "Replace the run that it holds.", "--overwrite")]
DryRun = Annotated[
    bool, _option("Output", "Only say the work left, its time, memory and download.", "--dry-run")
]
Jobs = Annotated[
    int,
    Option(
        help="How many of several studies run at once.", min=1, max=64, rich_help_panel="Output"
    ),
]
