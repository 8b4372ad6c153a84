"""Whether filler changes what the model answers."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from math import comb
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np
import xarray as xr
from pydantic import NonNegativeInt, PositiveInt

from sinklens.analyses.base.conditions import Condition, Controls, noise_conditions, useful_controls
from sinklens.analyses.base.declaration import Analysis
from sinklens.analyses.base.inputs import Attributes, check_batch_size, check_pairs
from sinklens.analyses.base.interventions.arm import Arm
from sinklens.analyses.base.measurement import Setup
from sinklens.analyses.base.settings import AnalysisSettings, Unkeyed
from sinklens.analyses.base.tasks import Job, Task
from sinklens.engine.generation import Request, choose_tokens, generate
from sinklens.engine.server import Server
from sinklens.engine.sizing import generation_need, longest
from sinklens.engine.stopping import Stopping, as_stop_strings
from sinklens.errors import SinklensError, warn
from sinklens.limits import GENERATED, NEW_TOKENS, SAMPLES, check_limit
from sinklens.models.hooked.streaming import reserve
from sinklens.models.hooks import user_hooks
from sinklens.models.memory import Need
from sinklens.models.model import Model, checkpoint_behind
from sinklens.models.stop_tokens import stop_tokens
from sinklens.progress import showing, steps
from sinklens.prompts.grading.algebra import check_grader
from sinklens.prompts.grading.outcomes import outcome
from sinklens.prompts.pairs import CONTROLS, Pair, check_fits
from sinklens.prompts.prompt import Prompt
from sinklens.prompts.tokens import storable, tokenizer_of
from sinklens.results.builder import ResultBuilder
from sinklens.results.variables import Interval, Question, Variable

Generations = Iterator[tuple[tuple[int, str, int], dict[str, Any]]]
"""Each row, condition and sample, with its variables."""

_SAMPLE, _PROMPT = "prompt condition sample", "prompt condition"
_PER_GENERATION = [
    Variable("generation", _SAMPLE, "generated text", ""),
    Variable("generated_ids", f"{_SAMPLE} step", "generated tokens, then -1", -1),
    Variable("n_tokens", _SAMPLE, "tokens generated", 0),
    Variable("finished", _SAMPLE, "1 if the model stopped by itself", summary=False),
    Variable("correct", _SAMPLE, "1 if the answer is right", summary=False),
    Variable("readable", _SAMPLE, "1 if an answer could be read", summary=False),
]
_share = partial(Variable, interval=Interval.WILSON)
_PER_PROMPT = [
    Variable("question", "prompt", "question", ""),
    Variable("answer", "prompt", "answer", ""),
    _share("accuracy", _PROMPT, "share of right answers", compared="plain filled change"),
    _share("pass_at_k", f"{_PROMPT} k", "pass@k"),
    _share("unfinished", _PROMPT, "share of generations that were cut off"),
    _share("unreadable", _PROMPT, "share of generations with no answer to read"),
]


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int = 256
    n_samples: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    stop: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        as_stop_strings(self.stop)
        counts_fit = min(self.max_new_tokens, self.n_samples) >= 1 and self.seed >= 0
        if not (counts_fit and self.temperature >= 0 and 0 < self.top_p <= 1):
            raise SinklensError(
                "max_new_tokens and n_samples must be 1 or more, temperature and seed 0 or more, "
                f"and top_p above 0 and up to 1; got {asdict(self)}."
            )
        check_limit(SAMPLES, self.n_samples)
        check_limit(NEW_TOKENS, self.max_new_tokens)
        if self.n_samples > 1 and not self.temperature:
            raise SinklensError("Greedy samples are all the same. Give a temperature above 0.")

    def draws(self, pair: Pair, sample: int) -> np.random.Generator:
        """Every condition of a prompt gets the same random numbers, which tightens the pairing."""
        return np.random.default_rng([self.seed, pair.index, sample])

    def stop_strings(self, *pairs: Pair) -> tuple[str, ...]:
        """The stop strings that were asked for, and those that these pairs bring."""
        brought = [string for pair in pairs for string in pair.stop_strings]
        return tuple(dict.fromkeys([*as_stop_strings(self.stop), *brought]))

    def stop_attrs(self, pairs: Sequence[Pair]) -> Attributes:
        """Any stop strings as a JSON list, which shows their spaces and line breaks."""
        strings = self.stop_strings(*pairs)
        return {"stop_strings": json.dumps(strings, ensure_ascii=False)} if strings else {}


def measure_behaviour(
    model: Model,
    pairs: Iterable[Pair],
    *,
    controls: Controls = CONTROLS,
    arm: Arm | bool | None = True,
    max_new_tokens: int = 256,
    n_samples: int = 1,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    stop: str | Sequence[str] = (),
    batch_size: int = 32,
    noise_seeds: int = 0,
    server: Server | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Generate under plain, filled, each control and ARM, and grade against the gold answers.

    A temperature of 0 is greedy. `accuracy` is the share of a prompt's samples that are right, and
    `pass_at_k` the chance that k of them hold a right one. Both are NaN without a gold answer.
    `unfinished` is the share that the token limit cut off, and `unreadable` the share in which
    `grade` found no answer, which count as wrong.

    Args:
        model, pairs, controls, progress: As for `measure_attention`.
        arm: True or an `Arm`, to run ARM as a further condition.
        max_new_tokens: Where a generation is cut off.
        n_samples, temperature, top_p, seed: How to sample.
        stop: A text, or several, at which a generation is finished. Its text ends before it. With
            examples, the start of a next question is always one.
        batch_size: How many generations run at once. It changes no result.
        noise_seeds: As for `measure_choices`.
        server: A `Server`, to generate there. The model's weights are then not
            used, so load it with `on_demand=True`.
    """
    decoding = Decoding(max_new_tokens, n_samples, temperature, top_p, seed, stop)
    if not isinstance(server, Server | None):
        raise SinklensError("server takes a sinklens.Server. Write server=sinklens.Server(url).")
    pairs = check_pairs(model, pairs)
    are_default, controls = controls is CONTROLS, useful_controls(controls, pairs)
    if server:
        named = [] if are_default else controls
        named_arm = arm if isinstance(arm, Arm) else None
        check_servable(named, named_arm, user_hooks(model))
        controls, arm = _servable(controls, bool(arm)), None
    if arm is True and hasattr(model, "cfg") and (why := Arm().obstacle(model)):
        warn(f"ARM is left out, as it cannot be done for this model: {why}.")
        arm = False
    controls = [*controls, *noise_conditions(noise_seeds)]
    setup = Setup(model, pairs, None, controls, arm)
    with showing("behaviour", len(setup.pairs), progress):
        return behaviour_under(setup, list(setup.changes), decoding, batch_size, server)


