"""The step of training that a checkpoint's name gives."""

import re

_CHECKPOINT = re.compile(r"(?:checkpoint-|step[-_]?)(\d+)")
# As in Pythia's "step1000", OLMo's "stage1-step1000-tokens5B" and SmolLM2's "step-125000".
_STEP = re.compile(r"step[-_]?(\d+)(?![\da-z])", re.IGNORECASE)


def is_checkpoint(name: str) -> bool:
    """Whether a folder's name is a step alone, such as a Trainer's "checkpoint-500"."""
    return _CHECKPOINT.fullmatch(name) is not None


def step_of(name: str) -> int | None:
    found = _CHECKPOINT.fullmatch(name) or _STEP.search(name)
    return int(found[1]) if found else None
