"""Closeness of meaning, from a model's own token vectors, on a scale that models share."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

N_REFERENCE = 1024
N_COMMON_DIRECTIONS = 8
NEAREST = 0.03


class Meanings:
    """Token vectors, less their mean and their leading principal components.

    Those hold frequency and spelling, and make any two rare tokens look alike.
    """

    def __init__(self, vectors: Float[Tensor, "token d_model"]) -> None:
        self._vectors = vectors
        evenly = torch.linspace(0, len(vectors) - 1, min(N_REFERENCE, len(vectors))).long()
        sample = vectors[evenly].float().cpu()
        self._mean = sample.mean(0)
        directions = torch.linalg.svd(F.normalize(sample - self._mean), full_matrices=False).Vh
        self._common = directions[: min(N_COMMON_DIRECTIONS, len(directions) // 4)]
        self._reference = self._unit(evenly)

    def are_close(
        self, sources: Int[Tensor, " source"], targets: Int[Tensor, "source target"]
    ) -> Bool[Tensor, "source target"]:
        """Whether a target is among the nearest 3% of the vocabulary to its source."""
        # A rank carries from one model to another, where a cosine's scale does not.
        units = self._unit(sources)
        bar = (units @ self._reference.T).quantile(1 - NEAREST, dim=1, keepdim=True)
        return (self._unit(targets) * units[:, None]).sum(-1) > bar

    def likeness(self, targets: Int[Tensor, "source target"]) -> float:
        """The mean cosine between two targets of one source, or 0 if that is negative."""
        units = self._unit(targets)
        first, second = torch.triu_indices(targets.shape[1], targets.shape[1], offset=1)
        return float((units @ units.mT)[:, first, second].mean().clamp(0, 1))

    def _unit(self, rows: Int[Tensor, "*token"]) -> Float[Tensor, "*token d_model"]:
        centred = self._vectors[rows].float().cpu() - self._mean
        return F.normalize(centred - centred @ self._common.T @ self._common, dim=-1)
