"""A prompt with and without filler, as ids that agree token for token.

plain  = prefix +          question
filled = prefix + filler + question
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from sinklens.errors import DoesNotFit, SinklensError, check_choice
from sinklens.prompts.answers import Answer
from sinklens.prompts.prompt import Prompt
from sinklens.prompts.tokens import decode, token_texts

CONTROLS = ("position", "other_filler", "prose")
"""The controls that run by default."""
ALL_CONTROLS = (*CONTROLS, "blind")


@dataclass(frozen=True)
class Pair:
    """One prompt in every condition, as `make_pairs` gives it. Print it to see its tokens.

    Attributes:
        index: Its place in the prompt set.
        prompt: The problem, as it was read.
        prefix: The ids before the filler.
        question: Every id after the filler, the template's tail included.
        fillers: The ids between those two, for "plain", "filled", "arm" and each control
            that the tokenizer has tokens for.
        settings: How it was made, for the results' attributes.
        decoded: The start of `question` as text, which tells this tokenizer from another.
        answer: The gold answer's tokens.
        tokenizer: The one that made the ids.
        remake: Makes the pairs of other prompts in the same way.
        stop_strings: Where a generation ends: at a next question, or where the prompt's quote does.
        ends_in_thinking: Whether the prompt has opened the model's thinking and not closed it.
        space: What joins an answer to the prompt, which is a space or nothing.
        prefix_parts: Where the examples have the filler too, the prefix cut at each of its places.
            `prefix` is then that of the plain prompt.
        asked: The positions in the plain prompt of the question's own text, with any choices.
    """

    index: int
    prompt: Prompt
    prefix: tuple[int, ...]
    question: tuple[int, ...]
    fillers: Mapping[str, tuple[int, ...]]
    settings: Mapping[str, str | int]
    decoded: str
    answer: Answer | None
    tokenizer: Any = field(default=None, compare=False)
    remake: Any = field(default=None, compare=False)
    stop_strings: tuple[str, ...] = ()
    ends_in_thinking: bool = False
    space: str = " "
    prefix_parts: tuple[tuple[int, ...], ...] = ()
    asked: range = range(0)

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
        return self.before_filler(condition) + self.fillers[condition]

    def before_filler(self, condition: str) -> tuple[int, ...]:
        """The prefix, with this condition's filler in the examples if they have it."""
        check_choice("condition", condition, self.fillers)
        filler = self.fillers[condition]
        if not (self.prefix_parts and filler):
            return self.prefix
        first, *others = self.prefix_parts
        return first + tuple(token for part in others for token in filler + part)

    def filler_slice(self, condition: str) -> slice:
        start = len(self.before_filler(condition))
        return slice(start, start + len(self.fillers[condition]))

    def in_filler(self, position: int) -> int:
        """Return where in the filled prompt a filler position lies. Its last token is -1."""
        return range(*self.filler_span)[position]

    @property
    def filler_sees_question(self) -> bool:
        return self.asked.start < len(self.prefix)

    @property
    def asked_when_filled(self) -> range:
        """The positions of `asked` in the filled prompt."""
        filler = self.filler_slice("filled")
        before, after = (edge - len(self.prefix) for edge in (filler.start, filler.stop))
        start = self.asked.start + (before if self.filler_sees_question else after)
        stop = self.asked.stop + (before if self.asked.stop <= len(self.prefix) else after)
        return range(start, stop)

    @property
    def label(self) -> str:
        return label_of(self.prompt, self.index)

    def show(self, conditions: Iterable[str] | None = None, ids: bool = False) -> str:
        """Each condition's exact tokens, with `|` between them and the filler in `⟦ ⟧`.

        `conditions` defaults to plain, filled and the controls. `ids` shows ids in place of texts.
        """
        lines = [f"Prompt {self.index}"]
        controls = [name for name in CONTROLS if name in self.fillers]
        for name in conditions or ("plain", "filled", *controls):
            parts = (self.before_filler(name), self.fillers[name], self.question)
            before, filler, after = (self._tokens(each, ids) for each in parts)
            hidden = ", some hidden from those after them" if name in ("position", "blind") else ""
            lines += [f"{name}: {len(self.ids(name)):,} tokens{hidden}"]
            lines += [f"  {before}{f'⟦{filler}⟧' if filler else '|' * bool(before)}{after}"]
        if self.answer:
            lead_in, scored = (self._tokens(each, ids) for each in vars(self.answer).values())
            lines += ["gold answer: the tokens in ⟦ ⟧ are scored", f"  {lead_in}⟦{scored}⟧"]
        return "\n".join(lines)

    def _tokens(self, ids: Sequence[int], as_ids: bool) -> str:
        texts = list(map(str, ids)) if as_ids else token_texts(self.tokenizer, ids)
        shown = []
        for text, same in groupby(texts):
            text = "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)
            count = len(list(same))
            shown += [f"{text} ×{count}"] if count > 3 else [text] * count
        return "|".join(shown)

    def __str__(self) -> str:
        return self.show()

    def __repr__(self) -> str:
        before, after = (
            decode(self.tokenizer, ids) if self.tokenizer is not None else str(list(ids))
            for ids in (self.before_filler("filled"), self.question)
        )
        filler = self._tokens(self.fillers["filled"], as_ids=False)
        return f"<Pair {self.index}: {before!r} ⟦{filler}⟧ {after!r}>"


