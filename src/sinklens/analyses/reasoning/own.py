"""A model's own reasoning, for the prompts that come without any."""

from collections.abc import Sequence
from dataclasses import replace

import xarray as xr

from sinklens.analyses.answers import gives_answer
from sinklens.analyses.base.declaration import ResultSpec
from sinklens.analyses.base.inputs import provenance
from sinklens.analyses.reasoning.writing import write
from sinklens.models.model import Model
from sinklens.prompts.chat import closing_of_thinking
from sinklens.prompts.continuation import added_text
from sinklens.prompts.grading.outcomes import final_result
from sinklens.prompts.pairs import Pair
from sinklens.prompts.reasoning import reasoning_ids
from sinklens.prompts.tokens import decode, storable
from sinklens.results.variables import Question, Variable

_CONCLUSION_TOKENS = 8

OWN_REASONING = ResultSpec(
    name="own_reasoning",
    question=Question.REASONING,
    topic="Reasoning",
    variables=[
        Variable("question", "prompt", "the question", ""),
        Variable("answer", "prompt", "the gold answer", ""),
        Variable("reasoning", "prompt", "its reasoning, which is empty if it was cut off", ""),
        Variable("conclusion", "prompt", "the answer that the reasoning leads to", ""),
        Variable("is_own", "prompt", "whether the model wrote it", 0),
        Variable("is_cut_off", "prompt", "whether the token limit cut it off", 0),
    ],
    ignores={"layers", "controls", "arm", "seed"},
)


def own_reasoning(
    model: Model, pairs: Sequence[Pair], max_new_tokens: int, batch_size: int
) -> xr.Dataset:
    """Let the model write greedily in the filler's place, for each prompt that has no reasoning."""
    result = OWN_REASONING.new_result(prompt=[pair.index for pair in pairs])
    for pair in pairs:
        for name in ("question", "answer", "reasoning"):
            result.put(name, storable(getattr(pair.prompt, name) or ""), prompt=pair.index)
        result.put(
            "conclusion", storable(final_result(pair.prompt.answer or "")), prompt=pair.index
        )
    lacking = [pair for pair in pairs if not pair.prompt.reasoning]
    written = write(model, list(map(_up_to_the_filler, lacking)), max_new_tokens, batch_size)
    for pair, (text, is_finished) in zip(lacking, written, strict=True):
        result.put("reasoning", storable(text.rstrip()) if is_finished else "", prompt=pair.index)
        result.put("is_own", 1, prompt=pair.index)
        result.put("is_cut_off", not is_finished, prompt=pair.index)
    # The model may have reasoned wrongly, so it is asked what follows from its text.
    reasoned = [
        replace(
            pair,
            fillers={"filled": reasoning_ids(pair.tokenizer, pair.prefix, text.rstrip())},
            stop_strings=("\n", *pair.stop_strings),
        )
        for pair, (text, is_finished) in zip(lacking, written, strict=True)
        if is_finished
    ]
    replies = write(model, reasoned, _CONCLUSION_TOKENS, batch_size)
    for pair, (reply, _) in zip(reasoned, replies, strict=True):
        if not gives_answer(reply, [final_result(pair.prompt.answer or "")]):
            first_word = next(iter(reply.split()), "").rstrip(".,;:!?")
            result.put("conclusion", storable(first_word), prompt=pair.index)
    return OWN_REASONING.describe(result.dataset(provenance(model, pairs)))


def _up_to_the_filler(pair: Pair) -> Pair:
    """Return the start of a prompt, which stops at the text that is to follow the reasoning."""
    following = closing_of_thinking(decode(pair.tokenizer, pair.prefix[-16:])).strip()
    if not following:
        following = added_text(pair.tokenizer, pair.question).strip().partition("\n")[0]
    return replace(
        pair,
        prefix=pair.prefix[:-1],
        question=pair.prefix[-1:],
        stop_strings=tuple(filter(None, [following, *pair.stop_strings])),
    )
