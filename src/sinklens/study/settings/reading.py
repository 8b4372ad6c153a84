"""The keys of a study file that say how its prompts and its examples are read."""

import warnings
from typing import Any, Literal

from sinklens.analyses.base.settings import Section, Unkeyed
from sinklens.errors import SinklensError
from sinklens.prompts.prompt import Prompt
from sinklens.prompts.reading.prompts import read_prompts
from sinklens.prompts.reading.reasoning_columns import UnreadReasoning
from sinklens.prompts.reading.tables import option
from sinklens.prompts.reading.texts import Corpus, open_corpus


class ReadingSettings(Section):
    """These are the options of `read_prompts`, under the same names.

    They are unkeyed because each chunk is tied to its prompts as they were read.
    """

    column: Unkeyed[str | None] = None
    answer_column: Unkeyed[str | None] = None
    reasoning_column: Unkeyed[str | None] = None
    context_column: Unkeyed[str | None] = None
    choices_column: Unkeyed[str | None] = None
    answer_base: Unkeyed[Literal[0, 1] | None] = None
    split: Unkeyed[str | None] = None
    subset: Unkeyed[str | None] = None
    encoding: Unkeyed[str | None] = None
    delimiter: Unkeyed[str | None] = None
    header: Unkeyed[str | None] = None
    ignore_columns: Unkeyed[str | None] = None
    skip_bad_rows: Unkeyed[bool] = False
    intermediate_columns: Unkeyed[str | None] = None

    @property
    def uses_reasoning(self) -> bool:
        return False

    def read_prompt_file(self, source: str | None) -> list[Prompt]:
        return self._read(source, self._options())

    def read_example_file(
        self, source: str, split: str | None, prompt_source: str | None
    ) -> list[Prompt]:
        """The examples have the prompts' columns, and a split of their own."""
        options = self._options()
        options["split"] = split
        if source != prompt_source:
            options["subset"] = None
        if (source, split) != (prompt_source, self.split):
            options["intermediate_columns"] = None
        try:
            return self._read(source, options)
        except SinklensError as error:
            # The reader's advice is worded for prompts.
            raise SinklensError(str(error).replace(option("split"), "--examples-split")) from error

    def open_corpus(self, source: str | None) -> Corpus:
        names = {"column", "split", "subset", "encoding", "delimiter", "header"}
        return open_corpus(source, **self.model_dump(include=names))

    def _read(self, source: str | None, options: dict[str, Any]) -> list[Prompt]:
        """Reasoning that cannot be read stops a study that uses it, and is nothing to others."""
        action: Literal["error", "ignore"] = "error" if self.uses_reasoning else "ignore"
        try:
            with warnings.catch_warnings(action=action, category=UnreadReasoning):
                return read_prompts(source, **options)
        except UnreadReasoning as unread:
            raise SinklensError(str(unread)) from None

    def _options(self) -> dict[str, Any]:
        return self.model_dump(include=set(ReadingSettings.model_fields))
