"""The swap of Brauer et al. (arXiv 2607.03502): a donor's filler keys and values, in every layer.

Later tokens know the filler only through those. If the answer then follows the donor's question,
the filler carried the work on it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import torch
import xarray as xr
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from sinklens.analyses.answers import (
    ADDITIONS,
    check_short_answers,
    n_unshared_tokens,
    score_answers,
    short_answer,
    short_answer_obstacle,
)
from sinklens.analyses.base.declaration import Analysis, Obstacle
from sinklens.analyses.base.inputs import check_pairs, prompt_labels, provenance
from sinklens.analyses.base.interventions.activations import overwriting
from sinklens.analyses.base.settings import AnalysisSettings, Unkeyed
from sinklens.analyses.base.tasks import Job, Results, Task
from sinklens.analyses.decode.analysis import decoding_obstacle
from sinklens.analyses.swap.donors import Donor, choose_donors
from sinklens.engine.passes import Observer, QueryBlock, run_pass
from sinklens.engine.sizing import pass_need
from sinklens.engine.spans import Changes, Edit
from sinklens.errors import SinklensError, Undefined
from sinklens.models.backend import KEYS, V
from sinklens.models.config import ModelConfig, patternless
from sinklens.models.memory import key_value_bytes
from sinklens.models.model import Model
from sinklens.models.parts import Part
from sinklens.progress import showing, steps
from sinklens.prompts.pairs import Pair, lack_filler
from sinklens.prompts.tokens import storable
from sinklens.results.builder import ResultBuilder
from sinklens.results.findings.filler import holding_positions
from sinklens.results.lookup import is_result_of
from sinklens.results.upgrade import as_current
from sinklens.results.variables import Interval, Question, Variable

_HOOKS = (KEYS, V)
_WHOLE = "whole"
_DONOR_BYTES = 2**29

_rate = partial(Variable, dims="prompt", interval=Interval.WILSON)
_BY_POSITION = [
    _rate("holding_follows_donor", title="the same, with only the holding positions swapped"),
    _rate("other_follows_donor", title="the same, with only the other positions swapped"),
]
_NO_FILLER = Obstacle(
    "the prompts have no filler", "Give it a length with --filler-tokens (n_tokens= in Python)"
)


def swap_filler(
    model: Model,
    pairs: Iterable[Pair],
    decoded: xr.Dataset | None = None,
    *,
    seed: int = 0,
    progress: bool = False,
) -> xr.Dataset:
    """Per prompt: whether its answer `follows_donor` under the swap, or it `keeps_own`.

    Answers are scored as in `measure_answers`. `unswapped_follows_donor` is the baseline: whether
    it gives the donor's answer anyway. A prompt with no donor gets NaN. Where the prompts have
    intermediates, `varied` names those in which the donor differs, which are as few as can be.

    Args:
        model, progress: As for `measure_attention`.
        pairs: Of prompts with short answers, which are also each other's donors.
        decoded: What `decode_filler` gave for them. Where a donor differs in one intermediate, the
            positions that hold it are then also swapped alone (`holding_follows_donor`), and so are
            the others (`other_follows_donor`).
        seed: Decides between equally good donors.
    """
    pairs = check_pairs(model, pairs)
    SWAP.check(model, pairs)
    if lack_filler(pairs):
        raise Undefined(f"The filler cannot be swapped: {_NO_FILLER}.")
    check_short_answers(pairs)
    donors = choose_donors(pairs, seed)
    if not any(donors):
        raise _without_donors(pairs)
    if decoded is not None:
        _check_decoded(decoded, provenance(model, pairs))
    with showing("swap", len(pairs), progress):
        return _swap(model, pairs, donors, range(len(pairs)), decoded)


def _without_donors(pairs: Sequence[Pair]) -> Undefined:
    if len({pair.prompt.answer for pair in pairs} - {None}) == 1:
        cause = "as all have the same answer. Give problems whose answers differ"
    else:
        cause = (
            "which is a prompt with another answer whose filler lies at the same positions. Give "
            "more prompts, or questions and fillers of one length"
        )
    return Undefined(f"The filler cannot be swapped: no prompt has a donor, {cause}.")


def _check_decoded(decoded: object, attrs: Mapping[str, object]) -> None:
    if not isinstance(decoded, xr.Dataset) or not is_result_of(decoded, "decode"):
        raise SinklensError("decoded must be what decode_filler gives.")
    for name in ("model", "filler", "place"):
        if decoded.attrs[name] != attrs[name]:
            raise SinklensError(
                f"decoded was measured with the {name} {decoded.attrs[name]}, and these pairs have "
                f"{attrs[name]}. Decode and swap the same pairs on the same model."
            )


def _swap(
    model: Model,
    pairs: Sequence[Pair],
    donors: Sequence[Donor | None],
    rows: Sequence[int],
    decoded: xr.Dataset | None,
) -> xr.Dataset:
    """Swap the filler of the pairs in `rows`. Their donors may be any of `pairs`."""
    if patternless(model.cfg):
        raise Undefined(
            f"The filler cannot be swapped in {model.cfg.model_name}: some of its layers pass it "
            "on without keys and values."
        )
    labels = prompt_labels(pairs)
    result = SWAP.new_result(prompt=[labels[row] for row in rows])
    holding = {} if decoded is None else holding_positions(as_current(decoded))
    if any(holding.values()):
        result.include(*_BY_POSITION)
    swapped = [(row, donor) for row in rows if (donor := donors[row])]
    size = _batch_size(model.cfg, pairs)
    for start in steps(range(0, len(swapped), size)):
        _swap_batch(model, pairs, labels, dict(swapped[start : start + size]), holding, result)
    return SWAP.describe(result.dataset(provenance(model, pairs)))


def _batch_size(cfg: ModelConfig, pairs: Sequence[Pair]) -> int:
    """Count the donors whose keys and values are held at once."""
    length = max(len(pair.fillers["filled"]) for pair in pairs) or 1
    return min(max(_DONOR_BYTES // (cfg.n_layers * key_value_bytes(cfg, length)), 1), 32)


def _swap_batch(
    model: Model,
    pairs: Sequence[Pair],
    labels: Sequence[int],
    donors: Mapping[int, Donor],
    holding: Mapping[str, list[int]],
    result: ResultBuilder,
) -> None:
    recorded = _FillerKeysAndValues(model, [pairs[donor.row] for donor in donors.values()])
    # A trial is a prompt with one answer to score. Its index says which edits are its own.
    trials: dict[tuple[int, str], Pair] = {}
    edits: list[Edit] = []
    for donor_row, (row, donor) in enumerate(donors.items()):
        pair, other = replace(pairs[row], index=-1), pairs[donor.row]
        own_answer, donors_answer = (short_answer(pair, x.prompt.answer) for x in (pair, other))
        trials[row, "correct"] = replace(pair, answer=own_answer)
        trials[row, "unswapped_follows_donor"] = replace(pair, answer=donors_answer)
        trials[row, "donor_correct"] = replace(other, index=-1, answer=donors_answer)
        for part, positions in _parts(pair, donor, holding).items():
            index = len(trials)
            edits += recorded.edits(donor_row, positions, index)
            name = "follows_donor" if part == _WHOLE else f"{part}_follows_donor"
            trials[row, name] = replace(pair, index=index, answer=donors_answer)
            if part == _WHOLE:
                trials[row, "keeps_own"] = replace(pair, index=index, answer=own_answer)
        result.put("donor", labels[donor.row], prompt=labels[row])
        result.put("varied", ", ".join(donor.differs_in), prompt=labels[row])
        result.put("answer", storable(str(pair.prompt.answer)), prompt=labels[row])
    scores = score_answers(model, list(trials.values()), {"filled": Changes(edits)})
    for (row, name), score in zip(trials, scores, strict=True):
        result.put(name, score["filled"].is_given, prompt=labels[row])


def _parts(pair: Pair, donor: Donor, holding: Mapping[str, list[int]]) -> dict[str, list[int]]:
    """Return each set of filler positions that is swapped by itself."""
    whole = list(range(len(pair.fillers["filled"])))
    found = holding.get(donor.differs_in[0], []) if len(donor.differs_in) == 1 else []
    # Positions may count from the end, and this filler may be shorter than any that was decoded.
    held = [whole[at] for at in found if -len(whole) <= at < len(whole)]
    if not held:
        return {_WHOLE: whole}
    return {_WHOLE: whole, "holding": held, "other": [at for at in whole if at not in held]}


class _FillerKeysAndValues(Observer):
    """Runs the donors, and keeps their filler's keys and values in every layer."""

    conditions, reads = ("filled",), _HOOKS

    def __init__(self, model: Model, donors: Sequence[Pair]) -> None:
        self.layers, self.donors = range(model.cfg.n_layers), donors
        self.parts: dict[tuple[int, int, str], list[Tensor]] = defaultdict(list)
        run_pass(model, donors, {}, [self])

    def read_context(self, row: int, condition: str, block: QueryBlock) -> None:
        n_before = max(block.filler.start - block.queries.start, 0)
        for hook_name in _HOOKS:
            self.parts[row, block.layer, hook_name].append(block[hook_name][n_before:].clone())

    def edits(self, row: int, positions: Sequence[int], pair_index: int) -> list[Edit]:
        """Return the edits that give a prompt one donor's keys and values at these positions."""
        start, edits = self.donors[row].filler_span[0], []
        for layer, hook_name in product(self.layers, _HOOKS):
            donors = torch.cat(self.parts[row, layer, hook_name])
            if entries := [(start + at, slice(None), donors[at]) for at in positions]:
                edits.append(overwriting(layer, hook_name, entries, pair_index))
        return edits


