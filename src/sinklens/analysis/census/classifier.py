"""From a head's features to a score for each function type."""

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

TYPES = ("general", "language", "semantic", "unnatural", "none")
WEIGHTS = np.array([[10, -10, 4, 0, 0], [-2, 8, 4, 0, 0], [0, 0, 0, 8, 0]])
BIAS = np.array([-5, -4, -2, -4.5, 0])


def type_scores(features: Float[np.ndarray, "head feature"]) -> Float[np.ndarray, "head type"]:
    return softmax(features @ WEIGHTS + BIAS, axis=-1)
