"""The largest input of each linear module at each token, which sets a quantiser's scale."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import xarray as xr

from sinklens.engine.passes import Observer, QueryBlock, run_pass
from sinklens.models.linears import input_hook
from sinklens.models.model import Model, linears_of
from sinklens.prompts.pairs import Pair


def input_peaks(model: Model, pairs: Sequence[Pair]) -> xr.Dataset:
    """Return the `size` and `channel` of the largest entry, by prompt, module and token.

    The plain prompts are read. Past a prompt's end, the size is 0.
    """
    observer = _Peaks(model, pairs)
    run_pass(model, pairs, {}, [observer])
    dims = ("prompt", "module", "token")
    return xr.Dataset(
        {"size": (dims, observer.sizes), "channel": (dims, observer.channels)},
        {"module": [module.name for module in observer.modules]},
    )


class _Peaks(Observer):
    conditions = ("plain",)

    def __init__(self, model: Model, pairs: Sequence[Pair]) -> None:
        self.modules = linears_of(model)
        self.layers = range(model.cfg.n_layers)
        self.reads = {input_hook(module.path) for module in self.modules}
        self.in_layer: dict[int, list[int]] = defaultdict(list)
        for index, module in enumerate(self.modules):
            self.in_layer[module.layer].append(index)
        shape = len(pairs), len(self.modules), max(len(pair.plain_ids) for pair in pairs)
        self.sizes, self.channels = np.zeros(shape, np.float32), np.zeros(shape, np.int32)

    def read_context(self, row: int, condition: str, block: QueryBlock) -> None:
        if indices := self.in_layer[block.layer]:
            peaks = [block[input_hook(self.modules[at].path)].abs().max(-1) for at in indices]
            sizes, channels = (
                torch.stack(part).numpy(force=True) for part in zip(*peaks, strict=True)
            )
            self.sizes[row, indices, block.queries] = sizes
            self.channels[row, indices, block.queries] = channels

    def read_question(self, row: int, blocks: Mapping[str, QueryBlock]) -> None:
        self.read_context(row, "plain", blocks["plain"])
