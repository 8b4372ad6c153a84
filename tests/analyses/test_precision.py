"""Simulated rounding and the plan for precision, against plain hooks on transformers."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

import sinklens as sl
from sinklens.analyses.base.interventions.quantize import rounded
from sinklens.models.model import linears_of
from tests.families import save_released

N_TOKENS = 48
LEVELS = {"int8": 127, "int4": 7, "fp8": 448}


def fake_quantize(values, number_format, peak=None):
    scale = (values.abs().amax(-1, True) if peak is None else peak) / LEVELS[number_format]
    levels = (values / scale).nan_to_num().clamp(-LEVELS[number_format], LEVELS[number_format])
    return scale * (
        levels.to(torch.float8_e4m3fn).float() if number_format == "fp8" else levels.round()
    )


def matrix_of(module):
    return module.weight.data.T if isinstance(module, Conv1D) else module.weight.data


def linears(reference):
    head = reference.get_output_embeddings()
    return {
        name: module
        for name, module in reference.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head
    }


def tokens_of(windows):
    return torch.tensor([window.plain_ids for window in windows])


@torch.no_grad()
def inputs_of(reference, windows):
    reference, seen = deepcopy(reference), {}
    for name, module in linears(reference).items():
        module.register_forward_pre_hook(lambda _, args, name=name: seen.update({name: args[0]}))
    reference(tokens_of(windows), use_cache=False)
    return {name: values.reshape(len(windows), N_TOKENS, -1) for name, values in seen.items()}


def with_hooks(reference, weights=None, activations=None, calibration=None, skip=(), keep_first=0):
    seen = inputs_of(reference, calibration) if calibration else {}
    reference = deepcopy(reference)

    def round_input(peak, _, args):
        values = args[0].reshape(-1, N_TOKENS, args[0].shape[-1])
        result = fake_quantize(values, activations, peak)
        result[:, :keep_first] = values[:, :keep_first]
        return result.reshape(args[0].shape)

    for name, module in linears(reference).items():
        if weights and name not in skip:
            matrix_of(module).copy_(fake_quantize(matrix_of(module), weights))
        if activations and name not in skip:
            peak = seen[name][:, keep_first:].abs().max() if seen else None
            module.register_forward_pre_hook(partial(round_input, peak))
    return reference


@torch.no_grad()
def losses(reference, windows):
    tokens = tokens_of(windows)
    logits = reference(tokens, use_cache=False).logits[:, :-1]
    return F.cross_entropy(logits.mT, tokens[:, 1:], reduction="none").mean(-1).numpy()


def assert_costs_agree(measured, expected, plain):
    """One level's difference at one entry moves the loss a little, so equality is to the cost."""
    assert abs(expected - plain).max() > 1e-3
    np.testing.assert_allclose(measured, expected, atol=0.1 * abs(expected - plain).max())


def check_against_hooks(model, reference):
    windows = sl.make_windows(model, n_tokens=N_TOKENS, limit=4)
    names = [module.name for module in linears_of(model)]
    assert sorted(names) == sorted(linears(reference))
    schemes = {
        "weights": {"weights": "int4"},
        "token": {"activations": "int4", "skip": names[:1]},
        "fp8": {"weights": "fp8", "skip": names[2:4]},
        "static": {"activations": "int4", "calibration": windows[:2], "keep_first": 2},
        "both": {"weights": "int4", "activations": "int4", "calibration": windows[:2]},
    }
    conditions = [sl.quantize(**options, name=name) for name, options in schemes.items()]
    measured, plain = (
        sl.measure_loss(model, windows[2:], conditions)["loss"],
        losses(reference, windows[2:]),
    )
    np.testing.assert_allclose(measured.sel(condition="plain"), plain, atol=1e-4)
    for name, options in schemes.items():
        expected = losses(with_hooks(reference, **options), windows[2:])
        assert_costs_agree(measured.sel(condition=name), expected, plain)
    np.testing.assert_allclose(sl.measure_loss(model, windows[2:])["loss"][:, 0], plain, atol=1e-4)


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_rounded_modules_equal_plain_hooks(tiny, backend):
    check_against_hooks(sl.load_model(tiny.folder, device="cpu", backend=backend), tiny.reference)


def test_the_same_when_streamed(llama):
    model = sl.load_model(llama.folder, device="cpu", on_demand=True, max_memory="100MB")
    check_against_hooks(model, llama.reference)


@pytest.mark.parametrize("name", ["Phi-3", "OPT", "LFM2", "GPT-J", "Falcon"])
def test_the_same_with_fused_flattened_and_recurrent_modules(name, tmp_path):
    reference = save_released(name, tmp_path)
    check_against_hooks(sl.load_model(tmp_path, device="cpu"), reference)


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_a_rounded_cache_equals_rounding_what_attention_is_given(tiny, backend):
    def attention(module, query, *cached, **options):
        key, value = (
            torch.cat([part[:, :, :2], fake_quantize(part[:, :, 2:], "int4")], 2)
            for part in cached[:2]
        )
        return sdpa_attention_forward(module, query, key, value, *cached[2:], **options)

    AttentionInterface.register("rounded", attention)
    AttentionMaskInterface.register("rounded", sdpa_mask)
    reference = deepcopy(tiny.reference)
    reference.config._attn_implementation = "rounded"
    model = sl.load_model(tiny.folder, device="cpu", backend=backend)
    windows = sl.make_windows(model, n_tokens=N_TOKENS, limit=2)
    measured = sl.measure_loss(model, windows, [sl.quantize(kv="int4", keep_first=2)])["loss"]
    assert_costs_agree(measured[:, 1], losses(reference, windows), measured[:, 0].values)


