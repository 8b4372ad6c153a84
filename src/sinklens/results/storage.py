"""Datasets as netCDF bytes, and back."""

import io
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.results.provenance import PROMPT_DIGESTS
from sinklens.results.upgrade import up_to_date

_COMPRESS_FROM = 4096
_FIXED = ("analysis", "dtype", "filler", "place", "instruction", "server_model", "method_version")
_ROWS, _RAGGED = ("prompt", "sink"), {"token", "choice", "order"}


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
            parts[name].append(up_to_date(name, part))
    return {name: join_prompts(chunk_parts) for name, chunk_parts in parts.items()}


def join_prompts(parts: Sequence[xr.Dataset]) -> xr.Dataset:
    """Join results on different prompts. What is not per prompt is taken from the first."""
    if "prompt" not in parts[0].dims:
        return parts[0]
    parts = sorted(parts, key=lambda part: part["prompt"].values[0])
    first, attrs = parts[0], {}
    # xarray would keep the first part's attributes without a word.
    for key in dict.fromkeys(key for part in parts for key in part.attrs):
        values = [part.attrs[key] for part in parts if key in part.attrs]
        attrs[key] = values[0]
        # A server may tell its dtype one day and not the next.
        is_partly_known = key == "dtype" and any("unknown" in value for value in values)
        if key == "device" or is_partly_known or (key.endswith("_version") and key not in _FIXED):
            attrs[key] = "; ".join(sorted({one for each in values for one in each.split("; ")}))
        elif key == PROMPT_DIGESTS:
            attrs[key] = " ".join(dict.fromkeys(" ".join(values).split()))
        elif key in _FIXED and len(distinct := list(dict.fromkeys(values))) > 1:
            raise SinklensError(
                f"These results differ in their {key}: {distinct[0]!r} and {distinct[1]!r}. "
                "Compute them again with the same settings."
            )
    _check_same_shapes(parts)
    joined = first.drop_dims(_ROWS, errors="ignore")
    for rows in (dim for dim in _ROWS if dim in first.dims):
        own = [_along(part, rows) for part in parts]
        # Prompts differ in their number of tokens and of choices.
        own = list(
            xr.align(
                *own, join="outer", fill_value={"predicted": 0}, exclude=set(first.dims) - _RAGGED
            )
        )
        joined = xr.concat(own, rows, join="exact").assign(joined.data_vars)
    return joined.drop_attrs(deep=False).assign_attrs(attrs)


def _check_same_shapes(parts: Sequence[xr.Dataset]) -> None:
    """Refuse parts that xarray would broadcast against each other, such as a number and a row."""
    dims_by_name: dict[object, tuple[object, ...]] = {}
    for part in parts:
        for name, values in _along(part, *_ROWS).data_vars.items():
            if dims_by_name.setdefault(name, values.dims) != values.dims:
                raise SinklensError(
                    f"{name} has the dimensions {values.dims} from prompt "
                    f"{part['prompt'].values[0]} on, but {dims_by_name[name]} before. An analysis "
                    "must return the same shape every time."
                )


def some_prompts(result: xr.Dataset, rows: slice) -> xr.Dataset:
    """What is not per prompt, such as the examples, goes with the first."""
    own = result.isel(prompt=rows, missing_dims="ignore")
    if "sink" in own.dims:
        own = own.isel(sink=own["prompt_index"].isin(own["prompt"].values).values)
    return _along(own, *_ROWS) if rows.start else own


def _along(result: xr.Dataset, *dims: str) -> xr.Dataset:
    return result[[name for name, each in result.data_vars.items() if {*dims} & {*each.dims}]]