def check_servable(
    controls: Sequence[Condition], arm: Arm | None, hooks: Sequence[str] = ()
) -> None:
    """Refuse what was asked for by name, and needs more of the model than a server shows."""
    refused = [control.name for control in controls if control.interventions]
    if arm:
        refused.append("arm")
    refused += [f"your hook on {name}" for name in hooks]
    if refused:
        raise SinklensError(
            f"A server cannot run {', '.join(refused)}, as that needs hooks. Leave it out, or "
            "generate without the server."
        )


def _servable(controls: Sequence[Condition], has_arm: bool) -> list[Condition]:
    """Return the controls that a server can run, and warn of what is skipped."""
    skipped = [f"the {control.name} control" for control in controls if control.interventions]
    if has_arm:
        skipped.append("ARM")
    if skipped:
        warn(f"Generation skips {' and '.join(skipped)}: a server cannot run hooks.")
    return [control for control in controls if not control.interventions]


def pass_at_k(n_samples: int, n_right: int, k: int) -> float:
    """The unbiased estimate: 1 less the chance that k of the samples are all wrong."""
    return 1 - comb(n_samples - n_right, k) / comb(n_samples, k)


def behaviour_under(
    setup: Setup,
    conditions: Sequence[str],
    decoding: Decoding,
    batch_size: int,
    server: Server | None = None,
) -> xr.Dataset:
    model, pairs, tokenizer = setup.model, setup.pairs, tokenizer_of(setup.model)
    check_batch_size(batch_size)
    check_generation(model.cfg, pairs, n_new := decoding.max_new_tokens)
    check_limit(GENERATED, len(pairs) * len(conditions) * decoding.n_samples * n_new)
    attrs = setup.attrs() | asdict(decoding) | decoding.stop_attrs(pairs)
    del attrs["stop"]
    if server:
        if checkpoint := checkpoint_behind(model):
            server.check_revision(checkpoint.given.revision)
        # The server has its own, and does not say which. It gives its dtype below.
        unknown = ("revision", "device", "tf32")
        attrs = {key: value for key, value in attrs.items() if key not in unknown}
        attrs |= (served := server.check(model.cfg.model_name, tokenizer))
        generations = _served(setup, conditions, decoding, server, served["server_model"])
    else:
        generations = _local(setup, conditions, decoding, batch_size)
    result = ResultBuilder(
        _PER_GENERATION,
        prompt=setup.prompts,
        condition=conditions,
        sample=range(decoding.n_samples),
        step=range(decoding.max_new_tokens),
    ).ragged("step")
    for (row, condition, sample), values in generations:
        if (pair := pairs[row]).answer:
            text, finished = values["generation"], values["finished"]
            graded = outcome(text, pair.prompt, finished, starts_in_thinking=pair.ends_in_thinking)
            values |= {"correct": graded == "right", "readable": graded != "unreadable"}
        for name, value in (values | {"generation": storable(values["generation"])}).items():
            result.put(name, value, prompt=setup.prompts[row], condition=condition, sample=sample)
    return BEHAVIOUR.describe(_with_accuracy(result.dataset(attrs), pairs))


