"""Interventions that hide keys from attention. All tokens keep their positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from sys import maxsize

from sinklens.analyses.base.interventions.intervention import Intervention
from sinklens.models.config import n_kv_heads, patternless
from sinklens.models.masks import HiddenKeys, KeyMask, Window, skipping
from sinklens.models.model import Model, window_of
from sinklens.models.parts import ModelOrCheckpoint, Part, missing_part
from sinklens.prompts.pairs import Pair


@dataclass(frozen=True)
class HideKeys(Intervention):
    """No later query sees the keys at these positions, but for the first `after` queries."""

    kind = "hide_keys"
    positions: tuple[int, ...]
    after: int = 0

    def mask(self, pair: Pair, condition: str) -> KeyMask:
        queries = range(self.after, maxsize)
        return KeyMask(tuple(HiddenKeys(range(at, at + 1), queries) for at in self.positions))

    def obstacle(self, model: ModelOrCheckpoint, pairs: Sequence[Pair] = ()) -> str | None:
        longest = max(len(pair.filled_ids) for pair in pairs)
        if past := [position for position in self.positions if position >= longest]:
            return f"position {past[0]} is past the end of every prompt"
        return None

    def describe(self, model: Model) -> str:
        words = f"the keys at {', '.join(map(str, self.positions))} hidden"
        return f"{words} from position {self.after} on" if self.after else words


@dataclass(frozen=True)
class HideOwnKey(Intervention):
    """As `HideKeys`, of one key in each pair. `positions` has it by the pair's index."""

    kind = "hide_own_key"
    positions: Mapping[int, int] = field(repr=False)
    after: int = 0

    def mask(self, pair: Pair, condition: str) -> KeyMask:
        return HideKeys((self.positions[pair.index],), self.after).mask(pair, condition)

    def describe(self, model: Model) -> str:
        return "one key of each prompt hidden"


@dataclass(frozen=True)
class HideLearnedSinks(Intervention):
    """Every learned sink's logit is minus infinity, but for the first `after` queries."""

    kind = "hide_learned_sinks"
    after: int = 0

    def mask(self, pair: Pair, condition: str) -> KeyMask:
        return KeyMask(learned_sinks_until=self.after)

    def describe(self, model: Model) -> str:
        return "the learned sinks hidden"


@dataclass(frozen=True)
class KeepWindow(Intervention):
    """A query sees what a KV cache of its last `n_keys` and the `first` keys would hold.

    This is StreamingLLM (Xiao et al., arXiv 2309.17453), but for its renumbering of positions.
    With `heads`, only some KV heads are windowed, as in DuoAttention (arXiv 2410.10819).
    """

    kind = "keep_window"
    n_keys: int
    first: int = 0
    heads: tuple[tuple[bool, ...], ...] | None = None

    def mask(self, pair: Pair, condition: str) -> KeyMask:
        return KeyMask(windows=(Window(self.n_keys, self.first, self.heads),))

    def obstacle(self, model: ModelOrCheckpoint, pairs: Sequence[Pair] = ()) -> str | None:
        if self.heads is None:
            return None
        given = len(self.heads), len(self.heads[0])
        wanted = model.cfg.n_layers, n_kv_heads(model.cfg)
        if reason := missing_part(model, [Part.KV_HEADS]):
            return reason
        if given != wanted:
            return (
                f"its heads have the shape {given}, and the model's (layer, KV head) are {wanted}"
            )
        return None

    def changes_nothing(self, model: Model) -> bool:
        windowed = [
            layer
            for layer in _attention_layers(model)
            if self.heads is None or any(self.heads[layer])
        ]
        return set(windowed) <= set(self._layers_as_small(model))

    def describe(self, model: Model) -> str:
        words, layers = f"a window of {self.n_keys} keys", _attention_layers(model)
        if self.first:
            words += f" and the first {self.first}"
        if self.heads is not None:
            n_windowed = sum(sum(self.heads[layer]) for layer in layers)
            words += f" on {n_windowed} of {len(layers) * len(self.heads[0])} KV heads"
        if as_small := self._layers_as_small(model):
            words += (
                f", which changes nothing in the {len(as_small)} of {len(layers)} attention layers "
                "whose own window is as small"
            )
        return words

    def _layers_as_small(self, model: Model) -> list[int]:
        layers = _attention_layers(model)
        return [layer for layer in layers if (window_of(model, layer) or maxsize) <= self.n_keys]


def _attention_layers(model: Model) -> list[int]:
    return [layer for layer in range(model.cfg.n_layers) if layer not in patternless(model.cfg)]


@dataclass(frozen=True)
class HideFiller(Intervention):
    """Later tokens know nothing of the filler, so that it only shifts their positions."""

    kind = "hide_filler"

    def mask(self, pair: Pair, condition: str) -> KeyMask:
        start = pair.filler_slice(condition).start
        # Where texts are joined, the plain prompt has tokens of its own in the filler's place.
        n_added = len(pair.fillers[condition]) - len(pair.fillers["plain"])
        return skipping(range(start, start + n_added))

    def obstacle(self, model: ModelOrCheckpoint, pairs: Sequence[Pair] = ()) -> str | None:
        return missing_part(model, [Part.KEY_MASKS])

    def describe(self, model: Model) -> str:
        return "the filler hidden from later tokens"


@dataclass(frozen=True)
class BlindFiller(Intervention):
    """The filler cannot see the question. Later tokens see everything."""

    kind = "blind_filler"

    def mask(self, pair: Pair, condition: str) -> KeyMask:
        filler = range(*pair.filler_span)
        # The first token stays in sight: it is the sink, without which a model breaks down.
        question = range(max(pair.asked_when_filled.start, 1), filler.start)
        return KeyMask((HiddenKeys(question, filler, skips_tokens=True),))

    def obstacle(self, model: ModelOrCheckpoint, pairs: Sequence[Pair] = ()) -> str | None:
        if any(pair.settings.get("join") == "text" for pair in pairs):
            return 'join="text" merges tokens at the filler\'s joints, so it has none of its own'
        return missing_part(model, [Part.KEY_MASKS])

    def describe(self, model: Model) -> str:
        return "the question hidden from the filler"
