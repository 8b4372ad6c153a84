"""Does the filler help? Short answers, scored in one pass with no generation.

Greedy decoding gives an answer exactly if each of its tokens is the likeliest after those before
it, and the likeliest token after the last one ends it. One pass over prompt and answer shows both.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import xarray as xr
from pydantic import PositiveInt
from torch import Tensor

from sinklens.analyses.base.conditions import Controls, any_runs_whole, as_conditions, prepared
from sinklens.analyses.base.declaration import Analysis, DefaultPrompts, Obstacle
from sinklens.analyses.base.logits import answer_logprob
from sinklens.analyses.base.measurement import Setup
from sinklens.analyses.base.settings import AnalysisSettings, Unkeyed
from sinklens.analyses.base.tasks import Job, Task
from sinklens.engine.passes import Conditions, Observer, run_pass
from sinklens.engine.sizing import pass_need
from sinklens.errors import SinklensError, warn
from sinklens.models.model import Model
from sinklens.models.stop_tokens import stop_tokens
from sinklens.progress import showing
from sinklens.prompts.answers import BARE, Answer, encode_answer
from sinklens.prompts.continuation import added_text
from sinklens.prompts.grading.outcomes import final_result
from sinklens.prompts.pairs import Pair, check_answer_fits
from sinklens.prompts.problems import N_PROBLEMS, examples_and_problems
from sinklens.prompts.templates import DEFAULT_INSTRUCTION
from sinklens.prompts.tokens import storable, token_texts
from sinklens.results.variables import Interval, Question, Variable

_ENDS_ANSWER = re.compile(r"""(?![.,:]\d)[\s.,:;!?)\]}"'”’»。，、！？）]""")
_MAY_CONTINUE_NUMBER = (".", ",", ":")
# The examples are computed once for this many prompts.
_SHARING_EXAMPLES = 512

ADDITIONS = DefaultPrompts(
    lambda _: examples_and_problems("addition", N_PROBLEMS, difficulty=2, seed=0)[1],
    {
        "task": "addition",
        "difficulty": 2,
        "task_seed": 0,
        "examples": None,
        "shots": 5,
        "fill_examples": True,
        "template": "Question: {question}{filler}\nAnswer:",
        "place": "between",
        "assistant_opening": "",
        "instruction": "",
    },
)
"""What the analyses of short answers ask where a study has no prompts."""


def measure_answers(
    model: Model, pairs: Iterable[Pair], controls: Controls = (), *, progress: bool = False
) -> xr.Dataset:
    """Per condition: `correct`, and the gold answer's log-probability as `answer_logprob`.

    An answer is correct if greedy decoding would give exactly it straight after the prompt, and end
    it with white space, closing punctuation or a stop token. Any of a prompt's `other_answers`
    counts too. `first_token` is how the model's own answer starts.

    Args:
        model, progress: As for `measure_attention`.
        pairs: Of prompts that ask for the answer alone, as solved examples teach a model to give.
        controls: Names from `CONTROLS`, `Condition`s, and "blind", where the filler cannot see the
            question. A gain that survives "blind" is no work on the question.
    """
    setup = Setup(model, pairs, None, controls)
    check_short_answers(setup.pairs)
    with showing("answers", len(setup.pairs), progress):
        return _answers_under(setup)


def _answers_under(setup: Setup) -> xr.Dataset:
    model = setup.model
    scores = score_gold(model, setup.pairs, setup.changes)
    result = ANSWERS.new_result(prompt=setup.prompts, condition=list(setup.changes))
    for label, pair, by_condition in zip(setup.prompts, setup.pairs, scores, strict=True):
        result.put("question", storable(pair.prompt.question), prompt=label)
        result.put("answer", storable(pair.prompt.answer or ""), prompt=label)
        for condition, score in by_condition.items():
            cell = {"prompt": label, "condition": condition}
            result.put("correct", score.is_given, **cell)
            result.put("answer_logprob", score.logprob, **cell)
            result.put("first_token", token_texts(model.tokenizer, [score.first_token])[0], **cell)
    return ANSWERS.describe(result.dataset(setup.attrs()))


