"""The filler protocol of Brauer et al. (arXiv 2607.03502) and Pfau et al. (arXiv 2404.15758).

Short answers are scored with filler of several lengths and kinds after the question, and before it.
There it cannot see the question, so that is the negative control. All share one plain run.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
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
from sinklens.analyses.base.inputs import as_list, check_pairs, provenance
from sinklens.analyses.base.settings import AnalysisSettings, Unkeyed
from sinklens.analyses.base.tasks import Job, Task
from sinklens.analyses.sweep import Doses, make_doses
from sinklens.engine.runs import Changes
from sinklens.engine.sizing import pass_need
from sinklens.errors import SinklensError, check_choice
from sinklens.limits import DOSED_PROMPTS, DOSES, check_limit
from sinklens.models.model import Model
from sinklens.progress import showing, steps
from sinklens.prompts.fillers import Filler, UnknownFiller, filler_named
from sinklens.prompts.pairs import Pair
from sinklens.prompts.prompt import Prompt
from sinklens.results.variables import Interval, Question, Variable

PLACES = ("after", "before")
_LENGTHS = (4, 16, 64)
_DOSE, _SERIES = "prompt filler place length", "prompt filler place"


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
    slope over log2(1 + length), with the plain run as length 0, so its mean is the change in
    accuracy for each doubling of the filler.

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
    doses = _make_doses(model, prompts, lengths, fillers, places, pair_options)
    with showing("protocol", len(next(iter(doses.values()))), progress):
        return _score_doses(model, doses)


def _make_doses(
    model: Any,
    prompts: Iterable[Prompt],
    lengths: Sequence[int],
    fillers: Sequence[Filler | str],
    places: Sequence[str],
    pair_options: Mapping[str, Any],
) -> Doses:
    prompts = prompts if isinstance(prompts, Prompt | str) else list(prompts)
    # The plain run is always there, as length 0.
    lengths = [length for length in as_list(lengths) if length != 0]
    doses: Doses = {}
    for place in as_list(places) or [None]:
        check_choice("place", place, PLACES)
        options = _with_filler_at(place, pair_options)
        made = make_doses(model, prompts, lengths, fillers, [options.pop("place")], **options)
        doses |= {(filler, place, length): pairs for (filler, _, length), pairs in made.items()}
    check_short_answers(next(iter(doses.values())))
    return doses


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


def _score_doses(model: Model, doses: Doses) -> xr.Dataset:
    first = check_pairs(model, next(iter(doses.values())))
    fillers, places, lengths = (list(dict.fromkeys(labels)) for labels in zip(*doses, strict=True))
    result = PROTOCOL.new_result(
        prompt=[pair.index for pair in first], filler=fillers, place=places, length=lengths
    )
    plain_correct, plain_logprob = _scores(model, first, "plain")
    result.put("plain_correct", plain_correct)
    for (filler, place, length), pairs in steps(doses.items()):
        correct, logprob = _scores(model, pairs, "filled")
        cell = {"filler": filler, "place": place, "length": length}
        result.put("correct", correct, **cell)
        result.put("correct_change", correct - plain_correct, **cell)
        result.put("answer_logprob_change", logprob - plain_logprob, **cell)
    varied = ("filler", "filler_tokens", "filler_repeats", "other_filler", "place")
    attrs = {key: value for key, value in provenance(model, first).items() if key not in varied}
    scored = result.dataset(attrs)

    # The changes are 0 at length 0, which so adds to the spread of the lengths and to nothing else.
    doublings = np.log2(1 + np.array([0, *lengths]))
    centred = doublings - doublings.mean()
    slope_weights = centred[1:] / (centred**2).sum()
    for name in ("correct", "answer_logprob"):
        scored[f"{name}_trend"].values[:] = scored[f"{name}_change"].values @ slope_weights
    return PROTOCOL.describe(scored)


def _scores(
    model: Model, pairs: Sequence[Pair], condition: str
) -> Float[np.ndarray, "correct_and_logprob prompt"]:
    scores = [each.get(condition) for each in score_gold(model, pairs, {condition: Changes()})]
    return np.array([(x.is_given, x.logprob) if x else (np.nan, np.nan) for x in scores], float).T


class Settings(AnalysisSettings):
    """The fillers default to the study's own."""

    limit: Unkeyed[PositiveInt | None] = None
    lengths: tuple[PositiveInt, ...] = _LENGTHS
    fillers: tuple[str, ...] = ()
    places: tuple[str, ...] = PLACES

    @property
    def n_doses(self) -> int:
        return prod(len(axis) or 1 for axis in (self.lengths, self.fillers, self.places))

    def model_post_init(self, context: Any) -> None:
        check_limit(DOSES, self.n_doses)
        if not self.lengths:
            raise SinklensError("protocol.lengths needs at least one length.")

    def check_size(self, n_prompts: int, n_conditions: int) -> None:
        check_limit(DOSED_PROMPTS, min(n_prompts, self.limit or n_prompts) * self.n_doses)


def _plan(job: Job) -> list[Task]:
    settings: Settings = job.settings
    pairs = job.pairs[: settings.limit]
    fillers = [filler_named(name, job.filler.seed) for name in settings.fillers] or [job.filler]
    prompts = [pair.prompt for pair in pairs]
    try:
        doses = _make_doses(
            job.checkpoint, prompts, settings.lengths, fillers, settings.places, job.layout
        )
    except UnknownFiller as error:
        raise SinklensError(
            f"{error} The protocol has its own list: --set 'protocol.fillers=[\" .\"]'."
        ) from error

    def compute(model: Model, chunk: list[Pair]) -> xr.Dataset:
        of_chunk = {dose: [every[pair.index] for pair in chunk] for dose, every in doses.items()}
        return _score_doses(model, of_chunk)

    dosed = [pair for dose_pairs in doses.values() for pair in dose_pairs]
    need = pass_need(job.cfg, dosed, job.cfg.n_layers, n_conditions=1, unembeds=True, whole=False)
    return [job.task(compute, need, n_unshared_tokens(dosed) * job.cfg.n_layers, pairs)]


PROTOCOL = Analysis(
    name="protocol",
    question=Question.HELPS,
    topic="Short answers",
    variables=[
        Variable("plain_correct", "prompt", "accuracy with no filler", interval=Interval.WILSON),
        Variable("correct", _DOSE, "accuracy", interval=Interval.WILSON),
        Variable("correct_change", _DOSE, "change in accuracy", interval=Interval.BONETT_PRICE),
        Variable("answer_logprob_change", _DOSE, "change in the answer's log-probability"),
        Variable("correct_trend", _SERIES, "change in accuracy per doubling of the filler"),
        Variable("answer_logprob_trend", _SERIES, "change in log-probability per doubling"),
    ],
    ignores={"layers", "controls", "arm"},
    settings=Settings,
    needs_same_prefix=False,
    plan=_plan,
    default_prompts=ADDITIONS,
    obstacle=short_answer_obstacle,
)
