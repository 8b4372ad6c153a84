"""Making pairs: from prompts, a filler and a template to each condition's ids."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from sinklens.errors import DoesNotFit, SinklensError, check_choice, warn
from sinklens.prompts.answers import BARE, BOXED, Answer, encode_answer, wording_of
from sinklens.prompts.chat import ChatFormat, ends_in_thinking
from sinklens.prompts.continuation import added_text, closing_marks
from sinklens.prompts.fillers import Filler, UnknownFiller, other_than
from sinklens.prompts.grading.outcomes import final_result
from sinklens.prompts.pairs import Pair, check_fits, fingerprint, label_of
from sinklens.prompts.prompt import Prompt, as_turns
from sinklens.prompts.reading.prompts import read_prompts
from sinklens.prompts.reasoning import reasoning_ids
from sinklens.prompts.templates import (
    ANSWER_CUE,
    DEFAULT_INSTRUCTION,
    FILLER,
    PromptWriter,
    refuse_typed_line_break,
)
from sinklens.prompts.tokens import bos_of, n_shared, special_tokens, tokenizer_of

JOINS = ("ids", "text")
MAX_PROMPT_CHARACTERS = 1_000_000

Ids = tuple[int, ...]
_NOTHING_FOLLOWS = (
    "No token follows the filler, so none can show its effect. End the template "
    "or the assistant's opening with some text, as in '{question}{filler}Answer:'."
)


def make_pairs(
    model: Any,
    prompts: Iterable[Prompt | str] | str | None = None,
    filler: Filler | None = None,
    *,
    place: str = "between",
    instruction: str | None = DEFAULT_INSTRUCTION,
    chat_template: bool | None = None,
    other_filler: Filler | None = None,
    template: str | None = None,
    bos: bool = True,
    examples: Iterable[Prompt] = (),
    history: Iterable[Any] = (),
    chat_options: Mapping[str, Any] | None = None,
    assistant_opening: str | None = None,
    join: str = "ids",
    fill_examples: bool = False,
) -> list[Pair]:
    """Pair each prompt with its filled version and the controls. No weights are read.

    Args:
        model: What `load_model` gives. Its tokenizer is used.
        prompts: Texts or `Prompt`s. By default, the embedded problems.
        filler: By default, 55 tokens of " /".
        place: "between" instruction and question, "before" both, or "after" the question.
        instruction: What the model is told before the question.
        chat_template: Whether to use the tokenizer's. By default it is used if there is one and
            `template` is not given. With `template`, that text becomes the user's turn.
        other_filler: The filler of that control: " ." unless that is the filler.
        template: The whole prompt, with `{question}` and `{filler}` once each, and if wanted
            `{choices}` and `{instruction}`. Other braces are plain text.
        bos: False leaves the BOS token out.
        examples: Solved prompts to show first, for few-shot prompting. A prompt that is among
            them is left out, and the others keep their `index`.
        history: Turns before every question, as (role, text) or as chat messages.
        chat_options: Variables for the chat template, such as {"enable_thinking": True}, without
            which a model that thinks first has its thinking closed.
        assistant_opening: The start of the model's reply, which may hold the `{filler}`.
        join: "ids" splices the filler in as tokens. "text" joins strings and then tokenises, which
            merges tokens at the joints, so only generation and outputs take such pairs.
        fill_examples: Whether each example has the filler too, wherever the question has it. The
            plain prompt has none. The runs then differ before the question, so the analyses that
            compare them key by key, such as attention, do not take these pairs.
    """
    check_choice("join", join, JOINS)
    tokenizer, filler = tokenizer_of(model), _checked(Filler() if filler is None else filler)
    examples = _as_prompts(examples, "example") if examples else []
    is_reasoning = filler.kind == "reasoning"
    if is_reasoning:
        if join != "ids" or place == "before":
            raise SinklensError("Reasoning follows the question, as ids. Leave join and place out.")
        # The answer comes bare after the reasoning, and the examples show theirs in every run.
        examples = [replace(shown, answer=_bare(shown.answer)) for shown in examples]
        instruction = "" if instruction == DEFAULT_INSTRUCTION else instruction
        fill_examples = False
        if "{filler}" not in (template or "") + (assistant_opening or ""):
            chat = _chat_format(tokenizer, chat_template, template, chat_options or {}, None)
            opening = chat.opening_with_reasoning if chat else "{filler}" + ANSWER_CUE
            if assistant_opening:
                opening = "{filler}\n" + assistant_opening.lstrip()
            place, assistant_opening = "between", opening
    writer = PromptWriter(
        tokenizer,
        place,
        instruction or "",
        _chat_format(tokenizer, chat_template, template, chat_options or {}, assistant_opening),
        template,
        assistant_opening or "",
        examples,
        as_turns(history),
        fill_examples,
        shows_reasoning=is_reasoning,
    )
    given = _as_prompts(read_prompts() if prompts is None else prompts, "prompt")
    asked = unseen_prompts(given, writer.examples)
    control_filler = _checked(other_filler or other_than(filler, tokenizer))
    if fill_examples and "question" in (filler.kind, control_filler.kind):
        raise SinklensError(
            "A filler that repeats the question cannot go in the examples. Choose another kind, "
            "or leave fill_examples out."
        )
    fillers = _fillers(tokenizer, list(asked.values()), filler, control_filler)
    _check_filler(writer, given[0], filler, fillers[0]["filled"], join)
    settings = _settings(writer, bos, join, filler, control_filler, fillers)
    sources = dict.fromkeys(prompt.source or "the given prompts" for prompt in given)
    settings["prompt_set"] = "; ".join(sources)
    if len(asked) < len(given):
        settings["left_out"] = f"{len(given) - len(asked)} prompts that are also examples"
    remake = partial(
        make_pairs,
        # Not the model itself, whose weights the pairs would then keep alive.
        SimpleNamespace(cfg=model.cfg, tokenizer=tokenizer),
        filler=filler,
        place=place,
        instruction=instruction,
        chat_template=chat_template,
        other_filler=control_filler,
        template=template,
        bos=bos,
        examples=writer.examples,
        history=writer.history,
        chat_options=chat_options,
        assistant_opening=assistant_opening,
        join=join,
        fill_examples=fill_examples,
    )

    pairs: list[Pair] = []
    for (index, prompt), middles in zip(asked.items(), fillers, strict=True):
        text = writer.write(prompt)
        if join == "text":
            prefix, middles, question = _join_text(writer, prompt, middles, filler)
        else:
            prefix, question = writer.encode_parts(text)
        if is_reasoning and filler.n_tokens is None:
            own = reasoning_ids(tokenizer, prefix, _reasoning_of(prompt, index))
            middles = _with_controls(tokenizer, own, control_filler, prompt.question)
        if not question:
            raise DoesNotFit(_NOTHING_FOLLOWS)
        prefix = _with_bos(model, prefix, bos, written=not text.startswith(FILLER), first=not pairs)
        prefix_parts = _prefix_parts(model, writer, prompt, bos) if join == "ids" else ()
        gap = middles["filled"][: max(len(middles["filled"]) - len(middles["plain"]), 0)]
        space = writer.space_before_answer(text)
        pair = Pair(
            index=index,
            prompt=prompt,
            prefix=prefix,
            question=question,
            fillers={"arm": middles["plain"], "position": gap + middles["plain"], **middles},
            settings=settings,
            decoded=fingerprint(tokenizer, question),
            answer=_answer(writer, prompt, space),
            tokenizer=tokenizer,
            remake=remake,
            stop_strings=writer.next_question + closing_marks(writer.ending),
            ends_in_thinking=ends_in_thinking(writer.ending),
            space=space,
            prefix_parts=prefix_parts,
            asked=_asked(model, writer, prefix + middles["plain"] + question, bos),
        )
        check_fits(model.cfg, pair)
        pairs.append(pair)
    _warn_of_unknown_answers(pairs)
    return pairs


def _bare(answer: str | None) -> str | None:
    return answer and final_result(answer)


def _reasoning_of(prompt: Prompt, index: int) -> str:
    if not prompt.reasoning:
        raise SinklensError(
            f"The prompt in {label_of(prompt, index)} has no reasoning to use as its filler. Give "
            "it some, as in a column named reasoning, or let the model write its own with "
            "measure_reasoning or `sinklens run reasoning`."
        )
    return prompt.reasoning


def _prefix_parts(model: Any, writer: PromptWriter, prompt: Prompt, bos: bool) -> tuple[Ids, ...]:
    """Return the prefix cut at each example's filler, or nothing if the examples have none."""
    if not writer.fill_examples:
        return ()
    text = writer.write(prompt, in_examples=FILLER)
    first, *others, _ = writer.encode_parts(text)
    first = _with_bos(model, first, bos, written=not text.startswith(FILLER), first=False)
    return first, *others


