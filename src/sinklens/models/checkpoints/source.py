"""Where a checkpoint's files come from: a local folder, or one commit of a hub repository."""

import errno
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from sinklens.errors import SinklensError
from sinklens.models.built import built_folder, is_built
from sinklens.models.hooked.library import official_name
from sinklens.models.library_bars import without_progress_bars

_CONFIGS = ("config.json", "adapter_config.json")
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SHA256 = re.compile(r"[0-9a-f]{64}")


class HubOutOfReach(SinklensError):
    """The hub gave no answer: the network is down, or offline mode is on."""


@dataclass(frozen=True)
class Source:
    """A model as the user named it, and the folder that holds its files or will once fetched."""

    name: str
    folder: Path
    commit: str | None
    """The hub commit that every file is taken from; None for a local folder."""
    repository: str = ""
    """The hub id that `name` stands for."""
    revision: str | None = None
    """The branch, tag or commit that was asked for."""

    @classmethod
    def resolve(
        cls, name: str | os.PathLike[str], revision: str | None = None, with_code: bool = False
    ) -> "Source":
        """Find a model and fetch its config and tokenizer. Weights wait until `file` asks."""
        name, folder = os.fspath(name), Path(name).expanduser()
        if is_built(name):
            folder = built_folder(name)
        if name and folder.is_dir():
            if revision is not None:
                raise SinklensError(
                    f"{name} is a local folder, which has no revision {revision!r}. "
                    "Leave the revision out, or give a hub id."
                )
            return cls(name, folder, None)
        with _explained(name, revision), without_progress_bars():
            repository = name if _cached_folder(name, revision) else hub_id(name)
            wanted = [*_SMALL_FILES, "*.py"] if with_code else _SMALL_FILES
            commit = _served_commit(repository, revision)
            try:
                snapshot = hub.snapshot_download(
                    repository, revision=commit, allow_patterns=wanted, ignore_patterns=["*/*"]
                )
            except hub_errors.LocalEntryNotFoundError:
                # Offline. transformers fetches only what it needs, which is no whole snapshot.
                if not (snapshot := _cached_folder(repository, revision)):
                    raise
        for asked in (revision, commit):
            _check_commit(name, asked, Path(snapshot).name)
        return cls(name, Path(snapshot), Path(snapshot).name, repository, revision)

    @property
    def version(self) -> str:
        """The hub commit, after the revision that led to it."""
        if self.commit is None:
            return "local"
        if self.revision in (None, self.commit):
            return self.commit
        return f"{self.revision} ({self.commit})"

    def file(self, filename: str) -> Path | None:
        """Get a file's local path, downloading it if need be. None means there is no such file."""
        if (self.folder / filename).is_file():
            return self.folder / filename
        if self.commit is None:
            return None
        with _explained(self.name, self.commit):
            try:
                path = Path(hub.hf_hub_download(self.repository, filename, revision=self.commit))
            except hub_errors.RemoteEntryNotFoundError:
                return None
        # The client stores a file under the commit that the hub says it is from.
        _check_commit(self.name, self.commit, path.parents[filename.count("/")].name)
        return path

    def is_known_to_have(self, filename: str) -> bool:
        """Whether it has this file, by the hub's word or, if that is out of reach, the cache's."""
        if (self.folder / filename).is_file():
            return True
        try:
            return self.download_size(filename) > 0
        except HubOutOfReach:
            return filename in _cached_listing(self.repository, self.commit)

    def download_size(self, filename: str) -> int:
        """Count the bytes that `file` would fetch: 0 if it is here already, or does not exist."""
        if self.commit is None or (self.folder / filename).is_file():
            return 0
        with _explained(self.name, self.commit):
            try:
                url = hub.hf_hub_url(self.repository, filename, revision=self.commit)
                return hub.get_hf_file_metadata(url).size or 0
            except hub_errors.RemoteEntryNotFoundError:
                return 0

    def sha256(self, filename: str) -> str:
        """Hash a file's content. The hub and its cache know the hash of a large file already."""
        path = self.folder / filename
        if path.is_symlink() and path.is_file():
            blob = path.readlink()
            if blob.parent.name == "blobs" and _SHA256.fullmatch(blob.name):
                return blob.name
        if self.commit is not None and not path.is_file():
            with _explained(self.name, self.commit):
                url = hub.hf_hub_url(self.repository, filename, revision=self.commit)
                etag = hub.get_hf_file_metadata(url).etag or ""
            if _SHA256.fullmatch(etag):
                return etag
        try:
            with (self.file(filename) or path).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise SinklensError(
                f"Cannot read {path}: {error.strerror}. Restore that file."
            ) from error


