"""What is read from a run's logits."""

from jaxtyping import Float
from torch import Tensor

from sinklens.models.devices import at_least_single, double
from sinklens.prompts.answers import Answer


def log_probabilities(logits: Float[Tensor, "*batch vocab"]) -> Float[Tensor, "*batch vocab"]:
    """In float64, since a small KL is a difference of nearly equal sums."""
    return double(logits).log_softmax(-1)


def kl_divergence(
    first: Float[Tensor, " vocab"], second: Float[Tensor, "*batch vocab"]
) -> Float[Tensor, "*batch"]:
    """KL(first || second) in nats, from `log_probabilities`."""
    return (first - second) @ first.exp()


def answer_logprob(
    logits: Float[Tensor, "*batch read vocab"], answer: Answer
) -> Float[Tensor, "*batch"]:
    """Summed over the answer's scored tokens, which the last positions predict."""
    logits = at_least_single(logits[..., -len(answer.scored) :, :])
    logprobs = logits.log_softmax(-1)[..., range(len(answer.scored)), list(answer.scored)]
    return double(logprobs).sum(-1)
