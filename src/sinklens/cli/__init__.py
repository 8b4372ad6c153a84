"""The command line. Commands import what they need when they run, so that --help is quick."""

import os

from sinklens.cli.commands import app


def main() -> None:
    # On Linux, torch then asks for huge pages, and spends far less time in page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    app(prog_name="sinklens")
