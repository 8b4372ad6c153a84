"""The lines that load a plan for the KV cache, run in real kvpress by `make test-kvpress`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import sinklens as sl
from sinklens.analyses.cache.choice import Ranking, keys_held
from sinklens.analyses.cache.facts import JUDGING_WORDINGS, RANKING_WORDINGS, make_quiz
from sinklens.analyses.cache.ranking import rank_heads
from sinklens.analyses.cache.trials import recalled
from sinklens.results.kvpress_lines import KVPRESS_ARCHITECTURES, KVPRESS_LINES
from tests.conftest import REAL_MODELS
from tests.tiny import save_tiny, tokenizer_of

PACKAGES = os.environ.get("SINKLENS_TEST_KVPRESS")
pytestmark = pytest.mark.skipif(not PACKAGES, reason="run by make test-kvpress")

CONTEXT = "A box holds 12 eggs. Sam has 9 pens and loses 2. " * 3
QUESTION = "How many eggs?"
FIRST, TINY_WINDOW = 4, 8

# A family, what is changed in its config, and how many of its KV heads are windowed.
# None leaves that to plan_cache.
CASES = {
    "planned": ("llama", {}, None),
    "llama": ("llama", {}, 4),
    "no head": ("llama", {}, 0),
    "every head": ("llama", {}, 6),
    "one KV head": ("llama", {"num_key_value_heads": 1}, 2),
    "mistral": ("mistral", {}, 3),
    "phi3": ("phi3", {}, 3),
    "qwen2": ("qwen2", {}, 1),
    "qwen3": ("qwen3", {}, 5),
}


def plan_of(places, n_windowed, n_keys):
    heads = ("layer", "kv_head")
    return xr.Dataset(
        {"place": (heads, places), "windowed": (heads, places < n_windowed)},
        attrs={
            "analysis": "cache",
            "first_keys": FIRST,
            "recent_keys": n_keys,
            "window_tokens": 192,
        },
    )


def job_of(plan, folder, model_name, **more):
    sl.write_plan(folder, plan)
    texts = {"lines": KVPRESS_LINES, "context": CONTEXT, "question": QUESTION}
    return texts | {"folder": str(folder), "model_name": str(model_name)} | more


def in_kvpress(jobs, folder):
    """Run all the jobs in one interpreter, since it takes long to start."""
    files = folder / "jobs.pt", folder / "outcomes.pt"
    torch.save(jobs, files[0])
    # -P keeps the modules of tests/ from shadowing anything.
    command = [sys.executable, "-P", Path(__file__).with_name("in_kvpress.py"), *files]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": Path(PACKAGES).resolve()}, check=True)
    return torch.load(files[1])


@pytest.fixture(scope="module")
def tiny_runs(tmp_path_factory):
    """Each case's transformers model, its plan, and what kvpress gave."""
    models, folders, plans = {}, {}, {}
    for name, (family, changes, n_windowed) in CASES.items():
        folders[name] = tmp_path_factory.mktemp(family)
        # kvpress hides a key by putting one there that all of the question's queries point away
        # from. In a narrow head there is no such key.
        models[name] = save_tiny(family, folders[name], head_dim=128, **changes)
        if n_windowed is None:
            model = sl.load_model(folders[name], device="cpu")
            windows = sl.make_windows(model, n_tokens=96, limit=2)
            plans[name] = sl.plan_cache(model, windows, TINY_WINDOW, FIRST)
        else:
            config = models[name].config
            shape = config.num_hidden_layers, config.num_key_value_heads
            places = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape)
            plans[name] = plan_of(places, n_windowed, TINY_WINDOW)
    jobs = {
        name: job_of(plan, tmp_path_factory.mktemp("plan"), folders[name])
        for name, plan in plans.items()
    }
    outcomes = in_kvpress(jobs, tmp_path_factory.mktemp("kvpress"))
    return {name: (models[name], plans[name], outcomes[name]) for name in plans}


