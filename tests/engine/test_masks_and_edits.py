"""Any mask, and any edit of positions, against plain transformers with a 4-D attention mask."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sinklens as sl
from sinklens.analyses.base.interventions.activations import SetActivations, ZeroValues
from sinklens.engine import sizing
from sinklens.engine.generation import Request, generate
from sinklens.engine.passes import Observer, run_pass
from sinklens.engine.patches import Replacement, record, run_patches, run_with_gradients
from sinklens.engine.spans import Changes
from sinklens.engine.stopping import Stopping
from sinklens.models.backend import PATTERN
from sinklens.models.backend_choice import backend_for
from sinklens.models.masks import NO_MASK, HiddenKeys, KeyMask, Window

N_PREFIX, N_FILLER, QUESTION_LENGTHS = 20, 5, (21, 9, 14)
SETUPS = [
    *(("llama", way) for way in ("fused", "streamed", "modules", "user hook", "transformers")),
    ("gemma3", "fused"),
    ("gptj", "fused"),
]

spans = st.builds(
    lambda start, length: range(start, start + length), st.integers(0, 45), st.integers(0, 20)
)
# Every model here has 3 layers, and 2 KV heads or a multiple of that.
heads = st.tuples(*[st.tuples(st.booleans(), st.booleans())] * 3)
windows = st.builds(Window, st.integers(1, 30), st.integers(0, 4), st.none() | heads)
masks = st.builds(
    KeyMask,
    st.lists(st.builds(HiddenKeys, spans) | st.builds(HiddenKeys, spans, spans), max_size=2).map(
        tuple
    ),
    st.lists(windows, max_size=2).map(tuple),
)
assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=1e-3)


@cache
def loaded(folder, way):
    options = {"streamed": {"on_demand": True}, "transformers": {"backend": "transformers"}}
    model = sl.load_model(folder, device="cpu", **options.get(way, {}))
    if way == "user hook":
        model.add_hook("hook_embed", lambda embedded, hook: embedded)
    return model


@pytest.fixture(scope="module", params=SETUPS, ids=" ".join)
def setup(request, tiny_of):
    """A model on one back end, with query blocks of 16 tokens, and transformers' copy of it."""
    family, way = request.param
    tiny = tiny_of(family)
    with ExitStack() as stack:
        stack.enter_context(patch.object(sizing, "_PATTERN_ENTRIES", 1))
        if way == "modules":
            stack.enter_context(patch("sinklens.models.hooked.backends.can_fuse", lambda *_: False))
        yield loaded(tiny.folder, way), tiny


def pairs_of(tiny):
    """Pairs whose prefixes part after 12 tokens. "masked" has the tokens of "filled"."""
    draws = np.random.default_rng(0)

    def ids(n_tokens):
        return tuple(draws.integers(3, 500, n_tokens).tolist())

    start, filler = ids(12), ids(N_FILLER)
    return [
        replace(
            tiny.pairs[0],
            index=index,
            prefix=start + ids(N_PREFIX - 12),
            question=ids(length),
            fillers={"filled": filler, "masked": filler},
            answer=None,
        )
        for index, length in enumerate(QUESTION_LENGTHS)
    ]


def sees(mask, layer, kv_head, query, key):
    if key >= query:
        return key == query
    if any(key in block.keys and query in block.queries for block in mask.hidden):
        return False
    return all(
        query - key < window.n_keys or key < window.n_first
        for window in mask.windows
        if window.heads is None or window.heads[layer][kv_head]
    )


