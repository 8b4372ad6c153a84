"""Census results small enough to count by hand."""

import numpy as np
import xarray as xr

from sinklens.results.labels import FUNCTION_TYPES
from tests.report.results import HOSTILE

GRID = ("layer", "head")
TYPES = ["gggl", "gs-u", "---s"]
RESPONSES = ["aarn", "avn.", "nnnn"]
RELATIONS = [HOSTILE[2], "rare", HOSTILE[0]]
_FUNCTIONS = dict(zip("glsu-.", [*FUNCTION_TYPES, ""], strict=True))
_RESPONSES = dict(zip("arvn.", ["absorb", "redistribute", "avoid", "neutral", ""], strict=True))


def spelled(rows, names=_FUNCTIONS):
    return GRID, np.array([[names[letter] for letter in row] for row in rows], dtype=object)


def census_result(rows=TYPES, layers=None, n_layers=None):
    """A letter per head: its type's first, "-" for none and "." for no label."""
    shape, rng = (len(rows), len(rows[0])), np.random.default_rng(0)
    tokens = np.array([*HOSTILE, *(f" token{at}" for at in range(100_000))], dtype=object)
    mappings = rng.choice(tokens, (*shape, 30, 6))
    mappings[:, :, 0, :4] = HOSTILE
    variables = {
        "function_type": spelled(rows),
        "type_score": ((*GRID, "type"), rng.random((*shape, 5))),
        "evidence": ((*GRID, "feature"), rng.random((*shape, 2))),
        "salient_source": ((*GRID, "mapping"), mappings[..., 0]),
        "salient_target": ((*GRID, "mapping", "rank"), mappings[..., 1:]),
        "salience": ((*GRID, "mapping"), rng.random((*shape, 30))),
    }
    result = _result("census", variables, shape, layers, n_layers, labelled_by="classifier")
    return result.assign_coords(type=list(FUNCTION_TYPES), feature=["same_word", "closeness"])


def uncertain_result():
    """Uncertain: two general heads and the unnatural one in layers 0 and 1, and one with none."""
    confidence = [[0.4, 0.699, 0.7, 0.9999], [0.9, 0.9, 0.9, 0.5], [0.3, 0.9, 0.9, 0.9]]
    return census_result().assign(confidence=(GRID, confidence))


def labelled_result():
    """Agrees with the classifier on 3 of 4 heads."""
    census = census_result(["ggs.", "....", "-..."])
    return census.assign(classifier_type=spelled(TYPES)).assign_attrs(labelled_by=HOSTILE[1])


def relations_result():
    score, suppression = np.zeros((2, 3, 4, 3))
    score[1, 2, 0], score[1, 3, 0], score[2, 0, 2], suppression[2, 1, 0] = 0.9, 0.15, 0.1, 0.5
    score[..., 1] = suppression[..., 1] = np.nan
    variables = {
        "score": ((*GRID, "relation"), score),
        "suppression": ((*GRID, "relation"), suppression),
        "n_pairs": ("relation", [40, 7, 30]),
        "k": ("relation", [1, 10, 10]),
        "category": ("relation", ["general", "user", "language"]),
    }
    return _result("relations", variables, (3, 4), threshold=0.15).assign_coords(relation=RELATIONS)


def responses_result(prose=True, stability=0.95):
    variables = {}
    for prefix, rows in [("", RESPONSES), ("prose_", ["arrn", "nnnn", "nnna"])][: 1 + prose]:
        variables[f"{prefix}response_type"] = spelled(rows, _RESPONSES)
        for name, value in {
            "stability": stability,
            "mass_ratio": 0.1,
            "js_divergence": 0.2,
        }.items():
            variables[prefix + name] = (GRID, np.full((3, 4), value))
    limits = {"absorb_ratio": 0.2, "redistribute_js": 0.03, "avoid_ratio": 0.04}
    return _result("responses", variables, (3, 4), **limits)


def _result(analysis, variables, shape, layers=None, n_layers=None, **attrs):
    about = {"model": "lab/tiny", "n_layers": n_layers or shape[0], "n_heads": shape[1]}
    return xr.Dataset(
        variables,
        coords={"layer": list(layers or range(shape[0])), "head": range(shape[1])},
        attrs={"analysis": analysis, **about, **attrs},
    )
