"""What the recipes for llm-compressor hold. test_compressor.py runs them."""

import re

import numpy as np
import pytest
import xarray as xr
import yaml
from torch import nn

import sinklens as sl
from sinklens.models.model import linears_of
from sinklens.results.recipes import COMPRESSOR_LINES, why_no_recipe
from sinklens.results.schemes import SCHEMES
from tests.tiny import save_tiny

MODULES = [f"model.layers.{layer}.mlp.down_proj" for layer in range(3)]


def plan_of(skipped, modules=MODULES, architecture="LlamaForCausalLM", unrounded=""):
    """`skipped` has the places of the skipped modules, by scheme."""
    is_skipped = [np.isin(range(len(modules)), skipped.get(scheme, [])) for scheme in SCHEMES]
    return xr.Dataset(
        {"skipped": (("scheme", "module"), is_skipped)},
        {"scheme": list(SCHEMES), "module": modules},
        {"analysis": "precision", "architecture": architecture, "unrounded": unrounded},
    )


def modifiers(folder, plan):
    recipes = {path.stem: yaml.safe_load(path.read_text()) for path in sl.write_plan(folder, plan)}
    return {
        scheme: recipe["quant_stage"]["quant_modifiers"]["QuantizationModifier"]
        for scheme, recipe in recipes.items()
    }


def test_each_recipe_ignores_its_own_skipped_modules_and_those_left_out(tmp_path):
    plan = plan_of({"w8a8-static": [0, 2], "fp8": [1]}, unrounded="project_in, project_out")
    always = ["project_in", "project_out", "lm_head"]
    assert {name: found["ignore"] for name, found in modifiers(tmp_path, plan).items()} == {
        "w8a8-static": [MODULES[0], MODULES[2], *always],
        "w8a8-token": always,
        "fp8": [MODULES[1], *always],
    }


@pytest.mark.parametrize(
    ("scheme", "number_type", "scaling"),
    [
        ("w8a8-static", "int", {"strategy": "tensor", "observer": "static_minmax"}),
        ("w8a8-token", "int", {"strategy": "token", "dynamic": True}),
        ("fp8", "float", {"strategy": "tensor", "observer": "static_minmax"}),
    ],
)
def test_a_recipe_rounds_as_its_scheme_is_simulated(tmp_path, scheme, number_type, scaling):
    (group,) = modifiers(tmp_path, plan_of({}))[scheme]["config_groups"].values()
    numbers = {"type": number_type, "num_bits": 8, "symmetric": True}
    assert group["weights"] == numbers | {"strategy": "channel", "observer": "memoryless_minmax"}
    assert group["input_activations"] == numbers | {"dynamic": False} | scaling


@pytest.mark.parametrize("family", ["pythia", "gemma3-multimodal"])
def test_a_recipe_leaves_only_the_unskipped_modules_of_transformers_model(tmp_path, family):
    original = save_tiny(family, tmp_path)
    model = sl.load_model(tmp_path, device="cpu")
    names = [module.name for module in linears_of(model)]
    plan = plan_of({"fp8": [0]}, names, model.cfg.original_architecture)
    modifier = modifiers(tmp_path, plan)["fp8"]
    patterns = [
        entry.removeprefix("re:") if entry.startswith("re:") else re.escape(entry) + "$"
        for entry in modifier["ignore"]
    ]
    matched = {
        name
        for name, module in original.named_modules()
        if isinstance(module, nn.Linear) and not re.match("|".join(patterns), name)
    }
    assert matched == set(modifier["config_groups"]["group_0"]["targets"]) == set(names[1:])


def test_a_recipe_says_how_to_run_it(tmp_path):
    text = sl.write_plan(tmp_path, plan_of({}))[0].read_text()
    assert COMPRESSOR_LINES in re.sub(r"(?m)^# ?", "", text)


def test_a_scheme_that_skips_everything_has_no_recipe_and_loses_its_earlier_one(tmp_path):
    sl.write_plan(tmp_path, plan_of({}))
    plan = plan_of({"fp8": [0, 1, 2]})
    sl.write_plan(tmp_path, plan)
    written = {path.stem for path in (tmp_path / "recipes").iterdir()}
    assert written == {"w8a8-static", "w8a8-token"}
    assert written == {scheme for scheme in SCHEMES if not why_no_recipe(plan, scheme)}


def test_gpt2_has_no_recipe(tmp_path):
    with pytest.raises(sl.SinklensError, match="Conv1D"):
        sl.write_plan(tmp_path, plan_of({}, architecture="GPT2LMHeadModel"))
    assert not list(tmp_path.iterdir())


def test_a_users_own_recipe_is_not_replaced(tmp_path):
    own = tmp_path / "recipes" / "fp8.yaml"
    own.parent.mkdir()
    own.write_text("mine: 1")
    with pytest.raises(sl.SinklensError, match=r"fp8\.yaml"):
        sl.write_plan(tmp_path, plan_of({}))
    assert own.read_text() == "mine: 1"
