"""Runs the lines that load a plan, in kvpress's own packages, where sinklens cannot be imported.

It reads a list of jobs from one file and writes what each gave to another. See test_kvpress.py.
"""

import contextlib
import sys

import torch
from kvpress import SUPPORTED_MODELS
from transformers import DynamicCache


def run(lines, folder, model_name, context, question, token_ids=()):
    """`token_ids` has further contexts and questions, to be read as the pipeline reads its own."""
    names = {"model_name": model_name, "context": context, "question": question}
    with contextlib.chdir(folder):
        exec(lines, names)
        pipe, press = names["pipe"], names["press"]
        encoded = pipe.preprocess(context, [question], "", max_context_length=sys.maxsize)
        own_ids = encoded["context_ids"][0].tolist(), encoded["questions_ids"][0][0].tolist()
        logits, cache = read(pipe.model, press, *own_ids)
        greedy = [read(pipe.model, press, *ids)[0].argmax(-1).tolist() for ids in token_ids]
    return {
        "is_supported": isinstance(pipe.model, SUPPORTED_MODELS),
        "streaming_mask": press.streaming_mask,
        "answer": names["answer"],
        "ids": own_ids,
        "logits": logits,
        "keys_held": [layer.keys.shape[2] for layer in cache.layers],
        "greedy": greedy,
    }


@torch.no_grad()
def read(model, press, context_ids, question_ids):
    cache = DynamicCache()
    with press(model):
        model.model(torch.tensor([context_ids], device=model.device), past_key_values=cache)
    output = model(torch.tensor([question_ids], device=model.device), past_key_values=cache)
    return output.logits[0].cpu(), cache


if __name__ == "__main__":
    jobs_file, outcomes_file = sys.argv[1:]
    torch.save({name: run(**job) for name, job in torch.load(jobs_file).items()}, outcomes_file)
