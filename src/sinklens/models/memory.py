"""Estimating the memory that a job needs, and comparing that with what there is.

A `Need` is one job's estimate, and a `Budget` is what the process may use. A job is *resident* if
it keeps all the weights that it uses, and *streams* if it holds one block at a time.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import psutil
import torch
from pydantic import ByteSize, Field, TypeAdapter, ValidationError

from sinklens.errors import SinklensError
from sinklens.limits import format_size
from sinklens.models.config import ModelConfig

# What Python, torch and transformers take before any weight is read.
_LIBRARY_BYTES = 700_000_000
# Left free on a GPU: a share for the allocator's gaps, and bytes for cuBLAS and its kernels.
_CUDA_MARGIN = 0.1
_CUDA_WORKSPACE_BYTES = 500_000_000

_allotted: dict[str, "Budget"] = {}
"""This process's share of each device's memory, where several jobs run at once."""


@dataclass(frozen=True)
class Need:
    """The memory that one job needs.

    Attributes:
        job: What an error calls the job, such as "Generation".
        working: The bytes of its activations and temporaries.
        n_blocks: How many of the model's first blocks it runs.
        unembeds: Whether it computes logits, and so needs the unembedding.
        can_stream: False if the job needs every block at once, as a backward pass does.
        is_remote: Whether a server does the job, so that no weight is read here.
        batch_setting: The name of the setting that says how many sequences run at once, if any.
        batch_size: The value of that setting.
        per_sequence: The bytes of `working` that each of those sequences takes.
    """

    job: str
    cfg: ModelConfig
    working: int
    n_blocks: int
    unembeds: bool = False
    can_stream: bool = True
    is_remote: bool = False
    batch_setting: str = ""
    batch_size: int = 1
    per_sequence: int = 0

    @property
    def is_streamable(self) -> bool:
        """Whether both the job and the model's back end allow streaming."""
        return self.can_stream and _can_stream(self.cfg)

    @property
    def resident(self) -> int:
        """The bytes that the job takes if it keeps its weights."""
        if not _can_stream(self.cfg):
            return self.working + weight_bytes(self.cfg)
        return self.working + self.n_blocks * block_bytes(self.cfg) + self._unembedding_bytes

    @property
    def least(self) -> int:
        """The fewest bytes with which the job can run."""
        if not self.is_streamable:
            return self.resident
        return self.working + max(block_bytes(self.cfg), self._unembedding_bytes)

    @property
    def _unembedding_bytes(self) -> int:
        return vocabulary_bytes(self.cfg) if self.unembeds else 0


def _can_stream(cfg: ModelConfig) -> bool:
    return getattr(cfg, "can_stream", True)


@dataclass(frozen=True)
class Budget:
    """The memory that one process may use on its device.

    Attributes:
        limit: Its size in bytes.
        overhead: The bytes of it that are left to Python and torch, where the job allows.
        n_jobs: How many processes share the device, each with this limit.
    """

    limit: int
    overhead: int
    n_jobs: int = 1

    @classmethod
    def of(cls, max_memory: str | int | None, device: str) -> "Budget":
        """Make the budget that a user gave, such as "6GB". None stands for what is free."""
        if max_memory is None:
            return _allotted.get(device) or cls(_free_bytes(torch.device(device)), 0)
        try:
            limit = TypeAdapter(Annotated[ByteSize, Field(gt=0)]).validate_python(max_memory)
        except ValidationError as error:
            raise SinklensError(
                f"{max_memory!r} is not an amount of memory. Write it as 6GB or 512MiB."
            ) from error
        return cls(int(limit), _LIBRARY_BYTES if device == "cpu" else 0)

    @classmethod
    def for_one_of(cls, n_jobs: int, device: str) -> "Budget":
        """Divide what is free equally among several processes that have yet to start."""
        startup_bytes = _LIBRARY_BYTES
        if torch.device(device).type == "cuda":
            startup_bytes = _CUDA_WORKSPACE_BYTES
            # Another process cannot use what torch has cached in this one.
            torch.cuda.empty_cache()
        share = _free_bytes(torch.device(device)) // n_jobs
        return cls(max(share - startup_bytes, 0), 0, n_jobs)

    def spare(self, n_bytes: int) -> int:
        """Count the bytes that are left beside these. The count is negative if they do not fit."""
        return self.limit - self.overhead - n_bytes

    def streams(self, need: Need) -> bool:
        """Whether the job will stream, which it does only if its weights do not all fit."""
        return need.is_streamable and self.spare(need.resident) < 0

    def peak(self, need: Need) -> int:
        """Estimate the most bytes that the process takes on its device during the job."""
        n_bytes = need.least if self.streams(need) else need.resident
        if need.cfg.device == "cpu":
            n_bytes += _LIBRARY_BYTES
        return n_bytes

    def check(self, need: Need) -> None:
        """Refuse a job that cannot fit, and say with which settings it would."""
        if need.is_remote or need.least <= self.limit:
            return
        fixes = []
        if self.n_jobs > 1 and need.least <= self.limit * self.n_jobs:
            fixes.append("--jobs 1")
        if batch_size := self._batch_size_that_fits(need):
            fixes.append(f"{need.batch_setting}={batch_size}, which changes no result")
        gigabytes = math.ceil((need.least + self.overhead) / 1e8) / 10
        fixes.append(f"--max-memory {gigabytes}GB (max_memory= in Python) if the machine has that")
        why = "" if need.is_streamable else ", as it needs every block at once"
        raise SinklensError(
            f"{need.job} of {need.cfg.model_name} needs about "
            f"{format_size(need.least + self.overhead)} of memory{why}, and has "
            f"{format_size(self.limit)}. It would fit with {', or with '.join(fixes)}."
        )

    def _batch_size_that_fits(self, need: Need) -> int | None:
        """Find the largest that leaves the overhead free or, failing that, fits in the limit."""
        if not need.per_sequence:
            return None
        for available in (self.limit - self.overhead, self.limit):
            n_too_many = math.ceil((need.least - available) / need.per_sequence)
            if n_too_many < need.batch_size:
                return need.batch_size - n_too_many
        return None