def _asked(model: Any, writer: PromptWriter, plain_ids: Ids, bos: bool) -> range:
    """Return the positions in a plain prompt of the tokens that hold some of the question."""
    before, after = writer.around_question
    start = n_shared([plain_ids, _with_bos(model, before, bos, written=True, first=False)])
    stop = len(plain_ids) - n_shared([plain_ids[start:][::-1], after[::-1]])
    return range(start, stop)


def unseen_prompts(prompts: Sequence[Prompt], examples: Sequence[Prompt]) -> dict[int, Prompt]:
    """Return, by index, the prompts whose answers the examples do not give away."""

    def problem(prompt: Prompt) -> tuple[object, ...]:
        return tuple(prompt.question.split()), frozenset(prompt.choices), tuple(prompt.history)

    solved = set(map(problem, examples))
    unseen = {at: prompt for at, prompt in enumerate(prompts) if problem(prompt) not in solved}
    if not unseen:
        raise SinklensError(
            "Every prompt is also an example, so the model would be shown each answer. Take fewer "
            "examples, or take them from another file."
        )
    if seen := [at for at in range(len(prompts)) if at not in unseen]:
        warn(
            f"{len(seen)} of the prompts are left out: they are also examples, which give their "
            f"answers away. The first is in {label_of(prompts[seen[0]], seen[0])}."
        )
    return unseen


