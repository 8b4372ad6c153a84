"""Checking that the engine runs a transformers model exactly, before anything is measured on it.

The engine calls the model's decoder layers one at a time, and knows nothing of its architecture.
So two short random prompts go through both the engine and the model's own forward pass, and the
model is refused unless the logits agree to within rounding.
"""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from sinklens.engine.layers import embed, run_layers, unembed
from sinklens.engine.spans import KVCache
from sinklens.errors import SinklensError
from sinklens.models.devices import check_precision, full_precision
from sinklens.models.hooks import hooked, user_hooks
from sinklens.models.masks import NO_MASK, KeyMask, skipping
from sinklens.models.parts import Part
from sinklens.models.wrapped.anatomy import dissect
from sinklens.models.wrapped.backend import TransformersBackend
from sinklens.models.wrapped.model import TransformersModel, twin
from sinklens.models.wrapped.wrappers import is_adapted, plain_attention

_N_TOKENS = 13
# The engine runs this many tokens first, and the rest from their KV cache.
_N_PREFIX = 7
# The two prompts differ only here, so they give the same later logits if a mask hides these tokens.
_DIFFERING = range(3, _N_PREFIX)
# Two passes agree if they differ by no more than this many times what rounding the input does.
_TIMES_ROUNDING = 30
_LARGEST_TOLERANCE = 0.25


@torch.no_grad()
@full_precision()
def dissect_and_verify(model: TransformersModel) -> None:
    """Find the model's hooks, or refuse it if the engine's pass differs from the model's own.

    The engine first tries to compute attention in the layers' place, which is faster and shows
    more. If that fails, the layers compute it, and the engine intercepts their softmax.
    """
    cfg = model.cfg
    check_precision(cfg)
    generator = torch.Generator().manual_seed(0)
    tokens = _two_prompts(cfg.d_vocab, generator)
    expected, tolerance = _reference_logits(model, tokens.to(cfg.device), generator)

    reasons = []
    for has_own_attention in (False, True):
        model.has_own_attention = has_own_attention
        try:
            dissect(model, tokens[:1].to(cfg.device))
            gap = _relative_gap(_engine_logits(model, tokens), expected[:, _N_PREFIX:])
        # Code that we have never seen can fail in any way.
        except Exception as error:
            if isinstance(error, SinklensError) and has_own_attention:
                raise
            reasons.append(f"{type(error).__name__}: {error}")
            continue
        if gap <= tolerance:
            if not _masks_hide_tokens(model, tokens, tolerance):
                cfg.lacks[Part.KEY_MASKS.value] = "its layers carry tokens past a mask on attention"
            return
        reasons.append(f"logits differ by {gap:.1g} of their size, and {tolerance:.1g} is rounding")
    raise SinklensError(
        f"sinklens cannot run {cfg.model_name} a layer at a time: that pass differs from the "
        f"model's own, with sinklens's attention ({reasons[0]}) and with its own ({reasons[1]}). "
        f"{_what_is_unsupported(model)}"
    )


def _what_is_unsupported(model: TransformersModel) -> str:
    if (attention := plain_attention(model.original.config)) != "eager":
        return f"Its attention function, {attention!r}, is not supported."
    architecture = f"architecture, {model.cfg.original_architecture}, is not supported."
    if any(map(is_adapted, model.original.modules())):
        return f"Either its peft adapter acts otherwise once it is merged, or its {architecture}"
    return f"Its {architecture}"


@torch.no_grad()
@full_precision()
def verify_bridge(model: TransformersModel, bridge: Any) -> None:
    """Refuse a TransformerBridge whose logits are not those of the transformers model inside it.

    Where one matrix gives queries, keys and values, as in Pythia, a bridge runs on copies of its
    thirds. An edit of those never reaches the model that sinklens runs.
    """
    # This refuses a bridge that has hooks, and names the first.
    user_hooks(model)
    generator = torch.Generator().manual_seed(0)
    tokens = _two_prompts(model.cfg.d_vocab, generator).to(model.cfg.device)
    _, tolerance = _reference_logits(model, tokens, generator)
    gap = _relative_gap(bridge(tokens, attention_mask=torch.ones_like(tokens)), model(tokens))
    if not gap <= tolerance:
        raise SinklensError(
            f"This bridge's logits differ by {gap:.1g} of their size from those of the "
            "transformers model inside it, which is what sinklens runs. If you edited its weights, "
            "edit a model that transformers loaded, and wrap that. If it is training, call eval()."
        )


