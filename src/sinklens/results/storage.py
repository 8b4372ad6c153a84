"""Datasets as netCDF bytes, and back."""

import io
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import xarray as xr

from sinklens.errors import SinklensError

_COMPRESS_FROM = 4096


def to_bytes(result: xr.Dataset) -> bytes:
    result = result.drop_encoding()
    encoding = {
        name: {"zlib": True, "complevel": 1}
        for name, variable in result.data_vars.items()
        if variable.dtype.kind == "f" and variable.size >= _COMPRESS_FROM
    }
    return bytes(result.to_netcdf(engine="h5netcdf", encoding=encoding))


def from_bytes(content: bytes) -> xr.Dataset:
    result = xr.load_dataset(io.BytesIO(content), engine="h5netcdf").drop_encoding()
    numbers = {
        key: value.item() for key, value in result.attrs.items() if isinstance(value, np.generic)
    }
    return result.assign_attrs(numbers)


def join_results(chunks: Iterable[Mapping[str, xr.Dataset]]) -> dict[str, xr.Dataset]:
    """Each name's result, joined over the chunks that have it."""
    parts = defaultdict(list)
    for chunk in chunks:
        for name, part in chunk.items():
            parts[name].append(part)
    return {name: join_prompts(each) for name, each in parts.items()}


def join_prompts(parts: Sequence[xr.Dataset]) -> xr.Dataset:
    """Join results on different prompts. What is not per prompt is taken from the first."""
    first = parts[0]
    for part in parts[1:]:
        # xarray would keep the first part's attributes without a word.
        for key in ("analysis", "revision", "dtype", "filler", "place", "instruction"):
            if part.attrs.get(key) != first.attrs.get(key):
                raise SinklensError(
                    f"These results differ in their {key}: {first.attrs.get(key)!r} and "
                    f"{part.attrs.get(key)!r}. Compute them again with the same settings."
                )
    names = [name for name, variable in first.data_vars.items() if "prompt" in variable.dims]
    if not names:
        return first
    joined = xr.concat([part[names] for part in parts], "prompt", join="exact")
    result = joined.assign(first.drop_dims("prompt").data_vars)
    return result.assign_attrs(first.attrs)
