"""A Dataset that is filled in cell by cell. What is never set stays NaN: not measured."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr


class Table:
    def __init__(self, **axes: Sequence[Hashable]) -> None:
        self.axes = axes
        self._places = {dim: {v: i for i, v in enumerate(labels)} for dim, labels in axes.items()}
        self._variables: dict[str, xr.Variable] = {}

    def declare(
        self, name: str, dims: str, long_name: str, fill: Any = np.nan, **attrs: str
    ) -> None:
        """Add a variable over space-separated dimensions. A string as `fill` makes it hold text."""
        shape = [len(self.axes[dim]) for dim in dims.split()]
        dtype = {str: object, int: np.int32}.get(type(fill), np.float32)
        attrs = {"long_name": long_name, **attrs}
        self._variables[name] = xr.Variable(dims.split(), np.full(shape, fill, dtype), attrs)

    def put(self, name: str, values: Any, **labels: Hashable) -> None:
        """Set the cells at `labels`. Values shorter than a remaining dimension fill its start."""
        values = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
        variable, extents = self._variables[name], iter(values.shape)
        index = tuple(
            self._places[dim][labels[dim]] if dim in labels else slice(next(extents))
            for dim in map(str, variable.dims)
        )
        variable.data[index] = values if values.ndim else values.item()

    def dataset(self, attrs: Mapping[str, str | int | float]) -> xr.Dataset:
        used = {dim for variable in self._variables.values() for dim in variable.dims}
        coords = {dim: list(labels) for dim, labels in self.axes.items() if dim in used}
        return xr.Dataset(self._variables, coords, dict(attrs))
