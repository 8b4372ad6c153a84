"""Ranking the KV heads by how much they need the keys outside a window.

After DuoAttention (Xiao et al., arXiv 2410.10819), each KV head has a gate g, and its output is
g x full + (1 - g) x windowed. They train the gates. Here a head's importance is the fall in KL from
the plain model that is due to its gate, as all gates go from 0 to 1 together. Integrated gradients
give that for every head at once.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from sinklens.analyses.cache.facts import Quiz
from sinklens.engine.gradients import after_last_block, backpropagate, logits_at
from sinklens.engine.layers import embed
from sinklens.engine.sizing import gradient_need, most_tokens
from sinklens.engine.spans import Gates, KVCache, Span
from sinklens.models.backend import Backend
from sinklens.models.backend_choice import backend_for
from sinklens.models.config import n_kv_heads, patternless
from sinklens.models.devices import full_precision
from sinklens.models.hooked.streaming import reserve
from sinklens.models.masks import KeyMask, Window
from sinklens.models.model import Model, device_of
from sinklens.progress import steps

# The midpoints of the two halves of the way from 0 to 1.
GATE_VALUES = (0.25, 0.75)
# What the mean KL at the answers counts for, beside the mean KL at all tokens.
ANSWER_WEIGHT = 0.3


@torch.no_grad()
@full_precision()
def rank_heads(
    model: Model, quizzes: Sequence[Quiz], n_keys: int, first: int
) -> Float[np.ndarray, "layer kv_head"]:
    """Return each KV head's importance in nats. A layer with no attention has NaN."""
    cfg, backend, device = model.cfg, backend_for(model), device_of(model)
    n_tokens = len(quizzes[0].ids)
    reserve(model, gradient_need(cfg, "Ranking the KV heads", n_tokens))
    window = KeyMask(windows=(Window(n_keys, first),))
    importance = torch.zeros(cfg.n_layers, n_kv_heads(cfg), device=device)
    weights = _token_weights(quizzes).to(device)
    batch_size = max(most_tokens(cfg) // n_tokens, 1)
    for start in steps(range(0, len(quizzes), batch_size)):
        rows = slice(start, start + batch_size)
        tokens = torch.tensor([quiz.ids for quiz in quizzes[rows]])
        span = embed(backend, tokens, KVCache())
        divergence = partial(_divergence, backend, after_last_block(backend, span), weights[rows])
        for value in steps(GATE_VALUES):
            gates = torch.full_like(importance, value, requires_grad=True)
            span.gates = Gates(window, gates)
            backpropagate(divergence, backend, span, [gates])
            assert gates.grad is not None
            importance -= gates.grad / len(GATE_VALUES)
    importance[list(patternless(cfg))] = torch.nan
    return importance.numpy(force=True)


def _token_weights(quizzes: Sequence[Quiz]) -> Float[Tensor, "quiz pos"]:
    """Return what the KL at each position counts for."""
    predicts_answer = torch.zeros(len(quizzes), len(quizzes[0].ids))
    for row, quiz in enumerate(quizzes):
        for answer in quiz.answers:
            predicts_answer[row, answer.start - 1 : answer.stop - 1] = 1
    return 1 / predicts_answer.numel() + ANSWER_WEIGHT * predicts_answer / predicts_answer.sum()


def _divergence(
    backend: Backend,
    plain: Span,
    weights: Float[Tensor, "batch pos"],
    logits: Float[Tensor, "batch read vocab"],
    positions: range,
) -> Float[Tensor, ""]:
    """Return the weighted KL from the plain model at these positions, but for a constant."""
    with torch.no_grad():
        wanted = logits_at(backend, plain, positions).softmax(-1)
    cross_entropy = F.cross_entropy(logits.flatten(0, 1), wanted.flatten(0, 1), reduction="none")
    return cross_entropy @ weights[:, positions].flatten().to(cross_entropy)
