"""What every kind of patching shares: two recorded runs per prompt, and a table of metrics."""

import hashlib
import inspect
import warnings
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from sinklens.analyses.base.conditions import BUILT_IN
from sinklens.analyses.base.declaration import ResultSpec
from sinklens.analyses.base.inputs import (
    Attributes,
    check_batch_size,
    check_pairs,
    prompt_labels,
    provenance,
)
from sinklens.analyses.patching.metrics import Metric, Scorer
from sinklens.engine.patches import Patch, Recording, Replacement, record, run_patches
from sinklens.engine.sizing import patching_need
from sinklens.errors import SinklensError, SinklensWarning, Undefined
from sinklens.models.backend_choice import backend_for
from sinklens.models.config import patternless
from sinklens.models.devices import full_precision
from sinklens.models.hooked.streaming import reserve
from sinklens.models.masks import NO_MASK
from sinklens.models.model import Model
from sinklens.models.parts import Part, require
from sinklens.progress import showing, steps
from sinklens.prompts.answers import read_positions
from sinklens.prompts.pairs import Pair, check_aligned, check_answer_fits, lack_filler
from sinklens.results.builder import ResultBuilder
from sinklens.results.variables import Variable

# Below this KL two runs count as the same.
_SAME_KL = 1e-6
# An effect must be this many times the rounding to stand out, unless both are too small to matter.
_ABOVE_ROUNDING, _NEGLIGIBLE_KL = 4, 1e-8
_METRICS = {
    variable.name: variable
    for variable in [
        Variable("kl", "prompt", "KL(source || patched), nats"),
        Variable("recovery", "prompt", "share of the KL recovered", pooled_by="baseline_kl"),
        Variable(
            "projection",
            "prompt",
            "projection of the logits' change on the source's",
            pooled_by="baseline_variance",
        ),
        Variable("kl_from_destination", "prompt", "KL(destination || patched), nats"),
        Variable("answer_logprob", "prompt", "log-probability of the gold answer"),
        Variable("metric", "prompt", "the user's metric"),
    ]
}
"""What is measured of a patch. Each kind of patching adds the dimensions of its patches."""
_BASELINES = [
    Variable("baseline_kl", "prompt", "KL(source || destination), nats"),
    Variable("baseline_variance", "prompt", "weighted variance of their logits' difference"),
    Variable("rounding_kl", "prompt", "KL(destination || a patch that changes nothing)"),
    Variable("prompt_digest", "prompt", "digest of the question", ""),
]
NEEDS_A_FILLER = "Patching needs a filler. Give it one token or more."
PATCHING_VARIABLES = [*_BASELINES, *_METRICS.values()]


@dataclass(frozen=True)
class Runs:
    """One prompt's source and destination, each followed by the answer where that is scored."""

    row: int
    pair: Pair
    source: Recording
    destination: Recording
    scorer: Scorer


def prompt_digest(pair: Pair) -> str:
    text = pair.prompt.question + pair.prompt.lettered_choices
    return hashlib.sha256(text.encode()).hexdigest()[:12]


