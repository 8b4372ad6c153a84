"""The swap, against transformers with the filler's rows of its KV cache exchanged."""

from dataclasses import replace

import pytest
import torch

import sinklens as sl
from sinklens.analyses.answers import score_answers, short_answer
from sinklens.analyses.swap.analysis import _FillerKeysAndValues
from sinklens.analyses.swap.donors import choose_donors
from sinklens.engine.spans import Changes


def pairs_of(model, problems):
    return sl.make_pairs(model, problems, sl.Filler(" .", 3), template="{question}{filler} =")


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_a_swapped_run_equals_transformers_with_the_donors_cache(tiny, backend):
    model = sl.load_model(tiny.folder, backend=backend)
    pairs = pairs_of(model, sl.make_problems("table", 12))
    pair, donor = pairs[0], pairs[choose_donors(pairs, 0)[0].row]
    answer, (start, stop) = short_answer(pair, donor.prompt.answer), pair.filler_span
    edits = _FillerKeysAndValues(model, [donor]).edits(0, range(3), pair.index)
    (swapped,) = score_answers(model, [replace(pair, answer=answer)], {"filled": Changes(edits)})
    (unswapped,) = score_answers(model, [replace(pair, answer=answer)], {"filled": Changes()})

    with torch.no_grad():
        own, donors = (
            tiny.reference(torch.tensor([x.filled_ids[:stop]]), use_cache=True).past_key_values
            for x in (pair, donor)
        )
        for layer, of_donor in zip(own.layers, donors.layers, strict=True):
            layer.keys[:, :, start:] = of_donor.keys[:, :, start:]
            layer.values[:, :, start:] = of_donor.values[:, :, start:]
        rest = torch.tensor([[*pair.question, *answer.inputs]])
        logprobs = tiny.reference(rest, past_key_values=own).logits[0].log_softmax(-1)
    expected = logprobs[range(-len(answer.scored), 0), list(answer.scored)].sum()
    assert swapped["filled"].logprob == pytest.approx(float(expected), abs=1e-4)
    assert swapped["filled"].logprob != unswapped["filled"].logprob


def test_donors_are_matched_and_vary_every_intermediate(llama):
    pairs = pairs_of(llama.model, sl.make_problems("table", 300))
    matched = [(p, d) for p, d in zip(pairs, choose_donors(pairs, 0), strict=True) if d]
    for pair, donor in matched:
        other = pairs[donor.row]
        assert other.prompt.answer != pair.prompt.answer and other.filler_span == pair.filler_span
        own, others = pair.prompt.intermediates, other.prompt.intermediates
        assert set(donor.differs_in) == {name for name in own if own[name] != others[name]}
    for name in ("left", "right"):
        assert sum(donor.differs_in == (name,) for _, donor in matched) > 120


def test_a_prompt_with_no_donor_gets_no_number(llama):
    problems = [sl.Prompt("1 2", "3"), sl.Prompt("2 1", "4"), sl.Prompt("1 2 3 4 5 6 7", "5")]
    swapped = sl.swap_filler(llama.model, pairs_of(llama.model, problems))
    assert swapped["follows_donor"].isnull().values.tolist() == [False, False, True]
    assert sl.judge_filler(swapped).loc["uses", "verdict"] == "undecided"
    alike = [replace(problem, answer="3") for problem in problems]
    with pytest.raises(sl.SinklensError, match="no prompt has a donor"):
        sl.swap_filler(llama.model, pairs_of(llama.model, alike))
