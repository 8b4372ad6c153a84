"""Conditions: the versions of a prompt that an analysis compares.

A condition is a name, a filler and any number of interventions. The plain run, the filled run, each
control and ARM are all conditions.
"""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache, partial, reduce
from numbers import Integral
from operator import or_
from typing import Any

import numpy as np

from sinklens.analyses.base.inputs import as_list
from sinklens.analyses.base.interventions.hooks import Hooks
from sinklens.analyses.base.interventions.intervention import Intervention
from sinklens.analyses.base.interventions.keys import BlindFiller, HideFiller, HideKeys, KeepWindow
from sinklens.analyses.base.interventions.quantize import LARGEST_LEVEL, Quantize
from sinklens.engine.spans import Changes
from sinklens.errors import SinklensError, check_choice, warn
from sinklens.models.masks import NO_MASK, KeyMask
from sinklens.models.model import Model
from sinklens.models.parts import ModelOrCheckpoint
from sinklens.prompts.fillers import Filler
from sinklens.prompts.pairs import (
    ALL_CONTROLS,
    CONTROLS,
    Pair,
    check_aligned,
    check_fits,
    lack_filler,
)
from sinklens.prompts.tokens import tokenizer_of
from sinklens.results.noise import NOISE

_BUILT_IN_NAMES = ("plain", "filled", "arm", *ALL_CONTROLS)
_MOST_NOISE_SEEDS = 16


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
        interventions: What is done to the model, in order. `combine` gathers those of several
            conditions.
        tokens_of: The built-in condition whose tokens it has, in place of a `filler`.
    """

    name: str
    filler: Filler | None = None
    hooks: Sequence[Any] = ()
    _: KW_ONLY
    interventions: Sequence[Intervention] = ()
    tokens_of: str | None = None

    def __post_init__(self) -> None:
        if self.tokens_of is None:
            _check_name(self.name)
        if not isinstance(self.filler, Filler | None):
            raise SinklensError(
                f"Expected a Filler, got {self.filler!r}. Write sinklens.Filler({self.filler!r})."
            )
        hooks, interventions = Hooks(self.name, tuple(self.hooks)), tuple(self.interventions)
        if hooks.hooks:
            others = [other for other in interventions if not isinstance(other, Hooks)]
            interventions = (hooks, *others)
        object.__setattr__(self, "hooks", hooks.hooks)
        object.__setattr__(self, "interventions", interventions)

    @property
    def is_built_in(self) -> bool:
        return self.name in _BUILT_IN_NAMES

    def is_spelled_in(self, pairs: Sequence[Pair]) -> bool:
        """Whether the tokenizer had tokens for the built-in control whose tokens this one has."""
        return all((self.tokens_of or "plain") in pair.fillers for pair in pairs)

    def obstacle(self, model: ModelOrCheckpoint, pairs: Sequence[Pair]) -> str | None:
        """Say why it cannot be run for this model and these pairs, or return None."""
        if not self.is_spelled_in(pairs):
            return "its tokenizer has no tokens for that control's text"
        takes_filler = self.tokens_of not in (None, "plain") and not self.is_built_in
        if takes_filler and not any(pair.fillers["filled"] for pair in pairs):
            return f'it is combined with "{self.tokens_of}", and this text has no filler'
        if self.filler is None:
            # An intervention on positions is judged on this condition's own tokens.
            tokens = self.tokens_of or "plain"
            pairs = [_with_tokens(pair, "filled", pair.fillers[tokens]) for pair in pairs]
        reasons = (intervention.obstacle(model, pairs) for intervention in self.interventions)
        return next(filter(None, reasons), None)

    def changes_nothing(self, model: Model) -> bool:
        """Whether it has interventions, and yet must equal the plain run on this model."""
        if self.filler or self.tokens_of or not self.interventions:
            return False
        return all(intervention.changes_nothing(model) for intervention in self.interventions)

    def has_idle_window(self, n_tokens: int) -> bool:
        """Whether it has a window that holds every key of a prompt of this length."""
        return any(
            isinstance(window, KeepWindow) and window.n_keys + window.first >= n_tokens
            for window in self.interventions
        )

    def prepare(self, model: Any, pairs: Sequence[Pair]) -> list[Pair]:
        """Return the pairs, with this condition's tokens beside their others."""
        if self.filler is None:
            tokens = self.tokens_of or "plain"
            return [_with_tokens(pair, self.name, pair.fillers[tokens]) for pair in pairs]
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
            prepared_pairs.append(_with_tokens(pair, self.name, ids))
            check_fits(model.cfg, prepared_pairs[-1])
        return prepared_pairs

    def mask(self, pair: Pair) -> KeyMask:
        """Return all that its interventions hide from attention, in a pair that has its tokens."""
        masks = (intervention.mask(pair, self.name) for intervention in self.interventions)
        return reduce(or_, masks, NO_MASK)

    def changes(self, model: Model) -> Changes:
        """Return what the engine is to do to the model under this condition."""
        edits = [edit for intervention in self.interventions for edit in intervention.edits(model)]
        return Changes(edits, self.mask)

    def describe(self, model: Model, pair: Pair) -> str:
        """Say what it is, for a result's attributes."""
        phrases = [intervention.describe(model) for intervention in self.interventions]
        if self.filler:
            length: int | str = len(pair.fillers[self.name])
            # One pair's length does not stand for all where each has its own.
            if self.filler.n_tokens is None and isinstance(pair.settings["filler_tokens"], str):
                length = pair.settings["filler_tokens"]
            phrases.insert(0, self.filler.describe(length))
        elif self.tokens_of not in (None, "plain"):
            phrases.insert(0, f"the tokens of the {self.tokens_of} run")
        elif pair.fillers["filled"] or not phrases:
            phrases.insert(0, "no filler")
        return ", ".join(phrases)


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name.strip() or name in _BUILT_IN_NAMES:
        raise SinklensError(
            f"A condition cannot be named {name!r}. Give it a name other than "
            f"{', '.join(_BUILT_IN_NAMES)}."
        )


