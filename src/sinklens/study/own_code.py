"""A researcher's own Python file, named in a study for its analyses, conditions or metric."""

import os
import sys
import traceback
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from sinklens.errors import SinklensError, check_choice
from sinklens.study.chunks import digest, file_digest


@dataclass(frozen=True)
class OwnCode:
    found: list[Any]
    digest: str
    """Of the file, and those of the user's that it imports or reads, to notice an edit."""


def split_name(text: str) -> tuple[str, str] | None:
    """The file and the name in "mine.py:name" or "mine.py"; None for anything else."""
    file, ending, name = text.rpartition(".py")
    return (file + ending, name[1:]) if ending and name[:1] in ("", ":") else None


def load(text: str, kind: Any, what: str) -> OwnCode:
    """Run the file that `text` names, and take the value that it names or all of this kind."""
    file, name = split_name(text) or ("", "")
    path = Path(file).expanduser()
    if not path.is_file():
        raise SinklensError(f"There is no Python file {file or text!r} to take {what} from.")
    module, sources = _run(path)
    values = {key: each for key, each in vars(module).items() if isinstance(each, kind)}
    if name:
        check_choice(f"name in {path.name}, for {what}:", name, values)
    if not values:
        raise SinklensError(f"{path} does not define {what}.")
    found = {id(each): each for key, each in values.items() if name in ("", key)}
    return OwnCode(list(found.values()), digest(list(map(file_digest, sources))))


_opened: list[set[str]] = []


def _note_open(event: str, arguments: tuple[Any, ...]) -> None:
    if _opened and event == "open" and isinstance(arguments[0], str):
        is_read = not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        _opened[-1].update([arguments[0]] * is_read)


@cache
def _watch_opens() -> None:
    sys.addaudithook(_note_open)


def _run(path: Path) -> tuple[ModuleType, list[Path]]:
    """The module, with the files that decide what it does."""
    folder, before = path.resolve().parent, set(sys.modules)
    module = sys.modules["sinklens_own_code"] = ModuleType("sinklens_own_code")
    module.__file__ = str(path)
    sys.path.insert(0, str(folder))
    _watch_opens()
    _opened.append(opened := set[str]())
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {each.lineno}" for each in frames if each.filename == str(path)]
        raise SinklensError(
            f"{path}{''.join(lines[-1:])} does not run: {type(error).__name__}: {error}"
        ) from error
    finally:
        sys.path.remove(str(folder))
        _opened.pop()
    # Libraries read files of their own too, so only those among the user's count.
    files = {
        file
        for file in map(Path.resolve, map(Path, opened))
        if file.is_file() and file.suffix not in (".py", ".pyc")
        if any(root in file.parents for root in (folder, Path.cwd()) if root != root.parent)
        if not any(part.startswith(".") or part == "site-packages" for part in file.parts)
    }
    for name in set(sys.modules) - before - {module.__name__}:
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        if file.parent == folder:
            files.add(file)
            del sys.modules[name]
    return module, [path, *sorted(files)]
