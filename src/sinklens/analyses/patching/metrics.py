"""How far a patch takes the destination run's output towards the source run's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from sinklens.analyses.base.logits import answer_logprob, kl_divergence, log_probabilities
from sinklens.errors import SinklensError, explained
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
    label: str

    @cached_property
    def _logprobs(self) -> Float[Tensor, "2 vocab"]:
        return log_probabilities(torch.stack([self.source[0], self.destination[0]]))

    @cached_property
    def baseline_kl(self) -> Float[Tensor, ""]:
        return kl_divergence(*self._logprobs).clamp(min=0)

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

    def measured(
        self, logits: Float[Tensor, "batch read vocab"], exact: bool = False
    ) -> dict[str, Tensor]:
        """Every metric but recovery, which follows from `kl`. All can be differentiated."""
        last = logits[:, 0]
        # Where the runs are equal this is 0 / tiny, and the result sets it to NaN.
        variance = self.baseline_variance.clamp(min=1e-30)
        values = {
            "kl": kl_divergence(self._logprobs[0], logprobs := log_probabilities(last)),
            "projection": self._covariance(last) / variance,
        }
        if exact:
            values["kl_from_destination"] = kl_divergence(self._logprobs[1], logprobs)
        if self.answer:
            values["answer_logprob"] = answer_logprob(logits, self.answer)
        if self.metric:
            values["metric"] = torch.stack([self._own(self.metric, row) for row in last])
        return values

    def _own(self, metric: Metric, logits: Float[Tensor, " vocab"]) -> Float[Tensor, ""]:
        try:
            value = metric(logits.clone())
        except Exception as error:
            raise SinklensError(
                f"The metric {getattr(metric, '__name__', '')} failed on the prompt in "
                f"{self.label}: {explained(error)}"
            ) from error
        return _one_number(value)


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