def _with_tokens(pair: Pair, condition: str, ids: tuple[int, ...]) -> Pair:
    return replace(pair, fillers={**pair.fillers, condition: ids})


PLAIN, FILLED = Condition("plain", tokens_of="plain"), Condition("filled", tokens_of="filled")
POSITION = Condition("position", interventions=[HideFiller()], tokens_of="position")
BUILT_IN = {
    condition.name: condition
    for condition in (
        PLAIN,
        FILLED,
        POSITION,
        Condition("other_filler", tokens_of="other_filler"),
        Condition("prose", tokens_of="prose"),
        Condition("blind", interventions=[BlindFiller()], tokens_of="filled"),
    )
}

Controls = Iterable[str | Condition] | str | Condition | bool | None


def hide_keys(
    positions: Iterable[int] | int, name: str | None = None, *, after: int = 0
) -> Condition:
    """Return the plain prompt as a condition in which no later query sees these keys.

    A token still sees itself, and all keep their positions. A hybrid's recurrent layers have no
    keys, and are left as they are.

    Args:
        positions: The keys to hide, in every layer and head. They count from 0, any BOS included.
        name: The condition's label.
        after: How many of the first queries still see them. A sink that is hidden from the start
            can form again at the next token.
    """
    chosen = sorted({whole_number("A position", position, 0) for position in as_list(positions)})
    if not chosen:
        raise SinklensError("Give hide_keys one position or more, as in hide_keys([0]).")
    hiding = HideKeys(tuple(chosen), whole_number("after", after, 0))
    default_name = "hide_" + "_".join(map(str, chosen)) + (f"_after_{after}" if after else "")
    return Condition(name or default_name, interventions=[hiding])


