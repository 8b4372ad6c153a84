"""What filler does to the model's output, without generating: these move even in small models."""

from collections.abc import Iterable, Mapping, Sequence

import xarray as xr
from torch import Tensor

from sinklens.analysis.arm import Arm, arm_attrs
from sinklens.analysis.inputs import provenance
from sinklens.analysis.logits import answer_logprob, kl_divergence
from sinklens.analysis.measurement import Measurement
from sinklens.models.blocks import Model
from sinklens.prompts.pairs import Pair, check_answer_fits


def measure_outputs(
    model: Model,
    pairs: Iterable[Pair],
    *,
    controls: Sequence[str] = (),
    arm: Arm | bool | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Per condition: `kl`, KL(plain || run) at the last prompt token, and `answer_logprob`.

    That is the log-probability of `42}` after the prompt and `The answer is \\boxed{`, for a gold
    answer of 42, or of the right choice's letter straight after a template. It is NaN
    for a prompt with no answer.
    """
    return Outputs(model, pairs, controls, arm).run(progress)


class Outputs(Measurement):
    reads_output = True
    needs_alignment = False

    def __init__(
        self, model: Model, pairs: Iterable[Pair], controls: Sequence[str], arm: Arm | bool | None
    ) -> None:
        super().__init__(model, pairs, None, controls, arm)
        self.layers = []
        for pair in self.pairs:
            check_answer_fits(model.cfg, pair)
        self.table = self.make_table(condition=self.conditions)
        self.table.declare(
            "kl", "prompt condition", "KL from the plain run at the last token, nats"
        )
        self.table.declare(
            "answer_logprob", "prompt condition", "log-probability of the gold answer"
        )

    def read_output(self, row: int, logits: Mapping[str, Tensor]) -> None:
        for condition in self.conditions:
            cell = {"prompt": self.prompts[row], "condition": condition}
            own = logits[condition]
            self.table.put("kl", kl_divergence(logits["plain"][0], own[0]).clamp(min=0), **cell)
            if answer := self.pairs[row].answer:
                self.table.put("answer_logprob", answer_logprob(own, answer), **cell)

    def dataset(self) -> xr.Dataset:
        return self.table.dataset(
            provenance("outputs", self.model, self.pairs) | arm_attrs(self.arm)
        )
