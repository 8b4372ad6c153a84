"""How much memory a job needs, and how much there is."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from sinklens.errors import SinklensError
from sinklens.sizes import format_size, parse_size

# What Python, torch and transformers take before any weight is read.
_LIBRARIES = 700_000_000
REORDERED_BYTES = 2**29
"""The most that is spent on copies of weights in the order that multiplies fastest."""


@dataclass(frozen=True)
class Need:
    """A job's demands. Streamed, it holds its largest part alone; resident, every part at once."""

    job: str
    cfg: Any
    working: int
    """Bytes of activations and scratch."""
    n_blocks: int
    unembeds: bool = False
    can_stream: bool = True

    @property
    def resident(self) -> int:
        vocabulary = vocabulary_bytes(self.cfg) * self.unembeds
        return self.working + self.n_blocks * block_bytes(self.cfg) + vocabulary

    @property
    def least(self) -> int:
        largest = max(block_bytes(self.cfg), vocabulary_bytes(self.cfg) * self.unembeds)
        return self.working + largest if self.can_stream else self.resident


@dataclass(frozen=True)
class Budget:
    limit: int
    overhead: int
    """The part of the limit that is left to the libraries, where the job allows."""

    @classmethod
    def of(cls, max_memory: str | int | None, device: str) -> "Budget":
        if max_memory is None:
            return cls(_free_bytes(torch.device(device)), 0)
        return cls(parse_size(max_memory), _LIBRARIES if device == "cpu" else 0)

    def spare(self, n_bytes: int) -> int:
        return self.limit - self.overhead - n_bytes

    def check(self, need: Need) -> None:
        if need.least > self.limit:
            why = "" if need.can_stream else ", as it needs every block at once"
            raise SinklensError(
                f"{need.job} of {need.cfg.model_name} needs about "
                f"{format_size(need.least + self.overhead)} of memory{why}, and has "
                f"{format_size(self.limit)}. Raise --max-memory (max_memory= in Python), use a "
                "larger machine, or leave it out of the study."
            )


def block_bytes(cfg: Any) -> int:
    attention = 2 * cfg.d_head * (cfg.n_heads + (cfg.n_key_value_heads or cfg.n_heads))
    mlp = (cfg.d_mlp or 0) * (3 if cfg.gated_mlp else 2)
    return cfg.d_model * (attention + mlp) * cfg.dtype.itemsize


def vocabulary_bytes(cfg: Any) -> int:
    """Of the embedding, or of the unembedding."""
    return cfg.d_vocab * residual_bytes(cfg, 1)


def residual_bytes(cfg: Any, n_tokens: int) -> int:
    return n_tokens * cfg.d_model * cfg.dtype.itemsize


def key_value_bytes(cfg: Any, n_tokens: int) -> int:
    """In one layer."""
    return 2 * n_tokens * (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head * cfg.dtype.itemsize


def call_bytes(cfg: Any, n_queries: int, n_keys: int, n_patterns: int = 4) -> int:
    """The temporaries of one call of a block, which holds a few tensors of the pattern's size."""
    per_query = 4 * (cfg.d_mlp or 0) + 8 * cfg.d_model + n_patterns * cfg.n_heads * n_keys
    return n_queries * per_query * cfg.dtype.itemsize


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = min([psutil.virtual_memory().available, *_container_limits()])
    return max(free, 0) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _container_limits() -> list[int]:
    """Docker and Slurm cap a job well below what the machine has free."""
    try:
        group = Path(Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip())
    except OSError:
        return []
    files = [Path("/sys/fs/cgroup", each, "memory.max") for each in (group, *group.parents)]
    limits = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return [int(limit) - _LIBRARIES for limit in limits if limit.isdigit()]