def keep_window(
    n_keys: int, first: int = 0, name: str | None = None, *, heads: Any = None
) -> Condition:
    """Return the plain prompt as a condition in which each query sees only its nearest keys.

    It leaves what a KV cache of that size would hold, so a layer with a sliding window of its own
    sees no more than before. Positions stay as they were. StreamingLLM (Xiao et al., arXiv
    2309.17453) renumbers them.

    Args:
        n_keys: How many of its last keys a query sees, itself included.
        first: How many of the sequence's first keys it sees as well.
        name: The condition's label.
        heads: Booleans over [layer, KV head], which are True where the head is windowed. The others
            see every key. By default, all are windowed. A DataArray is read by its coordinates.
    """
    n_keys, first = whole_number("A window's size", n_keys, 1), whole_number("first", first, 0)
    default_name = f"window_{n_keys}" + (f"_first_{first}" if first else "")
    if heads is not None:
        heads = _by_layer_and_head(heads)
        default_name += f"_on_{sum(map(sum, heads))}_heads"
    return Condition(name or default_name, interventions=[KeepWindow(n_keys, first, heads)])


def _by_layer_and_head(heads: Any) -> tuple[tuple[bool, ...], ...]:
    if "layer" in getattr(heads, "dims", ()):
        heads = heads.transpose("layer", ...)
    for dim, labels in dict(getattr(heads, "indexes", {})).items():
        if set(labels) != set(range(len(labels))):
            raise SinklensError(
                f"The {dim} coordinate of heads must hold each of 0 to {len(labels) - 1}; got "
                f"{list(labels)}. Give every layer and KV head, False where it is not windowed."
            )
        heads = heads.sortby(dim)
    table = np.array(as_list(heads), dtype=object)
    if table.ndim != 2 or not table.size or not all(type(cell) is bool for cell in table.flat):
        raise SinklensError(
            "heads must be booleans with a row for each layer and a column for each KV head, which "
            "are True where the head is windowed."
        )
    return tuple(map(tuple, table.tolist()))


def quantize(
    weights: str | None = None,
    activations: str | None = None,
    kv: str | None = None,
    *,
    scale: str | None = None,
    calibration: Iterable[Pair] | None = None,
    skip: Iterable[str] | str = (),
    keep_first: int = 0,
    name: str | None = None,
) -> Condition:
    """Return the plain prompt as a condition in which numbers are rounded to the nearest level.

    A format is "int8", "int4" or "fp8". The model's weights stay as they are, and the embedding and
    the unembedding are never rounded.

    Args:
        weights: The format of the linear modules' weights, with a scale for each output channel.
        activations: The format of those modules' inputs.
        kv: The format of the cached keys and values, with a scale for each token and head.
        scale: "token" gives each token's inputs a scale. "static" gives each module one, from its
            largest input in `calibration`, and is the default if that is given.
        calibration: What `make_windows` or `make_pairs` gives.
        skip: The modules to leave exact, by transformers' names.
        keep_first: How many first tokens keep exact inputs, keys and values, and set no scale.
        name: The condition's label.
    """
    formats = {"w": weights, "a": activations, "kv": kv}
    formats = {part: given for part, given in formats.items() if given is not None}
    if not formats:
        raise SinklensError('Say what to round, as in quantize(weights="int8") or kv="int4".')
    for given in formats.values():
        check_choice("format", given, LARGEST_LEVEL)
    pairs = () if calibration is None else tuple(as_list(calibration))
    scale = scale or ("static" if pairs else "token")
    check_choice("scale", scale, ("static", "token"))
    if not activations or scale == "token":
        scale, pairs = "token", ()
    elif not pairs or not all(isinstance(pair, Pair) for pair in pairs):
        raise SinklensError(
            "A static scale is set on other text. Give a few of make_windows's as calibration=."
        )
    keep_first = whole_number("keep_first", keep_first, 0)
    if pairs and keep_first >= max(len(pair.plain_ids) for pair in pairs):
        raise SinklensError(
            "keep_first leaves no token of the calibration to set a scale. Lower it."
        )
    skipped = tuple(map(str, as_list(skip)))
    rounding = Quantize(weights, activations, kv, scale, skipped, keep_first, pairs)
    words = [f"{part}_{given}" for part, given in formats.items()]
    if pairs:
        words.append("static")
    if skipped:
        words.append(f"skip_{len(skipped)}")
    if keep_first:
        words.append(f"first_{keep_first}")
    return Condition(name or "_".join(words), interventions=[rounding])


