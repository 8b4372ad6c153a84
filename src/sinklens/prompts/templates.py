"""Writing a prompt out: its template, examples and earlier turns.

A prompt is first written as one text, with marks for the filler's place and for the cuts between
parts that are tokenised apart. The plain prompt is therefore the same for every filler.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sinklens.errors import SinklensError, check_choice, warn
from sinklens.prompts.chat import (
    ChatFormat,
    Turn,
    closing_of_thinking,
    ends_in_thinking,
    mentions_thinking,
)
from sinklens.prompts.continuation import encode_continuation, space_after
from sinklens.prompts.prompt import Prompt
from sinklens.prompts.reasoning import spaced
from sinklens.prompts.tokens import encode_text, special_tokens

DEFAULT_INSTRUCTION = "Solve the problem step by step, and give the final answer in \\boxed{}."
ANSWER_CUE = "\nAnswer:"
PLACES = ("between", "before", "after")

FILLER, _CUT, _ESCAPE = "SINKLENSFILLER", "SINKLENSCUT", "SINKLENSESCAPE"
_INSTRUCTION, _QUESTION = "SINKLENSINSTRUCTION", "SINKLENSQUESTION"
_PLACE_OF_QUESTION = "SINKLENSPLACE"
_PLACEHOLDER = re.compile(r"\{(question|filler|choices|instruction)\}")
_MISNAMED_PLACEHOLDER = re.compile(
    r"(?<![\w{])\{(options|choice|answer|problem|prompt|context|Question)\}"
)
# LaTeX's commands, such as \neq, start as a typed line break does.
_TYPED_LINE_BREAK = re.compile(r"\\n(?!(?:abla|e|eg|eq|ewline|geq|i|leq|mid|ot|otin|u)\b)")


@dataclass(frozen=True)
class PromptWriter:
    """Turns prompts into text and ids. The fields are `make_pairs`'s options of the same names."""

    tokenizer: Any
    place: str
    instruction: str
    chat: ChatFormat | None
    template: str | None
    assistant_opening: str
    examples: Sequence[Prompt]
    history: Sequence[Turn]
    fill_examples: bool = False
    shows_reasoning: bool = False
    _encoded: dict[tuple[str, bool], tuple[int, ...]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        check_choice("place", self.place, PLACES)
        self._check_placeholders()
        self._check_for_slips()
        for example in self.examples:
            if example.answer is None:
                raise SinklensError(f"The example {example.question[:40]!r} needs an answer.")
        if self.fill_examples and not self.examples:
            raise SinklensError(
                "fill_examples needs examples to put the filler in. Give some, or turn it off "
                "(--no-fill-examples)."
            )
        if self.fill_examples and self.place == "before":
            raise SinklensError(
                'place="before" puts the one filler before all examples, so they cannot have their '
                'own. With fill_examples, "between" puts it just before each question.'
            )

    def _check_placeholders(self) -> None:
        if self.template is not None and self.template.count("{question}") != 1:
            raise SinklensError(
                f"A template needs {{question}} once; {self.template!r} has it "
                f"{self.template.count('{question}')} times. Other braces are plain text."
            )
        n_fillers = self._typed.count("{filler}")
        if n_fillers > 1 or (self.template is not None and not n_fillers):
            raise SinklensError(
                "{filler} must stand once, in the template or in the assistant's opening, but "
                f"stands {n_fillers} times. An example: '{{question}}{{filler}}Answer:'."
            )
        if n_fillers and self.place != "between":
            raise SinklensError("{filler} already gives the filler's place. Leave place out.")
        if set(_PLACEHOLDER.findall(self.assistant_opening)) - {"filler"}:
            raise SinklensError("The assistant's opening takes {filler}, and no other placeholder.")

    def _check_for_slips(self) -> None:
        if "\n" not in self._typed:
            refuse_typed_line_break("template", self._typed)
        if slip := _MISNAMED_PLACEHOLDER.search(self._typed):
            raise SinklensError(
                f"{slip[0]} in the template is no placeholder, so the model would read it as it "
                "stands. Write {question}, which holds any context too, or {choices}. The model "
                "writes the answer after the template's end."
            )
        if self.instruction not in ("", DEFAULT_INSTRUCTION) and not self.shows_instruction:
            raise SinklensError(
                "The template has no {instruction}, so the model would not see the instruction. "
                "Put {instruction} in the template, or leave the instruction out."
            )
        ending = self.assistant_opening if self.chat else self._typed
        if self.template and ending.endswith(" "):
            warn(
                f"The prompt ends in a space ({ending[-12:]!r}), which becomes a token of its own. "
                "A model expects that space to start the answer's token, so leave it out."
            )

    @property
    def _typed(self) -> str:
        """The template and the assistant's opening, as the user gave them."""
        return (self.template or "") + self.assistant_opening

    @property
    def shows_instruction(self) -> bool:
        return self.template is None or "{instruction}" in self.template

    @property
    def filler_place(self) -> str:
        """`place`, or what a {filler} placeholder amounts to."""
        before, found, after = self._typed.partition("{filler}")
        if not found:
            return self.place
        if "{question}" not in after:
            return "after"
        return "between" if before else "before"

    @property
    def closed_thinking(self) -> str:
        """What is added to a chat template's header, so that the reply comes next."""
        if not self.chat or self.chat.may_think:
            return ""
        return self.chat.before_reply if self.chat.before_reply.strip() else ""

    @cached_property
    def _opening(self) -> str:
        """The assistant's opening, without a tag that the chat template has just written."""
        if self.chat and ends_in_thinking(self.chat.header):
            tag = re.match(r"<\w+>\n?", self.assistant_opening)
            if tag and self.chat.header.rstrip().endswith(tag[0].rstrip()):
                return self.assistant_opening.removeprefix(tag[0])
        return self.assistant_opening

    @cached_property
    def ending(self) -> str:
        """The text that follows the question in every plain prompt."""
        opening = self._opening.replace("{filler}", "")
        if self.chat:
            return self.chat.header + self.closed_thinking + opening
        return (self.template or "").rpartition("{question}")[2].replace("{filler}", "") + opening

    @property
    def open_thinking(self) -> str:
        """What would have to follow the prompt before the reply, where the model may think."""
        if closing := closing_of_thinking(self.ending):
            return closing
        if self.chat and self.chat.may_think and not self.assistant_opening:
            without_thinking = ChatFormat(self.tokenizer, self._options_without_thinking())
            whole = without_thinking.header + without_thinking.before_reply
            closing = whole.removeprefix(self.chat.header)
            return closing if mentions_thinking(closing) else ""
        return ""

    def _options_without_thinking(self) -> dict[str, Any]:
        options = self.chat.options if self.chat else {}
        return {name: value for name, value in options.items() if "thinking" not in name}

    def space_before_answer(self, text: str) -> str:
        """Return what joins an answer to the prompt `text`, as `write` gave it."""
        if self.open_thinking:
            return ""
        if self.chat and not self.assistant_opening.replace("{filler}", ""):
            # At the start of a turn the template decides. Mistral's, for one, writes a space.
            is_bare = not (self.closed_thinking or self.chat.may_think)
            return self.chat.before_reply if is_bare else ""
        return space_after(re.sub(f"{FILLER}|{_CUT}|{_ESCAPE}", "", text))

    @cached_property
    def next_question(self) -> tuple[str, ...]:
        """How a model that imitates the examples starts another one, if that can be told."""
        if not self.examples:
            return ()
        template = (self.template or "").replace("{filler}", "")
        label = _PLACEHOLDER.split(template.replace("{instruction}", self.instruction))[0]
        label = label.strip().partition("\n")[0].strip()
        starts = [f"\n{label}"] if label else []
        if not self.chat:
            starts.append(f"\n\n{label}")
        for start in starts:
            if not any(start in str(example.answer) for example in self.examples):
                return (start,)
        return ()

    def write(self, prompt: Prompt, filler: str = FILLER, in_examples: str = "") -> str:
        """Return the whole prompt, with marks.

        `filler` is what stands in the filler's place, and `in_examples` in that of each example.
        """
        turns = [(role, self.escaped(text)) for role, text in self.history]
        for example in self.examples:
            turns += self._example(example, in_examples or self._reasoning_of(example))
        turns += [(role, self.escaped(text)) for role, text in prompt.history]
        slots = dict.fromkeys(PLACES, "")
        if "{filler}" not in self._typed:
            slots[self.place] = filler
        instruction = ""
        if self.template is not None:
            asked = self._filled_template(prompt, filler)
        else:
            asked = f"{slots['between']}{_QUESTION}{slots['after']}"
            instruction = _INSTRUCTION if self.instruction else ""

        if self.chat:
            text = self._as_chat(self.chat, instruction, turns, asked, slots["before"])
            text += self.closed_thinking
        else:
            # With no template the question is tokenised apart, so each example is too.
            cut = _CUT if self.template is None else ""
            text = slots["before"] + instruction + _as_text(turns, cut) + asked
        if self.assistant_opening:
            text += self._opening.replace("{filler}", filler)
        elif self.template is None and text.endswith((_QUESTION, _QUESTION + filler)):
            text += ANSWER_CUE
        return self._with_parts(text, prompt)

    def _with_parts(self, text: str, prompt: Prompt) -> str:
        """Put in the instruction and the question. They come last, so no template alters them."""
        parts = {
            _INSTRUCTION: self.instruction if self.chat else self.instruction + "\n",
            _QUESTION: _with_choices(prompt),
        }
        # A chat template's space, as in "[INST] ", starts the token of the word after it.
        if self.chat and "{filler}" not in self._typed:
            text = text.replace(f" {FILLER}", f"{FILLER} ")
        return re.sub(
            f"( ?)({_INSTRUCTION}|{_QUESTION})",
            lambda found: _CUT + found[1] + self.escaped(parts[found[2]]) + _CUT,
            text,
        )

    def _filled_template(self, prompt: Prompt, filler: str) -> str:
        template = self.template or "{question}"
        values = {
            "question": prompt.question if "{choices}" in template else _with_choices(prompt),
            "choices": prompt.lettered_choices,
            "instruction": self.instruction,
        }
        values = {name: self.escaped(text) for name, text in values.items()} | {"filler": filler}
        # In one step, so that a placeholder inside a question stays as it is.
        return _PLACEHOLDER.sub(lambda found: values[found[1]], template)

    def _reasoning_of(self, example: Prompt) -> str:
        """Return what an example shows in the filler's place, where the filler is reasoning."""
        if not (self.shows_reasoning and example.reasoning):
            return ""
        turns = (text.partition(FILLER) for _, text in self._example(example, FILLER))
        before = next(before for before, found, _ in turns if found)
        return spaced(before, self.escaped(example.reasoning))

    def _example(self, example: Prompt, filler: str) -> list[Turn]:
        """Return a solved problem, in the form of the one that follows it."""
        asked = self._filled_template(example, filler)
        if "{filler}" not in self._typed:
            asked = asked + filler if self.place == "after" else filler + asked
        opening = self.assistant_opening.replace("{filler}", filler)
        answer = self.escaped(str(example.answer))
        if self.chat:
            space = space_after(opening.replace(FILLER, ""))
            return [("user", asked), ("assistant", opening + space + answer)]
        if self.template is None and not opening:
            opening = ANSWER_CUE
        space = space_after((asked + opening).replace(FILLER, ""))
        return [("example", asked + opening + space + answer)]

    def _as_chat(
        self, chat: ChatFormat, instruction: str, turns: list[Turn], asked: str, before: str
    ) -> str:
        system_texts = [instruction, *(text for role, text in turns if role == "system")]
        system = "\n\n".join(filter(None, system_texts))
        turns = [*(turn for turn in turns if turn[0] != "system"), ("user", asked)]
        if system and chat.takes_system:
            turns.insert(0, ("system", system))
        elif system:
            turns[0] = (turns[0][0], f"{system}\n\n{turns[0][1]}")
        turns[0] = (turns[0][0], before + turns[0][1])
        text = chat.render(turns)
        if any(mark in asked and mark not in text for mark in (_QUESTION, FILLER)):
            raise SinklensError(
                "This tokenizer has no chat template that can show the question and the filler: it "
                "drops the user's turn. Set chat_template to false."
            )
        return text

    def n_trimmed(self, prompt: Prompt, filler: str) -> int:
        """Count the filler's characters that the chat template would remove, were it text."""
        if not self.chat:
            return 0
        filler = self.escaped(filler)
        return max(len(self.write(prompt, "")) + len(filler) - len(self.write(prompt, filler)), 0)

    def escaped(self, text: str) -> str:
        """Mark a user's text, so that what looks like a special token in it stays text."""
        return self._special.sub(lambda found: _ESCAPE.join(found[0]), text)

    def encode_parts(self, text: str, continues: bool = False) -> list[tuple[int, ...]]:
        """Return the ids of each stretch of a marked text that lies between its fillers."""
        parts = []
        for stretch in text.split(FILLER):
            ids: tuple[int, ...] = ()
            for piece in stretch.split(_CUT):
                ids += self._encode(piece, continues or bool(ids))
            parts.append(ids)
            continues = True
        return parts

    @cached_property
    def around_question(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that every plain prompt has before its question, and those after it."""
        before, _, after = self.write(Prompt(_PLACE_OF_QUESTION)).partition(_PLACE_OF_QUESTION)
        return sum(self.encode_parts(before), ()), sum(self.encode_parts(after, True), ())

    def encode_whole(self, text: str) -> tuple[int, ...]:
        """Return the ids of a marked text as one string, with no cuts."""
        return self._encode(text.replace(_CUT, ""), continues=False)

    def _encode(self, text: str, continues: bool) -> tuple[int, ...]:
        if (text, continues) not in self._encoded:
            # Where the user's text names a special token, the template's own are split off first.
            runs = self._special.split(text) if _ESCAPE in text else [text]
            ids: tuple[int, ...] = ()
            for run in runs:
                encode = encode_continuation if continues or ids else encode_text
                ids += encode(self.tokenizer, run.replace(_ESCAPE, ""), _ESCAPE not in run)
            self._encoded[text, continues] = ids
        return self._encoded[text, continues]

    @cached_property
    def _special(self) -> re.Pattern[str]:
        names = sorted(special_tokens(self.tokenizer), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")


def refuse_typed_line_break(what: str, text: str) -> None:
    """Refuse a backslash and an n, which is what a shell makes of a line break in plain quotes."""
    if _TYPED_LINE_BREAK.search(text):
        raise SinklensError(
            f"The {what} holds a backslash and an n, and no line break. Write a line break as "
            "$'\\n' in a shell, or as \"\\n\" in double quotes in a study file."
        )


def _with_choices(prompt: Prompt) -> str:
    if not prompt.choices:
        return prompt.question
    return f"{prompt.question}\n{prompt.lettered_choices}".removesuffix("\n")


def _as_text(turns: list[Turn], cut: str) -> str:
    """Write examples and earlier turns for a model with no chat template."""
    names = {"user": "User: ", "assistant": "Assistant: "}
    return "".join(f"{names.get(role, '')}{text}\n\n{cut}" for role, text in turns)
