import json
import shutil

import xarray as xr

import sinklens as sl
from tests.tiny import save_tiny


def test_every_analysis_in_one_command(cli, llama, tmp_path):
    folder = shutil.copytree(llama.folder, tmp_path / "model")
    shutil.copytree(llama.folder, folder / "late")
    save_tiny("llama", folder / "early", seed=1)
    study = tmp_path / "study.toml"
    study.write_text(
        "model = 'model'\nanalyses = ['all']\nlimit = 3\nchunk_size = 2\n"
        "layers = [0, 1]\nfiller.n_tokens = 4\n"
        "patching = {limit = 1, hide = true, kv_heads = true}\nbehaviour.max_new_tokens = 3\n"
        "window_tokens = 48\naudit.first = [4]\n"
        "protocol.lengths = [2, 4]\nsweep = {lengths = [2, 4], revisions = ['early', 'late']}"
    )
    assert cli("run", study, "--out", tmp_path / "out").exit_code == 0
    results = sl.load_run(tmp_path / "out")
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    # Three prompts are too few to fit a probe to.
    assert set(manifest["undefined"]) == {"decode"}
    # A random model has no sink to explain.
    missing = set(manifest["expected_results"]) - set(results)
    assert missing == {"decode", "sink_neurons", "sink_ablations"}
    assert len(results) == 26
    assert sl.judge_claims(*results.values())["mean"].notnull().all()

    pairs = sl.make_pairs(llama.model, sl.read_prompts()[:3], sl.Filler(n_tokens=4))
    alone = sl.measure_mlp(llama.model, pairs, [0, 1], controls=sl.CONTROLS, arm=True)
    xr.testing.assert_allclose(results["mlp"], alone, atol=1e-3)
    kl = results["sweep"].kl.sel(length=4, drop=True).squeeze(drop=True)
    expected = results["outputs"].kl.sel(condition="filled", drop=True)
    xr.testing.assert_allclose(kl.sel(revision="late", drop=True), expected, atol=1e-5)
    assert abs(kl.sel(revision="early") - expected).min() > 1e-4
    lines = (tmp_path / "out" / "generations.jsonl").read_text().splitlines()
    assert [json.loads(line)["generation"] for line in lines] == results[
        "behaviour"
    ].generation.values.ravel().tolist()


def test_generation_that_cannot_fit_is_refused_at_the_start(cli, llama, tmp_path):
    flags = ["--analyses", "behaviour", "--max-memory", "60MB", "--set", "behaviour.n_samples=900"]
    flags += ["--limit", 3, "--set", "behaviour.temperature=1", "--set", "behaviour.batch_size=900"]
    result = cli("run", "--model", llama.folder, *flags, "--out", tmp_path / "out")
    assert (
        result.exit_code == 1
        and "Generation of" in result.output
        and "needs about" in result.output
    )
    assert not (tmp_path / "out").exists()


def test_several_studies_show_their_first_figures_early_and_link_to_each_other(
    cli, tiny_of, tmp_path
):
    for family in ("gpt2", "pythia"):
        (tmp_path / f"{family}.toml").write_text(
            f"model = '{tiny_of(family).folder}'\nlimit = 10\nlayers = [1]\ncontrols = []\n"
            "analyses = ['attention', 'displacement', 'sinks']"
        )
    out = tmp_path / "out"
    said = cli("run", tmp_path, "--out", out).output
    assert said.index("pythia, first look") < said.index("can be opened now") < said.index("gpt2: ")
    cli("run", tmp_path / "gpt2.toml", "--out", tmp_path / "alone")
    grown = sl.load_run(out / "gpt2")
    for name, result in sl.load_run(tmp_path / "alone").items():
        xr.testing.assert_allclose(grown[name], result, atol=1e-5)
    index, comparison = ((out / f"{name}.html").read_text() for name in ("index", "comparison"))
    assert 'href="comparison.html"' in index
    assert 'href="gpt2/report.html#attention"' in index and "<mark> / / /" in index
    assert 'href="index.html"' in comparison and 'href="gpt2/report.html"' in comparison
    assert 'href="../index.html"' in (out / "gpt2" / "report.html").read_text()
    # The two have the same shape, but no head in common.
    assert 'id="by-head"' not in comparison
