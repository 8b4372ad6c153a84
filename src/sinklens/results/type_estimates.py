"""How many heads are of each type, allowing for the classifier's mistakes.

Counting each head's likeliest type misses the types that are often second likeliest. So the
scores are calibrated as probabilities, with a temperature and a bias for each type, and summed.
`python -m benchmarks.classifier` fits the calibration and the interval, to model-labelled heads.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from scipy.special import expit, logit, ndtri, softmax

from sinklens.errors import SinklensError
from sinklens.results.head_types import is_by_classifier, type_counts, types_of
from sinklens.results.labels import FUNCTION_TYPES
from sinklens.results.lookup import is_result_of

ADJUSTMENT_FILE = Path(__file__).with_name("type_estimates.csv")


@dataclass(frozen=True)
class Adjustment:
    """What models with every head labelled say of the classifier's scores.

    Attributes:
        slope, biases: A type's logit is `slope` times its log score, plus its bias.
        margin: Half the width of a 95% interval, in log odds. It comes from the errors on models
            that were left out of the fit, so it holds the variation between models.
    """

    slope: float
    biases: Float[np.ndarray, " type"]
    margin: float = np.nan

    def logits(self, scores: Float[np.ndarray, "head type"]) -> Float[np.ndarray, "head type"]:
        return self.slope * np.log(scores.clip(min=1e-12)) + self.biases

    def counts(self, scores: Float[np.ndarray, "head type"]) -> Float[np.ndarray, " type"]:
        return softmax(self.logits(scores), axis=1).sum(0)

    def estimates(self, scores: Float[np.ndarray, "head type"]) -> Float[np.ndarray, "3 type"]:
        """Return each type's estimated number of heads, and the ends of its interval."""
        counts, n_heads = self.counts(scores), len(scores)
        # A count of a few heads varies by chance as well, which the margin does not allow for.
        by_chance = ndtri(0.975) * np.sqrt(1 / (counts + 0.5) + 1 / (n_heads - counts + 0.5))
        middle, margin = log_odds(counts, n_heads), np.hypot(self.margin, by_chance)
        low, high = n_heads * expit([middle - margin, middle + margin])
        return np.array([counts.round(), np.floor(low), np.ceil(high)])


def log_odds(counts: Float[np.ndarray, " type"], n_heads: int) -> Float[np.ndarray, " type"]:
    """Half a head is added to each side, so that a count of 0 has them too."""
    return logit((counts + 0.5) / (n_heads + 1))


@cache
def fitted_adjustment() -> Adjustment:
    terms = pd.read_csv(ADJUSTMENT_FILE, index_col="term")["weight"]
    biases = terms[list(FUNCTION_TYPES)].to_numpy()
    return Adjustment(terms["slope"], biases, terms["margin"])


def why_no_estimate(census: xr.Dataset) -> str:
    """Return why the model's number of each type cannot be given, or "" if it can."""
    n_typed = int((types_of(census, "function_type") != "").sum())
    n_heads = int(census.attrs["n_layers"] * census.attrs["n_heads"])
    is_users = "classifier_type" in census
    if n_typed != n_heads:
        has_every_layer = census.sizes["layer"] == census.attrs["n_layers"]
        fix = (
            "Label every head" if is_users and has_every_layer else "Take the census of every layer"
        )
        return (
            f"The model's number of each type is not estimated, since the types are of "
            f"{n_typed:,} of its {n_heads:,} heads. {fix} to get it."
        )
    if not is_users and not (is_by_classifier(census) and "type_score" in census):
        return (
            "The model's number of each type is not estimated, since this census is not by the "
            "present classifier. Take the census again to get it."
        )
    return ""


def estimate_type_counts(census: xr.Dataset) -> xr.Dataset:
    """Estimate how many of a model's heads a language model would label with each `type`.

    `mean` is the estimate, `ci_low` and `ci_high` its 95% interval, and `counted` the heads whose
    `function_type` it is. The estimate rests on three models whose heads were all
    model-labelled, and can be off by half, so quote its interval.

    After `apply_labels`, all four are the exact count of your labels.

    Args:
        census: From `classify_heads` or a stored run, with a type for every head of the model.
    """
    if not is_result_of(census, "census"):
        raise SinklensError("Types are counted in a census. Pass the result of classify_heads.")
    if reason := why_no_estimate(census):
        raise SinklensError(reason)
    counted = type_counts(census, 1).sum("range")
    estimates = np.tile(counted.values, (3, 1))
    if is_by_classifier(census):
        scores = census["type_score"].sel(type=list(FUNCTION_TYPES)).transpose(..., "type")
        estimates = fitted_adjustment().estimates(scores.values.reshape(-1, len(FUNCTION_TYPES)))
    mean, low, high = (("type", row.astype(int)) for row in estimates)
    return xr.Dataset({"mean": mean, "ci_low": low, "ci_high": high, "counted": counted})