def whole_number(what: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise SinklensError(f"{what} must be a whole number from {least} up; got {value!r}.")
    return int(value)


def combine(*conditions: Condition | Intervention | str, name: str | None = None) -> Condition:
    """Return one condition that has the interventions of all of these, in order.

    Args:
        conditions: Conditions, an `Arm`, or the names of built-in ones. "filled" stands for the
            pairs' own filler. At most one of them may have a filler.
        name: The condition's label. By default, theirs are joined by plus signs.
    """
    parts = []
    for given in conditions:
        if isinstance(given, Intervention):
            parts.append(Condition(given.kind, interventions=[given], tokens_of="plain"))
        elif isinstance(given, Condition):
            parts.append(given)
        elif isinstance(given, list | tuple):
            raise SinklensError("Unpack the list of conditions, as in combine(*conditions).")
        else:
            check_choice("condition to combine", given, BUILT_IN)
            parts.append(BUILT_IN[given])
    if not parts:
        raise SinklensError("Give combine the conditions to combine, each as its own argument.")
    with_filler = [part for part in parts if part.filler or part.tokens_of not in (None, "plain")]
    if len({(part.filler, part.tokens_of) for part in with_filler}) > 1:
        raise SinklensError(
            f"{' and '.join(repr(part.name) for part in with_filler)} have different fillers, and "
            "a prompt has room for one. Combine only one of them."
        )
    name = "+".join(part.name for part in parts) if name is None else name
    _check_name(name)
    return Condition(
        name,
        with_filler[0].filler if with_filler else None,
        interventions=[intervention for part in parts for intervention in part.interventions],
        tokens_of=with_filler[0].tokens_of if with_filler else None,
    )


def as_conditions(controls: Controls) -> list[Condition]:
    """Turn what a caller gave as `controls` into conditions, each once. True means all built in."""
    if controls is None or isinstance(controls, bool):
        controls = CONTROLS if controls else ()
    by_name: dict[str, Condition] = {}
    for control in [controls] if isinstance(controls, str | Condition) else controls:
        if not isinstance(control, Condition):
            check_choice("control", control, ALL_CONTROLS)
            control = BUILT_IN[control]
        if by_name.setdefault(control.name, control) != control:
            raise SinklensError(f"Two conditions are named {control.name!r}. Rename one.")
    return list(by_name.values())


def useful_controls(controls: Controls, pairs: Sequence[Pair]) -> list[Condition]:
    """Leave out the controls of a filler where there is none, as they would be the plain run."""
    given = as_conditions(controls)
    if not lack_filler(pairs):
        return given
    noise = noise_conditions(_MOST_NOISE_SEEDS)
    return [control for control in given if not control.is_built_in and control not in noise]


def spelled_controls(controls: Controls, pairs: Sequence[Pair]) -> list[Condition]:
    """Leave out, with a warning, the built-in controls whose text the tokenizer cannot spell."""
    kept = []
    for control in useful_controls(controls, pairs):
        if control.is_built_in and not control.is_spelled_in(pairs):
            warn(
                f"The control {control.name} is left out: this tokenizer has no tokens for its "
                "text."
            )
        else:
            kept.append(control)
    return kept


def noise_conditions(n_seeds: int) -> list[Condition]:
    """Make random fillers that differ in their seed alone, which should mean nothing."""
    if n_seeds not in range(_MOST_NOISE_SEEDS + 1) or n_seeds == 1:
        raise SinklensError(
            f"noise_seeds must be 0, or from 2 to {_MOST_NOISE_SEEDS}; got {n_seeds!r}."
        )
    # Far from any seed that the filler itself is likely to have.
    fillers = [Filler(kind="random", seed=10**9 + n) for n in range(n_seeds)]
    return [Condition(f"{NOISE}{n}", filler) for n, filler in enumerate(fillers, 1)]


def prepared(model: Any, pairs: Sequence[Pair], conditions: Iterable[Condition]) -> list[Pair]:
    """Return the pairs with the tokens of all these conditions."""
    pairs = list(pairs)
    for condition in conditions:
        pairs = condition.prepare(model, pairs)
    return pairs


def any_runs_whole(conditions: Iterable[Condition]) -> bool:
    """Whether one of these conditions has to see each prompt in one piece."""
    return any(
        intervention.runs_whole
        for condition in conditions
        for intervention in condition.interventions
    )
