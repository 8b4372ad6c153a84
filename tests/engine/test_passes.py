from dataclasses import replace
from itertools import cycle

import pytest
import torch
import xarray as xr
from transformer_lens import HookedTransformer, HookedTransformerConfig

import sinklens as sl
from sinklens.analyses.base.inputs import check_pairs
from sinklens.analyses.base.interventions.activations import overwriting
from sinklens.engine import passes, sizing
from sinklens.engine.passes import Observer, run_pass
from sinklens.engine.spans import Changes
from sinklens.models.hooked.fused import FusedBackend
from sinklens.models.masks import KeyMask, Window, skipping
from sinklens.models.memory import residual_bytes
from sinklens.models.parts import Part
from sinklens.prompts.templates import PLACES
from tests.conftest import FAMILIES
from tests.oracles import hook_count, hooked_run, transformers_run

MEASURES = [sl.measure_attention, sl.measure_displacement]


def assert_close(first, second):
    xr.testing.assert_allclose(first, second, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "place"), [*zip(FAMILIES, cycle(PLACES)), ("gemma3", "between"), ("gemma3", "after")]
)
def test_sharing_padding_and_pieces_change_nothing(tiny_of, monkeypatch, family, place):
    def measure(model, pairs, controls):
        return xr.merge(
            [each(model, pairs, controls=controls) for each in MEASURES],
            join="exact",
            compat="equals",
            combine_attrs="override",
        )

    tiny = tiny_of(family)
    questions = [pair.prompt for pair in tiny.pairs[:2]]
    pairs = sl.make_pairs(tiny.model, questions, sl.Filler(" /", 19), place=place)
    with tiny.model.hooks([("hook_embed", lambda activation, hook: activation)]):
        whole = measure(tiny.model, pairs, controls=sl.CONTROLS)
    assert whole.user_hooks == "hook_embed"
    assert_close(measure(tiny.model, pairs, controls=sl.CONTROLS), whole)
    monkeypatch.setattr(sizing, "_PATTERN_ENTRIES", 1)
    assert_close(measure(tiny.model, pairs, controls=sl.CONTROLS), whole)


def test_a_hook_that_indexes_positions_sees_whole_prompts(tiny):
    def steer(residual, hook):
        residual[:, 1, :5] += 3
        residual[:, -1, 5:9] -= 2

    model, pair = tiny.model, tiny.pairs[0]
    start, stop = pair.filler_span
    with model.hooks([("blocks.0.hook_resid_post", steer)]):
        result = sl.measure_attention(model, tiny.pairs)
        assert hook_count(model) == 1
        expected = hooked_run(model, pair.filled_ids).patterns[:, :, stop:, start:stop]
    assert result.filler_mass[0].values == pytest.approx(expected.sum(-1).mean(-1), abs=1e-5)
    assert not result.filler_mass.equals(sl.measure_attention(model, tiny.pairs).filler_mass)


@pytest.mark.parametrize("has_user_hook", [False, True])
def test_the_pass_stops_at_the_heads_of_the_last_layer_wanted(llama, has_user_hook):
    """NaN in a block's output or in the logits is an error, so none of these weights is used."""
    model = sl.load_model(llama.folder, device="cpu")
    if has_user_hook:
        model.add_hook("hook_embed", lambda embedded, hook: embedded)
    for weight in (model.blocks[1].mlp.W_out, model.blocks[2].attn.W_Q, model.unembed.b_U):
        weight.data.fill_(torch.nan)
    full = sl.measure_attention(llama.model, llama.pairs)
    assert_close(sl.measure_attention(model, llama.pairs, layers=[1]), full.sel(layer=[1]))
    with pytest.raises(sl.SinklensError, match="layer 1 holds NaN"):
        sl.measure_attention(model, llama.pairs, layers=[2])


@pytest.fixture
def tokens_run(monkeypatch):
    """The number of tokens in each call of the first block."""
    counts, block = [], FusedBackend.block

    def counting(backend, layer, residual, tap):
        if layer == 0:
            counts.append(residual.shape[:2].numel())
        return block(backend, layer, residual, tap)

    monkeypatch.setattr(FusedBackend, "block", counting)
    return counts


def pairs_with_examples(pair, where):
    """Eight pairs with 100 common tokens in this part, 5 of filler, and 3 of their own."""
    examples, filler = tuple(range(100, 200)), (9,) * 5
    pairs = []
    for index in range(8):
        problem = (10 + index, 4, 5)
        prefix, fillers, question = {
            "prefix": (examples + problem[:2], ((), filler), problem[2:]),
            "question": ((), ((), filler), examples + problem),
            "filler": ((), (examples + problem[:2], filler + examples + problem[:2]), problem[2:]),
        }[where]
        parts = {"prefix": prefix, "question": question, "answer": None}
        fillers = {"plain": fillers[0], "filled": fillers[1], "changed": fillers[1]}
        pairs.append(replace(pair, index=index, fillers=fillers, **parts))
    return pairs


class LastLogits(Observer):
    layers, reads_output = (), True

    def __init__(self, *conditions):
        self.conditions, self.logits = conditions, {}

    def read_output(self, row, logits):
        self.logits[row] = logits


