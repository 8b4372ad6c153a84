"""The filler protocol of Brauer et al. (arXiv 2607.03502) and Pfau et al. (arXiv 2404.15758).

Short answers are scored with filler of several lengths and kinds after the question, and before it.
There it cannot see the question, so that is the negative control. All share one plain run.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from pydantic import PositiveInt

from sinklens.analyses.answers import (
    ADDITIONS,
    check_short_answers,
    n_unshared_tokens,
    score_gold,
    short_answer_obstacle,
)
from sinklens.analyses.base.declaration import Analysis
from sinklens.analyses.base.grid import GRID_DIMS, Dose, Grid, GridSettings, make_grid
from sinklens.analyses.base.inputs import as_list, check_pairs
from sinklens.analyses.base.tasks import Job, Task
from sinklens.engine.sizing import pass_need
from sinklens.engine.spans import Changes
from sinklens.errors import SinklensError, check_choice
from sinklens.limits import DOSES, check_limit
from sinklens.models.model import Model
from sinklens.progress import showing, steps
from sinklens.prompts.fillers import Filler, UnknownFiller
from sinklens.prompts.pairs import Pair
from sinklens.prompts.prompt import Prompt
from sinklens.results.trends import with_trends
from sinklens.results.variables import Interval, Question, Variable

PLACES = ("after", "before")
_LENGTHS = (4, 16, 64)
_SERIES = "prompt filler place"


def measure_protocol(
    model: Model,
    prompts: Iterable[Prompt],
    *,
    lengths: Sequence[int] = _LENGTHS,
    fillers: Sequence[Filler | str] = (" .",),
    places: Sequence[str] = PLACES,
    progress: bool = False,
    **pair_options: Any,
) -> xr.Dataset:
    """Score short answers, as `measure_answers` does, for every filler, place and length.

    `correct_change` is each cell's change from `plain_correct`. `correct_trend` is each prompt's
    slope over log2(length), so its mean is the change in accuracy for each doubling of the filler.
    It leaves out the step from no filler to some, and so is NaN where there is only one length.

    Args:
        model, progress: As for `measure_attention`.
        prompts: `Prompt`s with short answers, such as `make_problems` gives.
        lengths: The fillers' lengths in tokens.
        fillers: Each a `Filler`, a text to repeat, or a kind such as "count".
        places: "after" the question, just "before" it, or both. A template's `{filler}` is moved
            for the place that it is not in.
        pair_options: `make_pairs`'s, such as `examples` and `template`. With examples,
            `fill_examples` is on unless you turn it off.
    """
    if pair_options.get("examples") is not None:
        pair_options["examples"] = list(pair_options["examples"])
        pair_options.setdefault("fill_examples", bool(pair_options["examples"]))
    grid = _make_grid(model, prompts, lengths, fillers, places, pair_options)
    with showing("protocol", len(grid.first_cell), progress):
        return _score_grid(model, grid)


def _make_grid(
    model: Any,
    prompts: Iterable[Prompt],
    lengths: Sequence[int],
    fillers: Sequence[Filler | str],
    places: Sequence[str],
    pair_options: Mapping[str, Any],
) -> Grid:
    prompts = prompts if isinstance(prompts, Prompt | str) else list(prompts)
    # The plain run is always there, as length 0.
    lengths = [length for length in as_list(lengths) if length != 0]
    cells: dict[Dose, list[Pair]] = {}
    for place in as_list(places) or [None]:
        check_choice("place", place, PLACES)
        options = _with_filler_at(place, pair_options)
        made = make_grid(model, prompts, lengths, fillers, [options.pop("place")], **options)
        cells |= {dose._replace(place=place): pairs for dose, pairs in made.cells.items()}
    grid = Grid(cells)
    check_short_answers(grid.first_cell)
    return grid


def _with_filler_at(place: str, pair_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of `make_pairs` that put the filler after the question, or before it."""
    options = dict(pair_options) | {"place": "between"}
    template, opening = options.get("template"), options.get("assistant_opening") or ""
    before_question, _, after_question = (template or "").rpartition("{question}")
    if "{filler}" in (after_question + opening if place == "after" else before_question):
        return options
    options["assistant_opening"] = opening.replace("{filler}", "")
    if template is None:
        return options | {"place": "after" if place == "after" else "between"}
    template = template.replace("{filler}", "")
    if place == "after":
        last = "{choices}" if "{choices}" in after_question else "{question}"
        return options | {"template": template.replace(last, last + "{filler}")}
    # The space before the question stays with it, as part of its first token.
    start = " {question}" if " {question}" in template else "{question}"
    return options | {"template": template.replace(start, "{filler}" + start)}


