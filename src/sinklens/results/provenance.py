"""The library versions that a result was computed with."""

from functools import cache
from importlib.metadata import version

_LIBRARIES = ("sinklens", "torch", "transformer_lens", "transformers")


@cache
def library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}
