"""Hugging Face data sets, in memory or by name, and the Parquet files that hold them."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sinklens.errors import SinklensError
from sinklens.prompts.reading.tables import (
    Table,
    Unreadable,
    check_limit,
    choose_split,
    option,
    record,
)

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
    source = " ".join(part for part in (name, subset, split) if part)
    return read_dataset(_load(name, split, subset), None, source)


def stream_hub(name: str, split: str | None, subset: str | None) -> Iterator[dict[str, Any]]:
    return stream_dataset(_load(name, split, subset, streaming=True), None, name)


def stream_dataset(
    dataset: Any, split: str | None, source: str = "the data set"
) -> Iterator[dict[str, Any]]:
    """Yield the rows of a data set, or of the folder that `save_to_disk` wrote one to."""
    import datasets

    try:
        if isinstance(dataset, Path):
            dataset = datasets.load_from_disk(str(dataset))
        splits = {"": dataset}
        if isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
            splits = {str(name): rows for name, rows in dataset.items()}
        rows = splits[choose_split(splits, split, source)]
        if not isinstance(rows, datasets.Dataset | datasets.IterableDataset):
            raise SinklensError(
                f"Cannot read a text from a {type(rows).__name__}. Give a path, the name of a hub "
                "data set, or a datasets.Dataset."
            )
        is_transformed = isinstance(rows, datasets.Dataset) and rows.format["type"] == "custom"
        yield from rows if is_transformed else rows.with_format(None)
    except SinklensError:
        raise
    except Exception as error:  # The network and each loader have their own.
        raise SinklensError(f"Could not read {source}: {error}") from error


def _load(name: str, split: str | None, subset: str | None, **options: bool) -> Any:
    import datasets

    try:
        return datasets.load_dataset(name, subset, split=split, **options)
    except Exception as error:  # The hub client, the network and each loader have their own.
        reason = " ".join(str(error).split()).rstrip(".")
        raise SinklensError(
            f"There is no file {name}, and it could not be loaded as a hub data set: {reason}. "
            f"Check the name, {option('subset')}, {option('split')} and the network; a gated "
            "data set needs `hf auth login`."
        ) from error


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
    return _read_arrow(dataset.with_format("arrow")[:], dataset.features, source)


def read_parquet(data: bytes, source: str) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        check_limit(file.metadata.num_rows, "rows", source)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_limit(sum(group.total_byte_size for group in groups), "bytes", source)
        table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise SinklensError(
            f"Could not read {source} as Parquet ({error}). Download or save it again."
        ) from error
    features = {}
    if b"huggingface" in (table.schema.metadata or {}):
        import datasets

        # A data set's own files keep the names of its classes here.
        features = datasets.Features.from_arrow_schema(table.schema)
    return _read_arrow(table, features, source)


def _read_arrow(table: Any, features: dict[str, Any], source: str) -> Table:
    names, columns = table.column_names, []
    for name, values in zip(names, table.columns, strict=True):
        if name in features and _is_encoded(features[name]):
            columns.append([_decoded(cell, features[name]) for cell in values.to_pylist()])
        else:
            columns.append(_cells(values))
    records = (record(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
    return Table(source, list(enumerate(records, 1)), typed=True)


def _is_encoded(feature: Any) -> bool:
    """Whether a column stores class numbers or JSON text, at any depth, in place of its values."""
    import datasets

    if isinstance(feature, dict):
        return any(map(_is_encoded, feature.values()))
    if hasattr(feature, "feature"):
        return _is_encoded(feature.feature)
    return isinstance(feature, datasets.ClassLabel | datasets.Json)


def _decoded(cell: Any, feature: Any) -> Any:
    """A stored value as its author meant it: a class by its name, and JSON as what it encodes."""
    import datasets

    if cell is None:
        return None
    if isinstance(feature, dict):
        return {key: _decoded(part, feature[key]) for key, part in cell.items()}
    if hasattr(feature, "feature"):
        return [_decoded(part, feature.feature) for part in cell]
    if isinstance(feature, datasets.ClassLabel):
        if cell >= len(feature.names):
            return Unreadable(f"is the class {cell}, which has no name. Correct it")
        # A test set whose answers are kept secret has -1 for each.
        return feature.names[cell] if cell >= 0 else None
    if isinstance(feature, datasets.Json):
        return json.loads(cell, parse_int=str, parse_float=str)
    return cell


def _cells(values: Any) -> list[object]:
    import pyarrow as pa

    missing = values.is_null(nan_is_null=True).to_pylist()
    try:
        # Arrow writes a float32 0.1 as 0.1, where Python would give 0.10000000149011612.
        cells = values.cast(pa.large_string()).to_pylist()
    except (pa.ArrowException, UnicodeDecodeError):
        cells = list(values)
    return [None if absent else cell for absent, cell in zip(missing, cells, strict=True)]
