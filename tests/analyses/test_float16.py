from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import sinklens as sl
from sinklens.analyses.precision.float16 import LARGEST, float16_peaks
from sinklens.models.hooked.library import HAS_HOOKED_TRANSFORMER
from tests.tiny import tokenizer_of

BACKENDS = pytest.mark.parametrize("backend", ["auto", "transformers"])
hooked_only = pytest.mark.skipif(not HAS_HOOKED_TRANSFORMER, reason="needs HookedTransformer")


def windows_of(model):
    return sl.make_windows(model, n_tokens=20, limit=2)


def ids_of(windows):
    return torch.tensor([window.plain_ids for window in windows])


@torch.no_grad()
def scaled(llama, folder, backend, factors):
    reference = deepcopy(llama.reference)
    for path, factor in factors.items():
        reference.get_submodule(f"model.layers.1.{path}").weight *= factor
    reference.save_pretrained(folder)
    tokenizer_of("llama").save_pretrained(folder)
    return reference, sl.load_model(folder, device="cpu", backend=backend)


@BACKENDS
@pytest.mark.parametrize(
    ("factors", "tensor"),
    [
        ({"mlp.up_proj": 400, "mlp.gate_proj": 400}, "mlp.down_proj: input"),
        ({"mlp.up_proj": 400, "mlp.down_proj": 400}, "mlp.down_proj: output"),
        ({"self_attn.q_proj": 400, "self_attn.k_proj": 400}, "self_attn: attention scores"),
    ],
)
def test_an_overflow_is_caught_at_its_tensor(llama, tmp_path, backend, factors, tensor):
    reference, model = scaled(llama, tmp_path, backend, factors)
    windows, label = windows_of(model), f"model.layers.1.{tensor}"
    result = float16_peaks(model, windows)
    assert not reference.half()(ids_of(windows)).logits.isfinite().all()
    assert (result.float16_pass, result.float16_overflow) == ("overflows", label)
    assert LARGEST < result["float16_peak"].sel(tensor=label) < np.inf
    assert result["float16_layer"].sel(tensor=label) == 1
    assert np.isnan(result.float16_loss_change)
    assert ("Fused attention" in result.float16_note) == ("scores" in tensor)


@pytest.mark.parametrize("family", ["llama", "gpt2", "pythia", "gemma3", "gptj", "qwen3_5_text"])
def test_peaks_equal_plain_hooks(tiny_of, family):
    tiny = tiny_of(family)
    reference, windows, expected = deepcopy(tiny.reference), windows_of(tiny.model), {}
    for name, module in reference.named_modules():
        if type(module).__name__ in ("Linear", "Conv1D"):
            module.register_forward_hook(
                lambda _, __, output, name=name: expected.update(
                    {f"{name}: output": float(output.abs().max())}
                )
            )
    with torch.no_grad():
        reference(ids_of(windows), use_cache=False)
    result = float16_peaks(tiny.model, windows)
    assert (result.float16_pass, result.float16_overflow, result.float16_note) == ("finite", "", "")
    found = result["float16_peak"].sel(tensor=list(expected))
    np.testing.assert_allclose(found, list(expected.values()), rtol=1e-4)
    # No mask constant counts, and these norms square in float32.
    assert result["float16_peak"].max() < 1000
    assert not any("squares" in label for label in result["tensor"].values)


def test_the_loss_change_is_that_of_a_plain_float16_pass(llama):
    windows = windows_of(llama.model)[:1]
    ids, losses = ids_of(windows), []
    for dtype in (torch.float32, torch.float16):
        plain = type(llama.reference).from_pretrained(
            llama.folder, dtype=dtype, attn_implementation="eager"
        )
        losses.append(F.cross_entropy(plain(ids).logits[0, :-1].float(), ids[0, 1:]).item())
    change = float16_peaks(llama.model, windows).float16_loss_change
    assert change != 0
    assert change == pytest.approx(losses[1] - losses[0], abs=2e-4)


class Float16Norm(torch.nn.Module):
    def forward(self, residual):
        return residual * (residual.pow(2).mean(-1, keepdim=True) + 1e-4).rsqrt()


def test_squares_count_where_the_code_holds_them_and_the_weights_stay(llama):
    reference = deepcopy(llama.reference)
    reference.model.layers[2].input_layernorm = Float16Norm()
    reference.model.layers[1].mlp.down_proj.weight.data *= 300
    before = deepcopy(reference.state_dict())
    model = sl.wrap_model(reference, tokenizer_of("llama"))
    result = float16_peaks(model, windows_of(model))
    assert result.float16_overflow == "model.layers.2.input_layernorm: squares"
    assert "stay finite" in result.float16_note
    torch.testing.assert_close(reference.state_dict(), before, rtol=0, atol=0)


@hooked_only
def test_a_streamed_model_gives_the_same(llama):
    streamed = sl.load_model(llama.folder, device="cpu", on_demand=True)
    windows = windows_of(streamed)
    assert float16_peaks(streamed, windows).identical(float16_peaks(llama.model, windows))


@hooked_only
@pytest.mark.parametrize("cause", ["no checkpoint", "edited", "hook on", "memory"])
def test_what_cannot_be_tried_gets_no_verdict(llama, cause):
    max_memory = "50KB" if cause == "memory" else None
    model = sl.load_model(llama.folder, device="cpu", max_memory=max_memory)
    if cause == "no checkpoint":
        del model.checkpoint
    elif cause == "edited":
        model.blocks[1].mlp.W_out.data *= 2
    elif cause == "hook on":
        model.add_hook("blocks.0.hook_resid_post", lambda residual, hook: 2 * residual)
    result = float16_peaks(model, windows_of(model))
    assert (result.float16_pass, result.sizes["tensor"]) == ("not run", 0)
    assert cause in result.float16_note
