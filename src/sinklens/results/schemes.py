"""The schemes of quantisation that a plan for precision compares."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scheme:
    """What is rounded, in the words of `quantize`."""

    weights: str | None = None
    activations: str | None = None
    scale: str = "token"
    kv: str | None = None


SCHEMES = {
    "w8a8-static": Scheme("int8", "int8", "static"),
    "w8a8-token": Scheme("int8", "int8", "token"),
    "fp8": Scheme("fp8", "fp8", "static"),
    "kv8": Scheme(kv="int8"),
    "kv4": Scheme(kv="int4"),
}
OF_MODULES = tuple(name for name, scheme in SCHEMES.items() if scheme.weights)
"""These round linear modules, and so can skip some."""
SINK_SCHEME = "w8a8-static"
"""The scheme that is tried again with the sinks' tokens exact, since they set its scales."""
