"""A problem's written reasoning. Few studies use it, so a fault in it stops only those that do."""

import re
import warnings
from dataclasses import replace

from sinklens.errors import SinklensError, SinklensWarning
from sinklens.prompts.prompt import Prompt
from sinklens.prompts.reading.choice_layouts import unpacked
from sinklens.prompts.reading.intermediates import MISSING, NUMBER
from sinklens.prompts.reading.tables import Column, Table, check_backslashes, is_blank, plain_name

REASONING = Column(
    "reasoning",
    ("reasoning cot chainofthought rationale explanation steps",),
    required=False,
    option="reasoning_column",
)


class UnreadReasoning(SinklensWarning):
    """The reasoning could not be read, although the rest of each prompt could."""


def with_reasoning(
    prompts: list[Prompt], table: Table, unread: list[str], has_answers: bool
) -> list[Prompt]:
    """Add the reasoning from whichever of the `unread` columns is named as such, if one is."""
    column = REASONING
    if has_answers:
        column = replace(column, spellings=(*column.spellings, "solution"))
    candidates = [
        name
        for name in unread
        if column.matches([name]) and not all(map(_is_count_or_flag, table.cells(name)))
    ]
    try:
        name = table.find(column, candidates)
        return with_reasoning_in(prompts, table, name) if name else prompts
    except SinklensError as error:
        warnings.warn(f"No reasoning was read. {error}", UnreadReasoning, stacklevel=2)
        return prompts


def with_reasoning_in(prompts: list[Prompt], table: Table, name: str) -> list[Prompt]:
    """Each cell is a text, or a list of steps."""

    def add(prompt: Prompt, cell: object) -> Prompt:
        where = str(prompt.origin)
        if table.typed:
            check_backslashes(where, cell)
        elif re.match(r"""\s*\[['"\]]""", str(cell)):
            cell = unpacked(cell)
        steps = [REASONING.text(step, where) for step in (cell if type(cell) is list else [cell])]
        text = "\n".join(step for step in steps if step)
        if plain_name(name) in ("solution", "answer"):
            # A worked answer such as GSM8K's loses its calculator notes and its `####` line.
            text = Prompt(prompt.question, text).reasoning or text
        return prompt if text.strip() in {"", *MISSING} else replace(prompt, reasoning=text)

    return table.map_rows(add, prompts, table.cells(name))


def _is_count_or_flag(cell: object) -> bool:
    """A column named steps may say how many there are, and one named cot whether any are wanted."""
    text = str(cell).strip()
    is_flag = text.lower() in ("true", "false", "yes", "no")
    return is_blank(cell) or is_flag or text in MISSING or bool(NUMBER.fullmatch(text))
