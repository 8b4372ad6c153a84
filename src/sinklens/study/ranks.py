"""Which chunks this process computes: all, a job array's shard, or a launcher's rank's.

Ranks share nothing but the run's folder, so none ever waits for another. The last to finish merges.
If one dies, the launcher stops the others.
"""

import os
import re
from dataclasses import dataclass

from sinklens.errors import SinklensError


@dataclass(frozen=True)
class Share:
    """This process's share of a run's chunks: every `count`-th one, from the one at `index`."""

    index: int = 0
    count: int = 1
    merges: bool = True
    """Whether this process puts the chunks together, if it finds them all done."""

    @property
    def is_rank(self) -> bool:
        return self.merges and self.count > 1

    @property
    def lock(self) -> str:
        return f"shard-{self.index}-of-{self.count}"

    def of(self, chunks: list[str]) -> list[str]:
        return chunks[self.index :: self.count]

    def device(self, asked: str | None) -> str | None:
        """A rank takes the GPU of its own number."""
        if not self.is_rank or (asked or "cuda").partition(":")[0] != "cuda":
            return asked
        import torch

        n_gpus = torch.cuda.device_count()
        return f"cuda:{int(os.environ.get('LOCAL_RANK', self.index)) % n_gpus}" if n_gpus else asked


def my_share(shard: str | None) -> Share:
    n_ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), os.environ.get("RANK", "")
    if n_ranks == 1:
        return _parse_shard(shard) if shard else Share()
    if shard:
        raise SinklensError("A launcher already shards the chunks over its ranks. Drop --shard.")
    if not rank.isdigit() or int(rank) >= n_ranks:
        raise SinklensError(
            f"WORLD_SIZE is {n_ranks}, but RANK is {rank or 'not set'}. Launch with torchrun or "
            "accelerate launch, or unset WORLD_SIZE."
        )
    return Share(int(rank), n_ranks)


def _parse_shard(text: str) -> Share:
    """Job arrays count from 0 or from 1, so n/n is the same shard as 0/n."""
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text.strip())
    if not match or not int(match[2]) or int(match[1]) > int(match[2]):
        raise SinklensError(f"--shard takes i/n with i up to n, such as 0/4; got {text!r}.")
    return Share(int(match[1]) % int(match[2]), int(match[2]), merges=False)
