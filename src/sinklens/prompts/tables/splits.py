"""Choosing among the tables of one source: a data set's splits, sheets, or lists in JSON."""

from collections.abc import Sequence

from sinklens.errors import SinklensError
from sinklens.prompts.tables.columns import listing, option


def choose_split(names: Sequence[str], split: str | None, source: str) -> str:
    if split is None and len(names) == 1:
        return names[0]
    if split is not None and split in names:
        return split
    problem = "more than one table" if split is None else f"no table named {split!r}"
    raise SinklensError(
        f"{source} has {problem}. Use {option('split')} to choose from: {listing(names)}."
    )


def refuse_split(split: str | None, source: str) -> None:
    """Ignoring the option would let a user believe that they had read only the test split."""
    if split is not None:
        raise SinklensError(
            f"{source} is a single table, with no split {split!r}. Leave out {option('split')}."
        )
