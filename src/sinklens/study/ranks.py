"""Which chunks this process computes: all, a job array's shard, or a launcher's rank's."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from sinklens.errors import SinklensError

# Ranks wait for the slowest, whose chunks of a large model can take days.
_PATIENCE = timedelta(days=14)


@dataclass(frozen=True)
class Share:
    index: int = 0
    count: int = 1
    merges: bool = True
    """Whether this process puts the chunks together at the end."""
    leads: bool = True
    """Whether it claims the folder, or leaves that to rank 0."""
    device: str | None = None
    wait_for_all: Callable[[], None] = lambda: None

    def of(self, chunks: list[str]) -> set[str]:
        return set(chunks[self.index :: self.count])


def parse_shard(text: str) -> Share:
    """Job arrays count from 0 or from 1, so n/n is the same shard as 0/n."""
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text.strip())
    if not match or not int(match[2]) or int(match[1]) > int(match[2]):
        raise SinklensError(f"--shard takes i/n with i up to n, such as 0/4; got {text!r}.")
    return Share(int(match[1]) % int(match[2]), int(match[2]), merges=False)


@contextmanager
def my_share(shard: str | None, device: str | None) -> Iterator[Share]:
    n_ranks = int(os.environ.get("WORLD_SIZE", 1))
    if n_ranks == 1:
        yield parse_shard(shard) if shard else Share()
        return
    if shard:
        raise SinklensError("A launcher already shards the chunks over its ranks. Drop --shard.")

    import torch
    from accelerate import PartialState

    # Without cpu=True, every CPU worker would take itself for rank 0 of 1.
    on_cpu = device == "cpu" or not torch.cuda.is_available()
    state = PartialState(cpu=on_cpu, timeout=_PATIENCE)
    try:
        if state.num_processes != n_ranks:
            raise SinklensError(
                f"WORLD_SIZE is {n_ranks}, but Accelerate sees {state.num_processes} processes. "
                "Launch with torchrun or accelerate launch, or unset WORLD_SIZE."
            )
        first, own = state.is_main_process, "cpu" if on_cpu else str(state.device)
        yield Share(state.process_index, n_ranks, first, first, own, state.wait_for_everyone)
    finally:
        state.destroy_process_group()
