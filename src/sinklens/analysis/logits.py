"""What is read from a run's logits."""

from jaxtyping import Float
from torch import Tensor

from sinklens.models.devices import double
from sinklens.prompts.answers import Answer


def kl_divergence(
    first: Float[Tensor, "*#batch vocab"], second: Float[Tensor, "*#batch vocab"]
) -> Float[Tensor, "*batch"]:
    """KL(first || second) in nats, from logits."""
    first, second = double(first).log_softmax(-1), double(second).log_softmax(-1)
    return (first.exp() * (first - second)).sum(-1)


def answer_logprob(
    logits: Float[Tensor, "*batch read vocab"], answer: Answer
) -> Float[Tensor, "*batch"]:
    """Summed over the answer's scored tokens, which the last positions predict."""
    logprobs = double(logits[..., -len(answer.scored) :, :]).log_softmax(-1)
    return logprobs[..., range(len(answer.scored)), list(answer.scored)].sum(-1)
