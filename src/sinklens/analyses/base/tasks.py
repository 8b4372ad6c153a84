"""Between a study and an analysis: the study gives a `Job`, and gets back `Task`s to run."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import xarray as xr

from sinklens.analyses.base.conditions import Condition
from sinklens.analyses.base.interventions.arm import Arm
from sinklens.models.checkpoints.checkpoint import Checkpoint
from sinklens.models.config import ModelConfig
from sinklens.models.memory import Budget, Need
from sinklens.models.model import Model
from sinklens.prompts.fillers import Filler
from sinklens.prompts.pairs import Pair
from sinklens.prompts.windows import are_windows, make_windows

Results = dict[str, xr.Dataset]


@dataclass(frozen=True)
class Task:
    """Work that a study cuts into chunks of prompts, which it stores, resumes and shares out.

    Attributes:
        results: The names of the results that it gives.
        compute: Is called with the model, a chunk's pairs and the names of the results that the
            chunk lacks. A task that comes `after` another also gets that one's results.
        need: The memory that it takes.
        cost: Roughly how many times a token goes through a block. It sets the task's share of the
            progress bar.
        pairs: Its prompts. A task that reads only weights has none.
        chunk_size: The prompts of a chunk. It is None where they are judged together, so that the
            task is computed anew when they grow.
        decided_by: For each result, what decides its numbers besides settings, prompts and weights.
        after: The task whose results it reads.
        other_checkpoints: Those that it reads in place of the study's model.
        chunks_at_once: How many chunks can share one reading of a streamed model.
        n_examples: How many prompts must share the first chunk.
        n_consulted: How many of the study's prompts a chunk's numbers depend on, where those are
            more than its own. Every chunk is computed anew when they grow.
        label: Its name in the progress bar and in chunks' names. By default, its first result's.
    """

    results: Sequence[str]
    compute: Callable[..., Results]
    need: Need
    cost: int | float
    pairs: Sequence[Pair] = ()
    chunk_size: int | None = 1
    decided_by: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    after: "Task | None" = None
    other_checkpoints: Sequence[Checkpoint] = ()
    chunks_at_once: int = 1
    n_examples: int = 0
    n_consulted: int = 0
    label: str = ""

    @property
    def name(self) -> str:
        return self.label or self.results[0]


@dataclass(frozen=True)
class Job:
    """What a study asks of one analysis. No weight has been read yet.

    Attributes:
        name: The analysis's name.
        settings: Its section of the study file.
        study_keys: The values of the keys that it declares under that name.
        given: The study's keys, controls and analyses that the user wrote, and did not just get by
            default.
        checkpoint: The model's config and tokenizer. It can stand in for the model in `make_pairs`.
        budget: The memory that the study may take.
        pairs: The study's prompts, or the analysis's default ones.
        filler: The filler of those pairs.
        layout: The other options with which `make_pairs` made them.
        layers: The study's layers. None means all.
        controls: The study's controls.
        arm: The study's ARM, if it runs it.
        chunk_size: How many prompts a chunk holds, unless the analysis has reason for another size.
        reading: How the study's further files are read: their `encoding` and `delimiter`.
        has_server: Whether some analysis of the study asks a server.
        checkpoint_at: Gives another revision of the model.
        load_function: Gives the function that "mine.py:name" stands for, and a digest of its file.
        earlier: The main tasks of the analyses that this one `reads`, by name.
    """

    name: str
    settings: Any
    study_keys: Mapping[str, Any]
    given: Collection[str]
    checkpoint: Checkpoint
    budget: Budget
    pairs: list[Pair]
    filler: Filler
    layout: Mapping[str, Any]
    layers: Sequence[int] | None
    controls: Sequence[Condition]
    arm: Arm | None
    chunk_size: int
    reading: Mapping[str, str | None]
    has_server: bool
    checkpoint_at: Callable[[str], Checkpoint]
    load_function: Callable[[str], tuple[Callable[..., Any], dict[str, str]]]
    earlier: Mapping[str, Task]

    @property
    def cfg(self) -> ModelConfig:
        return self.checkpoint.cfg

    def text_windows(self, n_default: int) -> tuple[list[Pair], dict[str, str]]:
        """Return the study's windows of text, and the attributes to give their results.

        A study of prompts has none, and gets up to `n_default` of the embedded text. The analysis
        must have "window_tokens" among its `study_keys`.
        """
        if are_windows(self.pairs):
            return self.pairs, {}
        bos = self.layout["bos"] if "bos" in self.given else None
        n_tokens = self.study_keys["window_tokens"]
        windows = make_windows(self.checkpoint, None, n_tokens, bos, limit=n_default)
        return windows, {"own_prompts": str(windows[0].settings["prompt_set"])}

    def task(
        self,
        compute: Callable[[Model, list[Pair]], xr.Dataset],
        need: Need,
        cost: int | float,
        pairs: Sequence[Pair] = (),
        *,
        result: str | None = None,
        decided_by: Mapping[str, Any] | None = None,
    ) -> Task:
        """Make the task of one result, which by default is the analysis's main one."""
        name = result or self.name

        def compute_result(model: Model, chunk: list[Pair], _: Sequence[str]) -> Results:
            return {name: compute(model, chunk)}

        deciding = {name: decided_by or {}}
        return Task([name], compute_result, need, cost, pairs, self.chunk_size, deciding)
