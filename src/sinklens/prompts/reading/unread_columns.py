"""Making sure that no part of a problem lies in a column that was not read."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from sinklens.errors import SinklensError, warn
from sinklens.prompts.prompt import Prompt
from sinklens.prompts.reading.choice_layouts import SCORED, bare, is_foil
from sinklens.prompts.reading.tables import (
    QUESTION_MARKS,
    SENTENCE_WORDS,
    Table,
    is_blank,
    listing,
    n_words,
    option,
    plain_name,
    texts_in,
)

CONTEXT_NAMES = re.compile(
    r"(context|passage|body|article|paragraph|story|premise|hypothesis|scenario|background"
    r"|document|instruction|input|system|systemprompt|history|fact|support|table|code"
    r"|startercode|image|figure|diagram|sentence|statement|hint)e?s?(text|\d*)"
)
CHOICE_NAMES = re.compile(
    r".*(choices|options|candidates|endings|distractors?|alternatives)|[ab12]"
    r"|(choice|option|ending|distractor|(incorrect|wrong)(answer)?s?)[a-z]?\d*|mc\dtargets"
    r"|targetscores|answer[a-e\d]"
)
ANSWER_NAMES = re.compile(
    r".*(answers?|solutions?)|output|response|completion|gold|rewardmodel|(answer|ans|solution)\W.*"
)
# Beside choices, more names are likely to hold the answer.
KEY_NAMES = re.compile(
    r".*(answer|correct|solution).*|(ans|key|right|gold|label)(\W.*|letter|option|choice)?|letter"
)
# These tell how a problem is solved, or what a model said, and must never be shown with it.
WORKING_NAMES = re.compile(
    r"(?!.*(passage|context|instruction))"
    r".*(answer|solution|rationale|explanation|reasoning|response|completion|generation|output"
    r"|groundtruth|aliases).*|cot(content)?|chainofthought|targets?|steps|proof|exp"
)
REMARK_NAMES = re.compile(
    r"(note|comment|remark|title|subject|topic|tag|licen[cs]e|canary)s?"
    r"|.*(category|label|formula|revis|feedback|difficulty).*"
)
QUESTION_NAMES = re.compile(r"(question|problem|prompt|text|query|message|conversation)s?")
N_SAMPLED = 500


def check_unread(
    table: Table,
    unread: list[str],
    prompts: list[Prompt],
    chosen: Mapping[str, str | None],
    min_words: int,
) -> None:
    """Refuse a table if one of its `unread` columns looks like part of the problem.

    Args:
        table: The rows, from which `prompts` were made.
        unread: The names of the columns that hold something and were not read.
        prompts: A prompt for each row.
        chosen: What the user gave as `context_column`, `choices_column` and `answer_column`.
        min_words: How many words make text long, in a column whose name says nothing.
    """
    has_choices = any(prompt.choices for prompt in prompts)
    needs_answers = chosen["answer_column"] is None and not any(p.answer for p in prompts)
    parts: dict[str, list[str]] = {keyword: [] for keyword in chosen}
    left_out = []
    # One question with several answers cannot be the whole problem.
    questions = {(prompt.question, prompt.choices, prompt.history) for prompt in prompts}
    lacks_a_part = len(questions) == 1 and len({prompt.answer for prompt in prompts}) > 1
    for name in unread:
        if _is_named(name, CHOICE_NAMES):
            is_spare = is_foil(name, table.names) or (has_choices and _is_named(name, SCORED))
            is_settled = is_spare or chosen["choices_column"] is not None
            if not is_settled and any(_new_texts(table, name, prompts)):
                parts["choices_column"].append(name)
        elif _is_named(name, ANSWER_NAMES) or (has_choices and _is_named(name, KEY_NAMES)):
            if needs_answers:
                parts["answer_column"].append(name)
        elif not _is_named(name, WORKING_NAMES):
            texts = _new_texts(table, name, prompts)
            could_be_question = _is_named(name, QUESTION_NAMES)
            is_long = _is_long(texts, 2 if could_be_question else min_words)
            tells_apart = lacks_a_part and len(set(texts)) > 1 and not all(map(str.isdigit, texts))
            if chosen["context_column"] == "" or _is_named(name, REMARK_NAMES):
                if is_long:
                    left_out.append(name)
            elif is_long or tells_apart or (_is_named(name, CONTEXT_NAMES) and any(texts)):
                parts["context_column"].append(name)
            elif could_be_question and any(texts):
                left_out.append(name)
    for keyword, names in parts.items():
        if names:
            raise _not_read(names, keyword, table.source)
    if left_out:
        warn(f"The text in {listing(left_out)} of {table.source} was left out of the prompts.")


def check_unread_members(cell: object, read: list[Any], where: str) -> None:
    """Refuse a question or a context that is an object with more long text than was `read`."""
    if isinstance(cell, str):
        return
    texts_read = set(texts_in(read))
    for text in _texts_but_working(cell):
        if text not in texts_read and n_words(text) >= SENTENCE_WORDS:
            raise SinklensError(
                f"The text {text[:40]!r} in {where} looks like part of the problem, but lies in "
                "an object where it would not be read. Give it a column of its own, or delete it."
            )


def _texts_but_working(cell: object) -> Iterator[str]:
    """The texts in a cell, but for an object's members that are named as solutions."""
    if isinstance(cell, dict):
        for key, part in cell.items():
            if not _is_named(str(key), WORKING_NAMES):
                yield from _texts_but_working(part)
    elif isinstance(cell, list | tuple):
        for part in cell:
            yield from _texts_but_working(part)
    elif isinstance(cell, str):
        yield cell


