"""Each head's function type, with the salient mappings and the features behind it."""

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from sinklens.analysis.census.circuits import Circuits
from sinklens.analysis.census.classifier import fitted_weights, type_scores
from sinklens.analysis.census.features import FEATURES, Vocabulary
from sinklens.analysis.census.salience import N_SOURCES, N_TARGETS, salient_mappings
from sinklens.analysis.inputs import Layers, check_layers, provenance
from sinklens.models.blocks import Model, inference
from sinklens.prompts.tokens import decode_each, token_texts
from sinklens.results.labels import FUNCTION_TYPES
from sinklens.results.tables import Table


def classify_heads(model: Model, layers: Layers = None, *, progress: bool = False) -> xr.Dataset:
    """Label each head general, language, semantic, unnatural or none, from the weights alone.

    A head's salient mappings are the 30 tokens that it amplifies most, each with the 5 that it
    then promotes. `evidence` holds what they show, `type_score` a linear classifier's reading of
    that, and `function_type` the type with the highest score. The label says what a head would
    write if it attended to a token, not whether it ever does.
    """
    with inference():
        circuits = Circuits(model)
        chosen = check_layers(model.cfg, layers)
        table = _table(chosen, model.cfg.n_heads)
        # First, so that the embedding can be freed before the unembedding is read.
        found = salient_mappings(circuits, chosen, progress)
        tokenizer, ids = circuits.tokenizer, circuits.ids.tolist()
        vocabulary = Vocabulary(decode_each(tokenizer, ids), circuits.unembedding)
        text_of = np.array(token_texts(tokenizer, ids), object)
        for layer, mappings in found.items():
            sources = torch.searchsorted(circuits.ids, mappings.sources).cpu()
            targets = torch.searchsorted(circuits.ids, mappings.targets).cpu()
            evidence = _evidence(vocabulary, sources, targets, mappings.salience)
            scores = type_scores(evidence, fitted_weights())
            table.put("function_type", np.array(FUNCTION_TYPES)[scores.argmax(-1)], layer=layer)
            table.put("type_score", scores, layer=layer)
            table.put("evidence", evidence, layer=layer)
            table.put("salient_source", text_of[sources.numpy()], layer=layer)
            table.put("salient_target", text_of[targets.numpy()], layer=layer)
            table.put("salience", mappings.salience, layer=layer)
    return table.dataset(provenance("census", model) | {"labelled_by": "classifier"})


def _evidence(
    vocabulary: Vocabulary,
    sources: Int[Tensor, "head source"],
    targets: Int[Tensor, "head source target"],
    salience: Float[Tensor, "head source"],
) -> Float[np.ndarray, "head feature"]:
    evidence = np.zeros((len(sources), len(FEATURES)))
    for head, gains in enumerate(salience):
        # A head that writes nothing ties every token, which would look like constant targets.
        if (gains > 0).any():
            features = vocabulary.features(sources[head], targets[head])
            evidence[head] = [features[name] for name in FEATURES]
    return evidence


def _table(layers: list[int], n_heads: int) -> Table:
    table = Table(
        layer=layers,
        head=range(n_heads),
        type=FUNCTION_TYPES,
        feature=FEATURES,
        mapping=range(N_SOURCES),
        rank=range(N_TARGETS),
    )
    table.declare("function_type", "layer head", "Function type", fill="")
    table.declare("type_score", "layer head type", "Classifier's score for the type")
    table.declare("evidence", "layer head feature", "Feature of the salient mappings, 0 to 1")
    table.declare("salient_source", "layer head mapping", "Source token", fill="")
    table.declare("salient_target", "layer head mapping rank", "Promoted token", fill="")
    table.declare("salience", "layer head mapping", "Salience, |e W_V W_O| / |e|")
    return table