def _local(setup: Setup, conditions: Sequence[str], decoding: Decoding, size: int) -> Generations:
    model, pairs, n_new = setup.model, setup.pairs, decoding.max_new_tokens
    jobs, stop_ids = list(product(range(len(pairs)), range(decoding.n_samples))), stop_tokens(model)
    reserve(model, generation_need(model.cfg, longest(pairs) + n_new, min(size, len(jobs))))
    choose = partial(choose_tokens, temperature=decoding.temperature, top_p=decoding.top_p)

    def request_for(pair: Pair, condition: str, sample: int) -> Request:
        strings = decoding.stop_strings(pair)
        stopping = Stopping(model.tokenizer, pair.ids(condition), stop_ids, strings)
        return Request(pair, decoding.draws(pair, sample), stopping)

    for start, condition in steps(product(range(0, len(jobs), size), conditions)):
        batch = jobs[start : start + size]
        requests = [request_for(pairs[row], condition, sample) for row, sample in batch]
        generated = generate(model, requests, condition, setup.changes[condition], n_new, choose)
        for (row, sample), request, ids in zip(batch, requests, generated, strict=True):
            text, finished = request.stopping.read(ids)
            values = {"generated_ids": ids, "finished": finished, "n_tokens": len(ids)}
            yield (row, condition, sample), values | {"generation": text}


def _served(
    setup: Setup, conditions: Sequence[str], decoding: Decoding, server: Server, name: str
) -> Generations:
    stop_ids = stop_tokens(setup.model)

    def ask(job: tuple[int, str, int]) -> dict[str, Any]:
        row, condition, sample = job
        pair = setup.pairs[row]
        return server.complete(
            name,
            pair.ids(condition),
            stop_ids,
            stop_strings=decoding.stop_strings(pair),
            max_tokens=decoding.max_new_tokens,
            seed=int(decoding.draws(pair, sample).integers(2**31)),
            temperature=decoding.temperature,
            top_p=decoding.top_p,
        )

    jobs = list(product(range(len(setup.pairs)), conditions, range(decoding.n_samples)))
    # Python waits at exit for a ThreadPoolExecutor's threads, and so for a reply that hangs.
    with ThreadPool(server.concurrency) as pool:
        yield from zip(steps(jobs), pool.imap(ask, jobs), strict=True)


def check_generation(cfg: object, pairs: Sequence[Pair], max_new_tokens: int) -> None:
    for pair in pairs:
        check_fits(cfg, pair, max_new_tokens)
    if any(pair.answer for pair in pairs):
        check_grader()


def _with_accuracy(result: xr.Dataset, pairs: Sequence[Pair]) -> xr.Dataset:
    n_samples = result.sizes["sample"]
    ks = [*(2**power for power in range((n_samples - 1).bit_length())), n_samples]
    n_right = result["correct"].sum("sample", skipna=False)
    chances = np.array(
        [[pass_at_k(n_samples, right, k) for k in ks] for right in range(n_samples + 1)]
    )
    passes = xr.DataArray(chances, coords={"k": ks}, dims=("right", "k"))[
        n_right.fillna(0).astype(int)
    ]
    texts = {
        "question": [_with_choices(pair.prompt) for pair in pairs],
        "answer": [pair.prompt.answer or "" for pair in pairs],
    }
    for name, column in texts.items():
        result[name] = ("prompt", np.array(list(map(storable, column)), object))
    shares = {
        "accuracy": n_right / n_samples,
        "pass_at_k": passes.where(n_right.notnull()),
        "unfinished": (1 - result["finished"]).mean("sample", skipna=False),
        "unreadable": (1 - result["readable"]).mean("sample", skipna=False),
    }
    return result.assign({name: values.drop_attrs() for name, values in shares.items()})


