"""Reading a study from its TOML file and the flags that override it."""

import tomllib
from collections.abc import Mapping, Sequence
from copy import deepcopy
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from sinklens.analyses import NAMES
from sinklens.errors import SinklensError, check_choice, unknown
from sinklens.study.settings.study import Study
from sinklens.study.settings.user_code import split_name

_MAX_BYTES = 2**20
_PATH_KEYS = ("model", "prompts", "text", "examples")


def read_studies(paths: Sequence[Path], overrides: Mapping[str, Any]) -> dict[str, Study]:
    """Read the studies of some files, by name. With no file, the overrides describe one.

    `overrides` maps dotted keys, such as "filler.n_tokens", to values; None is skipped. A file with
    `[[compare]]` tables gives a study for each, named "file/model".
    """
    written: dict[str, dict[str, Any]] = {} if paths else {"study": {}}
    for path in paths:
        for name, settings in _variants(path).items():
            if name in written:
                raise SinklensError(f"Two studies are named {name!r}. Rename one of the files.")
            written[name] = settings
    # The same model for all would undo studies that differ in theirs.
    has_own_models = any("model" in settings for settings in written.values())
    if len(written) > 1 and overrides.get("model") and has_own_models:
        raise SinklensError("--model goes with a single study. Use --local to stand a folder in.")
    for settings in written.values():
        for key, value in overrides.items():
            if value is not None:
                _set(settings, key.split("."), value)
    return {name: validate(settings) for name, settings in written.items()}


def stand_in(studies: Mapping[str, Study], assignments: Sequence[str]) -> dict[str, Study]:
    """Replace hub ids by local folders, given as `id=folder`. Titles say that this was done."""
    folders = dict(assignment.partition("=")[::2] for assignment in assignments)
    for model, folder in folders.items():
        check_choice("model", model, list(dict.fromkeys(each.model for each in studies.values())))
        if not folder or not Path(folder).expanduser().is_dir():
            raise SinklensError(f"--local takes id=folder, and {folder!r} is not a folder.")
    replaced = dict(studies)
    for name, study in studies.items():
        if folder := folders.get(study.model, ""):
            title = f"{study.title or name} (weights from the local folder {Path(folder).name})"
            replaced[name] = study.model_copy(update={"model": folder, "title": title})
    return replaced


def _variants(path: Path) -> dict[str, dict[str, Any]]:
    shared = read_toml(path)
    members = shared.pop("compare", None)
    if members is None:
        return {path.stem: _normalised(path, shared)}
    if (
        not members
        or not isinstance(members, list)
        or not all(isinstance(m, dict) for m in members)
    ):
        raise SinklensError(f"In {path}, write each model to compare as a [[compare]] table.")
    variants = {}
    for number, member in enumerate(members, 1):
        settings = _normalised(path, deepcopy(shared))
        for key, value in _normalised(path, member).items():
            is_table = isinstance(value, dict) and isinstance(settings.get(key), dict)
            settings[key] = settings[key] | value if is_table else value
        model = Path(str(settings.get("model"))).name.replace(":", "-")
        variants[f"{path.stem}/{number}-{model}"] = settings
    return variants


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise SinklensError(f"{path} is over 1 MB, so it is no study file. Try --prompts.")
        with path.open("rb") as file:
            return tomllib.load(file)
    except OSError as error:
        raise SinklensError(f"Cannot read the study {path}: {error.strerror}.") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise SinklensError(
            f"{path} is not TOML in UTF-8 ({error}). Save it as UTF-8 with no byte order mark, and "
            "put text with backslashes in single quotes. If it is no study, note that an option "
            "such as --text takes one file or folder."
        ) from error


def _normalised(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    if isinstance(settings.get("filler"), str):
        settings["filler"] = {"text": settings["filler"]}
    for key in _PATH_KEYS:
        if isinstance(settings.get(key), str):
            settings[key] = _beside(path, settings[key])
    if isinstance(settings.get("relations"), list):
        settings["relations"] = [_beside(path, str(name)) for name in settings["relations"]]
    for key in ("analyses", "controls"):
        if isinstance(settings.get(key), list):
            settings[key] = [_code_beside(path, name) for name in settings[key]]
    # An analysis's section may name a function of the user's, as patching.metric does.
    for name in NAMES:
        if isinstance(section := settings.get(name), dict):
            settings[name] = {key: _code_beside(path, value) for key, value in section.items()}
    return settings


def validate(settings: Mapping[str, Any]) -> Study:
    try:
        return Study.model_validate(settings)
    except ValidationError as error:
        raise explained(error, keys_of(Study)) from error


def parse_assignment(text: str) -> tuple[str, Any]:
    """Read `key=value`, where the value is TOML or else plain text."""
    key, equals, value = text.partition("=")
    if not equals:
        raise SinklensError(f"Write key=value, such as filler.seed=3; got {text!r}.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        # Python's spelling is the one that chat templates' options are documented in.
        return key.strip(), {"True": True, "False": False}.get(value, value)


def _beside(study: Path, name: str) -> str:
    """A path in a study file counts from that file, where something lies there."""
    path = study.parent / Path(name).expanduser()
    return str(path) if name and path.exists() else name


def _code_beside(study: Path, text: Any) -> Any:
    parts = split_name(text) if isinstance(text, str) else None
    return text.replace(parts[0], _beside(study, parts[0]), 1) if parts else text


def _set(settings: dict[str, Any], keys: list[str], value: Any) -> None:
    for key in keys[:-1]:
        settings = settings.setdefault(key, {})
        if not isinstance(settings, dict):
            raise SinklensError(f"The setting {key!r} is not a table, so it has no {keys[-1]!r}.")
    settings[keys[-1]] = value


def explained(error: ValidationError, known: Sequence[str], section: str = "") -> SinklensError:
    """Turn pydantic's error into one message that names the key and the fix."""
    # A misspelt key also makes the right one missing; the misspelling is the cause.
    problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    key = ".".join(part for part in (section, *problem["loc"]) if part and isinstance(part, str))
    if isinstance(cause := problem.get("ctx", {}).get("error"), SinklensError):
        return cause
    if problem["type"] == "extra_forbidden":
        return unknown("setting", key, known)
    if problem["loc"] == ("model",) and problem["type"] == "missing":
        if misspelt := get_close_matches("model", problem["input"], n=1):
            return unknown("setting", misspelt[0], known)
        return SinklensError("No model was given. Pass --model, or a study file that names one.")
    return SinklensError(f"The setting {key} cannot be {problem['input']!r}. {problem['msg']}.")


def keys_of(section: type[BaseModel]) -> list[str]:
    """List a section's keys, with those of the tables within it dotted."""
    keys = []
    for name, field in section.model_fields.items():
        keys.append(name)
        if isinstance(field.default, BaseModel):
            keys += [f"{name}.{key}" for key in keys_of(type(field.default))]
    return keys