def _chat_format(
    tokenizer: Any,
    wanted: bool | None,
    template: str | None,
    options: Mapping[str, Any],
    opening: str | None,
) -> ChatFormat | None:
    if wanted is None:
        wanted = template is None and bool(tokenizer.chat_template)
    if wanted:
        return ChatFormat(tokenizer, options, opening or "")
    if options:
        raise SinklensError(
            "chat_options go to the chat template, which is not in use. Set chat_template to "
            "true, or leave them out."
        )
    return None


def stand_in(tokenizer: Any, filler: Filler, length: int, question: str = "") -> Ids:
    """The ids of a filler that takes the place of another, `length` tokens long."""
    if _checked(filler).n_tokens not in (None, length):
        raise SinklensError(
            f"A donor or control filler must have the filler's length, {length} tokens, but this "
            f"one has {filler.n_tokens}. Leave its n_tokens out."
        )
    return filler.ids(tokenizer, length, question)


def _fillers(
    tokenizer: Any, prompts: list[Prompt], filler: Filler, other: Filler
) -> list[dict[str, Ids]]:
    """Each prompt's filler in each condition. Only a repeated question differs by prompt."""

    def of(question: str) -> dict[str, Ids]:
        # Reasoning is put in later, as its first token depends on the text before it.
        filled = () if filler.kind == "reasoning" else filler.ids(tokenizer, question=question)
        return _with_controls(tokenizer, filled, other, question, filler.kind == "prose")

    if "question" in (filler.kind, other.kind):
        return [of(prompt.question) for prompt in prompts]
    return [of("")] * len(prompts)