def test_generation_is_rounded_too(llama):
    condition = sl.quantize(weights="int4", name="w4")
    result = sl.measure_behaviour(
        llama.model, llama.pairs, controls=[condition], arm=None, max_new_tokens=4
    )
    reference = with_hooks(llama.reference, weights="int4")
    for row, pair in enumerate(llama.pairs):
        ids = reference.generate(tokens_of([pair]), max_new_tokens=4, do_sample=False)[0, -4:]
        assert result["generation"].sel(condition="w4")[row].item() == pair.tokenizer.decode(ids)


@given(st.integers(0, 999), st.sampled_from(["int8", "int4"]))
def test_rounding_is_to_the_nearest_level_and_leaves_zeros(seed, number_format):
    values = torch.randn(3, 20, generator=torch.Generator().manual_seed(seed))
    values[0] = 0
    result, step = (
        rounded(values, number_format),
        values.abs().amax(-1, True) / LEVELS[number_format],
    )
    assert ((result - values).abs() <= 0.501 * step).all()
    torch.testing.assert_close(rounded(result, number_format), result)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_peaks_sensitivities_and_the_plan_equal_plain_hooks(tiny_of, family, backend):
    tiny = tiny_of(family)
    model = sl.load_model(tiny.folder, device="cpu", backend=backend)
    windows = sl.make_windows(model, n_tokens=N_TOKENS, limit=3)
    result = sl.plan_precision(model, windows, tolerance=0)
    seen, reference, outputs = inputs_of(tiny.reference, windows[:1]), deepcopy(tiny.reference), {}
    for name, module in linears(reference).items():
        module.register_forward_hook(
            lambda _, __, output, name=name: outputs.update({name: output})
        )
    tokens = tokens_of(windows[:1])
    loss = F.cross_entropy(reference(tokens).logits[0, :-1], tokens[0, 1:], reduction="sum")
    gradients = dict(zip(outputs, torch.autograd.grad(loss, list(outputs.values())), strict=True))

    for name, module in linears(reference).items():
        of_module, inputs, weight = result.sel(module=name), seen[name], matrix_of(module)
        peak = inputs.abs().max()
        assert of_module["peak"].item() == pytest.approx(peak.item(), rel=1e-4)
        at_peak = inputs[0, int(of_module["peak_position"]), int(of_module["peak_channel"])]
        assert at_peak.abs().item() == pytest.approx(peak.item(), rel=1e-4)
        assert of_module["n_weights"] == weight.numel()
        for scheme, number_format, scale in (
            ("w8a8-static", "int8", peak),
            ("w8a8-token", "int8", None),
            ("fp8", "fp8", peak),
        ):
            output = (
                fake_quantize(inputs, number_format, scale) @ fake_quantize(weight, number_format).T
            )
            effects = (gradients[name] * (output - inputs @ weight.T)).sum(-1)
            expected = float(effects.square().sum()) / (2 * (N_TOKENS - 1))
            assert of_module["sensitivity"].sel(scheme=scheme).item() == pytest.approx(
                expected, rel=0.1
            )

    for scheme in result["scheme"].values[:3]:
        of_scheme = result.sel(scheme=scheme)
        skipped, added = of_scheme["skipped"].values, of_scheme["loss"] - of_scheme["loss"][:, 0]
        assert added.sel(condition="planned").mean() <= 0
        assert skipped.any() == (added.sel(condition="rounded").mean() > 0)
        table = of_scheme[["skipped", "sensitivity", "module_layer", "module_path"]].to_dataframe()
        fused = table["module_path"].replace({"[kv]_proj": "q_proj", "up_": "gate_"}, regex=True)
        groups = table.groupby([table["module_layer"], fused])
        assert (groups["skipped"].nunique() == 1).all()
        by_sensitivity = groups[["skipped", "sensitivity"]].max().sort_values("sensitivity")
        assert by_sensitivity["skipped"].is_monotonic_increasing
    static = result.sel(scheme="w8a8-static")
    skip = static["module"][static["skipped"]]
    plan = sl.quantize("int8", "int8", calibration=windows[:1], skip=skip)
    expected = sl.measure_loss(model, windows[1:], [plan])["loss"]
    np.testing.assert_allclose(
        static["loss"].sel(condition=["plain", "planned"]), expected, atol=1e-3
    )


@pytest.mark.parametrize("name", ["Mixtral", "gpt-oss", "Granite hybrids"])
def test_a_mixture_of_experts_is_refused(name, tmp_path):
    save_released(name, tmp_path)
    model = sl.load_model(tmp_path, device="cpu")
    windows = sl.make_windows(model, n_tokens=N_TOKENS, limit=2)
    with pytest.raises(sl.SinklensError, match="mixture of experts"):
        sl.plan_precision(model, windows)
    with pytest.raises(sl.SinklensError, match="mixture of experts"):
        sl.measure_loss(model, windows, [sl.quantize(weights="int8")])


def test_matrices_that_are_no_linear_modules_are_named(tmp_path):
    save_released("LFM2", tmp_path)
    model = sl.load_model(tmp_path, device="cpu")
    result = sl.plan_precision(model, sl.make_windows(model, n_tokens=N_TOKENS, limit=2))
    assert "model.layers.0.conv.conv" in result.attrs["unrounded"].split(", ")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "Say what to round"),
        ({"weights": "int3"}, "int3"),
        ({"activations": "int8", "scale": "static"}, "calibration="),
        ({"weights": "int8", "skip": "layers.1.mlp.down_proj"}, "'model.layers.1.mlp.down_proj'"),
    ],
)
def test_bad_arguments_are_refused_with_the_fix(llama, options, cause):
    with pytest.raises(sl.SinklensError, match=cause):
        sl.measure_loss(llama.model, llama.pairs, [sl.quantize(**options)])
