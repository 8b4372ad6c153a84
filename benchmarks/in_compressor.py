"""Runs the lines that apply a recipe, in llm-compressor's own packages, apart from sinklens.

It reads jobs from one file and writes what each gave to another. See precision_compressor.py.
"""

import contextlib
import sys
from tempfile import TemporaryDirectory
from typing import Any

import torch
from compressed_tensors.quantization.utils import is_module_quantized
from transformers import AutoModelForCausalLM


@torch.no_grad()
def losses(model: Any, windows: list[list[int]]) -> list[float]:
    batches = [torch.tensor([ids], device=model.device) for ids in windows]
    return [model(input_ids=tokens, labels=tokens).loss.item() for tokens in batches]


def run(
    lines: str,
    model_name: str,
    recipe: str,
    token_ids: list[list[int]],
    judging: list[list[int]],
    dtype: str,
) -> dict[str, Any]:
    """Return the modules that were quantised, and the saved model's loss on each of `judging`."""
    names = {"model_name": model_name, "recipe": recipe, "token_ids": token_ids}
    with TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec(lines, names)
        saved = AutoModelForCausalLM.from_pretrained("quantised", dtype=dtype)
        quantised = [name for name, module in saved.named_modules() if is_module_quantized(module)]
        return {"quantised": quantised, "losses": losses(saved, judging)}


if __name__ == "__main__":
    jobs = torch.load(sys.argv[1])
    torch.save({name: run(**job) for name, job in jobs.items()}, sys.argv[2])