def _two_prompts(d_vocab: int, generator: torch.Generator) -> Int[Tensor, "2 pos"]:
    tokens = torch.randint(min(d_vocab, 10_000), (2, _N_TOKENS), generator=generator)
    tokens[1, : _DIFFERING.start] = tokens[0, : _DIFFERING.start]
    tokens[1, _DIFFERING.stop :] = tokens[0, _DIFFERING.stop :]
    return tokens


def _masks_hide_tokens(
    model: TransformersModel, tokens: Int[Tensor, "2 pos"], tolerance: float
) -> bool:
    """Whether masking the tokens in which the prompts differ makes their later logits agree."""
    try:
        first, second = _engine_logits(model, tokens, skipping(_DIFFERING))
    except Exception:
        return False
    return _relative_gap(first, second) <= tolerance


def _reference_logits(
    model: TransformersModel, tokens: Int[Tensor, "batch pos"], generator: torch.Generator
) -> tuple[Float[Tensor, "batch pos vocab"], float]:
    """Run the model's own forward pass, and find how far another pass may lie from its logits.

    That tolerance comes from a second run, whose embeddings are moved by one rounding error.
    """
    unhooked = twin(model.original, with_hooks=False, merges_adapters=False)
    # transformers takes norms and softmax in float32, also in a float64 model.
    epsilon = max(torch.finfo(model.cfg.dtype).eps, torch.finfo(torch.float32).eps)

    def perturb(embedded: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        factors = 1 + epsilon * torch.randn(embedded.shape, generator=generator)
        return embedded * factors.to(embedded)

    logits = unhooked(input_ids=tokens, use_cache=False).logits
    if not logits.isfinite().all():
        raise SinklensError(f"The logits of {model.cfg.model_name} hold NaN. Check its weights.")
    with hooked([(unhooked.get_input_embeddings(), perturb)]):
        perturbed = unhooked(input_ids=tokens, use_cache=False).logits
    rounding = max(_relative_gap(perturbed, logits), epsilon)
    return logits, min(_TIMES_ROUNDING * rounding, _LARGEST_TOLERANCE)


def _engine_logits(
    model: TransformersModel, tokens: Int[Tensor, "batch pos"], mask: KeyMask = NO_MASK
) -> Float[Tensor, "batch after_prefix vocab"]:
    """Run the prompts as analyses do: side by side, each as a prefix and then its continuation."""
    backend = TransformersBackend(model, has_user_code=False, with_hooks=False)
    spans, continuations = [], []
    for ids in tokens.tolist():
        prefix_cache = KVCache()
        prefix = embed(backend, ids[:_N_PREFIX], prefix_cache)
        cache = KVCache(prefix_cache, _N_PREFIX)
        continuation = embed(backend, ids[_N_PREFIX:], cache, start=_N_PREFIX, masks=[mask])
        spans += [prefix, continuation]
        continuations.append(continuation)
    for _ in run_layers(backend, spans, range(model.cfg.n_layers)):
        pass
    every_position = [range(_N_TOKENS - _N_PREFIX)] * len(continuations)
    return torch.cat(list(unembed(backend, continuations, every_position)))


def _relative_gap(
    logits: Float[Tensor, "*rows vocab"], expected: Float[Tensor, "*rows vocab"]
) -> float:
    """Measure the logits' distance as a share of their size. A constant offset does not count."""
    centred = logits.float() - logits.float().mean(-1, keepdim=True)
    centred_expected = expected.float() - expected.float().mean(-1, keepdim=True)
    return ((centred - centred_expected).norm() / centred_expected.norm().clamp(min=1e-30)).item()
