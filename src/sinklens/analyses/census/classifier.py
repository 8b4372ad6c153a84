"""From a head's features to a score for each function type: multinomial logistic regression.

`python -m benchmarks.classifier` fits the weights, to model-labelled heads.
"""

import csv
from functools import cache
from pathlib import Path

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from sinklens.analyses.census.features import FEATURES
from sinklens.results.labels import FUNCTION_TYPES

TERMS = (*FEATURES, "constant")
WEIGHTS_FILE = Path(__file__).with_name("classifier.csv")


@cache
def fitted_weights() -> Float[np.ndarray, "term type"]:
    lines = WEIGHTS_FILE.read_text(encoding="utf-8").splitlines()
    rows = {row["term"]: row for row in csv.DictReader(lines)}
    return np.array([[float(rows[term][name]) for name in FUNCTION_TYPES] for term in TERMS])


def type_scores(
    features: Float[np.ndarray, "head feature"], weights: Float[np.ndarray, "term type"]
) -> Float[np.ndarray, "head type"]:
    """Positive, and summing to 1 over the types."""
    return softmax(features @ weights[:-1] + weights[-1], axis=-1)
