"""Prompt sets: the embedded default, a file, or a Hugging Face data set."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from sinklens.errors import SinklensError
from sinklens.prompts.prompt import Prompt
from sinklens.prompts.reading.files import read_table
from sinklens.prompts.reading.hub import is_hub_name, read_dataset, read_hub
from sinklens.prompts.reading.layouts import ANSWER, QUESTION, Layout, as_prompts
from sinklens.prompts.reading.tables import option

DEFAULT_PROBLEMS = Path(__file__).parents[1] / "data" / "problems.jsonl"
DEFAULT_CHOICES = DEFAULT_PROBLEMS.with_name("choices.jsonl")
"""48 easy model-written questions, with each letter right 12 times."""
CHOICES_TEMPLATE = "Question: {question}\n{choices}{filler}Answer:"
_EMBEDDED = {
    DEFAULT_PROBLEMS: "sinklens's model-written maths problems",
    DEFAULT_CHOICES: "sinklens's model-written multiple-choice questions",
}


def read_prompts(
    source: Any = None,
    *,
    column: str | None = None,
    answer_column: str | None = None,
    context_column: str | None = None,
    choices_column: str | None = None,
    answer_base: int | None = None,
    split: str | None = None,
    subset: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    header: str | None = None,
    ignore_columns: str | None = None,
    skip_bad_rows: bool = False,
    intermediate_columns: str | None = None,
    reasoning_column: str | None = None,
) -> list[Prompt]:
    """Read problems, with their choices and answers, as strings, as they were written.

    Args:
        source: A path to a JSONL, JSON, CSV, TSV, xlsx, Parquet or text file; a
            `datasets.Dataset` or `DatasetDict`; or the name of a data set on the hub. With none,
            the 64 model-written maths problems that ship with the package.
        column: The questions' column, where it is not question, problem, prompt or text.
        answer_column: The answers' column, where it is not answer. "" reads no answers.
        context_column: A column of text that goes before the question, where it is not context,
            passage or body, or several separated by commas. "" reads none.
        choices_column: The choices' column, or several separated by commas. "" reads none.
        answer_base: What numbered answers count from, 0 or 1, where the column does not show it.
        split: A data set's split, a workbook's sheet, or the key of a list in a JSON object.
        subset: A hub data set's configuration, such as "main" for GSM8K.
        encoding: A text file's encoding, where it is not Unicode.
        delimiter: What separates a text file's values, where its header does not show it.
        header: The names of the columns of a table that has no header, such as "question,answer".
        ignore_columns: Columns that are no part of the problem, separated by commas.
        skip_bad_rows: Whether to leave out, with a warning, the rows that cannot be read.
        intermediate_columns: The columns that each hold an intermediate, separated by commas.
            A column named intermediates, of objects such as {"sum": 7}, is read by itself.
        reasoning_column: The column of the steps that lead to the answer, where it is not
            reasoning, cot, chain_of_thought, rationale, explanation or steps. "" reads no column.
    """
    if answer_base not in (None, 0, 1):
        raise SinklensError(f"{option('answer_base')} is 0 or 1, not {answer_base!r}.")
    question, answer = replace(QUESTION, chosen=column), replace(ANSWER, chosen=answer_column)
    # These show which row is the header.
    columns = [question] if answer_column == "" else [question, answer]
    source = DEFAULT_PROBLEMS if source is None else source
    if isinstance(source, str) and is_hub_name(source, bool(split or subset)):
        table = read_hub(source, split, subset)
        set_name = " ".join(filter(None, (source, subset, split)))
    elif subset is not None:
        raise SinklensError(
            f"Only a data set on the hub has subsets, and {source} is not the name of one. "
            f"Leave out {option('subset')}."
        )
    elif isinstance(source, str | Path):
        names = [name.strip() for name in header.split(",")] if header else []
        table = read_table(
            source, columns, header=names, split=split, encoding=encoding, delimiter=delimiter
        )
        # Results name their prompts, and are shared, so the folder is left out.
        set_name = _EMBEDDED.get(Path(source)) or Path(source).name
    else:
        table, set_name = read_dataset(source, split), "the data set"
    layout = Layout(
        column,
        answer_column,
        context_column,
        choices_column,
        answer_base,
        ignore_columns,
        skip_bad_rows,
        intermediate_columns,
        reasoning_column,
    )
    return [replace(prompt, source=set_name) for prompt in as_prompts(table, layout)]