def hub_id(name: str) -> str:
    """Name the repository behind one of TransformerLens's short names, such as "gpt2-small"."""
    if "/" not in name:
        name = official_name(name)
    # The hub has moved these to an owner, and a mirror does not follow the move.
    if name.startswith("gpt2") and "/" not in name:
        return f"openai-community/{name}"
    if name == "distilgpt2":
        return f"distilbert/{name}"
    return name


def _served_commit(repository: str, revision: str | None) -> str | None:
    """Find the commit that serves the config. A mirror's listing can name one that it lacks."""
    for name in _CONFIGS:
        with suppress(hub_errors.EntryNotFoundError):
            return Path(hub.hf_hub_download(repository, name, revision=revision)).parent.name
    return revision


def _check_commit(name: str, asked: str | None, served: str) -> None:
    """Refuse another commit than was asked for. A mirror may serve its one commit for all."""
    if asked and _COMMIT.fullmatch(asked.lower()) and asked.lower() != served:
        raise SinklensError(
            f"Asked for {name} at commit {asked}, but the hub served commit {served}. If "
            "HF_ENDPOINT names a mirror, use one that holds this commit, or give a local folder."
        )


def _cached_listing(repository: str, commit: str | None) -> list[str]:
    """List the files of a commit, downloaded or not, if the hub client has kept a listing."""
    if not hasattr(hub, "get_cached_repo_tree"):
        return []
    try:
        return [file.path for file in hub.get_cached_repo_tree(repository, revision=commit)]
    except hub_errors.CachedRepoTreeNotFoundError:
        return []


def _cached_folder(repository: str, revision: str | None) -> str:
    """Find the repository's folder in the hub's cache. It is "" if nothing is cached."""
    paths = (hub.try_to_load_from_cache(repository, name, revision=revision) for name in _CONFIGS)
    return next((str(Path(path).parent) for path in paths if isinstance(path, str)), "")


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    """Turn the hub client's errors into ones that name the cause and the fix."""
    try:
        yield
    # The hub client's network errors share no base class across its versions.
    except Exception as error:
        if message := _explain(error, name, revision):
            raise SinklensError(message) from error
        raise HubOutOfReach(
            f"Could not reach the hub for {name}{_at(revision)}, and the cache has not all its "
            "files under that name. Check the network connection and HF_HUB_OFFLINE, or give a "
            "local folder."
        ) from error


def _at(revision: str | None) -> str:
    return f" at revision {revision!r}" if revision else ""


def _is_full_disk(error: BaseException) -> bool:
    """Xet, which downloads large files, gives the system's error only as text."""
    codes = (errno.ENOSPC, errno.EDQUOT)
    return getattr(error, "errno", None) in codes or any(
        os.strerror(code) in str(error) for code in codes
    )


def _explain(error: BaseException, name: str, revision: str | None) -> str | None:
    """Say an error's cause and its fix, or return None if the hub simply gave no answer."""
    causes = [cause for cause in (error, error.__cause__) if cause is not None]
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}

    def caused_by(kind: type[BaseException]) -> bool:
        return any(isinstance(cause, kind) for cause in causes)

    if any(map(_is_full_disk, causes)):
        return (
            f"Could not download {name}: the disk that holds {hub.constants.HF_HUB_CACHE} is full, "
            "or your quota on it is. Free some space, or set HF_HOME to a folder on another disk."
        )
    if caused_by(hub_errors.HFValidationError):
        return f"Unknown model {name!r}: it is neither a folder nor a hub id such as 'owner/model'."
    if caused_by(hub_errors.GatedRepoError):
        return (
            f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then log in "
            "with `hf auth login` or set HF_TOKEN."
        )
    if caused_by(hub_errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}. Pythia's are named like 'step1000'."
    if caused_by(hub_errors.RepositoryNotFoundError) or statuses & {401, 403, 404}:
        return (
            f"Unknown or refused model {name!r}{_at(revision)}: there is no such folder, and the "
            "hub does not serve it to you. Check the spelling; for a private or gated model, log "
            "in with `hf auth login`; or give a local folder."
        )
    if isinstance(error, OSError) and error.errno and error.filename:
        return f"Could not store {name}: {error.strerror}. Set HF_HOME to a writable folder."
    return None
