"""The logit lens (nostalgebraist 2020): the final norm and unembedding, on each block's output."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from sinklens.analyses.base.conditions import Controls
from sinklens.analyses.base.declaration import Analysis
from sinklens.analyses.base.inputs import Layers
from sinklens.analyses.base.measurement import N_EXAMPLES, Measurement, Setup
from sinklens.analyses.base.measuring import measure_alone
from sinklens.engine.layers import unembed
from sinklens.engine.passes import QueryBlock
from sinklens.engine.spans import KVCache, Span
from sinklens.models.backend import RESID_POST
from sinklens.models.backend_choice import backend_for
from sinklens.models.devices import at_least_single
from sinklens.models.model import Model
from sinklens.prompts.answers import first_token
from sinklens.prompts.pairs import Pair, check_answer_fits
from sinklens.prompts.tokens import token_texts
from sinklens.results.variables import Question, Variable

_N_POSITIONS, _N_TOKENS = 6, 3
_READ = "Each block's output at the last prompt token, read through the final norm and unembedding"
_PER_PROMPT = [
    Variable(name, "prompt condition layer", title, compared="change", caption=caption, units=units)
    for name, title, units, caption in [
        ("entropy", "lens entropy", "nats", f"{_READ}: how unsure that reading is."),
        ("kl_from_final", "KL from the final output", "nats", f"{_READ}: KL(output || reading)."),
        ("answer_rank", "rank of the gold answer", "", f"{_READ}: its first token's rank, from 0."),
    ]
]
_PER_EXAMPLE = [
    Variable("filler_position", "example sample", "place within the filler", -1),
    Variable("filler_token", "example sample layer rank", "likeliest next token", ""),
    Variable("filler_probability", "example sample layer rank", "its probability"),
]


def measure_lens(
    model: Model,
    pairs: Iterable[Pair],
    layers: Layers = None,
    *,
    controls: Controls = (),
    n_examples: int = N_EXAMPLES,
    progress: bool = False,
) -> xr.Dataset:
    """Per condition and layer, at the last prompt token: `entropy`, `kl_from_final`, `answer_rank`.

    The rank is that of the gold answer's first token, spelled as it would follow the prompt.

    Args:
        model, pairs, layers, controls, progress: As for `measure_attention`.
        n_examples: How many of the first prompts also get `filler_token`, the likeliest tokens at
            six of the filler's own positions.
    """
    setup = Setup(model, pairs, layers, controls, n_examples=n_examples)
    return measure_alone(LENS, setup, progress)


class Lens(Measurement):
    reads, reads_output = (RESID_POST,), True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        for pair in self.pairs:
            check_answer_fits(self.model.cfg, pair)
        self.backend = backend_for(self.model)
        # Kept until the pass reaches the unembedding, which a streamed model reads only then.
        self.kept: dict[tuple[int, str | int], dict[int, Tensor]] = defaultdict(dict)
        n_examples = setup.n_examples if all(pair.fillers["filled"] for pair in self.pairs) else 0
        self.places = [
            np.unique(np.linspace(start, stop - 1, _N_POSITIONS).round()).astype(int).tolist()
            for start, stop in (pair.filler_span for pair in self.pairs[:n_examples])
        ]
        self.result = self.new_result(
            _PER_PROMPT,
            example=self.prompts[:n_examples],
            sample=range(_N_POSITIONS),
            rank=range(_N_TOKENS),
        )
        if n_examples:
            self.result.include(*_PER_EXAMPLE)

    def read_context(self, row: int, condition: str, block: QueryBlock) -> None:
        for place in self.places[row] if condition == "filled" and row < len(self.places) else ():
            if block.queries.start <= place < block.queries.stop:
                residual = block[RESID_POST][place - block.queries.start]
                self.kept[row, place][block.layer] = residual.clone()

    def read_question(self, row: int, runs: Mapping[str, QueryBlock]) -> None:
        for name in self.conditions:
            self.kept[row, name][runs[name].layer] = runs[name][RESID_POST][-1].clone()

    def read_output(self, row: int, logits: Mapping[str, Tensor]) -> None:
        pair, label = self.pairs[row], self.prompts[row]
        for name, logprobs in zip(self.conditions, self._read(row, self.conditions), strict=True):
            final = at_least_single(logits[name][0]).log_softmax(-1)
            values = {
                "entropy": torch.special.entr(logprobs.exp()).sum(-1),
                "kl_from_final": ((final - logprobs) @ final.exp()).clamp(min=0),
            }
            if pair.answer:
                gold = first_token(self.model.tokenizer, pair.space, str(pair.prompt.answer))
                values["answer_rank"] = (logprobs > logprobs[:, gold, None]).sum(-1)
            for variable, each in values.items():
                self.result.put(variable, each, prompt=label, condition=name)
        places = self.places[row] if row < len(self.places) else []
        for sample, logprobs in enumerate(self._read(row, places) if places else ()):
            top, cell = logprobs.topk(_N_TOKENS), {"example": label, "sample": sample}
            tokens = np.array(token_texts(pair.tokenizer, top.indices.flatten().tolist()), object)
            self.result.put("filler_position", places[sample] - pair.filler_span[0], **cell)
            self.result.put("filler_token", tokens.reshape(top.indices.shape), **cell)
            self.result.put("filler_probability", top.values.exp(), **cell)

    def _read(self, row: int, keys: Iterable[str | int]) -> Float[Tensor, "key layer vocab"]:
        """The log-probabilities of what was kept."""
        kept = torch.stack([torch.stack(list(self.kept.pop((row, key)).values())) for key in keys])
        span = Span(kept.flatten(0, 1)[:, None].to(self.model.cfg.dtype), KVCache())
        logits = at_least_single(next(unembed(self.backend, [span], [[0]])))
        return logits.log_softmax(-1).view(*kept.shape[:2], -1)

    def dataset(self) -> xr.Dataset:
        return self.result.dataset(self.setup.attrs())


LENS = Analysis(
    name="lens",
    question=Question.COMPUTES,
    topic="Logit lens",
    variables=[*_PER_PROMPT, *_PER_EXAMPLE],
    method_version=2,
    ignores={"arm"},
    needs_same_prefix=False,
    measurement=Lens,
)
