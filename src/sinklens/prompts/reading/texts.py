"""A corpus to measure a model on: its documents, each read only when it is asked for."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from sinklens.errors import SinklensError
from sinklens.prompts.reading.corpus_files import CorpusFile, files_in
from sinklens.prompts.reading.hub import is_hub_name, stream_dataset, stream_hub
from sinklens.prompts.reading.tables import Column, check_limit, listing, option

_EMBEDDED = Path(__file__).parents[1] / "data" / "chronicle.txt"
_CHAT_NAMES = "messages conversations conversation"
_NAMES = (
    _CHAT_NAMES,
    "text",
    "content document article passage body",
    "sentence",
    "question problem prompt",
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_BETWEEN_ROWS = "\n\n"
_N_FIRST_ROWS = 100
_MUCH_LONGER = 3


@dataclass(frozen=True)
class Conversation:
    """A document that is a list of (role, text), for the model's chat template to write."""

    turns: list[tuple[str, str]]
    origin: str


Document = Conversation | Iterable[str]
"""A text comes in parts, so that one of any size can be streamed."""


@dataclass(frozen=True)
class Corpus:
    """Documents, and a phrase that says what they are. It holds no folder's path."""

    documents: Iterable[Document]
    description: str


class CorpusText(str):
    """What `read_text` gives: a string that still knows its documents, for `make_windows`."""

    corpus: Corpus


def read_text(
    source: Any = None,
    *,
    column: str | None = None,
    split: str | None = None,
    subset: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    header: str | None = None,
) -> str:
    """Read a whole corpus for `make_windows`, which streams a large one if given its `Path`.

    The string shows two line breaks between documents. Passed on unchanged, it gives the same
    windows as its source, with the end-of-text token there.

    Args:
        source: A path to a text file, a table or a folder of them; a `datasets.Dataset`, streamed
            or not; or the name of a data set on the hub. With none, the model-written text that
            ships with the package: about 3,200 words on the building of an invented lighthouse,
            whose names and figures come back hundreds of tokens later.
        column: A table's column of texts or conversations, where it has no usual name.
        split, subset, encoding, delimiter, header: As for `read_prompts`.
    """
    corpus = open_corpus(source, column, split, subset, encoding, delimiter, header)
    documents: list[Document] = []
    texts, size = [], 0
    for document in corpus.documents:
        if isinstance(document, Conversation):
            texts.append(_BETWEEN_ROWS.join(text for _, text in document.turns))
            documents.append(document)
        else:
            texts.append("".join(document))
            documents.append([texts[-1]])
        size += len(texts[-1])
        check_limit(size, "bytes", corpus.description)
    whole = CorpusText(_BETWEEN_ROWS.join(texts))
    if not whole.strip():
        raise SinklensError(f"There is no text in {corpus.description}. Give a few paragraphs.")
    whole.corpus = replace(corpus, documents=documents)
    return whole


