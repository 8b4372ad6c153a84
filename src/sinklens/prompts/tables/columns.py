"""The columns that a caller expects, and finding them among a file's names."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from sinklens.errors import SinklensError

MAX_NAMES_SHOWN = 12


def option(name: str) -> str:
    """An option's name for a message, which may reach the command line or a notebook."""
    return f"--{name.replace('_', '-')} ({name}= in Python)"


def listing(names: Iterable[str]) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:MAX_NAMES_SHOWN]) + (", ..." if len(shown) > MAX_NAMES_SHOWN else "")


def plain_name(name: str) -> str:
    """A name without the differences that people do not mean: case, spaces, and _ or -."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


@dataclass(frozen=True)
class Column:
    """A column to read. It is returned under `name`, whatever the file calls it."""

    name: str
    aliases: tuple[str, ...] = ()
    """As good as `name`, so a file that has two of them is ambiguous."""
    fallbacks: tuple[str, ...] = ()
    """Tried only where the file has neither `name` nor an alias."""
    required: bool = True
    """The column must exist, and have a value in every row that is not empty."""
    chosen: str | None = None
    """The name that the user gave. It must exist, and no other is tried."""
    option: str | None = None
    """The keyword argument through which the user gives `chosen`, for messages."""

    @property
    def must_exist(self) -> bool:
        return self.required or self.chosen is not None

    def positions(self, names: Sequence[str]) -> list[int]:
        """Where among `names` this column could be."""
        if self.chosen is not None and self.chosen in names:
            return [at for at, name in enumerate(names) if name == self.chosen]
        usual = [(self.name, *self.aliases), self.fallbacks]
        plain_names = [plain_name(name) for name in names]
        for spellings in usual if self.chosen is None else [(self.chosen,)]:
            wanted = {plain_name(spelling) for spelling in spellings}
            if found := [at for at, name in enumerate(plain_names) if name in wanted]:
                return found
        return []


def count_named(columns: Sequence[Column], names: Sequence[str]) -> int:
    """How many of `columns` are among `names`; 0 if a required one is not."""
    found = [column for column in columns if column.positions(names)]
    return len(found) if all(column in found for column in columns if column.required) else 0


def locate(columns: Sequence[Column], names: Sequence[str], where: str) -> dict[str, int]:
    """The position among `names` of each column that is there."""
    located: dict[str, int] = {}
    for column in columns:
        found = column.positions(names)
        if not column.must_exist:
            found = [at for at in found if at not in located.values()]
        if len(found) > 1:
            raise _ambiguous(column, [names[at] for at in found], where)
        if found:
            located[column.name] = found[0]
        elif column.must_exist:
            raise _missing(column, names, where)
    return located


def _ambiguous(column: Column, names: Sequence[str], where: str) -> SinklensError:
    fix = "Rename all but one."
    if column.option and len(set(names)) > 1:
        fix = f"Choose one with {option(column.option)}."
    return SinklensError(
        f"More than one column in {where} could hold the {column.name}: {listing(names)}. {fix}"
    )


def _missing(column: Column, names: Sequence[str], where: str) -> SinklensError:
    wanted = [column.name, *column.aliases] if column.chosen is None else [column.chosen]
    names = [name for name in names if name.strip()]
    nearest = get_close_matches(wanted[0], names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    choose = f"Name the column with {option(column.option)}, or add" if column.option else "Add"
    return SinklensError(
        f"No column named {' or '.join(map(repr, wanted))} in {where}, which has: "
        f"{listing(names)}.{hint} {choose} a header that names it."
    )
