"""A Dataset that is filled in cell by cell. What is never set stays NaN: not measured."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr


class ResultBuilder:
    def __init__(self, **axes: Sequence[Hashable]) -> None:
        self.axes = axes
        self._places = {dim: {v: i for i, v in enumerate(labels)} for dim, labels in axes.items()}
        self._variables: dict[str, tuple[list[str], np.ndarray, dict[str, str]]] = {}
        self._ragged: set[str] = set()

    def ragged(self, *dims: str) -> "ResultBuilder":
        """Let values be shorter than these dimensions, as prompts differ in length."""
        self._ragged.update(dims)
        return self

    def declare(
        self, name: str, dims: str, long_name: str, fill: Any = np.nan, **attrs: str
    ) -> None:
        """Add a variable over space-separated dimensions. A string as `fill` makes it hold text."""
        shape = [len(self.axes[dim]) for dim in dims.split()]
        dtype = {str: object, int: np.int32}.get(type(fill), np.float32)
        attrs = {"long_name": long_name, **attrs}
        self._variables[name] = dims.split(), np.full(shape, fill, dtype), attrs

    def put(self, name: str, values: Any, **labels: Hashable) -> None:
        """Set the cells at `labels`. The values must fill the remaining dimensions."""
        values = values.numpy(force=True) if hasattr(values, "detach") else np.asarray(values)
        dims, data, _ = self._variables[name]
        index: list[int | slice] = []
        extents = list(values.shape)
        for dim, size in zip(dims, data.shape, strict=True):
            if dim in labels:
                index.append(self._places[dim][labels[dim]])
            elif extents and (extents[0] == size or dim in self._ragged):
                index.append(slice(extents.pop(0)))
        if extents or len(index) < len(dims):
            expected = {dim: len(self.axes[dim]) for dim in dims if dim not in labels}
            raise ValueError(f"{name} takes values of the shape {expected}, not {values.shape}.")
        data[tuple(index)] = values if values.ndim else values.item()

    def dataset(self, attrs: Mapping[str, str | int | float]) -> xr.Dataset:
        used = {dim for dims, _, _ in self._variables.values() for dim in dims}
        coords = {dim: list(labels) for dim, labels in self.axes.items() if dim in used}
        return xr.Dataset(self._variables, coords, dict(attrs))
