"""A prompt with and without filler, spliced as ids so that the two agree token for token.

plain  = prefix +          question
filled = prefix + filler + question
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sinklens.errors import SinklensError, check_choice
from sinklens.prompts.answers import Answer, encode_answer
from sinklens.prompts.fillers import Filler, other_than
from sinklens.prompts.prompt import Prompt
from sinklens.prompts.reading import read_prompts
from sinklens.prompts.templates import DEFAULT_INSTRUCTION, bos_of, make_frame
from sinklens.prompts.tokens import encode_text, tokenizer_of

PLACES = ("between", "before", "after")
CONTROLS = ("position", "other_filler", "prose")
MAX_PROMPT_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Pair:
    index: int
    prompt: Prompt
    prefix: tuple[int, ...] = field(repr=False)
    question: tuple[int, ...] = field(repr=False)
    """Every token after the filler, the template's tail included."""
    fillers: Mapping[str, tuple[int, ...]] = field(repr=False)
    """What stands between prefix and question in "plain", "filled", "arm" and each control."""
    settings: Mapping[str, str | int] = field(repr=False)
    decoded: str = field(repr=False)
    """The question's ids as text, which tells this tokenizer from another."""
    answer: Answer | None = field(repr=False)

    @property
    def plain_ids(self) -> list[int]:
        return self.ids("plain")

    @property
    def filled_ids(self) -> list[int]:
        return self.ids("filled")

    @property
    def filler_span(self) -> tuple[int, int]:
        span = self.filler_slice("filled")
        return span.start, span.stop

    @property
    def answer_inputs(self) -> tuple[int, ...]:
        return self.answer.inputs if self.answer else ()

    def ids(self, condition: str) -> list[int]:
        return [*self.context(condition), *self.question]

    def context(self, condition: str) -> tuple[int, ...]:
        """Every token before the question."""
        return self.prefix + self.fillers[condition]

    def filler_slice(self, condition: str) -> slice:
        return slice(len(self.prefix), len(self.prefix) + len(self.fillers[condition]))

    def hidden(self, condition: str) -> slice | None:
        """The positions that later tokens may not see: the filler's, in the position control."""
        return self.filler_slice(condition) if condition == "position" else None

    @property
    def label(self) -> str:
        return _label(self.prompt, self.index)


def make_pairs(
    model: Any,
    prompts: Iterable[Prompt | str] | str | None = None,
    filler: Filler | None = None,
    *,
    place: str = "between",
    instruction: str | None = DEFAULT_INSTRUCTION,
    chat_template: bool | None = None,
    other_filler: Filler | None = None,
) -> list[Pair]:
    """Pair each prompt (by default, the embedded problems) with its filled version.

    `place` puts the filler "between" instruction and question, "before" the instruction, or "after"
    the question. The tokenizer's chat template is used if it has one, unless `chat_template` says
    otherwise. `other_filler` is the token of that control: " ." unless that is the filler.
    """
    check_choice("place", place, PLACES)
    filler = Filler() if filler is None else filler
    tokenizer, instruction = tokenizer_of(model), instruction or ""
    chat = bool(tokenizer.chat_template) if chat_template is None else chat_template
    frame = make_frame(tokenizer, bos_of(model), instruction, chat)

    filled = _checked(filler).ids(tokenizer)
    other_filler = other_filler or other_than(filler)
    fillers = {
        "plain": (),
        "arm": (),
        "filled": filled,
        "position": filled,
        "other_filler": stand_in(tokenizer, other_filler, len(filled)),
        "prose": stand_in(tokenizer, Filler(kind="prose"), len(filled)),
    }
    settings: dict[str, str | int] = {
        "filler": filler.describe(len(filled)),
        "filler_tokens": len(filled),
        "other_filler": other_filler.describe(len(filled)),
        "place": place,
        "instruction": instruction,
        "chat_template": "yes" if chat else "no",
    }
    joint = {"before": 1, "between": 2, "after": 3}[place]
    pairs = []
    for index, prompt in enumerate(_as_prompts(prompts)):
        question = encode_text(tokenizer, prompt.question)
        parts = [frame.opening, frame.instruction, question, frame.closing]
        prefix, rest = sum(parts[:joint], ()), sum(parts[joint:], ())
        decoded = _decoded(tokenizer, rest)
        answer = encode_answer(tokenizer, prompt.answer, chat)
        pairs.append(Pair(index, prompt, prefix, rest, fillers, settings, decoded, answer))
        check_fits(model.cfg, pairs[-1])
    return pairs


