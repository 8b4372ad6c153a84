"""The keys at the top of a study file. The command line's flags set the same keys.

Each analysis declares a section of its own. Those are checked in `sections.py`, which has to
import the analyses, and torch with them.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from sinklens.analyses import DEFAULT_ANALYSES, NAMES, ON_TEXT
from sinklens.analyses.base.settings import Section, Unkeyed
from sinklens.errors import SinklensError, check_choice, warn
from sinklens.prompts.fillers import Filler
from sinklens.prompts.pairing import JOINS, make_pairs, unseen_prompts
from sinklens.prompts.pairs import ALL_CONTROLS, CONTROLS, Pair
from sinklens.prompts.problems import N_PROBLEMS, TASKS, examples_and_problems
from sinklens.prompts.prompt import Prompt, as_turns
from sinklens.prompts.templates import DEFAULT_INSTRUCTION, PLACES
from sinklens.prompts.windows import make_windows
from sinklens.study.settings.reading import ReadingSettings
from sinklens.study.settings.user_code import split_name

_SHOTS_WITH_REASONING = 3


class FillerSettings(Section):
    text: str = " /"
    n_tokens: NonNegativeInt | None = 55
    kind: str = "repeat"
    seed: NonNegativeInt = 0
    ids: tuple[NonNegativeInt, ...] | NonNegativeInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _keep_a_prompts_own_text_whole(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("kind") in ("question", "reasoning"):
            return {"n_tokens": None} | given
        return given

    def make(self) -> Filler:
        return Filler(self.text, self.n_tokens, self.kind, self.seed, ids=self.ids)


class ArmSettings(Section):
    enabled: bool = True
    layer: int = 0
    c: float = 0.13
    q: float = 99.5
    seed: NonNegativeInt = 0


class Layout(Section):
    """How a prompt is written out. These are options of `make_pairs`, under the same names."""

    filler: FillerSettings = FillerSettings()
    place: str = "between"
    instruction: str = DEFAULT_INSTRUCTION
    chat_template: bool | None = None
    template: str | None = None
    bos: bool | None = True
    history: tuple[Any, ...] = ()
    chat_options: dict[str, Any] = Field(default_factory=dict)
    assistant_opening: str | None = None
    join: str = "ids"
    fill_examples: bool = False


def _is_on_text(analyses: object) -> bool:
    """Whether a study of these analyses needs a text and no prompts."""
    if not isinstance(analyses, list | tuple) or not analyses:
        return False
    return all(name in ON_TEXT for name in analyses)


def _whole_path(source: str) -> str:
    """Tell a file or a folder from a name on the hub, whatever the working directory is later."""
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else source


class Study(Layout, ReadingSettings):
    """A study's settings. The sections of its analyses are in `model_extra`, as they were given."""

    model_config = ConfigDict(extra="allow")

    # A run is tied to the weights themselves, and not to the name that they were given under.
    model: Unkeyed[Annotated[str, Field(min_length=1)]]
    revision: Unkeyed[str | None] = None
    dtype: str = "float32"
    device: Unkeyed[str | None] = None
    max_memory: Unkeyed[str | None] = None
    backend: Literal["auto", "transformers"] = "auto"
    trust_remote_code: Unkeyed[bool] = False

    # Each chunk is tied to the tokens of its own prompts, so that more can be added.
    prompts: Unkeyed[str | None] = None
    text: Unkeyed[str | None] = None
    window_tokens: Unkeyed[PositiveInt | None] = None
    task: Unkeyed[str | None] = None
    difficulty: Unkeyed[PositiveInt] = 2
    task_seed: Unkeyed[NonNegativeInt] = 0
    limit: Unkeyed[PositiveInt | None] = None
    examples: Unkeyed[str | None] = None
    examples_split: Unkeyed[str | None] = None
    shots: Unkeyed[NonNegativeInt | None] = None

    analyses: Unkeyed[tuple[str, ...]] = DEFAULT_ANALYSES
    layers: tuple[int, ...] | None = None
    controls: tuple[str, ...] = CONTROLS
    arm: ArmSettings = ArmSettings()
    chunk_size: Unkeyed[PositiveInt] = 32

    # Each of these is part of the identity of the one analysis that reads it.
    baseline: Unkeyed[Literal["plain", "position"]] = "plain"
    relations: Unkeyed[tuple[str, ...] | None] = None
    options: Unkeyed[dict[str, dict[str, Any]]] = Field(default_factory=dict)

    # These change the report alone.
    title: Unkeyed[str | None] = None
    heads: Unkeyed[tuple[tuple[int, int], ...] | None] = None
    skip_first_token: Unkeyed[bool] = False
    layer_ranges: Unkeyed[PositiveInt | tuple[NonNegativeInt, ...]] = 4

    _given: frozenset[str] = frozenset()

    @model_validator(mode="wrap")
    @classmethod
    def _note_what_is_given(cls, given: Any, validate: Any) -> "Study":
        study = validate(given)
        if isinstance(given, dict):
            study._given = frozenset([*given.get("analyses", ()), *given.get("controls", ())])
        return study

    @model_validator(mode="before")
    @classmethod
    def _leave_the_bos_of_windows_to_the_tokenizer(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if _is_on_text(given.get("analyses")) or given.get("text") is not None:
            return {"bos": None} | given
        return given

    @model_validator(mode="before")
    @classmethod
    def _give_reasoning_alone_its_own_filler(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("analyses") in (["reasoning"], ("reasoning",)):
            return given | {"filler": {"kind": "reasoning"}}
        return given

    def at_revision(self, revision: str) -> "Study":
        """Return the study of a revision. A local model's revisions are folders within its own."""
        folder = Path(self.model).expanduser()
        if folder.is_dir():
            return self.model_copy(update={"model": str(folder / revision), "revision": None})
        return self.model_copy(update={"revision": revision})

    def names(self, part: str) -> bool:
        """Whether an analysis or a control was asked for by name, not by default or by "all"."""
        return part in self._given

    def as_given(self) -> dict[str, Any]:
        """Return the settings that were given, as JSON values, with the whole path of each file."""
        given = self.model_dump(mode="json", exclude_unset=True)
        # What comes with "all" is skipped where it cannot be done, and what is named is refused.
        if self.names("all") and set(NAMES) <= set(self.analyses):
            given["analyses"] = ["all", *filter(self.names, self.analyses)]
        for key in ("model", "prompts", "text", "examples"):
            if given.get(key):
                given[key] = _whole_path(given[key])
        if self.relations:
            given["relations"] = [_whole_path(name) for name in self.relations]
        return given

    @field_validator("analyses")
    @classmethod
    def _known_analyses(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        """Put the built-in analyses in one order, so that shards agree on their chunks."""
        if not names:
            raise SinklensError(f"No analysis was chosen. Choose from: {', '.join(NAMES)}.")
        files = [name for name in dict.fromkeys(names) if split_name(name)]
        for name in names:
            if name not in files:
                check_choice("analysis (or a .py file)", name, [*NAMES, "all"])
        return (*(name for name in NAMES if name in names or "all" in names), *files)

    @field_validator("controls")
    @classmethod
    def _known_controls(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if not split_name(name):
                check_choice("control (or a .py file)", name, ALL_CONTROLS)
        return tuple(dict.fromkeys(names))

    def model_post_init(self, context: Any) -> None:
        check_choice("place", self.place, PLACES)
        check_choice("join", self.join, JOINS)
        self.filler.make()
        as_turns(self.history)
        if self.reads_windows and (self.prompts or self.task):
            raise SinklensError(
                "This study is measured on windows of a text. Give that as --text, and leave "
                "--prompts and --task out."
            )
        if self.task is not None:
            check_choice("task", self.task, TASKS)
        if self.shots and not (self.examples or self.draws_from_task):
            raise SinklensError(
                f"This study shows {self.shots} solved examples first. Give --examples a file of "
                "them, or for none give --shots 0 --no-fill-examples."
            )
        if self.examples_split and not self.examples:
            raise SinklensError("--examples-split chooses a part of --examples. Give that too.")
        if self.relations and "census" not in self.analyses:
            raise SinklensError("Relations are scored by the census. Add it to the analyses.")

    @property
    def has_prompts(self) -> bool:
        """Whether the study says what to ask. If not, an analysis may ask prompts of its own."""
        return self.prompts is not None or self.task is not None or self.reads_windows

    @property
    def reads_windows(self) -> bool:
        return self.text is not None or _is_on_text(self.analyses)

    @property
    def input_files(self) -> list[str | None]:
        return [self.prompts, self.examples, self.text]

    @property
    def draws_from_task(self) -> bool:
        """A prompt file comes before a task, so that it can be given to a bundled study."""
        return self.task is not None and self.prompts is None

    def _generated(self, n_problems: int) -> tuple[list[Prompt], list[Prompt]]:
        return examples_and_problems(str(self.task), n_problems, self.difficulty, self.task_seed)

    def read_prompts(self) -> list[Prompt]:
        """Return the prompts. A corpus has none, since only a tokenizer can cut it."""
        if self.reads_windows:
            return []
        if self.draws_from_task:
            _, prompts = self._generated(self.limit or N_PROBLEMS)
        else:
            prompts = self.read_prompt_file(self.prompts)
        return list(unseen_prompts(prompts, self.read_examples()).values())[: self.limit]

    def read_examples(self) -> list[Prompt]:
        examples: list[Prompt] = []
        if self.examples:
            examples = self.read_example_file(self.examples, self.examples_split, self.prompts)
        elif self.draws_from_task and self.shots:
            examples, _ = self._generated(1)
        elif self.draws_from_task and self.shots is None and self.filler.kind == "reasoning":
            examples = self._generated(1)[0][:_SHOTS_WITH_REASONING]
        if len(examples) < (self.shots or 0):
            source = self.examples or "a task"
            raise SinklensError(
                f"{self.shots} shots were asked for, but {source} has {len(examples)}."
            )
        return examples[: self.shots]

    @property
    def uses_reasoning(self) -> bool:
        return self.filler.kind == "reasoning"

    def given_reasoning_of(self, prompts: list[Prompt]) -> "Study":
        """Return the study, cut down to `reasoning` if the model must first write some of it."""
        is_lacking = not all(prompt.reasoning for prompt in prompts)
        if not (is_lacking and self.filler.kind == "reasoning" and "reasoning" in self.analyses):
            return self
        if others := [name for name in self.analyses if name != "reasoning"]:
            warn(
                f"Skipping {', '.join(others)}: the model first writes its own reasoning. To run "
                "them on that, give this run's reasoning.jsonl as --prompts, with another --out."
            )
        filler = self.filler.model_copy(update={"n_tokens": 0})
        return self.model_copy(update={"analyses": ("reasoning",), "filler": filler})

    def pair_options(self) -> dict[str, Any]:
        """Return the options of `make_pairs`, but for the filler."""
        layout = self.model_dump(include=set(Layout.model_fields) - {"filler"})
        return layout | {"bos": self.bos is not False, "examples": self.read_examples()}

    def make_pairs(self, model: Any, prompts: list[Prompt]) -> list[Pair]:
        if self.reads_windows:
            corpus = self.open_corpus(self.text)
            return make_windows(model, corpus, self.window_tokens, self.bos, limit=self.limit)
        return make_pairs(model, prompts, self.filler.make(), **self.pair_options())
