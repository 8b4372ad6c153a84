"""Reading a checkpoint one tensor at a time, under names without their wrapper prefixes."""

import json
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sinklens.errors import SinklensError
from sinklens.models.source import Source

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# Multimodal Gemma nests its text tower as `language_model.model.` or `model.language_model.`.
_WRAPPERS = re.compile(r"^((model|language_model|transformer|gpt_neox)\.)+")


class TensorReader:
    def __init__(self, source: Source, dtype: torch.dtype, device: torch.device) -> None:
        self.source, self.dtype, self.device = source, dtype, device

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def read(self, name: str) -> Float[Tensor, "..."]:
        """A copy that owns its memory, so that the file's pages do not stay resident."""
        if name not in self:
            raise SinklensError(
                f"{self.source.name} has no tensor {name!r}, which its config.json calls for. "
                "The config and the weights do not belong together: download or save them again."
            )
        filename, key = self._locations[name]
        with _opened(self._path(filename)) as tensors:
            return tensors[key][...].to(self.device, self.dtype, copy=True)

    @cached_property
    def _locations(self) -> dict[str, tuple[str, str]]:
        return {_WRAPPERS.sub("", key): (file, key) for key, file in self._weight_map().items()}

    def _weight_map(self) -> dict[str, str]:
        for filename in _WEIGHT_FILES:
            index = self.source.folder / f"{filename}.index.json"
            if index.is_file():
                with _readable(index):
                    return json.loads(index.read_bytes())["weight_map"]
            if path := self._single_file(filename):
                with _opened(path) as tensors:
                    return dict.fromkeys(tensors, filename)
        raise SinklensError(
            f"{self.source.name} holds no weights: expected {' or '.join(_WEIGHT_FILES)}, or "
            "their shards with an index. Save the model with transformers' save_pretrained."
        )

    def _single_file(self, filename: str) -> Path | None:
        try:
            return self.source.file(filename)
        except SinklensError:
            # Offline, the hub cannot say that a repository has only the older format.
            if any(self.source.folder.glob("pytorch_model.bin*")):
                return None
            raise

    def _path(self, filename: str) -> Path:
        if path := self.source.file(filename):
            return path
        raise SinklensError(f"{self.source.name} lacks the shard {filename}. Download it again.")


@contextmanager
def _opened(path: Path) -> Iterator[Mapping[str, Any]]:
    """The file's tensors by key, memory-mapped: indexing one reads only that part."""
    with _readable(path):
        if path.suffix == ".safetensors":
            with safe_open(path, framework="pt") as file:
                yield {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        else:
            mappable = zipfile.is_zipfile(path)
            yield torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise SinklensError(
            f"{path} is damaged or holds more than tensors, and sinklens never runs pickled code. "
            "Download it again, or save the model as safetensors."
        ) from error
    except torch.OutOfMemoryError:
        raise
    except (SafetensorError, OSError, RuntimeError, EOFError, KeyError, ValueError) as error:
        raise SinklensError(f"{path} is damaged ({error}). Download or save it again.") from error
