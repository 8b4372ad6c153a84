"""Running a HookedTransformer that does not fit in memory, by reading each module as it is called.

Such a model has a `WeightStore`. Before a job, `reserve` compares its need with the budget. If all
its blocks fit, each is kept once it has been read. Otherwise the model streams: it holds one block
at a time. The functions below the class take any model, and do nothing to one that has no store.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from threading import Lock
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor, nn

from sinklens.errors import SinklensError
from sinklens.models.checkpoints.checkpoint import Checkpoint
from sinklens.models.hooked.families.base.weights import StateDict
from sinklens.models.hooked.reading import read_embeddings, read_module
from sinklens.models.memory import Budget, Need

# These are too small to be worth releasing.
_SMALL_MODULES = ("pos_embed", "ln_final")
# Two threads may ask for one block. A lock in the store would keep a model from being copied.
_READING = Lock()


def inner_modules(model: Any) -> list[str]:
    """Name every module that has weights, except the embedding and the unembedding."""
    small = [name for name in _SMALL_MODULES if hasattr(model, name)]
    return [*small, *(f"blocks.{layer}" for layer in range(model.cfg.n_layers))]


def assign_weights(model: Any, module_name: str, weights: StateDict) -> None:
    """Make these tensors the weights of a module, without copying them."""
    model.get_submodule(module_name).load_state_dict(weights, assign=True, strict=False)


class WeightStore:
    """Reads a model's weights when their module is called, and releases them to make room.

    Weights that are not held are on torch's meta device. The embedding is never held: only the rows
    of the tokens at hand are read.

    Attributes:
        held: The names of the modules whose weights are in memory.
        streaming: Whether reading one block releases the others.
        spare: The bytes of the budget that the current job leaves unused when it streams.
        forwards: The methods that the store has put on the model, which are not a user's code.
    """

    def __init__(self, model: Any, checkpoint: Checkpoint, budget: Budget) -> None:
        self.model, self.checkpoint, self.budget = model, checkpoint, budget
        self.held: set[str] = set()
        self.streaming = True
        self.spare = 0
        self._assigned: dict[str, list[Tensor]] = {}
        self._edits_when_assigned: dict[str, list[int]] = {}
        # `forward` is replaced, because torch hooks would be taken for the user's.
        model.embed.forward = self._embed
        self.forwards = [model.embed.forward]
        for module_name in (*inner_modules(model), "unembed"):
            module = model.get_submodule(module_name)
            self._note_weights(module_name)
            module.forward = partial(self._call, module_name, module.forward)
            self.forwards.append(module.forward)

    def reserve(self, need: Need) -> None:
        """Refuse a job that cannot fit, and otherwise decide whether it has to stream."""
        self.budget.check(need)
        self.streaming = self.budget.streams(need)
        self.spare = max(self.budget.spare(need.least), 0)
        if self.streaming:
            self.release()
        else:
            self.release(keep=_large_modules(need.n_blocks, need.unembeds))

    def check(self, n_blocks: int, unembeds: bool) -> None:
        """Read the first blocks once, so that a missing or damaged weight is found before a run."""
        self.streaming = True
        for module_name in _large_modules(n_blocks, unembeds):
            self.hold(module_name)
        self.release()

    def hold(self, module_name: str) -> nn.Module:
        """Get a module, and read its weights if they are not in memory."""
        with _READING:
            self._check_unedited(module_name)
            if module_name not in self.held:
                if self.streaming and module_name not in _SMALL_MODULES:
                    self.release()
                self._assign(module_name, read_module(self.checkpoint, module_name))
                self.held.add(module_name)
        return self.model.get_submodule(module_name)

    def release(self, keep: Collection[str] = ()) -> None:
        """Free the weights of every block and of the unembedding, except those in `keep`."""
        for module_name in self.held - {*_SMALL_MODULES, *keep}:
            self._check_unedited(module_name)
            self.held.remove(module_name)
            weights = self.model.get_submodule(module_name).named_parameters()
            self._assign(module_name, {name: weight.to("meta") for name, weight in weights})

    def _assign(self, module_name: str, weights: StateDict) -> None:
        assign_weights(self.model, module_name, weights)
        self._note_weights(module_name)

    def _note_weights(self, module_name: str) -> None:
        self._assigned[module_name] = list(self.model.get_submodule(module_name).parameters())
        self._edits_when_assigned[module_name] = self._count_edits(module_name)

    def _count_edits(self, module_name: str) -> list[int]:
        """Get torch's count of the in-place changes to each of a module's weights."""
        weights = self._assigned[module_name]
        return [0 if weight.is_inference() else weight._version for weight in weights]

    def _check_unedited(self, module_name: str) -> None:
        if self._count_edits(module_name) != self._edits_when_assigned[module_name]:
            raise SinklensError(
                f"The weights of {module_name} were edited, but this model reads them from its "
                "checkpoint as it goes, so the edit would be lost. Use a hook, or load a resident "
                "model."
            )

    def _call(
        self, module_name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        self.hold(module_name)
        return forward(*args, **kwargs)

    def _embed(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos d_model"]:
        return read_embeddings(self.checkpoint, tokens)


def _large_modules(n_blocks: int, unembeds: bool) -> list[str]:
    names = [f"blocks.{layer}" for layer in range(n_blocks)]
    if unembeds:
        names.append("unembed")
    return names


def store_of(model: object) -> WeightStore | None:
    """Get the model's store, or None if it keeps all its weights in memory."""
    return getattr(model, "weight_store", None)


def reserve(model: object, need: Need) -> int | None:
    """Prepare a model for a job, or refuse a job that does not fit in its budget.

    Returns:
        If the model will stream, the bytes left over, with which more prompts can share each
        reading of a block. Otherwise None.
    """
    store = store_of(model)
    if store is None:
        return None
    store.reserve(need)
    return store.spare if store.streaming else None


def release(model: object) -> None:
    """Free the weights that the model can read again."""
    if store := store_of(model):
        store.release()


def loaded_module(model: Any, module_name: str) -> Any:
    """Get a module of a HookedTransformer, such as "blocks.3", with its weights in memory."""
    if store := store_of(model):
        return store.hold(module_name)
    return model.get_submodule(module_name)


@contextmanager
def holding(model: Any, module_name: str) -> Iterator[Any]:
    """Give a module with its weights in memory, and release them afterwards."""
    try:
        yield loaded_module(model, module_name)
    finally:
        release(model)
