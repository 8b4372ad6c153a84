"""What every kind of patching shares: two recorded runs per prompt, and a table of metrics."""

import hashlib
import warnings
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from sinklens.analysis.inputs import (
    Attributes,
    check_batch_size,
    check_pairs,
    prompt_labels,
    provenance,
)
from sinklens.analysis.logits import kl_divergence
from sinklens.analysis.patching.metrics import Metric, Scorer
from sinklens.errors import SinklensError, SinklensWarning
from sinklens.models.blocks import Model
from sinklens.models.hooks import user_hooks
from sinklens.models.on_demand import reserve
from sinklens.models.recording import Patch, Recording, record
from sinklens.models.resuming import patching_need, resume
from sinklens.prompts.answers import read_positions
from sinklens.prompts.pairs import Pair, check_aligned, check_answer_fits
from sinklens.results.tables import Table

# Below the first KL two runs count as the same. Below the second they do if a patch dwarfs it.
_SAME_KL, _SMALL_KL, _DWARFED = 1e-6, 1e-3, 100
_LONG_NAMES = {
    "kl": "KL(source || patched), nats",
    "recovery": "share of the KL recovered",
    "projection": "projection of the logits' change on the source's",
    "kl_from_destination": "KL(destination || patched), nats",
    "answer_logprob": "log-probability of the gold answer",
    "metric": "the user's metric",
}
_POOLED_BY = {"recovery": "baseline_kl", "projection": "baseline_variance"}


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
        check_aligned(self.pairs)
        if batch_size is not None:
            check_batch_size(batch_size)
        if metric is not None and not callable(metric):
            raise SinklensError(
                "metric must be a function of the logits. KL, recovery and projection always come."
            )
        self.model, self.metric, self.batch_size, self.progress = (
            model,
            metric,
            batch_size,
            progress,
        )
        # An answer lengthens the sequence, which would move a user's hook on the last position.
        self.answers = (
            can_score_answers(model.cfg.n_ctx, self.pairs) and not user_hooks(model)
            if answers is None
            else answers
        )
        for pair in self.pairs:
            if self.answers:
                check_answer_fits(model.cfg, pair)
        self.prompts = prompt_labels(self.pairs)
        self.extras = ["answer_logprob"] * self.answers + ["metric"] * (metric is not None)
        self.barely_different: set[int] = set()

    def make_table(self, axes: Mapping[str, Sequence[Hashable]]) -> Table:
        table = Table(prompt=self.prompts, **axes)
        table.declare("baseline_kl", "prompt", "KL(source || destination), nats")
        table.declare(
            "baseline_variance", "prompt", "weighted variance of their logits' difference"
        )
        table.declare("prompt_digest", "prompt", "digest of the question", "")
        for name in self.extras:
            for run in ("source", "destination"):
                table.declare(f"{run}_{name}", "prompt", f"{_LONG_NAMES[name]}, {run} run")
        return table

    def declare(
        self, table: Table, dims: Iterable[str], prefix: str = "", exact: bool = True
    ) -> None:
        names = ["kl", "recovery", "projection", *["kl_from_destination"] * exact, *self.extras]
        for name in names:
            pooling = {"pooled_by": _POOLED_BY[name]} if name in _POOLED_BY else {}
            long_name = _LONG_NAMES[name] + ("" if exact else " (estimate)")
            table.declare(prefix + name, " ".join(["prompt", *dims]), long_name, **pooling)

    def runs(
        self,
        table: Table,
        source: str | Sequence[Sequence[int]],
        destination: str,
        source_points: Collection[str] = (),
        gradients: bool = False,
    ) -> Iterator[Runs]:
        """`source` is a condition, or each pair's donor filler as ids."""
        longest = max(len(pair.filled_ids) for pair in self.pairs)
        reserve(self.model, patching_need(self.model.cfg, longest, source_points, gradients))
        bar = tqdm(self.pairs, "Patching", leave=False, unit="prompt", disable=not self.progress)
        for row, pair in enumerate(bar):
            answer = pair.answer if self.answers else None
            tail, read = list(answer.inputs if answer else ()), read_positions(answer)
            if isinstance(source, str):
                ids, hidden = pair.ids(source), pair.hidden(source)
            else:
                ids, hidden = [*pair.prefix, *source[row], *pair.question], None
            origin = record(self.model, ids + tail, read, source_points, hidden)
            target = record(self.model, pair.ids(destination) + tail, read)
            scorer = Scorer(origin.logits, target.logits, answer, self.metric)
            self._put_baselines(table, row, scorer)
            yield Runs(row, pair, origin, target, scorer)

    def _put_baselines(self, table: Table, row: int, scorer: Scorer) -> None:
        prompt = self.prompts[row]
        table.put("baseline_kl", scorer.baseline_kl, prompt=prompt)
        table.put("baseline_variance", scorer.baseline_variance, prompt=prompt)
        table.put("prompt_digest", prompt_digest(self.pairs[row]), prompt=prompt)
        values = scorer.measured(torch.stack([scorer.source, scorer.destination]))
        for name in set(self.extras) & set(values):
            table.put(f"source_{name}", values[name][0], prompt=prompt)
            table.put(f"destination_{name}", values[name][1], prompt=prompt)

    def exact(self, runs: Runs, patches: Sequence[Patch]) -> dict[str, Tensor]:
        """Each metric of each patch, in order."""
        values: dict[str, Tensor] = defaultdict(
            lambda: torch.empty(len(patches), dtype=torch.double)
        )
        for indices, logits in resume(self.model, runs.destination, patches, self.batch_size):
            measured = runs.scorer.measured(logits)
            measured["kl_from_destination"] = kl_divergence(
                runs.destination.logits[0], logits[:, 0]
            )
            for name, batch in measured.items():
                values[name][indices] = (batch.clamp(min=0) if name[:2] == "kl" else batch).cpu()
        return values

    def put(
        self,
        table: Table,
        runs: Runs,
        values: Mapping[str, Tensor],
        prefix: str = "",
        **cell: Hashable,
    ) -> None:
        baseline = runs.scorer.baseline_kl.item()
        values = {**values, "recovery": 1 - values["kl"] / baseline}
        if self._barely_differ(baseline, values["kl"]):
            self.barely_different.add(self.prompts[runs.row])
            values |= {name: torch.full_like(values[name], np.nan) for name in _POOLED_BY}
        for name, each in values.items():
            table.put(prefix + name, each, prompt=self.prompts[runs.row], **cell)

    def _barely_differ(self, baseline: float, kl: Float[Tensor, "..."]) -> bool:
        rounding = 10 * torch.finfo(self.model.cfg.dtype).eps ** 2
        dwarfed = baseline < min(_SMALL_KL, kl.abs().max().item() / _DWARFED)
        return baseline < max(_SAME_KL, rounding) or dwarfed

    def dataset(self, table: Table, analysis: str, attrs: Attributes) -> xr.Dataset:
        if self.barely_different:
            warnings.warn(
                f"Source and destination barely differ on {len(self.barely_different)} of "
                f"{len(self.pairs)} prompts (first: prompt {min(self.barely_different)}), so their "
                "recovery and projection are NaN. Read kl, or use runs that differ more.",
                SinklensWarning,
                stacklevel=3,
            )
        shared: Attributes = {"method": "exact", "read_at": "last prompt token"}
        return table.dataset(provenance(analysis, self.model, self.pairs) | shared | attrs)


def can_score_answers(n_ctx: int, pairs: Sequence[Pair]) -> bool:
    """Whether some prompts have answers, and each fits in the context after its prompt."""
    lengths = [len(pair.filled_ids) + len(pair.answer.inputs) for pair in pairs if pair.answer]
    return bool(lengths) and max(lengths) <= n_ctx
