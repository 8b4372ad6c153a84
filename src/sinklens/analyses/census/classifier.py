"""From a head's features to a score for each function type: multinomial logistic regression.

`python -m benchmarks.classifier` fits the weights and the calibration, to model-labelled heads.
"""

import csv
from functools import cache
from pathlib import Path

import numpy as np
from jaxtyping import Float
from scipy.special import expit, logit, softmax

from sinklens.analyses.census.features import FEATURES
from sinklens.results.labels import FUNCTION_TYPES

TERMS = (*FEATURES, "constant")
CALIBRATION_TERMS = ("log_odds", "constant")
WEIGHTS_FILE = Path(__file__).with_name("classifier.csv")
CALIBRATION_FILE = Path(__file__).with_name("calibration.csv")


@cache
def fitted_weights() -> Float[np.ndarray, "term type"]:
    rows = _rows(WEIGHTS_FILE)
    return np.array([[float(rows[term][name]) for name in FUNCTION_TYPES] for term in TERMS])


@cache
def fitted_calibration() -> Float[np.ndarray, " 2"]:
    rows = _rows(CALIBRATION_FILE)
    return np.array([float(rows[term]["weight"]) for term in CALIBRATION_TERMS])


def type_scores(
    features: Float[np.ndarray, "head feature"], weights: Float[np.ndarray, "term type"]
) -> Float[np.ndarray, "head type"]:
    """Positive, and summing to 1 over the types."""
    return softmax(features @ weights[:-1] + weights[-1], axis=-1)


def confidence(
    scores: Float[np.ndarray, "head type"], calibration: Float[np.ndarray, " 2"]
) -> Float[np.ndarray, " head"]:
    """The chance that a labeller would give the type with the highest score (Platt scaling)."""
    # The cap keeps the log odds finite.
    return expit(calibration[0] * logit(scores.max(-1).clip(max=0.9999)) + calibration[1])


def _rows(file: Path) -> dict[str, dict[str, str]]:
    lines = file.read_text(encoding="utf-8").splitlines()
    return {row["term"]: row for row in csv.DictReader(lines)}
