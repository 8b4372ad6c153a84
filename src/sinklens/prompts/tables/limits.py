"""Sizes far above real use, past which a file is refused before it can fill the memory."""

from sinklens.errors import SinklensError

MAX_FILE_BYTES = 256_000_000
MAX_ROWS = 1_000_000
MAX_CSV_COLUMNS = 16_384
MAX_JSON_NESTING = 100
MAX_FIELD_CHARACTERS = 1_000_000
MAX_TITLE_ROWS = 20


def check_bytes(n_bytes: int, source: str) -> None:
    if n_bytes > MAX_FILE_BYTES:
        raise SinklensError(
            f"{source} holds more than the limit of {MAX_FILE_BYTES / 1e6:g} MB. "
            "Save the rows that you need to a smaller file."
        )


def check_rows(n_rows: int, source: str) -> None:
    if n_rows > MAX_ROWS:
        raise SinklensError(
            f"{source} has more than the limit of {MAX_ROWS:,} rows. Select the rows that you need."
        )
