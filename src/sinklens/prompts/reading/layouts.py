"""From a benchmark's columns to whole problems: question, context, earlier turns and answers."""

import re
from dataclasses import dataclass, replace
from typing import Any

from sinklens.errors import SinklensError, warn
from sinklens.prompts.prompt import ROLES, Prompt
from sinklens.prompts.reading.choice_layouts import find_choices, member, read_choices, unpacked
from sinklens.prompts.reading.intermediates import (
    GROUP,
    INTERMEDIATES,
    with_groups,
    with_intermediates,
    without_missing_answers,
)
from sinklens.prompts.reading.listed_choices import with_listed_choices
from sinklens.prompts.reading.reasoning_columns import REASONING, with_reasoning, with_reasoning_in
from sinklens.prompts.reading.tables import (
    SENTENCE_WORDS,
    BadRows,
    Column,
    Table,
    check_backslashes,
    is_blank,
    listing,
    n_words,
    option,
    plain_name,
)
from sinklens.prompts.reading.unread_columns import check_unread, check_unread_members

CHAT = "messages conversations conversation"
QUESTION = Column(
    "question",
    (
        "question problem prompt text",
        "questions problems prompts",
        "questionstem questiontext stem",
        "instruction",
        CHAT,
        "query",
        "input inputs ctx goal sentence",
        "context",
    ),
    option="column",
)
# MATH-500 has both an answer and a solution, and there is no doubt which is meant.
ANSWER = Column(
    "answer",
    (
        "answer",
        "finalanswer answerkey correctanswer rightanswer bestanswer goldanswer",
        "answers",
        "solution target",
        "groundtruth correctanswers targets",
        "ans",
    ),
    required=False,
    option="answer_column",
)
# Elsewhere, these names hold a class, a mark or some model's reply.
CHOICE_ANSWERS = (
    "correct correctoption correctchoice correctletter answerletter answerindex answeridx cop",
    "label gold",
)
INSTRUCTION_ANSWERS = ("output response completion continuation",)
CONTEXT = Column(
    "context",
    ("context passage body article paragraph story", "taskprefix"),
    False,
    option="context_column",
)
OTHER_ANSWERS = Column("other answers", ("otheranswers aliases answeraliases",), False)
RIGHT_ANSWERS = replace(OTHER_ANSWERS, spellings=("correctanswers",))
TURN = Column("text of a turn", (), required=False)
SPEAKERS = {"human": "user", "developer": "system"} | {role: role for role in ROLES}
SPEAKERS |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant")
MATHS = re.compile(r"\s*\$\$?[^$]+\$\$?(?:[,;\s]+\$[^$]+\$)*\s*")
WHOLE_FLOAT = re.compile(r"-?\d+\.0")
TOTAL = re.compile(r"(?:(?:grand|sub)?totals?|sum|average|mean):?")


@dataclass(frozen=True)
class Layout:
    """What the user said of a table. The fields are the options of `read_prompts`."""

    column: str | None
    answer_column: str | None
    context_column: str | None
    choices_column: str | None
    answer_base: int | None
    ignore_columns: str | None
    skip_bad_rows: bool
    intermediate_columns: str | None
    reasoning_column: str | None


def as_prompts(table: Table, layout: Layout) -> list[Prompt]:
    """A prompt per row, or with `skip_bad_rows` per row that can be read."""
    table = _flattened(table, replace(QUESTION, chosen=layout.column))
    if ignored := _named(table, layout.ignore_columns, "ignore_columns"):
        table.names = [name for name in table.names if name not in ignored]
        warn(f"Left out of the prompts, as asked: {listing(ignored)} of {table.source}.")
    if not table.typed:
        _skip_totals(table, _question_column(table, layout.column)[0])
    n_rows = len(table.rows)
    skipped: list[tuple[int, str]] = []
    while True:
        try:
            prompts = _read_rows(table, layout)
            break
        except BadRows as error:
            # Where most rows fail, the fault lies in how the table is read, and not in the rows.
            if 2 * (len(skipped) + len(error.causes)) > n_rows:
                raise SinklensError(str(error)) from None
            if not layout.skip_bad_rows:
                raise SinklensError(
                    f"{error} To leave out such rows, use {option('skip_bad_rows')}."
                ) from None
            skipped += [(table.rows[index][0], cause) for index, cause in error.causes.items()]
            table.rows = [row for index, row in enumerate(table.rows) if index not in error.causes]
    if skipped:
        skipped.sort()
        numbers = ", ".join(str(number) for number, _ in skipped[:20])
        warn(
            f"Skipped {len(skipped)} of the {n_rows} rows of {table.source}, which cannot be read: "
            f"row {numbers}{', ...' if skipped[20:] else ''}. {skipped[0][1]}"
        )
    return prompts


