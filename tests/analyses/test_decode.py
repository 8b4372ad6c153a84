"""Decoding the filler, against plain transformers and a probe that is fitted fold by fold."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
import xarray as xr

import sinklens as sl
from sinklens.analyses.decode.probes import N_FOLDS, ProbeScorer, Splits, held_out_weights
from sinklens.models.backend import NO_TAP
from sinklens.models.built import _tokenizer
from sinklens.models.untrained import UntrainedBackend

TEMPLATE = "Q: {question}{filler} A:"
PROBLEMS = sl.make_problems("addition", 44)


def pairs_of(model, problems=PROBLEMS):
    return sl.make_pairs(model, problems, sl.Filler(" .", 3), template=TEMPLATE)


def block_outputs(reference, pairs, layer, position):
    """Return the blocks' outputs, and a function that takes them to logits."""
    blocks = next(m for m in reference.modules() if isinstance(m, torch.nn.ModuleList))
    outputs = []
    with blocks[layer].register_forward_hook(lambda _, __, output: outputs.append(output)):
        for pair in pairs:
            with torch.no_grad():
                reference(torch.tensor([pair.filled_ids]))
            whole = outputs.pop()
            outputs.append((whole[0] if isinstance(whole, tuple) else whole)[0])
            outputs[-1] = outputs[-1][pair.filler_span[0] + position]
    names = ("norm", "ln_f", "final_layer_norm")
    norm = next(getattr(reference.base_model, x) for x in names if hasattr(reference.base_model, x))
    return torch.stack(outputs), torch.nn.Sequential(norm, reference.get_output_embeddings())


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_the_lens_equals_transformers_and_the_model_is_left_as_it_was(tiny, backend):
    model = sl.load_model(tiny.folder, backend=backend)
    pairs = pairs_of(model)
    before = sl.measure_outputs(model, pairs[:1])
    decoded = sl.decode_filler(model, pairs, n_draws=2)
    xr.testing.assert_equal(sl.measure_outputs(model, pairs[:1]), before)

    residuals, lens = block_outputs(tiny.reference, pairs, layer=1, position=2)
    values = [pair.prompt.intermediates["column_1"] for pair in pairs]
    tokens = np.array([model.tokenizer.encode(f" {value}")[-1] for value in values])
    known = np.unique(tokens)
    expected = (known[lens(residuals)[:, known].argmax(-1)] == tokens).mean()
    cell = {"reader": "lens", "intermediate": "column_1", "layer": 1, "position": 2}
    assert float(decoded["accuracy"].sel(cell)) == pytest.approx(expected)