def stand_in(tokenizer: Any, filler: Filler, length: int) -> tuple[int, ...]:
    """The ids of a filler that takes the place of another, `length` tokens long."""
    if _checked(filler).n_tokens not in (None, length):
        raise SinklensError(
            f"A donor or control filler must have the filler's length, {length} tokens, but this "
            f"one has {filler.n_tokens}. Leave its n_tokens out."
        )
    return filler.ids(tokenizer, length)


def check_fits(cfg: Any, pair: Pair, n_more: int = 0) -> None:
    """Refuse a pair that, with `n_more` tokens after it, is past the model's context."""
    ids = pair.filled_ids
    if len(ids) + n_more > cfg.n_ctx:
        more = f" and needs {n_more:,} more for the answer" if n_more else ""
        raise SinklensError(
            f"The prompt in {pair.label} has {len(ids):,} tokens with its filler{more}, past the "
            f"model's context of {cfg.n_ctx:,}. Shorten or remove it, or use a shorter filler."
        )
    if max(ids) >= cfg.d_vocab:
        raise SinklensError(
            f"The prompt in {pair.label} has token id {max(ids)}, but the model has only "
            f"{cfg.d_vocab} tokens. Make the pairs with this model and its own tokenizer."
        )


def check_tokenizer(tokenizer: Any, pair: Pair) -> None:
    if tokenizer is not None and _decoded(tokenizer, pair.question) != pair.decoded:
        raise SinklensError(
            "These pairs were made with another tokenizer, and are gibberish to this model. "
            "Call sinklens.make_pairs again with this model."
        )


def _decoded(tokenizer: Any, ids: tuple[int, ...]) -> str:
    return tokenizer.decode(list(ids[:32]), clean_up_tokenization_spaces=False)


def check_controls(controls: Sequence[str] | str | bool | None) -> tuple[str, ...]:
    if controls is None or isinstance(controls, bool):
        return CONTROLS if controls else ()
    names = (controls,) if isinstance(controls, str) else tuple(dict.fromkeys(controls))
    for name in names:
        check_choice("control", name, CONTROLS)
    return names


def _checked(filler: object) -> Filler:
    if not isinstance(filler, Filler):
        raise SinklensError(f"Expected a Filler, got {filler!r}. Write sinklens.Filler(' /').")
    return filler


def _as_prompts(prompts: Iterable[object] | None) -> list[Prompt]:
    if prompts is None:
        return read_prompts()
    is_file = isinstance(prompts, str) and os.path.isfile(prompts)  # noqa: PTH113
    if is_file or isinstance(prompts, Mapping) or hasattr(prompts, "columns"):
        # Iterating over these would give a file's name, or the names of the columns.
        raise SinklensError(
            "Pass the questions themselves: a list of strings, a table's column, or what "
            "sinklens.read_prompts gives for a file."
        )
    checked = []
    for index, given in enumerate([prompts] if isinstance(prompts, str) else prompts):
        prompt = Prompt(given) if isinstance(given, str) else given
        if not isinstance(prompt, Prompt):
            raise SinklensError(
                f"Prompt {index} is a {type(given).__name__}. Pass strings, or what "
                "sinklens.read_prompts gives for your file or data set."
            )
        if not prompt.question.strip() or len(prompt.question) > MAX_PROMPT_CHARACTERS:
            raise SinklensError(
                f"The prompt in {_label(prompt, index)} has {len(prompt.question.strip()):,} "
                f"characters. Give it from 1 to {MAX_PROMPT_CHARACTERS:,}, or remove it."
            )
        checked.append(prompt)
    if not checked:
        raise SinklensError("The prompt set is empty. Give at least one question.")
    return checked


def _label(prompt: Prompt, index: int) -> str:
    return prompt.origin or f"row {index + 1} (index {index})"
