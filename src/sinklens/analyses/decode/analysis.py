"""Decoding known intermediates from each layer and filler position, by lens and by probe.

After Brauer et al. (arXiv 2607.03502). A map has hundreds of cells, of which one always looks good,
and a probe can do a sum itself from copied operands. So a cell has to beat the best cell under
shuffled labels, and the best cell of the same architecture with random weights.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from pydantic import Field, NonNegativeInt, PositiveInt
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from sinklens.analyses.answers import ADDITIONS, n_unshared_tokens
from sinklens.analyses.base.declaration import Analysis, Obstacle
from sinklens.analyses.base.inputs import Layers, check_layers, check_pairs, provenance
from sinklens.analyses.base.settings import AnalysisSettings, Unkeyed
from sinklens.analyses.base.tasks import Job, Task
from sinklens.analyses.decode.probes import ProbeScorer, Splits, held_out_weights
from sinklens.analyses.decode.top_tokens import TOP_TOKEN_VARIABLES, top_tokens
from sinklens.engine.residuals import block_outputs, block_outputs_bytes
from sinklens.errors import SinklensError, Undefined
from sinklens.limits import DECODED, check_limit
from sinklens.models.backend import Backend
from sinklens.models.backend_choice import backend_for
from sinklens.models.config import ModelConfig
from sinklens.models.devices import full_precision
from sinklens.models.hooked.streaming import reserve
from sinklens.models.logit_lens import Lens, logit_lens
from sinklens.models.memory import Need, block_bytes, vocabulary_bytes
from sinklens.models.model import Model
from sinklens.models.untrained import UntrainedBackend
from sinklens.progress import showing, steps
from sinklens.prompts.answers import first_token
from sinklens.prompts.pairs import Pair
from sinklens.prompts.reasoning import REASONING
from sinklens.results.variables import Question, Variable

READERS = ("lens", "probe")
OUTSIDE = ("question", "answer")
"""The tokens that are read beside the filler: the question's last, and the prompt's last."""

_MAX_POSITIONS, _N_DRAWS = 128, 4
_N_POSITIONS_UNLABELLED = 8
_FEWEST_PROBLEMS = 20
# A further draw of random weights seldom reads this many standard deviations above the draws' mean.
_MARGIN = 4

Accuracies = Float[np.ndarray, "labelling reader intermediate layer place"]


def decode_filler(
    model: Model,
    pairs: Iterable[Pair],
    layers: Layers = None,
    *,
    max_positions: int = _MAX_POSITIONS,
    n_draws: int = _N_DRAWS,
    seed: int = 0,
    progress: bool = False,
) -> xr.Dataset:
    """Map the `accuracy` with which each intermediate is read, by layer and filler position.

    Each block's output is read in two ways. The "lens" takes the likeliest of the values that the
    intermediate has in the set, by their first tokens. The "probe" is a cross-validated linear
    classifier. A cell counts only if it is above `threshold`, the higher of `shuffled_threshold`
    and `untrained_threshold`. `outside_accuracy` is the same reading at the question's last token
    and at the prompt's last, from which the answer is given. Choose a reader with
    `.sel(reader="lens")`.

    Reasoning, or any filler whose length differs by prompt, is read at as many of its last tokens
    as the shortest has. Positions then count from the end, where the last token is -1.

    Where the prompts have no intermediates, the result holds each prompt's `top_token`s instead.

    Args:
        model, layers, progress: As for `measure_attention`.
        pairs: Of at least 20 unmatched problems. A few hundred are better.
        max_positions: A longer filler is read at this many evenly spaced positions.
        n_draws: How many models with random weights are read too. Each costs one more pass.
        seed: Of the folds, the shuffles and those weights.
    """
    pairs = check_pairs(model, pairs)
    DECODE.check(model, pairs)
    check_limit(DECODED, len(pairs))
    if max_positions < 1 or n_draws < 2:
        raise SinklensError("Give max_positions as 1 or more, and n_draws as 2 or more.")
    if obstacle := decoding_obstacle(pairs):
        raise Undefined(f"The filler cannot be decoded: {obstacle}.")
    chosen, positions = check_layers(model.cfg, layers), _positions(pairs, max_positions)
    reserve(model, _need(model.cfg, pairs, chosen, max_positions))
    with torch.no_grad(), full_precision(), showing("decode", 0, progress):
        if _names(pairs):
            result = _decode(model, pairs, chosen, positions, n_draws, seed)
        else:
            result = top_tokens(model, pairs, chosen, positions)
    about = {
        "n_prompts": len(pairs),
        "n_problems": len(set(_groups(pairs))),
        "filler_length": max(_lengths(pairs)),
    }
    return DECODE.describe(result.assign_attrs(provenance(model, pairs) | about))


def decoding_obstacle(pairs: Sequence[Pair]) -> Obstacle | None:
    """Say why these pairs' filler cannot be decoded, or return None."""
    if 0 in _lengths(pairs):
        return Obstacle(
            "the filler must have one token or more in every prompt",
            "Give it a length with --filler-tokens (n_tokens= in Python)",
        )
    names = _names(pairs)
    if not names:
        if len({pair.context("filled") for pair in pairs}) == 1:
            return Obstacle(
                "the filler is the same in every prompt, as it sees nothing that differs in them",
                "Give several questions, and put the filler after the question",
            )
        return None
    group_sizes = Counter(_groups(pairs))
    if len(group_sizes) < _FEWEST_PROBLEMS:
        largest = max(group_sizes.values())
        matched = f", since up to {largest} of them are matched" if largest > 1 else ""
        return Obstacle(
            f"that takes {_FEWEST_PROBLEMS} problems that are not matched with each other, and "
            f"there are {len(group_sizes)}",
            f"Raise --limit or add prompts, to {_FEWEST_PROBLEMS * largest} or more{matched}",
        )
    for name in names:
        for pair in pairs:
            if name not in pair.prompt.intermediates:
                return Obstacle(
                    f"the prompt in {pair.label} lacks the intermediate {name!r}, which all need",
                    "Fill it in, or delete that prompt",
                )
        if len({pair.prompt.intermediates[name] for pair in pairs}) == 1:
            return Obstacle(
                f"the intermediate {name!r} has one value in all prompts",
                "Add prompts in which it has another, or take it out of the intermediates",
            )
    return None