def _skip_totals(table: Table, asked: str) -> None:
    """Leave out a sheet's rows of totals. In a list of single words, "Total" is one of them."""
    questions = [plain_name(str(cell)) for cell in table.cells(asked)]
    totals = {index for index, question in enumerate(questions) if TOTAL.fullmatch(question)}
    n_single_words = sum(
        index in totals or str(cell).strip().isalpha()
        for index, cell in enumerate(table.cells(asked))
    )
    if totals and 2 * n_single_words <= len(questions):
        warn(
            f"Skipped {len(totals)} row(s) of totals. The first is "
            f"{table.cells(asked)[min(totals)]!r}, in {table.origin(min(totals))}."
        )
        table.rows = [row for index, row in enumerate(table.rows) if index not in totals]


def _read_rows(table: Table, layout: Layout) -> list[Prompt]:
    asked, spare = _question_column(table, layout.column)
    # A column that is empty throughout holds no part of a problem.
    filled = [name for name in table.names if name not in spare and _is_filled(table, name)]
    unread = [name for name in filled if name != asked]

    def take(column: Column) -> str | None:
        name = None
        if column.chosen != "":
            name = table.find(column, table.names if column.chosen else unread)
        unread[:] = [other for other in unread if other != name]
        return name

    reasoned = None
    if layout.reasoning_column:
        reasoned = table.find(replace(REASONING, chosen=layout.reasoning_column), table.names)
        # A worked solution can be the answer as well, but is never a part of the question.
        if not ANSWER.matches([reasoned]):
            unread[:] = [name for name in unread if name != reasoned]

    prompts, nested_choices = _questions(table, asked)
    if steps := _named(table, layout.intermediate_columns, "intermediate_columns"):
        unread[:] = [name for name in unread if name not in steps]
        rows = zip(*map(table.cells, steps), strict=True)
        by_name = [dict(zip(steps, row, strict=True)) for row in rows]
        prompts = with_intermediates(prompts, table, by_name)
    elif layout.intermediate_columns is None and (packed := take(INTERMEDIATES)):
        prompts = with_intermediates(prompts, table, table.cells(packed))
    if any(prompt.intermediates for prompt in prompts) and (grouped := take(GROUP)):
        prompts = with_groups(prompts, table, grouped)
    if layout.context_column != "" and plain_name(asked) == "instruction":
        after = replace(CONTEXT, name="input", spellings=("input",))
        if not after.matches(_named(table, layout.context_column, "context_column")):
            prompts = _joined(prompts, table, take(after), after)
    for name in reversed(_context_columns(table, asked, unread, layout.context_column)):
        if name != reasoned:
            prompts = _joined(prompts, table, take(replace(CONTEXT, chosen=name)), CONTEXT)
    if "history" in unread and all(_is_turns(cell) for cell in table.cells("history")):
        unread.remove("history")
        prompts = table.map_rows(_with_history, prompts, table.cells("history"))

    choice_names = find_choices(table, unread, layout.choices_column)
    has_choices = bool(choice_names) or (layout.choices_column is None and any(nested_choices))
    answer = replace(ANSWER, chosen=layout.answer_column)
    if has_choices:
        answer = replace(
            answer, spellings=(*answer.spellings[:2], *CHOICE_ANSWERS, *answer.spellings[2:])
        )
    if plain_name(asked) in ("instruction", "input", "inputs", "query", "context"):
        answer = replace(answer, spellings=(*answer.spellings, *INSTRUCTION_ANSWERS))
    if answered := take(answer):
        prompts = _answered(prompts, table, answered, answer)
    for further in [OTHER_ANSWERS] if has_choices else [OTHER_ANSWERS, RIGHT_ANSWERS]:
        if answer.chosen != "" and (others := take(further)):
            prompts = _with_other_answers(prompts, table, others)
    unread = [name for name in unread if name not in choice_names]
    if table.typed:
        read = [table.cells(name) for name in filled if name not in unread]
        table.map_rows(check_backslashes, table.origins(), *read)
    if has_choices:
        prompts = read_choices(
            prompts, table, choice_names, nested_choices, answered, layout.answer_base
        )
    elif layout.choices_column is None:
        prompts = [with_listed_choices(prompt) for prompt in prompts]
    if reasoned:
        prompts = with_reasoning_in(prompts, table, reasoned)
    elif layout.reasoning_column is None:
        prompts = with_reasoning(prompts, table, unread, has_answers=bool(answered))

    chosen = {
        "context_column": layout.context_column,
        "choices_column": layout.choices_column,
        "answer_column": layout.answer_column,
    }
    # A context stands in for the question only if no other column could be that.
    stands_in = layout.column is None and plain_name(asked) == "context"
    check_unread(table, unread, prompts, chosen, min_words=2 if stands_in else SENTENCE_WORDS)
    if answer.chosen == "":
        return [replace(prompt, answer=None, correct=None) for prompt in prompts]
    return without_missing_answers([_with_plain_answers(prompt) for prompt in prompts])


