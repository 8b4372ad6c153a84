"""Clocks, memory gauges and shared inputs."""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import sinklens as sl

GPT2 = "openai-community/gpt2"
PYTHIA = "EleutherAI/pythia-160m"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GB = 1e9


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    detail: str
    at_least: float = 0
    at_most: float = float("inf")

    @property
    def met(self) -> bool:
        return self.at_least <= self.value <= self.at_most

    def __str__(self) -> str:
        if not self.at_least and self.at_most == float("inf"):
            return f"{self.name}: {self.value:.2f}; {self.detail}"
        target = f">= {self.at_least}" if self.at_least else f"<= {self.at_most}"
        verdict = "met" if self.met else "MISSED"
        return f"{self.name}: {self.value:.2f} ({target}, {verdict}); {self.detail}"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def best_times(*works: Callable[[], object], rounds: int) -> list[float]:
    """Each one's shortest run. They take turns, so that a busy spell slows them all."""
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    return [min(own) for own in zip(*times, strict=True)]


def speed_up(name: str, baseline: float, ours: float, at_least: float) -> Figure:
    return Figure(name, baseline / ours, f"{ours:.2f} s against {baseline:.2f} s", at_least)


def peak_bytes() -> int:
    """This process's peak resident memory."""
    status = Path("/proc/self/status")
    if status.exists():
        # getrusage would start from the peak of the process that launched this one.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def in_fresh_process(work: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def command_figure(
    name: str, gigabytes: float, model: Path | str, flags: str, out: Path | None = None
) -> Figure:
    """The peak memory of `sinklens run`, with `gigabytes` as its --max-memory and its target."""
    with TemporaryDirectory() as scratch:
        words = [*flags.split(), "--max-memory", f"{gigabytes}GB"]
        taken, peak = command_cost(model, words, out or Path(scratch))
    return Figure(f"{name}, peak GB", peak / GB, f"{taken:.0f} s", at_most=gigabytes)


def command_cost(model: Path | str, flags: list[str], out: Path) -> tuple[float, int]:
    """The seconds and the peak memory of `sinklens run`."""
    start, words = time.perf_counter(), ["run", "--model", str(model), "--device", "cpu", *flags]
    peak = in_fresh_process(_command_peak, [*words, "--out", str(out)])
    return time.perf_counter() - start, peak


def against_the_audit(study: str) -> Figure:
    """The time of a bundled study of SmolLM2, which is to be no more than that of its audit."""
    with TemporaryDirectory() as scratch:
        ours, audit = (
            command_cost(SMOLLM2, [name], Path(scratch, name))[0] for name in (study, "audit")
        )
    detail = f"{ours:.0f} s against {audit:.0f} s"
    return Figure(f"The time of `run {study}`, over `run audit`", ours / audit, detail, at_most=1)


def _command_peak(words: list[str]) -> int:
    from typer.testing import CliRunner

    from sinklens.cli import app

    result = CliRunner().invoke(app, words, catch_exceptions=False)
    if result.exit_code:
        raise RuntimeError(result.output)
    return peak_bytes()


def gsm8k(n_prompts: int) -> list[sl.Prompt]:
    """From SINKLENS_REFERENCE_DATA if that is set, else from the hub."""
    if folder := os.environ.get("SINKLENS_REFERENCE_DATA"):
        return sl.read_prompts(Path(folder) / "gsm8k-test.jsonl")[:n_prompts]
    try:
        return sl.read_prompts("openai/gsm8k", subset="main", split="test")[:n_prompts]
    except sl.SinklensError as error:
        sys.exit(f"{error} Or set SINKLENS_REFERENCE_DATA to a folder with gsm8k-test.jsonl.")
