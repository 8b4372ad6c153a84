"""Each head's function type, with the salient mappings and the features behind it."""

import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from sinklens.analysis.census.circuits import Circuits
from sinklens.analysis.census.classifier import TYPES, type_scores
from sinklens.analysis.census.features import FEATURES, head_features
from sinklens.analysis.census.salience import N_SOURCES, N_TARGETS, salient_mappings
from sinklens.analysis.inputs import Layers, check_layers, provenance
from sinklens.models.blocks import Model, inference
from sinklens.prompts.tokens import token_texts
from sinklens.results.tables import Table


def classify_heads(model: Model, layers: Layers = None, *, progress: bool = False) -> xr.Dataset:
    """Label each head general, language, semantic, unnatural or none, from the weights alone."""
    with inference():
        circuits = Circuits(model)
        chosen = check_layers(model.cfg, layers)
        table = _table(chosen, model.cfg.n_heads)
        found = salient_mappings(circuits, chosen)
        for layer, mappings in tqdm(found, "Census", len(chosen), disable=not progress):
            tokenizer = circuits.tokenizer
            sources = [token_texts(tokenizer, ids) for ids in mappings.sources.tolist()]
            targets = [[token_texts(tokenizer, i) for i in h] for h in mappings.targets.tolist()]
            evidence = np.array(list(map(head_features, sources, targets)))
            scores = type_scores(evidence)
            table.put("function_type", np.array(TYPES)[scores.argmax(-1)], layer=layer)
            table.put("type_score", scores, layer=layer)
            table.put("evidence", evidence, layer=layer)
            table.put("salient_source", sources, layer=layer)
            table.put("salient_target", targets, layer=layer)
            table.put("salience", mappings.salience, layer=layer)
    return table.dataset(provenance("census", model) | {"labelled_by": "classifier"})


def _table(layers: list[int], n_heads: int) -> Table:
    table = Table(
        layer=layers,
        head=range(n_heads),
        type=TYPES,
        feature=FEATURES,
        mapping=range(N_SOURCES),
        rank=range(N_TARGETS),
    )
    table.declare("function_type", "layer head", "Function type", fill="")
    table.declare("type_score", "layer head type", "Classifier's score for the type")
    table.declare("evidence", "layer head feature", "Share of the mappings with the feature")
    table.declare("salient_source", "layer head mapping", "Source token", fill="")
    table.declare("salient_target", "layer head mapping rank", "Promoted token", fill="")
    table.declare("salience", "layer head mapping", "Salience, |e W_V W_O| / |e|")
    return table
