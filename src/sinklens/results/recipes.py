"""A plan for precision as recipes for llm-compressor, and the lines that run one."""

import textwrap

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
        return "llm-compressor cannot give each token and head of the KV cache its own scale."
    if str(result.attrs["architecture"]).startswith(_CONV1D_ARCHITECTURES):
        return "llm-compressor quantises Linear modules, and this model's are Conv1D."
    if result["skipped"].sel(scheme=scheme).all():
        return "The plan skips every module, so a recipe would quantise nothing."
    return ""


def recipe_texts(result: xr.Dataset, mark: str) -> dict[str, str]:
    """Return each recipe's YAML by its file's name. A comment holds `mark` and how to run it."""
    comment = textwrap.indent(
        f"A recipe for llm-compressor, {mark}.\n"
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
    modifier = {
        "ignore": _ignored(result, scheme),
        "config_groups": {"group_0": _rounding(SCHEMES[scheme])},
    }
    return {"quant_stage": {"quant_modifiers": {"QuantizationModifier": modifier}}}


def _rounding(scheme: Scheme) -> dict[str, object]:
    assert scheme.weights and scheme.activations
    weights = {"type": _NUMBER_TYPES[scheme.weights], "num_bits": 8, "symmetric": True}
    inputs = weights | {"type": _NUMBER_TYPES[scheme.activations]}
    if scheme.scale == "static":
        # Other observers take an average of the batches' peaks, or only the last one.
        inputs |= {"strategy": "tensor", "dynamic": False, "observer": "static_minmax"}
    else:
        inputs |= {"strategy": "token", "dynamic": True}
    return {
        "targets": ["Linear"],
        "weights": weights | {"strategy": "channel", "observer": "memoryless_minmax"},
        "input_activations": inputs,
    }


def _ignored(result: xr.Dataset, scheme: str) -> list[str]:
    """List what a target of "Linear" would match, though the plan leaves it exact."""
    modules = result["module"].values
    ignored = modules[result["skipped"].sel(scheme=scheme).values.astype(bool)].tolist()
    ignored += [name for name in result.attrs["left_out"].split(", ") if name]
    ignored.append("lm_head")
    if result.attrs["architecture"].startswith("GPTNeoX"):
        # vLLM and older transformers know the unembedding by this name.
        ignored.append("embed_out")
    if "language_model." in modules[0]:
        # A vision or audio tower and its projector are whatever lies outside the language model.
        ignored.append(r"re:(?!.*language_model\.)")
    return ignored
