import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import sinklens as sl
from sinklens.analyses.census import english, grammar
from sinklens.analyses.census.classifier import (
    confidence,
    fitted_calibration,
    fitted_weights,
    type_scores,
)
from sinklens.analyses.census.features import FEATURES, Vocabulary
from sinklens.analyses.census.heads import classify_heads
from sinklens.results.labels import FUNCTION_TYPES, cohens_kappa
from tests.conftest import REAL_MODELS

LABELS = Path(__file__).parents[1] / "data" / "head-types-model-labelled.csv"
NOUNS = "_river _table _garden _window _doctor _letter"
# Per case: its type, whether a mapping's tokens are close in meaning, and its mappings, each a
# source and then its first targets. An underscore is a space.
CASES = {
    "copying": ("general", True, [f"{w} {w} {w[1:]} {w.title()}" for w in NOUNS.split()]),
    "copying and no more": ("general", False, [f"{w} {w}" for w in NOUNS.split()]),
    "copying Chinese": (
        "general",
        True,
        [f"{w} {w} 的{w} 大{w} 小{w} {w}的" for w in "狗猫水火山书"],
    ),
    "copying with translations": (
        "general",
        True,
        ["_water _water water 水", "_fire _fire fire 火", "_book _book book 书"],
    ),
    "inflecting": (
        "language",
        True,
        ["_walk _walked _walks", "_city _cities", "_make _making _makes", "_tall _taller"],
    ),
    "pronouns": (
        "language",
        False,
        ["_Anna _her _she", "_Peter _his _he", "_we _our _us", "_people _their _they"],
    ),
    "plural verbs": ("language", False, [f"{w}s _are _were" for w in NOUNS.split()]),
    "collocations": (
        "language",
        False,
        ["_on _behalf", "_take _advantage", "_depends _upon", "_pay _attention", "_at _least"],
    ),
    "one pronoun for any word": (
        "unnatural",
        False,
        [f"{w} _my _myself _me _mine my" for w in NOUNS.split()],
    ),
    "translating within a script": (
        "language",
        True,
        ["_water _acqua _wasser", "_ciudad _city", "_book _livre _buch", "_always _siempre"],
    ),
    "closing": ("language", False, ["_( ) ),", "_[ ] ].", "_“ ” .”", "「 」 。」"]),
    "translating": (
        "language",
        True,
        ["_water 水 _вода", "_книга _book 书", "_fire 火 _огонь", "_घर _house", "猫 _cat _кот"],
    ),
    "cities": (
        "semantic",
        True,
        ["_France _Paris _Lyon", "_Japan _Tokyo _Osaka", "_Italy _Rome _Milan", "_Peru _Lima"],
    ),
    "cities in Chinese": (
        "semantic",
        True,
        ["法国 巴黎 里昂", "日本 东京 大阪", "中国 北京 上海", "英国 伦敦 牛津"],
    ),
    "next number": ("semantic", True, [f"_{n} _{n + 1}" for n in range(1900, 1960, 10)]),
    "constant": ("unnatural", False, [f"{w} _the , _and . -" for w in NOUNS.split()]),
    "unrelated": ("none", False, NOUNS.split()),
    "broken bytes": ("none", False, ["� � � � � �"] * 6),
}


def features_of(mappings, close):
    """Features of 30 mappings that cycle through these, with unrelated targets to fill them."""
    generator = torch.Generator().manual_seed(0)
    texts = [f"#{row}" for row in range(2000)]
    vectors = torch.randn(len(texts), 256, generator=generator)
    rows = {}
    heads = torch.arange(30 * 6).reshape(30, 6) + 1000
    for index, head in enumerate(heads):
        topic = torch.randn(256, generator=generator) * close
        for place, text in enumerate(mappings[index % len(mappings)].split()):
            # A real head's sources do not repeat, so each round has tokens of its own.
            own_round = index // len(mappings) if close else 0
            key = (index, place) if text == "�" else (text, own_round)
            head[place] = row = rows.setdefault(key, len(rows))
            texts[row] = text.replace("_", " ")
            vectors[row] += topic
    return Vocabulary(texts, vectors).features(heads[:, 0], heads[:, 1:])


@pytest.mark.parametrize("case", CASES)
def test_built_mappings_get_their_type(case):
    expected, close, mappings = CASES[case]
    features = features_of(mappings, close)
    scores = type_scores(np.array([[features[name] for name in FEATURES]]), fitted_weights())
    assert FUNCTION_TYPES[scores.argmax()] == expected, features