def open_corpus(
    source: Any = None,
    column: str | None = None,
    split: str | None = None,
    subset: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    header: str | None = None,
) -> Corpus:
    """Open what `read_text` reads, and read no more than its first rows."""
    if source is None:
        text = _EMBEDDED.read_text("utf-8").strip()
        return Corpus([[text]], "sinklens's model-written chronicle")
    wanted = Column("text", _NAMES, required=False, option="column", chosen=column)
    if isinstance(source, str) and is_hub_name(source, bool(split or subset)):
        name = " ".join(filter(None, (source, subset, split)))
        return _of_table(stream_hub(source, split, subset), wanted, name)
    if not isinstance(source, str | os.PathLike):
        return _of_table(stream_dataset(source, split), wanted, "the data set")

    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on Excel's ~$ files)
    name = Path(os.path.abspath(path)).name  # noqa: PTH100 (resolve would follow a link)
    if path.is_file():
        files = [CorpusFile(path, split, encoding, delimiter, header)]
    elif not path.is_dir():
        problem = "is a pipe, which cannot be read twice" if path.exists() else "does not exist"
        raise SinklensError(f"The file {path} {problem}. Give the path of a file or a folder.")
    elif (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return _of_table(stream_dataset(path, split), wanted, name)
    else:
        paths = files_in(path, split, subset)
        files = [CorpusFile(found, None, encoding, delimiter, header) for found in paths]
    if files[0].format != "text":
        return _of_table(chain.from_iterable(file.rows(wanted) for file in files), wanted, name)
    if column is not None:
        raise SinklensError(
            f"{name} is read as plain text, which has no columns. Leave {option('column')} out, "
            f"or if it is a table give {option('delimiter')}."
        )
    description = name if len(files) == 1 else f"the files in {name}"
    return Corpus(map(_plain_text, files), description)


def _plain_text(file: CorpusFile) -> Iterator[str]:
    if file.format != "text":
        raise SinklensError(f"{file.path.name} holds JSON, among files of plain text. Move it out.")
    return file.blocks()


def _of_table(rows: Iterator[Mapping[str, Any]], wanted: Column, name: str) -> Corpus:
    first_rows = list(islice(rows, _N_FIRST_ROWS))
    if not first_rows:
        raise SinklensError(f"{name} is empty: it has no rows to read. Add at least one.")
    names = list(dict.fromkeys(name for row in first_rows for name in row))
    column = wanted.find(names, name)
    if column is None:
        raise SinklensError(
            f"{name} has no column named text or messages. Choose one of {listing(names)} with "
            f"{option('column')}."
        )

    if wanted.chosen is None:
        _check_is_longest(column, first_rows, name)

    def cells() -> Iterator[Any]:
        for number, row in enumerate(chain(first_rows, rows), 1):
            if row and column not in row:
                raise SinklensError(wanted.missing(list(row), f"row {number} of {name}"))
            yield row.get(column)

    return corpus_of_rows(cells(), f"column {column} of {name}")


def _check_is_longest(column: str, rows: list[Mapping[str, Any]], name: str) -> None:
    """Refuse a column of text that was chosen by its name, if another holds much more."""
    lengths: Counter[str] = Counter()
    for row in rows:
        lengths.update({key: len(cell) for key, cell in row.items() if isinstance(cell, str)})
    if column in lengths and lengths[longest := max(lengths, key=lengths.__getitem__)] > (
        _MUCH_LONGER * lengths[column]
    ):
        raise SinklensError(
            f"In {name}, the column {longest} holds much more text than {column}. Say which to "
            f"read with {option('column')}."
        )


def corpus_of_rows(cells: Iterable[Any], name: str) -> Corpus:
    """Take each row as a document, unless the rows are the lines of one, as WikiText's are."""
    rows = (_text_or_turns(cell, f"row {number} of {name}") for number, cell in enumerate(cells, 1))
    first_rows = list(islice(rows, _N_FIRST_ROWS))
    all_rows = chain(first_rows, rows)
    if _are_lines(first_rows):
        return Corpus([_joined_lines(all_rows)], f"{name}, as the lines of one text")
    documents = (
        row if isinstance(row, Conversation) else [row]
        for row in all_rows
        if isinstance(row, Conversation) or row.strip()
    )
    are_chats = any(isinstance(row, Conversation) for row in first_rows)
    return Corpus(documents, f"the {'conversations' if are_chats else 'documents'} in {name}")


def _are_lines(rows: list[str | Conversation]) -> bool:
    """Whether each row is one line, and many are empty, as between paragraphs."""
    lines = [row for row in rows if isinstance(row, str) and "\n" not in row.strip()]
    n_empty = sum(not line.strip() for line in lines)
    return len(lines) == len(rows) and n_empty >= max(2, len(rows) / 10)


def _joined_lines(rows: Iterable[str | Conversation]) -> Iterator[str]:
    for index, row in enumerate(rows):
        if isinstance(row, Conversation):
            raise SinklensError(f"There is a conversation in {row.origin}, among lines of text.")
        yield _BETWEEN_ROWS + row if index else row


def _text_or_turns(cell: Any, where: str) -> str | Conversation:
    if isinstance(cell, str):
        if cell.startswith(('[{"role"', "[{'role'", '[{"content"', "[{'content'", '[{"from"')):
            raise SinklensError(
                f"The conversation in {where} is stored as a string, braces and all. Save it as a "
                "list of messages, in JSON lines or Parquet."
            )
        return cell
    if cell is None or (isinstance(cell, list) and not cell):
        return ""
    if isinstance(cell, list) and all(isinstance(message, dict) for message in cell):
        return Conversation([_turn(message, where) for message in cell], where)
    problem = getattr(cell, "reason", f"is of type {type(cell).__name__}, not text or messages")
    raise SinklensError(
        f"The value in {where} {problem}. Give each row one text, or choose another column with "
        f"{option('column')}."
    )


def _turn(message: dict[str, Any], where: str) -> tuple[str, str]:
    """Read a message in OpenAI's form or in ShareGPT's."""
    role, text = message.get("role", message.get("from")), message.get("content")
    if text is None:
        text = message.get("value")
    if isinstance(text, list) and all(isinstance(part, dict) and part.get("text") for part in text):
        text = "".join(part["text"] for part in text)
    if not (isinstance(role, str) and isinstance(text, str)) or message.get("tool_calls"):
        raise SinklensError(
            f"A message in {where} is not a role with its text: it has {listing(message)}. Write "
            'it as {"role": "user", "content": "..."}, with no images or calls of tools.'
        )
    return _SHAREGPT_ROLES.get(role, role), text
