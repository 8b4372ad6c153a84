"""What every intervention can say of itself. A kind of intervention overrides what it needs."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from sinklens.engine.spans import Edit
from sinklens.models.masks import NO_MASK, KeyMask
from sinklens.models.model import Model
from sinklens.models.parts import ModelOrCheckpoint
from sinklens.prompts.pairs import Pair


@dataclass(frozen=True)
class Intervention:
    """A change to attention's mask or to activations. Its fields are its parameters.

    Attributes:
        kind: Its name where a result stores its parameters.
        runs_whole: Whether an edit of it mixes positions, so that a prompt cannot be cut up.
    """

    kind: ClassVar[str]
    runs_whole: ClassVar[bool] = False

    def mask(self, pair: Pair, condition: str) -> KeyMask:
        """Return what it hides from attention, where the pair has this condition's tokens."""
        return NO_MASK

    def edits(self, model: Model) -> list[Edit]:
        """Return the changes to activations that the engine makes as the model runs."""
        return []

    def obstacle(self, model: ModelOrCheckpoint, pairs: Sequence[Pair] = ()) -> str | None:
        """Say why it cannot be done for this model and these pairs, or return None."""
        return None

    def changes_nothing(self, model: Model) -> bool:
        """Whether this model already does to itself what the intervention would do."""
        return False

    def describe(self, model: Model) -> str:
        """Say what it does, in a phrase for a reader."""
        raise NotImplementedError

    def parameters(self) -> dict[str, Any]:
        """Return it as data for JSON. A field that is left out of its `repr` is left out here."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.repr}
        return {"kind": self.kind} | values
