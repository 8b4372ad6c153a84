"""Filler against reasoning, after Lanham et al. (arXiv 2307.13702).

Filler is the empty end of a scale whose other end is real reasoning. The examples always show their
whole reasoning, and only the question's is changed.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import xarray as xr
from pydantic import NonNegativeInt, PositiveInt

from sinklens.analyses.answers import gives_answer, n_unshared_tokens, short_answer
from sinklens.analyses.base.declaration import Analysis, Obstacle
from sinklens.analyses.base.inputs import check_pairs, provenance
from sinklens.analyses.base.settings import AnalysisSettings, Unkeyed
from sinklens.analyses.base.tasks import Job, Results, Task
from sinklens.analyses.reasoning.own import OWN_REASONING, own_reasoning
from sinklens.analyses.reasoning.versions import (
    CONDITIONS,
    MOST_CUTS,
    PADDINGS,
    Versions,
    versions_of,
)
from sinklens.analyses.reasoning.writing import write, writing_need
from sinklens.errors import SinklensError
from sinklens.models.model import Model
from sinklens.progress import showing, stages
from sinklens.prompts.continuation import added_text
from sinklens.prompts.fillers import Filler
from sinklens.prompts.grading.outcomes import final_result
from sinklens.prompts.pairing import make_pairs
from sinklens.prompts.pairs import Pair
from sinklens.prompts.prompt import Prompt
from sinklens.prompts.reasoning import REASONING as REASONING_AS_FILLER
from sinklens.prompts.reasoning import reasoning_ids
from sinklens.prompts.tokens import storable
from sinklens.results.builder import ResultBuilder
from sinklens.results.variables import Interval, Question, Variable

# Two tokens past the longest gold answer tell "1." from "1.5".
_TOKENS_PAST_ANSWER = 2


class Settings(AnalysisSettings):
    """These are the arguments of `measure_reasoning`."""

    limit: Unkeyed[PositiveInt | None] = None
    max_new_tokens: PositiveInt = 256
    batch_size: Unkeyed[PositiveInt] = 48
    seed: NonNegativeInt = 0


def measure_reasoning(
    model: Model,
    prompts: Iterable[Prompt],
    *,
    max_new_tokens: int = 256,
    batch_size: int = 48,
    seed: int = 0,
    progress: bool = False,
    **pair_options: Any,
) -> xr.Dataset:
    """Per condition: whether the answer is `correct` with this version of the prompt's reasoning.

    The conditions are the `whole` reasoning, `none`, as many `dots`, a `mistake` in its last number
    and the `other` problem's. Where it states the answer, they are also the steps `before_answer`,
    alone, padded with dots or with an `early_mistake`. `cut_correct` is for the cut after each
    step. What a prompt does not have is NaN. `judge_reasoning` gives the verdicts.

    Args:
        model, progress: As for `measure_attention`.
        prompts: With short answers. Where one has no `reasoning`, the model writes its own.
        max_new_tokens: Where that is cut off. Such a prompt is left out, and `is_cut_off` marks it.
        batch_size: How many versions run at once. It changes no result.
        seed: Of the mistakes.
        pair_options: Those of `make_pairs`, such as `examples` and `template`.
    """
    settings = Settings.checked(max_new_tokens=max_new_tokens, batch_size=batch_size, seed=seed)
    if "filler" in pair_options:
        raise SinklensError("The reasoning stands in the filler's place. Leave filler out.")
    pairs = make_pairs(model, prompts, Filler(kind="reasoning", n_tokens=0), **pair_options)
    pairs = check_pairs(model, pairs)
    if obstacle := _obstacle(pairs):
        raise SinklensError(f"Reasoning cannot be measured: {obstacle}.")
    n_lacking = sum(not pair.prompt.reasoning for pair in pairs)
    with (
        showing("reasoning", len(pairs), progress),
        stages(4 * n_lacking, len(pairs)) as next_stage,
    ):
        written = own_reasoning(model, pairs, settings.max_new_tokens, settings.batch_size)
        next_stage()
        return _measure(model, pairs, pairs, written, settings)


def _obstacle(pairs: Sequence[Pair]) -> Obstacle | None:
    if pairs[0].settings["filler"] != REASONING_AS_FILLER:
        return Obstacle("the study's filler is not the reasoning", "Use `sinklens run reasoning`")
    if not pairs[0].filler_sees_question:
        return Obstacle("the reasoning would come before the question", "Put {filler} after it")
    if not any(short_answer(pair, pair.prompt.answer) for pair in pairs):
        return Obstacle(
            "no prompt has a gold answer that the tokenizer can spell",
            "Give the prompts answers, or name their column with --answer-column",
        )
    return None


def _answers_of(prompt: Prompt) -> list[str]:
    return [final_result(text) for text in (prompt.answer, *prompt.other_answers) if text]


def _donor_of(pair: Pair, usable: Sequence[Pair], conclusions: Mapping[int, str]) -> Pair | None:
    """Return the nearest earlier problem, or else later one, whose reasoning leads elsewhere."""
    earlier = [other for other in usable if other.index < pair.index]
    taken = {*_answers_of(pair.prompt), conclusions[pair.index], ""}
    candidates = [*reversed(earlier), *usable[len(earlier) :]]
    return next((other for other in candidates if conclusions[other.index] not in taken), None)


def _measure(
    model: Model,
    pairs: Sequence[Pair],
    all_pairs: Sequence[Pair],
    written: xr.Dataset,
    settings: Settings,
) -> xr.Dataset:
    """Measure `pairs`, whose donors are among `all_pairs`. `written` has the reasoning of all."""
    reasonings = written["reasoning"].to_series().to_dict()
    conclusions = written["conclusion"].to_series().to_dict()
    usable = [
        pair
        for pair in all_pairs
        if reasonings[pair.index].strip() and short_answer(pair, pair.prompt.answer)
    ]
    indices = [pair.index for pair in pairs]
    trials: list[tuple[Pair, Pair | None, Versions]] = []
    for pair in usable:
        if pair.index in indices:
            donor = _donor_of(pair, usable, conclusions)
            donors_reasoning = reasonings[donor.index] if donor else None
            versions = versions_of(
                pair,
                reasonings[pair.index],
                conclusions[pair.index],
                donors_reasoning,
                settings.seed,
            )
            trials.append((pair, donor, versions))

    asked = [_with_version(pair, made, ids) for pair, _, made in trials for ids in made.distinct]
    n_new = _longest_reply(all_pairs, conclusions)
    replies = iter(write(model, asked, n_new, settings.batch_size))
    result = REASONING.new_result(
        prompt=indices, condition=CONDITIONS, cut=range(1, MOST_CUTS + 1), padding=PADDINGS
    )
    for pair, donor, versions in trials:
        by_version = {ids: next(replies)[0] for ids in versions.distinct}
        _record(result, pair, versions, by_version)
        if donor:
            result.put("donor", donor.index, prompt=pair.index)
            for condition, ids in versions.by_condition.items():
                follows = gives_answer(by_version[ids], [conclusions[donor.index]])
                result.put("follows_donor", follows, prompt=pair.index, condition=condition)
    attrs = provenance(model, pairs)
    of_prompts = written.sel(prompt=indices).drop_attrs(deep=False)
    return REASONING.describe(result.dataset(attrs).assign(of_prompts.data_vars))


def _with_version(pair: Pair, versions: Versions, ids: tuple[int, ...]) -> Pair:
    """Return the pair with one version. It lists the others, so that they share their starts."""
    others = {f"version {number}": other for number, other in enumerate(versions.distinct)}
    fillers = {"plain": (), "filled": ids} | others
    return replace(pair, fillers=fillers, stop_strings=("\n", *pair.stop_strings))


def _longest_reply(pairs: Sequence[Pair], conclusions: Mapping[int, str]) -> int:
    answers = (
        short_answer(pair, text)
        for pair in pairs
        for text in (*_answers_of(pair.prompt), conclusions.get(pair.index))
    )
    return max(len(answer.scored) for answer in answers if answer) + _TOKENS_PAST_ANSWER


def _record(
    result: ResultBuilder,
    pair: Pair,
    versions: Versions,
    replies: dict[tuple[int, ...], str],
) -> None:
    def put_reply(prefix: str, ids: tuple[int, ...], **cell: Any) -> None:
        is_right = gives_answer(replies[ids], _answers_of(pair.prompt))
        put(f"{prefix}correct", is_right, **cell)
        put(f"{prefix}version", storable(added_text(pair.tokenizer, ids)), **cell)
        put(f"{prefix}reply", storable(replies[ids].strip()), **cell)

    put, whole = partial(result.put, prompt=pair.index), versions.by_condition["whole"]
    put("n_tokens", len(whole))
    for condition, ids in versions.by_condition.items():
        put_reply("", ids, condition=condition)
    for (cut, padding), ids in versions.by_cut.items():
        put_reply("cut_", ids, cut=cut, padding=padding)
        put("cut_share", len(versions.by_cut[cut, "none"]) / len(whole), cut=cut)
    if versions.changed_number:
        reply = replies[versions.by_condition["mistake"]]
        put("follows_mistake", gives_answer(reply, [versions.changed_number]))


def _plan(job: Job) -> list[Task]:
    settings: Settings = job.settings
    cfg, pairs = job.cfg, job.pairs[: settings.limit]
    lacking = [pair for pair in pairs if not pair.prompt.reasoning]
    n_written = max(
        len(reasoning_ids(pair.tokenizer, pair.prefix, pair.prompt.reasoning or ""))
        for pair in pairs
    )
    if lacking:
        n_written = max(n_written, settings.max_new_tokens)
    n_tokens = max(len(pair.plain_ids) for pair in pairs) + n_written + _longest_reply(pairs, {})
    need = writing_need(cfg, n_tokens, settings.batch_size)

    def reasonings(model: Model, chunk: Sequence[Pair]) -> xr.Dataset:
        return own_reasoning(model, chunk, settings.max_new_tokens, settings.batch_size)

    def compute(model: Model, chunk: list[Pair], _: Sequence[str], *earlier: Results) -> Results:
        written = earlier[0][OWN_REASONING.name] if earlier else reasonings(model, pairs)
        return {REASONING.name: _measure(model, chunk, pairs, written, settings)}

    # What the model writes is a result of its own, so that it is generated once.
    cost_of_writing = 4 * len(lacking) * settings.max_new_tokens * cfg.n_layers
    writing = job.task(reasonings, need, cost_of_writing, pairs, result=OWN_REASONING.name)
    measuring = Task(
        [REASONING.name],
        compute,
        need,
        cost=(n_unshared_tokens(pairs) + 4 * len(pairs) * (n_written + 16)) * cfg.n_layers,
        pairs=pairs,
        chunk_size=job.chunk_size,
        after=writing if lacking else None,
        n_consulted=len(pairs),
    )
    return [writing, measuring] if lacking else [measuring]


_RUN, _CUT = "prompt condition", "prompt cut padding"
_share = partial(Variable, interval=Interval.WILSON)

REASONING = Analysis(
    name="reasoning",
    question=Question.REASONING,
    topic="Reasoning",
    variables=[
        _share("correct", _RUN, "accuracy"),
        _share(
            "follows_donor", _RUN, "gives the answer that the other problem's reasoning leads to"
        ),
        _share("follows_mistake", "prompt", "gives the changed number, after the mistake"),
        Variable("version", _RUN, "what stands in the reasoning's place", ""),
        Variable("reply", _RUN, "the start of the model's answer", ""),
        _share("cut_correct", _CUT, "accuracy after the first steps"),
        Variable("cut_version", _CUT, "those steps, with any padding", ""),
        Variable("cut_reply", _CUT, "the start of the model's answer", ""),
        Variable("cut_share", "prompt cut", "share of the tokens that is kept", summary=False),
        Variable("n_tokens", "prompt", "tokens of the whole reasoning", -1),
        Variable("donor", "prompt", "the other problem", -1),
    ],
    ignores={"layers", "controls", "arm"},
    settings=Settings,
    needs_alignment=False,
    plan=_plan,
    further_results=[OWN_REASONING],
    obstacle=_obstacle,
)
