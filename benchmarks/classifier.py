"""How well the head classifier agrees with model-labelled heads that it was not fitted to.

`python -m benchmarks.classifier` refits the weights that ship, on all the labels.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.optimize import minimize
from scipy.special import log_softmax

import sinklens as sl
from benchmarks.measuring import Figure
from sinklens.analyses.census.classifier import TERMS, WEIGHTS_FILE, type_scores
from sinklens.analyses.census.features import FEATURES
from sinklens.analyses.census.heads import classify_heads
from sinklens.results.labels import FUNCTION_TYPES, cohens_kappa

DATA = Path(__file__).parents[1] / "tests" / "data"
REFERENCE = DATA / "head-types-model-labelled.csv"
EXTRA = DATA / "head-types-extra-model-labelled.csv"
PENALTY = 5e-5
N_FOLDS = 10
KAPPA, RECALL = 0.75, 0.4


def labelled_heads() -> pd.DataFrame:
    """A row per labelled head: its model, type and features, and whether it is a reference."""
    labels = pd.concat(
        pd.read_csv(file).assign(reference=file == REFERENCE) for file in (REFERENCE, EXTRA)
    )
    parts = []
    for name, rows in labels.groupby("model"):
        evidence = classify_heads(sl.load_model(name, device="cpu"), rows["layer"]).evidence
        parts.append(rows.join(evidence.to_series().unstack("feature"), on=["layer", "head"]))
    return pd.concat(parts, ignore_index=True)


def fit(heads: pd.DataFrame) -> Float[np.ndarray, "term type"]:
    terms = np.column_stack([heads[list(FEATURES)], np.ones(len(heads))])
    truth = np.eye(len(FUNCTION_TYPES))[_types(heads)]
    # Two passes agreed on a reference label, so it counts double. Rare types are raised by the
    # root of their rarity: fully balanced, they would take many heads that have no pattern.
    shares = np.where(heads["reference"], 2.0, 1.0)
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


def figures(heads: pd.DataFrame) -> Iterator[Figure]:
    truth, reference = _types(heads), heads["reference"].to_numpy()
    # Dealt out in order of type, so that every fold has its share of the rare ones.
    folds = np.lexsort((reference, truth)).argsort() % N_FOLDS
    splits = {f"{N_FOLDS}-fold": folds, "model left out": pd.factorize(heads["model"])[0]}
    for split, groups in splits.items():
        guess = _held_out(heads, groups)
        yield _agreement(f"{split}, reference heads", truth[reference], guess[reference])
        for index, name in enumerate(FUNCTION_TYPES):
            found = guess[reference & (truth == index)] == index
            detail = f"{found.sum()} of {len(found)} reference heads"
            yield Figure(f"Head types, {split}, recall of {name}", found.mean(), detail, RECALL)
        yield _agreement(f"{split}, extra heads", truth[~reference], guess[~reference])


def run() -> Iterator[Figure]:
    yield from figures(labelled_heads())


def save(weights: Float[np.ndarray, "term type"]) -> None:
    table = pd.DataFrame(weights, TERMS, FUNCTION_TYPES)
    table.to_csv(WEIGHTS_FILE, index_label="term", float_format="%.2f", lineterminator="\n")


def _types(heads: pd.DataFrame) -> Int[np.ndarray, " head"]:
    return heads["type"].map(FUNCTION_TYPES.index).to_numpy()


def _held_out(heads: pd.DataFrame, groups: Int[np.ndarray, " head"]) -> Int[np.ndarray, " head"]:
    """Each head's type, by weights fitted without its group."""
    guess = np.empty_like(groups)
    for group in np.unique(groups):
        held = groups == group
        scores = type_scores(heads.loc[held, list(FEATURES)].to_numpy(), fit(heads[~held]))
        guess[held] = scores.argmax(1)
    return guess


def _agreement(
    name: str, truth: Int[np.ndarray, " head"], guess: Int[np.ndarray, " head"]
) -> Figure:
    found = ", ".join(
        f"{kind} {(guess[truth == index] == index).sum()}/{(truth == index).sum()}"
        for index, kind in enumerate(FUNCTION_TYPES)
    )
    return Figure(f"Head types, {name}, kappa", cohens_kappa(truth, guess), f"found {found}", KAPPA)


if __name__ == "__main__":
    save(fit(labelled_heads()))
