"""Tracing sinks to their neurons, against hand-written hooks."""

import numpy as np
import pytest
import xarray as xr

import sinklens as sl
from sinklens.report.blocks import Options
from sinklens.report.topics.sinks import SINKS
from sinklens.results.findings.subjects import findings_of
from sinklens.results.storage import from_bytes, join_prompts, some_prompts, to_bytes
from tests.oracles import cached_run


def test_one_repeated_token_makes_no_sink_in_a_rotary_model(real):
    """Gu et al.: every position then has the same state."""
    model = real("smollm2")
    pairs = sl.make_pairs(
        model, [" the" * 64], sl.Filler(n_tokens=0), template="{filler}{question}", bos=False
    )
    trace = sl.trace_sinks(model, pairs)
    assert trace["first_token_cosine"].min() > 0.9999 and trace["sink_rate"][..., 0].max() == 0


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "olmo2"])
def test_a_traced_change_is_wholly_accounted_for(tiny_of, family, monkeypatch):
    """Random models have no sinks, so the second question token is taken for one."""
    monkeypatch.setattr("sinklens.analyses.trace.survey.Survey.new_sinks", lambda *_: [(1, 2)])
    tiny = tiny_of(family)
    trace = sl.trace_sinks(tiny.model, tiny.pairs)
    if family != "gpt2":
        np.testing.assert_allclose(trace["neurons_share"] + trace["heads_share"], 1, atol=1e-3)
    streamed = sl.load_model(tiny.folder, on_demand=family != "olmo2")
    xr.testing.assert_allclose(sl.trace_sinks(streamed, tiny.pairs), trace, atol=1e-4)
    parts = [from_bytes(to_bytes(some_prompts(trace, rows))) for rows in (slice(1), slice(1, 3))]
    xr.testing.assert_equal(join_prompts(parts), trace)


def test_smollm2s_new_sink_equals_hand_written_hooks(real, tmp_path):
    model = real("smollm2")
    pairs = sl.make_pairs(model, sl.read_prompts()[:4])
    trace = sl.trace_sinks(model, pairs)
    sinks = sl.measure_sinks(model, pairs)
    listed = sl.list_new_sinks(sinks)
    assert trace["prompt_index"].values.tolist() == listed["prompt"].tolist() != []
    sink = trace.isel(sink=0)
    pair, at, layer = (
        pairs[int(sink["prompt_index"])],
        int(sink["position"]),
        int(sink["sink_layer"]),
    )
    (plain, before), (_, after) = (
        cached_run(model, ids) for ids in (pair.plain_ids, pair.filled_ids)
    )

    def change(name, layer):
        return after[name, layer][0, at] - before[name, layer][0, at - 55]

    moved, hooks = change("resid_post", layer), []
    for own, neuron, share in zip(
        *(sink[x].values for x in ("neuron_layer", "neuron", "contribution")), strict=True
    ):
        written = change("post", own)[neuron] * model.blocks[own].mlp.W_out[neuron].detach()
        assert share == pytest.approx((written @ moved / moved.square().sum()).item(), abs=1e-3)

        def restore(post, hook, neuron=neuron):
            post[0, at, neuron] = before[hook.name][0, at - 55, neuron]

        hooks.append((f"blocks.{own}.mlp.hook_post", restore))
    patched, cache = cached_run(model, pair.filled_ids, hooks)
    assert sink["norm_patched"] == pytest.approx(
        cache["resid_post", layer][0, at].norm().item(), rel=1e-2
    )
    assert sink["kl_patched"] == pytest.approx(((plain - patched) @ plain.exp()).item(), rel=1e-2)
    assert sink["norm_patched"] < sink["norm"] / 2 < sink["norm_random"]
    assert "neurons that make new sinks" in sl.write_report(tmp_path / "r.html", trace).read_text()

    partly_traced = {"sinks": sinks, "trace": trace.isel(prompt=[2])}
    traced, *others = SINKS.blocks(partly_traced, Options())[-1].rows
    assert "neuron" in traced[-1] and {row[-1] for row in others} == {
        "not traced: past trace.limit"
    }
    notes = {finding.key: finding.note for finding in findings_of(partly_traced)}
    assert "only 1 of the 4" in notes["new_sinks"]
    assert "start with '<|im_start|>" in notes["first_token_sink_rate"]
