"""Dose and response: the filler's effect over its length, its token and its place."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from string import ascii_uppercase
from typing import Any

import torch
import xarray as xr
from pydantic import NonNegativeInt
from torch import Tensor

from sinklens.analyses.base.declaration import Analysis
from sinklens.analyses.base.grid import GRID_DIMS, Grid, GridSettings, make_grid
from sinklens.analyses.base.logits import answer_logprob, kl_divergence, log_probabilities
from sinklens.analyses.base.measurement import Measurement, Setup
from sinklens.analyses.base.tasks import Job, Task
from sinklens.analyses.behaviour import Decoding, behaviour_under, check_generation
from sinklens.analyses.choices import judged, spellings
from sinklens.engine.loading import open_model
from sinklens.engine.passes import QueryBlock, run_pass
from sinklens.engine.sizing import CHUNK_SIZE, generation_need, longest, pass_need
from sinklens.errors import SinklensError, warn
from sinklens.limits import DOSES, NEW_TOKENS, check_limit
from sinklens.models.backend import PATTERN, Z
from sinklens.models.checkpoints.checkpoint import Checkpoint
from sinklens.models.config import patternless
from sinklens.models.hooked.streaming import release
from sinklens.models.model import Model
from sinklens.models.stop_tokens import stop_tokens
from sinklens.progress import showing, steps
from sinklens.prompts.fillers import Filler
from sinklens.prompts.pairs import Pair
from sinklens.prompts.prompt import Prompt
from sinklens.results.variables import Interval, Question, Variable

_RESPONSES = [
    Variable("kl", GRID_DIMS, "KL from the plain run at the last token, nats"),
    Variable("answer_logprob_change", GRID_DIMS, "change in the gold answer's log-probability"),
    Variable("filler_mass", GRID_DIMS, "attention on the filler, mean of all heads"),
    Variable("relative_norm", GRID_DIMS, "displacement at the last token, mean of all heads"),
]
_change_in_share = partial(Variable, dims=GRID_DIMS, interval=Interval.BONETT_PRICE)
_OF_GENERATIONS = _change_in_share("accuracy_change", title="change in accuracy")
_OF_CHOICES = [
    _change_in_share("correct_change", title="change in multiple-choice accuracy"),
    Variable("choice_mass_change", GRID_DIMS, "change in the letters' total probability"),
    Variable("letter", GRID_DIMS, "the letter chosen", ""),
]


def measure_sweep(
    model: Model,
    prompts: Iterable[Prompt | str] | None = None,
    *,
    lengths: Sequence[int] = (4, 16, 55, 128),
    fillers: Sequence[Filler | str] = (" /",),
    places: Sequence[str] = ("between",),
    max_new_tokens: int = 0,
    stop: str | Sequence[str] = (),
    progress: bool = False,
    **pair_options: Any,
) -> xr.Dataset:
    """The change from the plain run, which is computed once, for every filler, place and length.

    Every layer is measured. Prompts with choices also get `correct_change`, as `measure_choices`
    judges them.

    Args:
        model: What `load_model` gives.
        prompts: Texts or `Prompt`s. By default, the embedded problems.
        lengths: The fillers' lengths in tokens.
        fillers: Each a `Filler`, a text to repeat, or a kind such as "prose".
        places: As `make_pairs`'s `place`.
        max_new_tokens: Above 0, answers are also generated greedily, for `accuracy_change`.
        stop: As for `measure_behaviour`.
        progress: Whether to show a bar.
        pair_options: `make_pairs`'s, such as `template`, which then gives the place.
    """
    grid = make_grid(model, prompts, lengths, fillers, places, **pair_options)
    with showing("sweep", len(grid.first_cell), progress):
        return _sweep(model, grid, max_new_tokens, stop)


def _sweep(model: Model, grid: Grid, max_new_tokens: int, stop: str | Sequence[str]) -> xr.Dataset:
    decoding = Decoding(max_new_tokens, stop=stop) if max_new_tokens else None
    result = grid.new_result(_RESPONSES)
    if decoding:
        result.include(_OF_GENERATIONS)
    lettered = [pair for pair in grid.all_pairs if pair.prompt.choices]
    with_choices = bool(lettered)
    # What follows the prompt here is the gold answer, so a letter must be a single token.
    if any(len(ids) > 1 for pair in lettered for ids in spellings(pair)):
        with_choices = False
        warn(
            "This tokenizer spells a choice's letter as two tokens, so the sweep has no accuracy. "
            "End the template with a line break, or give measure_choices a Condition per length."
        )
    if with_choices:
        result.include(*_OF_CHOICES)
    for start in steps(range(0, len(grid.first_cell), CHUNK_SIZE)):
        rows = slice(start, start + CHUNK_SIZE)
        # With SentencePiece, the plain prompt lacks its first space where the filler comes first.
        plain_runs: dict[tuple[int, ...], _CellRun] = {}
        for dose, pairs in steps(grid.cells.items()):
            plain_ids = tuple(pairs[start].plain_ids)
            if plain_ids not in plain_runs:
                plain_runs[plain_ids] = _CellRun(Setup(model, pairs[rows]), "plain", decoding)
            plain = plain_runs[plain_ids]
            setup = Setup(model, pairs[rows])
            filled = _CellRun(setup, "filled", decoding) if setup.has_filler else plain
            for row, pair in enumerate(setup.pairs):
                for name, value in filled.change_from(plain, row, with_choices).items():
                    result.put(name, value, prompt=pair.index, **dose._asdict())
    attrs = grid.attrs(model)
    if decoding:
        attrs |= {"max_new_tokens": max_new_tokens} | decoding.stop_attrs(grid.all_pairs)
    return SWEEP.describe(result.dataset(attrs))


class _CellRun(Measurement):
    """One condition's run of some pairs. It keeps only what a comparison needs."""

    reads, reads_output = (PATTERN, Z), True

    def __init__(self, setup: Setup, condition: str, decoding: Decoding | None) -> None:
        super().__init__(setup)
        self.conditions = [condition]
        self.layers = [layer for layer in self.layers if layer not in patternless(self.model.cfg)]
        self.last_z: list[dict[int, Tensor]] = [{} for _ in self.pairs]
        self.logits: dict[int, Tensor] = {}
        self.logprobs: dict[int, Tensor] = {}
        run_pass(self.model, self.pairs, setup.changes, [self])
        self.accuracy = None
        if decoding:
            answers = behaviour_under(setup, [condition], decoding, CHUNK_SIZE)
            self.accuracy = answers["accuracy"].values[:, 0]

    def read_question(self, row: int, runs: Mapping[str, QueryBlock]) -> None:
        (run,) = runs.values()
        self.add(row, "filler_mass", run.filler_mass.mean(0).sum())
        self.last_z[row][run.layer] = run[Z][-1].cpu().clone()

    def read_output(self, row: int, logits: Mapping[str, Tensor]) -> None:
        (run_logits,) = logits.values()
        self.logits[row] = log_probabilities(run_logits[0])
        if answer := self.pairs[row].answer:
            self.logprobs[row] = answer_logprob(run_logits, answer)

    def change_from(self, plain: "_CellRun", row: int, with_choices: bool) -> dict[str, Any]:
        # Layer by layer, since heads can differ in size between layers.
        relative_norms = [
            (self.last_z[row][layer] - before).norm(dim=-1) / before.norm(dim=-1)
            for layer, before in plain.last_z[row].items()
        ]
        n_queries = len(self.layers) * len(self.pairs[row].question)
        values: dict[str, Any] = {
            "kl": kl_divergence(plain.logits[row], self.logits[row]).clamp(min=0),
            "filler_mass": self.sums[row]["filler_mass"] / n_queries,
            "relative_norm": torch.stack(relative_norms).nanmean(),
        }
        if row in self.logprobs:
            values["answer_logprob_change"] = self.logprobs[row] - plain.logprobs[row]
        if with_choices and (pair := self.pairs[row]).prompt.choices:
            both = [judged(pair, run.logits[row][None]) for run in (plain, self)]
            names = ["choice_mass"] if pair.prompt.correct is None else ["choice_mass", "correct"]
            values["letter"] = ascii_uppercase[both[1]["predicted"].argmax()]
            for name in names:
                values[f"{name}_change"] = both[1][name] - both[0][name]
        if self.accuracy is not None and plain.accuracy is not None:
            values["accuracy_change"] = self.accuracy[row] - plain.accuracy[row]
        return values