def _with_choices(prompt: Prompt) -> str:
    return f"{prompt.question}\n{prompt.lettered_choices}".removesuffix("\n")


class Settings(AnalysisSettings):
    """All but `limit` and the server's three keys are arguments of `measure_behaviour`."""

    limit: Unkeyed[NonNegativeInt | None] = None
    max_new_tokens: PositiveInt = 256
    n_samples: PositiveInt = 1
    temperature: float = 0.0
    top_p: float = 1.0
    seed: NonNegativeInt = 0
    stop: tuple[str, ...] | str = ()
    batch_size: Unkeyed[PositiveInt] = 32
    noise_seeds: NonNegativeInt = 0
    # A server's address may change from one day to the next. Its model is checked as chunks join.
    server: Unkeyed[str | None] = None
    server_model: Unkeyed[str | None] = None
    concurrency: Unkeyed[PositiveInt] = 8

    def model_post_init(self, context: Any) -> None:
        check_limit(SAMPLES, self.n_samples)
        check_limit(NEW_TOKENS, self.max_new_tokens)

    def companions(self) -> tuple[str, ...]:
        return () if self.server else ("outputs",)

    def remote(self) -> Server | None:
        return Server(self.server, self.server_model, self.concurrency) if self.server else None

    def check_size(self, n_prompts: int, n_conditions: int) -> None:
        n_asked = n_prompts if self.limit is None else min(n_prompts, self.limit)
        check_limit(GENERATED, n_asked * n_conditions * self.n_samples * self.max_new_tokens)


def _plan(job: Job) -> list[Task]:
    settings: Settings = job.settings
    if not (pairs := job.pairs[: settings.limit]):
        return []
    options = settings.model_dump(exclude={"limit", "server", "server_model", "concurrency"})
    decoding = Decoding(**{key: options[key] for key in Decoding.__annotations__})
    noise_conditions(settings.noise_seeds)
    check_generation(job.cfg, pairs, decoding.max_new_tokens)
    n_generations = len(pairs) * decoding.n_samples
    # A batch cannot span chunks, so a chunk holds at least one.
    chunk_size = max(job.chunk_size, settings.batch_size // decoding.n_samples)
    if "chunk_size" in job.given and "batch_size" not in settings.model_fields_set:
        chunk_size = job.chunk_size
    batch_size = min(settings.batch_size, n_generations, chunk_size * decoding.n_samples)
    need = generation_need(job.cfg, longest(pairs) + decoding.max_new_tokens, batch_size)
    controls, arm, server = list(job.controls), job.arm, settings.remote()
    if server:
        named = [
            control for control in controls if control.name in job.given or not control.is_built_in
        ]
        check_servable(named, arm if "arm" in job.given else None)
        controls, arm = _servable(controls, arm is not None), None
        server.check_revision(job.checkpoint.given.revision)
        need = Need("Generation", job.cfg, 0, n_blocks=0, is_remote=True)

    def compute(model: Model, chunk: list[Pair]) -> xr.Dataset:
        return measure_behaviour(model, chunk, controls=controls, arm=arm, server=server, **options)

    # A generated token costs about three times what one of a prompt does.
    n_tokens = sum(len(pair.plain_ids) for pair in pairs)
    n_tokens += 3 * n_generations * decoding.max_new_tokens
    cost = n_tokens * (len(controls) + (3 if arm else 2)) * job.cfg.n_layers
    decided_by: dict[str, Any] = {"on a server": server is not None}
    decided_by["stop tokens"] = sorted(stop_tokens(job.checkpoint))
    task = job.task(compute, need, cost, pairs, decided_by=decided_by)
    return [replace(task, chunk_size=chunk_size)]


BEHAVIOUR = Analysis(
    name="behaviour",
    question=Question.HELPS,
    topic="Behaviour",
    variables=[*_PER_GENERATION, *_PER_PROMPT],
    method_version=2,
    ignores={"layers"},
    settings=Settings,
    needs_alignment=False,
    plan=_plan,
)
