"""How well the head classifier agrees with model-labelled heads that it was not fitted to.

`python -m benchmarks.classifier` refits what ships: the weights and the confidence on all the
labels but the fresh ones, and the estimate of counts on the models with every head labelled.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.optimize import minimize
from scipy.special import log_softmax, stdtrit, xlogy

import sinklens as sl
from benchmarks.measuring import Figure
from sinklens.analyses.census.classifier import (
    CALIBRATION_FILE,
    CALIBRATION_TERMS,
    TERMS,
    WEIGHTS_FILE,
    confidence,
    fitted_weights,
    type_scores,
)
from sinklens.analyses.census.features import FEATURES
from sinklens.analyses.census.heads import classify_heads
from sinklens.results.head_types import UNCERTAIN_BELOW
from sinklens.results.labels import FUNCTION_TYPES, cohens_kappa
from sinklens.results.type_estimates import ADJUSTMENT_FILE, Adjustment, log_odds

DATA = Path(__file__).parents[1] / "tests" / "data"
REFERENCE = DATA / "head-types-model-labelled.csv"
EXTRA = DATA / "head-types-extra-model-labelled.csv"
# The weights are never fitted to it, and no feature was chosen by it.
FRESH = DATA / "head-types-fresh-model-labelled.csv"
# Every head of these is labelled, so in the fit they alone hold a census's share of doubtful ones.
COMPLETE = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
FRESH_MODEL = "EleutherAI/pythia-1.4b"
# The other models' heads were selected, so they say nothing of how common a type is.
COUNTED = (FRESH_MODEL, *COMPLETE)
# The features of the labelled heads, for tests that load no model.
FEATURES_FILE = DATA / "head-features.csv"
PENALTY = 5e-5
KAPPA, RECALL, LANGUAGE_ERROR = 0.85, 0.65, 0.25


def labels() -> pd.DataFrame:
    """A row per labelled head: its model and type, and the kind of its label."""
    sets = [
        pd.read_csv(REFERENCE).assign(reference=True, doubtful=False),
        pd.read_csv(EXTRA).assign(reference=False),
        pd.read_csv(FRESH).assign(reference=False),
    ]
    return pd.concat(sets, ignore_index=True)


def labelled_heads() -> pd.DataFrame:
    """The `labels`, each with its head's features."""
    parts = []
    for name, rows in labels().groupby("model"):
        evidence = classify_heads(sl.load_model(name, device="cpu"), rows["layer"]).evidence
        parts.append(rows.join(evidence.to_series().unstack("feature"), on=["layer", "head"]))
    return pd.concat(parts, ignore_index=True)


def fit(heads: pd.DataFrame) -> Float[np.ndarray, "term type"]:
    terms = np.column_stack([heads[list(FEATURES)], np.ones(len(heads))])
    truth = np.eye(len(FUNCTION_TYPES))[_types(heads)]
    # Two passes agreed on a reference label, so it counts double, and a doubtful one half.
    shares = np.select([heads["reference"], heads["doubtful"]], [2.0, 0.5], 1.0)
    # Rare types are raised by the root of their rarity: fully balanced, they would take many
    # heads that have no pattern.
    shares /= np.sqrt(truth @ (shares @ truth))
    shares /= shares.sum()
    penalties = PENALTY * (np.array(TERMS) != "constant")[:, None]

    def loss(flat: Float[np.ndarray, " weight"]) -> tuple[float, Float[np.ndarray, " weight"]]:
        weights = flat.reshape(len(TERMS), -1)
        logs = log_softmax(terms @ weights, axis=1)
        value = (penalties * weights**2).sum() - shares @ (truth * logs).sum(1)
        slope = 2 * penalties * weights + terms.T @ (shares[:, None] * (np.exp(logs) - truth))
        return value, slope.ravel()

    best = minimize(loss, np.zeros(len(TERMS) * len(FUNCTION_TYPES)), jac=True, tol=1e-8)
    return best.x.reshape(len(TERMS), -1)


def calibrate(
    heads: pd.DataFrame, scores: Float[np.ndarray, "head type"]
) -> Float[np.ndarray, " 2"]:
    """From the scores of weights that were fitted without each head's model."""
    complete = heads["model"].isin(COMPLETE).to_numpy()
    right = (scores.argmax(1) == _types(heads))[complete]

    def loss(calibration: Float[np.ndarray, " 2"]) -> float:
        chance = confidence(scores[complete], calibration)
        return -(xlogy(right, chance) + xlogy(~right, 1 - chance)).mean()

    return minimize(loss, np.array([1.0, 0.0])).x


