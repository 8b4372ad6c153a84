"""Conditions: the versions of a prompt that an analysis compares.

The plain run, the filled run, each control and ARM are all `Condition`s. One gives each pair the
tokens and any mask under its name, and gives the engine any edits to make as the model runs.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from jaxtyping import Float
from torch import Tensor

from sinklens.analyses.base.arm import Arm
from sinklens.engine.runs import Edit
from sinklens.errors import SinklensError, check_choice, explained, warn
from sinklens.models.config import ModelConfig
from sinklens.models.model import Model
from sinklens.models.parts import ModelOrCheckpoint, Part, missing_part
from sinklens.prompts.fillers import Filler
from sinklens.prompts.masks import HiddenKeys, KeyMask
from sinklens.prompts.pairs import ALL_CONTROLS, CONTROLS, Pair, check_aligned, check_fits
from sinklens.prompts.tokens import tokenizer_of
from sinklens.results.noise import NOISE

_RESERVED_NAMES = ("plain", "filled", "arm", *ALL_CONTROLS)


@dataclass(frozen=True)
class Condition:
    """A control of your own: the prompt with another filler, under some hooks, or both.

    Args:
        name: Its label in results and figures.
        filler: What stands in the filler's place. With none, it is the plain prompt. Without a
            length, it takes that of the pairs' filler.
        hooks: (name, function) pairs, as TransformerLens's `run_with_hooks` takes them. A function
            in the name's place chooses every hook for which it returns True. Each prompt then runs
            whole and alone, so a hook may index positions.
    """

    name: str
    filler: Filler | None = None
    hooks: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip() or self.name in _RESERVED_NAMES:
            raise SinklensError(
                f"A condition cannot be named {self.name!r}. Give it a name other than "
                f"{', '.join(_RESERVED_NAMES)}."
            )
        if not isinstance(self.filler, Filler | None):
            raise SinklensError(
                f"Expected a Filler, got {self.filler!r}. Write sinklens.Filler({self.filler!r})."
            )
        object.__setattr__(self, "hooks", tuple(self.hooks))
        for hook in self.hooks:
            if not (isinstance(hook, tuple | list) and len(hook) == 2 and callable(hook[1])):
                raise SinklensError(
                    f'The hooks of {self.name!r} must be a list like [("blocks.3.attn.hook_q", '
                    f"function)]; got {hook!r}."
                )

    @property
    def changes_the_model(self) -> bool:
        """Whether it is more than another prompt, so that a server cannot run it."""
        return bool(self.hooks)

    def obstacle(self, model: ModelOrCheckpoint, pairs: Sequence[Pair]) -> str | None:
        """Say why it cannot be run for this model and these pairs, or return None."""
        return None

    def changes_nothing(self, model: Model) -> bool:
        """Whether this model already does to itself what the condition would do."""
        return False

    def prepare(self, model: Any, pairs: Sequence[Pair]) -> list[Pair]:
        """Return the pairs, with this condition's tokens beside their others."""
        if self.filler is None:
            return [self._with_tokens(pair, pair.fillers["plain"]) for pair in pairs]
        check_aligned(pairs, same_prefix=False)
        if self.filler.kind == "question" and any(pair.prefix_parts for pair in pairs):
            raise SinklensError(
                f"The filler of {self.name!r} repeats the question, so it cannot go in the "
                "examples. Choose another kind, or leave fill_examples out."
            )
        filler_ids, prepared_pairs = cache(partial(self.filler.ids, tokenizer_of(model))), []
        for pair in pairs:
            question = pair.prompt.question if self.filler.kind == "question" else ""
            ids = filler_ids(len(pair.fillers["filled"]), question)
            prepared_pairs.append(self._with_tokens(pair, ids))
            check_fits(model.cfg, prepared_pairs[-1])
        return prepared_pairs

    def _with_tokens(self, pair: Pair, ids: tuple[int, ...]) -> Pair:
        return replace(pair, fillers={**pair.fillers, self.name: ids})

    def describe(self, model: Model, pair: Pair) -> str:
        """Say what it is, for a result's attributes. A built-in one needs no words."""
        words = ["no filler"]
        if self.filler:
            words = [self.filler.describe(len(pair.fillers[self.name]))]
        edits = self.edits(model)
        words += [f"hook on {_full_name(edit)}" for edit in edits[:3]]
        return ", ".join(words) + (f" and {len(edits) - 3} more" if edits[3:] else "")

    def edits(self, model: Model) -> list[Edit]:
        """Return the changes to activations that the engine makes as the model runs."""
        edits = []
        for chosen, function in self.hooks:
            if callable(chosen):
                names = list(filter(chosen, model.hook_dict))
            else:
                check_choice(f"hook (of the condition {self.name!r})", chosen, model.hook_dict)
                names = [chosen]
            if not names:
                raise SinklensError(f"A filter of the condition {self.name!r} chooses no hook.")
            for name in names:
                _check_active(model.cfg, name)
                in_block = name.startswith("blocks.")
                layer, point = name.split(".", 2)[1:] if in_block else (None, name)
                change = partial(self._call, function, model.hook_dict[name])
                edits.append(
                    Edit(None if layer is None else int(layer), point, change, is_user_hook=True)
                )
        return edits

    def _call(
        self, function: Callable[..., Any], point: Any, activation: Float[Tensor, "..."], _: object
    ) -> Float[Tensor, "..."] | None:
        where = f"The hook on {point.name} of the condition {self.name!r}"
        try:
            changed = function(activation, hook=point)
        except Exception as error:
            raise SinklensError(f"{where} raised {explained(error)}") from error
        if changed is not None and getattr(changed, "shape", None) != activation.shape:
            raise SinklensError(
                f"{where} must return None or a tensor of the shape that it gets, "
                f"{tuple(activation.shape)}."
            )
        return changed