def _with_controls(
    tokenizer: Any, filled: Ids, other: Filler, question: str, is_prose: bool = False
) -> dict[str, Ids]:
    """Return a filler with its controls, which are as long."""
    length = len(filled)
    # Where the filler is the prose itself, the control goes on from where it ends.
    skipped = length if is_prose else 0
    fillers = {"plain": (), "filled": filled}
    # A control that the tokenizer cannot spell is left out, which is said where it is used.
    with suppress(UnknownFiller):
        fillers["other_filler"] = stand_in(tokenizer, other, length, question)
    with suppress(UnknownFiller):
        fillers["prose"] = Filler(kind="prose").ids(tokenizer, skipped + length)[skipped:]
    return fillers


def _join_text(
    writer: PromptWriter, prompt: Prompt, fillers: dict[str, Ids], filler: Filler
) -> tuple[Ids, dict[str, Ids], Ids]:
    """Each condition tokenised as one string, then cut into what all share and what they do not."""
    runs = {}
    for name, ids in fillers.items():
        text = added_text(writer.tokenizer, ids)
        is_ids = name == "filled" and isinstance(filler.text, tuple)
        text = text if is_ids else writer.escaped(text)
        written = writer.write(prompt, text, text if writer.fill_examples else "")
        runs[name] = writer.encode_whole(written)
    n_before = n_shared(ids[:-1] for ids in runs.values())
    n_after = n_shared(ids[n_before:][::-1] for ids in runs.values())
    if not n_after:
        raise SinklensError(_NOTHING_FOLLOWS)
    middles = {name: ids[n_before:-n_after] for name, ids in runs.items()}
    return runs["plain"][:n_before], middles, runs["plain"][-n_after:]


def _with_bos(model: Any, prefix: Ids, wanted: bool, written: bool, first: bool) -> Ids:
    """The prefix with one BOS or none, whether or not a template has `written` its own."""
    bos = bos_of(model)
    if bos is None:
        return prefix
    rest = prefix[1:] if written and prefix[:1] == (bos,) else prefix
    if first and not wanted and rest is not prefix and bos in rest:
        warn(
            "This model's BOS also opens each turn of its chat template, so without it the first "
            "turn has no opening."
        )
    return (bos, *rest) if wanted else rest


def _answer(writer: PromptWriter, prompt: Prompt, space: str) -> Answer | None:
    """Word the gold answer as the examples do. With none, all but a cued letter is boxed."""
    if not (result := final_result(prompt.answer or "")):
        return None
    if writer.shows_reasoning:
        wording = BARE
    elif writer.examples:
        wording = wording_of(str(writer.examples[-1].answer))
    elif prompt.choices and (writer.template is not None or writer.assistant_opening):
        wording = BARE
    else:
        wording = BOXED
    encode = partial(encode_answer, writer.tokenizer, result, space)
    # A tokenizer with no words for the box, as a toy model's, can only be meant to answer bare.
    return encode(wording, writer.open_thinking) or encode(BARE, writer.open_thinking)


def _warn_of_unknown_answers(pairs: Sequence[Pair]) -> None:
    unknown = [pair for pair in pairs if not pair.answer and final_result(pair.prompt.answer or "")]
    if unknown:
        warn(
            f"This tokenizer has no tokens for the gold answer of {len(unknown)} of the prompts, "
            f"so those answers get no score. The first is in {unknown[0].label}."
        )


