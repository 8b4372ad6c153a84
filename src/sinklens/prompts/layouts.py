"""From a benchmark's columns to whole problems: question, context, earlier turns and answers."""

import re
from dataclasses import replace
from typing import Any

from sinklens.errors import SinklensError
from sinklens.prompts.choice_layouts import bare, find_choices, member, read_choices, unpacked
from sinklens.prompts.prompt import ROLES, Prompt
from sinklens.prompts.tables import Column, Table, is_blank, listing, option, plain_name, warn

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
INSTRUCTION_ANSWERS = ("output response completion",)
CONTEXT = Column(
    "context", ("context passage body article paragraph story",), False, option="context_column"
)
TURN = Column("text of a turn", (), required=False)
SPEAKERS = {"human": "user", "developer": "system"} | {role: role for role in ROLES}
SPEAKERS |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant")
# The names of columns that look like part of a problem, by the option that would read them.
PARTS = {
    "column": CHAT.replace(" ", "|"),
    "context_column": r"(context|passage|body|article|paragraph|story|premise|hypothesis|scenario"
    r"|background|document|instruction|input|system|systemprompt|history|fact|support|table|code"
    r"|startercode|image|figure|diagram|sentence|statement|hint)e?s?(text|\d*)",
    "choices_column": r".*(choices|options|candidates|endings|distractors?|alternatives)|[ab12]"
    r"|(choice|option|ending|distractor|(incorrect|wrong)(answer)?s?)[a-z]?\d*|mc\dtargets"
    r"|targetscores|answer[a-e\d]",
    "answer_column": r".*(answers?|solutions?)|output|response|completion|gold|rewardmodel"
    r"|(answer|ans|solution)\W.*",
}
# Beside choices, more names are likely to hold the answer.
KEYS = (
    r"|.*(answer|correct|solution).*|(ans|key|right|gold|label)(\W.*|letter|option|choice)?|letter"
)
# What JSON makes of \boxed, \frac, \right, \times or \neq when the backslash is not doubled.
CONTROL = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f]|\r(?=[a-z])|\n(?=(?:eq|abla|otin)\b)"
    r"|\t(?=(?:imes|ext\w*|heta|anh?|au|o|frac|riangle|ilde)(?![a-z]))"
)


def as_prompts(
    table: Table,
    question: Column,
    answer: Column,
    context_column: str | None,
    choices_column: str | None,
    answer_base: int | None,
) -> list[Prompt]:
    """A prompt per row. `question` and `answer` hold any names that the user chose."""
    table = _flattened(table, question)
    plain = {plain_name(name): name for name in table.names}
    if not question.chosen and {"instruction", "output"} <= set(plain) and "text" in plain:
        # Alpaca's own "text" is the whole exchange, with the answer in it.
        question = replace(question, chosen=plain["instruction"])
    asked = str(question.find(table.names, table.source))
    # A column that is empty throughout holds no part of a problem.
    unread = [name for name in table.names if name != asked and _is_filled(table, name)]

    def take(column: Column) -> str | None:
        name = None
        if column.chosen != "":
            name = column.find(table.names if column.chosen else unread, table.source)
        unread[:] = [other for other in unread if other != name]
        return name

    prompts, own_choices = _questions(table, asked, question)
    if context_column is None and plain_name(asked) == "instruction":
        after = replace(CONTEXT, name="input", spellings=("input",))
        prompts = _joined(prompts, table, take(after), after)
    context = replace(CONTEXT, chosen=context_column)
    if context_column or all(_is_prose(table, name) for name in context.matches(unread)):
        prompts = _joined(prompts, table, take(context), context)
    if "history" in unread and all(_is_turns(cell) for cell in table.cells("history")):
        unread.remove("history")
        prompts = [
            replace(each, history=[*_turns(unpacked(cell) or [], str(each.origin)), *each.history])
            for each, cell in zip(prompts, table.cells("history"), strict=True)
        ]

    choice_names = find_choices(table, unread, choices_column)
    has_choices = bool(choice_names) or (choices_column is None and any(own_choices))
    if has_choices:
        answer = replace(
            answer, spellings=(*answer.spellings[:2], *CHOICE_ANSWERS, *answer.spellings[2:])
        )
    if plain_name(asked) in ("instruction", "input", "inputs", "query"):
        answer = replace(answer, spellings=(*answer.spellings, *INSTRUCTION_ANSWERS))
    if answered := take(answer):
        prompts = _answered(prompts, table, answered, answer)
    if answer.chosen == "":
        prompts = [replace(prompt, answer=None) for prompt in prompts]
    elif others := take(Column("other answers", ("otheranswers aliases answeraliases",), False)):
        prompts = [
            replace(
                each, other_answers=[*each.other_answers, *_texts(unpacked(cell), answer, each)]
            )
            for each, cell in zip(prompts, table.cells(others), strict=True)
        ]
    if has_choices:
        prompts = read_choices(prompts, table, choice_names, own_choices, answered, answer_base)

    settled = {
        "column": question.chosen is not None,
        "context_column": context_column is not None,
        "choices_column": choices_column is not None,
        "answer_column": answer.chosen is not None or any(each.answer for each in prompts),
    }
    for keyword in (keyword for keyword in PARTS if not settled[keyword]):
        part = re.compile(PARTS[keyword] + KEYS * (has_choices and keyword == "answer_column"))
        names = [
            x for x in unread if part.fullmatch(plain_name(x)) or part.fullmatch(bare(x).casefold())
        ]
        if names := [name for name in names if name not in choice_names]:
            warn(
                f"Not read from {table.source}, though it looks like part of the problem: "
                f"{listing(names)}. Say which column to read with {option(keyword)}"
                + ("." if keyword == "column" else ', or give that "" to read none.')
            )
    if table.typed:
        _warn_of_control_characters(prompts)
    return prompts