@torch.no_grad()
def evicted_once(model, windowed, context_ids, later_ids):
    """Return the logits after the context, if windowed heads lose its middle once it is read."""
    n_context, n_tokens = len(context_ids), len(context_ids) + len(later_ids)
    n_heads = model.config.num_attention_heads

    def hide_the_middle(attention, args, kwargs):
        heads = torch.tensor(windowed[attention.layer_idx])
        heads = heads.repeat_interleave(n_heads // len(heads))
        mask = kwargs["attention_mask"].expand(1, n_heads, n_tokens, n_tokens).clone()
        mask[0, heads, n_context:, FIRST : n_context - TINY_WINDOW] = -torch.inf
        return args, kwargs | {"attention_mask": mask}

    hooks = [
        layer.self_attn.register_forward_pre_hook(hide_the_middle, with_kwargs=True)
        for layer in model.model.layers
    ]
    try:
        return model(torch.tensor([context_ids + later_ids])).logits[0, n_context:]
    finally:
        for hook in hooks:
            hook.remove()


@pytest.mark.parametrize("case", CASES)
def test_kvpress_evicts_from_the_plans_heads_once_after_the_context(tiny_runs, case):
    model, plan, outcome = tiny_runs[case]
    windowed = plan["windowed"].transpose("layer", "kv_head").values
    np.testing.assert_array_equal(outcome["streaming_mask"].cpu(), windowed)

    expected = evicted_once(model, windowed, *outcome["ids"])
    torch.testing.assert_close(outcome["logits"], expected, atol=1e-4, rtol=0)
    whole = evicted_once(model, np.zeros_like(windowed), *outcome["ids"])
    assert ((expected - whole).abs().max() > 1e-2) == windowed.any()


def test_the_lines_give_the_greedy_answer_of_the_trimmed_cache(tiny_runs):
    model, plan, outcome = tiny_runs["llama"]
    context_ids, question_ids = outcome["ids"]
    answer = []
    # The pipeline writes at most 50 tokens.
    while len(answer) < 50 and model.config.eos_token_id not in answer:
        logits = evicted_once(model, plan["windowed"].values, context_ids, question_ids + answer)
        answer.append(int(logits[-1].argmax()))
    assert outcome["answer"] == tokenizer_of("llama").decode(answer, skip_special_tokens=True)


def test_kvpress_masks_keys_and_frees_none(tiny_runs):
    _, _, outcome = tiny_runs["every head"]
    assert set(outcome["keys_held"]) == {sum(map(len, outcome["ids"]))}


def test_every_architecture_that_is_named_was_run_and_is_supported(tiny_runs):
    assert {type(model).__name__ for model, _, _ in tiny_runs.values()} == {*KVPRESS_ARCHITECTURES}
    assert all(outcome["is_supported"] for _, _, outcome in tiny_runs.values())


def split_before_the_questions(quiz):
    """Return a quiz's tokens before the first question's cue, and the rest."""
    text, start = quiz.window.tokenizer.decode, quiz.answers[0].start
    cues = tuple(f" {cue}" for cue, _ in JUDGING_WORDINGS)
    cut = next(at for at in reversed(range(start)) if text(quiz.ids[at:start]) in cues)
    return list(quiz.ids[:cut]), list(quiz.ids[cut:])


def recall_in_kvpress(quizzes, outcome):
    is_recalled = []
    for quiz, greedy in zip(quizzes, outcome["greedy"], strict=True):
        # Each prediction is of the token that follows, and the last is of none in the quiz.
        predicted = [*quiz.ids[: len(quiz.ids) - len(greedy) + 1], *greedy]
        is_recalled += [all(predicted[at] == quiz.ids[at] for at in span) for span in quiz.answers]
    return np.mean(is_recalled)


def test_a_real_model_recalls_in_kvpress_what_it_recalls_here(real, tmp_path):
    model, n_keys = real("smollm2"), 32
    windows = sl.make_windows(model, n_tokens=192, limit=12)
    ranked_on = [make_quiz(text, RANKING_WORDINGS, 3, n_keys, FIRST, "0") for text in windows[:4]]
    quizzes = [make_quiz(text, JUDGING_WORDINGS, 3, n_keys, FIRST, "0") for text in windows[4:]]
    ranking = Ranking(rank_heads(model, ranked_on, n_keys, FIRST), keys_held(model, 192), FIRST)
    counts = {"three quarters": 68, "all": 90}

    caches = [ranking.cache(name, "plan", n_keys, count) for name, count in counts.items()]
    ours = dict(zip(counts, np.nanmean(recalled(model, quizzes, caches), (0, 1)), strict=True))
    token_ids = [split_before_the_questions(quiz) for quiz in quizzes]
    plans = {name: plan_of(ranking.places(n_keys), count, n_keys) for name, count in counts.items()}
    jobs = {
        name: job_of(plan, tmp_path / name, REAL_MODELS["smollm2"], token_ids=token_ids)
        for name, plan in plans.items()
    }
    outcomes = in_kvpress(jobs, tmp_path)
    theirs = {name: recall_in_kvpress(quizzes, outcome) for name, outcome in outcomes.items()}

    print(f"Recall in sinklens: {ours}. In kvpress: {theirs}.")
    # The two need not agree fact by fact, since kvpress reads the context whole.
    assert theirs == pytest.approx(ours, abs=0.15)
    assert theirs["three quarters"] > theirs["all"] + 0.5
