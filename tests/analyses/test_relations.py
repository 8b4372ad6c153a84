import numpy as np
import pytest
import torch

import sinklens as sl
from sinklens.analyses.census.circuits import Circuits
from sinklens.analyses.census.salience import salient_mappings


def words_of(model):
    """Words that are one token with their leading space, by id."""
    texts = {index: model.tokenizer.decode([index]) for index in range(len(model.tokenizer))}
    return {
        index: text[1:]
        for index, text in texts.items()
        if text[:1] == " " and text[1:].isalpha() and model.tokenizer.encode(text) == [index]
    }


@torch.no_grad()
def dense_map(model, layer, head):
    """Every token's e, e W_V W_O and e W_V W_O W_U, by TransformerLens's own per-head weights."""
    n_tokens, first = len(model.tokenizer), model.blocks[0]
    embedded = model.W_E[:n_tokens]
    if layer:
        embedded = first.apply_mlp(first.ln2(embedded[None]))[0]
    output = embedded @ model.W_V[layer, head] @ model.W_O[layer, head]
    return embedded, output, output @ model.W_U[:, :n_tokens]


def random_relation(model, n_pairs=300):
    words = words_of(model)
    ids = np.random.default_rng(0).choice(list(words), (n_pairs, 2))
    return ids, sl.Relation("random", tuple((words[s], words[t]) for s, t in ids), "user")


@pytest.mark.parametrize("k", [1, 10, 200])
def test_pruning_finds_the_hits_of_a_dense_top_k(tiny, k):
    ids, relation = random_relation(tiny.model)
    result = sl.score_relations(tiny.model, [relation], k=k)
    assert result.score.sum() > 0
    for layer, head in np.ndindex(3, 4):
        logits = dense_map(tiny.model, layer, head)[2][ids[:, 0]]
        for name, sign in (("score", 1), ("suppression", -1)):
            hits = ((sign * logits).topk(k).indices.numpy() == ids[:, 1:]).any(1)
            assert result[name][layer, head, 0] == pytest.approx(hits.mean())


def test_salient_mappings_equal_a_dense_computation(tiny):
    with torch.no_grad():
        mappings = salient_mappings(Circuits(tiny.model), [0, 2])
    for layer in (0, 2):
        embedded, output, logits = dense_map(tiny.model, layer, 3)
        salience, sources = (output.norm(dim=1) / embedded.norm(dim=1)).topk(30)
        torch.testing.assert_close(mappings[layer].salience[3], salience)
        assert mappings[layer].sources[3].equal(sources)
        assert mappings[layer].targets[3].equal(logits[sources].topk(5).indices)


def test_planted_heads_are_found_under_grouped_queries(llama):
    model = sl.load_model(llama.folder, device="cpu")
    words = dict(list(words_of(model).items())[:40])
    attn = model.blocks[0].attn
    directions = torch.randn(520, 8, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        model.W_E[:, :8] = directions / directions.norm(dim=1, keepdim=True)
        model.W_U[:8] = model.W_E[:, :8].T
        attn._W_V[1] = torch.eye(32, 8)
        attn.W_O[2], attn.W_O[3], attn.W_O[0] = torch.eye(8, 32), -torch.eye(8, 32), 0
    copying = sl.Relation("copying", tuple((word, word) for word in words.values()), "user")
    result = sl.score_relations(model, [copying], layers=0).squeeze()
    assert result.k == 1
    assert result.score.round(1).values.tolist() == [0, 0, 1, 0]
    assert result.suppression.round(1).values.tolist() == [0, 0, 0, 1]


def test_too_few_pairs_are_not_scored(llama, tmp_path):
    _, relation = random_relation(llama.model, 29)
    rows = [("subject", "object"), *relation.pairs, ("unsplittable", "xylophones")]
    (tmp_path / "few.csv").write_text("\n".join(map(",".join, rows)))
    with pytest.warns(sl.SinklensWarning, match="'few' is not scored: 29"):
        result = sl.score_relations(llama.model, [tmp_path / "few.csv"]).sel(relation="few")
    assert result.score.isnull().all() and result.suppression.isnull().all()


def test_gpt2s_known_heads(real):
    result = sl.score_relations(real("gpt2"))

    def leader(variable, relation):
        cell = result[variable].sel(relation=relation)
        return np.unravel_index(cell.values.argmax(), cell.shape)

    assert leader("score", "year_to_next_year") == (9, 1)
    assert result.score.sel(layer=9, head=9, relation="name_copying") > 0.8
    assert result.suppression.sel(layer=10, head=7, relation="word_copying") > result.threshold


@pytest.mark.parametrize("step", ["fold_ln", "center_writing_weights", "center_unembed"])
def test_a_processed_model_is_refused(tiny_of, step):
    model = sl.load_model(tiny_of("gpt2").folder, device="cpu")
    steps = {"fold_ln": False, "center_writing_weights": False, "center_unembed": False}
    model.process_weights_(**steps | {step: True})
    with pytest.raises(sl.SinklensError, match="processed"):
        sl.score_relations(model)


def test_hooks_do_not_reach_the_weights_and_stay_on(llama):
    _, relation = random_relation(llama.model)
    expected = sl.score_relations(llama.model, [relation]).score
    with llama.model.hooks([("blocks.0.mlp.hook_post", lambda post, hook: post * 0)]):
        result = sl.score_relations(llama.model, [relation])
    assert result.score.equals(expected) and result.user_hooks == "blocks.0.mlp.hook_post"
