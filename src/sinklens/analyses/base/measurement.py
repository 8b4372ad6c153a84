"""What the analyses on the shared pass have in common."""

import json
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from sinklens.analyses.base.conditions import (
    FILLED,
    PLAIN,
    Condition,
    Controls,
    prepared,
    spelled_controls,
)
from sinklens.analyses.base.inputs import (
    Attributes,
    Layers,
    check_layers,
    check_pairs,
    prompt_labels,
    provenance,
)
from sinklens.analyses.base.interventions.arm import Arm
from sinklens.engine.passes import Observer
from sinklens.errors import SinklensError, warn
from sinklens.models.devices import double
from sinklens.models.model import Model
from sinklens.prompts.pairs import Pair, lack_filler
from sinklens.prompts.tokens import decode, storable, token_texts
from sinklens.results.builder import ResultBuilder
from sinklens.results.variables import Variable

N_EXAMPLES = 3
TEXT_VARIABLES = [
    Variable("text_before", "prompt", "the prompt before the filler", ""),
    Variable("text_filler", "prompt", "the filler", "", needs_filler=True),
    Variable("text_tokens", "prompt", "the tokens after the filler, as a JSON list", ""),
]


class Setup:
    """What is measured, once it is checked: a model, pairs, layers and conditions.

    Attributes:
        has_filler: Whether the pairs have one. If not, there is no filled run and no control of it.
        controls: The conditions besides plain, filled and ARM.
        changes: What plain, filled, each control and any ARM do to the model, by their names.
        prompts: Each pair's label along the `prompt` dimension.
        n_examples: How many of the first prompts get what figures show of single prompts.
    """

    def __init__(
        self,
        model: Model,
        pairs: Iterable[Pair],
        layers: Layers = None,
        controls: Controls = (),
        arm: Arm | bool | None = None,
        n_examples: int = N_EXAMPLES,
    ) -> None:
        checked = check_pairs(model, pairs)
        self.model, self.layers = model, check_layers(model.cfg, layers)
        self.has_filler = not lack_filler(checked)
        self.controls = spelled_controls(controls, checked)
        self.arm = arm if isinstance(arm, Arm) else Arm() if arm else None
        for control in self.conditions:
            if control in (PLAIN, FILLED):
                continue
            if obstacle := control.obstacle(model, checked):
                fix = "Leave it out" if control.is_built_in else "Change it to fit, or leave it out"
                raise SinklensError(
                    f"The {control.name} control cannot be done for {model.cfg.model_name}: "
                    f"{obstacle}. {fix}."
                )
        self.pairs = prepared(model, checked, self.controls)
        for control in self.controls:
            longest = max(len(pair.ids(control.name)) for pair in self.pairs)
            if control.changes_nothing(model):
                warn(f"{control.name} equals the plain run: {control.describe(model, checked[0])}.")
            elif control.has_idle_window(longest):
                warn(
                    f"The window of {control.name} hides nothing in these prompts, of which the "
                    f"longest has {longest} tokens."
                )
        self.changes = {condition.name: condition.changes(model) for condition in self.conditions}
        self.prompts, self.n_examples = prompt_labels(self.pairs), max(n_examples, 0)

    @property
    def conditions(self) -> list[Condition]:
        conditions = [PLAIN, FILLED] if self.has_filler else [PLAIN]
        conditions += self.controls
        if self.arm:
            conditions.append(Condition("arm", interventions=[self.arm], tokens_of="arm"))
        return conditions

    def without(self, ignored: Collection[str]) -> "Setup":
        """Return the setup of an analysis that ignores "layers", "controls" or "arm"."""
        setup = copy(self)
        if "layers" in ignored:
            setup.layers = check_layers(self.model.cfg, None)
        if "controls" in ignored:
            setup.controls = []
        if "arm" in ignored:
            setup.arm = None
        return setup

    def attrs(self) -> Attributes:
        """Return a result's provenance, with its conditions in words and as data."""
        attrs = provenance(self.model, self.pairs)
        if arm := self.arm:
            attrs["arm"] = f"layer {arm.layer}, c {arm.c}, q {arm.q}, seed {arm.seed}"
        if own := [control for control in self.controls if not control.is_built_in]:
            attrs["own_conditions"] = "; ".join(
                f"{control.name}: {control.describe(self.model, self.pairs[0])}" for control in own
            )
        own_fillers = [
            control.name
            for control in own
            if control.filler and self.pairs[0].fillers[control.name]
        ]
        if own_fillers and not self.has_filler:
            attrs["own_fillers"] = ", ".join(own_fillers)
        parameters = {
            control.name: [intervention.parameters() for intervention in control.interventions]
            for control in own
            if control.interventions
        }
        if parameters:
            attrs["interventions"] = json.dumps(parameters)
        return attrs


def put_texts(result: ResultBuilder, pairs: Sequence[Pair]) -> None:
    """Fill in `TEXT_VARIABLES`, from which a report marks the filler and new sinks in a prompt."""
    tokenizer = pairs[0].tokenizer

    def text(ids: Sequence[int]) -> str:
        return storable(decode(tokenizer, ids)) if tokenizer else " ".join(map(str, ids))

    columns = {
        "text_before": [text(pair.before_filler("filled")) for pair in pairs],
        "text_filler": [text(pair.fillers["filled"]) for pair in pairs],
        "text_tokens": [json.dumps(token_texts(tokenizer, pair.question)) for pair in pairs],
    }
    for name, texts in columns.items():
        result.put(name, np.array(texts, object))


class Measurement(Observer):
    """An analysis that reduces the pass as it goes, so that a long prompt needs little memory.

    A subclass names the hooks that it `reads`, fills a result in the `Observer` methods, and
    returns it from `dataset`. Its keyword arguments after `setup` are its settings.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup, self.model, self.pairs = setup, setup.model, setup.pairs
        self.layers, self.prompts = setup.layers, setup.prompts
        self.controls = [control.name for control in setup.controls]
        self.conditions = [condition.name for condition in setup.conditions]
        self.sums: dict[int, dict[Any, Tensor]] = defaultdict(dict)

    def dataset(self) -> xr.Dataset:
        """Return the result, once the pass has run."""
        raise NotImplementedError

    def add(self, row: int, key: Hashable, part: Float[Tensor, "..."]) -> None:
        """Sum a quantity over the blocks of queries that a long prompt arrives in."""
        sums = self.sums[row]
        sums[key] = sums[key] + part.to(sums[key].device) if key in sums else double(part)

    def new_result(
        self, variables: Iterable[Variable], **axes: Sequence[Hashable]
    ) -> ResultBuilder:
        """Make an empty result with those of the variables that are not optional.

        It has the dimensions prompt, condition, layer and head, and any further `axes`.
        """
        shared = {
            "prompt": self.prompts,
            "condition": self.conditions,
            "layer": self.layers,
            "head": range(self.model.cfg.n_heads),
        }
        return ResultBuilder([each for each in variables if not each.optional], **shared | axes)

    def record(
        self, result: ResultBuilder, row: int, layer: int, condition: str, values: Mapping[str, Any]
    ) -> None:
        """Put several variables' values for one prompt, layer and condition."""
        for name, value in values.items():
            result.put(name, value, prompt=self.prompts[row], condition=condition, layer=layer)
