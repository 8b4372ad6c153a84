"""The one reader of prompt, relation and label files, in the forms that people save them in."""

from sinklens.prompts.tables.columns import Column
from sinklens.prompts.tables.formats import read_table
from sinklens.prompts.tables.table import Table

__all__ = ["Column", "Table", "read_table"]