def _lengths(pairs: Sequence[Pair]) -> set[int]:
    return {len(pair.fillers["filled"]) for pair in pairs}


def _is_reasoning(pair: Pair) -> bool:
    return pair.settings.get("filler") == REASONING


def _written_text(pair: Pair) -> str:
    """Return the text from which a model could copy an intermediate."""
    if _is_reasoning(pair):
        return f"{pair.prompt.question}\n{pair.prompt.reasoning}"
    return pair.prompt.question


def _names(pairs: Sequence[Pair]) -> list[str]:
    return list(dict.fromkeys(name for pair in pairs for name in pair.prompt.intermediates))


def _groups(pairs: Sequence[Pair]) -> list[Hashable]:
    """Number the sets of prompts that are matched, by their `group` or by being the same."""
    first_rows: dict[Hashable, int] = {}
    links = []
    for row, pair in enumerate(pairs):
        for key in (pair.context("filled") + pair.question, pair.prompt.group):
            if key is not None:
                links.append((row, first_rows.setdefault(key, row)))
    graph = coo_array((np.ones(len(links)), tuple(np.array(links).T)), (len(pairs), len(pairs)))
    return connected_components(graph, directed=False)[1].tolist()


def _positions(pairs: Sequence[Pair], max_positions: int) -> list[int]:
    lengths = _lengths(pairs)
    length = min(lengths)
    if not _names(pairs):
        max_positions = min(max_positions, _N_POSITIONS_UNLABELLED)
    spaced = np.linspace(length - 1, 0, min(length, max_positions))
    positions = spaced.round().astype(int)
    if len(lengths) > 1 or _is_reasoning(pairs[0]):
        positions -= length
    return sorted(positions.tolist())


def _need(cfg: ModelConfig, pairs: Sequence[Pair], layers: list[int], max_positions: int) -> Need:
    n_places = len(_positions(pairs, max_positions)) + len(OUTSIDE)
    working = block_outputs_bytes(cfg, pairs, n_places) + 4 * 4 * len(pairs) ** 2
    if _names(pairs):
        working += block_bytes(cfg)
    else:
        working += vocabulary_bytes(cfg) + 3 * 4 * len(pairs) * cfg.d_vocab
    return Need("Decoding the filler", cfg, working, layers[-1] + 1, unembeds=True)