class Settings(GridSettings):
    """Fillers and places default to the study's own."""

    lengths: tuple[NonNegativeInt, ...] = (4, 16, 55, 128)
    revisions: tuple[str, ...] = ()
    max_new_tokens: NonNegativeInt = 0
    stop: tuple[str, ...] | str = ()

    def model_post_init(self, context: Any) -> None:
        check_limit(NEW_TOKENS, self.max_new_tokens)
        check_limit(DOSES, self.n_doses * (len(self.revisions) or 1))


def _plan(job: Job) -> list[Task]:
    settings: Settings = job.settings
    cfg, pairs, layout = job.cfg, job.pairs[: settings.limit], dict(job.layout)
    places = settings.places or [layout["place"]]
    del layout["place"]
    fillers = settings.make_fillers(job.filler)
    prompts = [pair.prompt for pair in pairs]
    grid = make_grid(job.checkpoint, prompts, settings.lengths, fillers, places, **layout)
    dosed = grid.all_pairs
    need = pass_need(cfg, dosed, cfg.n_layers, n_conditions=1, unembeds=True, whole=False)
    revisions, decided_by = _revisions(job), {}
    if settings.max_new_tokens:
        check_generation(cfg, dosed, settings.max_new_tokens)
        n_at_once = min(CHUNK_SIZE, job.chunk_size, len(pairs))
        need = generation_need(cfg, longest(dosed) + settings.max_new_tokens, n_at_once)
        need = replace(need, batch_setting="chunk_size")
        checkpoints = list(revisions.values()) or [job.checkpoint]
        decided_by["stop tokens"] = [sorted(stop_tokens(checkpoint)) for checkpoint in checkpoints]

    def compute(model: Model, chunk: list[Pair]) -> xr.Dataset:
        sweep = partial(
            _sweep,
            grid=grid.of_chunk(chunk),
            max_new_tokens=settings.max_new_tokens,
            stop=settings.stop,
        )
        if not revisions:
            return sweep(model)
        release(model)
        parts = []
        for name, checkpoint in steps(revisions.items()):
            revision = open_model(checkpoint, job.budget)
            parts.append(sweep(revision).expand_dims(revision=[name], axis=1))
            release(revision)
            del revision
        result = xr.concat(parts, "revision")
        for values in result.data_vars.values():
            values.attrs["dimensions"] = " ".join(map(str, values.dims))
        return result.assign_attrs(
            model=cfg.model_name,
            revision=job.checkpoint.version,
            swept_revisions=", ".join(checkpoint.version for checkpoint in revisions.values()),
        )

    n_tokens = sum(len(pair.plain_ids) + 3 * settings.max_new_tokens for pair in dosed)
    cost = n_tokens * cfg.n_layers * max(len(revisions), 1)
    task = job.task(compute, need, cost, pairs, decided_by=decided_by)
    return [replace(task, other_checkpoints=list(revisions.values()))]


def _revisions(job: Job) -> dict[str, Checkpoint]:
    if job.settings.revisions and job.has_server:
        raise SinklensError(
            "A server holds one model, so it cannot answer for the sweep's revisions. Run the "
            "sweep without behaviour.server, or one study for each revision that you serve."
        )
    revisions = {name: job.checkpoint_at(name) for name in job.settings.revisions}
    names_by_weights: dict[str, str] = {}
    for name, checkpoint in revisions.items():
        first = names_by_weights.setdefault(checkpoint.weights_digest(), name)
        if first != name:
            raise SinklensError(
                f"The revisions {first} and {name} hold the same weights, so one of them is not "
                "what its name says, and no number would differ. Leave one out of sweep.revisions."
            )
    return revisions


SWEEP = Analysis(
    name="sweep",
    question=Question.HELPS,
    topic="Sweep",
    variables=[*_RESPONSES, _OF_GENERATIONS, *_OF_CHOICES],
    method_version=2,
    ignores={"layers", "controls", "arm"},
    settings=Settings,
    needs_same_prefix=False,
    plan=_plan,
)
