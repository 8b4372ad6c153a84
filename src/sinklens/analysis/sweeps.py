"""Dose and response: the filler's effect over its length, its token and its place."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch
import xarray as xr
from torch import Tensor
from tqdm.auto import tqdm

from sinklens.analysis.behaviour import Decoding, behaviour_under
from sinklens.analysis.inputs import as_list, provenance
from sinklens.analysis.logits import answer_logprob, kl_divergence
from sinklens.analysis.measurement import Measurement
from sinklens.errors import SinklensError
from sinklens.models.batches import CHUNK_SIZE
from sinklens.models.blocks import Model
from sinklens.models.passes import run_pass
from sinklens.models.streams import Rows
from sinklens.prompts.fillers import Filler, filler_named
from sinklens.prompts.pairing import make_pairs
from sinklens.prompts.pairs import Pair, check_aligned, check_answer_fits
from sinklens.prompts.prompt import Prompt
from sinklens.results.tables import Table

Doses = dict[tuple[str, str, int], list[Pair]]
"""The pairs of each filler, place and length."""

_RESPONSES = {
    "kl": "KL from the plain run at the last token, nats",
    "answer_logprob_change": "change in the gold answer's log-probability",
    "filler_mass": "attention on the filler, mean of all heads",
    "relative_norm": "displacement at the last token, mean of all heads",
}


def measure_sweep(
    model: Model,
    prompts: Iterable[Prompt | str] | None = None,
    *,
    lengths: Sequence[int] = (4, 16, 55, 128),
    fillers: Sequence[Filler | str] = (" /",),
    places: Sequence[str] = ("between",),
    max_new_tokens: int = 0,
    progress: bool = False,
    **pair_options: Any,
) -> xr.Dataset:
    """The change from the plain run, which is computed once, for every filler, place and length.

    A filler may be given as its text, or as a kind such as "prose". Every layer is measured.
    With `max_new_tokens`, answers are also generated greedily, for `accuracy_change`.
    `pair_options` are `make_pairs`'s, such as `template`, which then gives the place.
    """
    doses = make_doses(model, prompts, lengths, fillers, places, **pair_options)
    return sweep_doses(model, doses, max_new_tokens, progress)


def make_doses(
    model: Any,
    prompts: Iterable[Prompt | str] | None,
    lengths: Sequence[int],
    fillers: Sequence[Filler | str],
    places: Sequence[str],
    **pair_options: Any,
) -> Doses:
    read = [pair.prompt for pair in make_pairs(model, prompts, Filler(n_tokens=0), **pair_options)]
    kinds = [
        each if isinstance(each, Filler) else filler_named(each, seed=0)
        for each in as_list(fillers)
    ]
    doses = {}
    for filler, place, length in product(kinds, as_list(places), sorted(as_list(lengths))):
        dosed = replace(filler, n_tokens=length)
        pairs = make_pairs(model, read, dosed, place=place, **pair_options)
        doses[filler.name, str(pairs[0].settings["place"]), length] = pairs
    if not doses:
        raise SinklensError("A sweep needs at least one length, one filler and one place.")
    for pair in (pair for pairs in doses.values() for pair in pairs):
        check_aligned([pair])
        check_answer_fits(model.cfg, pair)
    return doses


def sweep_doses(model: Model, doses: Doses, max_new_tokens: int, progress: bool) -> xr.Dataset:
    first = next(iter(doses.values()))
    fillers, places, lengths = (list(dict.fromkeys(labels)) for labels in zip(*doses, strict=True))
    table = Table(
        prompt=[pair.index for pair in first], filler=fillers, place=places, length=lengths
    )
    generated = {"accuracy_change": "change in accuracy"} if max_new_tokens else {}
    for name, long_name in (_RESPONSES | generated).items():
        table.declare(name, "prompt filler place length", long_name)
    for start in range(0, len(first), CHUNK_SIZE):
        rows = slice(start, start + CHUNK_SIZE)
        plain = _Dose(model, first[rows], "plain", max_new_tokens)
        for (filler, place, length), pairs in tqdm(
            doses.items(), "Doses", leave=False, disable=not progress
        ):
            filled = _Dose(model, pairs[rows], "filled", max_new_tokens)
            for row, pair in enumerate(filled.pairs):
                for name, value in filled.change_from(plain, row).items():
                    table.put(
                        name, value, prompt=pair.index, filler=filler, place=place, length=length
                    )
    swept = ("filler", "filler_tokens", "other_filler", "place")
    attrs = {
        key: value for key, value in provenance("sweep", model, first).items() if key not in swept
    }
    return table.dataset(attrs | ({"max_new_tokens": max_new_tokens} if generated else {}))


class _Dose(Measurement):
    """One condition's run of some pairs. It keeps only what a comparison needs."""

    reads_output = True

    def __init__(
        self, model: Model, pairs: list[Pair], condition: str, max_new_tokens: int
    ) -> None:
        super().__init__(model, pairs, None, ())
        self.conditions = [condition]
        self.last_z: list[dict[int, Tensor]] = [{} for _ in pairs]
        self.logits: dict[int, Tensor] = {}
        self.logprobs: dict[int, Tensor] = {}
        run_pass(model, self.pairs, [self])
        self.accuracy = None
        if max_new_tokens:
            decoding = Decoding(max_new_tokens)
            answers = behaviour_under(model, pairs, [condition], None, decoding, CHUNK_SIZE, False)
            self.accuracy = answers["accuracy"].values[:, 0]

    def compare_rows(self, row: int, layer: int, runs: Mapping[str, Rows]) -> None:
        (run,) = runs.values()
        self.add(row, "filler_mass", run.filler_mass.mean(0).sum())
        self.last_z[row][layer] = run.z[-1].cpu().clone()

    def read_output(self, row: int, logits: Mapping[str, Tensor]) -> None:
        (own,) = logits.values()
        self.logits[row] = own[0].clone()
        if answer := self.pairs[row].answer:
            self.logprobs[row] = answer_logprob(own, answer)

    def change_from(self, plain: "_Dose", row: int) -> dict[str, Any]:
        before, after = (torch.stack(list(run.last_z[row].values())) for run in (plain, self))
        n_queries = len(self.layers) * len(self.pairs[row].question)
        values = {
            "kl": kl_divergence(plain.logits[row], self.logits[row]).clamp(min=0),
            "filler_mass": self.sums[row]["filler_mass"] / n_queries,
            "relative_norm": ((after - before).norm(dim=-1) / before.norm(dim=-1)).nanmean(),
        }
        if row in self.logprobs:
            values["answer_logprob_change"] = self.logprobs[row] - plain.logprobs[row]
        if self.accuracy is not None and plain.accuracy is not None:
            values["accuracy_change"] = self.accuracy[row] - plain.accuracy[row]
        return values
