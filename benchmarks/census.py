"""Relation scores on GPT-2 against a dense top-k per head, and each default model's census."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch

import sinklens as sl
from benchmarks.measuring import GPT2, PYTHIA, SMOLLM2, Figure, best_times, seconds, speed_up

# A dense top-k costs the same for every head, so it is timed on two layers and scaled to all.
_DENSE_LAYERS = [5, 10]


def run() -> Iterator[Figure]:
    model = sl.load_model(GPT2, device="cpu")
    for n_pairs, target in ((450, 15), (2000, 25)):
        yield _against_dense(model, n_pairs, target)
    for name in (SMOLLM2, PYTHIA, GPT2):
        taken = seconds(partial(_census, sl.load_model(name, device="cpu")))
        yield Figure(f"Census of {name}, seconds", taken, "types and relations", at_most=60)


def _census(model: Any) -> None:
    sl.classify_heads(model)
    sl.score_relations(model)


def _against_dense(model: Any, n_pairs: int, target: int) -> Figure:
    def ids(pair: tuple[str, str]) -> list[int]:
        return model.tokenizer.encode(" " + " ".join(pair))

    usable = [pair for each in sl.read_relations() for pair in each.pairs if len(ids(pair)) == 2]
    # Spread over the whole battery, whose copying relations are the costliest to prune.
    pairs = tuple(islice(cycle(usable[:: max(len(usable) // n_pairs, 1)]), n_pairs))
    relation = sl.Relation("sample", pairs, "user")
    sources, targets = torch.tensor([ids(pair) for pair in pairs]).T
    dense = torch.empty(2, len(_DENSE_LAYERS), model.cfg.n_heads)

    @torch.no_grad()
    def rank_everything() -> None:
        first, embedded = model.blocks[0], model.W_E[sources]
        embedded = first.mlp(first.ln2(embedded[None]))[0]
        for place, block in enumerate(model.blocks[layer] for layer in _DENSE_LAYERS):
            for head in range(model.cfg.n_heads):
                logits = embedded @ block.attn.W_V[head] @ block.attn.W_O[head] @ model.W_U
                for side, largest in enumerate((True, False)):
                    hits = logits.topk(10, largest=largest).indices == targets[:, None]
                    dense[side, place, head] = hits.sum()

    ours, some = best_times(
        lambda: sl.score_relations(model, [relation]), rank_everything, rounds=2
    )
    baseline = some * model.cfg.n_layers / len(_DENSE_LAYERS)
    figure = speed_up(f"Relations, {n_pairs} pairs, speed-up", baseline, ours, target)
    result = sl.score_relations(model, [relation], _DENSE_LAYERS).squeeze()
    pruned = torch.tensor(result[["score", "suppression"]].to_array().values) * n_pairs
    # Rounding can swap a target with a near tie at rank 10.
    if (pruned - dense).abs().max() > 2.5:
        raise AssertionError("Pruning and the dense top-k found different hits.")
    return figure
