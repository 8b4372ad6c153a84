"""From a new sink to its neurons, and a test of that account by patching (Yona et al. 2025)."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from sinklens.analyses.base.declaration import Analysis
from sinklens.analyses.base.inputs import is_index, warn_if_processed
from sinklens.analyses.base.logits import kl_divergence, log_probabilities
from sinklens.analyses.base.measurement import Setup
from sinklens.analyses.base.settings import AnalysisSettings, Unkeyed
from sinklens.analyses.base.tasks import Job, Task
from sinklens.analyses.trace.shares import Shares, Token, feeding, split
from sinklens.analyses.trace.survey import SURVEY_VARIABLES, Survey
from sinklens.engine.passes import run_pass
from sinklens.engine.patches import Patch, Recording, Replacement, record, rerun
from sinklens.engine.sizing import patching_need
from sinklens.errors import SinklensError, warn
from sinklens.models.backend_choice import backend_for
from sinklens.models.config import ModelConfig
from sinklens.models.devices import full_precision
from sinklens.models.hooked.streaming import reserve
from sinklens.models.memory import Need
from sinklens.models.model import Model
from sinklens.models.parts import Part
from sinklens.progress import showing, steps
from sinklens.prompts.pairs import Pair
from sinklens.prompts.tokens import token_texts
from sinklens.results.builder import ResultBuilder
from sinklens.results.variables import Question, Variable

N_NEURONS = 5
_SITES = ("z", "neurons", "output")
_OF_A_SINK: dict[str, tuple[str, Any]] = {
    "prompt_index": ("its prompt", -1),
    "position": ("its position in the filled prompt", -1),
    "sink_token": ("the token", ""),
    "sink_layer": ("the block where its norm jumps", -1),
    "norm": ("its residual norm after that block", np.nan),
    "norm_plain": ("the same in the plain run", np.nan),
    "norm_patched": ("the same with the top neurons at their plain values", np.nan),
    "norm_random": ("the same with as many random neurons of their layers", np.nan),
    "neurons_share": ("share of its change that all neurons write", np.nan),
    "heads_share": ("share of its change that all heads write", np.nan),
    "cosine": ("cosine between its residual and the first token's", np.nan),
    "n_shared": ("its top neurons that are among the first token's", -1),
    "kl": ("KL(plain || filled) at the last prompt token, nats", np.nan),
    "kl_patched": ("the same with the top neurons at their plain values", np.nan),
    "kl_random": ("the same with the random neurons", np.nan),
}
_ALSO_OF_THE_FIRST_TOKEN = ("sink_layer", "norm", "norm_patched", "norm_random")
_NEURONS = ("neuron_layer", "neuron", "contribution")
_RANKED = {
    _NEURONS: "neuron, by its share of the change",
    ("head_layer", "head_index", "head_contribution"): "head, by its share of the change",
    ("feeder_layer", "feeder_head", "feeder_share"): "head, by what it feeds the top neuron",
}


def trace_sinks(
    model: Model,
    pairs: Iterable[Pair],
    *,
    n_neurons: int = N_NEURONS,
    seed: int = 0,
    progress: bool = False,
) -> xr.Dataset:
    """For each token that the filler turns into a sink, the neurons and heads that make it.

    Along `sink`: `neuron_layer`, `neuron` and `contribution`, largest first; the sink's `norm`, and
    `norm_patched` with those neurons at their plain values, beside `norm_random`; and `kl_patched`
    beside `kl`, which tell how much of the output's change goes with it. `first_token_*` traces the
    first prompt's first token. `sink_rate` and `first_token_cosine` cover every position. With no
    filler, the result has only these last three.

    Args:
        model, pairs, progress: As for `measure_attention`.
        n_neurons: How many of the top neurons to list and to patch.
        seed: The seed from which the random neurons are drawn.
    """
    setup = Setup(model, pairs)
    result = traced(setup, n_neurons, seed, progress)
    if setup.has_filler and not result.sizes["sink"]:
        warn("The filler makes no new sinks in these prompts, so there are none to trace.")
    return result


def trace_need(cfg: ModelConfig, pairs: Iterable[Pair], n_neurons: int) -> Need:
    if not is_index(n_neurons, cfg.d_mlp // 2 + 1) or not n_neurons:
        raise SinklensError(f"n_neurons must be from 1 to {cfg.d_mlp // 2}; got {n_neurons!r}.")
    # Both runs keep their neurons, which are several times as wide as the residual.
    recorded = ["resid"] * (4 + 2 * cfg.d_mlp // cfg.d_model)
    return patching_need(cfg, max(len(pair.filled_ids) for pair in pairs), recorded, False)


@torch.no_grad()
@full_precision()
def traced(setup: Setup, n_neurons: int, seed: int, progress: bool = False) -> xr.Dataset:
    model, pairs = setup.model, setup.pairs
    TRACE.check(model, pairs)
    need = trace_need(model.cfg, pairs, n_neurons)
    warn_if_processed(model, "its residual stream")
    tracer, survey, sinks = _Tracer(model, n_neurons), Survey(setup), []
    with showing("tracing", len(pairs), progress):
        for stage in steps(("survey", "trace"), [1, 2]):
            if stage == "survey":
                run_pass(model, pairs, {}, [survey])
                continue
            reserve(model, need)
            for row, pair in steps(enumerate(pairs)):
                if not (found := survey.new_sinks(row)) and row:
                    continue
                ids = [pair.ids(name) for name in survey.conditions]
                runs = record(tracer.backend, ids, [-1], _SITES)
                jump, draws = (
                    survey.first_token_jump(row),
                    np.random.default_rng([seed, pair.index]),
                )
                first_neurons = _ranked(
                    split(model, Token(runs[0], 0), None, jump).neurons, n_neurons
                )
                if not row:
                    first = tracer.first_token(
                        runs[0], jump, first_neurons, np.random.default_rng(seed)
                    )
                for index, layer in found:
                    sink = tracer.new_sink(pair, runs, index, layer, first_neurons, draws)
                    sinks.append(sink | {"prompt_index": setup.prompts[row]})
    table = _table(sinks, first, n_neurons)
    return TRACE.describe(survey.dataset().merge(table, combine_attrs="override"))


Ranked = list[tuple[int, int, float]]
"""Layer, neuron or head, and share, the largest first."""


class _Tracer:
    def __init__(self, model: Model, n_neurons: int) -> None:
        self.model, self.backend, self.n_neurons = model, backend_for(model), n_neurons

    def new_sink(
        self, pair: Pair, runs: list[Recording], index: int, layer: int, first: Ranked, draws: Any
    ) -> dict[Any, Any]:
        base, token = (Token(run, len(run.ids) - len(pair.question) + index) for run in runs)
        shares: Shares = split(self.model, token, base, layer)
        neurons, output = _ranked(shares.neurons, self.n_neurons), token.at(layer, "output")
        fed = feeding(self.backend, token, base, shares, *neurons[0][:2])
        ranked = [neurons, *(_ranked(each, self.n_neurons) for each in (shares.heads, fed))]
        plain = log_probabilities(runs[0].logits[0])
        values: dict[Any, Any] = dict(zip(_RANKED, ranked, strict=True)) | {
            "position": token.position,
            "sink_token": token_texts(pair.tokenizer, [pair.question[index]])[0],
            "sink_layer": layer,
            "norm": output.norm(),
            "norm_plain": base.at(layer, "output").norm(),
            "neurons_share": shares.neurons.sum(),
            "heads_share": shares.heads.sum(),
            "cosine": torch.cosine_similarity(output, Token(runs[1], 0).at(layer, "output"), 0),
            "n_shared": len({each[:2] for each in neurons} & {each[:2] for each in first}),
            "kl": kl_divergence(plain, log_probabilities(runs[1].logits[0])),
        }
        for name, (patched, logits) in self._tested(token, base, layer, neurons, draws).items():
            values[f"norm_{name}"] = patched.float().norm()
            values[f"kl_{name}"] = kl_divergence(plain, log_probabilities(logits[0]))
        return values

    def first_token(self, run: Recording, layer: int, top: Ranked, draws: Any) -> dict[Any, Any]:
        token = Token(run, 0)
        tested = self._tested(token, None, layer, top, draws).items()
        norms = {f"norm_{name}": patched.float().norm() for name, (patched, _) in tested}
        return norms | {
            _NEURONS: top,
            "sink_layer": layer,
            "norm": token.at(layer, "output").norm(),
        }

    def _tested(
        self, token: Token, base: Token | None, layer: int, top: Ranked, draws: Any
    ) -> dict[str, tuple[Tensor, Tensor]]:
        """The runs with the top neurons, and with random ones, set to the base's values or to 0."""
        chosen: dict[int, list[int]] = {}
        for at, neuron, _ in top:
            chosen.setdefault(at, []).append(neuron)
        everyone = {at: np.arange(len(token.at(at, "neurons"))) for at in chosen}
        others = {
            at: draws.choice(np.setdiff1d(everyone[at], taken), len(taken), replace=False).tolist()
            for at, taken in chosen.items()
        }

        def patch(neurons: dict[int, list[int]]) -> Patch:
            here, dtype = slice(token.position, token.position + 1), self.model.cfg.dtype
            return [
                Replacement(
                    at,
                    "neurons",
                    here,
                    base.at(at, "neurons")[None, indices].to(dtype) if base else 0.0,
                    keys=indices,
                )
                for at, indices in neurons.items()
            ]

        runs = rerun(
            self.backend, token.recording, [patch(chosen), patch(others)], layer, token.position
        )
        return dict(zip(("patched", "random"), runs, strict=True))


