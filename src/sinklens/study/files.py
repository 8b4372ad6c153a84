"""Reading a study from its TOML file and the flags that override it."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from sinklens.errors import SinklensError, unknown
from sinklens.study.settings import Study

_MAX_BYTES = 2**20
_PATH_KEYS = ("model", "prompts")


def read_study(path: Path | None, overrides: Mapping[str, Any]) -> Study:
    """`overrides` maps dotted keys, such as "filler.n_tokens", to values. None is skipped."""
    settings = read_toml(path) if path else {}
    for key, value in overrides.items():
        if value is not None:
            _set(settings, key.split("."), value)
    return validate(settings)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise SinklensError(f"{path} is over 1 MB, so it is no study file. Try --prompts.")
        content = path.read_bytes()
        encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        settings = tomllib.loads(content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise SinklensError(f"Cannot read the study {path}: {error.strerror}.") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise SinklensError(
            f"{path} is not TOML in UTF-8 ({error}). Mend it; text with backslashes goes in "
            "single quotes."
        ) from error
    if isinstance(settings.get("filler"), str):
        settings["filler"] = {"text": settings["filler"]}
    for key in _PATH_KEYS:
        if isinstance(settings.get(key), str):
            settings[key] = _beside(path, settings[key])
    if isinstance(settings.get("relations"), list):
        settings["relations"] = [_beside(path, str(name)) for name in settings["relations"]]
    return settings


def validate(settings: Mapping[str, Any]) -> Study:
    try:
        return Study.model_validate(settings)
    except ValidationError as error:
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise _explained(problem) from error


def parse_assignment(text: str) -> tuple[str, Any]:
    """Read `key=value`, where the value is TOML or else plain text."""
    key, equals, value = text.partition("=")
    if not equals:
        raise SinklensError(f"--set takes key=value, such as filler.seed=3; got {text!r}.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value


def _beside(study: Path, name: str) -> str:
    """A path in a study file counts from that file, where something lies there."""
    path = study.parent / Path(name).expanduser()
    return str(path) if name and path.exists() else name


def _set(settings: dict[str, Any], keys: list[str], value: Any) -> None:
    for key in keys[:-1]:
        settings = settings.setdefault(key, {})
        if not isinstance(settings, dict):
            raise SinklensError(f"The setting {key!r} is not a table, so it has no {keys[-1]!r}.")
    settings[keys[-1]] = value


def _explained(problem: Mapping[str, Any]) -> SinklensError:
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    if isinstance(cause := problem.get("ctx", {}).get("error"), SinklensError):
        return cause
    if problem["type"] == "extra_forbidden":
        return unknown("setting", key, _keys(Study))
    if problem["loc"] == ("model",) and problem["type"] == "missing":
        return SinklensError("No model was given. Pass --model, or a study file that names one.")
    return SinklensError(f"The setting {key} cannot be {problem['input']!r}. {problem['msg']}.")


def _keys(section: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(name)
        if isinstance(field.default, BaseModel):
            keys += [f"{name}.{key}" for key in _keys(type(field.default))]
    return keys
