import numpy as np
import pytest
import xarray as xr

import sinklens as sl


def attention_of(masses, divergences, uniform=0.5):
    """One layer, from a row of heads per prompt."""
    dims = ("prompt", "layer", "head")
    variables = {
        "filler_mass": (dims, np.array(masses, float)[:, None]),
        "js_divergence": (dims, np.array(divergences, float)[:, None]),
        "uniform_filler_mass": (dims[:2], np.full((len(masses), 1), uniform)),
    }
    return xr.Dataset(variables, attrs={"analysis": "attention"})


def test_the_first_rule_that_holds_decides():
    attention = attention_of([[0.1, 0.001, 0.001, 0.05]] * 2, [[0.5, 0.03, 0.02, 0.02]] * 2)
    result = sl.classify_responses(attention)
    assert result.response_type[0].values.tolist() == ["absorb", "redistribute", "avoid", "neutral"]
    assert (result.stability == 1).all()
    stricter = sl.classify_responses(attention, absorb_ratio=0.3)
    assert stricter.response_type[0, 0] == "redistribute" and stricter.absorb_ratio == 0.3


def test_stability_is_the_chance_that_a_resample_keeps_the_label():
    result = sl.classify_responses(attention_of([[0.3], [0.0]], [[0], [0]]))
    assert result.stability.item() == pytest.approx(0.75, abs=0.03)


def test_without_a_visible_filler_there_is_no_label():
    result = sl.classify_responses(attention_of([[0.0]] * 2, [[0.1]] * 2, uniform=0.0))
    assert result.response_type.item() == "" and result.stability.isnull()


def test_the_prose_control_gets_the_labels_of_a_prose_filler(llama):
    prompts = [pair.prompt for pair in llama.pairs]
    prose = sl.make_pairs(
        llama.model, prompts, sl.Filler(kind="prose", n_tokens=7), instruction="Solve it."
    )
    expected = sl.classify_responses(sl.measure_attention(llama.model, prose))
    result = sl.classify_responses(
        sl.measure_attention(llama.model, llama.pairs, controls=["prose"])
    )
    assert result.prose_response_type.equals(expected.response_type)
    xr.testing.assert_allclose(result.prose_mass_ratio, expected.mass_ratio)
