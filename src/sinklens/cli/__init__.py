"""The command line. Commands import what they need when they run, so that --help is quick."""

import gc
import os

from sinklens.cli.commands import app


def main() -> None:
    # On Linux, torch then asks for huge pages, and spends far less time in page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Otherwise Python searches the libraries' millions of objects for cycles again and again.
    gc.set_threshold(50_000)
    app(prog_name="sinklens")
