import gc
import io
import os
from functools import cache, lru_cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import xarray as xr
from hypothesis import settings

import sinklens as sl

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")

FAMILIES = ["gpt2", "pythia", "llama", "qwen2", "gemma3"]
"""Between them, these have every kind of part that the other families have."""
REAL_MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "pythia": "EleutherAI/pythia-160m",
    "gpt2": "openai-community/gpt2",
}
QUESTIONS = [
    sl.Prompt("What is 2 + 3?", "5"),
    sl.Prompt("A box holds 12 eggs. How many eggs are in 4 boxes?", "48"),
    sl.Prompt("Sam has 9 pens and loses 2. How many are left?", "7"),
]


@pytest.fixture(scope="session", autouse=True)
def decode_each_netcdf_once():
    """Decoding is slow, and tests read the same bytes again and again. Each gets its own copy."""
    load_dataset = xr.load_dataset

    @lru_cache(maxsize=512)
    def decoded(content, **options):
        return load_dataset(io.BytesIO(content), **options)

    def load(source, **options):
        if isinstance(source, io.BytesIO) and len(source.getvalue()) < 2**20:
            return decoded(source.getvalue(), **options).copy(deep=True)
        return load_dataset(source, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xr, "load_dataset", load)
        yield


@pytest.fixture(scope="session")
def tiny_of(tmp_path_factory):
    """A family's tiny checkpoint: its folder, both libraries' models of it, and a few pairs."""
    from tests.tiny import save_tiny

    @cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        reference = save_tiny(family, folder)
        model = sl.load_model(folder, device="cpu")
        pairs = sl.make_pairs(model, QUESTIONS, sl.Filler(" /", 7), instruction="Solve it.")
        return SimpleNamespace(
            family=family, folder=folder, reference=reference, model=model, pairs=pairs
        )

    return make


@pytest.fixture(params=FAMILIES)
def tiny(request, tiny_of):
    return tiny_of(request.param)


@pytest.fixture
def llama(tiny_of):
    return tiny_of("llama")


@pytest.fixture(scope="session")
def real():
    """Loads one of the default models, once. These download on first use."""
    return cache(lambda name: sl.load_model(REAL_MODELS[name], device="cpu"))


@pytest.fixture(scope="session")
def reference_data():
    if not (folder := os.environ.get("SINKLENS_REFERENCE_DATA")):
        pytest.skip("SINKLENS_REFERENCE_DATA is not set")
    return Path(folder)


@pytest.fixture
def cli():
    """Runs the command line in this process. An unexpected exception fails the test."""
    from typer.testing import CliRunner

    from sinklens.cli import app

    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def no_report(monkeypatch, tmp_path):
    """The page has tests of its own, and takes most of a small run's time."""
    monkeypatch.setattr("sinklens.study.storage.merging.write_run_report", lambda *_: tmp_path)


def pytest_collection_finish():
    # The libraries' millions of objects would otherwise be searched for cycles again and again.
    gc.freeze()
    gc.set_threshold(50_000)