class Counting:
    """Fits the estimate of counts, with any models left out of every step."""

    def __init__(self, heads: pd.DataFrame) -> None:
        self.heads = heads
        self._weights: dict[frozenset[str], Float[np.ndarray, "term type"]] = {}

    def scores(self, model: str, left_out: Sequence[str] = ()) -> Float[np.ndarray, "head type"]:
        """By weights that were fitted to neither this model nor those left out."""
        unseen = frozenset({model, FRESH_MODEL, *left_out})
        if unseen not in self._weights:
            self._weights[unseen] = fit(self.heads[~self.heads["model"].isin(unseen)])
        features = self.heads.loc[self.heads["model"] == model, list(FEATURES)]
        return type_scores(features.to_numpy(), self._weights[unseen])

    def truth(self, model: str) -> Float[np.ndarray, "head type"]:
        return np.eye(len(FUNCTION_TYPES))[_types(self.heads[self.heads["model"] == model])]

    def adjustment(self, left_out: Sequence[str] = ()) -> Adjustment:
        """The calibration, and a margin from its errors on each remaining model in turn."""
        models = [model for model in COUNTED if model not in left_out]
        errors = []
        for model in models:
            truth = self.truth(model)
            counts = self._calibrated([*left_out, model]).counts(self.scores(model, left_out))
            errors.append(log_odds(counts, len(truth)) - log_odds(truth.sum(0), len(truth)))
        # Shares sum to 1, and each model's error is measured from the others.
        freedom = (len(FUNCTION_TYPES) - 1) * (len(models) - 1)
        margin = stdtrit(freedom, 0.975) * np.sqrt(np.mean(np.square(errors)))
        return replace(self._calibrated(left_out), margin=margin)

    def _calibrated(self, left_out: Sequence[str]) -> Adjustment:
        models = [model for model in COUNTED if model not in left_out]
        scores = np.vstack([self.scores(model, left_out) for model in models])
        truth = np.vstack([self.truth(model) for model in models])

        def adjustment(terms: Float[np.ndarray, " type"]) -> Adjustment:
            # Only the differences between biases matter, so the last is 0.
            return Adjustment(terms[0], np.append(terms[1:], 0))

        def loss(terms: Float[np.ndarray, " type"]) -> float:
            return -(truth * log_softmax(adjustment(terms).logits(scores), axis=1)).mean()

        return adjustment(minimize(loss, np.eye(len(FUNCTION_TYPES))[0]).x)


def count_figures(counting: Counting) -> Iterator[Figure]:
    """Judge each type's estimated number on each model, which is left out of all that is fitted."""
    language = FUNCTION_TYPES.index("language")
    for model in COUNTED:
        scores, labelled = counting.scores(model), counting.truth(model).sum(0)
        estimate, low, high = counting.adjustment([model]).estimates(scores)
        counted = np.bincount(scores.argmax(1), minlength=len(FUNCTION_TYPES))
        details = [
            f"{name} {estimate[at]:.0f} [{low[at]:.0f}, {high[at]:.0f}] for {labelled[at]:.0f} "
            f"(counted {counted[at]})"
            for at, name in enumerate(FUNCTION_TYPES)
        ]
        title = f"Head counts, {model} left out"
        n_covered = int(((low <= labelled) & (labelled <= high)).sum())
        yield Figure(f"{title}, types covered", n_covered, ", ".join(details), len(FUNCTION_TYPES))
        error = abs(estimate[language] / labelled[language] - 1)
        yield Figure(f"{title}, language error", error, details[language], at_most=LANGUAGE_ERROR)


def figures(heads: pd.DataFrame) -> Iterator[Figure]:
    sets = {
        "reference heads": heads["reference"],
        "firm extra heads": ~heads["reference"] & ~heads["doubtful"],
    }
    # A model has much in common with another size of itself.
    family = heads["model"].str.extract(r"/([^-]+)")[0]
    by_model = _held_out(heads, heads["model"])
    for split, scores in {"model": by_model, "family": _held_out(heads, family)}.items():
        for name, chosen in sets.items():
            title = f"Head types, {split} left out, {name}"
            yield from _agreement(title, _types(heads)[chosen], scores.argmax(1)[chosen])
        complete = heads["model"].isin(COMPLETE)
        truth, guess = _types(heads)[complete], scores.argmax(1)[complete]
        title = f"Head types, {split} left out, doubtful heads included, kappa"
        yield Figure(title, cohens_kappa(truth, guess), _found(truth, guess))
    # Labelled after the features were settled, so nothing was chosen to suit these.
    unseen = (heads["model"] == COMPLETE[1]) & ((heads["layer"] + heads["head"]) % 2 == 1)
    for name, chosen in {"firm": unseen & ~heads["doubtful"], "all": unseen}.items():
        truth, guess = _types(heads)[chosen], by_model.argmax(1)[chosen]
        title = f"Head types, model left out, {name} unseen heads, kappa"
        yield Figure(title, cohens_kappa(truth, guess), _found(truth, guess))
    for model in heads["model"].unique():
        yield _calibration(heads, by_model, model)


