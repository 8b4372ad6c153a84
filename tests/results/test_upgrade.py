"""Runs that earlier releases stored, as they are read. The fixtures' weights are random."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import sinklens as sl
from sinklens.results.compared_runs import differing_settings, open_runs
from sinklens.results.runs import read_manifest
from sinklens.results.storage import from_bytes, join_results, to_bytes
from sinklens.results.upgrade import up_to_date
from sinklens.study.settings.study import Study

DATA = Path(__file__).parents[1] / "data"
FIRST, SECOND = DATA / "version-0.1" / "run", DATA / "version-0.2" / "run"
FILLER_STUDY = DATA / "version-0.3" / "filler"


@pytest.fixture(scope="module")
def results():
    return sl.load_run(SECOND)


def test_every_stored_result_describes_itself_and_can_be_stored_again(results):
    for name, result in results.items():
        assert (result.attrs["question"] == "Your analyses") == (name == "z_norm")
        assert result.attrs["topic"] and result.attrs["method_version"] == 1
        for values in result.data_vars.values():
            assert values.attrs["dimensions"].split() == list(values.dims)
    attention = results["attention"]
    xr.testing.assert_identical(from_bytes(to_bytes(attention)), attention)


def test_the_patterns_of_all_examples_are_one_variable(results):
    stored, attention = xr.load_dataset(SECOND / "attention.nc"), results["attention"]
    assert not [name for name in (*attention.variables, *attention.dims) if "later" in name]
    assert attention["view_pattern"].dims[:2] == ("view_example", "condition")
    assert attention["view_example"].values.tolist() == stored["example"].values.tolist()
    old = [stored["view_pattern"].values, *stored["later_view_pattern"].values]
    for before, now in zip(old, attention["view_pattern"].values, strict=True):
        size = before.shape[-1]
        np.testing.assert_array_equal(now[..., :size, :size], before)
        assert np.isnan(now[..., size:, :]).all()


def test_an_old_chunk_joins_a_new_one_and_keeps_its_interval(results):
    old = xr.load_dataset(SECOND / "behaviour.nc").isel(prompt=[0])
    new = results["behaviour"].isel(prompt=[1, 2])
    joined = join_results([{"behaviour": old}, {"behaviour": new}])["behaviour"]
    assert joined["accuracy"].attrs["interval"] == "wilson" and joined.attrs["method_version"] == 1
    with pytest.raises(sl.SinklensError, match="differ in their method_version"):
        join_results([{"behaviour": old}, {"behaviour": new.assign_attrs(method_version=2)}])


def test_shares_keep_the_intervals_that_were_stored_with_them():
    columns = ["mean", "ci_low", "ci_high"]
    shares = "analysis == 'behaviour' and variable in ('accuracy', 'pass_at_k', 'unfinished')"
    written = pd.read_csv(SECOND / "summary.csv").query(shares)[columns]
    now = sl.summarize(xr.load_dataset(SECOND / "behaviour.nc")).query(shares)[columns]
    np.testing.assert_allclose(now.astype(float), written, atol=1e-9)


def test_head_scores_alone_are_summarised(results):
    table = sl.summarize(results["head_scores"]).query("variable == 'induction'")
    np.testing.assert_allclose(table["mean"], results["head_scores"]["induction"].values.ravel())


def test_a_users_stored_result_is_theirs_whatever_its_name():
    stored = xr.load_dataset(SECOND / "z_norm.nc").rename(z_norm="accuracy")
    result = up_to_date("behaviour", stored.assign_attrs(analysis="behaviour"))
    assert result.attrs["question"] == "Your analyses"
    assert "interval" not in result["accuracy"].attrs


def test_settings_added_since_are_no_difference(tmp_path):
    """If this fails for a new setting, give it its old value in `results/upgrade.py`."""
    folder = shutil.copytree(FIRST, tmp_path / "new")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["settings"] = Study(**manifest["settings"] | {"bos": False}).model_dump(mode="json")
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert differing_settings(open_runs([FIRST, folder])) == {"bos": [True, False]}
    assert read_manifest(FIRST)["failures"] == {}


def test_the_comparison_has_the_measures_that_it_had(tmp_path):
    table = sl.compare_runs(SECOND, shutil.copytree(SECOND, tmp_path / "copy"))
    # 16 of the main analyses, 3 of the lens and the user's one.
    assert table["measure"].nunique() == 20 and len(table) == 40


def test_a_stored_decoding_is_selected_by_reader():
    stored, decoded = (
        xr.load_dataset(FILLER_STUDY / "decode.nc"),
        sl.load_run(FILLER_STUDY)["decode"],
    )
    lens = decoded["accuracy"].sel(reader="lens")
    np.testing.assert_array_equal(lens, stored["accuracy"].sel({"method": "lens"}))
    for values in decoded.data_vars.values():
        assert values.attrs["dimensions"].split() == list(values.dims)
    pd.testing.assert_frame_equal(sl.judge_filler(stored), sl.judge_filler(decoded))
    assert sl.figures.decoding_map(stored, method="probe") == sl.figures.decoding_map(
        decoded, method="probe"
    )
    assert stored["accuracy"].attrs["dimensions"].startswith("method")


def test_a_stored_protocol_gets_its_trend_over_the_lengths_above_zero():
    stored = xr.load_dataset(FILLER_STUDY / "protocol.nc")
    protocol, changes = up_to_date("protocol", stored), stored["answer_logprob_change"]
    # The lengths are one doubling apart.
    doubled = changes.sel(length=4) - changes.sel(length=2)
    np.testing.assert_allclose(protocol["answer_logprob_trend"], doubled, atol=1e-6)
    assert protocol.attrs["method_version"] == 2 and stored.attrs["method_version"] == 1
    assert up_to_date("protocol", stored.sel(length=[4]))["correct_trend"].isnull().all()
    assert "correct_trend" not in up_to_date("protocol", stored.sel(length=4))


def test_a_stored_filler_study_merges_resumes_and_grows(cli, tmp_path):
    folder, stored = shutil.copytree(FILLER_STUDY, tmp_path / "run"), sl.load_run(FILLER_STUDY)
    assert cli("merge", folder).exit_code == 0
    assert "reader" in xr.load_dataset(folder / "decode.nc").dims
    assert "Reading column_1 by lens" in (folder / "report.html").read_text()

    flags = ["--model", DATA / "version-0.1" / "model", "--shots", 1, "--filler-tokens", 4]
    flags += ["--set", "protocol.lengths=[2, 4]", "--set", "chunk_size=32", "--out", folder]
    # The swap is then computed from the stored decoding.
    for name in ("swap.nc", "chunks/swap-00001.zip"):
        (folder / name).unlink()
    for limit in (40, 42):
        result = cli("run", "filler", *flags, "--limit", limit)
        assert result.exit_code == 0, result.output
    grown = sl.load_run(folder)
    assert grown["decode"].attrs["n_prompts"] == grown["swap"].sizes["prompt"] == 42
    xr.testing.assert_allclose(grown["answers"].isel(prompt=range(40)), stored["answers"])