def test_a_word_is_completed_across_a_gap_but_not_by_a_common_ending():
    lexicon = grammar.Lexicon([" February", " sing", " ring", " king", " walking", "图书馆"])
    assert lexicon.completes("F", "ruary") and lexicon.completes(" walk", "ing")
    assert lexicon.completes("图书", "馆")
    assert not lexicon.completes("M", "ruary") and not lexicon.completes("w", "ing")
    assert not lexicon.completes(" walk", " ing") and not lexicon.completes(" February", "ruary")


@pytest.mark.parametrize(
    ("source", "suits", "does_not"),
    [
        (" We", " ourselves", " your"),
        (" cities", " their", " his"),
        (" children", " were", " than"),
        (" Anna", " her", " my"),
        (" taller", " than", " nor"),
        (" never", " anymore", " than"),
    ],
)
def test_agreement_depends_on_the_source(source, suits, does_not):
    assert grammar.agrees(source, suits) and not grammar.agrees(source, does_not)
    assert not grammar.agrees(" water", suits) and not grammar.agrees(" glass", suits)


def test_a_collocation_is_ordered_and_more_than_a_common_pair():
    assert grammar.collocates("On", " behalf") and not grammar.collocates(" behalf", " on")
    assert not grammar.collocates(" on", "behalf") and not grammar.collocates(" and", " the")


def test_names_and_pieces_of_english_words_are_no_translations():
    assert grammar.translates(" city", " ciudad") and grammar.translates(" ciudad", " city")
    assert english.begins_word("neighb") and not english.begins_word("zzzz")
    for target in (" town", " neighb", " Ciudad", "iudad", " 2024"):
        assert not grammar.translates(" city", target)


def test_confidence_scales_the_odds_of_the_highest_score():
    scores = np.array([[0.1, 0.75, 0.05, 0.05, 0.05], [0.5, 0.5, 0, 0, 0], [0, 0, 0, 0, 1]])
    # Odds of 3 and 1, squared and then halved.
    np.testing.assert_allclose(confidence(scores, np.array([2, -np.log(2)]))[:2], [9 / 11, 1 / 3])
    middling, tied, clear = confidence(scores, fitted_calibration())
    assert tied < 0.5 < middling < clear < 1


def test_japanese_scripts_are_one_language():
    assert not grammar.changes_script("猫", "ねこ")
    assert grammar.changes_script("ねこ", " cat")


def test_every_family_gives_the_schema(tiny):
    census = classify_heads(tiny.model)
    assert census.attrs["analysis"] == "census" and census.attrs["labelled_by"] == "classifier"
    assert census.salient_target.dims == ("layer", "head", "mapping", "rank")
    assert all(variable.attrs["long_name"] for variable in census.values())
    assert ((census.evidence >= 0) & (census.evidence <= 1)).all()
    np.testing.assert_allclose(census.type_score.sum("type", skipna=False), 1, atol=1e-6)
    assert ((census.confidence > 0) & (census.confidence < 1)).all()
    assert (census.function_type == census.type_score.idxmax("type")).all()


def test_a_layer_alone_is_classified_as_among_all(llama):
    xr.testing.assert_equal(
        classify_heads(llama.model, [1]), classify_heads(llama.model).sel(layer=[1])
    )
    with pytest.raises(sl.SinklensError, match="Unknown layer"):
        classify_heads(llama.model, [99])


def test_a_head_that_writes_nothing_has_no_type(llama):
    model = copy.deepcopy(llama.model)
    model.blocks[1].attn.W_O.data[0] = 0
    head = classify_heads(model, [1]).sel(layer=1, head=0)
    assert head.function_type == "none" and np.isfinite(head.type_score).all()


@pytest.mark.slow
def test_agreement_with_the_labels_it_was_fitted_to(real):
    """Catches features that drift from the weights. benchmarks.classifier holds heads out."""
    labels = pd.read_csv(LABELS)
    found = {
        REAL_MODELS[name]: classify_heads(real(name)).function_type for name in ("gpt2", "pythia")
    }
    ours = [found[row.model].loc[row.layer, row.head].item() for row in labels.itertuples()]
    assert cohens_kappa(labels["type"], ours) >= 0.85
    assert (labels["type"] == ours).groupby(labels["type"]).mean().min() >= 0.65
