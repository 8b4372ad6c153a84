"""A researcher's own Python file, named in a study for its analyses, conditions or metric."""

import hashlib
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from sinklens.errors import SinklensError, check_choice


@dataclass(frozen=True)
class OwnCode:
    found: list[Any]
    digest: str
    """Of the file and of those beside it that it imports, so that an edit is noticed."""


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
    return OwnCode(list(found.values()), hashlib.sha256(b"".join(sources)).hexdigest()[:16])


def _run(path: Path) -> tuple[ModuleType, list[bytes]]:
    folder, before = path.resolve().parent, set(sys.modules)
    module = sys.modules["sinklens_own_code"] = ModuleType("sinklens_own_code")
    module.__file__ = str(path)
    sys.path.insert(0, str(folder))
    try:
        source = path.read_bytes()
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {each.lineno}" for each in frames if each.filename == str(path)]
        raise SinklensError(
            f"{path}{''.join(lines[-1:])} does not run: {type(error).__name__}: {error}"
        ) from error
    finally:
        sys.path.remove(str(folder))
    sources = [source]
    for name in sorted(set(sys.modules) - before - {module.__name__}):
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        if file.parent == folder:
            sources.append(file.read_bytes())
            del sys.modules[name]
    return module, sources
