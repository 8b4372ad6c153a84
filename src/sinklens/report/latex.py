"""A table as LaTeX, for a document that has booktabs and the T1 font encoding."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from sinklens.report.blocks import Table
from sinklens.report.cells import is_remark, numbers_of, one_line

Column = Sequence[object]
"""A heading, and then the cells."""

# About as many characters fit across a page at the size of a table, and when it is set small.
_LINE_CHARACTERS, _SMALL_LINE_CHARACTERS = 60, 80
_PAGE_CHARACTERS = 1400
_SHORT_CELL = 16
# TeX reads every straight quote as a closing one, so those that come in pairs are made curly.
_DOUBLE_QUOTED = re.compile(r'(?<![^\s(\[])"(.+?)"(?![\w"])')
_SINGLE_QUOTED = re.compile(r"(?<![^\s(\[])'(.+?)'(?![\w'])")
# With LaTeX's default fonts, these would come out as other characters.
_LITERAL = {'"': r"{\texttt{\char34}}", "`": r"\textasciigrave", "|": r"\textbar"}
_LATIN, _PUNCTUATION = range(0x180), range(0x2013, 0x2027)


def as_latex(table: Table) -> str:
    """Return a `tabular` with booktabs rules, of plain text, with numbers to the right.

    One that would be wider than a page is set small, and wraps to the width of the line.
    """
    columns: list[Column] = list(zip(table.columns, *table.rows[: table.n_shown], strict=True))
    if sum(3 + _longest_cell(column) for column in columns) > _LINE_CHARACTERS:
        return _wrapped(columns)
    # The braces keep a leading [ or * from being read as an argument of the line break.
    rows = [_row(cells, "{{{}}}") for cells in zip(*columns, strict=True)]
    return _tabular("".join(map(_side, columns)), rows[0], rows[1:]) + "\n"


def _wrapped(columns: list[Column]) -> str:
    """Set a table small. Prose for which the line has no room goes below its row."""
    beside, below = _parted(columns)
    form = r"{{\raggedright {}\par}}"
    heading, *rows = (_row(cells, form) for cells in zip(*beside, strict=True))
    for at in range(len(rows)):
        cells = [(_escaped(column[0]), _escaped(column[at + 1])) for column in below]
        if text := r"\quad ".join(rf"\emph{{{name}:}} {cell}" for name, cell in cells if cell):
            span = rf"\multicolumn{{{len(beside)}}}{{{_paragraph(0.995)}}}{form.format(text)}"
            rows[at] += f"\n{span} \\\\ \\addlinespace"
    # A column needs its longest word, and gets more if it has long cells.
    needs = [_longest_word(column) for column in beside]
    lengths = [min(_longest_cell(column), 40) for column in beside]
    spare = max(_SMALL_LINE_CHARACTERS - sum(needs), 0) / max(sum(lengths), 1)
    widths = [need + spare * length for need, length in zip(needs, lengths, strict=True)]
    sides = "".join(_paragraph(0.995 * width / sum(widths)) for width in widths)
    pages = _by_page(rows, columns) if below else [rows]
    tabulars = "\\par\\noindent\n".join(_tabular(sides, heading, page) for page in pages)
    return f"{{\\scriptsize\\setlength{{\\tabcolsep}}{{2pt}}%\n{tabulars}}}\n"


def _parted(columns: list[Column]) -> tuple[list[Column], list[Column]]:
    """Return the columns that fit side by side, and the longest ones of text that do not."""
    movable = [
        at
        for at, column in enumerate(columns)
        if at and _side(column) == "l" and _longest_cell(column[1:]) > _SHORT_CELL
    ]
    movable.sort(key=lambda at: _longest_cell(columns[at]))
    kept = dict(enumerate(columns))
    while movable and sum(map(_longest_word, kept.values())) > _SMALL_LINE_CHARACTERS:
        del kept[movable.pop()]
    return list(kept.values()), [column for at, column in enumerate(columns) if at not in kept]


def _by_page(rows: Sequence[str], columns: Sequence[Column]) -> Iterator[Sequence[str]]:
    """Yield the rows in parts that fit a page, since a `tabular` is never broken."""
    start, n_characters = 0, 0
    for at in range(len(rows)):
        n_characters += sum(len(one_line(column[at + 1])) for column in columns)
        if n_characters > _PAGE_CHARACTERS or at == len(rows) - 1:
            yield rows[start : at + 1]
            start, n_characters = at + 1, 0


def _tabular(sides: str, heading: str, rows: Sequence[str]) -> str:
    start = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", heading, r"\midrule"]
    return "\n".join([*start, *rows, r"\bottomrule", r"\end{tabular}"])


def _row(cells: Sequence[object], form: str) -> str:
    return " & ".join(form.format(_escaped(cell)) for cell in cells) + r" \\"


def _paragraph(share_of_line: float) -> str:
    return rf"p{{\dimexpr{share_of_line:.3f}\linewidth-2\tabcolsep}}"


def _side(column: Column) -> str:
    n_numbers = sum(bool(numbers_of(cell)) for cell in column[1:])
    return "r" if n_numbers and n_numbers >= sum(map(is_remark, column[1:])) else "l"


def _longest_cell(column: Column) -> int:
    return max((len(one_line(cell)) for cell in column), default=0)


def _longest_word(column: Column) -> int:
    """Return its length with the gap to the next column."""
    return 2 + max((len(word) for cell in column for word in one_line(cell).split()), default=0)


def _escaped(cell: object) -> str:
    text = _DOUBLE_QUOTED.sub("\u201c\\1\u201d", one_line(cell))
    text = _encoder().unicode_to_latex(_SINGLE_QUOTED.sub("\u2018\\1\u2019", text))
    if numbers_of(cell):
        return text.replace("-", "$-$")
    # TeX would join two of these into a dash or a quotation mark.
    return re.sub(r"([-,'])(?=\1)", r"\1{}", text)


@cache
def _encoder() -> Any:
    from pylatexenc import latexencode

    commands = {}
    for code, latex in latexencode.get_builtin_uni2latex_dict().items():
        names = re.findall(r"\\[a-zA-Z]+", latex)
        commands[code] = latex
        # Cyrillic and many symbols need a package. Without it, they are given by their codes.
        if names and code not in _LATIN and code not in _PUNCTUATION:
            commands[code] = rf"{{\ifdefined{names[-1]}{{{latex}}}\else\texttt{{U+{code:04X}}}\fi}}"
    commands |= {ord(character): latex for character, latex in _LITERAL.items()}
    return latexencode.UnicodeToLatexEncoder(
        conversion_rules=[
            latexencode.UnicodeToLatexConversionRule(latexencode.RULE_DICT, commands)
        ],
        unknown_char_policy="unihex",
        unknown_char_warning=False,
    )
