"""Hugging Face data sets, in memory or by name."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from sinklens.errors import SinklensError
from sinklens.prompts.tables import Column, Table, limits
from sinklens.prompts.tables.arrow import read_arrow
from sinklens.prompts.tables.columns import option
from sinklens.prompts.tables.splits import choose_split, refuse_split

HUB_NAME = re.compile(r"(?:(?P<owner>\w[\w.-]*)/)?\w[\w.-]*", re.ASCII)
# Any ending that starts with a letter, so that a mistyped one counts but a version does not.
FILE_ENDING = re.compile(r"\.[A-Za-z]\w*$")


def is_hub_name(source: str, has_hub_options: bool) -> bool:
    """Whether `source` names a data set on the hub, rather than a file that may be missing."""
    name = HUB_NAME.fullmatch(source)
    if not name or FILE_ENDING.search(source) or os.path.lexists(source):
        return False
    if name["owner"]:
        return has_hub_options or not Path(name["owner"]).is_dir()
    return has_hub_options


def read_hub(name: str, columns: Sequence[Column], split: str | None, subset: str | None) -> Table:
    import datasets

    try:
        loaded = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # The hub client, the network and each loader have their own.
        reason = " ".join(str(error).split()).rstrip(".")
        raise SinklensError(
            f"There is no file {name}, and it could not be loaded as a hub data set: {reason}. "
            f"Check the name, {option('subset')}, {option('split')} and the network; a gated "
            "data set needs `hf auth login`."
        ) from error
    source = " ".join(part for part in (name, subset, split) if part)
    return read_dataset(loaded, columns, None, source)


def read_dataset(
    dataset: object, columns: Sequence[Column], split: str | None, source: str = "the data set"
) -> Table:
    import datasets

    if isinstance(dataset, datasets.DatasetDict):
        split = choose_split([str(name) for name in dataset], split, source)
        return read_dataset(dataset[split], columns, None, f"{source} ({split})")
    if not isinstance(dataset, datasets.Dataset):
        raise SinklensError(
            f"Cannot read prompts from a {type(dataset).__name__}. Give a path, the name of a hub "
            "data set, or a datasets.Dataset."
        )
    refuse_split(split, source)
    limits.check_rows(len(dataset), source)
    if dataset.format["type"] == "custom":
        raise SinklensError(
            f"The stored rows of {source} lack its transform. Apply that with Dataset.map instead."
        )
    # Unlike `dataset.data`, this follows a selection or a shuffle.
    return read_arrow(dataset.with_format("arrow")[:], columns, source)
