"""Prompt sets: the embedded default, or a file of JSON lines."""

import json
from pathlib import Path

from sinklens.prompts.prompt import Prompt

DEFAULT_PROBLEMS = Path(__file__).parent / "data" / "problems.jsonl"


def read_prompts(source: str | Path | None = None) -> list[Prompt]:
    """Read questions and their answers, as written. With no source, the default problems."""
    path = DEFAULT_PROBLEMS if source is None else Path(source)
    with path.open(encoding="utf-8") as lines:
        records = [json.loads(line) for line in lines]
    return [
        Prompt(record["question"], record.get("answer"), f"row {number} of {path.name}")
        for number, record in enumerate(records, 1)
    ]