@torch.no_grad()
def reference_run(tiny, ids, mask):
    """Returns the logits [pos, vocab] and the patterns [layer, head, query, key]."""
    positions = range(len(ids))

    def add_mask(layer, module, args, kwargs):
        visible = [
            [[sees(mask, layer, kv_head, query, key) for key in positions] for query in positions]
            for kv_head in range(2)
        ]
        hidden = ~torch.tensor(visible).repeat_interleave(2, 0)
        own = kwargs["attention_mask"].masked_fill(hidden, torch.finfo(torch.float32).min)
        return args, kwargs | {"attention_mask": own}

    modules = tiny.reference.named_modules()
    attentions = [module for name, module in modules if name.endswith(("self_attn", ".attn"))]
    with ExitStack() as stack:
        for layer, module in enumerate(attentions if mask != NO_MASK else ()):
            hook = partial(add_mask, layer)
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        output = tiny.reference(torch.tensor([ids]), output_attentions=True, use_cache=False)
    return output.logits[0], torch.cat(output.attentions)


class Everything(Observer):
    """Adds up every row of the patterns that it is shown, so that a repeat or a gap shows."""

    conditions, reads, reads_output = ("filled", "masked"), (PATTERN,), True

    def __init__(self, pairs, layers):
        self.layers, self.logits = layers, {}
        self.patterns = {
            (row, name): torch.zeros(3, 4, len(pair.filled_ids), len(pair.filled_ids))
            for row, pair in enumerate(pairs)
            for name in self.conditions
        }

    def read_context(self, row, condition, block):
        rows = self.patterns[row, condition][block.layer, :, block.queries]
        rows[..., : block.queries.stop] += block.pattern

    def read_question(self, row, blocks):
        for condition, block in blocks.items():
            self.read_context(row, condition, block)

    def read_output(self, row, logits):
        self.logits[row] = logits


def check_pass(model, pairs, changes, expected_of):
    for layers in (range(3), ()):
        seen = Everything(pairs, layers)
        run_pass(model, pairs, {"masked": changes}, [seen])
        for row, pair in enumerate(pairs):
            for name in seen.conditions:
                logits, patterns = expected_of(pair, name, pair.ids(name))
                assert_close(seen.logits[row][name][0], logits[-1])
                if layers:
                    assert_close(seen.patterns[row, name], patterns)


def check_generation(model, pairs, changes, expected_of):
    """Each step's logits, where the first sequence ends early and so leaves the batch."""
    seen = {}

    def choose(logits, draws):
        for row_logits, generator in zip(logits, draws, strict=True):
            seen.setdefault(id(generator), []).append(row_logits.clone())
        return torch.tensor([10 + len(seen[id(generator)]) for generator in draws])

    requests = [
        Request(pair, np.random.default_rng(0), Stopping(None, [], {last}, ()))
        for pair, last in zip(pairs, (12, 15, 15), strict=True)
    ]
    generated = generate(model, requests, "masked", changes, 5, choose)
    assert list(map(len, generated)) == [2, 5, 5]
    for request, new_ids in zip(requests, generated, strict=True):
        logits, _ = expected_of(request.pair, "masked", request.pair.filled_ids + new_ids[:-1])
        assert_close(torch.stack(seen[id(request.draws)]), logits[-len(new_ids) :])


@settings(max_examples=8)
@given(st.tuples(masks, masks, masks) | masks.map(lambda mask: [mask] * 3))
def test_any_mask_gives_the_pass_and_the_generation_of_transformers(setup, pair_masks):
    model, tiny = setup
    pairs = pairs_of(tiny)
    changes = Changes(mask_of=lambda pair: pair_masks[pair.index])

    def expected_of(pair, condition, ids):
        return reference_run(
            tiny, ids, pair_masks[pair.index] if condition == "masked" else NO_MASK
        )

    check_pass(model, pairs, changes, expected_of)
    check_generation(model, pairs, changes, expected_of)


