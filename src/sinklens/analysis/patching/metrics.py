"""How far a patch takes the destination run's output towards the source run's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from sinklens.analysis.logits import answer_logprob, kl_divergence
from sinklens.errors import SinklensError
from sinklens.models.devices import double
from sinklens.prompts.answers import Answer

Metric = Callable[[Tensor], Tensor | float]
"""A user's function from the last prompt token's logits, [vocab], to one number."""


@dataclass(frozen=True)
class Scorer:
    source: Float[Tensor, "read vocab"]
    destination: Float[Tensor, "read vocab"]
    answer: Answer | None
    metric: Metric | None

    @cached_property
    def baseline_kl(self) -> Float[Tensor, ""]:
        return kl_divergence(self.source[0], self.destination[0]).clamp(min=0)

    @cached_property
    def baseline_variance(self) -> Float[Tensor, ""]:
        return self._covariance(self.source[0])

    @cached_property
    def _weighted_direction(self) -> Float[Tensor, " vocab"]:
        source, destination = double(self.source[0]), double(self.destination[0])
        weights = (source.softmax(-1) + destination.softmax(-1)) / 2
        difference = source - destination
        return weights * (difference - weights @ difference)

    def _covariance(self, logits: Float[Tensor, "*batch vocab"]) -> Float[Tensor, "*batch"]:
        return (double(logits) - double(self.destination[0])) @ self._weighted_direction

    def measured(self, logits: Float[Tensor, "batch read vocab"]) -> dict[str, Tensor]:
        """Every metric but recovery, which follows from `kl`. All can be differentiated."""
        last = logits[:, 0]
        # Where the runs are equal this is 0 / tiny, and the result sets it to NaN.
        variance = self.baseline_variance.clamp(min=1e-30)
        values = {
            "kl": kl_divergence(self.source[0], last),
            "projection": self._covariance(last) / variance,
        }
        if self.answer:
            values["answer_logprob"] = answer_logprob(logits, self.answer)
        if self.metric:
            values["metric"] = torch.stack([_one_number(self.metric(row.clone())) for row in last])
        return values


def _one_number(value: object) -> Float[Tensor, ""]:
    number = torch.as_tensor(() if value is None else value)
    if number.numel() != 1:
        raise SinklensError(
            f"The metric returned the shape {tuple(number.shape)}. It gets one run's logits at the "
            "last prompt token, shaped [vocab], and must return one number."
        )
    return double(
        number.reshape(()).float() if not number.is_floating_point() else number.reshape(())
    )
