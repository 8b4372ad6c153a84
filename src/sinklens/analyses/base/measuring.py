"""Running analyses on the shared pass, whether they are built in or a researcher's own."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import xarray as xr

from sinklens.analyses.base.conditions import BUILT_IN, Condition, Controls, prepared
from sinklens.analyses.base.declaration import Analysis
from sinklens.analyses.base.inputs import Layers
from sinklens.analyses.base.interventions.arm import Arm
from sinklens.analyses.base.measurement import Setup
from sinklens.analyses.base.user_analyses import analysis
from sinklens.analyses.base.views import NotKept
from sinklens.engine.passes import Observer, run_pass
from sinklens.engine.sizing import CHUNK_SIZE
from sinklens.errors import SinklensError
from sinklens.models.model import Model
from sinklens.progress import showing
from sinklens.prompts.pairs import Pair

Configured = tuple[Analysis, Mapping[str, Any]]
"""An analysis with its settings."""


def measure(
    model: Model,
    pairs: Iterable[Pair],
    *analyses: Any,
    layers: Layers = None,
    controls: Controls = (),
    arm: Arm | bool | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Run analyses of your own in one pass, on the plain and filled prompts and the controls.

    Args:
        model: What `load_model` gives, or a HookedTransformer of your own.
        pairs: What `make_pairs` gives.
        analyses: Functions of a `View`, with or without `@analysis`, or a list of them.
        layers: By default, all. The pass stops after the last.
        controls: Names from `CONTROLS`, and `Condition`s.
        arm: True or an `Arm`, to run ARM as a further condition.
        progress: Whether to show a bar.

    Returns:
        A variable for each function, over prompt, condition, layer and, where it has one, head.
    """
    functions: list[Any] = []
    for given in analyses:
        functions += given if isinstance(given, list | tuple) else [given]
    if not functions:
        raise SinklensError("Give measure one analysis or more, after the pairs.")
    declarations = [analysis(function).declaration(ignores=()) for function in functions]
    setup = Setup(model, pairs, layers, controls, arm)
    with showing(", ".join(each.name for each in declarations), len(setup.pairs), progress):
        merged, *others = measure_together(setup, [(each, {}) for each in declarations]).values()
    for other in others:
        if shared := set(merged.data_vars) & set(other.data_vars):
            raise SinklensError(f"Two analyses give a value named {shared.pop()!r}. Rename one.")
        merged = merged.merge(other, join="exact", compat="equals", combine_attrs="override")
    return merged


def measure_alone(
    declaration: Analysis, setup: Setup, progress: bool, **settings: Any
) -> xr.Dataset:
    """Run the shared pass for one analysis."""
    with showing(declaration.name, len(setup.pairs), progress):
        return measure_together(setup, [(declaration, settings)])[declaration.name]


def run_under(
    model: Model, pairs: Sequence[Pair], conditions: Sequence[Condition], observer: Observer
) -> None:
    """Run only these conditions, with no plain run, for an observer that reads no layer."""
    changes = {condition.name: condition.changes(model) for condition in conditions}
    observer.conditions, observer.layers = list(changes), []
    run_pass(model, prepared(model, pairs, conditions), changes, [observer])


def measure_together(
    setup: Setup, analyses: Sequence[Configured], chunk_size: int = CHUNK_SIZE
) -> dict[str, xr.Dataset]:
    """Run one pass for all of these analyses, and return each one's result by its name."""
    names = [declaration.name for declaration, _ in analyses]
    if len(set(names)) < len(names):
        raise SinklensError(
            f"Two of the analyses have the same name: {', '.join(names)}. Rename one."
        )
    # An analysis may take a built-in control as its baseline, though the setup does not have it.
    changes = {name: control.changes(setup.model) for name, control in BUILT_IN.items()}
    changes |= setup.changes
    # The pass starts again whenever a user's function asks for a hook that it did not keep.
    while True:
        observers = [declaration.observer(setup, settings) for declaration, settings in analyses]
        with suppress(NotKept):
            run_pass(setup.model, setup.pairs, changes, observers, chunk_size)
            return {
                declaration.name: declaration.describe(observer.dataset())
                for (declaration, _), observer in zip(analyses, observers, strict=True)
            }
