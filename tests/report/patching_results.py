"""Patching results small enough to pool by hand: the two prompts weigh 1 and 3."""

import numpy as np
import xarray as xr

from tests.report.results import attention_result

_ALIGNED = {"site": "z", "source": "plain", "destination": "filled", "method": "exact"}
SWAP = {"site": "resid", "source": "donor", "donor": '5 x " ."', "layers_patched": "one at a time"}
HEADS = np.arange(12).reshape(3, 4) / 20 - 0.1


def patch_result(analysis, recovery, axes, **attrs):
    """`recovery` is what the prompts pool to. The projection pools to twice that."""
    dims, recovery = ("prompt", *axes), np.asarray(recovery, dtype=float)
    values = np.stack([recovery - 0.3, recovery + 0.1])
    variables = {
        "baseline_kl": ("prompt", [1.0, 3.0]),
        "baseline_variance": ("prompt", [2.0, 6.0]),
        "prompt_digest": ("prompt", ["a", "b"]),
        "destination_answer_logprob": ("prompt", [-5.0, -5.0]),
        "answer_logprob": (dims, values - 5),
        "recovery": (dims, values, {"pooled_by": "baseline_kl"}),
        "projection": (dims, 2 * values, {"pooled_by": "baseline_variance"}),
    }
    attrs = attention_result().attrs | _ALIGNED | {"analysis": analysis} | attrs
    return xr.Dataset(variables, {"prompt": [0, 1], **axes}, attrs)


def heads_result(recovery=HEADS, **attrs):
    return patch_result("patching", recovery, {"layer": [0, 1, 2], "head": range(4)}, **attrs)


def swap_result(**attrs):
    axes = {"site": ["resid", "kv"], "layer": [0, 1, 2]}
    return patch_result("filler_patching", [[1, 0.7, 0.2], [0.1, 0.4, 0.3]], axes, **SWAP | attrs)


def kv_heads_result():
    axes = {"layer": [0, 1, 2], "kv_head": [0, 1]}
    return patch_result("filler_patching", HEADS[:, :2], axes, **SWAP | {"site": "kv"})


def top_heads_result():
    axes = {"selection": ["top", "random 1", "random 2"], "k": [1, 2, 4]}
    recovery = [[0.3, 0.6, 0.9], [0.0, 0.1, 0.9], [0.1, 0.3, 0.9]]
    return patch_result("top_heads", recovery, axes, ranked_by="exact", n_ranking_prompts=3, seed=0)


def head_set_result(**attrs):
    return patch_result(
        "head_set", 0.4, {}, heads="0.1, 2.3", position_embedding="patched", **attrs
    )
