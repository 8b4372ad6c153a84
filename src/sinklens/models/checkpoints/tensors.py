"""Reading a checkpoint one tensor at a time, so that it never has to be in memory whole.

A tensor is asked for by its short name (see `names.py`). Nothing that is stored is passed over in
silence: a tensor with no place in the model is refused, and so is a second set of weights.
"""

import json
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int, Shaped
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sinklens.errors import SinklensError
from sinklens.models.checkpoints.names import (
    as_saved,
    is_unused,
    misshapen,
    missing,
    refuse_extra,
    short_name,
)
from sinklens.models.checkpoints.source import Source
from sinklens.models.devices import dtype_name

Rearrange = Callable[[Tensor], Tensor]

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_BYTES_AT_ONCE = 2**25
# Opening the file takes longer than the whole forward pass of a model with so small an embedding.
_MOST_BYTES_KEPT = 2**20
# Training scripts save the weights under one of these, beside the optimiser's state.
_NESTS = ("model", "state_dict", "model_state_dict", "module")
# Two sets of weights are compared on this many of each tensor's first entries.
_N_COMPARED = 1024


class TensorReader:
    """Reads a source's tensors in one dtype, onto one device, with any `Adapter` merged in."""

    def __init__(
        self, source: Source, dtype: torch.dtype, device: torch.device, adapter: Any = None
    ) -> None:
        self.source, self.dtype, self.device, self.adapter = source, dtype, device, adapter
        self.tied: tuple[str, ...] = ()
        """For a tied model, the embedding's name and then the head's. Files may hold just one."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        """The shape of every tensor that the config calls for, where their names are known."""
        self._finite: set[str] = set()
        self._kept: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def are_same(self, first: str, second: str) -> bool:
        """Whether two names lead to one stored tensor, and the adapter changes neither."""
        adapted = self._is_adapted(first) or self._is_adapted(second)
        return self._locations.get(first) == self._locations.get(second) and not adapted

    def state_dict(self) -> dict[str, Tensor]:
        """Read every tensor, under the name that it was saved with."""
        keys = {name: key for name, (_, key) in self._locations.items() if name == short_name(key)}
        return {as_saved(key): self.read(name) for name, key in keys.items()}

    def read(self, name: str, rearrange: Rearrange = torch.detach) -> Shaped[Tensor, "..."]:
        """Copy a tensor into contiguous memory, after `rearrange` has made a view of it."""
        tensor = self._copy(name, rearrange)
        # A streamed model reads a tensor many times, and one look at it is enough.
        if name not in self._finite and not is_unused(name):
            self._check_finite(name, tensor)
            self._finite.add(name)
        return tensor

    def _copy(self, name: str, rearrange: Rearrange) -> Shaped[Tensor, "..."]:
        stored = self._stored(name)
        if not stored.is_floating_point():
            return stored.to(self.device, copy=True)
        # In one copy: a temporary of this size would leave a hole that the heap does not reuse.
        if stored.nbytes <= _BYTES_AT_ONCE or self._is_adapted(name):
            layout = torch.contiguous_format
            return rearrange(stored).to(self.device, self.dtype, copy=True, memory_format=layout)
        # A page stays resident while its file is mapped, so each slice maps the file anew.
        tensor = torch.empty(stored.shape, dtype=self.dtype, device=self.device)
        step = max(_BYTES_AT_ONCE // stored[0].nbytes, 1)
        for start in range(0, len(tensor), step):
            tensor[start : start + step] = self._stored(name)[start : start + step]
        return rearrange(tensor).contiguous()

    def read_rows(self, name: str, rows: Int[Tensor, "*batch"]) -> Float[Tensor, "*batch width"]:
        """Copy these rows of a matrix, which is kept in memory only if it is tiny."""
        matrix = self._kept.get(name)
        if matrix is None:
            matrix = self._stored(name)
            if matrix.nbytes <= _MOST_BYTES_KEPT:
                self._kept[name] = matrix.clone()
        embedded = matrix[rows.cpu()].to(self.dtype)
        self._check_finite(name, embedded)
        return embedded.to(self.device)

    def check_names(self) -> None:
        """Refuse what the stored names alone give away, unless they have yet to be downloaded."""
        if self._files_at_hand():
            _ = self._locations

    def _check_finite(self, name: str, tensor: Shaped[Tensor, "..."]) -> None:
        if _is_finite(tensor):
            return
        if _is_finite(self._stored(name)):
            raise SinklensError(
                f"The tensor {name!r} of {self.source.name} has values too large for "
                f"{dtype_name(self.dtype)}. Use float32."
            )
        layer = re.search(r"\.(\d+)\.", name)
        where = f"layer {layer[1]}" if layer else "a weight"
        raise SinklensError(
            f"In {self.source.name}, {where} holds NaN or infinite values, in the tensor {name!r}. "
            "Download it again or, if its training diverged, use an earlier checkpoint."
        )

    def files(self, prefixes: tuple[str, ...] = ("",)) -> list[str]:
        """List the files that hold tensors with these prefixes, without downloading any."""
        if self._weights_file.endswith(".json"):
            return sorted(
                {file for name, (file, _) in self._locations.items() if name.startswith(prefixes)}
            )
        return [self._weights_file]

    def _is_adapted(self, name: str) -> bool:
        return bool(self.adapter and (name in self.adapter or self._overwritten_partner(name)))

    def _overwritten_partner(self, name: str) -> str | None:
        """Name the weight that this one is tied to, if the adapter overwrites it, and so both."""
        if name not in self.tied:
            return None
        partners = self.tied[1:] if name == self.tied[0] else self.tied[:1]
        partner = next(filter(self.adapter.overwrites, partners), None)
        return partner if partner and self._is_stored_tied else None

    @cached_property
    def _is_stored_tied(self) -> bool:
        """Whatever the config says, transformers does not tie tensors that are stored unequal."""
        stored = {self._locations[name]: name for name in self.tied}
        first, *others = map(self._unadapted, stored.values())
        return all(map(first.equal, others))

    def _stored(self, name: str) -> Shaped[Tensor, "..."]:
        """Get a tensor as the adapter leaves it. One that it does not change is memory-mapped."""
        tensor = self._unadapted(name)
        if self.adapter:
            tensor = self.adapter.merged(name, tensor, self._overwritten_partner(name))
        if tensor.shape != self.shapes.get(name, tensor.shape):
            raise misshapen(self.source.name, name, tuple(tensor.shape), self.shapes[name])
        return tensor

    def _unadapted(self, name: str) -> Shaped[Tensor, "..."]:
        if name not in self:
            raise missing(self.source.name, name)
        filename, key = self._locations[name]
        with opened(self._path(filename)) as (keys, get):
            # A shard can hold more than its index says.
            unlisted = set(keys) - self._file_of.keys()
            refuse_extra(self.source.name, unlisted)
            return get(key)

    @cached_property
    def _locations(self) -> dict[str, tuple[str, str]]:
        """Each short name's file, and its key there. Tied names lead to whichever is stored."""
        locations: dict[str, tuple[str, str]] = {}
        for key, file in self._file_of.items():
            name = short_name(key)
            if name in locations:
                raise SinklensError(
                    f"{self.source.name} holds one weight twice, as {locations[name][1]!r} and as "
                    f"{key!r}. Save one model alone."
                )
            locations[name] = file, key
        if self.shapes:
            self._refuse_extra(
                {name: locations[name][0] for name in locations.keys() - self.shapes}
            )
        if stored := [locations[name] for name in self.tied if name in locations]:
            locations = dict.fromkeys(self.tied, stored[0]) | locations
        if self.adapter:
            self.adapter.check_stored(locations.__contains__)
        return locations

    def _refuse_extra(self, file_of: dict[str, str]) -> None:
        # An index can name anything. If the shard is damaged or holds code, that is the true cause.
        for file in {file for name, file in file_of.items() if not is_unused(name)}:
            if (self.source.folder / file).is_file():
                self._weight_map(file)
        refuse_extra(self.source.name, file_of)

    @cached_property
    def _file_of(self) -> dict[str, str]:
        return self._weight_map(self._weights_file)

    def _weight_map(self, weights_file: str) -> dict[str, str]:
        """Give the file of each key in a weights' file, or in an index of shards."""
        path = self._path(weights_file)
        if path.suffix == ".json":
            with _readable(path):
                return json.loads(path.read_bytes())["weight_map"]
        with opened(path) as (keys, _):
            return dict.fromkeys(keys, weights_file)

    @cached_property
    def _weights_file(self) -> str:
        """The name of the weights' file or their shards' index. One that is here comes first."""
        if at_hand := self._files_at_hand():
            first, *others = at_hand
            for other in others:
                if self._are_rivals(first, other):
                    raise SinklensError(
                        f"{self.source.name} holds two sets of weights, in {first} and in {other}, "
                        "and nothing says which is meant. Move the older out of its folder."
                    )
            return first
        for name in WEIGHT_FILES:
            if self.source.download_size(name):
                return name
        raise SinklensError(
            f"{self.source.name} holds no weights: expected {' or '.join(WEIGHT_FILES)}, or "
            "their shards with an index. Save the model with transformers' save_pretrained."
        )

    def _files_at_hand(self) -> list[str]:
        names = [name + suffix for name in WEIGHT_FILES for suffix in ("", ".index.json")]
        return [name for name in names if (self.source.folder / name).is_file()]

    def _are_rivals(self, first: str, other: str) -> bool:
        """Whether two of the weights' files or indices may stand for two different models."""
        if other == f"{first}.index.json":
            # Saving in one file removes older shards, but leaves their index.
            shards = set(self._weight_map(other).values()) - {first}
            return any(map(self.source.is_known_to_have, shards))
        if self.source.commit:
            return False
        # A clone of a repository has one model in both formats, or only pointers for one of them.
        with suppress(SinklensError):
            ours, theirs = self._first_entries(first), self._first_entries(other)
            return not all(
                _are_equal(ours[name], theirs[name]) for name in ours.keys() & theirs.keys()
            )
        return False

    def _first_entries(self, weights_file: str) -> dict[str, Shaped[Tensor, " entry"]]:
        entries = {}
        for filename in set(self._weight_map(weights_file).values()):
            with opened(self._path(filename)) as (keys, get):
                for key in keys:
                    if not is_unused(short_name(key)):
                        entries[short_name(key)] = get(key).flatten()[:_N_COMPARED].clone()
        return entries

    def _path(self, filename: str) -> Path:
        if path := self.source.file(filename):
            return path
        raise SinklensError(f"{self.source.name} lacks the shard {filename}. Download it again.")