def _named(table: Table, chosen: str | None, keyword: str) -> list[str]:
    """The columns that an option names, with commas between them."""
    parts = [chosen] if chosen in table.names else (chosen or "").split(",")
    columns = [Column("text", (), chosen=part.strip(), option=keyword) for part in parts if part]
    return [str(column.find(table.names, table.source)) for column in columns]


def _question_column(table: Table, chosen: str | None) -> tuple[str, list[str]]:
    """The name of the questions' column, and the names of any that must stay out of the prompt."""
    plain = {plain_name(name): name for name in table.names}
    is_alpaca = {"instruction", "output", "text"} <= set(plain)
    if is_alpaca and plain_name(chosen or "instruction") == "instruction":
        # Alpaca's own "text" is the whole exchange, with the answer in it.
        return plain["instruction"], [plain["text"]]
    question = replace(QUESTION, chosen=chosen)
    names = table.names
    if chosen is None and "question" in plain and (passage := _passage(table, plain["question"])):
        names = [name for name in names if name != passage]
    return str(table.find(question, names)), []


def _passage(table: Table, asked: str) -> str | None:
    """LogiQA's "text" holds the passage. Elsewhere, that name may hold the question over again."""
    names = [name for name in table.names if plain_name(name) == "text"]
    if plain_name(asked) != "question" or len(names) != 1:
        return None
    pairs = [
        (text, question.strip())
        for text, question in zip(table.cells(names[0]), table.cells(asked), strict=True)
        if isinstance(text, str) and isinstance(question, str) and question.strip()
    ]
    n_restated = sum(question in text for text, question in pairs)
    if 2 * n_restated < len(pairs) and any(n_words(text) > 1 for text, _ in pairs):
        return names[0]
    return None


def _context_columns(table: Table, asked: str, unread: list[str], chosen: str | None) -> list[str]:
    """The names of the columns whose text goes before the question, in order."""
    if chosen is not None:
        return _named(table, chosen, "context_column")
    name = None
    if all(_is_prose(table, match) for match in CONTEXT.matches(unread)):
        name = table.find(CONTEXT, unread) or _passage(table, asked)
    return [name] if name else []


def _flattened(table: Table, question: Column) -> Table:
    """SQuAD's own files nest the questions in paragraphs, and those in articles."""
    for key in ("paragraphs", "qas"):
        beside_context = [name for name in table.names if plain_name(name) != "context"]
        if question.matches(beside_context) or key not in table.names:
            continue
        groups = table.cells(key)
        if all(isinstance(each, list) and all(type(x) is dict for x in each) for each in groups):
            rows = [
                {name: cell for name, cell in row.items() if name != key} | inner
                for (_, row), group in zip(table.rows, groups, strict=True)
                for inner in group
            ]
            table = Table(table.source, list(enumerate(rows, 1)), typed=True)
    return table


def _is_filled(table: Table, name: str) -> bool:
    return any(not is_blank(cell := row.get(name)) and cell != [] for _, row in table.rows)


