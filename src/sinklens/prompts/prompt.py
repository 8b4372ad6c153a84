"""One problem, as it was written."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from string import ascii_uppercase as LETTERS
from typing import Any

from sinklens.errors import SinklensError, check_choice

ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class Prompt:
    """A question, with what is needed to ask it and to grade it.

    Args:
        question: The text to ask.
        answer: The gold answer. For multiple choice it is the right choice's letter, and either
            it or `correct` is enough.
        origin: Where it was read, such as "row 7 of questions.csv", for error messages.
        choices: The choices' texts, without their letters.
        correct: The right choice's place among them, from 0.
        other_answers: Further answers that are also right.
        history: The turns of a conversation before the question, as (role, text).
        intermediates: The values on the way to the answer, by name, such as {"sum": "7"}.
        group: A label that matched problems share. A probe is never fitted on one of them and
            tested on another.
        source: The set that it comes from, such as "questions.csv", which results then name.
        reasoning: The steps that lead to the answer. By default, those before the `####` of a
            worked answer such as GSM8K's, without its calculator notes.
    """

    question: str
    answer: str | None = None
    origin: str | None = field(default=None, compare=False)
    choices: Sequence[str] = ()
    correct: int | None = None
    other_answers: Sequence[str] = ()
    history: Sequence[Any] = ()
    intermediates: Mapping[str, str] = field(default_factory=dict, hash=False)
    group: str | None = None
    source: str = field(default="", compare=False, repr=False)
    reasoning: str | None = None

    def __post_init__(self) -> None:
        for name in ("choices", "other_answers"):
            if isinstance(texts := getattr(self, name), str):
                raise SinklensError(f"{name} takes a list of texts, not the one text {texts!r}.")
            object.__setattr__(self, name, tuple(map(str, () if texts is None else texts)))
        # A blank answer is none, as in a file, and further answers need a first one.
        answers = [str(text) for text in (self.answer, *self.other_answers) if text is not None]
        answers = [answer for answer in answers if answer.strip()]
        if self.choices and self.other_answers:
            raise SinklensError(f"{self._name} has choices, so one answer is right. Give only it.")
        object.__setattr__(self, "answer", answers[0] if answers else None)
        object.__setattr__(self, "other_answers", tuple(answers[1:]))
        object.__setattr__(self, "reasoning", self._reasoning_as_text())
        object.__setattr__(self, "history", as_turns(self.history))
        object.__setattr__(self, "intermediates", self._intermediates_as_text())
        # A blank group is none, and so is NaN, or all prompts that lack one would be matched.
        has_group = self.group is not None and self.group == self.group
        object.__setattr__(self, "group", (str(self.group).strip() or None) if has_group else None)
        if len(self.choices) == 1 or len(self.choices) > len(LETTERS):
            raise SinklensError(f"{self._name} has {len(self.choices)} choices. Give from 2 to 26.")
        if self.correct is not None or (self.choices and self.answer is not None):
            correct = self._right_choice()
            object.__setattr__(self, "correct", correct)
            object.__setattr__(self, "answer", LETTERS[correct])

    @property
    def _name(self) -> str:
        return f"The prompt in {self.origin}" if self.origin else f"{self.question[:40]!r}"

    def _reasoning_as_text(self) -> str | None:
        """A list has a step on each line. A blank or NaN is none, as in a file."""
        given: Any = self.reasoning
        if isinstance(given, list | tuple):
            given = "\n".join(map(str, given))
        if given is not None and given == given and str(given).strip():
            return str(given).strip()
        working, mark, result = (self.answer or "").rpartition("####")
        # In a solution with a box, `####` is a heading.
        if not mark or "\\boxed" in result:
            return None
        return re.sub(r"<<.*?>>", "", working).strip() or None

    def _intermediates_as_text(self) -> dict[str, str]:
        """A blank value is none, as in a file."""
        given = {} if self.intermediates is None else self.intermediates
        if not isinstance(given, Mapping) or any(
            isinstance(value, Mapping | list | tuple | set) for value in given.values()
        ):
            raise SinklensError(
                f"{self._name} has the intermediates {given!r}. Give one value for each name, as "
                'in {"sum": "7"}.'
            )
        # NaN, which pandas puts in an empty cell, is the one value that differs from itself.
        known = {
            name: value for name, value in given.items() if value is not None and value == value
        }
        texts = {str(name): str(value).strip() for name, value in known.items()}
        return {name: text for name, text in texts.items() if text}

    def _right_choice(self) -> int:
        letters, answer = list(LETTERS[: len(self.choices)]), str(self.answer).strip()
        places = [at for at, letter in enumerate(letters) if answer == letter]
        places += [at for at, text in enumerate(self.choices) if answer == text.strip()]
        if self.correct is None and places:
            return places[0]
        allowed = range(len(letters)) if self.answer is None else places
        if isinstance(self.correct, Integral) and self.correct in allowed:
            return int(self.correct)
        raise SinklensError(
            f"{self._name} has {len(letters)} choices, correct={self.correct!r} and "
            f"answer={self.answer!r}, which do not name one of them. Give the right choice's "
            "place, from 0, as correct, or its letter or text as answer."
        )

    @property
    def lettered_choices(self) -> str:
        """A line per choice, such as "A. iron"."""
        return "".join(f"{LETTERS[at]}. {text}\n" for at, text in enumerate(self.choices))

    def as_record(self) -> dict[str, Any]:
        """As JSON values, which `read_prompts` reads back. Parts that it lacks are left out."""
        record: dict[str, Any] = {"question": self.question, "answer": self.answer}
        if self.choices:
            record |= {"choices": list(self.choices), "correct": self.correct}
        if self.other_answers:
            record["other_answers"] = list(self.other_answers)
        if self.history:
            record["history"] = [{"role": role, "content": text} for role, text in self.history]
        if self.intermediates:
            record["intermediates"] = dict(self.intermediates)
        if self.group is not None:
            record["group"] = self.group
        if self.reasoning is not None:
            record["reasoning"] = self.reasoning
        return record


def as_turns(turns: Iterable[Any] | None) -> tuple[tuple[str, str], ...]:
    """(role, text) pairs, from such pairs or from chat messages with `role` and `content`."""
    checked = []
    for turn in turns or ():
        parts: Any = (turn.get("role"), turn.get("content")) if isinstance(turn, dict) else turn
        has_two_parts = isinstance(parts, tuple | list) and len(parts) == 2
        if not has_two_parts or not all(isinstance(part, str) for part in parts):
            raise SinklensError(f'Write a turn as ("user", "Some text"); got {turn!r}.')
        check_choice("role", parts[0], ROLES)
        checked.append((parts[0], parts[1]))
    return tuple(checked)


def as_json_lines(prompts: Iterable[Prompt]) -> str:
    """In ASCII, so that no terminal's encoding and no Unicode line separator can alter a line."""
    return "".join(json.dumps(prompt.as_record()) + "\n" for prompt in prompts)
