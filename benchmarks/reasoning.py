"""Every version of the reasoning at once, against batched transformers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sinklens as sl
from benchmarks.measuring import SMOLLM2, Figure, best_times, speed_up
from sinklens.analyses.reasoning.versions import versions_of

_BATCH, _NEW_TOKENS = 16, 5


def run() -> Iterator[Figure]:
    model = sl.load_model(SMOLLM2, device="cpu")
    problems = sl.make_problems("arithmetic", 14, difficulty=1)
    examples, prompts = problems[:6:2], problems[6:]
    result = sl.measure_reasoning(model, prompts, examples=examples)
    asked, replies = [], []
    for pair in sl.make_pairs(model, prompts, sl.Filler(kind="reasoning"), examples=examples):
        own = result.sel(prompt=pair.index)
        versions = versions_of(
            pair, pair.prompt.reasoning, pair.prompt.answer, prompts[int(own["donor"])].reasoning, 0
        )
        by_ids = {
            ids: own["reply"].sel(condition=name) for name, ids in versions.by_condition.items()
        }
        by_ids |= {ids: own["cut_reply"].loc[cut] for cut, ids in versions.by_cut.items()}
        asked += [[*pair.prefix, *ids, *pair.question] for ids in by_ids]
        replies += [reply.item() for reply in by_ids.values()]

    reference = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer, expected = AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left"), list[str]()
    ours, theirs = best_times(
        lambda: sl.measure_reasoning(model, prompts, examples=examples),
        lambda: expected.extend(_batched(reference, tokenizer, asked)),
        rounds=1,
    )
    yield speed_up("All versions of the reasoning, over batched transformers", theirs, ours, 4)
    agreement = float(np.mean(np.array(replies) == np.array(expected)))
    yield Figure("The share of the same answers", agreement, f"of {len(replies)}", at_least=1)


def _batched(reference: Any, tokenizer: Any, asked: list[list[int]]) -> Iterator[str]:
    for start in range(0, len(asked), _BATCH):
        batch = tokenizer.pad({"input_ids": asked[start : start + _BATCH]}, return_tensors="pt")
        tokens = reference.generate(**batch, max_new_tokens=_NEW_TOKENS, do_sample=False)
        new_tokens = tokens[:, batch["input_ids"].shape[1] :]
        for text in tokenizer.batch_decode(new_tokens, skip_special_tokens=True):
            yield text.partition("\n")[0].strip()
