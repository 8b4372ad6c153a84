"""Saying how much will be downloaded, before it is."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tqdm.auto import tqdm

from sinklens.errors import SinklensError
from sinklens.sizes import format_size
from sinklens.study.plan import Plan


def announce_downloads(plans: Sequence[Plan]) -> None:
    sizes: dict[str, dict[Path, int]] = {}
    for plan in plans:
        # A file that cannot be reached is reported by the study that needs it.
        with suppress(SinklensError):
            for source, files in plan.weight_files():
                for file in files:
                    if size := source.download_size(file):
                        sizes.setdefault(source.name, {})[source.folder / file] = size
    totals = {name: sum(files.values()) for name, files in sizes.items()}
    models = ", ".join(f"{name} {format_size(size)}" for name, size in totals.items())
    amount = f"{format_size(sum(totals.values()))} ({models})" if totals else "nothing"
    tqdm.write(f"To download: {amount}.")
