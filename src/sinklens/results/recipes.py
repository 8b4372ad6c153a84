"""A plan for precision as recipes for llm-compressor, and the lines that run one."""

import textwrap
from typing import Any

import xarray as xr
import yaml

from sinklens.results.schemes import OF_MODULES, SCHEMES, Scheme

RECIPE_FILES = {scheme: f"recipes/{scheme}.yaml" for scheme in OF_MODULES}

COMPRESSOR_LINES = """\
from datasets import Dataset
from llmcompressor import oneshot
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(model_name)
tokenizer = AutoTokenizer.from_pretrained(model_name)
texts = Dataset.from_dict({"input_ids": token_ids})
oneshot(model, processor=tokenizer, recipe=recipe, dataset=texts, pipeline="basic")
model.save_pretrained("quantised")
tokenizer.save_pretrained("quantised")
"""
"""Its reader supplies `model_name`, the path of a `recipe`, and `token_ids`: a list of ids for each
text that is to set the static scales. `make test-compressor` runs it."""

# Their modules are Conv1D, whose weight is stored as [input, output].
_CONV1D_ARCHITECTURES = ("GPT2", "OpenAIGPT", "ImageGPT")
_NUMBER_TYPES = {"int8": "int", "fp8": "float"}


def why_no_recipe(result: xr.Dataset, scheme: str) -> str:
    """Say in a sentence why a scheme of this plan has no recipe, or return "" if it has one."""
    if scheme not in OF_MODULES:
        return (
            "vLLM takes only fixed scales for the KV cache from a recipe, not one for each token."
        )
    if str(result.attrs["architecture"]).startswith(_CONV1D_ARCHITECTURES):
        return "llm-compressor quantises Linear modules, and this model's are Conv1D."
    if result["skipped"].sel(scheme=scheme).all():
        return "The plan skips every module, so a recipe would quantise nothing."
    return ""


def recipe_texts(result: xr.Dataset, mark: str) -> dict[str, str]:
    """Return each recipe's YAML by its file's name. A comment holds `mark` and how to run it."""
    comment = textwrap.indent(
        f"A recipe for llm-compressor, {mark}.\nIts report has the cost of each scheme.\n"
        "To run it, set `recipe` to this file's path, `model_name` to the model's name, and\n"
        "`token_ids` to a list of ids for each text that is to set the static scales.\n\n"
        + COMPRESSOR_LINES,
        "# ",
        lambda line: True,
    ).replace("# \n", "#\n")
    return {
        file: comment + yaml.safe_dump(_recipe(result, scheme), sort_keys=False)
        for scheme, file in RECIPE_FILES.items()
        if not why_no_recipe(result, scheme)
    }


def _recipe(result: xr.Dataset, scheme: str) -> dict[str, object]:
    modules = result["module"].values
    is_skipped = result["skipped"].sel(scheme=scheme).values.astype(bool)
    # A target of "Linear" is not safe. The saved model's `ignore` has the checkpoint's names, and
    # where transformers renames a module, as Pythia's embed_out, it is then loaded as quantised.
    group = {"targets": modules[~is_skipped].tolist()} | _rounding(SCHEMES[scheme])
    modifier = {
        "ignore": modules[is_skipped].tolist() + _never_rounded(result),
        "config_groups": {"group_0": group},
    }
    return {"quant_stage": {"quant_modifiers": {"QuantizationModifier": modifier}}}


def _rounding(scheme: Scheme) -> dict[str, Any]:
    assert scheme.weights and scheme.activations
    weights = {"type": _NUMBER_TYPES[scheme.weights], "num_bits": 8, "symmetric": True}
    inputs = weights | {"type": _NUMBER_TYPES[scheme.activations]}
    if scheme.scale == "static":
        # Other observers take an average of the batches' peaks, or only the last one.
        inputs |= {"strategy": "tensor", "dynamic": False, "observer": "static_minmax"}
    else:
        inputs |= {"strategy": "token", "dynamic": True}
    return {
        "weights": weights | {"strategy": "channel", "observer": "memoryless_minmax"},
        "input_activations": inputs,
    }


def _never_rounded(result: xr.Dataset) -> list[str]:
    """List the modules with a matrix that are no part of the plan."""
    ignored = [name for name in result.attrs["unrounded"].split(", ") if name]
    ignored.append("lm_head")
    if result.attrs["architecture"].startswith("GPTNeoX"):
        # The checkpoint and older transformers give the unembedding this name.
        ignored.append("embed_out")
    if "language_model." in result["module"].values[0]:
        # A vision or audio tower and its projector are whatever lies outside the language model.
        ignored.append(r"re:(?!.*language_model\.)")
    return ignored
