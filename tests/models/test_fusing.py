import pytest
import torch

import sinklens as sl
from sinklens.models.recording import record


def last_logits(model, ids):
    with torch.no_grad():
        return record(model, ids, [-1]).logits[0]


def test_fused_blocks_give_the_models_own_logits(tiny):
    ids = tiny.pairs[1].filled_ids
    with torch.no_grad():
        expected = tiny.model(torch.tensor([ids]))[0, -1]
    torch.testing.assert_close(last_logits(tiny.model, ids), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "point",
    ["ln1.hook_scale", "ln2.hook_normalized", "attn.hook_attn_scores", "attn.hook_pattern"],
)
def test_a_hook_inside_a_fusable_part_still_acts(tiny, point):
    def ramp(activation, hook):
        return activation * (1 + torch.arange(activation.numel()).view(activation.shape) % 3)

    model, ids = tiny.model, tiny.pairs[1].filled_ids
    unhooked = last_logits(model, ids)
    with model.hooks([(f"blocks.0.{point}", ramp)]), torch.no_grad():
        expected, ours = model(torch.tensor([ids]))[0, -1], last_logits(model, ids)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(ours, unhooked, atol=1e-3)


def test_no_replaced_forward_outlives_an_interruption(llama):
    def interrupt(z, hook):
        raise KeyboardInterrupt

    model = llama.model
    with model.hooks([("blocks.1.attn.hook_z", interrupt)]), pytest.raises(KeyboardInterrupt):
        sl.patch_heads(model, llama.pairs)
    assert [name for name, each in model.named_modules() if "forward" in vars(each)] == []


def test_patching_names_nan_in_the_keys(llama):
    model = sl.load_model(llama.folder, device="cpu")
    with torch.no_grad():
        model.blocks[1].attn._W_K[0, 0, 0] = torch.nan
    with pytest.raises(sl.SinklensError, match="layer 1 holds NaN"):
        sl.patch_heads(model, llama.pairs)
