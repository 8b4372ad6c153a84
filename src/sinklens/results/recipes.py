"""A plan for precision as recipes for llm-compressor, and the lines that run one."""

import xarray as xr

from sinklens.results.schemes import OF_MODULES

RECIPE_FILES = {scheme: f"recipes/{scheme}.yaml" for scheme in OF_MODULES}

COMPRESSOR_LINES = """\
from datasets import Dataset
from llmcompressor import oneshot
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(model_name)
calibration = Dataset.from_dict({"input_ids": token_ids})
oneshot(model=model, recipe=recipe, dataset=calibration, pipeline="basic")
model.save_pretrained("quantised")
"""
"""Its reader supplies `model_name`, the path of a `recipe`, and `token_ids`: a list of ids for each
text that is to set the static scales. `make test-compressor` runs it."""

# Their modules are Conv1D, whose weight is stored as [input, output].
_CONV1D_ARCHITECTURES = ("GPT2", "OpenAIGPT", "ImageGPT")


def why_no_recipe(result: xr.Dataset, scheme: str) -> str:
    """Say in a sentence why a scheme of this plan has no recipe, or return "" if it has one."""
    if scheme not in OF_MODULES:
        return "llm-compressor cannot give each token and head of the KV cache its own scale."
    if str(result.attrs["architecture"]).startswith(_CONV1D_ARCHITECTURES):
        return "llm-compressor quantises Linear modules, and this model's are Conv1D."
    if result["skipped"].sel(scheme=scheme).all():
        return "The plan skips every module, so a recipe would quantise nothing."
    return ""
