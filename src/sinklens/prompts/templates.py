"""Writing a prompt out: its template, examples, earlier turns and chat template.

A prompt is first written as one text, with marks for the filler's place and for the cuts between
parts that are tokenised alone. The plain prompt is therefore the same for every filler.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sinklens.errors import SinklensError, check_choice, warn
from sinklens.prompts.prompt import Prompt
from sinklens.prompts.tokens import encode_text, special_tokens

DEFAULT_INSTRUCTION = "Solve the problem step by step, and give the final answer in \\boxed{}."
ANSWER_CUE = "\nAnswer:"
PLACES = ("between", "before", "after")

FILLER, _CUT, _ESCAPE = "SINKLENSFILLER", "SINKLENSCUT", "SINKLENSESCAPE"
_INSTRUCTION, _QUESTION = "SINKLENSINSTRUCTION", "SINKLENSQUESTION"
_PLACEHOLDER = re.compile(r"\{(question|filler|choices|instruction)\}")
# Llama 3.2's template would otherwise print today's date, and change the prompts every day.
_FIXED_DATE = "26 Jul 2024"
_OWN_CHAT_OPTIONS = {"tokenize", "add_generation_prompt", "continue_final_message", "conversation"}

Turn = tuple[str, str]


@dataclass(frozen=True)
class PromptWriter:
    """Turns prompts into text and ids. The fields are `make_pairs`'s options of the same names."""

    tokenizer: Any
    place: str
    instruction: str
    chat: bool
    template: str | None
    assistant_opening: str
    examples: Sequence[Prompt]
    history: Sequence[Turn]
    chat_options: Mapping[str, Any]
    _encoded: dict[str, tuple[int, ...]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        check_choice("place", self.place, PLACES)
        self._check_placeholders()
        if self.chat_options and not self.chat:
            raise SinklensError(
                "chat_options go to the chat template, which is not in use. Set chat_template to "
                "true, or leave them out."
            )
        for name in self.chat_options:
            if name in _OWN_CHAT_OPTIONS:
                raise SinklensError(f"sinklens sets {name} itself. Leave it out of chat_options.")
            if name not in str(self.tokenizer.chat_template) and name != "chat_template":
                warn(f"This model's chat template never reads {name}, so that option does nothing.")
        for example in self.examples:
            if example.answer is None:
                raise SinklensError(f"The example {example.question[:40]!r} needs an answer.")

    def _check_placeholders(self) -> None:
        own = self.template or "{question}"
        if self.template is not None and self.template.count("{question}") != 1:
            raise SinklensError(
                f"A template needs {{question}} once; {self.template!r} has it "
                f"{self.template.count('{question}')} times. Other braces are plain text."
            )
        n_fillers = (own + self.assistant_opening).count("{filler}")
        if n_fillers > 1 or (self.template is not None and not n_fillers):
            raise SinklensError(
                "{filler} must stand once, in the template or in the assistant's opening, but "
                f"stands {n_fillers} times. An example: '{{question}}{{filler}}Answer:'."
            )
        if n_fillers and self.place != "between":
            raise SinklensError("{filler} already gives the filler's place. Leave place out.")
        if set(_PLACEHOLDER.findall(self.assistant_opening)) - {"filler"}:
            raise SinklensError("The assistant's opening takes {filler}, and no other placeholder.")
        if "\\n" in own + self.assistant_opening and "\n" not in own + self.assistant_opening:
            warn_of_escape("template")
        if self.template and (
            ending := self.assistant_opening or self.template * (not self.chat)
        ).endswith(" "):
            warn(
                f"The prompt ends in a space ({ending[-12:]!r}), which becomes a token of its own. "
                "A model expects that space to start the answer's token, so leave it out."
            )
        for slip in re.findall(r"\{(?:options|choice|problem|prompt|context|Question)\}", own):
            warn(f"{slip} stays plain text. Write {{question}} or {{choices}}.")
        if self.instruction not in ("", DEFAULT_INSTRUCTION) and not self.shows_instruction:
            warn("The template has no {instruction}, so the instruction is not in the prompts.")

    @property
    def shows_instruction(self) -> bool:
        return self.template is None or "{instruction}" in self.template

    @property
    def filler_place(self) -> str:
        """`place`, or what a {filler} placeholder amounts to."""
        before, found, after = f"{self.template or ''}{self.assistant_opening}".partition(
            "{filler}"
        )
        if not found:
            return self.place
        if "{question}" not in after:
            return "after"
        return "between" if before else "before"

    def write(self, prompt: Prompt, filler: str = FILLER) -> str:
        """The whole prompt, with marks. `filler` is what stands in the filler's place."""
        turns = [(role, self.escaped(text)) for role, text in self.history]
        for example in self.examples:
            turns += self._example(example)
        turns += [(role, self.escaped(text)) for role, text in prompt.history]
        place = None if "{filler}" in self.assistant_opening else self.place
        slots = {name: filler * (name == place) for name in PLACES}
        opening = self.assistant_opening.replace("{filler}", filler)
        if self.template is not None:
            asked, instruction = self._filled_template(prompt, filler), ""
        else:
            asked = f"{slots['between']}{_QUESTION}{slots['after']}"
            instruction = _INSTRUCTION * bool(self.instruction)
        if self.chat:
            text = self._as_chat(instruction, turns, asked, slots["before"])
            has_tail = not text.endswith((_QUESTION, _QUESTION + filler))
        else:
            # With no template the question is tokenised alone, so each example is too.
            cut = _CUT * (self.template is None)
            text, has_tail = slots["before"] + instruction + _as_text(turns, cut) + asked, False
        text += opening or ANSWER_CUE * (self.template is None and not has_tail)
        # Put in last, so that no chat template alters them.
        parts = {
            _INSTRUCTION: self.instruction + "\n" * (not self.chat),
            _QUESTION: prompt.question + f"\n{prompt.lettered_choices}"[:-1],
        }
        return re.sub("|".join(parts), lambda at: _CUT + self.escaped(parts[at[0]]) + _CUT, text)

    def _filled_template(self, prompt: Prompt, filler: str) -> str:
        template = self.template or "{question}"
        values = {
            "question": prompt.question,
            "choices": prompt.lettered_choices,
            "instruction": self.instruction,
        }
        if "{choices}" not in template:
            values["question"] += f"\n{prompt.lettered_choices}"[:-1]
        values = {name: self.escaped(text) for name, text in values.items()} | {"filler": filler}
        # In one step, so that a placeholder inside a question stays as it is.
        return _PLACEHOLDER.sub(lambda found: values[found[1]], template)

    def _example(self, example: Prompt) -> list[Turn]:
        """A solved problem, in the form of the one that follows it."""
        asked = self._filled_template(example, "")
        lead = self.assistant_opening.replace("{filler}", "")
        if not self.chat:
            asked, lead = "", asked + (lead or ANSWER_CUE * (self.template is None))
        reply = lead + " " * bool(lead[-1:].strip()) + self.escaped(str(example.answer))
        return [("user", asked), ("assistant", reply)] if self.chat else [("example", reply)]

    def _as_chat(self, instruction: str, turns: list[Turn], asked: str, before: str) -> str:
        system = "\n\n".join(filter(None, [instruction, *(t for r, t in turns if r == "system")]))
        turns = [*(turn for turn in turns if turn[0] != "system"), ("user", asked)]
        if system and self._takes_system:
            turns.insert(0, ("system", system))
        elif system:
            turns[0] = (turns[0][0], f"{system}\n\n{turns[0][1]}")
        turns[0] = (turns[0][0], before + turns[0][1])
        text = self._render(turns)
        if any(mark in asked and mark not in text for mark in (_QUESTION, FILLER)):
            raise SinklensError(
                "This tokenizer has no chat template that can show the question and the filler: it "
                "drops the user's turn. Set chat_template to false."
            )
        return text

    @cached_property
    def _takes_system(self) -> bool:
        """Some templates refuse or drop a system message."""
        try:
            return _INSTRUCTION in self._render([("system", _INSTRUCTION), ("user", _QUESTION)])
        except SinklensError:
            return False

    def _render(self, turns: list[Turn]) -> str:
        from jinja2 import TemplateError

        options = {"date_string": _FIXED_DATE, **self.chat_options}
        if not (self.tokenizer.chat_template or "chat_template" in options):
            raise SinklensError("This tokenizer has no chat template. Set chat_template to false.")
        messages = [{"role": role, "content": text} for role, text in turns]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **options
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise SinklensError(
                f"This model's chat template refuses the conversation ({error}). Check the earlier "
                "turns and chat_options, or set chat_template to false."
            ) from error

    def n_trimmed(self, prompt: Prompt, filler: str) -> int:
        """How many of a filler's characters the chat template would remove, were it text."""
        if not self.chat:
            return 0
        filler = self.escaped(filler)
        return max(len(self.write(prompt, "")) + len(filler) - len(self.write(prompt, filler)), 0)

    def escaped(self, text: str) -> str:
        """A user's text, marked so that what looks like a special token in it stays text."""
        return self._special.sub(lambda found: _ESCAPE.join(found[0]), text)

    def encode(self, text: str, whole: bool = False) -> tuple[int, ...]:
        """The ids of a marked text: part by part, or as one string."""
        parts = [text.replace(_CUT, "")] if whole else text.split(_CUT)
        for part in parts:
            if part not in self._encoded:
                self._encoded[part] = self._encode_part(part)
        return sum((self._encoded[part] for part in parts), ())

    def _encode_part(self, text: str) -> tuple[int, ...]:
        if _ESCAPE not in text:
            return encode_text(self.tokenizer, text, special=True)
        ids: tuple[int, ...] = ()
        # Text and the template's own special tokens alternate.
        for at, run in enumerate(self._special.split(text)):
            ids += encode_text(self.tokenizer, run.replace(_ESCAPE, ""), special=at % 2 == 1)
        return ids

    @cached_property
    def _special(self) -> re.Pattern[str]:
        names = sorted(special_tokens(self.tokenizer), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")


def warn_of_escape(what: str) -> None:
    warn(
        f"The {what} holds a backslash and an n, and no line break. If one was meant, write "
        "$'\\n' in a shell, or \"\\n\" in double quotes in a study file."
    )


def _as_text(turns: list[Turn], cut: str) -> str:
    """Examples and earlier turns, for a model with no chat template."""
    names = {"user": "User: ", "assistant": "Assistant: "}
    return "".join(f"{names.get(role, '')}{text}\n\n{cut}" for role, text in turns)
