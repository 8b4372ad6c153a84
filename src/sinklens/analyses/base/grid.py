"""A grid of fillers, places and lengths, in each cell of which the same prompts are asked."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any, NamedTuple

from pydantic import PositiveInt

from sinklens.analyses.base.inputs import Attributes, as_list, example_of, provenance
from sinklens.analyses.base.settings import AnalysisSettings, Unkeyed
from sinklens.errors import DoesNotFit, SinklensError
from sinklens.limits import DOSED_PROMPTS, DOSES, check_limit
from sinklens.models.model import Model
from sinklens.prompts.fillers import Filler, filler_named
from sinklens.prompts.pairing import make_pairs
from sinklens.prompts.pairs import Pair, check_aligned, check_answer_fits
from sinklens.prompts.prompt import Prompt
from sinklens.results.builder import ResultBuilder
from sinklens.results.variables import Variable

GRID_DIMS = "prompt filler place length"
_VARIED = ("filler", "filler_tokens", "filler_repeats", "other_filler", "place")


class Dose(NamedTuple):
    """One cell, by its labels in a result."""

    filler: str
    place: str
    length: int


@dataclass(frozen=True)
class Grid:
    cells: dict[Dose, list[Pair]]

    @property
    def first_cell(self) -> list[Pair]:
        return next(iter(self.cells.values()))

    @property
    def all_pairs(self) -> list[Pair]:
        return [pair for pairs in self.cells.values() for pair in pairs]

    def of_chunk(self, chunk: Sequence[Pair]) -> "Grid":
        """Return the same cells, with only the prompts of a study's chunk."""
        rows = [pair.index for pair in chunk]
        return Grid({dose: [pairs[row] for row in rows] for dose, pairs in self.cells.items()})

    def new_result(self, variables: Sequence[Variable]) -> ResultBuilder:
        """Return an empty result over the prompts and the grid's three axes."""
        axes = zip(Dose._fields, zip(*self.cells, strict=True), strict=True)
        labels = {axis: list(dict.fromkeys(values)) for axis, values in axes}
        return ResultBuilder(variables, prompt=[pair.index for pair in self.first_cell], **labels)

    def attrs(self, model: Model) -> Attributes:
        """Return the provenance that all of the cells share."""
        attrs = provenance(model, self.first_cell)
        if filled := [pairs[0] for dose, pairs in self.cells.items() if dose.length]:
            attrs |= example_of(filled[0])
        return {key: value for key, value in attrs.items() if key not in _VARIED}


def make_grid(
    model: Any,
    prompts: Iterable[Prompt | str] | None,
    lengths: Sequence[int],
    fillers: Sequence[Filler | str],
    places: Sequence[str],
    **pair_options: Any,
) -> Grid:
    n_doses = prod(len(as_list(axis)) for axis in (lengths, fillers, places))
    check_limit(DOSES, n_doses)
    read = [pair.prompt for pair in make_pairs(model, prompts, Filler(n_tokens=0), **pair_options)]
    check_limit(DOSED_PROMPTS, len(read) * n_doses)
    kinds = [
        filler if isinstance(filler, Filler) else filler_named(filler, seed=0)
        for filler in as_list(fillers)
    ]
    if any(filler.kind == "reasoning" for filler in kinds):
        raise DoesNotFit("Reasoning has one length. Name other fillers to try, such as ' .'.")
    cells = {}
    for filler, place, length in product(kinds, as_list(places), sorted(as_list(lengths))):
        dosed = replace(filler, n_tokens=length)
        pairs = make_pairs(model, read, dosed, place=place, **pair_options)
        cells[Dose(filler.name, str(pairs[0].settings["place"]), length)] = pairs
    if not cells:
        raise SinklensError("A sweep needs at least one length, one filler and one place.")
    grid = Grid(cells)
    for pair in grid.all_pairs:
        check_aligned([pair], same_prefix=False)
        check_answer_fits(model.cfg, pair)
    return grid


class GridSettings(AnalysisSettings):
    """The fillers default to the study's own."""

    limit: Unkeyed[PositiveInt | None] = None
    lengths: tuple[int, ...] = ()
    fillers: tuple[str, ...] = ()
    places: tuple[str, ...] = ()

    @property
    def n_doses(self) -> int:
        return prod(len(axis) or 1 for axis in (self.lengths, self.fillers, self.places))

    def check_size(self, n_prompts: int, n_conditions: int) -> None:
        check_limit(DOSED_PROMPTS, min(n_prompts, self.limit or n_prompts) * self.n_doses)

    def make_fillers(self, of_study: Filler) -> list[Filler]:
        return [filler_named(name, of_study.seed) for name in self.fillers] or [of_study]