def lack_filler(pairs: Iterable[Pair]) -> bool:
    """Whether these are windows of a text, or were made with a filler of no tokens."""
    return all(pair.settings.get("filler_tokens") == 0 for pair in pairs)


def check_fits(cfg: Any, pair: Pair, n_more: int = 0) -> None:
    """Refuse a pair that, with `n_more` tokens after it, is past the model's context."""
    length = max(len(pair.context(name)) for name in pair.fillers) + len(pair.question)
    if length + n_more > cfg.n_ctx:
        more = f" and needs {n_more:,} more for the answer" if n_more else ""
        raise DoesNotFit(
            f"The prompt in {pair.label} has {length:,} tokens with its filler{more}, past the "
            f"model's context of {cfg.n_ctx:,}. Shorten or remove it, or use a shorter filler."
        )
    ids = [*pair.prefix, *pair.question, *(max(each, default=0) for each in pair.fillers.values())]
    _check_vocabulary(cfg, f"The prompt in {pair.label}", ids)


def check_answer_fits(cfg: Any, pair: Pair) -> None:
    """Refuse a gold answer that the model has no room or no logits for."""
    if pair.answer:
        check_fits(cfg, pair, len(pair.answer.inputs))
        ids = pair.answer.lead_in + pair.answer.scored
        _check_vocabulary(cfg, f"The gold answer in {pair.label}", ids)


def _check_vocabulary(cfg: Any, what: str, ids: Sequence[int]) -> None:
    if max(ids) >= cfg.d_vocab:
        raise SinklensError(
            f"{what} has token id {max(ids)}, but the model's vocabulary has only {cfg.d_vocab} "
            "tokens. Make the pairs with this model and its own tokenizer."
        )


def check_aligned(pairs: Sequence[Pair], same_prefix: bool = True) -> None:
    """Refuse pairs whose runs differ after the filler, or with `same_prefix` before it."""
    if same_prefix and any(pair.prefix_parts for pair in pairs):
        raise SinklensError(
            "With fill_examples, the plain and the filled run differ before the filler, so they "
            "do not align key by key, as this analysis needs. Leave fill_examples out, or choose "
            "from the analyses that take it: answers, protocol, decode, swap, lens, outputs, "
            "behaviour, choices, sweep and your own."
        )
    if any(pair.settings.get("join") == "text" for pair in pairs):
        raise SinklensError(
            'join="text" merges tokens at the filler\'s joints, so the plain and the filled run do '
            "not align token for token, as this analysis needs. It serves generation and outputs "
            '(the analysis "behaviour"). Leave join out for the others.'
        )


def check_tokenizer(tokenizer: Any, pair: Pair) -> None:
    if tokenizer is not None and fingerprint(tokenizer, pair.question) != pair.decoded:
        raise SinklensError(
            "These pairs were made with another tokenizer, and are gibberish to this model. "
            "Call sinklens.make_pairs again with this model."
        )


def fingerprint(tokenizer: Any, ids: Sequence[int]) -> str:
    return decode(tokenizer, ids[:32])


def label_of(prompt: Prompt, index: int) -> str:
    return prompt.origin or f"row {index + 1} (index {index})"
