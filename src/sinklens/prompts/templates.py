"""The tokens around a question: BOS, the instruction, and a chat template or an answer cue."""

from dataclasses import dataclass
from typing import Any

from sinklens.errors import SinklensError
from sinklens.prompts.tokens import encode_markup, encode_text

DEFAULT_INSTRUCTION = "Solve the problem step by step, and give the final answer in \\boxed{}."
ANSWER_CUE = "\nAnswer:"

_INSTRUCTION_MARK, _QUESTION_MARK = "SINKLENSINSTRUCTION", "SINKLENSQUESTION"
# Llama 3.2's template would otherwise print today's date, and change the prompts every day.
_FIXED_DATE = "26 Jul 2024"


@dataclass(frozen=True)
class Frame:
    """A prompt is opening + instruction + question + closing. A filler goes into one of the joints.

    Each part is tokenised alone, so the plain prompt is the same for every filler and place.
    """

    opening: tuple[int, ...]
    instruction: tuple[int, ...]
    closing: tuple[int, ...]


def make_frame(tokenizer: Any, bos: int | None, instruction: str, chat: bool) -> Frame:
    if chat:
        before, between, after = _split_template(tokenizer, with_instruction=bool(instruction))
        opening, closing = encode_markup(tokenizer, before), encode_markup(tokenizer, after)
        body = encode_text(tokenizer, instruction) + encode_markup(tokenizer, between)
    else:
        opening, closing = (), ()
        body = encode_text(tokenizer, f"{instruction}\n" if instruction else "")
    if bos is not None and opening[:1] != (bos,):
        opening = (bos, *opening)
    return Frame(opening, body, closing or encode_text(tokenizer, ANSWER_CUE))


def bos_of(model: Any) -> int | None:
    # TransformerLens gives a tokenizer without a BOS its EOS as one. Qwen was trained with none.
    if str(model.cfg.original_architecture).startswith("Qwen"):
        tokenizer = model.tokenizer
        if tokenizer.bos_token in (tokenizer.eos_token, None):
            return None
    return model.tokenizer.bos_token_id


def _split_template(tokenizer: Any, with_instruction: bool) -> tuple[str, str, str]:
    """The template's text before the instruction, before the question, and after it."""
    user = {"role": "user", "content": _QUESTION_MARK}
    conversations = [[user]]
    if with_instruction:
        # Some templates refuse or drop a system message.
        joined = {"role": "user", "content": f"{_INSTRUCTION_MARK}\n\n{_QUESTION_MARK}"}
        conversations = [[{"role": "system", "content": _INSTRUCTION_MARK}, user], [joined]]
    for conversation in conversations:
        before, found, after = _render(tokenizer, conversation).partition(_QUESTION_MARK)
        if found and (_INSTRUCTION_MARK in before) == with_instruction:
            opening, _, between = before.partition(_INSTRUCTION_MARK)
            return opening, between, after
    raise SinklensError(
        "This tokenizer has no chat template that can show a question. Set chat_template to false."
    )


def _render(tokenizer: Any, conversation: list[dict[str, str]]) -> str:
    from jinja2 import TemplateError

    try:
        return tokenizer.apply_chat_template(
            conversation, tokenize=False, add_generation_prompt=True, date_string=_FIXED_DATE
        )
    except (TemplateError, ValueError):
        return ""
