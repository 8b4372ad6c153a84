"""What is particular to some families' released shapes, against transformers itself."""

import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import sinklens as sl
from sinklens.models.model import window_of
from tests.conftest import QUESTIONS
from tests.families import RELEASED_SHAPES, save_released
from tests.models.test_wrapped import kl, logits_of
from tests.oracles import assert_pass_equals_transformers
from tests.tiny import WINDOW

GEMMA_4 = [name for name in RELEASED_SHAPES if name.startswith("Gemma 4")]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    @cache
    def make(name):
        reference = save_released(name, folder := tmp_path_factory.mktemp("released"))
        model = sl.load_model(folder, device="cpu")
        pairs = sl.make_pairs(model, QUESTIONS[:2], sl.Filler(" /", 7), instruction="Solve it.")
        return SimpleNamespace(reference=reference, model=model, pairs=pairs)

    return make


def test_every_family_in_the_manual_has_a_shape():
    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    cells = re.findall(r"^\| (?:\*\*.+\*\* )?([^|]+) \| [12] \|", manual, re.MULTILINE)
    listed = {name.removesuffix("\\*") for cell in cells for name in cell.split(", ")}
    assert listed == set(RELEASED_SHAPES)


@pytest.mark.parametrize("name", GEMMA_4)
def test_gemma_4_measures_and_generates_as_transformers_does(released, name):
    tiny = released(name)
    assert_pass_equals_transformers(tiny)
    answers = sl.measure_behaviour(tiny.model, tiny.pairs, controls=(), arm=False, max_new_tokens=3)
    ids = tiny.pairs[1].filled_ids
    for token in answers["generated_ids"].values[1, 1, 0]:
        assert logits_of(tiny.reference, ids).argmax() == token
        ids.append(int(token))


@pytest.mark.parametrize("layer", [0, 1, 3])
def test_a_patched_head_reaches_the_layers_that_reuse_keys(released, layer):
    tiny, kept = released("Gemma 4"), []
    pair, attention = tiny.pairs[0], tiny.reference.model.language_model.layers[layer].self_attn
    own = np.s_[:, -len(pair.question) :, 2 * attention.head_dim : 3 * attention.head_dim]

    def swap(module, args):
        kept.append(args[0][own].clone())
        args[0][own] = kept[0]

    with attention.o_proj.register_forward_pre_hook(swap):
        plain, patched = (logits_of(tiny.reference, pair.ids(name)) for name in ("plain", "filled"))
    measured = sl.patch_heads(tiny.model, [pair], layers=[layer], answers=False)["kl"]
    assert measured[0, 0, 2].item() == pytest.approx(kl(plain, patched), rel=1e-3)


def test_a_donors_residual_meets_the_fillers_own_embeddings_in_later_layers(released):
    tiny, kept = released("Gemma 4"), []
    pair, donor = tiny.pairs[0], sl.Filler(" .")
    donors_ids = sl.make_pairs(
        tiny.model, QUESTIONS[:1], sl.Filler(" .", 7), instruction="Solve it."
    )[0].filled_ids
    filler = np.s_[:, slice(*pair.filler_span)]

    def swap(module, args):
        kept.append(args[0][filler].clone())
        args[0][filler] = kept[0]

    with tiny.reference.model.language_model.layers[1].register_forward_pre_hook(swap):
        _, patched = (logits_of(tiny.reference, ids) for ids in (donors_ids, pair.filled_ids))
    measured = sl.patch_filler(tiny.model, [pair], donor, "resid", layers=[1], answers=False)
    expected = kl(logits_of(tiny.reference, donors_ids), patched)
    assert measured["kl"].item() == pytest.approx(expected, rel=1e-3)


def test_a_sweep_compares_heads_of_two_sizes(released):
    tiny = released("Gemma 4")
    swept = sl.measure_sweep(tiny.model, QUESTIONS[:1], lengths=[7])
    assert (swept["relative_norm"] > 0).all()


def test_single_kv_heads_are_refused_where_layers_differ_in_them(released):
    tiny = released("Gemma 4 31B")
    with pytest.raises(sl.SinklensError, match="differ in their number of KV heads"):
        sl.patch_filler(tiny.model, tiny.pairs, site="kv", heads="each")


def test_gpt_neos_local_layers_have_their_window(released):
    model = released("GPT-Neo").model
    assert [window_of(model, layer) for layer in range(4)] == [None, WINDOW, None, WINDOW]
