"""The study file and the command that repeat a run, as its report offers them.

A report is sent to others, so they name no folder, server or credential.
"""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any

import tomlkit

from sinklens.analyses import NAMES
from sinklens.prompts.reading.hub import is_hub_name
from sinklens.report.privacy import shareable, shareable_text
from sinklens.report.rendering import slug
from sinklens.report.settings import StudyFile, short_name
from sinklens.results.built import PREFIX
from sinklens.results.manifest import Manifest
from sinklens.study.settings.study import Study
from sinklens.study.settings.user_code import split_name

_SOURCES = {"prompts": "the prompts", "examples": "the solved examples", "text": "the text"}
# These suit one machine, and change no number beyond rounding.
_OF_THE_MACHINE = ("device", "max_memory")
_PROMPT_TEXT = ("fillers", "donor", "stop")
_PLACEHOLDER = "YOUR_VALUE"


def study_file(manifest: Manifest) -> StudyFile:
    """Return the file of the study that a run was last asked for, and how to run it."""
    looks = manifest.get("report", {})
    study = manifest["study"] | {key: looks[key] for key in looks if key in Study.model_fields}
    study = {key: value for key, value in _no_nulls(study).items() if key not in _OF_THE_MACHINE}
    files = _LocalFiles()
    study = _model_keys(manifest, files) | {
        key: value for key, value in study.items() if key not in ("model", "revision")
    }
    _name_local_files(study, files)
    hidden = _take_private(study)

    name = f"{slug(short_name(manifest['model'])) or 'study'}.toml"
    words = ["sinklens", "run", name, "--out", "repeat"]
    for key in hidden:
        words += ["--set", f"{key}={_PLACEHOLDER}"]
    notes = []
    if files.roles:
        listed = "; ".join(f"{place} ({role})" for place, role in files.roles.items())
        notes.append(f"Put these beside the study file: {listed}.")
    if hidden:
        notes.append(
            f"A report holds no address, folder or credential, so give {' and '.join(hidden)} in "
            f"place of {_PLACEHOLDER}."
        )
    if study.get("trust_remote_code"):
        notes.append("This study runs code that comes with the model (trust_remote_code).")
    if "labels" in looks:
        notes.append(
            f"Then give sinklens report the heads' labels: --labels {looks['labels']['file']}."
        )
    if not manifest["finished"]:
        notes.append("The run has not finished growing to this study, which will measure more.")
    versions = ", ".join(f"{library} {used}" for library, used in manifest["versions"].items())
    notes.append(f"It was run with {versions}. Other versions or devices may give other numbers.")
    return StudyFile(name, tomlkit.dumps(study), shlex.join(words), notes)


@dataclass
class _LocalFiles:
    """The files and folders that a study reads, each under a name beside its study file."""

    places: dict[str, str] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)

    def place(self, path: str, role: str) -> str:
        if path not in self.places:
            # An address may end in a credential.
            name = PureWindowsPath(path.partition("?")[0] if "://" in path else path).name
            place = name if name.strip(".") else "folder"
            if place in self.roles:
                place = f"{len(self.roles) + 1}/{place}"
            self.places[path], self.roles[place] = place, role
        # Without "./", a folder that is missing would be looked for on the hub.
        return f"./{self.places[path]}"

    def code(self, name: Any) -> Any:
        """Place the file of a name such as "mine.py:gap". Any other value stays as it is."""
        if not (parts := isinstance(name, str) and split_name(name)):
            return name
        return self.place(parts[0], "Python code") + name.removeprefix(parts[0])


def _model_keys(manifest: Manifest, files: _LocalFiles) -> dict[str, str]:
    """Return the model's name, with its commit if it is from the hub."""
    study = manifest["study"]
    if study["model"].startswith(PREFIX):
        return {"model": study["model"]}
    # An adapter's own version comes before that of its base.
    commits = re.findall(r"\b[0-9a-f]{40}\b", manifest["revision"].partition(", on ")[0])
    if not commits:
        return {"model": files.place(study["model"], "the model's folder")}
    behaviour = study.get("behaviour", {})
    # A server is refused a revision that it is not said to hold.
    if behaviour.get("server") and not behaviour.get("server_model"):
        return {"model": study["model"]}
    return {"model": study["model"], "revision": commits[-1]}


def _name_local_files(study: dict[str, Any], files: _LocalFiles) -> None:
    for key, role in _SOURCES.items():
        if key in study and not is_hub_name(study[key], has_hub_options=True):
            study[key] = files.place(study[key], role)
    if "relations" in study:
        study["relations"] = [files.place(name, "relations") for name in study["relations"]]
    for key in ("analyses", "controls"):
        if key in study:
            study[key] = [files.code(name) for name in study[key]]
    if "metric" in (patching := study.get("patching", {})):
        patching["metric"] = files.code(patching["metric"])
    # A local model's revisions are folders, which count from its own.
    if study["model"].startswith("./") and "revisions" in (sweep := study.get("sweep", {})):
        sweep["revisions"] = [
            name
            if shareable_text(name) == name
            else f".{files.place(name, 'a revision of the model')}"
            for name in sweep["revisions"]
        ]


def _take_private(study: dict[str, Any]) -> list[str]:
    """Remove the settings that a page may not show, and return their keys as --set takes them."""
    tables = {name: study[name] for name in (*NAMES, "chat_options") if name in study}
    tables |= {f"options.{name}": table for name, table in study.get("options", {}).items()}
    hidden = []
    for name, table in tables.items():
        for key, value in list(table.items()):
            if name in NAMES and key in (*_PROMPT_TEXT, "metric", "revisions"):
                continue
            if (name, key) == ("behaviour", "server") or shareable(value, key) != value:
                del table[key]
                hidden.append(f"{name}.{key}")
    return hidden


def _no_nulls(value: Any) -> Any:
    """Return a copy that TOML can hold, in which a setting of None is one that is left out."""
    if isinstance(value, Mapping):
        return {key: _no_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_no_nulls(item) for item in value]
    return value