@settings(max_examples=6)
@given(masks, st.integers(0, 44))
def test_a_patched_run_keeps_its_mask(setup, mask, position):
    """Patching in another token's embedding is the same as running with that token."""
    model, tiny = setup
    ids = pairs_of(tiny)[0].filled_ids
    other_ids = [*ids[:position], 7, *ids[position + 1 :]]
    backend, changed = backend_for(model), slice(position, position + 1)
    with torch.no_grad():
        source, destination = record(backend, [other_ids, ids], [-1], ["resid"], [NO_MASK, mask])
        replacement = Replacement(0, "resid", changed, source.get(0, "resid")[changed])
        ((_, patched),) = run_patches(backend, destination, [[replacement]])
    assert_close(patched[0, 0], reference_run(tiny, other_ids, mask)[0][-1])
    unpatched = reference_run(tiny, ids, mask)[0][-1]
    assert_close(destination.logits[0], unpatched)
    assert_close(run_with_gradients(backend, destination, "z", position)[0][0], unpatched)


# Position 40 is in the first prompt, and among the third one's new tokens.
@pytest.mark.parametrize("positions", [{0: 0, 1: 0, 2: 0}, {0: 40, 1: 15, 2: 40}, {1: 3}])
def test_combined_interventions_equal_hooks_and_masks_on_transformers(setup, positions):
    model, tiny = setup
    entries = {index: [(at + 1, 5, 9.0), (40, 2, -7.0)] for index, at in positions.items()}
    n_kv_heads = 4 if tiny.family == "gptj" else 2
    windowed = np.array([[True, False], [False, False], [True, True]])

    def halve(keys, hook):
        return keys / 2

    parts = [
        sl.keep_window(9, first=2, heads=windowed.repeat(n_kv_heads // 2, 1)),
        sl.hide_keys([4], after=8),
        ZeroValues(positions),
        SetActivations(1, entries),
    ]
    # The rotation is linear, so halving keys after it is the same as halving them before it.
    if halves_keys := tiny.family == "llama" and len(positions) == 1:
        parts.append(sl.Condition("half", hooks=[("blocks.2.attn.hook_rot_k", halve)]))
    changes = sl.combine(*parts, name="masked").changes(model)
    window = Window(9, 2, tuple(map(tuple, windowed.tolist())))
    mask = KeyMask((HiddenKeys(range(4, 5), range(8, 999)),), (window,))

    def zero(position, module, inputs, values):
        values[:, position : position + 1] = 0

    def overwrite(own_entries, module, inputs, output):
        residual = output[0] if isinstance(output, tuple) else output
        for at, dimension, value in own_entries:
            residual[:, at : at + 1, dimension] = value

    def expected_of(pair, condition, ids):
        if condition != "masked":
            return reference_run(tiny, ids, NO_MASK)
        with ExitStack() as stack:
            for name, module in tiny.reference.named_modules():
                hook = None
                if name.endswith("v_proj") and pair.index in positions:
                    hook = partial(zero, positions[pair.index])
                if name.endswith(("layers.1", "h.1")):
                    hook = partial(overwrite, entries.get(pair.index, ()))
                if name.endswith("2.self_attn.k_proj") and halves_keys:
                    hook = lambda module, inputs, keys: keys / 2  # noqa: E731
                if hook:
                    stack.enter_context(module.register_forward_hook(hook))
            return reference_run(tiny, ids, mask)

    check_pass(model, pairs_of(tiny), changes, expected_of)
    check_generation(model, pairs_of(tiny), changes, expected_of)


@pytest.mark.parametrize("queries", [range(99), range(9, 99)])
@torch.no_grad()
def test_hidden_tokens_do_not_pass_through_a_recurrent_layer(tiny_of, queries):
    unseen = range(4, 9)
    mask = KeyMask((HiddenKeys(unseen, queries, skips_tokens=True),))
    backend, ids = backend_for(tiny_of("qwen3_5_text").model), list(range(30, 50))

    def logits_with_other_tokens_at(positions):
        changed = [7 if position in positions else token for position, token in enumerate(ids)]
        return record(backend, [changed], [-1], masks=[mask])[0].logits

    original = logits_with_other_tokens_at([])
    assert_close(logits_with_other_tokens_at(unseen), original)
    for neighbour in (unseen.start - 1, 18):
        assert not logits_with_other_tokens_at([neighbour]).allclose(original, atol=1e-3)
