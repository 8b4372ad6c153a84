"""Keeping the progress bars of the hub and of transformers from showing through ours."""

from collections.abc import Iterator
from contextlib import contextmanager

import huggingface_hub as hub
from transformers.utils.logging import set_tqdm_hook


@contextmanager
def without_progress_bars() -> Iterator[None]:
    hub_had_bars = not hub.utils.are_progress_bars_disabled()
    earlier_hook = set_tqdm_hook(
        lambda bar, args, options: bar(*args, **options | {"disable": True})
    )
    if hub_had_bars:
        hub.utils.disable_progress_bars()
    try:
        yield
    finally:
        set_tqdm_hook(earlier_hook)
        if hub_had_bars:
            hub.utils.enable_progress_bars()
