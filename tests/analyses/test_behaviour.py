import json
import shutil
from itertools import combinations

import numpy as np
import pytest
import torch
import transformers as hf
import xarray as xr
from scipy.stats import binomtest
from transformer_lens import HookedTransformer

import sinklens as sl
from sinklens.analyses import behaviour
from sinklens.analyses import sweep as sweeps
from sinklens.engine.generation import choose_tokens
from sinklens.report.page import write_report
from tests.conftest import REAL_MODELS
from tests.oracles import hook_count, transformers_run

ALONE = {"controls": (), "arm": False}


def new_ids(result, prompt, condition):
    ids = result.generated_ids.sel(prompt=prompt, condition=condition, sample=0).values
    return ids[ids >= 0].tolist()


def transformers_greedy(reference, ids, n_tokens, stop):
    tokens = torch.tensor([ids])
    options = {
        "max_new_tokens": n_tokens,
        "do_sample": False,
        "eos_token_id": stop,
        "pad_token_id": 2,
    }
    return reference.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[
        0, len(ids) :
    ].tolist()


@pytest.mark.parametrize("batch_size", [1, 3])
def test_greedy_output_equals_transformers(tiny, batch_size, monkeypatch):
    # One of its own early tokens stops the first sequence, so that the batch shrinks.
    stop = [transformers_greedy(tiny.reference, tiny.pairs[0].filled_ids, 3, 2)[-1]]
    monkeypatch.setattr(behaviour, "stop_tokens", lambda model: set(stop))
    result = sl.measure_behaviour(
        tiny.model, tiny.pairs, max_new_tokens=10, batch_size=batch_size, **ALONE
    )
    for pair in tiny.pairs:
        for condition in ("plain", "filled"):
            expected = transformers_greedy(tiny.reference, pair.ids(condition), 10, stop)
            assert new_ids(result, pair.index, condition) == expected
    assert result.finished.sel(prompt=0, condition="filled") == 1


@pytest.mark.slow
def test_smollm2s_greedy_output_equals_transformers(real):
    reference = hf.AutoModelForCausalLM.from_pretrained(REAL_MODELS["smollm2"], dtype=torch.float32)
    pairs = sl.make_pairs(real("smollm2"))[:2]
    result = sl.measure_behaviour(real("smollm2"), pairs, max_new_tokens=12, **ALONE)
    for pair in pairs:
        assert new_ids(result, pair.index, "filled") == transformers_greedy(
            reference, pair.filled_ids, 12, 2
        )


def test_the_position_control_stays_hidden_while_generating(tiny):
    result = sl.measure_behaviour(
        tiny.model, tiny.pairs, controls=["position"], arm=False, max_new_tokens=5
    )
    pair, generated = tiny.pairs[0], new_ids(result, 0, "position")
    logits = transformers_run(
        tiny.reference, pair.filled_ids + generated[:-1], pair.filler_span
    ).logits
    assert logits[-len(generated) :].argmax(-1).tolist() == generated


def test_arm_as_a_condition_equals_arm_around_transformer_lens_generate(tiny):
    model, pair = tiny.model, tiny.pairs[0]
    result = sl.measure_behaviour(model, tiny.pairs, controls=(), max_new_tokens=6)
    assert hook_count(model) == 0
    with sl.arm(model):
        hooked = sl.measure_behaviour(model, [pair], max_new_tokens=6, **ALONE)
        theirs = model.generate(
            torch.tensor([pair.plain_ids]), 6, do_sample=False, verbose=False, stop_at_eos=False
        )
    expected = theirs[0, len(pair.plain_ids) :].tolist()
    assert new_ids(result, 0, "arm") == new_ids(hooked, 0, "plain") == expected


def test_samples_are_seeded_and_independent_of_the_batch(llama):
    options = {"max_new_tokens": 4, "n_samples": 3, "temperature": 1.0, **ALONE}
    first, again, other = (
        sl.measure_behaviour(
            llama.model, llama.pairs, batch_size=size, seed=seed, **options
        ).generated_ids
        for size, seed in ((9, 0), (2, 0), (9, 1))
    )
    assert first.equals(again) and not first.equals(other)
    assert not first.sel(sample=0, drop=True).equals(first.sel(sample=1, drop=True))


