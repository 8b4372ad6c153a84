"""The analyses on a filler that has another length in each prompt."""

import numpy as np
import pytest
import torch
import xarray as xr
from typer.testing import CliRunner

import sinklens as sl
from sinklens.analyses.answers import score_answers, short_answer
from sinklens.analyses.swap import analysis as swap
from sinklens.analyses.swap.donors import Donor
from sinklens.cli import app
from sinklens.prompts.prompt import as_json_lines
from sinklens.report.topics.decoding import decoding_map
from sinklens.results.findings.filler import holding_positions
from tests.analyses.test_decode import block_outputs
from tests.oracles import cached_run


def problem(row, n_pauses):
    left, right = 1 + row % 4, row // 4
    reasoning = f"{'so ' * n_pauses}it is {left + right}"
    steps = {"sum": left + right}
    return sl.Prompt(f"{left} + {right}", left + right, reasoning=reasoning, intermediates=steps)


PROBLEMS = [problem(row, (2, 0, 5)[row % 3]) for row in range(20)] + [problem(20, 9)]


def lack_a_donor(pairs):
    return [
        not any(
            other.filler_span == pair.filler_span and other.prompt.answer != pair.prompt.answer
            for other in pairs
        )
        for pair in pairs
    ]


@pytest.fixture(scope="module")
def tiny(tiny_of):
    return tiny_of("llama")


@pytest.fixture(scope="module")
def pairs(tiny):
    pairs = sl.make_pairs(
        tiny.model, PROBLEMS, sl.Filler(kind="reasoning"), examples=[problem(23, 1)]
    )
    assert len({len(pair.fillers["filled"]) for pair in pairs[:3]}) == 3
    return pairs


@pytest.fixture(scope="module")
def decoded(tiny, pairs):
    return sl.decode_filler(tiny.model, pairs, layers=[1], n_draws=2)


def test_attention_to_reasoning_and_to_as_many_dots_equals_transformers(tiny, pairs):
    prose = sl.Condition("own", filler=sl.Filler(kind="prose"))
    measured = sl.measure_attention(tiny.model, pairs[:3], controls=["other_filler", prose])
    assert "tokens" not in measured.attrs["own_conditions"]
    for row, pair in enumerate(pairs[:3]):
        start, stop = pair.filler_span
        masses = {
            "filled": measured["filler_mass"],
            "other_filler": measured["control_filler_mass"].sel(control="other_filler"),
        }
        for condition, mass in masses.items():
            with torch.no_grad():
                run = tiny.reference(torch.tensor([pair.ids(condition)]), output_attentions=True)
            expected = torch.cat(run.attentions)[:, :, stop:, start:stop].sum(-1).mean(-1)
            np.testing.assert_allclose(mass[row], expected, atol=2e-5)


@pytest.mark.parametrize(
    "name", ["measure_displacement", "patch_heads", "patch_filler", "hide_filler"]
)
def test_prompts_together_give_what_each_gives_alone(tiny, pairs, name):
    measure = getattr(sl, name)
    together = measure(tiny.model, pairs[:3], layers=[1])
    for row in (1, 2):
        alone = measure(tiny.model, pairs[row : row + 1], layers=[1])
        for variable in alone.data_vars.values():
            if "prompt" in variable.dims and variable.dtype.kind == "f":
                np.testing.assert_allclose(
                    together[variable.name].isel(prompt=[row]), variable, atol=2e-4, rtol=1e-2
                )


