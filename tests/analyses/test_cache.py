"""The plan for the KV cache, against plain transformers."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

import sinklens as sl
from sinklens.analyses.cache import choice
from sinklens.analyses.cache.facts import JUDGING_WORDINGS, RANKING_WORDINGS, Quiz, make_quiz
from sinklens.analyses.cache.ranking import ANSWER_WEIGHT, GATE_VALUES, rank_heads
from sinklens.analyses.cache.trials import TrimmedCache, losses, recalled
from tests.families import save_released

N_TOKENS, N_KEYS, FIRST = 96, 8, 2


class Gated(TorchFunctionMode):
    """Mixes each pattern with its windowed one, at transformers' own softmax."""

    def __init__(self, gates, n_tokens):
        super().__init__()
        self.gates, self.n_tokens = iter(gates), n_tokens

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_softmax = func in (F.softmax, torch.softmax, torch.Tensor.softmax)
        if not is_softmax or args[0].ndim != 4 or args[0].shape[-2] != self.n_tokens:
            return func(*args, **kwargs)
        scores, key = args[0], torch.arange(self.n_tokens)
        hidden = (key <= key[:, None] - N_KEYS) & (key >= FIRST)
        hidden = F.pad(hidden, (0, scores.shape[-1] - self.n_tokens))
        windowed = func(scores.masked_fill(hidden, -torch.inf), *args[1:], **kwargs)
        gates = next(self.gates)
        gates = gates.repeat_interleave(scores.shape[1] // len(gates))[:, None, None]
        return gates * func(*args, **kwargs) + (1 - gates) * windowed


def gated_logits(reference, ids, gates):
    with Gated(gates, len(ids)):
        return reference(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def expected_importance(reference, quiz, shape):
    weights = torch.full([len(quiz.ids)], 1 / len(quiz.ids))
    answers = [at - 1 for answer in quiz.answers for at in answer]
    weights[answers] += ANSWER_WEIGHT / len(answers)
    plain = gated_logits(reference, quiz.ids, torch.ones(shape)).detach().log_softmax(-1)
    importance = torch.zeros(shape)
    for value in GATE_VALUES:
        gates = torch.full(shape, value, requires_grad=True)
        gated = gated_logits(reference, quiz.ids, gates).log_softmax(-1)
        divergence = (plain.exp() * (plain - gated)).sum(-1) @ weights
        importance -= torch.autograd.grad(divergence, gates)[0] / len(GATE_VALUES)
    return importance.numpy()


def check_against_transformers(model, reference):
    (window,) = sl.make_windows(model, n_tokens=N_TOKENS, limit=1)
    quiz = make_quiz(window, RANKING_WORDINGS, 2, N_KEYS, FIRST, "test")
    importance = rank_heads(model, [quiz], N_KEYS, FIRST)
    attends = ~np.isnan(importance[:, 0])
    expected = expected_importance(reference, quiz, importance[attends].shape)
    np.testing.assert_allclose(importance[attends], expected, atol=2e-3 * abs(expected).max())

    windowed = np.random.default_rng(0).random(importance.shape) < 0.6
    cache = TrimmedCache("some", "random", N_KEYS, FIRST, windowed)
    logits = gated_logits(reference, window.plain_ids, torch.tensor(~windowed[attends]).float())
    loss = F.cross_entropy(logits[:-1], torch.tensor(window.plain_ids[1:])).item()
    assert losses(model, [window], [cache]).item() == pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_the_ranking_and_the_loss_equal_transformers(tiny, backend):
    model = sl.load_model(tiny.folder, device="cpu", backend=backend)
    check_against_transformers(model, tiny.reference)


@pytest.mark.parametrize("name", ["Mistral", "Gemma 2", "gpt-oss", "Qwen3.5", "LFM2"])
def test_the_same_with_sliding_layers_learned_sinks_experts_and_recurrent_layers(name, tmp_path):
    reference = save_released(name, tmp_path)
    check_against_transformers(sl.load_model(tmp_path, device="cpu"), reference)


def test_long_windows_are_ranked_in_blocks_with_the_same_result(llama, monkeypatch):
    monkeypatch.setattr("sinklens.engine.attention._GATED_QUERIES", 20)
    monkeypatch.setattr("sinklens.engine.gradients._LOGITS_AT_ONCE", 25 * llama.model.cfg.d_vocab)
    monkeypatch.setattr("sinklens.models.kernels._FEWEST_WEIGHTS", 1)
    check_against_transformers(llama.model, llama.reference)


def test_a_fact_is_recalled_only_if_greedy_decoding_gives_all_of_it(llama):
    (window,) = sl.make_windows(llama.model, n_tokens=40, limit=1)
    ids = window.plain_ids
    for _ in range(6):
        ids.append(int(llama.reference(torch.tensor([ids])).logits[0, -1].argmax()))
    ids[-1] += 1
    quiz = Quiz(window, tuple(ids), [range(40, 43), range(44, 46), range(44, 45)], [0, 0, 0])
    whole = TrimmedCache("plain", "plain", 8, 0, np.zeros((1, 1), bool))
    assert recalled(llama.model, [quiz], [whole]).ravel().tolist() == [1, 0, 1]


@given(st.integers(1, 70), st.integers(0, 9), st.integers(0, 99))
def test_every_fact_is_stated_once_outside_the_trimmed_cache(tiny_of, n_keys, first, seed):
    (window,) = sl.make_windows(tiny_of("llama").model, n_tokens=200, limit=1)
    quiz = make_quiz(window, JUDGING_WORDINGS, 3, n_keys, first, str(seed))
    assert len(quiz.ids) == 200
    assert list(quiz.ids[: max(first, 4)]) == window.plain_ids[: max(first, 4)]
    for answer, distance in zip(quiz.answers, quiz.distances, strict=True):
        stated = range(answer.start - distance, answer.stop - distance)
        assert [quiz.ids[at] for at in stated] == [quiz.ids[at] for at in answer]
        assert first <= stated.start and stated.stop <= quiz.answers[0].start - n_keys


@pytest.mark.parametrize(
    ("most_by_loss", "most_by_recall", "expected"),
    [({8: 3, 32: 6}, 8, (32, 6)), ({8: 5, 32: 6}, 8, (8, 5)), ({8: 8, 32: 8}, 2, (8, 2))],
)
def test_the_smallest_cache_that_passes_is_chosen(
    llama, monkeypatch, most_by_loss, most_by_recall, expected
):
    def made_up_losses(model, windows, caches):
        return np.array([0.04 if caches[0].windowed.sum() <= most_by_loss[caches[0].n_keys] else 1])

    def made_up_recall(model, quizzes, cache):
        return float(cache.windowed.sum() <= most_by_recall)

    monkeypatch.setattr(choice, "losses", made_up_losses)
    monkeypatch.setattr(choice, "chance_of_recall", made_up_recall)
    n_layers = llama.model.cfg.n_layers
    importance = np.full((n_layers, 4), 99.0)
    importance[:2] = np.arange(8).reshape(2, 4)[::-1]
    ranking = choice.Ranking(importance, np.array([100.0, 100] + [0] * (n_layers - 2)), 0)
    quiz = Quiz(llama.pairs[0], (0,) * 100, [], [])
    plan = choice.choose_plan(llama.model, ranking, [quiz], [8, 32], 0.05, 0.9)
    assert (plan.n_keys, plan.windowed.sum()) == expected
    assert sorted(importance[plan.windowed]) == list(range(expected[1]))


@pytest.fixture(scope="module")
def planned(tiny_of):
    model = tiny_of("gemma3").model
    windows = sl.make_windows(model, n_tokens=N_TOKENS, limit=4)
    return model, windows, sl.plan_cache(model, windows, 24, FIRST, tolerance=1, context=200)


def test_the_plan_is_judged_on_other_windows_as_measure_loss_would(planned):
    model, windows, result = planned
    plan = sl.keep_window(24, FIRST, "plan", heads=result["windowed"])
    expected = sl.measure_loss(model, windows[1:], [plan])["loss"]
    np.testing.assert_allclose(result["loss"].sel(condition=["plain", "plan"]), expected, atol=1e-5)
    assert result["prompt"].values.tolist() == [1, 2, 3]


def test_a_sliding_layer_holds_only_its_own_window(planned, tiny_of):
    _, _, result = planned
    config = tiny_of("gemma3").reference.config
    is_sliding = np.array(config.layer_types) == "sliding_attention"
    assert is_sliding.any() and config.sliding_window <= 24 + FIRST
    assert result["windowed"].any("kv_head").values.tolist() == (~is_sliding).tolist()
    per_key = 2 * config.head_dim * 2
    whole = config.num_key_value_heads * np.where(is_sliding, config.sliding_window, 200).sum()
    saved = int(result["windowed"].sum()) * (200 - 24 - FIRST)
    assert result.attrs["whole_bytes"] == per_key * whole
    assert result.attrs["plan_bytes"] == per_key * (whole - saved)


def test_the_export_windows_the_heads_of_the_plan_and_spares_other_files(planned, tmp_path):
    result = planned[2]
    for _ in range(2):
        table, config_file = sl.write_plan(tmp_path, result)
    scores, config = np.loadtxt(table, delimiter="\t", ndmin=2), json.loads(config_file.read_text())
    assert (config["sink_size"], config["recent_size"]) == (FIRST, 24)
    assert 0 <= scores.min() < scores.max() <= 1 and len(np.unique(scores)) == scores.size
    n_windowed = round(scores.size * config["head_compression_ratio"])
    assert ((scores < np.sort(scores, None)[n_windowed]) == result["windowed"]).all()

    config_file.write_text('{"sink_size": 128}')
    with pytest.raises(sl.SinklensError, match="not a plan that sinklens wrote"):
        sl.write_plan(tmp_path, result)
    assert config_file.read_text() == '{"sink_size": 128}'


def test_the_command_stores_what_python_gives(cli, llama, tmp_path):
    flags = ["--model", llama.folder, "--out", tmp_path, "--window-tokens", N_TOKENS, "--limit", 3]
    for size in (8, 16):
        ran = cli("run", "cache", *flags, "--set", f"cache.window={size}", "--overwrite")
        assert ran.exit_code == 0, ran.output
        config = json.loads((tmp_path / "duo-attention/config.json").read_text())
        assert (config["sink_size"], config["recent_size"]) == (4, size)
    expected = sl.plan_cache(llama.model, sl.make_windows(llama.model, None, N_TOKENS, limit=3), 16)
    stored = sl.load_run(tmp_path)
    np.testing.assert_allclose(stored["cache"]["importance"], expected["importance"], atol=1e-6)
    assert stored["cache"]["windowed"].dtype == bool and "head_scores" in stored


@pytest.mark.parametrize(
    ("n_windows", "options", "cause"),
    [
        (1, {"window": 8}, "judged on others"),
        (2, {"window": 90}, "no room for a fact"),
        (2, {"window": 0}, "window cannot be 0"),
        (2, {"window": 8, "tolerance": 5}, "tolerance cannot be 5"),
    ],
)
def test_what_cannot_be_planned_is_refused(llama, n_windows, options, cause):
    windows = sl.make_windows(llama.model, n_tokens=N_TOKENS, limit=n_windows)
    with pytest.raises(sl.SinklensError, match=cause):
        sl.plan_cache(llama.model, windows, **options)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("GPT-J", "does not show its keys"), ("DeepSeek-V3", "latent"), ("Gemma 4", "reuse")],
)
def test_a_model_with_no_cache_for_each_head_is_refused(name, cause, tmp_path):
    save_released(name, tmp_path)
    model = sl.load_model(tmp_path, device="cpu")
    with pytest.raises(sl.SinklensError, match=cause):
        sl.plan_cache(model, sl.make_windows(model, n_tokens=N_TOKENS, limit=2), 8)


def test_prompts_and_hooked_models_and_too_little_memory_are_refused(llama, cli, tmp_path):
    with pytest.raises(sl.SinklensError, match="make_windows"):
        sl.plan_cache(llama.model, llama.pairs)
    windows = sl.make_windows(llama.model, n_tokens=N_TOKENS, limit=2)
    hooks = [("blocks.0.attn.hook_z", lambda z, hook: z)]
    with llama.model.hooks(hooks), pytest.raises(sl.SinklensError, match="Remove the hooks"):
        sl.plan_cache(llama.model, windows, 8)
    ran = cli("run", "cache", "--model", llama.folder, "--out", tmp_path, "--max-memory", "1MB")
    assert ran.exit_code and "needs about" in ran.output and not list(tmp_path.iterdir())
