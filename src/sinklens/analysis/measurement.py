"""What the measurements on the shared pass have in common."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import xarray as xr
from jaxtyping import Float
from torch import Tensor

from sinklens.analysis.arm import Arm, as_arm
from sinklens.analysis.inputs import Layers, check_layers, check_pairs, prompt_labels
from sinklens.models.blocks import Model
from sinklens.models.devices import double
from sinklens.models.observers import Observer
from sinklens.models.passes import run_pass
from sinklens.prompts.pairs import Pair, check_aligned, check_controls
from sinklens.results.tables import Table

N_EXAMPLES = 3


class Measurement(Observer):
    needs_alignment = True

    def __init__(
        self,
        model: Model,
        pairs: Iterable[Pair],
        layers: Layers,
        controls: Sequence[str],
        arm: Arm | bool | None = None,
    ) -> None:
        self.pairs = check_pairs(model, pairs)
        if self.needs_alignment:
            check_aligned(self.pairs)
        self.model = model
        self.layers = check_layers(model.cfg, layers)
        self.controls = check_controls(controls)
        self.arm = as_arm(arm)
        if self.arm:
            check_layers(model.cfg, self.arm.layer)
            self.interventions = {"arm": partial(self.arm.on, model)}
        self.conditions = ["plain", "filled", *self.controls, *self.interventions]
        self.prompts = prompt_labels(self.pairs)
        self.sums: dict[int, dict[Any, Tensor]] = defaultdict(dict)

    def dataset(self) -> xr.Dataset:
        """The result, once the pass has run."""
        raise NotImplementedError

    def run(self, progress: bool) -> xr.Dataset:
        run_pass(self.model, self.pairs, [self], progress=progress)
        return self.dataset()

    def add(self, row: int, key: Hashable, part: Float[Tensor, "..."]) -> None:
        """Sum a quantity over the stretches of queries that a long prompt arrives in."""
        self.sums[row][key] = self.sums[row].get(key, 0) + double(part)

    def make_table(self, **axes: Sequence[Hashable]) -> Table:
        shared = {
            "prompt": self.prompts,
            "layer": self.layers,
            "head": range(self.model.cfg.n_heads),
            "condition": ["plain", "filled"],
            "control": self.controls,
        }
        return Table(**shared | axes)

    def declare_with_controls(self, table: Table, name: str, dims: str, long_name: str) -> None:
        """Declare `name`, and `control_<name>` for each control in the filled run's place."""
        table.declare(name, f"prompt {dims}", long_name)
        if self.controls:
            table.declare(
                f"control_{name}", f"prompt control {dims.removeprefix('condition ')}", long_name
            )

    def record(
        self, table: Table, row: int, layer: int, condition: str, values: Mapping[str, Any]
    ) -> None:
        prefix = "" if condition in table.axes["condition"] else "control_"
        cell = {"prompt": self.prompts[row], "layer": layer}
        for name, value in values.items():
            table.put(prefix + name, value, condition=condition, control=condition, **cell)
