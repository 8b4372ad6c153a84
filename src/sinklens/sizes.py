"""Amounts of memory, as people write them."""

import re

from sinklens.errors import SinklensError

_PREFIXES = ("", "k", "m", "g", "t")


def parse_size(size: str | int) -> int:
    """Bytes from "6GB", "512 MiB" or a whole number of bytes."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match or not float(match[1]):
        raise SinklensError(f"{size!r} is not an amount of memory. Write it as 6GB or 512MiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _PREFIXES.index(match[2] or ""))


def format_size(n_bytes: int) -> str:
    power = min((len(str(n_bytes)) - 1) // 3, len(_PREFIXES) - 1)
    return f"{n_bytes / 1000**power:.1f} {_PREFIXES[power].upper()}B" if power else f"{n_bytes} B"
