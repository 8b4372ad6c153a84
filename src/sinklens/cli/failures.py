"""Turning errors and warnings into one line each."""

import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import typer

from sinklens.errors import OUT_OF_MEMORY, SinklensError, SinklensWarning, is_out_of_memory

PARTIAL = 3
_INTERRUPTED = 130


def fail(message: str, code: int = 1) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(code)


def fail_if_partial(failures: Mapping[str, str]) -> None:
    """End with the status of a partial run, if any part of it failed."""
    if failures:
        lines = [f"  {name}: {reason}" for name, reason in failures.items()]
        fail("\n".join(["The run is partial. These parts failed:", *lines]), PARTIAL)


@contextmanager
def plain_messages(has_max_memory: bool = True) -> Iterator[None]:
    """`has_max_memory` says whether the command takes --max-memory, and so can be told to."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    with warnings.catch_warnings():
        for category in (DeprecationWarning, FutureWarning):
            warnings.simplefilter("ignore", category)
        warnings.showwarning = partial(_show_once, set())
        try:
            yield
        except SinklensError as error:
            fail(f"Error: {error}")
        except KeyboardInterrupt:
            fail("Interrupted. The same command resumes from what was finished.", _INTERRUPTED)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            if not has_max_memory:
                fail("Error: Out of memory. Give a smaller input, or close other programs.")
            fail(f"Error: {OUT_OF_MEMORY}")


def _show_once(
    shown: set[str], message: Warning | str, category: type[Warning], *_: Any, **__: Any
) -> None:
    label = "Warning" if issubclass(category, SinklensWarning) else category.__name__
    if (line := f"{label}: {message}") not in shown:
        shown.add(line)
        print(line, file=sys.stderr)