class Settings(AnalysisSettings):
    """With `by_position`, the study decodes the filler too, to know which positions hold what."""

    limit: Unkeyed[PositiveInt | None] = None
    by_position: bool = True
    seed: NonNegativeInt = 0

    def companions(self) -> tuple[str, ...]:
        return ("decode",) if self.by_position else ()


def _obstacle(pairs: Sequence[Pair]) -> Obstacle | None:
    if lack_filler(pairs):
        return _NO_FILLER
    if not any(pair.filler_sees_question or pair.prompt.intermediates for pair in pairs):
        return Obstacle(
            "the filler comes before the question, so it is the same in every prompt",
            "Put it after the question, with --place or in the --template",
        )
    return short_answer_obstacle(pairs)


def _plan(job: Job) -> list[Task]:
    settings: Settings = job.settings
    pairs, donors = job.pairs[: settings.limit], choose_donors(job.pairs, settings.seed)
    check_short_answers(pairs)
    decoding = job.earlier.get("decode") if settings.by_position else None
    if decoding and (decoding_obstacle(decoding.pairs) or not pairs[0].prompt.intermediates):
        decoding = None

    def compute(model: Model, chunk: list[Pair], _: Sequence[str], *earlier: Results) -> Results:
        if not any(donors[: len(pairs)]):
            raise _without_donors(job.pairs)
        decoded = earlier[0]["decode"] if earlier else None
        return {"swap": _swap(model, job.pairs, donors, [pair.index for pair in chunk], decoded)}

    cfg = job.cfg
    need = pass_need(cfg, job.pairs, cfg.n_layers, n_conditions=5, unembeds=True, whole=False)
    length = max(len(pair.fillers["filled"]) for pair in pairs)
    held = 3 * _batch_size(cfg, pairs) * cfg.n_layers * key_value_bytes(cfg, length)
    task = Task(
        ["swap"],
        compute,
        replace(need, job="Swapping the filler", working=need.working + held),
        cost=5 * n_unshared_tokens(pairs) * cfg.n_layers,
        pairs=pairs,
        chunk_size=job.chunk_size,
        after=decoding,
        n_consulted=len(job.pairs) + (len(decoding.pairs) if decoding else 0),
    )
    return [task]


SWAP = Analysis(
    name="swap",
    question=Question.COMPUTES,
    topic="Swapping the filler",
    variables=[
        _rate(
            "follows_donor",
            title="gives the donor's answer, with the donor's filler",
            needs_filler=True,
        ),
        *(replace(variable, optional=True) for variable in _BY_POSITION),
        _rate(
            "keeps_own", title="gives its own answer, with the donor's filler", needs_filler=True
        ),
        _rate("unswapped_follows_donor", title="gives the donor's answer, with no swap"),
        _rate("correct", title="gives its own answer, with no swap"),
        _rate("donor_correct", title="the donor gives its own answer"),
        Variable("donor", "prompt", "the prompt whose filler it is given", -1),
        Variable("varied", "prompt", "the intermediates in which the donor differs", ""),
        Variable("answer", "prompt", "the gold answer", ""),
    ],
    ignores={"layers", "controls", "arm"},
    settings=Settings,
    requires={Part.KEY_MASKS, Part.KEYS},
    needs_same_prefix=False,
    plan=_plan,
    reads=("decode",),
    default_prompts=ADDITIONS,
    obstacle=_obstacle,
)
