"""A long prompt and a long filler: the peak memory of the command, and the size of a report."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer

import sinklens as sl
from benchmarks.measuring import SMOLLM2, Figure, command_figure


def run() -> Iterator[Figure]:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    text = " ".join(prompt.question for prompt in sl.read_prompts() * 2)
    with TemporaryDirectory() as scratch:
        prompts, out = Path(scratch, "long.txt"), Path(scratch, "run")
        prompts.write_text(tokenizer.decode(tokenizer.encode(text)[:4096]).strip())
        flags = f"--prompts {prompts} --analyses attention,displacement --layers 0-3"
        yield command_figure("4,096 tokens, 4 layers of SmolLM2", 1.5, SMOLLM2, flags, out)
        size = (out / "report.html").stat().st_size / 1e6
        yield Figure("Its report, MB", size, "with controls", at_most=20)
    flags = (
        "--filler-tokens 2000 --limit 4 --layers 0-3 --analyses attention,displacement,sinks,mlp"
    )
    yield command_figure("A filler of 2,000 tokens, 4 layers of SmolLM2", 1.5, SMOLLM2, flags)
