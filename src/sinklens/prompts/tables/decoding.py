"""From a file's bytes to its text."""

import codecs
import re

from sinklens.errors import SinklensError
from sinklens.prompts.tables.columns import option
from sinklens.prompts.tables.table import row_of, warn

# UTF-32 comes first: its little-endian mark starts with that of UTF-16.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Western text has an accent here and there. Whole words outside ASCII are another script.
OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4}")
FIX = f"Save the file as UTF-8, or name its encoding with {option('encoding')}."


def decode(data: bytes, encoding: str | None, source: str) -> str:
    """The text, with no byte-order mark and with every line ending as a line feed."""
    if encoding is None:
        encoding = _marked_encoding(data) or _unmarked_encoding(data, source)
    elif data.startswith(codecs.BOM_UTF8):
        # Any single-byte encoding would accept these bytes, and garble them.
        encoding = "utf-8"
    try:
        text = _unify_lines(data.decode(encoding).lstrip("\ufeff"))
    except UnicodeDecodeError as error:
        raise _invalid(data, error.start, encoding, source) from error
    except (LookupError, ValueError) as error:
        raise SinklensError(f"Unknown text encoding {encoding!r}. {FIX}") from error
    if "\0" in text:
        where = row_of(text.count("\n", 0, text.index("\0")) + 1, source)
        raise SinklensError(f"There is a zero byte in {where}, so it is not plain text. {FIX}")
    return text


def _marked_encoding(data: bytes) -> str | None:
    return next((name for mark, name in BYTE_ORDER_MARKS.items() if data.startswith(mark)), None)


def _unmarked_encoding(data: bytes, source: str) -> str:
    # In UTF-16, every other byte of ASCII text is zero.
    start = data[:4096]
    for encoding, high_bytes in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return encoding
    try:
        data.decode("utf-8")
    except UnicodeDecodeError as error:
        partly_utf8 = not data.decode("utf-8", "ignore").isascii()
        if partly_utf8 or OTHER_SCRIPT.search(data) or b"\0" in data:
            raise _invalid(data, error.start, "utf-8", source) from error
        warn(f"{source} is not UTF-8, and was read as Windows-1252. Is that wrong? {FIX}")
        return "windows-1252"
    return "utf-8"


def _unify_lines(text: str) -> str:
    # CR CR LF is what Python's csv module writes on Windows without newline="".
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _invalid(data: bytes, position: int, encoding: str, source: str) -> SinklensError:
    number = _unify_lines(data[:position].decode(encoding, "replace")).count("\n") + 1
    return SinklensError(f"The text in {row_of(number, source)} is not valid {encoding}. {FIX}")
