"""Hugging Face data sets, in memory or by name, and the Parquet files that hold them."""

import os
import re
from pathlib import Path
from string import ascii_uppercase as LETTERS
from typing import Any

from sinklens.errors import SinklensError
from sinklens.prompts.tables import Table, check_limit, choose_split, option, record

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


def read_hub(name: str, split: str | None, subset: str | None) -> Table:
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
    return read_dataset(loaded, None, source)


def read_dataset(dataset: object, split: str | None, source: str = "the data set") -> Table:
    import datasets

    if isinstance(dataset, datasets.DatasetDict):
        split = choose_split({str(name): None for name in dataset}, split, source)
        return read_dataset(dataset[split], None, f"{source} ({split})")
    if not isinstance(dataset, datasets.Dataset):
        raise SinklensError(
            f"Cannot read prompts from a {type(dataset).__name__}. Give a path, the name of a hub "
            "data set, or a datasets.Dataset."
        )
    choose_split({"": dataset}, split, source)
    check_limit(len(dataset), "rows", source)
    if dataset.format["type"] == "custom":
        raise SinklensError(
            f"The stored rows of {source} lack its transform. Apply that with Dataset.map instead."
        )
    # Unlike `dataset.data`, this follows a selection or a shuffle.
    table = _read_arrow(dataset.with_format("arrow")[:], source)
    for name in table.names:
        # MMLU stores its letters as class numbers, which a few rows would leave ambiguous.
        classes = getattr(dataset.features[name], "names", None)
        if classes and classes == list(LETTERS[: len(classes)]):
            for _, row in table.rows:
                row[name] = {str(at): each for at, each in enumerate(classes)}.get(row[name])
    return table


def read_parquet(data: bytes, source: str) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        check_limit(file.metadata.num_rows, "rows", source)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_limit(sum(group.total_byte_size for group in groups), "bytes", source)
        return _read_arrow(file.read(), source)
    except (pa.ArrowException, OSError) as error:
        raise SinklensError(
            f"Could not read {source} as Parquet ({error}). Download or save it again."
        ) from error


def _read_arrow(table: Any, source: str) -> Table:
    rows, names = zip(*map(_cells, table.columns), strict=True), table.column_names
    records = (record(zip(names, row, strict=True)) for row in rows)
    return Table(source, list(enumerate(records, 1)), typed=True)


def _cells(values: Any) -> list[object]:
    import pyarrow as pa

    missing = values.is_null(nan_is_null=True).to_pylist()
    try:
        # Arrow writes a float32 0.1 as 0.1, where Python would give 0.10000000149011612.
        cells = values.cast(pa.large_string()).to_pylist()
    except (pa.ArrowException, UnicodeDecodeError):
        cells = list(values)
    return [None if absent else cell for absent, cell in zip(missing, cells, strict=True)]