@dataclass(frozen=True)
class Score:
    """How a model takes to one answer after one prompt.

    Attributes:
        is_given: Whether greedy decoding gives the answer and ends it there.
        logprob: The log-probability of its tokens.
        first_token: The likeliest token in the place of the answer's first, past any space.
        next_token: The likeliest token after the answer.
    """

    is_given: bool
    logprob: float
    first_token: int
    next_token: int


def short_answer(pair: Pair, text: str | None) -> Answer | None:
    """Spell an answer as it follows this prompt, or return None if there is none to spell."""
    result = final_result(text or "")
    return encode_answer(pair.tokenizer, result, pair.space, BARE) if result else None


def gives_answer(reply: str, answers: Sequence[str]) -> bool:
    """Whether a generated text starts with one of these answers, and ends it there."""
    reply = reply.lstrip(" ")
    return any(
        reply == answer or (reply.startswith(answer) and _ENDS_ANSWER.match(reply, len(answer)))
        for answer in answers
    )


def short_answer_obstacle(pairs: Sequence[Pair]) -> Obstacle | None:
    """Say why these pairs have no answer that follows the prompt at once, or return None."""
    if not any(short_answer(pair, pair.prompt.answer) for pair in pairs):
        return Obstacle(
            "no prompt has a gold answer that the tokenizer can spell",
            "Give the prompts answers, or name their column with --answer-column",
        )
    if pairs[0].settings.get("thinking") == "open":
        return Obstacle(
            "the prompts leave the model's thinking open, so no answer follows them at once",
            "Switch it off, as with --chat-option enable_thinking=false, or give a --template",
        )
    if pairs[0].settings.get("examples") and any(p.answer and p.answer.lead_in for p in pairs):
        return Obstacle(
            "the examples show worked or boxed answers, where they must show the answer alone",
            "Give --examples with bare answers, or show none",
        )
    return None


def check_short_answers(pairs: Sequence[Pair]) -> None:
    if obstacle := short_answer_obstacle(pairs):
        raise SinklensError(f"Short answers cannot be scored: {obstacle}.")
    if pairs[0].settings.get("instruction") == DEFAULT_INSTRUCTION:
        warn(
            "The default instruction asks for a worked solution, but only an answer that comes at "
            "once is counted here. Give a template with solved examples, or another instruction."
        )


def score_gold(
    model: Model, pairs: Sequence[Pair], conditions: Conditions
) -> list[dict[str, Score]]:
    """Score each pair's gold answer in each condition. A pair with none gets no scores."""
    rows, trials = [], []
    for row, pair in enumerate(pairs):
        for text in (pair.prompt.answer, *pair.prompt.other_answers):
            if answer := short_answer(pair, text):
                rows.append(row)
                trials.append(replace(pair, answer=answer))
    scores: list[dict[str, Score]] = [{} for _ in pairs]
    for row, by_condition in zip(rows, score_answers(model, trials, conditions), strict=True):
        for condition, score in by_condition.items():
            gold = scores[row].setdefault(condition, score)
            scores[row][condition] = replace(gold, is_given=gold.is_given or score.is_given)
    return scores


def score_answers(
    model: Model, pairs: Sequence[Pair], conditions: Conditions
) -> list[dict[str, Score]]:
    """Score each pair's `answer`, whatever that has been set to, in each condition."""
    if not pairs:
        return []
    scores = _Scorer(model, pairs, conditions).scores
    # A full stop after 1 may be the start of 1.5, which only the token after it can tell.
    for condition, changes in conditions.items():
        unsettled = {}
        for row, pair in enumerate(pairs):
            score, tokens = scores[row][condition], pair.answer.scored if pair.answer else ()
            text = (
                added_text(model.tokenizer, [*tokens, score.next_token]) if score.is_given else ""
            )
            if text.endswith(_MAY_CONTINUE_NUMBER) and text[-2:-1].isdigit():
                unsettled[row] = replace(pair, answer=Answer((), (*tokens, score.next_token)))
        if unsettled:
            further = _Scorer(model, list(unsettled.values()), {condition: changes}).scores
            for row, by_condition in zip(unsettled, further, strict=True):
                if added_text(model.tokenizer, [by_condition[condition].next_token])[:1].isdigit():
                    scores[row][condition] = replace(scores[row][condition], is_given=False)
    return scores


