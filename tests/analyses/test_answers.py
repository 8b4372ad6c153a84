"""Short answers and the protocol, against greedy decoding in plain transformers."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import xarray as xr

import sinklens as sl
from sinklens.analyses.answers import Score, _Scorer, score_answers
from sinklens.engine.spans import Changes
from sinklens.prompts.answers import Answer
from tests.oracles import masked_logits

TEMPLATE = "Question: {question}\nFiller:{filler}\nAnswer:"
SUMS = [sl.Prompt(f"What is {a} + {b}?", str(a + b)) for a in (1, 4, 7, 9) for b in (2, 5, 8)]
SHOTS = [sl.Prompt("What is 3 + 3?", "6"), sl.Prompt("What is 8 + 4?", "12")]
DOTS = sl.Filler(" .", 5)


def pairs_of(model, prompts=SUMS[:3], filler=DOTS, **options):
    options = {"examples": SHOTS, "fill_examples": True, "template": TEMPLATE} | options
    return sl.make_pairs(model, prompts, filler, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"template": "{filler}Q: {question} A:"},
        {"template": None, "place": "after", "chat_template": False},
        {"template": None, "place": "between"},
        {"template": None, "assistant_opening": "Hm{filler} It is"},
    ],
)
def test_each_example_has_the_filler_only_where_the_question_has_it(llama, options):
    (pair,) = pairs_of(llama.model, SUMS[:1], **options)
    (unfilled,) = pairs_of(llama.model, SUMS[:1], fill_examples=False, **options)
    filled, plain = map(llama.model.tokenizer.decode, (pair.filled_ids, pair.plain_ids))
    assert pair.plain_ids == unfilled.plain_ids
    assert filled.count(" ." * 5) == 3 and filled.replace(" ." * 5, "") == plain
    assert pair.filled_ids[slice(*pair.filler_span)] == list(pair.fillers["filled"])
    asked = pair.asked_when_filled
    text = llama.model.tokenizer.decode(pair.filled_ids[asked.start : asked.stop])
    assert text.strip() == SUMS[0].question


def test_filled_examples_are_refused_where_they_cannot_work(llama):
    with pytest.raises(sl.SinklensError, match="do not align key by key"):
        sl.measure_attention(llama.model, pairs_of(llama.model))
    with pytest.raises(sl.SinklensError, match="needs examples"):
        pairs_of(llama.model, examples=())
    with pytest.raises(sl.SinklensError, match="repeats the question"):
        pairs_of(llama.model, filler=sl.Filler(kind="question"))


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_every_condition_equals_transformers_under_its_mask(tiny_of, backend):
    tiny = tiny_of("llama")
    model = sl.load_model(tiny.folder, backend=backend)
    pairs = pairs_of(model)
    result = sl.measure_answers(model, pairs, ["position", "blind"])
    for pair in pairs:
        gold = model.tokenizer.encode(f" {pair.prompt.answer}", add_special_tokens=False)
        start, stop = pair.filler_span
        before = model.tokenizer.decode(pair.filled_ids[1:start]).rpartition(" What")[0]
        question = next(
            n for n in range(start) if model.tokenizer.decode(pair.filled_ids[1:n]) == before
        )
        hidden = {
            "position": (slice(stop, None), slice(start, stop)),
            "blind": (slice(start, stop), slice(question, start)),
        }
        for condition in result["condition"].values:
            ids = pair.plain_ids if condition == "plain" else pair.filled_ids
            logits = masked_logits(tiny.reference, ids + gold, hidden.get(condition))
            expected = logits.log_softmax(-1)[range(len(ids) - 1, len(logits) - 1), gold].sum()
            found = result["answer_logprob"].sel(prompt=pair.index, condition=condition)
            assert float(found) == pytest.approx(float(expected), abs=1e-3), condition


def test_correct_is_what_greedy_decoding_gives(real):
    model = real("smollm2")
    # The model says 12 to the last, which only starts with its gold answer.
    prompts = [*SUMS[:7], sl.Prompt("What is 6 + 6?", "1")]
    pairs = pairs_of(model, prompts)
    result = sl.measure_answers(model, pairs)
    generated = sl.measure_behaviour(model, pairs, controls=(), arm=False, max_new_tokens=5)
    for pair in pairs:
        for condition in ("plain", "filled"):
            cell = {"prompt": pair.index, "condition": condition}
            text = generated["generation"].sel(cell).item()
            expected = bool(re.match(rf" {pair.prompt.answer}(\s|\.(?!\d)|$)", text))
            assert result["correct"].sel(cell) == expected, text
    assert 0 < result["correct"].mean() < 1
    assert result["first_token"].sel(prompt=7, condition="plain") == "1"


@pytest.mark.parametrize(
    ("text", "ends"), [("\n", True), (" is", True), (")", True), ("5", False), ("th", False)]
)
def test_what_ends_an_answer(llama, text, ends):
    pair = replace(pairs_of(llama.model)[0], answer=Answer((), (20,)))
    token = llama.model.tokenizer.encode(text, add_special_tokens=False)[0]
    scorer = _Scorer(llama.model, [pair], {"plain": Changes()})
    assert scorer._ends_answer(pair, token) == ends
    assert scorer._ends_answer(pair, llama.model.tokenizer.eos_token_id)


@pytest.mark.parametrize(("after_stop", "is_given"), [("5", False), ("\n", True)])
def test_a_decimal_point_does_not_end_a_number(llama, monkeypatch, after_stop, is_given):
    one, stop, last = (llama.model.tokenizer.encode(x)[-1] for x in ("1", ".", after_stop))
    nexts = iter([stop, last])

    def scripted(self, *_):
        self.scores = [{"plain": Score(True, 0.0, one, next(nexts))}]

    monkeypatch.setattr(_Scorer, "__init__", scripted)
    pair = replace(pairs_of(llama.model)[0], answer=Answer((), (one,)))
    assert score_answers(llama.model, [pair], {"plain": Changes()})[0]["plain"].is_given == is_given


def test_prompts_with_no_short_answer_get_no_number(llama):
    mixed = pairs_of(llama.model, [SUMS[0], sl.Prompt("Why?")])
    assert sl.measure_answers(llama.model, mixed)["correct"].sel(prompt=1).isnull().all()
    with pytest.raises(sl.SinklensError, match="no prompt has a gold answer"):
        sl.measure_answers(llama.model, mixed[1:])
    worked = [sl.Prompt("What is 3 + 3?", "3 + 3 = 6\n#### 6")]
    with pytest.raises(sl.SinklensError, match="worked or boxed"):
        sl.measure_answers(llama.model, pairs_of(llama.model, examples=worked))


def test_each_cell_of_the_protocol_is_a_run_of_its_own(llama):
    protocol = sl.measure_protocol(
        llama.model, SUMS[:3], lengths=[2, 7], examples=SHOTS, template=TEMPLATE
    )
    templates = {"after": TEMPLATE, "before": "Question:{filler} {question}\nFiller:\nAnswer:"}
    for place, template in templates.items():
        changes = []
        for length in (2, 7):
            pairs = pairs_of(llama.model, filler=sl.Filler(" .", length), template=template)
            logprob = sl.measure_answers(llama.model, pairs)["answer_logprob"].values
            changes.append(logprob[:, 1] - logprob[:, 0])
            found = protocol["answer_logprob_change"].sel(place=place, length=length)
            np.testing.assert_allclose(found.values[:, 0], changes[-1], atol=1e-3)
        slopes = np.polyfit(np.log2([2, 7]), changes, 1)[0]
        trend = protocol["answer_logprob_trend"].sel(place=place).values[:, 0]
        np.testing.assert_allclose(trend, slopes, atol=1e-3)


def test_a_view_reads_the_fillers_own_activations(llama):
    def at_filler(view):
        pattern = view.at_filler("attn.hook_pattern")
        return {"size": view.at_filler().square().sum(), "mass": pattern.sum((1, 2))}

    pairs = pairs_of(llama.model)
    result = sl.measure(llama.model, pairs, at_filler, layers=[1])
    for pair in pairs:
        with torch.no_grad():
            output = llama.reference(torch.tensor([pair.filled_ids]), output_hidden_states=True)
        expected = output.hidden_states[2][0, slice(*pair.filler_span)].square().sum()
        found = result["size"].sel(prompt=pair.index, layer=1).values
        np.testing.assert_allclose(found, [0, expected], rtol=1e-4)
    xr.testing.assert_allclose(
        result["mass"].sel(condition="filled"), 0 * result["mass"].sel(condition="filled") + 5
    )
