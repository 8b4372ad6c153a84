"""Two calls of a block at once, each on half of the CPU's threads.

In a small model a third of the time goes to steps that are too short to share between threads, so
the other cores would wait. Which tokens share a call never depends on the number of threads.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from sinklens.engine.runs import Run
from sinklens.models.backend import Backend

T = TypeVar("T")
# Beyond these, the steps are long enough to share, and a second call takes much memory.
_WIDEST, _LONGEST = 2048, 1024


def can_overlap(backend: Backend, runs: Sequence[Run]) -> bool:
    """Whether these runs gain from overlapping calls, and no code of the user's is in them."""
    return (
        backend.thread_safe
        and str(backend.cfg.device) == "cpu"
        and not torch.is_autocast_enabled("cpu")
        and backend.cfg.d_model <= _WIDEST
        and all(run.stop <= _LONGEST for run in runs)
        and not any(edit.alone for run in runs for edit in run.edits)
    )


def for_each(work: Callable[[T], object], items: Sequence[T], overlap: bool) -> None:
    """Do `work` on each item, without gradients: in order, or with `overlap` two at a time."""
    n_threads, is_inference = torch.get_num_threads(), torch.is_inference_mode_enabled()
    # Only under OpenMP does each thread have a count of its own.
    if not (overlap and min(n_threads, len(items)) > 1 and torch.backends.openmp.is_available()):
        for item in items:
            work(item)
        return
    waiting = deque(items)

    def take_turns(own_threads: int) -> None:
        # The first use of torch in a thread resets its count.
        torch.get_num_threads()
        torch.set_num_threads(own_threads)
        try:
            with torch.inference_mode(is_inference), torch.no_grad():
                while True:
                    try:
                        item = waiting.popleft()
                    except IndexError:
                        return
                    work(item)
        finally:
            # After an error or Ctrl-C, the other thread stops too.
            waiting.clear()

    try:
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(take_turns, n_threads // 2)
            take_turns(n_threads - n_threads // 2)
            other.result()
    finally:
        torch.set_num_threads(n_threads)
