"""What sinklens raises and warns when the cause lies in what it was given."""

import sysconfig
import traceback
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from pathlib import Path
from typing import Any

OUT_OF_MEMORY = "Out of memory. Give a lower --max-memory; the same command then resumes."


class SinklensError(ValueError):
    """Bad input. The message names the cause and the fix, and is all the command line prints."""


class Undefined(SinklensError):
    """The quantity has no value on this model and these prompts. A study goes on without it.

    Attributes:
        result: The name of the result that has none, where several are computed together.
    """

    def __init__(self, message: str, result: str = "") -> None:
        super().__init__(message)
        self.result = result


class DoesNotFit(SinklensError):
    """What was asked does not fit the model's context or the input. "all" skips it."""


class SinklensWarning(UserWarning):
    """A result that was computed, but must be read with care."""


_noted: ContextVar[list[str] | None] = ContextVar("noted", default=None)


@contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """Collect each warning that is given meanwhile, once, so that a run can store it.

    They are also shown, as far as the caller's filters allow. Within another such block, the two
    share one list.
    """
    if (outer := _noted.get()) is not None:
        yield outer
        return
    notes: list[str] = []
    show, filters = warnings.showwarning, list(warnings.filters)

    def note(
        message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any
    ) -> None:
        is_ours = issubclass(category, SinklensWarning)
        text = str(message) if is_ours else f"{category.__name__}: {message}"
        if text in notes:
            return
        # Other kinds, such as deprecations, are about code and not about a run's numbers.
        if issubclass(category, UserWarning | RuntimeWarning):
            notes.append(text)
        with warnings.catch_warnings():
            warnings.showwarning, warnings.filters = show, filters
            warnings.warn_explicit(message, category, filename, lineno)

    token = _noted.set(notes)
    try:
        with warnings.catch_warnings(action="always", category=SinklensWarning):
            warnings.showwarning = note  # type: ignore[assignment]
            yield notes
    finally:
        _noted.reset(token)


def warn(message: str) -> None:
    warnings.warn(message, SinklensWarning, stacklevel=3)


def explained(error: Exception) -> str:
    """What a user's function raised, with the last line that ran outside any library."""
    libraries = ("<", str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib")))
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not frame.filename.startswith(libraries)]
    # With no code of the user's in it, the fault lies in a built-in analysis.
    analyses = Path(__file__).with_name("analyses")
    users = users or [frame for frame in frames if analyses in Path(frame.filename).parents]
    place = f" ({Path(users[-1].filename).name}, line {users[-1].lineno})" if users else ""
    return f"{type(error).__name__}: {error}{place}"


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )


def reason_for(error: Exception) -> str:
    """Say in one line why a part of a study failed, whoever raised the error."""
    if isinstance(error, SinklensError):
        return str(error)
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    return explained(error)


def unknown(what: str, name: object, known: Collection[str]) -> SinklensError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    nearest = get_close_matches(str(name), list(known), n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    choices = "" if nearest and len(known) > 12 else f" Choose from: {', '.join(known)}."
    return SinklensError(f"Unknown {what} {name!r}.{hint}{choices}")


def check_choice(what: str, name: object, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        raise unknown(what, name, known)
