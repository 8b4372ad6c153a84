"""Amounts of memory, as people write them."""

from contextlib import suppress

from pydantic import ByteSize, TypeAdapter

from sinklens.errors import SinklensError

_PREFIXES = ("", "k", "m", "g", "t")


def parse_size(size: str | int) -> int:
    """Bytes from "6GB", "512 MiB" or a whole number of bytes."""
    text = str(size).strip().lower()
    with suppress(ValueError, OverflowError):
        # pydantic wants the B of 6GB, and ignores whatever follows the unit, as in 6GB,5.
        if text.replace(".", "", 1).replace(" ", "").isalnum() and len(text.split()) <= 2:
            n_bytes = TypeAdapter(ByteSize).validate_python(text.removesuffix("b") + "b")
            if n_bytes:
                return int(n_bytes)
    raise SinklensError(f"{size!r} is not an amount of memory. Write it as 6GB or 512MiB.")


def format_size(n_bytes: int) -> str:
    power = min((len(str(n_bytes)) - 1) // 3, len(_PREFIXES) - 1)
    return f"{n_bytes / 1000**power:.1f} {_PREFIXES[power].upper()}B" if power else f"{n_bytes} B"
