"""The command line. Commands import what they need when they run, so that --help is quick."""

from sinklens.cli.commands import app


def main() -> None:
    app(prog_name="sinklens")
