"""Making pairs: from prompts, a filler and a template to each condition's ids."""

import json
import os
from collections.abc import Iterable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from sinklens.errors import SinklensError, check_choice, warn
from sinklens.prompts.answers import Answer, encode_answer
from sinklens.prompts.fillers import Filler, other_than
from sinklens.prompts.pairs import Pair, check_fits, fingerprint, label_of
from sinklens.prompts.prompt import Prompt, as_turns
from sinklens.prompts.reading import read_prompts
from sinklens.prompts.templates import DEFAULT_INSTRUCTION, FILLER, PromptWriter, warn_of_escape
from sinklens.prompts.tokens import bos_of, decode, n_shared, special_tokens, tokenizer_of

JOINS = ("ids", "text")
MAX_PROMPT_CHARACTERS = 1_000_000

_OF_THE_WRITER = ["place", "instruction", "template", "assistant_opening", "examples", "history"]
_OF_THE_WRITER += ["chat_options"]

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
        examples: Solved prompts to show first, for few-shot prompting.
        history: Turns before every question, as (role, text) or as chat messages.
        chat_options: Variables for the chat template, such as {"enable_thinking": False}.
        assistant_opening: The start of the model's reply, which may hold the `{filler}`.
        join: "ids" splices the filler in as tokens. "text" joins strings and then tokenises, which
            merges tokens at the joints, so only generation and outputs take such pairs.
    """
    check_choice("join", join, JOINS)
    tokenizer, filler = tokenizer_of(model), _checked(Filler() if filler is None else filler)
    default_chat = template is None and bool(tokenizer.chat_template)
    writer = PromptWriter(
        tokenizer,
        place,
        instruction or "",
        default_chat if chat_template is None else chat_template,
        template,
        assistant_opening or "",
        _as_prompts(examples, "example") if examples else (),
        as_turns(history),
        chat_options or {},
    )
    asked = _as_prompts(read_prompts() if prompts is None else prompts, "prompt")
    other_filler = _checked(other_filler or other_than(filler, tokenizer))
    fillers = _fillers(tokenizer, asked, filler, other_filler)
    _warn_of_surprises(writer, asked, filler, fillers[0]["filled"], join)
    settings = _settings(writer, bos, join, filler, other_filler, fillers)
    options = {key: getattr(writer, key) for key in _OF_THE_WRITER}
    options |= {
        "chat_template": writer.chat,
        "other_filler": other_filler,
        "bos": bos,
        "join": join,
    }
    # Not the model itself, whose weights the pairs would then keep alive.
    shell = SimpleNamespace(cfg=model.cfg, tokenizer=tokenizer)
    remake = partial(make_pairs, shell, filler=filler, **options)

    pairs = []
    for index, (prompt, own) in enumerate(zip(asked, fillers, strict=True)):
        text = writer.write(prompt)
        if join == "text":
            prefix, own, question = _join_text(writer, prompt, own, filler)
        else:
            prefix, question = map(writer.encode, text.split(FILLER, 1))
        if not question:
            raise SinklensError(_NOTHING_FOLLOWS)
        prefix = _with_bos(model, prefix, bos, written=not text.startswith(FILLER), first=not index)
        gap = own["filled"][: max(len(own["filled"]) - len(own["plain"]), 0)]
        own = {"arm": own["plain"], "position": gap + own["plain"], **own}
        answer, decoded = _answer(writer, prompt, question), fingerprint(tokenizer, question)
        pairs.append(
            Pair(index, prompt, prefix, question, own, settings, decoded, answer, tokenizer, remake)
        )
        check_fits(model.cfg, pairs[-1])
    return pairs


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
        filled = filler.ids(tokenizer, question=question)
        length = len(filled)
        # Where the filler is the prose itself, the control goes on from where it ends.
        skipped = length * (filler.kind == "prose")
        prose = Filler(kind="prose").ids(tokenizer, skipped + length)[skipped:]
        other_ids = stand_in(tokenizer, other, length, question)
        return {"plain": (), "filled": filled, "other_filler": other_ids, "prose": prose}

    if "question" in (filler.kind, other.kind):
        return [of(prompt.question) for prompt in prompts]
    return [of("")] * len(prompts)


def _join_text(
    writer: PromptWriter, prompt: Prompt, fillers: dict[str, Ids], filler: Filler
) -> tuple[Ids, dict[str, Ids], Ids]:
    """Each condition tokenised as one string, then cut into what all share and what they do not."""
    runs = {}
    for name, ids in fillers.items():
        text = decode(writer.tokenizer, ids)
        is_ids = name == "filled" and isinstance(filler.text, tuple)
        written = writer.write(prompt, text if is_ids else writer.escaped(text))
        runs[name] = writer.encode(written, whole=True)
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


def _answer(writer: PromptWriter, prompt: Prompt, question: Ids) -> Answer | None:
    """A choice's letter follows a template directly. Other answers come in a sentence."""
    has_own_ending = writer.template is not None or bool(writer.assistant_opening)
    starts_turn = writer.chat and not writer.assistant_opening
    space = not starts_turn and not decode(writer.tokenizer, question[-2:])[-1:].isspace()
    boxed = not (prompt.choices and has_own_ending)
    return encode_answer(writer.tokenizer, prompt.answer, space, boxed)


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
    chosen = {
        "template": writer.template,
        "assistant_opening": writer.assistant_opening,
        "bos": not bos and "no",
        "join": join != "ids" and join,
        "examples": len(writer.examples),
        "earlier_turns": len(writer.history),
        "chat_options": writer.chat_options and json.dumps(dict(writer.chat_options), default=str),
    }
    return {
        "filler": filler.describe(length),
        "filler_tokens": length,
        "other_filler": other_filler.describe(length),
        "place": writer.filler_place,
        "instruction": writer.instruction * writer.shows_instruction,
        "chat_template": "yes" if writer.chat else "no",
    } | {name: value for name, value in chosen.items() if value and isinstance(value, str | int)}


def _warn_of_surprises(
    writer: PromptWriter, prompts: list[Prompt], filler: Filler, ids: Ids, join: str
) -> None:
    text = decode(writer.tokenizer, ids)
    # One space at the start of a turn is not worth a warning on every default run.
    if (lost := writer.n_trimmed(prompts[0], text)) > (text != text.strip(" ")):
        outcome = (
            "The model does not see them"
            if join == "text"
            else "They are kept, so the filled prompt is one that the template would never give"
        )
        warn(
            f"This model's chat template trims {lost} of the filler's {len(text)} characters at "
            f"this place. {outcome}. To avoid it, put text on both sides of {{filler}}."
        )
    if isinstance(filler.text, str):
        special = special_tokens(writer.tokenizer).get(filler.text.strip())
        if special is not None:
            warn(
                f"The filler {filler.text!r} is read as ordinary text. For the special token, give "
                f"Filler(ids=[{special}]), or --filler-ids {special}."
            )
        if filler.text.strip(" ").replace("\\n", "") == "" and "\\n" in filler.text:
            warn_of_escape("filler")
    shown = {example.question for example in writer.examples}
    if leaked := [at for at, prompt in enumerate(prompts) if prompt.question in shown]:
        warn(
            f"The model is shown the answer to {len(leaked)} of the prompts, which are also "
            f"examples. The first is in {label_of(prompts[leaked[0]], leaked[0])}."
        )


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