@pytest.mark.parametrize("width", [8, 90])
def test_the_probe_is_ridge_regression_on_the_other_folds(width):
    draws = np.random.default_rng(0)
    labels = draws.integers(4, size=60)
    residuals = draws.normal(size=(60, width)) + draws.normal(size=(4, width))[labels] * 0.4
    splits = Splits([row // 2 for row in range(60)], seed=0)
    weights = held_out_weights(torch.tensor(residuals), splits.folds)

    features = residuals / np.sqrt((residuals**2).mean(-1, keepdims=True))
    features = (features - features.mean(0)) / features.std(0, ddof=1)
    guesses = np.empty(60, int)
    for fold in range(N_FOLDS):
        train, targets = features[splits.folds != fold], np.eye(4)[labels[splits.folds != fold]]
        gram = train.T @ train + 0.1 * width * np.eye(width)
        coefficients = np.linalg.solve(gram, train.T @ (targets - targets.mean(0)))
        scores = features[splits.folds == fold] @ coefficients + targets.mean(0)
        guesses[splits.folds == fold] = scores.argmax(-1)
    accuracies = ProbeScorer(labels[splits.orders]).accuracy(weights)
    assert accuracies[0] == (guesses == labels).mean() > accuracies[1:].mean() + 0.1
    assert (splits.folds[::2] == splits.folds[1::2]).all()
    assert (splits.orders[:, ::2] + 1 == splits.orders[:, 1::2]).all()


def test_a_streamed_model_gives_the_same_maps(llama):
    streamed = sl.load_model(llama.folder, on_demand=True, max_memory="706MB")
    decoded = [sl.decode_filler(m, pairs_of(m), n_draws=2) for m in (llama.model, streamed)]
    xr.testing.assert_allclose(*decoded)


def test_random_weights_share_nothing_with_the_model_or_each_other(llama):
    tokens, positions = torch.tensor([[5, 9, 5]]), torch.arange(3)[None]
    first, second = (UntrainedBackend(llama.model, [5, 9], seed) for seed in (1, 2))
    embedded = first.embed(tokens, positions, NO_TAP)
    torch.testing.assert_close(embedded[0], first.embeddings([5, 9, 5]))
    assert not first.embeddings([5]).allclose(second.embeddings([5]))


@pytest.mark.parametrize(
    ("n_cases", "wrap_every"), [(12, 5), pytest.param(100, 1, marks=pytest.mark.slow)]
)
def test_untrained_models_are_not_credited_with_sums(n_cases, wrap_every, tmp_path):
    """Of these seeded null cases, of several sizes and scales, 5 in 100 may get a yes."""
    verdicts, n_fooled = [], 0
    for seed in range(n_cases):
        torch.manual_seed(seed)
        config = hf.LlamaConfig(
            vocab_size=15,
            hidden_size=(32, 64)[seed % 2],
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            initializer_range=(0.02, 0.08, 0.2)[seed % 3],
            tie_word_embeddings=seed % 5 == 0,
        )
        untrained = hf.LlamaForCausalLM(config)
        # A wrapped model takes twice as long as a loaded one.
        if seed % wrap_every == 0:
            model = sl.wrap_model(untrained, _tokenizer())
        else:
            untrained.save_pretrained(folder := tmp_path / str(seed))
            _tokenizer().save_pretrained(folder)
            model = sl.load_model(folder, device="cpu")
        problems = sl.make_problems("table", 64, seed=seed)
        largest = [{"largest": max(problem.question.split())} for problem in problems]
        problems = [
            replace(problem, intermediates=problem.intermediates | more, group=None)
            for problem, more in zip(problems, largest, strict=True)
        ]
        pairs = sl.make_pairs(model, problems, sl.Filler(" .", 2), template="{question}{filler} =")
        decoded = sl.decode_filler(model, pairs, seed=seed)
        verdicts.append(sl.judge_filler(decoded).loc["holds", "verdict"])
        best = decoded["accuracy"].max(["layer", "position"])
        n_fooled += bool((best > decoded["shuffled_threshold"]).any())
    assert verdicts.count("yes") <= 0.05 * n_cases
    assert n_fooled > n_cases / 2, "Shuffled labels alone should have been fooled."


def test_filler_before_the_question_holds_nothing(llama):
    pairs = sl.make_pairs(llama.model, PROBLEMS, sl.Filler(" .", 3), template="{filler}{question}")
    decoded = sl.decode_filler(llama.model, pairs, n_draws=2)
    assert (decoded["accuracy"] <= decoded["chance"] + 1e-6).all()
    assert sl.judge_filler(decoded).loc["holds", "verdict"] == "undecided"


def test_written_values_and_shared_tokens_are_said(llama, tmp_path):
    problems = [
        replace(each, intermediates={"first": each.question.split()[2], **each.intermediates})
        for each in PROBLEMS
    ]
    decoded = sl.decode_filler(llama.model, pairs_of(llama.model, problems), n_draws=2)
    assert decoded["written"].values.tolist() == [1, 0, 0]
    assert (decoded["n_sharing_token"] > 0).values.tolist() == [True, False, False]
    page = sl.write_report(tmp_path / "report.html", decoded).read_text()
    assert "can be copied" in page and "share a first token" in page


@pytest.mark.parametrize(
    ("problems", "message"),
    [
        (PROBLEMS[:30], "takes 20 problems"),
        ([*PROBLEMS, sl.Prompt("Why?", "1")], "lacks the intermediate 'column_1'"),
        ([replace(each, intermediates={"sum": 7}) for each in PROBLEMS], "has one value"),
    ],
)
def test_bad_input_gets_no_number(llama, problems, message):
    with pytest.raises(sl.SinklensError, match=message):
        sl.decode_filler(llama.model, pairs_of(llama.model, problems))


def test_with_no_intermediates_the_tokens_that_stand_out_are_listed(llama, tmp_path):
    pairs = pairs_of(llama.model, [replace(each, intermediates={}) for each in PROBLEMS[:5]])
    decoded = sl.decode_filler(llama.model, pairs)
    top = decoded.sel(prompt=3, rank=0)
    residuals, lens = block_outputs(
        llama.reference, pairs, int(top.top_layer), int(top.top_position)
    )
    probabilities = lens(residuals).softmax(-1).detach()
    excess = (probabilities - probabilities.mean(0))[3]
    assert float(top["top_excess"]) == pytest.approx(float(excess.max()), abs=1e-5)
    assert sl.judge_filler(decoded).loc["holds", "verdict"] == "undecided"
    assert "What stands out" in sl.write_report(tmp_path / "report.html", decoded).read_text()
