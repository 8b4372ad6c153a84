"""The table of answers as text, for the end of a command."""

import json
import shutil
import sys
from io import StringIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sinklens.report.answers import Answers, Cell, Group, Row

# In a pipe or a file nothing is wrapped, so that each answer can be searched for.
_UNWRAPPED = 100_000
_LEAST_WIDTH = 60


def as_text(answers: Answers) -> str:
    """Return each experiment's name and example, above a table of its questions."""
    width = _UNWRAPPED
    if sys.stdout.isatty():
        width = max(shutil.get_terminal_size().columns, _LEAST_WIDTH)
    written = StringIO()
    console = Console(file=written, width=width, color_system=None)
    for caution in answers.cautions:
        console.print(_text(caution), "")
    for group in answers.groups:
        for setting in group.settings:
            console.print(_text(f"\n{setting.name}"))
            if example := setting.experiment.example:
                before, filler, after = example
                console.print(_text(f"  {before}{f'[[{filler}]]' if filler else ''}{after}"))
        console.print(_table(answers, group))
    return "\n".join(line.rstrip() for line in written.getvalue().strip("\n").splitlines())


def _table(answers: Answers, group: Group) -> Table:
    table = Table(box=box.ASCII2, show_lines=True, show_edge=False)
    for heading in ("Question", *(column.title for column in answers.columns)):
        table.add_column(_text(heading), overflow="fold")
    has_room = len(answers.columns) == 1
    for row in group.rows:
        cells = [_cell(row, cell, has_room) if cell else _text("") for cell in row.cells]
        table.add_row(_text(row.first.question, row.measure), *cells)
    return table


def _cell(row: Row, cell: Cell, has_room: bool) -> Text:
    verdict = cell.verdict + ("." if cell.verdict and cell.has_number else "")
    answer = " ".join(filter(None, [verdict, cell.number(has_room)]))
    return _text(answer, "" if row.measure else cell.measure, cell.control, cell.remark(has_room))


def _text(*lines: str) -> Text:
    """Return the lines as they are written. Nothing in a user's text may steer the terminal."""
    return Text(
        "".join(
            letter if letter.isprintable() or letter == "\n" else json.dumps(letter)[1:-1]
            for letter in "\n".join(filter(None, lines))
        )
    )
