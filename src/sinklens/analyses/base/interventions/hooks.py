"""A user's own hooks, as TransformerLens's `run_with_hooks` takes them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor

from sinklens.analyses.base.interventions.intervention import Intervention
from sinklens.engine.spans import Edit
from sinklens.errors import SinklensError, check_choice, explained
from sinklens.models.model import Model

# TransformerLens lists some hooks that it never calls until one of these settings is on.
_SWITCHES = {
    "hook_result": "use_attn_result",
    "hook_attn_in": "use_attn_in",
    "hook_mlp_in": "use_hook_mlp_in",
    **dict.fromkeys(("hook_q_input", "hook_k_input", "hook_v_input"), "use_split_qkv_input"),
}
_MOST_NAMED = 3


@dataclass(frozen=True)
class Hooks(Intervention):
    """The (name, function) pairs that a `Condition` was given, with that condition's name."""

    kind, runs_whole = "hooks", True
    condition: str
    hooks: tuple[Any, ...] = field(repr=False)

    def __post_init__(self) -> None:
        for hook in self.hooks:
            if not (isinstance(hook, tuple | list) and len(hook) == 2 and callable(hook[1])):
                raise SinklensError(
                    f'The hooks of {self.condition!r} must be a list like [("blocks.3.attn.hook_q",'
                    f" function)]; got {hook!r}."
                )

    def edits(self, model: Model) -> list[Edit]:
        edits = []
        for name, function in self._chosen(model):
            switch = _SWITCHES.get(name.rpartition(".")[2])
            if switch and not getattr(model.cfg, switch):
                raise SinklensError(
                    f"{name} is never called unless you set model.cfg.{switch} = True."
                )
            change = partial(self._call, function, model.hook_dict[name])
            if name.startswith("blocks."):
                _, layer, within_block = name.split(".", 2)
                edits.append(Edit(int(layer), within_block, change, is_user_hook=True))
            else:
                edits.append(Edit(None, name, change, is_user_hook=True))
        return edits

    def describe(self, model: Model) -> str:
        names = [name for name, _ in self._chosen(model)]
        words = ", ".join(f"hook on {name}" for name in names[:_MOST_NAMED])
        return f"{words} and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else words

    def _chosen(self, model: Model) -> Iterator[tuple[str, Callable[..., Any]]]:
        """Yield each hook's full name with its function. A filter can choose many."""
        for chosen, function in self.hooks:
            if not callable(chosen):
                check_choice(f"hook (of the condition {self.condition!r})", chosen, model.hook_dict)
            names = list(filter(chosen, model.hook_dict)) if callable(chosen) else [chosen]
            if not names:
                raise SinklensError(
                    f"A filter of the condition {self.condition!r} chooses no hook."
                )
            yield from ((name, function) for name in names)

    def _call(
        self, function: Callable[..., Any], point: Any, activation: Float[Tensor, "..."], _: object
    ) -> Float[Tensor, "..."] | None:
        where = f"The hook on {point.name} of the condition {self.condition!r}"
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