def _is_prose(table: Table, name: str) -> bool:
    parts = (x for cell in table.cells(name) for x in (cell if type(cell) is list else [cell]))
    return not any(isinstance(part, dict | list) for part in parts)


def _is_turns(cell: object) -> bool:
    return is_blank(cell) or isinstance(unpacked(cell), list)


def _with_history(prompt: Prompt, cell: object) -> Prompt:
    turns = _turns(unpacked(cell) or [], str(prompt.origin))
    return replace(prompt, history=[*turns, *prompt.history])


def _questions(table: Table, name: str) -> tuple[list[Prompt], list[Any]]:
    """The prompts so far, and any choices that lie inside their question's cell."""
    is_chat = plain_name(name) in CHAT.split()

    def read_row(cell: Any, where: str) -> tuple[Prompt, Any]:
        reply, turns = None, []
        packed = not table.typed and re.match(
            r"""\[?\{['"](stem|role|from|content)['"]""", str(cell)
        )
        if packed or is_chat:
            cell = unpacked(cell)
            if isinstance(cell, str) and cell.startswith("[{"):
                raise SinklensError(f"The list of turns in {where} is not valid JSON. Correct it.")
        choices = member(cell, "choices", "options")
        if isinstance(cell, list) and cell and all(isinstance(turn, dict) for turn in cell):
            turns = _turns(cell, where)
            if not (users := [at for at, (role, _) in enumerate(turns) if role == "user"]):
                raise SinklensError(f"The conversation in {where} has no user's turn. Add one.")
            replies = [text for role, text in turns[users[-1] :] if role == "assistant"]
            cell, reply, turns = turns[users[-1]][1], "\n\n".join(replies), turns[: users[-1]]
        elif (stem := member(cell, "stem", "text")) is not None:
            check_unread_members(cell, [stem, choices], where)
            cell = stem
        return Prompt(str(QUESTION.text(cell, where)), reply, where, history=turns), choices

    rows = table.map_rows(read_row, table.cells(name), table.origins())
    return [prompt for prompt, _ in rows], [choices for _, choices in rows]


def _turns(messages: list[Any], where: str) -> list[tuple[str, str]]:
    turns = []
    for message in messages:
        if isinstance(message, list) and len(message) == 2:
            # Either a role with its text, or a question with its reply.
            is_turn = message[0] in ROLES
            spoken = [message] if is_turn else list(zip(ROLES[1:], message, strict=True))
        else:
            speaker = member(message, "role", "from", "speaker")
            spoken = [[speaker, member(message, "content", "value", "text")]]
        for speaker, content in spoken:
            if (role := SPEAKERS.get(str(speaker).casefold())) is None:
                raise SinklensError(
                    f"A turn in {where} has the role {speaker!r}. Use one of: {', '.join(ROLES)}."
                )
            parts = content if isinstance(content, list) else [content]
            # A part with no text, such as an image, stays an object and is refused.
            parts = [part if (text := member(part, "text")) is None else text for part in parts]
            texts = [part if part and is_blank(part) else TURN.text(part, where) for part in parts]
            turns.append((role, "\n".join(text or "" for text in texts)))
    return turns


def _joined(prompts: list[Prompt], table: Table, name: str | None, column: Column) -> list[Prompt]:
    """With the text of another column: an input after the question, anything else before it."""
    if name is None:
        return prompts
    # A word problem's body and question are one paragraph.
    gap = " " if plain_name(name) == "body" else "\n\n"

    def join(prompt: Prompt, cell: object) -> Prompt:
        if pairs := _named_values(cell):
            lines = (f"{key}: {' '.join(_texts(value, column, prompt))}" for key, value in pairs)
            text = "\n".join(lines)
        elif isinstance(cell, list) and any(isinstance(part, list) and part[1:] for part in cell):
            raise SinklensError(
                f"The {column.name} in {prompt.origin} is a list of lists, and not of names and "
                "values. Write it as the text that the model should see."
            )
        else:
            texts = _texts(cell, column, prompt)
            check_unread_members(cell, texts, str(prompt.origin))
            text = "\n\n".join(texts)
        if text and column.name == "input":
            return replace(prompt, question=prompt.question + gap + text)
        if text and not prompt.question.startswith((text.strip() + " ", text.strip() + "\n")):
            return replace(prompt, question=text.rstrip() + gap + prompt.question)
        return prompt

    return table.map_rows(join, prompts, table.cells(name))


