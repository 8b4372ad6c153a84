"""Conditions that hide keys from attention. They run in the batched pass, as the controls do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from sys import maxsize
from typing import Any

from sinklens.analyses.base.conditions import Condition
from sinklens.analyses.base.inputs import as_list
from sinklens.errors import SinklensError
from sinklens.models.config import patternless
from sinklens.models.model import Model, window_of
from sinklens.models.parts import ModelOrCheckpoint
from sinklens.prompts.masks import HiddenKeys, KeyMask
from sinklens.prompts.pairs import Pair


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
    chosen = sorted({_count("A position", each, 0) for each in as_list(positions)})
    if not chosen:
        raise SinklensError("Give hide_keys one position or more, as in hide_keys([0]).")
    queries = range(_count("after", after, 0), maxsize)
    mask = KeyMask(tuple(HiddenKeys(range(at, at + 1), queries) for at in chosen))
    words = f"the keys at {', '.join(map(str, chosen))} hidden"
    if after:
        words += f" from position {after} on"
    default_name = "hide_" + "_".join(map(str, chosen)) + (f"_after_{after}" if after else "")
    return _MaskCondition(name or default_name, mask=mask, words=words)


def hide_learned_sinks(name: str, after: int = 0) -> Condition:
    """Return the plain prompt as a condition in which every learned sink's logit is -inf."""
    mask = KeyMask(learned_sinks_until=after)
    return _MaskCondition(name, mask=mask, words="the learned sinks hidden")


def keep_window(n_keys: int, first: int = 0, name: str | None = None) -> Condition:
    """Return the plain prompt as a condition in which each query sees only its nearest keys.

    It leaves what a KV cache of that size would hold, so a layer with a sliding window of its own
    sees no more than before. Positions stay as they were. StreamingLLM (Xiao et al., arXiv
    2309.17453) renumbers them.

    Args:
        n_keys: How many of its last keys a query sees, itself included.
        first: How many of the sequence's first keys it sees as well.
        name: The condition's label.
    """
    mask = KeyMask(window=_count("A window's size", n_keys, 1), n_first=_count("first", first, 0))
    words = f"a window of {n_keys} keys" + (f" and the first {first}" if first else "")
    default_name = f"window_{n_keys}" + (f"_first_{first}" if first else "")
    return _MaskCondition(name or default_name, mask=mask, words=words)


def _count(what: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise SinklensError(f"{what} must be a whole number from {least} up; got {value!r}.")
    return int(value)


@dataclass(frozen=True)
class _MaskCondition(Condition):
    mask: KeyMask = field(default_factory=KeyMask)
    words: str = ""

    @property
    def changes_the_model(self) -> bool:
        return True

    def obstacle(self, model: ModelOrCheckpoint, pairs: Sequence[Pair]) -> str | None:
        longest = max(len(pair.plain_ids) for pair in pairs)
        if past := [each.keys.start for each in self.mask.hidden if each.keys.start >= longest]:
            return f"position {past[0]} is past the end of every prompt"
        return None

    def changes_nothing(self, model: Model) -> bool:
        return self._n_unchanged_layers(model) == len(_own_windows(model))

    def _n_unchanged_layers(self, model: Model) -> int:
        """Count the layers whose own sliding window is no larger than this condition's."""
        if self.mask.window is None:
            return 0
        return sum(size is not None and size <= self.mask.window for size in _own_windows(model))

    def prepare(self, model: Any, pairs: Sequence[Pair]) -> list[Pair]:
        return [
            replace(pair, masks={**pair.masks, self.name: self.mask})
            for pair in super().prepare(model, pairs)
        ]

    def describe(self, model: Model, pair: Pair) -> str:
        if n_unchanged := self._n_unchanged_layers(model):
            return (
                f"{self.words}, which changes nothing in the {n_unchanged} of "
                f"{len(_own_windows(model))} attention layers whose own window is as small"
            )
        return self.words


def _own_windows(model: Model) -> list[int | None]:
    """List the sliding window of each layer that has attention. None stands for all keys."""
    layers = [layer for layer in range(model.cfg.n_layers) if layer not in patternless(model.cfg)]
    return [window_of(model, layer) for layer in layers]
