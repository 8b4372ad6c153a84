"""Moving heads' activations between the plain and the filled run, at the question's tokens."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from sinklens.analyses.base.inputs import Attributes
from sinklens.analyses.patching.experiment import Runs
from sinklens.engine.passes import without
from sinklens.engine.patches import Replacement
from sinklens.errors import check_choice

SITES = ("z", "pattern")
DIRECTIONS = ("plain_to_filled", "filled_to_plain")


@dataclass(frozen=True)
class Alignment:
    site: str
    direction: str

    def __post_init__(self) -> None:
        check_choice("site", self.site, SITES)
        check_choice("direction", self.direction, DIRECTIONS)

    @property
    def source(self) -> str:
        return self.direction.split("_to_")[0]

    @property
    def destination(self) -> str:
        return self.direction.split("_to_")[1]

    @property
    def attrs(self) -> Attributes:
        names = {"site": self.site, "source": self.source, "destination": self.destination}
        return {**names, "token_scope": "question"}

    def positions(self, runs: Runs) -> slice:
        """The destination's tokens after the filler."""
        return slice(len(runs.pair.context(self.destination)), len(runs.destination.ids))

    def values(self, runs: Runs, layer: int, point: str | None = None) -> Float[Tensor, "pos ..."]:
        """The source's activation on those tokens, in the destination's shape."""
        point = point or self.site
        values = runs.source.get(layer, point)[len(runs.pair.context(self.source)) :]
        if point != "pattern":
            return values
        filler = runs.pair.filler_slice("filled")
        if self.source == "filled":
            # Not renormalised: the rows keep the filler's scaling, but cannot carry its values.
            return without(values, filler, -1)
        before, after = values.tensor_split([filler.start], -1)
        nothing = values.new_zeros(*values.shape[:2], filler.stop - filler.start)
        return torch.cat([before, nothing, after], -1)

    def edits(self, runs: Runs, heads: Iterable[tuple[int, int]]) -> list[Replacement]:
        heads = list(heads)
        values = {layer: self.values(runs, layer) for layer in {layer for layer, _ in heads}}
        positions = self.positions(runs)
        return [
            Replacement(layer, self.site, positions, values[layer], head) for layer, head in heads
        ]
