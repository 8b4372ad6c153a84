"""The next-token loss, under any conditions."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import xarray as xr
from jaxtyping import Float

from sinklens.analyses.base.conditions import Condition, Controls
from sinklens.analyses.base.declaration import Analysis
from sinklens.analyses.base.measurement import Measurement, Setup
from sinklens.analyses.base.measuring import measure_alone, run_under
from sinklens.engine.passes import Observer
from sinklens.models.model import Model
from sinklens.prompts.pairs import Pair
from sinklens.results.variables import Question, Variable


def measure_loss(
    model: Model, pairs: Iterable[Pair], controls: Controls = (), *, progress: bool = False
) -> xr.Dataset:
    """Per condition: `loss`, the mean in nats over every token of a window but the first.

    The perplexity is the exponential of its mean. Pairs with a filler get the loss of the tokens
    after it, which are the same in every condition.

    Args:
        model, progress: As for `measure_attention`.
        pairs: What `make_windows` or `make_pairs` gives.
        controls: Conditions, such as `hide_keys` and `keep_window` give.
    """
    return measure_alone(LOSS, Setup(model, pairs, None, controls), progress)


def losses_under(
    model: Model, pairs: Sequence[Pair], conditions: Sequence[Condition]
) -> Float[np.ndarray, "pair condition"]:
    """Return the same losses for a search, which runs many conditions and the plain one once."""
    observer = _LossTable()
    run_under(model, pairs, conditions, observer)
    return np.array([observer.rows[row] for row in range(len(pairs))])


class _LossTable(Observer):
    reads_loss = True

    def __init__(self) -> None:
        self.rows: dict[int, list[float]] = {}

    def read_loss(self, row: int, losses: Mapping[str, float]) -> None:
        self.rows[row] = [losses[name] for name in self.conditions]


class Loss(Measurement):
    reads_loss = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.layers = []
        self.result = self.new_result(LOSS.variables)

    def read_loss(self, row: int, losses: Mapping[str, float]) -> None:
        for condition in self.conditions:
            self.result.put(
                "loss", losses[condition], prompt=self.prompts[row], condition=condition
            )

    def dataset(self) -> xr.Dataset:
        return self.result.dataset(self.setup.attrs())


LOSS = Analysis(
    name="loss",
    question=Question.SINKS,
    topic="Loss",
    variables=[
        Variable(
            "loss",
            "prompt condition",
            "loss",
            compared="plain",
            caption="The mean negative log-probability of each token, given those before it.",
            units="nats",
        )
    ],
    method_version=2,
    ignores={"layers", "arm"},
    needs_same_prefix=False,
    measurement=Loss,
)