def _named_values(cell: object) -> list[tuple[str, Any]]:
    """Return the pairs in [["p", 4]] or [{"name": "p", "value": 4}], and of anything else none."""
    if not isinstance(cell, list):
        return []
    pairs: list[Any] = [
        (member(part, "name", "key"), member(part, "value"))
        if isinstance(part, dict) and len(part) == 2
        else part
        for part in cell
    ]

    def is_named(pair: object) -> bool:
        if not isinstance(pair, list | tuple) or len(pair) != 2 or not isinstance(pair[0], str):
            return False
        is_sentence = pair[0].endswith((".", "?", "!")) and n_words(pair[0]) > 1
        return any(map(str.isalpha, pair[0])) and not is_sentence and pair[1] is not None

    return [(key, value) for key, value in pairs] if all(map(is_named, pairs)) else []


def _texts(cell: object, column: Column, prompt: Prompt) -> list[str]:
    """The text in a cell, in a list, or in an object such as TriviaQA's or SQuAD's answers."""
    if isinstance(cell, list):
        return [text for each in cell for text in _texts(each, column, prompt)]
    if (main := member(cell, "value", "text")) is not None:
        return _texts([main, member(cell, "aliases")], column, prompt)
    return [text] if (text := column.text(cell, str(prompt.origin))) else []


def _answered(prompts: list[Prompt], table: Table, name: str, column: Column) -> list[Prompt]:
    plain = plain_name(name)

    def with_answer(prompt: Prompt, cell: Any) -> Prompt:
        # Only with quotes inside, because [1, 2] is as likely an interval as a list.
        if not table.typed and re.match(r"""\[\{?['"]|\{['"]""", str(cell)):
            cell = inner if _is_answers(inner := unpacked(cell)) else cell
        texts = _texts(_split_answers(cell, name), column, prompt)
        if isinstance(cell, list) and plain == "finalanswer":
            # OlympiadBench lists the parts of one answer.
            texts = [", ".join(texts)]
        elif (
            len(set(texts)) > 1
            and isinstance(cell, list)
            and not (column.chosen or plain.endswith("s") or any(map(str.isalpha, "".join(texts))))
        ):
            raise SinklensError(
                f"The answer in {prompt.origin} is a list of numbers. If any one is right, name "
                f"the column with {option('answer_column')}; if all are, write them as one text."
            )
        if texts := list(dict.fromkeys(texts)):
            prompt = replace(prompt, answer=texts[0], other_answers=texts[1:])
        return prompt

    return table.map_rows(with_answer, prompts, table.cells(name))


def _split_answers(cell: object, name: str) -> object:
    """TruthfulQA writes all its right answers in one text, with semicolons between them."""
    if isinstance(cell, str) and plain_name(name) == "correctanswers":
        return [part.strip() for part in cell.split(";")]
    return cell


def _with_other_answers(prompts: list[Prompt], table: Table, name: str) -> list[Prompt]:
    # Unlike aliases, the list of all right answers repeats the best one.
    repeats_answer = plain_name(name) == "correctanswers"

    def add(prompt: Prompt, cell: object) -> Prompt:
        texts = _texts(_split_answers(unpacked(cell), name), OTHER_ANSWERS, prompt)
        if repeats_answer:
            texts = [text for text in texts if text != prompt.answer]
        return replace(prompt, other_answers=[*prompt.other_answers, *texts])

    return table.map_rows(add, prompts, table.cells(name))


def _with_plain_answers(prompt: Prompt) -> Prompt:
    """Answers as a model would write them: with no dollar signs around maths, and 42 for 42.0."""
    if prompt.choices or prompt.answer is None:
        return prompt
    answers = []
    for answer in (prompt.answer, *prompt.other_answers):
        if MATHS.fullmatch(answer):
            answer = answer.replace("$", "").strip()
        answers.append(answer.removesuffix(".0") if WHOLE_FLOAT.fullmatch(answer) else answer)
    return replace(prompt, answer=answers[0], other_answers=answers[1:])


def _is_answers(value: object) -> bool:
    if isinstance(value, list):
        return all(isinstance(each, str) or _is_answers(each) for each in value)
    return member(value, "aliases", "answerstart") is not None
