"""Trying a few prompts before a long run, to say at once if the task is too hard or too easy."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from tqdm.auto import tqdm

from sinklens.analyses.answers import score_gold, short_answer
from sinklens.engine.spans import Changes
from sinklens.models.model import Model
from sinklens.prompts.pairs import Pair
from sinklens.prompts.reasoning import reasoning_ids
from sinklens.study.computing import Chunks
from sinklens.study.planning.plan import Plan
from sinklens.study.settings.study import Study

_N_TRIED = 8
_SCORING_TASKS = ("reasoning", "answers", "protocol")


def try_a_few_prompts(plan: Plan, model: Model, missing: Chunks) -> None:
    """If short answers are left to score, say whether a few of them lie at a floor or a ceiling.

    This is no warning, which a run would store: all of its prompts may tell otherwise.
    """
    unfinished = {chunk["task"] for chunk in missing.values()}
    tasks = {task.name: task for task in plan.tasks if task.name in unfinished}
    name = next((name for name in _SCORING_TASKS if name in tasks), None)
    if name is None:
        return
    pairs = [pair for pair in tasks[name].pairs if short_answer(pair, pair.prompt.answer)]
    # Neighbours are often twins, and a file may be sorted by difficulty.
    pairs = pairs[:: max(len(pairs) // _N_TRIED, 1)][:_N_TRIED]
    try:
        advice = _advice(plan.study, model, pairs, is_reasoning=name == "reasoning")
    # The task meets the same error, and reports it without costing the other results.
    except Exception:
        return
    if advice:
        tqdm.write(
            f"{advice} So few prompts can mislead, so the run goes on. Ctrl-C loses nothing: "
            "the same command resumes it.",
            file=sys.stderr,
        )


def _advice(study: Study, model: Model, pairs: Sequence[Pair], is_reasoning: bool) -> str | None:
    conditions = {"plain": Changes(), "filled": Changes()}
    if is_reasoning and all(pair.prompt.reasoning for pair in pairs):
        pairs = [_with_whole_reasoning(pair) for pair in pairs]
    elif is_reasoning:
        # The model has yet to write it. To get none right without it is no floor.
        del conditions["filled"]
    scores = score_gold(model, pairs, conditions)
    if not scores:
        return None
    filler = "the reasoning" if is_reasoning else "the filler"
    has_own_prompts = study.prompts is not None
    if all(score["plain"].is_given for score in scores):
        harder = "harder prompts" if has_own_prompts else "a harder --task, a higher --difficulty"
        return (
            f"{study.model} got {len(pairs)} of {len(pairs)} trial prompts right without {filler}, "
            f"so no gain from it could show. Try {harder} or a smaller model."
        )
    is_any_right = any(score[name].is_given for score in scores for name in conditions)
    if "filled" in conditions and not is_any_right:
        easier = "easier prompts" if has_own_prompts else "an easier --task, a lower --difficulty"
        return (
            f"{study.model} got 0 of {len(pairs)} trial prompts right, with {filler} or without, "
            f"so the run may have nothing to explain. Try {easier}, more --shots or a larger model."
        )
    return None


def _with_whole_reasoning(pair: Pair) -> Pair:
    whole = reasoning_ids(pair.tokenizer, pair.prefix, pair.prompt.reasoning or "")
    return replace(pair, fillers={"plain": (), "filled": whole})
