"""A kind of work in a study, cut into fixed chunks of prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import xarray as xr

from sinklens.models.checkpoint import Checkpoint
from sinklens.models.memory import Need
from sinklens.prompts.pairs import Pair

Results = dict[str, xr.Dataset]


@dataclass(frozen=True)
class Task:
    name: str
    results: Sequence[str]
    pairs: Sequence[Pair]
    chunk_size: int
    need: Need
    cost: float
    """Roughly, how many times a token goes through a block. It sets its share of the bar."""
    compute: Callable[..., Results]
    """Called with the model and a chunk's pairs, then the results of `after` if there is one."""
    after: "Task | None" = None
    chunks_at_once: int = 1
    other_checkpoints: Sequence[Checkpoint] = ()
    """Those that it reads in place of the study's model."""

    @property
    def chunks(self) -> dict[str, list[Pair]]:
        """A task that reads no prompts has one empty chunk."""
        size = self.chunk_size
        starts = range(0, max(len(self.pairs), 1), size)
        return {f"{self.name}-{n // size:05d}": list(self.pairs[n : n + size]) for n in starts}