def test_a_segment_is_a_share_of_each_prompts_own_reasoning(tiny, pairs):
    patched = sl.patch_filler(tiny.model, pairs[:3], layers=[1], segments=2, answers=False)
    for row, pair in enumerate(pairs[:3]):
        start, stop = pair.filler_span
        second_half = slice(start + (stop - start) // 2, stop)
        source, dots = cached_run(tiny.model, pair.ids("other_filler"))

        def overwrite(residual, hook, span=second_half, dots=dots):
            residual[:, span] = dots[hook.name][:, span]

        hooks = [("blocks.1.hook_resid_pre", overwrite)]
        logprobs, _ = cached_run(tiny.model, pair.filled_ids, hooks)
        expected = float((source - logprobs) @ source.exp())
        assert patched["kl"][row].sel(segment=1).item() == pytest.approx(expected, 1e-3, 1e-7)
    with pytest.raises(sl.SinklensError, match="transplant needs fillers of equal length"):
        sl.patch_filler(tiny.model, pairs[:3], "transplant")


def test_decoding_reads_the_last_tokens_and_flags_what_is_written(tiny, pairs, decoded):
    shortest = min(len(pair.fillers["filled"]) for pair in pairs)
    assert decoded["position"].values.tolist() == list(range(-shortest, 0))
    values = [pair.prompt.intermediates["sum"] for pair in pairs]
    tokens = np.array([tiny.model.tokenizer.encode(f" {value}")[-1] for value in values])
    known = np.unique(tokens)
    for position in (-1, -shortest):
        guesses = []
        for pair in pairs:
            offset = len(pair.fillers["filled"]) + position
            residual, lens = block_outputs(tiny.reference, [pair], 1, offset)
            guesses.append(known[int(lens(residual)[0, known].argmax())])
        accuracy = decoded["accuracy"].sel(reader="lens", position=position).item()
        assert accuracy == pytest.approx((np.array(guesses) == tokens).mean())
    assert decoded["written"].item() == 1
    assert "from the end" in decoding_map(decoded).layout.xaxis.title.text


def test_the_swap_by_position_counts_from_each_prompts_end(pairs, decoded):
    at_the_end = (decoded["position"] == -1) + xr.zeros_like(decoded["accuracy"])
    found = decoded.assign(
        accuracy=at_the_end, threshold=decoded["threshold"] * 0, p_value=decoded["p_value"] * 0
    )
    for pair in pairs[:3]:
        *others, last = range(len(pair.fillers["filled"]))
        parts = swap._parts(pair, Donor(0, ("sum",)), holding_positions(found))
        assert (parts["holding"], parts["other"]) == ([last], others)


def test_the_swap_equals_transformers_and_counts_prompts_without_a_donor(tiny, pairs, monkeypatch):
    logprobs = {}

    def recording(model, trials, conditions):
        scores = score_answers(model, trials, conditions)
        for trial, score in zip(trials, scores, strict=True):
            if trial.index >= 0:
                logprobs[trial.prompt, trial.answer] = score["filled"].logprob
        return scores

    monkeypatch.setattr(swap, "score_answers", recording)
    swapped = sl.swap_filler(tiny.model, pairs)
    assert swapped["follows_donor"].isnull().values.tolist() == lack_a_donor(pairs)
    by_span = {pair.filler_span: pair for pair in pairs if swapped["donor"][pair.index] >= 0}
    assert len({stop - start for start, stop in by_span}) > 2
    for (start, stop), pair in by_span.items():
        donor = pairs[swapped["donor"][pair.index].item()]
        assert donor.filler_span == (start, stop)
        answer = short_answer(pair, donor.prompt.answer)
        with torch.no_grad():
            own, donors = (
                tiny.reference(
                    torch.tensor([run.filled_ids[:stop]]), use_cache=True
                ).past_key_values
                for run in (pair, donor)
            )
            for layer, of_donor in zip(own.layers, donors.layers, strict=True):
                layer.keys[:, :, start:] = of_donor.keys[:, :, start:]
                layer.values[:, :, start:] = of_donor.values[:, :, start:]
            rest = torch.tensor([[*pair.question, *answer.inputs]])
            read = tiny.reference(rest, past_key_values=own).logits[0].log_softmax(-1)
        expected = read[range(-len(answer.scored), 0), list(answer.scored)].sum()
        assert logprobs[pair.prompt, answer] == pytest.approx(float(expected), abs=1e-4)


def test_a_study_in_chunks_gives_what_python_does(tiny, tmp_path):
    (tmp_path / "prompts.jsonl").write_text(as_json_lines(PROBLEMS))
    (tmp_path / "study.toml").write_text(
        f"model = '{tiny.folder}'\nprompts = '{tmp_path / 'prompts.jsonl'}'\nlayers = [1]\n"
        "analyses = ['attention', 'displacement', 'patching', 'swap']\nchunk_size = 8\n"
        "[filler]\nkind = 'reasoning'\n[decode]\nn_draws = 2\n"
        "[patching]\nlimit = 2\nhide = true\ntop_heads = false\n"
    )
    arguments = ["run", str(tmp_path / "study.toml"), "--out", str(tmp_path / "run")]
    ended = CliRunner().invoke(app, arguments)
    assert ended.exit_code == 0, ended.output
    run = sl.load_run(tmp_path / "run")
    pairs = sl.make_pairs(tiny.model, PROBLEMS, sl.Filler(kind="reasoning"))
    attention = sl.measure_attention(tiny.model, pairs, layers=[1], controls=[])
    np.testing.assert_allclose(run["attention"]["filler_mass"], attention["filler_mass"], atol=1e-5)
    segments = sl.patch_filler(tiny.model, pairs[:2], layers=[1], segments=3)
    np.testing.assert_allclose(run["filler_segments"]["kl"], segments["kl"], atol=1e-6)
    assert run["decode"]["position"].max() == -1
    assert run["swap"]["follows_donor"].isnull().values.tolist() == lack_a_donor(pairs)
    doubled = xr.concat([run["swap"]] * 2, "prompt").assign_coords(prompt=range(42))
    counted = f"leaves out {2 * sum(lack_a_donor(pairs))} of 42"
    assert counted in sl.judge_filler(doubled).loc["uses"].to_csv()