def _ranked(shares: Float[Tensor, "layer unit"], n_top: int) -> Ranked:
    top = shares.flatten().cpu().topk(min(n_top, shares.numel()))
    places = (divmod(index, shares.shape[1]) for index in top.indices.tolist())
    return [(*place, share) for place, share in zip(places, top.values.tolist(), strict=True)]


def _sink_variables() -> list[Variable]:
    """List what is stored of each new sink. The first token has some of the same."""
    variables = []
    for name, (title, fill) in _OF_A_SINK.items():
        variables.append(Variable(name, "sink", title, fill, needs_filler=True))
        if name in _ALSO_OF_THE_FIRST_TOKEN:
            title = f"first token: {title}".replace("their plain values", "zero")
            variables.append(Variable(f"first_token_{name}", "", title, fill))
    for names, title in _RANKED.items():
        parts = zip(names, ("layer", "index", "share"), (-1, -1, np.nan), strict=True)
        for name, part, fill in parts:
            of_sink = f"{part} of each top {title}"
            variables.append(Variable(name, "sink rank", of_sink, fill, needs_filler=True))
            if names == _NEURONS:
                of_first = f"first token: {part} of each top neuron"
                variables.append(Variable(f"first_token_{name}", "rank", of_first, fill))
    return variables


def _table(sinks: list[dict[Any, Any]], first: dict[Any, Any], n_neurons: int) -> xr.Dataset:
    result = ResultBuilder(_sink_variables(), sink=range(len(sinks)), rank=range(n_neurons))
    result.ragged("rank")
    rows = [
        ("first_token_", {}, first),
        *(("", {"sink": at}, sink) for at, sink in enumerate(sinks)),
    ]
    for prefix, cell, values in rows:
        for key, value in values.items():
            columns = (
                zip(key, zip(*value, strict=True), strict=True)
                if key in _RANKED
                else [(key, value)]
            )
            for name, column in columns:
                result.put(prefix + name, column, **cell)
    return result.dataset({}).drop_vars("sink")


class Settings(AnalysisSettings):
    limit: Unkeyed[PositiveInt] = 24
    n_neurons: PositiveInt = N_NEURONS
    seed: NonNegativeInt = 0


def _plan(job: Job) -> list[Task]:
    settings: Settings = job.settings
    pairs = job.pairs[: settings.limit]

    def compute(model: Model, chunk: list[Pair]) -> xr.Dataset:
        return traced(Setup(model, chunk), settings.n_neurons, settings.seed)

    cost = 4 * sum(len(pair.plain_ids) for pair in pairs) * job.cfg.n_layers
    return [job.task(compute, trace_need(job.cfg, pairs, settings.n_neurons), cost, pairs)]


TRACE = Analysis(
    name="trace",
    question=Question.SINKS,
    topic="Sinks traced",
    variables=[*SURVEY_VARIABLES, *_sink_variables()],
    method_version=2,
    ignores={"layers", "controls", "arm"},
    settings=Settings,
    requires={Part.MLP, Part.MLP_OUTPUTS, Part.OUTPUT_WEIGHTS},
    plan=_plan,
)
