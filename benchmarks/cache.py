"""The plan for the KV cache: what its ranking keeps, and what it costs in time and memory."""

import time
from collections.abc import Iterator

import numpy as np
import torch

import sinklens as sl
from benchmarks.measuring import (
    GB,
    SMOLLM2,
    Figure,
    against_the_audit,
    in_fresh_process,
    peak_bytes,
    seconds,
    speed_up,
)
from sinklens.analyses.cache.choice import Ranking, keys_held
from sinklens.analyses.cache.facts import JUDGING_WORDINGS, RANKING_WORDINGS, Quiz, make_quiz
from sinklens.analyses.cache.ranking import ANSWER_WEIGHT, rank_heads
from sinklens.analyses.cache.trials import losses, recalled
from sinklens.engine.gradients import after_last_block, logits_at
from sinklens.engine.layers import embed
from sinklens.engine.spans import KVCache
from sinklens.models.backend_choice import backend_for
from sinklens.models.masks import KeyMask, Window
from sinklens.models.model import Model

N_TOKENS, N_KEYS, FIRST = 192, 32, 4
OTHER_MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "EleutherAI/pythia-410m")


def run() -> Iterator[Figure]:
    for name in (SMOLLM2, *OTHER_MODELS):
        yield from three_quarters_windowed(name)
    yield from against_one_head_at_a_time()
    yield against_the_audit("cache")
    yield long_window()


def _quizzes(windows: list[sl.Pair], use: str) -> list[Quiz]:
    wordings = RANKING_WORDINGS if use == "ranking" else JUDGING_WORDINGS
    quizzes = [make_quiz(window, wordings, 3, N_KEYS, FIRST, f"0 {use}") for window in windows]
    return [quiz for quiz in quizzes if quiz]


def three_quarters_windowed(name: str) -> Iterator[Figure]:
    model = sl.load_model(name, device="cpu")
    windows = sl.make_windows(model, n_tokens=N_TOKENS, limit=12)
    importance = rank_heads(model, _quizzes(windows[:4], "ranking"), N_KEYS, FIRST)
    ranking = Ranking(importance, keys_held(model, N_TOKENS), FIRST)
    caches = [
        ranking.cache(str(share), "ranked", N_KEYS, round(share * importance.size))
        for share in (0, 0.75, 1)
    ]
    plain, ranked, all_heads = losses(model, windows[4:], caches).mean(0)
    recall = np.nanmean(recalled(model, _quizzes(windows[4:], "judging"), caches[:2]), (0, 1))
    has_targets = name == SMOLLM2
    yield Figure(
        f"Recall with 75% of the KV heads windowed, {name}",
        recall[1],
        f"{recall[0]:.2f} with the whole cache",
        at_least=0.8 if has_targets else 0,
    )
    yield Figure(
        "The loss that this adds, over what windowing all heads adds",
        (ranked - plain) / (all_heads - plain),
        f"{ranked - plain:.3f} against {all_heads - plain:.3f} nats",
        at_most=0.5 if has_targets else float("inf"),
    )


def against_one_head_at_a_time() -> Iterator[Figure]:
    model = sl.load_model(SMOLLM2, device="cpu")
    quizzes = _quizzes(sl.make_windows(model, n_tokens=N_TOKENS, limit=2), "ranking")
    importance = rank_heads(model, quizzes, N_KEYS, FIRST)
    ours = seconds(lambda: rank_heads(model, quizzes, N_KEYS, FIRST))
    start = time.perf_counter()
    divergences = _each_head_alone(model, quizzes, importance.shape)
    yield speed_up("Ranking, over one head at a time", time.perf_counter() - start, ours, 6)
    ours_first, theirs_first = (np.argsort(-scores, None) for scores in (importance, divergences))
    yield Figure(
        "Of the 10 heads that matter most alone, the share in the ranking's first quarter",
        np.isin(theirs_first[:10], ours_first[: importance.size // 4]).mean(),
        f"{len(set(ours_first[:10]) & set(theirs_first[:10]))} are among its first 10",
        at_least=0.8,
    )


def _each_head_alone(model: Model, quizzes: list[Quiz], shape: tuple[int, ...]) -> np.ndarray:
    """Return the ranking's KL with each KV head windowed, and no other."""
    backend, tokens = backend_for(model), torch.tensor([quiz.ids for quiz in quizzes])
    is_answer = torch.zeros(tokens.shape, dtype=torch.bool)
    for row, quiz in enumerate(quizzes):
        is_answer[row, [at - 1 for answer in quiz.answers for at in answer]] = True

    @torch.no_grad()
    def log_probabilities(windowed: np.ndarray) -> torch.Tensor:
        mask = KeyMask(windows=(Window(N_KEYS, FIRST, tuple(map(tuple, windowed.tolist()))),))
        span = after_last_block(backend, embed(backend, tokens, KVCache(), masks=[mask]))
        return logits_at(backend, span, range(N_TOKENS)).log_softmax(-1)

    plain, divergences = log_probabilities(np.zeros(shape, bool)), []
    probabilities = plain.exp()
    for windowed in np.eye(np.prod(shape), dtype=bool).reshape(-1, *shape):
        by_token = (probabilities * (plain - log_probabilities(windowed))).sum(-1)
        divergences.append(float(by_token.mean() + ANSWER_WEIGHT * by_token[is_answer].mean()))
    return np.reshape(divergences, shape)


def long_window() -> Figure:
    taken, peak = in_fresh_process(_rank_a_long_window)
    return Figure("Ranking at 4,096 tokens, peak GB", peak / GB, f"{taken:.0f} s", at_most=6)


def _rank_a_long_window() -> tuple[float, int]:
    model = sl.load_model(SMOLLM2, device="cpu", max_memory="6GB")
    quizzes = _quizzes(sl.make_windows(model, 2 * sl.read_text(), 4096, limit=1), "ranking")
    return seconds(lambda: rank_heads(model, quizzes, N_KEYS, FIRST)), peak_bytes()
