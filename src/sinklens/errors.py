"""What sinklens raises and warns when the cause lies in what it was given."""

import warnings
from collections.abc import Collection
from difflib import get_close_matches


class SinklensError(ValueError):
    """Bad input. The message names the cause and the fix, and is all the command line prints."""


class SinklensWarning(UserWarning):
    """A result that was computed, but must be read with care."""


def warn(message: str) -> None:
    warnings.warn(message, SinklensWarning, stacklevel=3)


def unknown(what: str, name: object, known: Collection[str]) -> SinklensError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    nearest = get_close_matches(str(name), list(known), n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    choices = "" if nearest and len(known) > 12 else f" Choose from: {', '.join(known)}."
    return SinklensError(f"Unknown {what} {name!r}.{hint}{choices}")


def check_choice(what: str, name: object, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        raise unknown(what, name, known)