class _Scorer(Observer):
    """Runs the pass over each prompt and its whole answer, and fills `scores`."""

    layers, reads_output = (), True

    def __init__(self, model: Model, pairs: Sequence[Pair], conditions: Conditions) -> None:
        self.conditions, self.pairs, self.tokenizer = list(conditions), pairs, model.tokenizer
        self.stop_tokens = stop_tokens(model)
        self.answers = [pair.answer for pair in pairs if pair.answer]
        self.scores: list[dict[str, Score]] = [{} for _ in pairs]
        # The last scored token is never read, so any token serves to ask for what comes next.
        with_next = [
            replace(pair, answer=Answer((), (*answer.scored, 0)))
            for pair, answer in zip(pairs, self.answers, strict=True)
        ]
        for pair in with_next:
            check_answer_fits(model.cfg, pair)
        run_pass(model, with_next, conditions, [self], _SHARING_EXAMPLES)

    def read_output(self, row: int, logits: Mapping[str, Tensor]) -> None:
        answer = self.answers[row]
        for condition, read in logits.items():
            *likeliest, next_token = read[1:].argmax(-1).tolist()
            is_spelled = tuple(likeliest) == answer.scored
            starts_with_space = likeliest[1:] and likeliest[0] == answer.scored[0]
            if starts_with_space and not added_text(self.tokenizer, likeliest[:1]).strip():
                del likeliest[0]
            self.scores[row][condition] = Score(
                is_given=is_spelled and self._ends_answer(self.pairs[row], next_token),
                logprob=float(answer_logprob(read[:-1], answer)),
                first_token=likeliest[0],
                next_token=next_token,
            )

    def _ends_answer(self, pair: Pair, token: int) -> bool:
        if token in self.stop_tokens:
            return True
        text = added_text(self.tokenizer, [token])
        starts_stop_string = text and any(stop.startswith(text) for stop in pair.stop_strings)
        return bool(_ENDS_ANSWER.match(text) or starts_stop_string)


class Settings(AnalysisSettings):
    limit: Unkeyed[PositiveInt | None] = None


def _plan(job: Job) -> list[Task]:
    pairs, controls = job.pairs[: job.settings.limit], list(job.controls)
    check_short_answers(pairs)
    if "controls" not in job.given and job.layout["join"] == "ids":
        # These two tell why a filler helps. The study's default ones were chosen for attention.
        usual = as_conditions(["position", "blind"])
        controls = [each for each in usual if not each.obstacle(job.checkpoint, pairs)]

    def compute(model: Model, chunk: list[Pair]) -> xr.Dataset:
        return _answers_under(Setup(model, chunk, None, controls))

    with_controls, n_conditions = prepared(job.checkpoint, pairs, controls), 2 + len(controls)
    runs_whole = any_runs_whole(controls)
    need = pass_need(job.cfg, with_controls, job.cfg.n_layers, n_conditions, True, runs_whole)
    cost = n_unshared_tokens(pairs) * n_conditions * job.cfg.n_layers
    decided_by = {"answers' controls": [control.name for control in controls]}
    return [job.task(compute, need, cost, pairs, decided_by=decided_by)]


def n_unshared_tokens(pairs: Sequence[Pair]) -> int:
    """Count the filled prompts' tokens from each question on, which is most of the work."""
    return sum(len(pair.filled_ids) - pair.asked_when_filled.start for pair in pairs)


ANSWERS = Analysis(
    name="answers",
    question=Question.HELPS,
    topic="Short answers",
    variables=[
        Variable(
            "correct",
            "prompt condition",
            "accuracy of short answers",
            interval=Interval.WILSON,
            compared="plain change",
        ),
        Variable(
            "answer_logprob",
            "prompt condition",
            "log-probability of the short answer",
            compared="change",
            units="nats",
        ),
        Variable("first_token", "prompt condition", "the first token of the model's answer", ""),
        Variable("question", "prompt", "the question", ""),
        Variable("answer", "prompt", "the gold answer", ""),
    ],
    ignores={"layers", "arm"},
    settings=Settings,
    needs_alignment=False,
    plan=_plan,
    default_prompts=ADDITIONS,
    obstacle=short_answer_obstacle,
)