def _flattened(table: Table, question: Column) -> Table:
    """SQuAD's own files nest the questions in paragraphs, and those in articles."""
    for key in ("paragraphs", "qas"):
        if question.matches(table.names) or key not in table.names:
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


def _questions(table: Table, name: str, column: Column) -> tuple[list[Prompt], list[Any]]:
    """The prompts so far, and any choices that lie inside their question's cell."""
    prompts, choices = [], []
    for index, cell in enumerate(table.cells(name)):
        where, reply, turns = table.origin(index), None, []
        packed = not table.typed and re.match(
            r"""\[?\{['"](stem|role|from|content)['"]""", str(cell)
        )
        if packed or plain_name(name) in CHAT.split():
            cell = unpacked(cell)
            if isinstance(cell, str) and cell.startswith("[{"):
                raise SinklensError(f"The list of turns in {where} is not valid JSON. Correct it.")
        choices.append(member(cell, "choices", "options"))
        if isinstance(cell, list) and cell and all(isinstance(turn, dict) for turn in cell):
            turns = _turns(cell, where)
            if not (users := [at for at, (role, _) in enumerate(turns) if role == "user"]):
                raise SinklensError(f"The conversation in {where} has no user's turn. Add one.")
            replies = [text for role, text in turns[users[-1] :] if role == "assistant"]
            cell, reply, turns = turns[users[-1]][1], "\n\n".join(replies), turns[: users[-1]]
        elif (stem := member(cell, "stem", "text")) is not None:
            cell = stem
        prompts.append(Prompt(str(column.text(cell, where)), reply, where, history=turns))
    return prompts, choices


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
    gap, joined = " " if plain_name(name) == "body" else "\n\n", []
    for prompt, cell in zip(prompts, table.cells(name), strict=True):
        text = "\n\n".join(_texts(cell, column, prompt))
        if text and column.name == "input":
            prompt = replace(prompt, question=prompt.question + gap + text)
        elif text and not prompt.question.startswith(text.strip() + " "):
            prompt = replace(prompt, question=text.rstrip() + gap + prompt.question)
        joined.append(prompt)
    return joined


def _texts(cell: object, column: Column, prompt: Prompt) -> list[str]:
    """The text in a cell, in a list, or in an object such as TriviaQA's or SQuAD's answers."""
    if isinstance(cell, list):
        return [text for each in cell for text in _texts(each, column, prompt)]
    if (main := member(cell, "value", "text")) is not None:
        return _texts([main, member(cell, "aliases")], column, prompt)
    return [text] if (text := column.text(cell, str(prompt.origin))) else []


def _answered(prompts: list[Prompt], table: Table, name: str, column: Column) -> list[Prompt]:
    answered, plain = [], plain_name(name)
    for prompt, cell in zip(prompts, table.cells(name), strict=True):
        # Only with quotes inside, because [1, 2] is as likely an interval as a list.
        if not table.typed and re.match(r"""\[\{?['"]|\{['"]""", str(cell)):
            cell = inner if _is_answers(inner := unpacked(cell)) else cell
        texts = _texts(cell, column, prompt)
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
        answered.append(prompt)
    return answered


def _is_answers(value: object) -> bool:
    if isinstance(value, list):
        return all(isinstance(each, str) or _is_answers(each) for each in value)
    return member(value, "aliases", "answerstart") is not None


def _warn_of_control_characters(prompts: list[Prompt]) -> None:
    found = [
        (prompt.origin, text[match.start() : match.start() + 8])
        for prompt in prompts
        if (
            match := CONTROL.search(
                text := " ".join([prompt.question, *prompt.choices, prompt.answer or ""])
            )
        )
    ]
    if found:
        warn(
            f"{len(found)} problem(s) hold control characters, the first in {found[0][0]}: "
            rf"{found[0][1]!r}. JSON makes them of \frac or \boxed; write \\frac and \\boxed."
        )
