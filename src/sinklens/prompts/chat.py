"""A tokenizer's chat template: how it writes a conversation, and where the reply starts.

Some models write their thinking, or the name of a channel, before they reply. The token after
such a prompt is then no answer, so by default the prompt goes on to the start of the reply.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from sinklens.errors import SinklensError, warn

Turn = tuple[str, str]

# A template that prints today's date would give other prompts every day.
_FIXED_DATE = datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_RESERVED_OPTIONS = {"tokenize", "add_generation_prompt", "continue_final_message", "conversation"}
_SYSTEM, _QUESTION, _REPLY = "SINKLENSSYSTEM", "SINKLENSQUESTION", "SINKLENSREPLY"
_THOUGHT = "SINKLENSTHOUGHT"
_THINKING_TAG = re.compile(
    r"[<\[](?P<closes>/?)(?:\w+:)?(?:think|thinking|thought|reasoning)[>\]]"
    r"|<\|channel\|>(?:analysis|(?P<final>final))<\|message\|>",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ChatFormat:
    """A chat template, with the user's `chat_options` and their opening of the reply."""

    tokenizer: Any
    options: Mapping[str, Any]
    opening: str = ""

    def __post_init__(self) -> None:
        if not (self.options.get("chat_template") or self.tokenizer.chat_template):
            raise SinklensError("This tokenizer has no chat template. Set chat_template to false.")
        for name in self.options:
            if name in _RESERVED_OPTIONS:
                raise SinklensError(f"sinklens sets {name} itself. Leave it out of chat_options.")
            if name not in self._source and name not in ("chat_template", "enable_thinking"):
                warn(f"This model's chat template never reads {name}, so that option does nothing.")

    @cached_property
    def _source(self) -> str:
        """The template's text, with the fixed date wherever it asks for today's."""
        source = self.tokenizer.get_chat_template(self.options.get("chat_template"))
        # transformers lets no function be passed to a template, so the calls are replaced.
        return _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call["format"])), source)

    @property
    def may_think(self) -> bool:
        """Whether the user asked for the model's thinking, or writes its tags in the opening."""
        is_asked_for = self.options.get("enable_thinking") or self.options.get("thinking")
        return bool(is_asked_for) or mentions_thinking(self.opening)

    def render(self, turns: Sequence[Turn], asks_for_reply: bool = True) -> str:
        """Write the conversation, and if it `asks_for_reply`, the header of the model's turn."""
        from jinja2 import TemplateError

        options = {
            "date_string": _FIXED_DATE.strftime("%d %b %Y"),
            "enable_thinking": self.may_think,
            **self.options,
            "chat_template": self._source,
        }
        messages = [{"role": role, "content": text} for role, text in turns]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=asks_for_reply, **options
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise SinklensError(
                f"This model's chat template refuses the conversation ({error}). Check the earlier "
                "turns and chat_options, or set chat_template to false."
            ) from error

    @cached_property
    def takes_system(self) -> bool:
        """Whether a system message is shown. Some templates refuse or drop one."""
        try:
            return _SYSTEM in self.render([("system", _SYSTEM), ("user", _QUESTION)])
        except SinklensError:
            return False

    @cached_property
    def header(self) -> str:
        """What the template writes after the user's text, to ask for a reply."""
        return self.render([("user", _QUESTION)]).rpartition(_QUESTION)[2]

    @cached_property
    def before_reply(self) -> str:
        """What stands between the header and a reply without thinking. For most it is nothing."""
        answered = self._answered(_REPLY)
        if answered.startswith(self.header) and not ends_in_thinking(answered):
            between = answered.removeprefix(self.header)
            if between.strip() or not self._drops_thinking:
                return between
        if ends_in_thinking(self.header):
            return self._closing_of_header()
        # A template that cuts the thinking out of earlier replies serves a model that writes it.
        if self._drops_thinking and not mentions_thinking(self.header):
            return "<think>\n\n</think>\n\n"
        return ""

    @property
    def opening_with_reasoning(self) -> str:
        """The start of a reply that reasons and then answers. A model that thinks has its tags."""
        closed = self.header + self.before_reply
        if "<|channel|>" in closed:
            tag = "<|channel|>analysis<|message|>"
        elif found := _THINKING_TAG.search(closed):
            tag = found[0].replace("/", "") + "\n"
        else:
            return "{filler}\nAnswer:"
        return f"{tag}{{filler}}{closing_of_thinking(tag)}Answer:"

    def _closing_of_header(self) -> str:
        closing = closing_of_thinking(self.header)
        if closing.strip() not in self._source:
            raise SinklensError(
                f"This model's chat template opens its thinking ({self.header[-24:]!r}) and never "
                "closes it, so there is no telling where the reply starts. Close it in "
                f"assistant_opening, such as {closing!r}, or let the model think with the chat "
                "option enable_thinking=true."
            )
        return closing

    @cached_property
    def _drops_thinking(self) -> bool:
        answered = self._answered(f"<think>{_THOUGHT}</think>{_REPLY}")
        return "</think>" in self._source and _THOUGHT not in answered

    def _answered(self, reply: str) -> str:
        """Return what the template writes between the user's text and the mark in this reply."""
        try:
            text = self.render([("user", _QUESTION), ("assistant", reply)], asks_for_reply=False)
        except SinklensError:
            return ""
        between, found, _ = text.rpartition(_QUESTION)[2].partition(_REPLY)
        return between if found else ""


def mentions_thinking(text: str) -> bool:
    """Return whether the text opens or closes a model's thinking, or names a channel."""
    return bool(_THINKING_TAG.search(text)) or "<|channel|>" in text


def ends_in_thinking(text: str) -> bool:
    """Return whether the text has opened the model's thinking, and not closed it."""
    return bool(closing_of_thinking(text))


def closing_of_thinking(text: str) -> str:
    """Return what ends the thinking that this text leaves open, or nothing if it leaves none."""
    tags = list(_THINKING_TAG.finditer(text))
    if not tags or tags[-1]["closes"] or tags[-1]["final"]:
        return ""
    opening = tags[-1][0]
    if opening.startswith("<|channel|>"):
        return "<|end|><|start|>assistant<|channel|>final<|message|>"
    return f"\n{opening[0]}/{opening[1:]}\n\n"
