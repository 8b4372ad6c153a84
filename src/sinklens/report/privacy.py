"""What a page leaves out, since it is sent to others: folders, servers' addresses and credentials.

Results, settings and messages pass through here before anything is drawn or packed from them.
Prompts, fillers and generations are the user's text, and stay as they are.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

import xarray as xr

from sinklens.report.settings import heading_name
from sinklens.results.experiment import EXAMPLE

_ADDRESS, _CREDENTIAL = "[address hidden]", "[hidden]"
_PROMPT_TEXT = {
    *("filler", "filler.text", "instruction", "template", "assistant_opening", "history"),
    *("other_filler", "stop_strings", "behaviour.stop", "sweep.stop", EXAMPLE),
}
_SECRET_NAME = r"(?:api[_ -]?key|password|secret|(?:access|api|auth|hf)[_ -]token)"
_SECRET = re.compile(rf"""(\bBearer |{_SECRET_NAME}['"]?(?:=|: )['"]?)[^\s'",]+""", re.IGNORECASE)
_URL = re.compile(
    r"""\b[a-z][a-z0-9+]*://(?:[^\s/]*@)?(?P<host>\[[^\s\]]+\]|[\w-]+(?:\.[\w-]+)*)"""
    r"""(?:[^\s'"]*[^\s'".,;:)])?""",
    re.IGNORECASE,
)
_IP_AND_PORT = re.compile(r"\b(?:\d{1,3}(?:\.\d{1,3}){3}|localhost):\d+|(?<=\bport=)\d+")
_ROOT = r"(?:file://)?(?:~[\w.-]*|\.\.?|[A-Za-z]:)?[/\\]+"
_WORD = r"""[^\s/\\:;"]+"""
# A folder's name may have a few spaces, though not after a file's ending or the end of a clause.
_FOLDER = rf"""(?:(?!{_WORD}\.[a-z]+ ){_WORD}(?<![,.']) ){{0,4}}(?!['(]?[~.]*[/\\]){_WORD}"""
_FOLDERS = re.compile(rf"""(?<![\w/\\.<\])]){_ROOT}(?:{_FOLDER}[/\\]+)+(?=[^\s/\\:;,"')])""")


def shareable_text(text: str) -> str:
    """Cut each path in a message to its last name, and hide addresses and credentials."""
    hosts = {url["host"].strip("[]") for url in _URL.finditer(text)}
    text = _IP_AND_PORT.sub(_ADDRESS, _URL.sub(_ADDRESS, text))
    # The reason for a failed connection names the host again, by itself.
    for host in hosts:
        text = re.sub(rf"(?<![\w/.-]){re.escape(host)}(:\d+)?(?![\w-])", _ADDRESS, text, flags=re.I)
    return _FOLDERS.sub("", _SECRET.sub(rf"\1{_CREDENTIAL}", text))


def shareable(value: Any, name: str = "") -> Any:
    """Return a setting or an attribute of this name, or a list or mapping of them, fit to share."""
    if name in _PROMPT_TEXT or value is None:
        return value
    if isinstance(value, Mapping):
        return {key: shareable(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [shareable(item, name) for item in value]
    if not isinstance(value, str | os.PathLike):
        return value
    if re.search(f"{_SECRET_NAME}$", name, re.IGNORECASE):
        return _CREDENTIAL
    return shareable_text(str(value))


def shareable_reasons(reasons: Mapping[str, str]) -> dict[str, str]:
    return {shareable_text(part): shareable_text(reason) for part, reason in reasons.items()}


def shareable_result(result: xr.Dataset) -> xr.Dataset:
    """Return a result whose attributes and labels name no folder and no server."""
    attrs = shareable(result.attrs)
    if "model" in attrs:
        attrs["model"] = heading_name(result.attrs["model"])
    result = result.assign_attrs(attrs)
    # A sweep's revisions of a local model are folders.
    if "revision" in result.dims:
        labels = shareable(result["revision"].values.tolist())
        if len(set(labels)) < len(labels):
            labels = [f"{label} ({number})" for number, label in enumerate(labels, 1)]
        result = result.assign_coords(revision=labels)
    return result
