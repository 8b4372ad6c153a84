"""Multiple choice in one forward pass: which letter is the likeliest next token."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from string import ascii_uppercase as LETTERS
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from sinklens.analyses.base.conditions import (
    Controls,
    any_runs_whole,
    as_conditions,
    noise_conditions,
    prepared,
)
from sinklens.analyses.base.declaration import Analysis, DefaultPrompts, Obstacle
from sinklens.analyses.base.inputs import check_pairs, prompt_labels
from sinklens.analyses.base.interventions.arm import Arm
from sinklens.analyses.base.logits import log_probabilities
from sinklens.analyses.base.measurement import Measurement, Setup
from sinklens.analyses.base.settings import AnalysisSettings, Unkeyed
from sinklens.analyses.base.tasks import Job, Task
from sinklens.engine.passes import run_pass
from sinklens.engine.sizing import pass_need
from sinklens.errors import SinklensError, SinklensWarning, warn
from sinklens.models.model import Model
from sinklens.progress import showing
from sinklens.prompts.answers import Answer, letter_ids
from sinklens.prompts.pairs import Pair, lack_filler
from sinklens.prompts.reading.prompts import CHOICES_TEMPLATE, DEFAULT_CHOICES, read_prompts
from sinklens.prompts.templates import DEFAULT_INSTRUCTION
from sinklens.prompts.tokens import storable
from sinklens.results.builder import ResultBuilder
from sinklens.results.notes import unrotated_note
from sinklens.results.variables import Interval, Question, Variable

_PROMPT = "prompt condition"
_PER_ORDER = [
    Variable(
        "correct",
        _PROMPT,
        "share of right answers",
        interval=Interval.WILSON,
        compared="plain filled change",
    ),
    Variable(
        "correct_freely",
        _PROMPT,
        "share whose likeliest token of all is the right letter",
        interval=Interval.WILSON,
    ),
    Variable("choice_mass", _PROMPT, "total probability of the letters", compared="change"),
    Variable("right_probability", _PROMPT, "the right letter's share of that probability"),
    Variable(
        "predicted", f"{_PROMPT} choice", "share of the predictions", interval=Interval.WILSON
    ),
    Variable("choice_logprob", f"{_PROMPT} choice", "log-probability of the letter"),
]
"""These are measured for each order of the choices, and stored as means over the orders."""
_OTHER_VARIABLES = [
    Variable("correct_by_order", f"{_PROMPT} order", "share of right answers", summary=False),
    Variable("unrotated", "prompt", "whether the choices kept their order", summary=False),
    Variable("question", "prompt", "question", ""),
    Variable("answer", "prompt", "the right letter", ""),
]
_NAMES_OTHERS = re.compile(
    r"\b[A-H]\)?(,|,? (and|or|nor|&)) \(?[A-H]\b"
    r"|(?i:\(?\b[a-h]\) (and|or|nor|&) \(?[a-h]\))"
    r"|(?i:\b(both|neither|either) [a-h] (and|or|nor|&) [a-h]\b)"
    r"|(?i:\b(the|all|none|both) (above|below)\b)"
)
_ASKS_FOR_A_LETTER = "Answer with the letter of the right choice."
_NEED_AN_ANSWER = ("correct", "correct_freely", "right_probability")


def measure_choices(
    model: Model,
    pairs: Iterable[Pair],
    controls: Controls = (),
    *,
    arm: Arm | bool | None = None,
    rotate: bool = False,
    noise_seeds: int = 0,
    progress: bool = False,
) -> xr.Dataset:
    """Per condition: whether the right letter is the likeliest of the letters, as `correct`.

    `choice_logprob` is each letter's log-probability at the last prompt token, and `choice_mass`
    their total probability: filler can change the format and not the answer. `predicted` is 1 for
    the letter chosen, so its mean is that letter's share. See `compare_accuracy` for the changes.

    Args:
        model, controls, progress: As for `measure_attention`.
        pairs: Of prompts with choices, whose end asks for a letter, as "Answer:" does. Pairs that
            ask for a worked solution, as they do by default, are written again to ask for one.
        arm: True or an `Arm`, to run ARM as a further condition.
        rotate: Whether to ask each question once with every choice in first place, so that a
            liking for one letter is not taken for skill. All but `choice_logprob` are then means
            over the orders. A question with a choice such as "both A and B" keeps its order.
        noise_seeds: How many random fillers to add as conditions, for a noise floor: 0, or from 2.
    """
    pairs = asking_for_letters(check_pairs(model, pairs))
    check_choices(pairs)
    if rotate and (fixed := [pair for pair in pairs if _names_other_choices(pair)]):
        warn(unrotated_note(len(fixed)))
    if noise_seeds and not lack_filler(pairs) and pairs[0].settings.get("join") == "text":
        raise SinklensError(
            'Random filler is ids, which join="text" has no place for. Set noise_seeds to 0.'
        )
    orders = [(row, turn) for row, p in enumerate(pairs) for turn in range(_n_orders(p, rotate))]
    asked = [_for_letters(each) for pair in pairs for each in _rotations(pair, rotate)]
    setup = Setup(
        model, asked, None, [*as_conditions(controls), *noise_conditions(noise_seeds)], arm
    )
    reader, labels = _Letters(setup), prompt_labels(pairs)
    with showing("choices", len(pairs), progress):
        run_pass(model, setup.pairs, setup.changes, [reader])

    n_letters = max(len(pair.prompt.choices) for pair in pairs)
    result = ResultBuilder(
        [replace(each, dims=each.dims.replace(_PROMPT, f"{_PROMPT} order")) for each in _PER_ORDER],
        prompt=labels,
        condition=reader.conditions,
        order=range(n_letters if rotate else 1),
        choice=LETTERS[:n_letters],
    ).ragged("choice")
    for (row, turn), pair, by_condition in zip(orders, asked, reader.read, strict=True):
        for name, values in by_condition.items():
            for variable, value in values.items():
                if pair.prompt.correct is not None or variable not in _NEED_AN_ANSWER:
                    result.put(variable, value, prompt=labels[row], condition=name, order=turn)
    attrs = setup.attrs() | {"rotated": "yes" if rotate else "no"}
    return CHOICES.describe(_over_orders(result.dataset(attrs), pairs, rotate))


def check_choices(pairs: Sequence[Pair]) -> None:
    for pair in pairs:
        if not pair.prompt.choices:
            raise SinklensError(
                f"The prompt in {pair.label} has no choices. Give every prompt some: `sinklens "
                "prompts FILE` shows what is read, and --choices-column names their column."
            )
        if pair.settings.get("thinking") == "open":
            raise SinklensError(
                "These prompts let the model think first, so its next token is no choice's letter. "
                "Close the thinking, which is the default, or generate with the analysis behaviour."
            )
        spellings(pair)


def asking_for_letters(pairs: list[Pair]) -> list[Pair]:
    """Write pairs again that have the default instruction, which asks for a worked solution."""
    settings = pairs[0].settings
    if settings.get("instruction") != DEFAULT_INSTRUCTION or not pairs[0].prompt.choices:
        return pairs
    is_laid_out = {"template", "assistant_opening", "chat_options"} & settings.keys()
    if is_laid_out or settings["place"] != "between":
        changes, how = {"instruction": _ASKS_FOR_A_LETTER}, "instruction"
    else:
        changes, how = {"template": CHOICES_TEMPLATE}, "template"
    warn(f"Choices are scored on one letter, so they are asked with the {how} {changes[how]!r}.")
    with warnings.catch_warnings(action="ignore", category=SinklensWarning):
        return [
            replace(pair.remake([pair.prompt], **changes)[0], index=pair.index) for pair in pairs
        ]


def spellings(pair: Pair) -> list[tuple[int, ...]]:
    return letter_ids(pair.tokenizer, pair.space, len(pair.prompt.choices))


def _for_letters(pair: Pair) -> Pair:
    """The pair, going on past its prompt only where a letter starts with a token for its space."""
    longest = max(spellings(pair), key=len)
    return replace(pair, answer=Answer((), longest) if len(longest) > 1 else None)


def judged(pair: Pair, logits: Float[Tensor, "read vocab"]) -> dict[str, Any]:
    """From the logits at a prompt's last token, and after any such space.

    With no gold answer, the first choice stands in.
    """
    logprobs, right = log_probabilities(logits).cpu().numpy(), pair.prompt.correct or 0
    letters, likeliest = spellings(pair), tuple(logprobs[[0, -1]].argmax(-1))
    of_letters = np.array([logprobs[[0, -1][: len(ids)], ids].sum() for ids in letters])
    total, is_free = (
        np.logaddexp.reduce(of_letters),
        likeliest[: len(letters[right])] == letters[right],
    )
    # Letters that tie, as in half precision, share the prediction.
    predicted = (of_letters == of_letters.max()) / (of_letters == of_letters.max()).sum()
    return {
        "choice_logprob": of_letters,
        "predicted": predicted,
        "choice_mass": np.exp(total),
        "correct": predicted[right],
        "correct_freely": predicted[right] * is_free,
        "right_probability": np.exp(of_letters[right] - total),
    }


class _Letters(Measurement):
    reads_output = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.layers = []
        self.read: list[dict[str, dict[str, Any]]] = [{} for _ in self.pairs]

    def read_output(self, row: int, logits: Mapping[str, Tensor]) -> None:
        self.read[row] = {name: judged(self.pairs[row], logits[name]) for name in self.conditions}


def _n_orders(pair: Pair, rotate: bool) -> int:
    return len(pair.prompt.choices) if rotate and not _names_other_choices(pair) else 1


def _names_other_choices(pair: Pair) -> bool:
    return any(_NAMES_OTHERS.search(text) for text in pair.prompt.choices)


def _rotations(pair: Pair, rotate: bool) -> list[Pair]:
    prompt, choices = pair.prompt, list(pair.prompt.choices)
    turned = [
        replace(
            prompt,
            choices=choices[turn:] + choices[:turn],
            correct=None if prompt.correct is None else (prompt.correct - turn) % len(choices),
            answer=None,
        )
        for turn in range(1, _n_orders(pair, rotate))
    ]
    # Any warning was given when the pair itself was made.
    with warnings.catch_warnings(action="ignore", category=SinklensWarning):
        return [pair, *(pair.remake(turned) if turned else ())]


def _over_orders(by_order: xr.Dataset, pairs: Sequence[Pair], rotate: bool) -> xr.Dataset:
    result = by_order.mean("order")
    result["choice_logprob"] = by_order["choice_logprob"].isel(order=0, drop=True)
    # A letter that a question lacks is one that was not predicted, so that the shares sum to 1.
    result["predicted"] = result["predicted"].fillna(0)
    if rotate:
        result["correct_by_order"] = by_order["correct"]
        result["unrotated"] = ("prompt", [float(_names_other_choices(pair)) for pair in pairs])
    texts = [storable(f"{p.prompt.question}\n{p.prompt.lettered_choices}".strip()) for p in pairs]
    result["question"] = ("prompt", np.array(texts, object))
    result["answer"] = ("prompt", np.array([pair.prompt.answer or "" for pair in pairs], object))
    return result.drop_attrs().assign_attrs(by_order.attrs)


class Settings(AnalysisSettings):
    limit: Unkeyed[PositiveInt | None] = None
    rotate: bool = False
    noise_seeds: NonNegativeInt = 2


def _lacking_choices(pairs: Sequence[Pair]) -> Obstacle | None:
    for pair in pairs:
        if not pair.prompt.choices:
            return Obstacle(
                f"the prompt in {pair.label} has no choices",
                "Give every prompt choices, or name their column with --choices-column; "
                "`sinklens prompts FILE` shows what is read",
            )
    return None


def _plan(job: Job) -> list[Task]:
    settings: Settings = job.settings
    pairs, n_seeds = asking_for_letters(job.pairs[: settings.limit]), settings.noise_seeds
    check_choices(pairs)
    # Random filler is spliced in as ids, which joined text has no place for.
    if n_seeds and not lack_filler(pairs) and job.layout["join"] == "text":
        warn('With join="text", the noise floor comes from the other filler, not from random ones.')
        n_seeds = 0

    def compute(model: Model, chunk: list[Pair]) -> xr.Dataset:
        return measure_choices(
            model, chunk, job.controls, arm=job.arm, rotate=settings.rotate, noise_seeds=n_seeds
        )

    controls = [*job.controls, *noise_conditions(n_seeds)]
    with_controls = prepared(job.checkpoint, pairs, controls)
    runs_whole = job.arm is not None or any_runs_whole(controls)
    need = pass_need(job.cfg, with_controls, job.cfg.n_layers, 3 + len(controls), True, runs_whole)
    n_tokens = sum(len(p.plain_ids) + sum(map(len, p.fillers.values())) for p in with_controls)
    n_orders = len(pairs[0].prompt.choices) if settings.rotate else 1
    return [job.task(compute, need, n_tokens * n_orders * job.cfg.n_layers, pairs)]


CHOICES = Analysis(
    name="choices",
    question=Question.HELPS,
    topic="Multiple choice",
    variables=[*_PER_ORDER, *_OTHER_VARIABLES],
    method_version=2,
    ignores={"layers"},
    settings=Settings,
    needs_alignment=False,
    plan=_plan,
    default_prompts=DefaultPrompts(
        lambda _: read_prompts(DEFAULT_CHOICES),
        {
            "template": CHOICES_TEMPLATE,
            "place": "between",
            "assistant_opening": "",
            "instruction": "",
        },
    ),
    obstacle=_lacking_choices,
)