class _Intermediate:
    """One intermediate's values over the prompts, as the lens and the probe tell them apart."""

    def __init__(self, name: str, pairs: Sequence[Pair]) -> None:
        self.name, self.pairs = name, pairs
        self.texts = [pair.prompt.intermediates[name] for pair in pairs]
        self.values, self.classes = np.unique(self.texts, return_inverse=True)
        spell = partial(first_token, pairs[0].tokenizer, pairs[0].space)
        self.tokens_of_values = np.array([spell(str(value)) for value in self.values])
        self.tokens = self.tokens_of_values[self.classes]

    def facts(self) -> dict[str, float]:
        _, n_values_by_token = np.unique(self.tokens_of_values, return_counts=True)
        is_written = [
            bool(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", _written_text(pair), re.IGNORECASE))
            for text, pair in zip(self.texts, self.pairs, strict=True)
        ]
        return {
            "chance": np.bincount(self.classes).max() / len(self.classes),
            "n_values": len(self.values),
            "n_sharing_token": n_values_by_token[n_values_by_token > 1].sum(),
            "written": float(np.mean(is_written)),
        }


def _decode(
    model: Model,
    pairs: Sequence[Pair],
    layers: list[int],
    positions: list[int],
    n_draws: int,
    seed: int,
) -> xr.Dataset:
    intermediates = [_Intermediate(name, pairs) for name in _names(pairs)]
    candidates = sorted({int(token) for each in intermediates for token in each.tokens})
    splits = Splits(_groups(pairs), seed)
    read = partial(_accuracies, pairs, layers, positions, intermediates, candidates, splits)
    token_ids = [*candidates, *{token for pair in pairs for token in pair.filled_ids}]
    n_filler, untrained = len(positions), []
    for draw in steps(range(1 + n_draws)):
        if draw == 0:
            lens = logit_lens(model, candidates)
            accuracies = read(backend_for(model), lens, n_labellings=len(splits.orders))
        else:
            backend = UntrainedBackend(model, token_ids, seed * n_draws + draw)
            lens = partial(_tied_lens, backend.embeddings(candidates))
            untrained.append(read(backend, lens, n_labellings=1)[0, ..., :n_filler].max((-2, -1)))
            del backend

    result = DECODE.new_result(
        reader=READERS,
        intermediate=_names(pairs),
        layer=layers,
        position=positions,
        outside=OUTSIDE,
        draw=range(n_draws),
    )
    best = accuracies[..., :n_filler].max((-2, -1))
    shuffled_threshold = np.quantile(best[1:], 0.95, axis=0, method="higher")
    untrained_threshold = _untrained_threshold(np.array(untrained), len(pairs))
    result.put("accuracy", accuracies[0, ..., :n_filler])
    result.put("outside_accuracy", accuracies[0, ..., n_filler:])
    result.put("threshold", np.maximum(shuffled_threshold, untrained_threshold))
    result.put("shuffled_threshold", shuffled_threshold)
    result.put("untrained_threshold", untrained_threshold)
    result.put("untrained_accuracy", np.array(untrained))
    result.put("p_value", _family_wise_p_values(best))
    for intermediate in intermediates:
        for name, value in intermediate.facts().items():
            result.put(name, value, intermediate=intermediate.name)
    return result.dataset({"seed_of_decoding": seed})


def _tied_lens(
    embeddings: Float[Tensor, "token d_model"], residual: Float[Tensor, "row d_model"]
) -> Float[Tensor, "row token"]:
    return residual @ embeddings.T


def _accuracies(
    pairs: Sequence[Pair],
    layers: list[int],
    positions: list[int],
    intermediates: Sequence[_Intermediate],
    candidates: list[int],
    splits: Splits,
    backend: Backend,
    lens: Lens,
    n_labellings: int,
) -> Accuracies:
    """Read every cell under the true labels, and then under the first shuffles.

    The places are the filler's positions, and then the tokens of `OUTSIDE`.
    """
    places = [
        [
            *(pair.in_filler(position) for position in positions),
            max(pair.asked_when_filled.stop - 1, 0),
            len(pair.filled_ids) - 1,
        ]
        for pair in pairs
    ]
    orders = splits.orders[:n_labellings]
    probes = [ProbeScorer(each.classes[orders]) for each in intermediates]
    shape = (len(orders), len(READERS), len(intermediates), len(layers), len(places[0]))
    accuracies = np.empty(shape)
    for layer, outputs in block_outputs(backend, pairs, places, layers):
        for place, residuals in enumerate(outputs):
            logits = lens(residuals).float().numpy(force=True)
            weights = held_out_weights(residuals, splits.folds)
            cell = accuracies[..., layers.index(layer), place]
            for index, intermediate in enumerate(intermediates):
                tokens = np.unique(intermediate.tokens)
                likeliest = tokens[logits[:, np.searchsorted(candidates, tokens)].argmax(-1)]
                cell[:, 0, index] = (likeliest == intermediate.tokens[orders]).mean(-1)
                cell[:, 1, index] = probes[index].accuracy(weights)
    return accuracies


def _untrained_threshold(
    best: Float[np.ndarray, "draw reader intermediate"], n_prompts: int
) -> Float[np.ndarray, "reader intermediate"]:
    """Return an accuracy that one more draw of random weights would hardly ever pass."""
    mean = best.mean(0)
    # A few draws can agree by luck, so the spread is at least that of sampling the prompts.
    spread = np.maximum(best.std(0, ddof=1), np.sqrt(mean * (1 - mean) / n_prompts))
    return np.minimum(mean + _MARGIN * spread, 1)


def _family_wise_p_values(
    best: Float[np.ndarray, "labelling reader intermediate"],
) -> Float[np.ndarray, "reader intermediate"]:
    """Return how often any map's best cell stands out as far under a shuffle, as each one's does.

    This is Westfall and Young's max-T, which allows for all readers and intermediates at once.
    """
    z_scores = (best - best.mean(0)) / best.std(0).clip(min=1e-9)
    highest = z_scores.max((1, 2))
    return (highest[:, None, None] >= z_scores[0] - 1e-9).mean(0)


class Settings(AnalysisSettings):
    limit: Unkeyed[PositiveInt | None] = None
    max_positions: PositiveInt = _MAX_POSITIONS
    n_draws: int = Field(_N_DRAWS, ge=2)
    seed: NonNegativeInt = 0

    def check_size(self, n_prompts: int, n_conditions: int) -> None:
        check_limit(DECODED, min(n_prompts, self.limit or n_prompts))


def _plan(job: Job) -> list[Task]:
    settings: Settings = job.settings
    pairs, layers = job.pairs[: settings.limit], check_layers(job.cfg, job.layers)
    compute = partial(decode_filler, layers=layers, **settings.deciding())
    need = _need(job.cfg, pairs, layers, settings.max_positions)
    n_passes = 1 + settings.n_draws if _names(pairs) else 2
    cost = n_unshared_tokens(pairs) * n_passes * need.n_blocks
    return [replace(job.task(compute, need, cost, pairs), chunk_size=None)]


_BY_MAP = "reader intermediate"
DECODE = Analysis(
    name="decode",
    question=Question.COMPUTES,
    topic="Decoding the filler",
    variables=[
        Variable("accuracy", f"{_BY_MAP} layer position", "decoding accuracy", summary=True),
        Variable("outside_accuracy", f"{_BY_MAP} layer outside", "the same, outside the filler"),
        Variable("threshold", _BY_MAP, "the accuracy that a cell has to pass", summary=True),
        Variable("shuffled_threshold", _BY_MAP, "95th percentile of the best cell, if shuffled"),
        Variable("untrained_threshold", _BY_MAP, "the most that random weights would read"),
        Variable("untrained_accuracy", f"draw {_BY_MAP}", "the best cell with random weights"),
        Variable("p_value", _BY_MAP, "p of the best cell against shuffles, allowing for all maps"),
        Variable("chance", "intermediate", "the share of its commonest value"),
        Variable("n_values", "intermediate", "how many values it takes", 0),
        Variable("n_sharing_token", "intermediate", "how many of them share a first token", 0),
        Variable("written", "intermediate", "the share of prompts that have its value in them"),
        *TOP_TOKEN_VARIABLES,
    ],
    ignores={"controls", "arm"},
    settings=Settings,
    needs_same_prefix=False,
    plan=_plan,
    default_prompts=ADDITIONS,
    obstacle=decoding_obstacle,
)
