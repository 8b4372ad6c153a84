"""Attention for one new token in each of many sequences.

On every step TransformerLens copies its whole cache, rotates every key again and repeats it for
each query head, which costs several times what the weights do. Here the model's own projections and
rotations feed a cache that is written in place, and torch's fused attention reads it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from sinklens.models import blocks
from sinklens.models.blocks import KeyValues, Model
from sinklens.models.fusing import forwards, fused, project_heads


class BatchDecoder:
    """Sequences padded on the left, which keeps a sliding window over their own tokens."""

    def __init__(
        self,
        model: Model,
        caches: Sequence[list[KeyValues]],
        hidden: Sequence[slice | None],
        n_steps: int,
    ) -> None:
        self.model = model
        lengths = [layers[0].past_keys.shape[1] for layers in caches]
        self.n_filled = max(lengths)
        device, total = blocks.device_of(model), self.n_filled + n_steps
        self.real = torch.ones(len(caches), total, dtype=torch.bool, device=device)
        self.visible = self.real.clone()
        shape = (
            model.cfg.n_layers,
            2,
            len(caches),
            blocks.n_kv_heads(model.cfg),
            total,
            model.cfg.d_head,
        )
        self.cache = torch.zeros(shape, dtype=model.cfg.dtype, device=device)
        for row, (layers, length, span) in enumerate(zip(caches, lengths, hidden, strict=True)):
            start = self.n_filled - length
            self.real[row, :start] = self.visible[row, :start] = False
            self.visible[row, start:][span or slice(0)] = False
            for layer, own in enumerate(layers):
                keys = self._rotated(model.blocks[layer].attn, own.past_keys, 0, None)
                stored = torch.cat([keys, own.past_values]).transpose(1, 2)
                self.cache[layer, :, row, :, start : self.n_filled] = stored

    def keep(self, rows: Sequence[int]) -> None:
        """Drop the other sequences, which have finished."""
        for place, row in enumerate(rows):
            if place != row:
                self.cache[:, :, place] = self.cache[:, :, row]
        self.cache = self.cache[:, :, : len(rows)]
        self.real, self.visible = self.real[list(rows)], self.visible[list(rows)]

    def step(self, tokens: Int[Tensor, " batch"]) -> Float[Tensor, "batch vocab"]:
        model, mask = self.model, self.real[:, : self.n_filled + 1].long()
        residual = blocks.embed(model, tokens[:, None], self.n_filled, mask)
        for layer, block in enumerate(model.blocks):
            with forwards({block.attn: partial(self._attend, layer)}), fused(block):
                residual = block(residual, attention_mask=mask)
        self.n_filled += 1
        return blocks.logits_at(model, residual, [-1])[:, 0]

    def _attend(
        self,
        layer: int,
        attention_mask: Int[Tensor, "batch key"],
        past_kv_cache_entry: None,
        **inputs: Float[Tensor, "batch 1 ..."],
    ) -> Float[Tensor, "batch 1 d_model"]:
        attn, now = self.model.blocks[layer].attn, self.n_filled
        query, key, value = attn.calculate_qkv_matrices(**inputs)
        rotated = self._rotated(attn, torch.cat([query, key], dim=2), now, attention_mask)
        query, key = rotated[:, 0].split([query.shape[2], key.shape[2]], dim=1)
        self.cache[layer, 0, :, :, now], self.cache[layer, 1, :, :, now] = key, value[:, 0]

        seen = slice(max(now + 1 - (blocks.window_of(self.model, layer) or now + 1), 0), now + 1)
        keys, values = self.cache[layer, :, :, :, seen]
        # A KV head's query heads stand where queries would, so that no key is repeated.
        z = F.scaled_dot_product_attention(
            query.unflatten(1, (keys.shape[1], -1)),
            keys,
            values,
            self.visible[:, None, None, seen],
            scale=1 / attn.attn_scale,
        )
        return project_heads(attn, z.flatten(1, 2)[:, None])

    def _rotated(
        self,
        attn: Any,
        x: Float[Tensor, "batch pos head d_head"],
        start: int,
        mask: Int[Tensor, "batch key"] | None,
    ) -> Float[Tensor, "batch pos head d_head"]:
        rotary = self.model.cfg.positional_embedding_type == "rotary"
        return attn.apply_rotary(x, start, mask) if rotary else x
