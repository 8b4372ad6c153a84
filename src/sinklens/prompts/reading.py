"""Prompt sets: the embedded default, a file, or a Hugging Face data set."""

from pathlib import Path
from typing import Any, cast

from sinklens.errors import SinklensError
from sinklens.prompts.hub import is_hub_name, read_dataset, read_hub
from sinklens.prompts.prompt import Prompt
from sinklens.prompts.tables import Column, read_table
from sinklens.prompts.tables.columns import option

DEFAULT_PROBLEMS = Path(__file__).parent / "data" / "problems.jsonl"


def read_prompts(
    source: Any = None,
    *,
    column: str | None = None,
    answer_column: str | None = None,
    split: str | None = None,
    subset: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
) -> list[Prompt]:
    """Read questions and their answers, as strings, as they were written.

    Args:
        source: A path to a JSONL, JSON, CSV, TSV, xlsx, Parquet or text file; a
            `datasets.Dataset` or `DatasetDict`; or the name of a data set on the hub. With none,
            the 64 model-written maths problems that ship with the package.
        column: The questions' column, where it is not question, problem, prompt or text.
        answer_column: The answers' column, where it is not answer. "" reads no answers.
        split: A data set's split, a workbook's sheet, or the key of a list in a JSON object.
        subset: A hub data set's configuration, such as "main" for GSM8K.
        encoding: A text file's encoding, where it is not Unicode or Windows-1252.
        delimiter: What separates a text file's values, where its header does not show it.
    """
    columns = _columns(column, answer_column)
    source = DEFAULT_PROBLEMS if source is None else source
    if isinstance(source, str) and is_hub_name(source, bool(split or subset)):
        table = read_hub(source, columns, split, subset)
    elif subset is not None:
        raise SinklensError(
            f"Only a data set on the hub has subsets, and {source} is not the name of one. "
            f"Leave out {option('subset')}."
        )
    elif isinstance(source, str | Path):
        table = read_table(source, columns, split=split, encoding=encoding, delimiter=delimiter)
    else:
        table = read_dataset(source, columns, split)
    questions = cast(list[str], table.columns["question"])
    answers = table.columns.get("answer", [None] * len(questions))
    return [
        Prompt(question, answer, table.origin(index))
        for index, (question, answer) in enumerate(zip(questions, answers, strict=True))
    ]


def _columns(column: str | None, answer_column: str | None) -> list[Column]:
    question = Column(
        "question",
        aliases=("problem", "prompt", "text"),
        fallbacks=("questions", "problems", "prompts"),
        chosen=column,
        option="column",
    )
    # MATH-500 has both an answer and a solution, and there is no doubt which is meant.
    answer = Column(
        "answer",
        fallbacks=("answers", "solution", "target"),
        required=False,
        chosen=answer_column,
        option="answer_column",
    )
    return [question] if answer_column == "" else [question, answer]