def allot(device: str, budget: Budget) -> None:
    """Make this the default budget of the device in this process, whatever is free later."""
    _allotted[device] = budget


def weight_bytes(cfg: ModelConfig) -> int:
    """Count the bytes of all the model's weights, as if its embedding were not tied."""
    return cfg.n_layers * block_bytes(cfg) + 2 * vocabulary_bytes(cfg)


def block_bytes(cfg: ModelConfig) -> int:
    """Count the bytes of one block's weights."""
    if n_weights := getattr(cfg, "weights_per_block", None):
        return n_weights * cfg.dtype.itemsize
    attention_width = 2 * cfg.d_head * (cfg.n_heads + (cfg.n_key_value_heads or cfg.n_heads))
    n_mlp_matrices = 3 if getattr(cfg, "gated_mlp", False) else 2
    mlp_width = n_mlp_matrices * (cfg.d_mlp or 0)
    return cfg.d_model * (attention_width + mlp_width) * cfg.dtype.itemsize


def vocabulary_bytes(cfg: ModelConfig) -> int:
    """Count the bytes of the embedding, which are also those of the unembedding."""
    return cfg.d_vocab * cfg.d_model * cfg.dtype.itemsize


def residual_bytes(cfg: ModelConfig, n_tokens: int) -> int:
    """Count the bytes that these tokens take from one block to the next."""
    return n_tokens * (cfg.d_model + getattr(cfg, "d_carried", 0)) * cfg.dtype.itemsize


def key_value_bytes(cfg: ModelConfig, n_tokens: int) -> int:
    """Count the bytes of these tokens' keys and values in one layer."""
    return 2 * n_tokens * (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head * cfg.dtype.itemsize


def call_bytes(cfg: ModelConfig, n_queries: int, n_keys: int, n_patterns: int = 4) -> int:
    """Estimate the temporaries of one call of a block, of which `n_patterns` are pattern-sized."""
    per_query = 4 * (cfg.d_mlp or 0) + 8 * cfg.d_model + n_patterns * cfg.n_heads * n_keys
    return n_queries * per_query * cfg.dtype.itemsize


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        # The driver counts as taken what torch has freed and keeps for its next tensors.
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
        return max(int(free * (1 - _CUDA_MARGIN)) - _CUDA_WORKSPACE_BYTES, 0)
    free = min([psutil.virtual_memory().available, *container_limits()])
    # Under torchrun, the ranks on one machine share its memory.
    return max(free, 0) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def container_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the bytes that each control group of this process leaves for a job.

    Docker and Slurm cap a job this way, by cgroups v1 or v2, well below what the machine has free.
    """
    memberships = root / "proc/self/cgroup"
    if not memberships.exists():
        return
    for line in memberships.read_text().splitlines():
        _, controllers, group_name = line.split(":", 2)
        if not controllers:  # Version 2.
            mount, filename = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, filename = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # The parents' limits hold too, and a container sees its own group mounted as the root.
        group = Path(group_name.lstrip("/"))
        for folder in (group, *group.parents):
            file = mount / folder / filename
            if os.access(file, os.R_OK) and (limit := file.read_text().strip()).isdigit():
                yield int(limit) - _LIBRARY_BYTES
