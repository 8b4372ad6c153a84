"""Arrow tables, which Parquet files and Hugging Face data sets both are."""

from collections.abc import Sequence
from typing import Any

from sinklens.errors import SinklensError
from sinklens.prompts.tables import limits
from sinklens.prompts.tables.columns import Column, locate
from sinklens.prompts.tables.table import NESTED, Table, collect, no_rows


def read_parquet(data: bytes, columns: Sequence[Column], source: str) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        limits.check_rows(file.metadata.num_rows, source)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        limits.check_bytes(sum(group.total_byte_size for group in groups), source)
        table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise SinklensError(
            f"Could not read {source} as Parquet ({error}). Download or save it again."
        ) from error
    return read_arrow(table, columns, source)


def read_arrow(table: Any, columns: Sequence[Column], source: str) -> Table:
    if not table.num_rows:
        raise no_rows(source)
    positions = locate(columns, table.column_names, source)
    rows = zip(*map(_texts, table.columns), strict=True)
    numbered = ((number, dict(enumerate(row))) for number, row in enumerate(rows, 1))
    return collect(numbered, positions, columns, source)


def _texts(values: Any) -> list[object]:
    import pyarrow as pa

    missing = values.is_null(nan_is_null=True).to_pylist()
    try:
        # Arrow writes a float32 0.1 as 0.1, where Python would give 0.10000000149011612.
        texts = values.cast(pa.large_string()).to_pylist()
    except (pa.ArrowException, UnicodeDecodeError):
        texts = [NESTED] * len(values)
    return [None if absent else text for absent, text in zip(missing, texts, strict=True)]
