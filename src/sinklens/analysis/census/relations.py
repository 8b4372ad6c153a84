"""How far each head implements a relation, such as country to capital (Elhelo and Geva 2024)."""

import warnings
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
import xarray as xr
from tqdm.auto import tqdm

from sinklens.analysis.census.circuits import Circuits
from sinklens.analysis.census.pruning import top_k_hits
from sinklens.analysis.inputs import Layers, check_layers, provenance
from sinklens.errors import SinklensError, SinklensWarning
from sinklens.models.blocks import Model, inference
from sinklens.prompts.relations import Relation, read_relations
from sinklens.prompts.tokens import encode_text
from sinklens.results.tables import Table

MIN_PAIRS = 30
IMPLEMENTS_FROM = 0.15


def score_relations(
    model: Model,
    relations: Iterable[str | Path | Relation] | str | Path | None = None,
    layers: Layers = None,
    *,
    k: int = 10,
    k_copying: int = 1,
    progress: bool = False,
) -> xr.Dataset:
    """The share of each relation's pairs whose target is in a head's top k of e W_V W_O W_U.

    `suppression` is the same for the bottom k. `relations` are files, each named by its stem; by
    default, the shipped battery. Only pairs whose words, with a leading space, are single tokens
    count, and a relation with fewer than 30 is not scored: NaN. `k_copying` applies where every
    target is its source. For Llama 3's larger vocabulary, Elhelo and Geva use 25 and 3.
    """
    if not all(isinstance(each, Integral) and each > 0 for each in (k, k_copying)):
        raise SinklensError(f"k and k_copying must be 1 or more; got {k!r} and {k_copying!r}.")
    battery = read_relations(relations)
    with inference():
        circuits = Circuits(model)
        layers = check_layers(model.cfg, layers)
        table = _declare(model, layers, battery)
        scored = {}
        for relation in battery:
            pairs = single_token_pairs(circuits.tokenizer, relation, model.cfg.d_vocab)
            top = k_copying if all(source == target for source, target in relation.pairs) else k
            for name, value in {
                "n_pairs": len(pairs),
                "k": top,
                "category": relation.category,
            }.items():
                table.put(name, value, relation=relation.name)
            if len(set(pairs)) >= MIN_PAIRS:
                scored[relation.name] = [(*pair, int(top)) for pair in pairs]
            elif relation.category == "user":
                warnings.warn(
                    f"The relation {relation.name!r} is not scored: {len(set(pairs))} of its "
                    f"distinct pairs are single tokens here, and a score needs {MIN_PAIRS}.",
                    SinklensWarning,
                    stacklevel=2,
                )
        if scored:
            _score(circuits, scored, table, layers, progress)
    attrs = {"threshold": IMPLEMENTS_FROM, "min_pairs": MIN_PAIRS}
    return table.dataset(provenance("relations", model) | attrs)


def single_token_pairs(tokenizer: Any, relation: Relation, d_vocab: int) -> list[tuple[int, int]]:
    def token(word: str) -> int | None:
        ids = encode_text(tokenizer, f" {word}")
        usable = len(ids) == 1 and ids[0] != tokenizer.unk_token_id and ids[0] < d_vocab
        return ids[0] if usable else None

    pairs = [(token(source), token(target)) for source, target in relation.pairs]
    return [
        (source, target) for source, target in pairs if source is not None and target is not None
    ]


def _declare(model: Model, layers: list[int], battery: list[Relation]) -> Table:
    names = [relation.name for relation in battery]
    table = Table(layer=layers, head=range(model.cfg.n_heads), relation=names)
    table.declare("score", "layer head relation", "share of targets among the k most promoted")
    table.declare("suppression", "layer head relation", "share among the k most suppressed")
    table.declare("n_pairs", "relation", "pairs of single tokens", 0)
    table.declare("k", "relation", "size of the top k", 0)
    table.declare("category", "relation", "kind of relation", "")
    return table


def _score(
    circuits: Circuits,
    scored: dict[str, list[tuple[int, int, int]]],
    table: Table,
    layers: list[int],
    progress: bool,
) -> None:
    rows = [row for pairs in scored.values() for row in pairs]
    sources, targets, k = torch.tensor(rows, device=circuits.device).T.contiguous()
    targets = torch.searchsorted(circuits.ids, targets)
    # Before the unembedding is read, so that it and the first block are never held together.
    embedded = {above: circuits.embed(sources, above) for above in {min(n, 1) for n in layers}}
    for layer in tqdm(layers, "Relations", leave=False, disable=not progress):
        hits = top_k_hits(
            circuits.heads(layer), embedded[min(layer, 1)], targets, k, circuits.unembedding
        )
        for name, own in zip(scored, hits.split(list(map(len, scored.values())), -1), strict=True):
            score, suppression = own.float().mean(-1)
            table.put("score", score, layer=layer, relation=name)
            table.put("suppression", suppression, layer=layer, relation=name)