def test_sampling_follows_temperature_and_top_p():
    logits = 2 * torch.tensor([0.1, 0.5, 0.3, 0.1]).log().expand(2000, -1)
    chosen = choose_tokens(logits, [np.random.default_rng(0)] * 2000, temperature=2.0, top_p=0.7)
    np.testing.assert_allclose(chosen.bincount(minlength=4) / 2000, [0, 5 / 8, 3 / 8, 0], atol=0.03)


@pytest.mark.parametrize("top_p", [0.01, 0.9, 1.0])
def test_a_sample_is_numpys_choice_from_transformers_distribution(top_p):
    logits = 3 * torch.randn(100, 50, generator=torch.Generator().manual_seed(0))
    chances = hf.TopPLogitsWarper(top_p)(None, logits.double() / 0.7).softmax(-1).numpy()
    expected = [np.random.default_rng(row).choice(50, p=chances[row]) for row in range(100)]
    draws = [np.random.default_rng(row) for row in range(100)]
    assert choose_tokens(logits, draws, 0.7, top_p).tolist() == expected


def test_accuracy_and_pass_at_k_follow_from_the_grades(llama, monkeypatch):
    grades = iter(["right", "wrong", "unreadable", "right", "wrong"] * 2)
    monkeypatch.setattr(behaviour, "outcome", lambda *_, **__: next(grades))
    pairs = sl.make_pairs(llama.model, [sl.Prompt("Why?", "1"), "How?"])
    result = sl.measure_behaviour(
        llama.model, pairs, max_new_tokens=1, n_samples=5, temperature=1.0, **ALONE
    )
    expected = [
        np.mean([any(each) for each in combinations([1, 0, 0, 1, 0], k)]) for k in (1, 2, 4, 5)
    ]
    np.testing.assert_allclose(result.pass_at_k[0, 0], expected)
    assert result.accuracy[0, 0] == pytest.approx(0.4)
    assert result.unreadable[0, 0] == pytest.approx(0.2) and result.unreadable[1].isnull().all()
    assert result.accuracy[1].isnull().all() and result.pass_at_k[1].isnull().all()


def test_cut_off_and_unreadable_answers_reach_the_summary_and_the_page(
    llama, monkeypatch, tmp_path
):
    def said(text, *stop):
        return [*llama.model.tokenizer.encode(text, add_special_tokens=False), *stop]

    generated = [said("It is 7", 2), said("It is 7"), said("Hm", 2), said("(B) so")]
    monkeypatch.setattr(behaviour, "generate", lambda *_: generated)
    prompts = [sl.Prompt("Why?", "7")] * 3 + [sl.Prompt("Gas?", "B", choices=("iron", "neon"))]
    pairs = sl.make_pairs(llama.model, prompts)
    result = sl.measure_behaviour(llama.model, pairs, max_new_tokens=12, **ALONE)
    expected = {"accuracy": [1, 0, 0, 1], "unfinished": [0, 1, 0, 1], "unreadable": [0, 1, 1, 0]}
    summary = sl.summarize(result).query("condition == 'plain'").set_index("variable")
    interval = binomtest(2, 4).proportion_ci(method="wilson")
    for name, shares in expected.items():
        assert result[name].sel(condition="plain").values.tolist() == shares
        assert summary.loc[name, ["ci_low", "ci_high"]].tolist() == pytest.approx(list(interval))
    page = write_report(tmp_path / "report.html", result).read_text(encoding="utf-8")
    for run in ("plain", "filler"):
        assert f"<tr><td>{run}</td>{3 * '<td>50% [15%, 85%]</td>'}</tr>" in page
    assert "cut off by the limit of 12 tokens</td><td>50% [15%, 85%]" in page
    assert "Gas?\nA. iron\nB. neon" in page and "no answer, cut off" in page


