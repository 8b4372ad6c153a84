"""The lines that apply a recipe, run in real llm-compressor by `make test-compressor`."""

import numpy as np
import pytest
import xarray as xr

import sinklens as sl
from benchmarks.precision_compressor import PACKAGES, in_compressor, jobs_of
from sinklens.models.model import linears_of
from sinklens.results.schemes import OF_MODULES
from tests.tiny import save_tiny

pytestmark = pytest.mark.skipif(not PACKAGES, reason="run by make test-compressor")

# Phi-3 runs on transformers' own layers, and has fused modules.
FAMILIES = ("llama", "pythia", "gemma3-multimodal", "phi3")
CASES = [(family, scheme) for family in FAMILIES for scheme in OF_MODULES]


@pytest.fixture(scope="module")
def tiny_runs(tmp_path_factory):
    """For each case, the modules that the plan rounds, and what llm-compressor gave."""
    jobs, rounded = {}, {}
    for family in FAMILIES:
        folder = tmp_path_factory.mktemp(family)
        save_tiny(family, folder)
        model = sl.load_model(folder, device="cpu")
        windows = sl.make_windows(model, n_tokens=64, limit=6)
        names = np.array([module.name for module in linears_of(model)])
        # Rounding costs a random model too little for a plan to skip anything.
        skipped = np.random.default_rng(0).random((len(OF_MODULES), len(names))) < 0.3
        attrs = {"analysis": "precision", "dtype": "float32"}
        attrs["architecture"] = model.cfg.original_architecture
        attrs["unrounded"] = ", ".join(getattr(model.cfg, "unreached_matrices", ()))
        plan = xr.Dataset(
            {"skipped": (("scheme", "module"), skipped)},
            {"scheme": list(OF_MODULES), "module": names},
            attrs,
        )
        of_family = jobs_of(plan, str(folder), windows, tmp_path_factory.mktemp("plan"))
        for scheme, of_scheme in zip(OF_MODULES, skipped, strict=True):
            jobs[family, scheme] = of_family[scheme]
            rounded[family, scheme] = names[~of_scheme].tolist()
    outcomes = in_compressor(jobs)
    return {case: (rounded[case], outcomes[case]) for case in CASES}


@pytest.mark.parametrize(("family", "scheme"), CASES)
def test_the_saved_model_has_exactly_the_unskipped_modules_quantised(tiny_runs, family, scheme):
    rounded, outcome = tiny_runs[family, scheme]
    assert sorted(outcome["quantised"]) == sorted(rounded)
    assert np.isfinite(outcome["losses"]).all()
