"""How filler changes the activations after each MLP's non-linearity (Shi et al. 2025).

The paper gives no threshold or formula for its four claims. These definitions are sinklens's own.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import xarray as xr
from jaxtyping import Float

from sinklens.analysis.arm import Arm, arm_attrs
from sinklens.analysis.inputs import Layers, provenance
from sinklens.analysis.measurement import Measurement
from sinklens.errors import check_choice
from sinklens.models.blocks import Model
from sinklens.models.streams import Rows
from sinklens.prompts.pairs import Pair

SCOPES = ("question", "all")
# Eight bins a decade. The outer two also take what lies beyond them.
_EDGES = np.logspace(-5, 2, 57)
_STATISTICS = {
    "near_zero": "share below the plain run's median size",
    "l1": "mean size",
    "l2": "root mean square",
    "gini": "Gini coefficient of the sizes",
}


def measure_mlp(
    model: Model,
    pairs: Iterable[Pair],
    layers: Layers = None,
    *,
    scope: str = "question",
    controls: Sequence[str] = (),
    arm: Arm | bool | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Four statistics of the activations' sizes, and their histogram, per condition and layer.

    In a gated MLP the activations are act(gate). `near_zero` is 0.5 in the plain run by
    construction, and a lower `gini` is a smoother spread. `scope="all"` counts the filler's own
    tokens too, which can show a change where the question has none.
    """
    return MlpActivations(model, pairs, layers, controls, arm, scope).run(progress)


def gini(ordered: Float[np.ndarray, " size"]) -> float:
    """Of sizes in rising order: 0 if all are equal, and near 1 if one holds everything."""
    n, total = len(ordered), ordered.sum()
    return (
        float(2 * (np.arange(1.0, n + 1) * ordered).sum() / (n * total) - (n + 1) / n)
        if total
        else np.nan
    )


class MlpActivations(Measurement):
    reads_block = reads_mlp = True

    def __init__(
        self,
        model: Model,
        pairs: Iterable[Pair],
        layers: Layers,
        controls: Sequence[str],
        arm: Arm | bool | None,
        scope: str,
    ) -> None:
        check_choice("scope", scope, SCOPES)
        super().__init__(model, pairs, layers, controls, arm)
        self.scope = scope
        self.sizes: dict[tuple[int, str], list[np.ndarray]] = defaultdict(list)
        centres = np.sqrt(_EDGES[:-1] * _EDGES[1:]).tolist()
        self.table = table = self.make_table(condition=self.conditions, size=centres)
        for name, long_name in _STATISTICS.items():
            table.declare(name, "prompt condition layer", long_name)
        table.declare(
            "histogram", "prompt condition layer size", "share of activations", summary="no"
        )

    def read_rows(self, row: int, layer: int, condition: str, rows: Rows) -> None:
        if self.scope == "all" or rows.queries.start >= rows.filler.stop:
            self.sizes[row, condition].append(np.abs(rows.numpy("mlp")).ravel())

    def finish_layer(self, row: int, layer: int) -> None:
        median = None
        for condition in self.conditions:
            sizes = np.sort(np.concatenate(self.sizes.pop((row, condition)))).astype(float)
            if median is None:
                median = sizes[(len(sizes) - 1) // 2 : len(sizes) // 2 + 1].mean()
            below = [0, *np.searchsorted(sizes, _EDGES[1:-1]), len(sizes)]
            values = {
                "near_zero": np.searchsorted(sizes, median) / len(sizes),
                "l1": sizes.mean(),
                "l2": np.sqrt(np.square(sizes).mean()),
                "gini": gini(sizes),
                "histogram": np.diff(below) / len(sizes),
            }
            self.record(self.table, row, layer, condition, values)

    def dataset(self) -> xr.Dataset:
        attrs = provenance("mlp", self.model, self.pairs) | arm_attrs(self.arm)
        return self.table.dataset(attrs | {"token_scope": self.scope})