def _settings(
    writer: PromptWriter,
    bos: bool,
    join: str,
    filler: Filler,
    other_filler: Filler,
    fillers: list[dict[str, Ids]],
) -> dict[str, str | int]:
    length: int | str = len(fillers[0]["filled"])
    if filler.kind == "question" and filler.n_tokens is None:
        length = "as many as the question has"
    if filler.kind == "reasoning":
        length = "as many as the reasoning has"
    options = writer.chat.options if writer.chat else {}
    chosen = {
        "filler_repeats": filler.repeats(writer.tokenizer, len(fillers[0]["filled"])),
        "unused_chat_template": not writer.chat and writer.tokenizer.chat_template and "yes",
        "template": writer.template,
        "assistant_opening": writer.assistant_opening,
        "bos": not bos and "no",
        "join": join != "ids" and join,
        "examples": len(writer.examples),
        "fill_examples": writer.fill_examples and "yes",
        "earlier_turns": len(writer.history),
        "chat_options": options and json.dumps(dict(options), default=str),
        "thinking": "open" if writer.open_thinking else writer.closed_thinking and "closed",
    }
    return {
        "filler": filler.describe(length),
        "filler_tokens": length,
        "other_filler": other_filler.describe(length),
        "place": writer.filler_place,
        "instruction": writer.instruction if writer.shows_instruction else "",
        "chat_template": "yes" if writer.chat else "no",
    } | {name: value for name, value in chosen.items() if value and isinstance(value, str | int)}


def _check_filler(
    writer: PromptWriter, prompt: Prompt, filler: Filler, ids: Ids, join: str
) -> None:
    text = added_text(writer.tokenizer, ids)
    # One space at the start of a turn is not worth a word on every default run.
    n_harmless = 1 if text != text.strip(" ") else 0
    if (n_trimmed := writer.n_trimmed(prompt, text)) > n_harmless:
        cause = (
            f"This model's chat template trims {n_trimmed} of the filler's {len(text)} characters "
            "at this place"
        )
        fix = "Put text on both sides of {filler}"
        if join == "text":
            raise SinklensError(f"{cause}, so the model would not see them. {fix}.")
        warn(f"{cause}. They are kept, in a prompt that it would never give. {fix} to avoid that.")
    if isinstance(filler.text, str):
        special = special_tokens(writer.tokenizer).get(filler.text.strip())
        if special is not None:
            warn(
                f"The filler {filler.text!r} is read as ordinary text. For the special token, give "
                f"Filler(ids=[{special}]), or --filler-ids {special}."
            )
        if not filler.text.replace("\\n", "").strip(" "):
            refuse_typed_line_break("filler", filler.text)


def _checked(filler: object) -> Filler:
    if not isinstance(filler, Filler):
        raise SinklensError(f"Expected a Filler, got {filler!r}. Write sinklens.Filler(' /').")
    return filler


def _as_prompts(prompts: Iterable[object] | Prompt, what: str) -> list[Prompt]:
    is_file = isinstance(prompts, str) and os.path.isfile(prompts)  # noqa: PTH113
    if is_file or isinstance(prompts, Mapping) or hasattr(prompts, "columns"):
        # Iterating over these would give a file's name, or the names of the columns.
        raise SinklensError(
            "Pass the questions themselves: a list of strings, a table's column, or what "
            "sinklens.read_prompts gives for a file."
        )
    checked = []
    for index, given in enumerate([prompts] if isinstance(prompts, str | Prompt) else prompts):
        prompt = Prompt(given) if isinstance(given, str) else given
        if not isinstance(prompt, Prompt):
            raise SinklensError(
                f"{what.capitalize()} {index} is a {type(given).__name__}. Pass strings, "
                "sinklens.Prompt, or what sinklens.read_prompts gives for your file or data set."
            )
        if not prompt.question.strip() or len(prompt.question) > MAX_PROMPT_CHARACTERS:
            raise SinklensError(
                f"The {what} in {label_of(prompt, index)} has {len(prompt.question.strip()):,} "
                f"characters. Give it from 1 to {MAX_PROMPT_CHARACTERS:,}, or remove it."
            )
        checked.append(prompt)
    if not checked:
        raise SinklensError(f"The {what} set is empty. Give at least one question.")
    return checked
