"""How filler changes the activations after each MLP's non-linearity (Shi et al. 2025).

The paper gives no threshold or formula for its four claims. These definitions are sinklens's own.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from sinklens.analyses.base.conditions import Controls
from sinklens.analyses.base.declaration import Analysis
from sinklens.analyses.base.inputs import Layers
from sinklens.analyses.base.interventions.arm import Arm
from sinklens.analyses.base.measurement import Measurement, Setup
from sinklens.analyses.base.measuring import measure_alone
from sinklens.analyses.base.settings import AnalysisSettings
from sinklens.engine.passes import QueryBlock
from sinklens.errors import check_choice
from sinklens.models.backend import ACT
from sinklens.models.config import first_mlp_sees_attention
from sinklens.models.model import Model
from sinklens.models.parts import Part
from sinklens.prompts.pairs import Pair
from sinklens.results.variables import Question, Variable

SCOPES = ("question", "all")
# Eight bins a decade. The outer two also take what lies beyond them.
_EDGES = np.logspace(-5, 2, 57)
_RANKS = torch.arange(1.0, 2**16 + 1)
_PER_LAYER = "prompt condition layer"
_VARIABLES = [
    Variable("near_zero", _PER_LAYER, "share below the plain run's median size", compared="change"),
    Variable("l1", _PER_LAYER, "mean size"),
    Variable("l2", _PER_LAYER, "root mean square"),
    Variable("gini", _PER_LAYER, "Gini coefficient of the sizes"),
    Variable("histogram", f"{_PER_LAYER} size", "share of activations", summary=False),
]


class Settings(AnalysisSettings):
    scope: Literal["question", "all"] = "question"


def measure_mlp(
    model: Model,
    pairs: Iterable[Pair],
    layers: Layers = None,
    *,
    scope: str = "question",
    controls: Controls = (),
    arm: Arm | bool | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Four statistics of the activations' sizes, and their histogram, per condition and layer.

    In a gated MLP the activations are act(gate). `near_zero` is 0.5 in the plain run by
    construction, and a lower `gini` is a smoother spread.

    Args:
        model, pairs, layers, controls, progress: As for `measure_attention`.
        scope: "question", or "all" to count the filler's own tokens too, which can show a change
            where the question has none.
        arm: True or an `Arm`, to run ARM as a further condition.
    """
    return measure_alone(MLP, Setup(model, pairs, layers, controls, arm), progress, scope=scope)


def _moments(ordered: Float[Tensor, " size"]) -> dict[str, float]:
    """Of sizes in rising order. `gini` is 0 if all are equal, and near 1 if one holds all."""
    n, total, squares, ranked = len(ordered), 0.0, 0.0, 0.0
    # In parts, so that float32 sums stay exact enough however long the prompt is.
    for number, part in enumerate(ordered.split(len(_RANKS))):
        part_sum = part.sum().item()
        total, squares = total + part_sum, squares + part.dot(part).item()
        ranked += (
            part.dot(_RANKS[: len(part)].to(part.dtype)).item() + number * len(_RANKS) * part_sum
        )
    gini = 2 * ranked / (n * total) - (n + 1) / n if total else np.nan
    return {"l1": total / n, "l2": (squares / n) ** 0.5, "gini": gini}


def _count_below(ordered: Float[np.ndarray, " size"], limits: Float[np.ndarray, " limit"]) -> Any:
    # Limits of another type would have NumPy convert the whole array.
    rounded = limits.astype(ordered.dtype)
    return np.searchsorted(
        ordered, np.where(rounded < limits, np.nextafter(rounded, np.inf), rounded)
    )


class Mlp(Measurement):
    reads = (ACT,)

    def __init__(self, setup: Setup, scope: str = "question") -> None:
        check_choice("scope", scope, SCOPES)
        super().__init__(setup)
        self.scope = scope
        self.sizes: dict[tuple[int, str], list[np.ndarray]] = defaultdict(list)
        centres = np.sqrt(_EDGES[:-1] * _EDGES[1:]).tolist()
        self.result = self.new_result(_VARIABLES, size=centres)

    def read_context(self, row: int, condition: str, block: QueryBlock) -> None:
        if self.scope == "all" or block.queries.start >= block.filler.stop:
            # NumPy is many times faster than torch at sorting on a CPU.
            self.sizes[row, condition].append(block[ACT].abs().cpu().numpy().ravel())

    def read_question(self, row: int, runs: Mapping[str, QueryBlock]) -> None:
        for condition in self.conditions:
            self.read_context(row, condition, runs[condition])

    def finish_layer(self, row: int, layer: int) -> None:
        median = None
        for condition in self.conditions:
            parts = self.sizes.pop((row, condition))
            sizes = parts[0] if len(parts) == 1 else np.concatenate(parts)
            sizes.sort()
            n = len(sizes)
            if median is None:
                median = sizes[(n - 1) // 2 : n // 2 + 1].mean(dtype=float)
            below = _count_below(sizes, np.append(median, _EDGES[1:-1]))
            values = {
                "near_zero": below[0] / n,
                "histogram": np.diff([0, *below[1:].tolist(), n]) / n,
            }
            values |= _moments(torch.from_numpy(sizes))
            self.record(self.result, row, layer, condition, values)

    def dataset(self) -> xr.Dataset:
        attrs = self.setup.attrs() | {"token_scope": self.scope}
        if not first_mlp_sees_attention(self.model.cfg):
            attrs["first_mlp"] = "sees its own token alone"
        return self.result.dataset(attrs)


MLP = Analysis(
    name="mlp",
    question=Question.COMPUTES,
    topic="MLP activations",
    variables=_VARIABLES,
    method_version=2,
    settings=Settings,
    requires={Part.MLP},
    measurement=Mlp,
)
