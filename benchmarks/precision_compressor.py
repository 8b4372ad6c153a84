"""What a plan for precision predicts, against what its recipes cost in real llm-compressor."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import xarray as xr

import sinklens as sl
from benchmarks.measuring import Figure
from sinklens.analyses.precision.analysis import N_WINDOWS
from sinklens.models.model import Model
from sinklens.prompts.pairs import Pair
from sinklens.prompts.windows import split_windows
from sinklens.results.recipes import COMPRESSOR_LINES

PACKAGES = os.environ.get("SINKLENS_TEST_COMPRESSOR", "")


def in_compressor(jobs: dict[Any, dict[str, Any]]) -> dict[Any, dict[str, Any]]:
    """Run all the jobs in one interpreter, since it takes long to start."""
    if not PACKAGES:
        sys.exit("Run this through make, which installs llm-compressor.")
    with TemporaryDirectory() as scratch:
        files = Path(scratch, "jobs.pt"), Path(scratch, "outcomes.pt")
        torch.save(jobs, files[0])
        # -P keeps the modules of benchmarks/ from shadowing anything.
        command = [sys.executable, "-P", Path(__file__).with_name("in_compressor.py"), *files]
        packages = {"PYTHONPATH": str(Path(PACKAGES).resolve())}
        subprocess.run(command, env=os.environ | packages, check=True)
        return torch.load(files[1])


def jobs_of(
    plan: xr.Dataset,
    model_name: str,
    windows: Sequence[Pair],
    folder: Path,
    others: Sequence[Pair] = (),
) -> dict[str, dict[str, Any]]:
    """Return a job for each scheme. It is scored on the plan's judging windows, then `others`."""
    calibrating, judging = split_windows(windows)
    shared = {
        "lines": COMPRESSOR_LINES,
        "model_name": model_name,
        "token_ids": [list(window.plain_ids) for window in calibrating],
        "judging": [list(window.plain_ids) for window in (*judging, *others)],
        "dtype": str(plan.attrs["dtype"]),
    }
    return {path.stem: shared | {"recipe": str(path)} for path in sl.write_plan(folder, plan)}


def against_llm_compressor(model: Model, plan: xr.Dataset | None = None) -> Iterator[Figure]:
    """`model` is SmolLM2-135M-Instruct, and `plan` its plan on the command's default windows."""
    if not (data := os.environ.get("SINKLENS_REFERENCE_DATA")):
        sys.exit("Set SINKLENS_REFERENCE_DATA to a folder with wikitext-2-test.txt.")
    windows = sl.make_windows(model, limit=N_WINDOWS)
    if plan is None:
        plan = sl.plan_precision(model, windows)
    n_tokens, n_judging = len(windows[0].plain_ids), plan.sizes["prompt"]
    others = sl.make_windows(model, Path(data, "wikitext-2-test.txt"), n_tokens, limit=4)
    with TemporaryDirectory() as scratch:
        jobs = jobs_of(plan, plan.attrs["model"], windows, Path(scratch), others)
        outcomes = in_compressor(jobs)

    for scheme, outcome in outcomes.items():
        losses = plan["loss"].sel(scheme=scheme).mean("prompt")
        plain = float(losses.sel(condition="plain"))
        ours = float(losses.sel(condition="planned")) - plain
        theirs = np.mean(outcome["losses"][:n_judging]) - plain
        yield Figure(
            f"{scheme}, gap to llm-compressor as a share of the gap allowed",
            abs(ours - theirs) / max(abs(theirs) / 5, 0.02),
            f"{ours:.4f} nats predicted, {theirs:.4f} measured",
            at_most=1,
        )

    static, n_modules = outcomes["w8a8-static"], plan.sizes["module"]
    n_skipped = n_modules - len(static["quantised"])
    yield Figure("w8a8-static, modules skipped", n_skipped, f"of {n_modules}", at_most=35)
    plain = float(sl.measure_loss(model, others)["loss"].mean())
    cost = np.mean(static["losses"][n_judging:]) - plain
    detail = f"{cost:.4f} on {len(others)} windows of {n_tokens} tokens"
    yield Figure(
        "w8a8-static, nats added to WikiText in llm-compressor", cost, detail, at_most=0.12
    )