def _is_finite(tensor: Shaped[Tensor, "..."]) -> bool:
    # The extremes show any NaN or infinity, with no temporary of the tensor's size.
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())


def _are_equal(first: Shaped[Tensor, " entry"], second: Shaped[Tensor, " entry"]) -> bool:
    """Whether they are equal, once one is rounded to the other's dtype."""
    return first.equal(second.to(first.dtype)) or second.equal(first.to(second.dtype))


@contextmanager
def opened(path: Path) -> Iterator[tuple[list[str], Callable[[str], Tensor]]]:
    """Open a weights file. Yield its keys, and a function from a key to a memory-mapped tensor."""
    with _readable(path):
        if path.suffix == ".safetensors":
            with safe_open(path, framework="pt") as file:
                yield list(file.keys()), file.get_tensor
        else:
            mappable = zipfile.is_zipfile(path)
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
            tensors = _tensors_in(state, path)
            yield list(tensors), tensors.__getitem__


def _tensors_in(state: Any, path: Path) -> dict[str, Tensor]:
    """Find the weights in what torch.save wrote, which may be a training script's whole state."""
    if isinstance(state, dict):
        for nest in _NESTS:
            if isinstance(state.get(nest), dict):
                return _tensors_in(state[nest], path)
        tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        if tensors and not any(isinstance(value, dict) for value in state.values()):
            return tensors
    raise SinklensError(
        f"{path} holds no state dict, by itself or under one of {', '.join(_NESTS)}. Save the "
        "model with transformers' save_pretrained."
    )


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    """Turn a failure to read this file into an error that names it."""
    try:
        yield
    except pickle.UnpicklingError as error:
        raise SinklensError(
            f"{path} is damaged or holds more than tensors, and sinklens never runs pickled code. "
            "Download it again, or save the model as safetensors."
        ) from error
    except (SafetensorError, OSError, RuntimeError, EOFError, KeyError, ValueError) as error:
        raise SinklensError(f"{path} is damaged ({error}). Download or save it again.") from error
