"""Conditions as users combine them. tests/engine checks the masks and edits themselves."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr

import sinklens as sl
from sinklens.results.findings.subjects import findings_of
from tests.oracles import masked_logits

WINDOWED = [[True, False], [False, False], [True, True]]


def question_loss(reference, pair, ids, hidden=None):
    logits = masked_logits(reference, ids, hidden)[-len(pair.question) - 1 : -1]
    return float(F.cross_entropy(logits, torch.tensor(pair.question)))


def test_a_filler_a_control_and_a_window_combine(llama):
    pair, window = llama.pairs[1], sl.keep_window(12, first=1)
    conditions = [sl.combine("filled", window), sl.combine("position", window, name="both")]
    result = sl.measure_loss(llama.model, [pair], conditions)
    key = torch.arange(len(pair.filled_ids))
    query, (start, stop) = key[:, None], pair.filler_span
    outside = (key <= query - 12) & (key >= 1)
    in_filler = (key >= start) & (key < stop) & (query >= stop)
    expected = [
        question_loss(llama.reference, pair, pair.filled_ids, hidden)
        for hidden in (outside, outside | in_filler)
    ]
    measured = result["loss"].sel(prompt=1, condition=["filled+window_12_first_1", "both"])
    np.testing.assert_allclose(measured, expected, atol=1e-4)
    assert json.loads(result.attrs["interventions"])["both"] == [
        {"kind": "hide_filler"},
        {"kind": "keep_window", "n_keys": 12, "first": 1, "heads": None},
    ]


def test_arm_and_hooks_keep_their_effect_when_combined(llama):
    silent = sl.Condition("silent", hooks=[("blocks.1.attn.hook_z", lambda z, hook: 0 * z)])
    nothing = sl.keep_window(500)
    conditions = [silent, sl.combine(nothing, silent, name="a"), sl.combine(sl.Arm(), name="b")]
    kl = sl.measure_outputs(llama.model, llama.pairs, controls=conditions, arm=True)["kl"]
    assert (kl.sel(condition=["silent", "arm"]) > 0).all()
    alone, combined = kl.sel(condition=["silent", "arm"]), kl.sel(condition=["a", "b"])
    np.testing.assert_allclose(combined, alone, atol=1e-6)


def test_heads_may_be_a_list_an_array_a_tensor_or_labelled():
    labelled = xr.DataArray(WINDOWED, dims=("layer", "kv_head")).T
    forms = (WINDOWED, np.array(WINDOWED), torch.tensor(WINDOWED), labelled)
    assert len({sl.keep_window(8, heads=heads) for heads in forms}) == 1


def test_labelled_heads_are_read_by_their_coordinates():
    labelled = xr.DataArray(WINDOWED, {"layer": range(3), "head": range(2)})
    assert sl.keep_window(8, heads=labelled[::-1, ::-1].T) == sl.keep_window(8, heads=WINDOWED)
    for wrong in (labelled.assign_coords(layer=[1, 2, 3]), labelled.assign_coords(head=[0, 0])):
        with pytest.raises(sl.SinklensError, match="must hold each of 0 to"):
            sl.keep_window(8, heads=wrong)


def test_a_users_condition_is_no_control_of_the_filler(llama):
    controls = [sl.keep_window(2, name="half"), "position"]
    measures = {"outputs": sl.measure_outputs, "attention": sl.measure_attention}
    measures["sinks"] = sl.measure_sinks
    results = {
        name: measure(llama.model, llama.pairs, controls=controls)
        for name, measure in measures.items()
    }
    found = {finding.key: finding for finding in findings_of(results)}
    assert all(control.name != "half" for one in found.values() for control in one.controls)
    assert "position shift" in [control.name for control in found["kl"].controls]
    assert f" of {len(llama.pairs)} prompts" in found["new_sinks"].reason


def test_text_without_filler_cannot_be_combined_with_one(llama):
    windows = sl.make_windows(llama.model, n_tokens=16, limit=2)
    with pytest.raises(sl.SinklensError, match="has no filler"):
        sl.measure_loss(llama.model, windows, [sl.combine("filled", sl.keep_window(4))])


def test_a_window_that_holds_every_prompt_warns(llama):
    longest = max(len(pair.plain_ids) for pair in llama.pairs)
    with pytest.warns(Warning, match="hides nothing") as caught:
        sl.measure_loss(llama.model, llama.pairs, map(sl.keep_window, (longest, longest - 1)))
    assert sum("hides nothing" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sl.keep_window(8, heads=[[0, 1], [2, 0]]), "must be booleans"),
        (lambda: sl.keep_window(8, heads=[True, False]), "a row for each layer"),
        (
            lambda: sl.keep_window(8, heads=np.ones((3, 4), bool)),
            r"KV head\) are \(3, 2\)\. Change",
        ),
        (lambda: sl.combine("filled", "prose"), "different fillers"),
        (lambda: sl.combine(sl.keep_window(8), name="plain"), "cannot be named"),
        (lambda: sl.combine([sl.keep_window(8)]), "Unpack the list"),
    ],
)
def test_a_bad_condition_names_its_fix(llama, make, message):
    with pytest.raises(sl.SinklensError, match=message):
        sl.measure_loss(llama.model, llama.pairs, [make()])


@pytest.mark.parametrize("hook_name", ["hook_rot_q", "hook_rot_k", "hook_v"])
def test_a_hooks_name_means_the_same_on_both_back_ends(tiny_of, hook_name):
    """Adding a constant does not commute with the rotation, so it shows which side a hook is on."""
    tiny = tiny_of("pythia")
    shifted = sl.Condition("shifted", hooks=[(f"blocks.1.attn.{hook_name}", lambda x, hook: x + 1)])
    with_modules = sl.Condition("modules", hooks=[("hook_embed", lambda x, hook: x)])
    wrapped = sl.load_model(tiny.folder, backend="transformers")
    expected, *others = (
        sl.measure_outputs(model, tiny.pairs, controls=controls, arm=False)["answer_logprob"]
        for model, controls in (
            (wrapped, [shifted]),
            (tiny.model, [shifted]),
            (tiny.model, [shifted, with_modules]),
        )
    )
    for other in others:
        xr.testing.assert_allclose(other.sel(condition=expected["condition"]), expected, atol=1e-4)


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_the_manuals_intervention_is_one_file(llama, backend):
    manual = (Path(__file__).parents[2] / "docs" / "contributing.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[1], names := {"__name__": __name__})
    model, pair = sl.load_model(llama.folder, backend=backend), llama.pairs[0]
    loss = sl.measure_loss(model, [pair], [names["halved"]])["loss"].sel(condition="halved")
    projection = llama.reference.model.layers[1].self_attn.v_proj
    with projection.register_forward_hook(lambda module, inputs, values: values / 2):
        assert loss[0] == pytest.approx(question_loss(llama.reference, pair, pair.plain_ids), 1e-5)