def _score_grid(model: Model, grid: Grid) -> xr.Dataset:
    first = check_pairs(model, grid.first_cell)
    result = grid.new_result(PROTOCOL.variables)
    plain_correct, plain_logprob = _scores(model, first, "plain")
    result.put("plain_correct", plain_correct)
    for dose, pairs in steps(grid.cells.items()):
        correct, logprob = _scores(model, pairs, "filled")
        cell = dose._asdict()
        result.put("correct", correct, **cell)
        result.put("correct_change", correct - plain_correct, **cell)
        result.put("answer_logprob_change", logprob - plain_logprob, **cell)
    return PROTOCOL.describe(with_trends(result.dataset(grid.attrs(model))))


def _scores(
    model: Model, pairs: Sequence[Pair], condition: str
) -> Float[np.ndarray, "correct_and_logprob prompt"]:
    scored = score_gold(model, pairs, {condition: Changes()})
    scores = [by_condition.get(condition) for by_condition in scored]
    rows = [(score.is_given, score.logprob) if score else (np.nan, np.nan) for score in scores]
    return np.array(rows, float).T


class Settings(GridSettings):
    """The fillers default to the study's own."""

    lengths: tuple[PositiveInt, ...] = _LENGTHS
    places: tuple[str, ...] = PLACES

    def model_post_init(self, context: Any) -> None:
        check_limit(DOSES, self.n_doses)
        if not self.lengths:
            raise SinklensError("protocol.lengths needs at least one length.")


def _plan(job: Job) -> list[Task]:
    settings: Settings = job.settings
    pairs = job.pairs[: settings.limit]
    fillers = settings.make_fillers(job.filler)
    prompts = [pair.prompt for pair in pairs]
    try:
        grid = _make_grid(
            job.checkpoint, prompts, settings.lengths, fillers, settings.places, job.layout
        )
    except UnknownFiller as error:
        raise SinklensError(
            f"{error} The protocol has its own list: --set 'protocol.fillers=[\" .\"]'."
        ) from error

    def compute(model: Model, chunk: list[Pair]) -> xr.Dataset:
        return _score_grid(model, grid.of_chunk(chunk))

    dosed = grid.all_pairs
    need = pass_need(job.cfg, dosed, job.cfg.n_layers, n_conditions=1, unembeds=True, whole=False)
    return [job.task(compute, need, n_unshared_tokens(dosed) * job.cfg.n_layers, pairs)]


PROTOCOL = Analysis(
    name="protocol",
    question=Question.HELPS,
    topic="Short answers",
    variables=[
        Variable("plain_correct", "prompt", "accuracy with no filler", interval=Interval.WILSON),
        Variable("correct", GRID_DIMS, "accuracy", interval=Interval.WILSON),
        Variable("correct_change", GRID_DIMS, "change in accuracy", interval=Interval.BONETT_PRICE),
        Variable("answer_logprob_change", GRID_DIMS, "change in the answer's log-probability"),
        Variable("correct_trend", _SERIES, "change in accuracy per doubling of the filler"),
        Variable("answer_logprob_trend", _SERIES, "change in log-probability per doubling"),
    ],
    method_version=2,
    ignores={"layers", "controls", "arm"},
    settings=Settings,
    needs_same_prefix=False,
    plan=_plan,
    default_prompts=ADDITIONS,
    obstacle=short_answer_obstacle,
)
