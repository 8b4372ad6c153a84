"""Batched, cached generation, whose result does not depend on the batch."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from jaxtyping import Float, Int
from torch import Tensor

from sinklens.models import blocks
from sinklens.models.batches import piece_lengths
from sinklens.models.blocks import KeyValues, Model
from sinklens.models.decoding import BatchDecoder
from sinklens.models.fusing import can_fuse
from sinklens.models.hooks import hide_keys, hooked, user_hooks
from sinklens.models.memory import Need, call_bytes, key_value_bytes
from sinklens.models.observers import Intervention


@dataclass(frozen=True)
class Request:
    context: tuple[int, ...]
    question: tuple[int, ...]
    hidden: slice | None
    choose: Callable[[Tensor], int]
    """From one step's logits to the next token."""


def generation_need(cfg: Any, n_tokens: int, batch_size: int) -> Need:
    caches = 2 * batch_size * cfg.n_layers * key_value_bytes(cfg, n_tokens)
    working = caches + call_bytes(cfg, n_tokens, n_tokens)
    return Need("Generation", cfg, working, cfg.n_layers, unembeds=True, can_stream=False)


def stop_tokens(model: Model) -> set[int]:
    """The ids that end a generation: every EOS of the checkpoint, and the end of a chat turn."""
    tokenizer = model.tokenizer
    ids = [tokenizer.eos_token_id]
    # A model that the user built has no checkpoint, but its tokenizer knows where it came from.
    checkpoint = getattr(model, "checkpoint", None)
    origin = str(checkpoint.source.folder) if checkpoint else tokenizer.name_or_path
    on_hub = not Path(origin).is_dir() and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", origin)
    for name in ("generation_config.json", "config.json") if origin else ():
        path = try_to_load_from_cache(origin, name) if on_hub else Path(origin, name)
        if isinstance(path, str | Path) and Path(path).is_file():
            config = json.loads(Path(path).read_bytes())
            for part in (config, config.get("text_config") or {}):
                more = part.get("eos_token_id")
                ids += more if isinstance(more, list) else [more]
    added = tokenizer.get_added_vocab()
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
        after = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("Because.")[2]
        ends = [token for token in added if token.strip() and after.lstrip().startswith(token)]
        ids.append(added.get(max(ends, key=len, default=None)))
    # Base Gemma has no chat template, and names this token nowhere else.
    ids.append(added.get("<end_of_turn>"))
    return {index for index in ids if index is not None}


def generate(
    model: Model,
    requests: Sequence[Request],
    max_new_tokens: int,
    stop: Collection[int],
    intervention: Intervention | None = None,
) -> list[list[int]]:
    """Each request's new tokens, with the one that stopped it. Call it under `inference()`."""
    has_hooks = bool(user_hooks(model))
    with (intervention or nullcontext)():
        prompts = _Prompts(model, whole=has_hooks or intervention is not None)
        if has_hooks or not can_fuse(model.cfg):
            return [
                _decode(*prompts.alone(each), [each], max_new_tokens, stop)[0] for each in requests
            ]
        return _decode(*prompts.together(requests, max_new_tokens), requests, max_new_tokens, stop)


class _Sequence:
    """One sequence on the model's own attention, so that all its hooks fire."""

    def __init__(
        self, model: Model, caches: list[KeyValues], hidden: slice | None, whole: bool
    ) -> None:
        self.model, self.caches, self.hidden, self.whole = model, caches, hidden, whole

    def read(self, ids: Sequence[int]) -> Float[Tensor, "1 vocab"]:
        model, start = self.model, self.caches[0].past_keys.shape[1]
        lengths = [len(ids)] if self.whole else piece_lengths(model.cfg, len(ids), start + len(ids))
        points = [block.attn.hook_attn_scores for block in model.blocks] if self.hidden else []
        with hooked(
            (point, partial(hide_keys, hidden=self.hidden or slice(0))) for point in points
        ):
            for tokens in blocks.padded([ids]).split(lengths, dim=1):
                residual = blocks.embed(model, tokens, self.caches[0].past_keys.shape[1])
                for layer, cache in enumerate(self.caches):
                    residual = blocks.run_block(model, layer, residual, cache)
        return blocks.logits_at(model, residual, [-1])[:, 0]

    def step(self, tokens: Int[Tensor, " batch"]) -> Float[Tensor, "batch vocab"]:
        return self.read(tokens.tolist())

    def keep(self, rows: Sequence[int]) -> None:
        """Its one sequence is either kept or done."""


class _Prompts:
    """Reads prompts into caches. Unless they must run whole, a shared context is read once."""

    def __init__(self, model: Model, whole: bool) -> None:
        self.model, self.whole = model, whole
        self.contexts: dict[tuple[int, ...], list[KeyValues]] = {}

    def alone(self, request: Request) -> tuple[_Sequence, Float[Tensor, "1 vocab"]]:
        shared = () if self.whole else request.context
        if shared not in self.contexts:
            empty = [blocks.key_values(self.model, n, 1) for n in range(self.model.cfg.n_layers)]
            if shared:
                _Sequence(self.model, empty, None, self.whole).read(shared)
            self.contexts[shared] = empty
        sequence = _Sequence(
            self.model, list(map(copy, self.contexts[shared])), request.hidden, self.whole
        )
        return sequence, sequence.read((request.context + request.question)[len(shared) :])

    def together(
        self, requests: Sequence[Request], n_steps: int
    ) -> tuple[BatchDecoder, Float[Tensor, "batch vocab"]]:
        # Samples of one prompt share its reading.
        distinct = {(each.context, each.question): each for each in requests}
        read = {ids: self.alone(each) for ids, each in distinct.items()}
        sequences, logits = zip(
            *(read[each.context, each.question] for each in requests), strict=True
        )
        caches, hidden = [each.caches for each in sequences], [each.hidden for each in requests]
        return BatchDecoder(self.model, caches, hidden, n_steps), torch.cat(logits)


def _decode(
    decoder: BatchDecoder | _Sequence,
    logits: Float[Tensor, "batch vocab"],
    requests: Sequence[Request],
    max_new_tokens: int,
    stop: Collection[int],
) -> list[list[int]]:
    generated: list[list[int]] = [[] for _ in requests]
    running = list(range(len(requests)))
    while True:
        for index, own in zip(running, logits, strict=True):
            generated[index].append(requests[index].choose(own))
        rows = [row for row, index in enumerate(running) if generated[index][-1] not in stop]
        if not rows or len(generated[running[0]]) == max_new_tokens:
            return generated
        if len(rows) < len(running):
            decoder.keep(rows)
            running = [running[row] for row in rows]
        logits = decoder.step(torch.tensor([generated[index][-1] for index in running]))