@pytest.mark.parametrize(
    ("where", "n_expected"),
    [
        ("prefix", 100 + 8 * (2 + 5 + 2 * 1)),
        ("question", 100 + 105 + 8 * 2 * 3),
        ("filler", 100 + 105 + 8 * 2 * 3),
    ],
)
def test_a_common_start_is_run_once_in_a_condition(
    llama, tokens_run, monkeypatch, where, n_expected
):
    # This is room for all eight pairs only if their common start is counted once.
    monkeypatch.setattr(passes, "CARRIED_BYTES", residual_bytes(llama.model.cfg, 400))
    pairs, seen = pairs_with_examples(llama.pairs[0], where), LastLogits("plain", "filled")
    run_pass(llama.model, pairs, {}, [seen])
    assert sum(tokens_run) == n_expected
    for row, pair in enumerate(pairs):
        for name, logits in seen.logits[row].items():
            expected = transformers_run(llama.reference, pair.ids(name)).logits[-1]
            torch.testing.assert_close(logits[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        Changes(mask_of=lambda _: KeyMask(windows=(Window(98, 4),))),
        Changes([overwriting(0, "attn.hook_v", [(102, slice(None), 0.0)])]),
    ],
)
def test_the_tokens_before_a_mask_or_an_edit_are_shared(llama, tokens_run, changes):
    pairs = pairs_with_examples(llama.pairs[0], "prefix")
    run_pass(llama.model, pairs, {"changed": changes}, [LastLogits("filled", "changed")])
    assert sum(tokens_run) == 100 + 8 * (2 + 2 * (5 + 1))


def test_a_long_prompt_under_a_mask_and_edits_runs_in_query_blocks(llama, tokens_run, monkeypatch):
    monkeypatch.setattr(sizing, "_TOKENS", 16)
    pairs = pairs_with_examples(llama.pairs[0], "question")
    edit = overwriting(0, "attn.hook_v", [(0, slice(None), 0.0)])
    changes = Changes([edit], lambda _: KeyMask(windows=(Window(4),)))
    run_pass(llama.model, pairs[:1], {"changed": changes}, [LastLogits("changed")])
    assert sum(tokens_run) == 108 and max(tokens_run) <= 32


def test_a_mask_is_refused_where_it_would_not_hide(llama):
    model = sl.load_model(llama.folder, device="cpu", backend="transformers")
    model.cfg.lacks[Part.KEY_MASKS] = "it leaks"
    pairs = pairs_with_examples(llama.pairs[0], "prefix")
    changes = Changes(mask_of=lambda _: skipping(range(3, 5)))
    with pytest.raises(sl.SinklensError, match="it leaks"):
        run_pass(model, pairs, {"changed": changes}, [LastLogits("changed")])


@pytest.mark.parametrize("weight", ["W_Q", "_W_V"])
def test_nan_is_an_error_and_leaves_no_hook(llama, weight):
    model = sl.load_model(llama.folder)
    getattr(model.blocks[2].attn, weight).data[0, 0, 0] = torch.nan
    with pytest.raises(sl.SinklensError, match="layer 2 holds NaN"):
        sl.measure_attention(model, llama.pairs)
    assert hook_count(model) == 0


@pytest.mark.filterwarnings("ignore:HookedTransformer is deprecated")
def test_a_users_own_model_is_measured(llama):
    shape = {"n_layers": 2, "d_model": 16, "n_ctx": 99, "d_head": 8, "d_vocab": 520}
    model = HookedTransformer(HookedTransformerConfig(**shape, attn_only=True, device="cpu"))
    model.set_use_attn_result(True)
    start, stop = llama.pairs[1].filler_span
    patterns = hooked_run(model, llama.pairs[1].filled_ids).patterns
    result = sl.measure_attention(model, llama.pairs[1:])
    expected = patterns[:, :, stop:, start:stop].sum(-1).mean(-1)
    assert result.filler_mass.sel(prompt=1).values == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": [3]}, "layers 0 to 2"),
        ({"layers": [-1]}, "Unknown layer"),
        ({"layers": [False, True]}, "Unknown layer False"),
        ({"layers": []}, "No layer"),
        ({"pairs": []}, "no pairs"),
        ({"controls": ["proze"]}, "Did you mean 'prose'"),
    ],
)
def test_bad_arguments_name_their_fix(llama, arguments, message):
    with pytest.raises(sl.SinklensError, match=message):
        sl.measure_attention(**{"model": llama.model, "pairs": llama.pairs} | arguments)


def test_other_objects_are_told_what_to_pass(llama):
    with pytest.raises(sl.SinklensError, match="make_pairs"):
        check_pairs(llama.model, ["text"])
    with pytest.raises(sl.SinklensError, match="load_model"):
        check_pairs(llama.reference, llama.pairs)


def test_pairs_from_another_tokenizer_are_refused(llama, real):
    with pytest.raises(sl.SinklensError, match="another tokenizer"):
        sl.measure_attention(real("gpt2"), llama.pairs)


def test_displacement_says_that_a_model_was_processed(tiny_of):
    model = sl.load_model(tiny_of("pythia").folder)
    model.process_weights_()
    with pytest.warns(sl.SinklensWarning, match="processed"):
        result = sl.measure_displacement(model, tiny_of("pythia").pairs)
    assert result.attrs["weights"] == "processed"