def _not_read(names: list[str], keyword: str, source: str) -> SinklensError:
    how = {
        "context_column": f"Put it before the question with {option(keyword)}, which takes several "
        f"names separated by commas, or make it the question with {option('column')}",
        "choices_column": f"Name all the choices' columns with {option(keyword)}",
        "answer_column": f"Name the answers' column with {option(keyword)}",
    }
    return SinklensError(
        f"In {source}, {listing(names)} looks like part of the problem, but would not be read. "
        f"{how[keyword]}. If it is no part of the problem, name it in {option('ignore_columns')}."
    )


def _is_named(name: str, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.fullmatch(plain_name(name)) or pattern.fullmatch(bare(name).casefold()))


def _new_texts(table: Table, name: str, prompts: list[Prompt]) -> list[str]:
    """For the column's first filled cells, the text that the row's prompt does not hold already."""
    filled = (
        (row[name], prompt)
        for (_, row), prompt in zip(table.rows, prompts, strict=True)
        if not is_blank(row.get(name))
    )
    new_texts = []
    for cell, prompt in islice(filled, N_SAMPLED):
        if hasattr(cell, "as_py"):
            cell = cell.as_py()
        read = [prompt.question, *(text for _, text in prompt.history), *prompt.choices]
        read = [" ".join(text.split()) for text in read]
        texts = [" ".join(text.split()) for text in _texts_but_working(cell)]
        texts = [text for text in texts if not any(text in part for part in read)]
        new_text = " ".join(text for text in texts if text not in ("user", "assistant"))
        if read[0] in new_text:
            # The cell restates the problem, so only what it adds counts.
            for part in (*read, prompt.answer or ""):
                new_text = new_text.replace(part, "")
        # An image has no text, but is still something that the prompt lacks.
        is_binary = isinstance(cell, bytes) or (isinstance(cell, dict) and cell.get("bytes"))
        new_texts.append("<binary>" if is_binary else new_text.strip())
    return new_texts


def _is_long(texts: list[str], min_words: int) -> bool:
    """Whether a column holds sentences: on average, or in one long cell, or as questions."""
    counts = [n_words(text) for text in texts if text]
    if not counts:
        return False
    if sum(counts) / len(counts) >= min_words or max(counts) >= 3 * SENTENCE_WORDS:
        return True
    return 2 * sum(text.endswith(QUESTION_MARKS) for text in texts) > len(texts)
