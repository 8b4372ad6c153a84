"""What filler does to the model's output, without generating: these move even in small models."""

from collections.abc import Iterable, Mapping

import xarray as xr
from torch import Tensor

from sinklens.analyses.base.conditions import Controls
from sinklens.analyses.base.declaration import Analysis
from sinklens.analyses.base.interventions.arm import Arm
from sinklens.analyses.base.logits import answer_logprob, kl_divergence, log_probabilities
from sinklens.analyses.base.measurement import Measurement, Setup
from sinklens.analyses.base.measuring import measure_alone
from sinklens.models.model import Model
from sinklens.prompts.pairs import Pair, check_answer_fits
from sinklens.results.variables import Question, Variable


def measure_outputs(
    model: Model,
    pairs: Iterable[Pair],
    *,
    controls: Controls = (),
    arm: Arm | bool | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Per condition: `kl`, KL(plain || run) at the last prompt token, and `answer_logprob`.

    That is the log-probability of `42}` after the prompt and `The answer is \\boxed{`, for a gold
    answer of 42, or of the right choice's letter straight after a template. It is NaN for a prompt
    with no answer.

    Args:
        model, pairs, controls, progress: As for `measure_attention`.
        arm: True or an `Arm`, to run ARM as a further condition.
    """
    return measure_alone(OUTPUTS, Setup(model, pairs, None, controls, arm), progress)


class Outputs(Measurement):
    reads_output = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.layers = []
        for pair in self.pairs:
            check_answer_fits(self.model.cfg, pair)
        self.result = self.new_result(OUTPUTS.variables)

    def read_output(self, row: int, logits: Mapping[str, Tensor]) -> None:
        last = {name: log_probabilities(logits[name][0]) for name in self.conditions}
        for condition in self.conditions:
            cell = {"prompt": self.prompts[row], "condition": condition}
            self.result.put(
                "kl", kl_divergence(last["plain"], last[condition]).clamp(min=0), **cell
            )
            if answer := self.pairs[row].answer:
                self.result.put("answer_logprob", answer_logprob(logits[condition], answer), **cell)

    def dataset(self) -> xr.Dataset:
        return self.result.dataset(self.setup.attrs())


OUTPUTS = Analysis(
    name="outputs",
    question=Question.HELPS,
    topic="Behaviour",
    variables=[
        Variable(
            "kl",
            "prompt condition",
            "KL from the plain run at the last token, nats",
            compared="filled",
            needs_contrast=True,
        ),
        Variable(
            "answer_logprob",
            "prompt condition",
            "log-probability of the gold answer",
            compared="change",
        ),
    ],
    method_version=2,
    ignores={"layers"},
    needs_alignment=False,
    measurement=Outputs,
)