@pytest.mark.filterwarnings("ignore:HookedTransformer is deprecated")
@pytest.mark.parametrize("own_model", [False, True])
@pytest.mark.parametrize(
    ("file", "change", "more"),
    [
        ("generation_config.json", {"eos_token_id": [7, 8]}, {7, 8}),
        ("config.json", {"eos_token_id": 7}, {7}),
        ("config.json", {"text_config": {"eos_token_id": [7]}}, {7}),
        (None, "{% for m in messages %}{{ m.content }}<|turn|>\n{% endfor %}", {1}),
        (None, "{% for m in messages %}<|turn|>{{ m.content }}\n{% endfor %}", set()),
    ],
)
def test_stop_tokens_are_found_wherever_they_are_kept(
    llama, tmp_path, own_model, file, change, more
):
    folder = shutil.copytree(llama.folder, tmp_path / "model")
    if not file:
        (folder / "chat_template.jinja").write_text(change)
    model = sl.load_model(folder, device="cpu")
    if file:
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | change))
    if own_model:
        model = HookedTransformer(model.cfg, tokenizer=model.tokenizer)
    assert behaviour.stop_tokens(model) == {2} | more


def test_outputs_equal_transformers(tiny):
    result, pair = sl.measure_outputs(tiny.model, tiny.pairs, controls=sl.CONTROLS), tiny.pairs[1]
    plain = transformers_run(tiny.reference, pair.plain_ids).logits[-1].log_softmax(-1)
    for condition in result.condition.values.tolist():
        ids, hidden = pair.ids(condition), pair.filler_span if condition == "position" else None
        logprobs = transformers_run(
            tiny.reference, [*ids, *pair.answer_inputs], hidden
        ).logits.log_softmax(-1)
        gold = logprobs[range(-len(pair.answer.scored), 0), list(pair.answer.scored)].sum()
        kl = (plain.exp() * (plain - logprobs[len(ids) - 1])).sum()
        cell = result.sel(prompt=1, condition=condition)
        np.testing.assert_allclose([cell.kl, cell.answer_logprob], [kl, gold], atol=1e-4)


def test_a_sweep_equals_single_runs_and_computes_the_plain_run_once(llama, monkeypatch):
    passes, run_pass = [], sweeps.run_pass
    monkeypatch.setattr(
        sweeps, "run_pass", lambda *a: passes.extend(a[3][0].conditions) or run_pass(*a)
    )
    prompts = [pair.prompt for pair in llama.pairs]
    sweep = sl.measure_sweep(
        llama.model,
        prompts,
        lengths=[0, 6],
        fillers=[" /", " ?"],
        places=["between", "after"],
        max_new_tokens=2,
    )
    # A length of 0 is the plain run.
    assert passes == ["plain"] + ["filled"] * 4
    assert abs(sweep.sel(length=0).to_array()).max() < 1e-4
    pairs = sl.make_pairs(llama.model, prompts, sl.Filler(" ?", 6), place="after")
    outputs, dose = (
        sl.measure_outputs(llama.model, pairs),
        sweep.sel(length=6, filler='" ?"', place="after", drop=True),
    )
    change = outputs.answer_logprob.diff("condition").squeeze(drop=True)
    mass = sl.measure_attention(llama.model, pairs).filler_mass.mean(("layer", "head"))
    xr.testing.assert_allclose(dose.kl, outputs.kl.sel(condition="filled", drop=True), atol=1e-5)
    xr.testing.assert_allclose(dose.answer_logprob_change, change, atol=1e-4)
    xr.testing.assert_allclose(dose.filler_mass, mass, atol=1e-5)
    before, after = (
        transformers_run(llama.reference, ids).z[:, -1]
        for ids in (pairs[0].plain_ids, pairs[0].filled_ids)
    )
    assert dose.relative_norm[0] == pytest.approx(
        ((after - before).norm(dim=-1) / before.norm(dim=-1)).mean().item(), 1e-3
    )