class Experiment:
    def __init__(
        self,
        model: Model,
        pairs: Iterable[Pair],
        metric: Metric | None,
        answers: bool | None,
        batch_size: int | None,
        progress: bool,
    ) -> None:
        self.pairs = check_pairs(model, pairs)
        if lack_filler(self.pairs):
            raise Undefined(NEEDS_A_FILLER)
        check_aligned(self.pairs)
        if batch_size is not None:
            check_batch_size(batch_size)
        if metric is not None and not callable(metric):
            raise SinklensError(
                "metric must be a function of the logits. KL, recovery and projection always come."
            )
        self.model, self.backend = model, backend_for(model)
        self.metric, self.batch_size, self.progress = metric, batch_size, progress
        # An answer lengthens the sequence, which would move a user's hook on the last position.
        self.answers = (
            can_score_answers(model.cfg.n_ctx, self.pairs) and not self.backend.has_user_code
            if answers is None
            else answers
        )
        for pair in self.pairs:
            if self.answers:
                check_answer_fits(model.cfg, pair)
        self.prompts = prompt_labels(self.pairs)
        self.extras = ["answer_logprob"] if self.answers else []
        if metric is not None:
            self.extras.append("metric")
        self.barely_different: set[int] = set()
        self.rounding: dict[int, float] = {}
        self.mostly_rounding: set[int] = set()

    @contextmanager
    def running(self, name: str) -> Iterator[None]:
        with torch.no_grad(), full_precision(), showing(name, len(self.pairs), self.progress):
            yield

    def new_result(self, axes: Mapping[str, Sequence[Hashable]]) -> ResultBuilder:
        result = ResultBuilder(_BASELINES, prompt=self.prompts, **axes)
        for name, run in product(self.extras, ("source", "destination")):
            result.include(
                Variable(f"{run}_{name}", "prompt", f"{_METRICS[name].title}, {run} run")
            )
        return result

    def include_metrics(
        self, result: ResultBuilder, dims: Iterable[str], prefix: str = "", exact: bool = True
    ) -> None:
        """Add a variable for each metric, over the prompts and these dimensions."""
        names = ["kl", "recovery", "projection"]
        if exact:
            names.append("kl_from_destination")
        all_dims = " ".join(["prompt", *dims])
        for name in [*names, *self.extras]:
            variable = self._of_users_metric() if name == "metric" else _METRICS[name]
            title = variable.title if exact else f"{variable.title} (estimate)"
            result.include(replace(variable, name=prefix + name, dims=all_dims, title=title))

    def _of_users_metric(self) -> Variable:
        """Title the user's metric by its function's name, and caption it by its docstring."""
        variable, name = _METRICS["metric"], getattr(self.metric, "__name__", "")
        title = name.replace("_", " ") if name.isidentifier() else variable.title
        caption = " ".join((inspect.getdoc(self.metric) or "").split())
        return replace(variable, title=title, caption=caption)

    def runs(
        self,
        result: ResultBuilder,
        source: str | Sequence[Sequence[int]],
        destination: str,
        source_points: Collection[str] = (),
        gradients: bool = False,
    ) -> Iterator[Runs]:
        """`source` is a condition, or for each pair the ids of another prompt."""
        if isinstance(source, str) and BUILT_IN[source].interventions:
            require(self.model, [Part.KEY_MASKS], f"Patching from the {source} control")
        for site, part in (("k", Part.KEYS), ("mlp", Part.MLP_OUTPUTS)):
            if site in source_points:
                require(self.model, [part], f"Patching the {part}")
        longest = max(len(pair.filled_ids) for pair in self.pairs)
        need = patching_need(self.model.cfg, longest, source_points, gradients, self.batch_size)
        reserve(self.model, need)
        for row, pair in steps(enumerate(self.pairs)):
            answer = pair.answer if self.answers else None
            tail, read = list(answer.inputs if answer else ()), read_positions(answer)
            if isinstance(source, str):
                ids, mask = pair.ids(source), BUILT_IN[source].mask(pair)
            else:
                ids, mask = list(source[row]), NO_MASK
            both = [ids + tail, pair.ids(destination) + tail]
            masks = [mask, BUILT_IN[destination].mask(pair)]
            origin, target = record(self.backend, both, read, {*source_points, "z"}, masks)
            scorer = Scorer(origin.logits, target.logits, answer, self.metric, pair.label)
            self._put_baselines(result, row, scorer)
            yield Runs(row, pair, origin, target, scorer)

    def _put_baselines(self, result: ResultBuilder, row: int, scorer: Scorer) -> None:
        prompt = self.prompts[row]
        result.put("baseline_kl", scorer.baseline_kl, prompt=prompt)
        result.put("baseline_variance", scorer.baseline_variance, prompt=prompt)
        result.put("prompt_digest", prompt_digest(self.pairs[row]), prompt=prompt)
        values = scorer.measured(torch.stack([scorer.source, scorer.destination]))
        for name in set(self.extras) & set(values):
            result.put(f"source_{name}", values[name][0], prompt=prompt)
            result.put(f"destination_{name}", values[name][1], prompt=prompt)

    def exact(self, runs: Runs, patches: Sequence[Patch]) -> dict[str, Tensor]:
        """Each metric of each patch, in order."""
        patches = [*patches, [_rounding_only(self.model, runs)]]
        values: dict[str, Tensor] = defaultdict(
            lambda: torch.empty(len(patches), dtype=torch.double)
        )
        for indices, logits in run_patches(
            self.backend, runs.destination, patches, self.batch_size
        ):
            measured = runs.scorer.measured(logits, exact=True)
            for name, batch in measured.items():
                values[name][indices] = (batch.clamp(min=0) if name[:2] == "kl" else batch).cpu()
        headless = patternless(self.model.cfg)
        for at, patch in enumerate(patches):
            if all(each.layer in headless and each.site not in ("resid", "mlp") for each in patch):
                for each in values.values():
                    each[at] = torch.nan
        effects, floor = (
            values["kl_from_destination"][:-1],
            values["kl_from_destination"][-1].item(),
        )
        self.rounding[runs.row] = floor
        if floor > _NEGLIGIBLE_KL and effects.nanmedian() < _ABOVE_ROUNDING * floor:
            self.mostly_rounding.add(runs.row)
        return {name: each[:-1] for name, each in values.items()}

    def put(
        self,
        result: ResultBuilder,
        runs: Runs,
        values: Mapping[str, Tensor],
        prefix: str = "",
        **cell: Hashable,
    ) -> None:
        baseline = runs.scorer.baseline_kl.item()
        values = {**values, "recovery": 1 - values["kl"] / baseline}
        if baseline < max(_SAME_KL, 10 * torch.finfo(self.model.cfg.dtype).eps ** 2):
            self.barely_different.add(self.prompts[runs.row])
            values |= {
                name: torch.full_like(values[name], np.nan) for name in ("recovery", "projection")
            }
        for name, each in values.items():
            result.put(prefix + name, each, prompt=self.prompts[runs.row], **cell)

    def dataset(self, result: ResultBuilder, spec: ResultSpec, attrs: Attributes) -> xr.Dataset:
        if self.barely_different:
            warnings.warn(
                f"Source and destination barely differ on {len(self.barely_different)} of "
                f"{len(self.pairs)} prompts (first: prompt {min(self.barely_different)}), so their "
                "recovery and projection are NaN. Read kl, or use runs that differ more.",
                SinklensWarning,
                stacklevel=3,
            )
        for row, floor in self.rounding.items():
            result.put("rounding_kl", floor, prompt=self.prompts[row])
        if self.mostly_rounding:
            fix = "float32" if self.model.cfg.dtype.itemsize < 4 else "float64"
            warnings.warn(
                f"On {len(self.mostly_rounding)} of {len(self.pairs)} prompts, most patches change "
                "the output no more than rounding does: a patch that changes nothing gives a KL of "
                f"up to {max(self.rounding.values()):.1g}. Trust only effects whose "
                f"kl_from_destination is well above rounding_kl, or use {fix}.",
                SinklensWarning,
                stacklevel=3,
            )
        shared: Attributes = {"method": "exact", "read_at": "last prompt token"}
        return spec.describe(result.dataset(provenance(self.model, self.pairs) | shared | attrs))


def _rounding_only(model: Model, runs: Runs) -> Replacement:
    """The first head's own output at the question, moved by the least step that its type has."""
    run = runs.destination
    start = len(run.ids) + min(run.read) + 1 - len(runs.pair.question)
    layer = min(set(range(model.cfg.n_layers)) - set(patternless(model.cfg)))
    z = run.get(layer, "z")[start:]
    return Replacement(layer, "z", slice(start, len(run.ids)), z.nextafter(2 * z), head=0)


def can_score_answers(n_ctx: int, pairs: Sequence[Pair]) -> bool:
    """Whether some prompts have answers, and each fits in the context after its prompt."""
    lengths = [len(pair.filled_ids) + len(pair.answer.inputs) for pair in pairs if pair.answer]
    return bool(lengths) and max(lengths) <= n_ctx