def fresh_figures(heads: pd.DataFrame) -> Iterator[Figure]:
    """Judge the weights that ship on the fresh heads."""
    truth = _types(heads)
    guess = type_scores(heads[list(FEATURES)].to_numpy(), fitted_weights()).argmax(1)
    firm = ~heads["doubtful"]
    yield from _agreement("Head types, firm fresh heads", truth[firm], guess[firm])
    kappa = cohens_kappa(truth, guess)
    yield Figure("Head types, all fresh heads, kappa", kappa, _found(truth, guess))


def run() -> Iterator[Figure]:
    heads = labelled_heads()
    is_fresh = heads["model"] == FRESH_MODEL
    yield from figures(heads[~is_fresh])
    yield from fresh_figures(heads[is_fresh])
    yield from count_figures(Counting(heads))


def refit(heads: pd.DataFrame) -> None:
    features = heads[["model", "layer", "head", *FEATURES]].round(4)
    features.to_csv(FEATURES_FILE, index=False, float_format="%g", lineterminator="\n")
    adjustment = Counting(heads).adjustment()
    biases = dict(zip(FUNCTION_TYPES, adjustment.biases, strict=True))
    terms = {"slope": adjustment.slope, **biases, "margin": adjustment.margin}
    pd.Series(terms, name="weight").to_csv(
        ADJUSTMENT_FILE, index_label="term", float_format="%.4g", lineterminator="\n"
    )
    heads = heads[heads["model"] != FRESH_MODEL]
    calibration = calibrate(heads, _held_out(heads, heads["model"]))
    tables = {
        WEIGHTS_FILE: pd.DataFrame(fit(heads), TERMS, FUNCTION_TYPES),
        CALIBRATION_FILE: pd.DataFrame({"weight": calibration}, CALIBRATION_TERMS),
    }
    for file, table in tables.items():
        table.to_csv(file, index_label="term", float_format="%.2f", lineterminator="\n")


def _types(heads: pd.DataFrame) -> Int[np.ndarray, " head"]:
    return heads["type"].map(FUNCTION_TYPES.index).to_numpy()


def _held_out(heads: pd.DataFrame, groups: pd.Series) -> Float[np.ndarray, "head type"]:
    """Each head's scores, by weights fitted without its group."""
    scores = np.empty((len(heads), len(FUNCTION_TYPES)))
    for group in groups.unique():
        held = groups == group
        scores[held] = type_scores(heads.loc[held, list(FEATURES)].to_numpy(), fit(heads[~held]))
    return scores


def _agreement(
    title: str, truth: Int[np.ndarray, " head"], guess: Int[np.ndarray, " head"]
) -> Iterator[Figure]:
    yield Figure(f"{title}, kappa", cohens_kappa(truth, guess), _found(truth, guess), KAPPA)
    recall = {name: np.mean(guess[truth == at] == at) for at, name in enumerate(FUNCTION_TYPES)}
    weakest = min(recall, key=recall.__getitem__)
    yield Figure(f"{title}, lowest recall", recall[weakest], weakest, RECALL)


def _found(truth: Int[np.ndarray, " head"], guess: Int[np.ndarray, " head"]) -> str:
    return "found " + ", ".join(
        f"{kind} {(guess[truth == index] == index).sum()}/{(truth == index).sum()}"
        for index, kind in enumerate(FUNCTION_TYPES)
    )


def _calibration(heads: pd.DataFrame, scores: Float[np.ndarray, "head type"], model: str) -> Figure:
    """The gap between confidence and agreement, with `model` left out of both fits."""
    held = heads["model"] == model
    rest = heads[~held]
    chance = confidence(scores[held], calibrate(rest, _held_out(rest, rest["model"])))
    right = (scores.argmax(1) == _types(heads))[held]
    bins = np.digitize(chance, [0.5, UNCERTAIN_BELOW, 0.9])
    error = np.abs(np.bincount(bins, chance - right)).sum() / len(right)
    unsure = chance < UNCERTAIN_BELOW
    detail = (
        f"right on {right[unsure].sum()}/{unsure.sum()} uncertain heads "
        f"and {right[~unsure].sum()}/{(~unsure).sum()} others"
    )
    return Figure(f"Head types, {model} left out, calibration error", error, detail)


if __name__ == "__main__":
    refit(labelled_heads())