@dataclass(frozen=True)
class BuiltInCondition(Condition):
    """A condition whose tokens, and any mask, `make_pairs` has put into every pair."""

    masks_keys: bool = False

    def __post_init__(self) -> None:
        """It may have a reserved name."""

    @property
    def changes_the_model(self) -> bool:
        return self.masks_keys

    def obstacle(self, model: ModelOrCheckpoint, pairs: Sequence[Pair]) -> str | None:
        if not self.is_spelled_in(pairs):
            return "its tokenizer has no tokens for that control's text"
        return missing_part(model, [Part.KEY_MASKS]) if self.masks_keys else None

    def is_spelled_in(self, pairs: Sequence[Pair]) -> bool:
        return all(self.name in pair.fillers for pair in pairs)

    def prepare(self, model: Any, pairs: Sequence[Pair]) -> list[Pair]:
        return list(pairs)

    def describe(self, model: Model, pair: Pair) -> str:
        return ""


@dataclass(frozen=True)
class ArmCondition(BuiltInCondition):
    """The plain prompt, with ARM applied to one layer's MLP."""

    name: str = "arm"
    arm: Arm = field(default_factory=Arm)

    @property
    def changes_the_model(self) -> bool:
        return True

    def edits(self, model: Model) -> list[Edit]:
        return [self.arm.edit(model)]


@dataclass(frozen=True)
class BlindCondition(BuiltInCondition):
    """The filled prompt, where the filler cannot see the question. Later tokens see everything."""

    name: str = "blind"
    masks_keys: bool = True

    def is_spelled_in(self, pairs: Sequence[Pair]) -> bool:
        return True

    def prepare(self, model: Any, pairs: Sequence[Pair]) -> list[Pair]:
        check_aligned(pairs, same_prefix=False)
        blinded = []
        for pair in pairs:
            filler = range(*pair.filler_span)
            # The first token stays in sight: it is the sink, without which a model breaks down.
            question = range(max(pair.asked_when_filled.start, 1), filler.start)
            mask = KeyMask((HiddenKeys(question, filler),), skips_tokens=True)
            masks = {**pair.masks, self.name: mask}
            blinded.append(replace(self._with_tokens(pair, pair.fillers["filled"]), masks=masks))
        return blinded


PLAIN, FILLED = BuiltInCondition("plain"), BuiltInCondition("filled")
POSITION = BuiltInCondition("position", masks_keys=True)
"""The filler is there but hidden from later tokens, so that only their positions change."""
_BUILT_IN_CONTROLS = {
    control.name: control
    for control in (
        POSITION,
        BuiltInCondition("other_filler"),
        BuiltInCondition("prose"),
        BlindCondition(),
    )
}

Controls = Iterable[str | Condition] | str | Condition | bool | None

_SWITCHES = {
    "hook_result": "use_attn_result",
    "hook_attn_in": "use_attn_in",
    "hook_mlp_in": "use_hook_mlp_in",
    **dict.fromkeys(("hook_q_input", "hook_k_input", "hook_v_input"), "use_split_qkv_input"),
}


def _check_active(cfg: ModelConfig, name: str) -> None:
    """TransformerLens lists some hooks that it never calls until they are switched on."""
    switch = _SWITCHES.get(name.rpartition(".")[2])
    if switch and not getattr(cfg, switch):
        raise SinklensError(f"{name} is never called unless you set model.cfg.{switch} = True.")


def _full_name(edit: Edit) -> str:
    return edit.hook_name if edit.layer is None else f"blocks.{edit.layer}.{edit.hook_name}"


def as_conditions(controls: Controls) -> list[Condition]:
    """Turn what a caller gave as `controls` into conditions, each once. True means all built in."""
    if controls is None or isinstance(controls, bool):
        controls = CONTROLS if controls else ()
    by_name: dict[str, Condition] = {}
    for control in [controls] if isinstance(controls, str | Condition) else controls:
        if not isinstance(control, Condition):
            check_choice("control", control, _BUILT_IN_CONTROLS)
            control = _BUILT_IN_CONTROLS[control]
        if by_name.setdefault(control.name, control) != control:
            raise SinklensError(f"Two conditions are named {control.name!r}. Rename one.")
    return list(by_name.values())


def spelled_controls(controls: Controls, pairs: Sequence[Pair]) -> list[Condition]:
    """Leave out, with a warning, the built-in controls whose text the tokenizer cannot spell."""
    kept = []
    for control in as_conditions(controls):
        if isinstance(control, BuiltInCondition) and not control.is_spelled_in(pairs):
            warn(
                f"The control {control.name} is left out: this tokenizer has no tokens for its "
                "text."
            )
        else:
            kept.append(control)
    return kept


def noise_conditions(n_seeds: int) -> list[Condition]:
    """Make random fillers that differ in their seed alone, which should mean nothing."""
    if n_seeds not in range(17) or n_seeds == 1:
        raise SinklensError(f"noise_seeds must be 0, or from 2 to 16; got {n_seeds!r}.")
    # Far from any seed that the filler itself is likely to have.
    fillers = [Filler(kind="random", seed=10**9 + n) for n in range(n_seeds)]
    return [Condition(f"{NOISE}{n}", filler) for n, filler in enumerate(fillers, 1)]


def prepared(model: Any, pairs: Sequence[Pair], conditions: Iterable[Condition]) -> list[Pair]:
    """Return the pairs with the tokens and masks of all these conditions."""
    pairs = list(pairs)
    for condition in conditions:
        pairs = condition.prepare(model, pairs)
    return pairs
