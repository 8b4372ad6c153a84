"""A run that grows equals a clean one, computes only what it lacks, and costs the user no file."""

import json
import shutil
from unittest.mock import Mock

import pytest
import xarray as xr

import sinklens as sl
from sinklens.models.memory import container_limits
from sinklens.results.findings.attention import findings
from sinklens.results.provenance import library_versions
from sinklens.study.storage.chunks import ChunkStore
from tests.test_compatibility import DATA

SHORT = ["--filler-tokens", 4, "--instruction", "Go.", "--controls", "position"]
SHORT += ["--set", "chunk_size=4"]


@pytest.fixture
def run(cli, llama, tmp_path, no_report):
    def call(*flags, out="run", model=llama.folder, code=0):
        flags = ["--analyses", "attention", "--limit", 3, *SHORT, *flags, "--out", tmp_path / out]
        result = cli("run", "--model", model, *flags)
        assert result.exit_code == code, result.output
        return result.output

    return call


@pytest.fixture
def computed(monkeypatch):
    """Each result's prompts, as they are written."""
    prompts, write = {}, ChunkStore.write

    def note(store, name, outcome):
        for result, part in outcome.results.items():
            prompts.setdefault(result, []).extend(part.coords.get("prompt", []))
        write(store, name, outcome)

    monkeypatch.setattr(ChunkStore, "write", note)
    return prompts


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and ".locks" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def assert_equal_runs(first, second, but=()):
    first, second = sl.load_run(first), sl.load_run(second)
    assert list(first) == list(second)
    for name in first:
        ours, theirs = (each[name].drop_vars(but, errors="ignore") for each in (first, second))
        xr.testing.assert_allclose(ours, theirs, atol=2e-4, rtol=1e-3)
        assert but or ours.attrs == theirs.attrs


def test_more_prompts_and_analyses_equal_a_clean_run(run, computed, tmp_path):
    few = ["--set", "patching.segments=0", "--set", "patching.filler_sites=['kv']"]
    few += ["--layers", 1, "--set", "behaviour.max_new_tokens=2", "--set", "sweep.lengths=[2]"]
    first = [*few, "--analyses", "attention,patching,behaviour,sweep"]
    run(*first, "--set", "patching.limit=1")
    computed.clear()
    more = [*first, "--analyses", "attention,sinks,patching,behaviour,sweep", "--limit", 6]
    more += ["--set", "patching.limit=2", "--set", "patching.hide=true"]
    assert "sinks: 6 prompts to compute, 0 done" in run(*more, "--dry-run") and not computed
    run(*more)
    assert computed["attention"] == computed["behaviour"] == computed["sweep"] == [3, 4, 5]
    assert computed["sinks"] == list(range(6)) and computed["patching"] == [1]
    run(*more, out="clean")
    assert_equal_runs(tmp_path / "run", tmp_path / "clean")


def test_prompts_are_added_at_the_files_end_only(run, computed, tmp_path):
    file = tmp_path / "q.txt"
    for text in ("One?\nTwo?", "One?\nTwo?\nThree?", "One?\nTwo?\nThree?\nFour?"):
        file.write_text(text)
        computed.clear()
        run("--prompts", file, "--limit", 9)
    assert computed == {"attention": [3]}
    assert sl.load_run(tmp_path / "run")["attention"].sizes["example"] == 3
    before = files(tmp_path / "run")
    assert "limit of 2" in run("--prompts", file, "--limit", 2, code=1)
    assert "leave out" in run("--prompts", file, "--limit", 9, "--analyses", "mlp", code=1)
    assert "layers was null" in run("--prompts", file, "--limit", 9, "--layers", 0, code=1)
    file.write_text("Zero?\nOne?\nTwo?\nThree?\nFour?")
    assert "added at its end" in run("--prompts", file, "--limit", 9, code=1)
    assert files(tmp_path / "run") == before


def test_what_decides_no_number_neither_blocks_nor_spoils(run, llama, computed, tmp_path):
    flags = ["--analyses", "behaviour", "--set", "behaviour.max_new_tokens=2"]
    run(*flags)
    (link := tmp_path / "link").symlink_to(llama.folder)
    others = ["--set", "behaviour.batch_size=1", "--set", "chunk_size=3", "--max-memory", "2GB"]
    others += ["--device", "cpu", "--layers", 0, "--set", "patching.site=pattern"]
    computed.clear()
    run(*flags, *others, "--limit", 4, model=f"{link}/.")
    assert computed == {"outputs": [3], "behaviour": [3]}
    run(*flags, "--limit", 4, model=f"{link}/.", out="clean")
    assert_equal_runs(tmp_path / "run", tmp_path / "clean")


def test_chunks_of_several_library_versions_are_recorded(run, tmp_path, monkeypatch):
    run()
    ours = library_versions()["torch"]
    monkeypatch.setitem(library_versions(), "torch", "99.0")
    assert "several library versions" in run("--limit", 4)
    assert sl.load_run(tmp_path / "run")["attention"].torch_version == f"{ours}; 99.0"
    assert "; 99.0" in json.loads((tmp_path / "run/manifest.json").read_text())["versions"]["torch"]


def test_a_run_without_its_chunks_grows_from_its_results(run, tmp_path, monkeypatch):
    run("--limit", 5)
    shutil.rmtree(tmp_path / "run" / "chunks")
    assert "1 prompts to compute, 5 done" in run("--limit", 6, "--dry-run")
    with monkeypatch.context() as patch:
        patch.setattr("sinklens.study.running.compute_chunks", Mock(side_effect=KeyboardInterrupt))
        run("--limit", 6, code=130)
    with pytest.warns(sl.SinklensWarning, match="not finished growing"):
        assert sl.load_run(tmp_path / "run")["attention"].sizes["prompt"] == 5
    run("--limit", 6)
    run("--limit", 6, out="clean")
    assert_equal_runs(tmp_path / "run", tmp_path / "clean")


def test_a_run_of_version_0_1_is_refused_for_growing(run, tmp_path):
    """The fixtures are of a tiny random checkpoint, which lies beside the first."""
    old = shutil.copytree(DATA / "version-0.1", tmp_path / "old")
    before = files(old / "run")
    said = run("--prompts", old / "questions.csv", model=old / "model", out="old/run", code=1)
    assert "cannot grow" in said and files(old / "run") == before


def test_a_run_whose_method_has_changed_opens_and_is_refused_for_growing(cli, tmp_path):
    old = shutil.copytree(DATA / "version-0.2" / "run", tmp_path / "run")
    before = files(old)
    result = cli("run", DATA / "version-0.2" / "study.toml", "--limit", 4, "--out", old)
    assert result.exit_code == 1 and files(old) == before
    assert "the method of behaviour was version 1 and is now version 2" in result.output
    assert "attention" not in result.output


def test_a_run_of_version_0_2_grows_where_its_methods_stand(cli, no_report, tmp_path):
    old = shutil.copytree(DATA / "version-0.2" / "run", tmp_path / "run")
    manifest = json.loads((old / "manifest.json").read_text())
    # What that release stores for a study of these two analyses alone.
    names = ["attention", "displacement"]
    manifest["contents"] = {
        name: chunk | {"results": names}
        for name, chunk in manifest["contents"].items()
        if "attention" in chunk["results"]
    }
    manifest["chunks"] = manifest["merged"] = list(manifest["contents"])
    manifest["results"] = manifest["expected_results"] = names
    (old / "manifest.json").write_text(json.dumps(manifest))
    before = sl.load_run(old)["attention"]["filler_mass"]
    flags = [DATA / "version-0.2" / "study.toml", "--analyses", ",".join(names), "--limit", 4]
    for out in (old, tmp_path / "clean"):
        result = cli("run", *flags, "--out", out)
        assert result.exit_code == 0, result.output
    grown, clean = (sl.load_run(out)["attention"] for out in (old, tmp_path / "clean"))
    assert (grown["filler_mass"].sel(prompt=before["prompt"]) == before).all()
    xr.testing.assert_allclose(grown["filler_mass"], clean["filler_mass"], atol=1e-5)
    # What that release did not measure is there for the new prompts alone, and says so.
    is_new = ~grown["prompt"].isin(before["prompt"])
    spreads = grown["spread_log_ratio"], clean["spread_log_ratio"].where(is_new)
    xr.testing.assert_allclose(*spreads, atol=1e-5)
    (flatter,) = [found for found in findings({"attention": grown}) if found.key == "spread_ratio"]
    assert flatter.count == is_new.sum() < 4


def test_other_stop_tokens_or_another_back_end_are_refused(run, llama, tmp_path):
    model = shutil.copytree(llama.folder, tmp_path / "model")
    flags = ["--analyses", "behaviour", "--set", "behaviour.max_new_tokens=2"]
    run(*flags, model=model)
    flags += ["--limit", 4]
    assert "backend was" in run(*flags, "--backend", "transformers", model=model, code=1)
    (model / "generation_config.json").write_text('{"eos_token_id": [2, 77]}')
    assert "stop tokens was" in run(*flags, model=model, code=1)


def test_what_was_left_out_is_said_in_the_report(cli, llama, tmp_path):
    (file := tmp_path / "sums.csv").write_text("question,answer\n1+1?,2\n1+2?,3\n2+2?,4\n2+3?,5\n")
    flags = ["--prompts", file, "--examples", file, "--shots", 1, "--limit", 2, *SHORT]
    flags += ["--analyses", "attention", "--out", tmp_path / "run"]
    assert cli("run", "--model", llama.folder, *flags).exit_code == 0
    asked = (tmp_path / "run" / "prompts.jsonl").read_text().splitlines()
    assert [json.loads(line)["question"] for line in asked] == ["1+2?", "2+2?"]
    assert "1 of the prompts are left out" in (tmp_path / "run" / "report.html").read_text()


def test_revisions_with_the_same_weights_are_refused(run, llama, tmp_path):
    folder = shutil.copytree(llama.folder, tmp_path / "model")
    for name in ("early", "late"):
        shutil.copytree(llama.folder, folder / name)
    flags = ["--analyses", "sweep", "--set", "sweep.revisions=['early', 'late']"]
    assert "hold the same weights" in run(*flags, model=folder, code=1)


def test_the_chunks_of_version_0_1_still_merge(cli, tmp_path):
    old = shutil.copytree(DATA / "version-0.1" / "run", tmp_path / "run")
    before = sl.load_run(old)
    (old / "attention.nc").unlink()
    assert cli("merge", old).exit_code == 0
    xr.testing.assert_identical(sl.load_run(old)["attention"], before["attention"])


@pytest.mark.parametrize("name", ["manifest.json", "report.html", "chunks/pass-00000.zip"])
def test_overwrite_never_takes_a_foreign_file(run, tmp_path, name):
    (mine := tmp_path / "run" / name).parent.mkdir(parents=True)
    mine.write_text('{"format_version": 1}')
    run("--overwrite", code=1)
    assert files(tmp_path / "run") == {name: b'{"format_version": 1}'}


def test_overwrite_deletes_only_what_the_manifest_lists(run, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (out := tmp_path / "run").mkdir()
    (out / "chunks").symlink_to(scratch)
    run("--limit", 5)
    mine = [scratch / "notes.zip", out / "generations.jsonl", out / "sinks.nc"]
    for path in mine:
        path.write_text("mine")
    assert "sinks.nc" in run("--limit", 5, "--analyses", "attention,sinks", code=1)
    run("--overwrite", "--analyses", "mlp")
    assert all(path.read_text() == "mine" for path in mine) and (out / "chunks").is_symlink()
    assert {path.name for path in scratch.iterdir()} == {"notes.zip", "pass-00000.zip"}
    assert not (out / "attention.nc").exists()


def test_old_results_outlive_a_new_run_that_cannot_start(run, llama, tmp_path):
    run()
    before = files(tmp_path / "run")
    weights = shutil.copytree(llama.folder, tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-999])
    assert "damaged" in run("--overwrite", model=weights.parent, code=1)
    (mine := tmp_path / "mine.py").write_text("import sinklens\n@sinklens.analysis\ndef f(v): 1/0")
    assert "ZeroDivision" in run("--overwrite", "--analyses", mine, code=1)
    assert files(tmp_path / "run") == before


def test_a_suite_keeps_a_foreign_index(cli, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    assert "not an index" in cli("run", "small", "--out", tmp_path).output
    assert files(tmp_path) == {"index.html": b"mine"}


def test_a_cut_off_manifest_is_refused(run, tmp_path):
    run()
    manifest = tmp_path / "run" / "manifest.json"
    manifest.write_bytes(manifest.read_bytes()[:200])
    with pytest.raises(sl.SinklensError, match="cut off or damaged"):
        sl.load_run(tmp_path / "run")


def test_a_dry_run_writes_nothing(run, tmp_path):
    said = run("--dry-run")
    assert "3 prompts to compute" in said and "peak memory" in said and "To download" in said
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "setting",
    ["behaviour.n_samples=5000", "behaviour.max_new_tokens=999999", f"sweep.lengths={[1] * 1001}"],
)
def test_a_job_past_a_limit_is_refused(run, setting):
    assert "past the limit" in run("--set", setting, code=1)


def test_a_refusal_for_memory_names_a_batch_size_that_fits(run):
    flags = ["--analyses", "behaviour", "--max-memory", "9MB", "--set", "behaviour.n_samples=90"]
    flags += ["--set", "behaviour.temperature=1", "--dry-run"]
    said = run(*flags, "--set", "behaviour.batch_size=900", code=1)
    size = int(said.split("behaviour.batch_size=")[1].split(",")[0])
    run(*flags, "--set", f"behaviour.batch_size={size}")
    run(*flags, "--set", f"behaviour.batch_size={size + 1}", code=1)


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("4:cpu,memory:/job/step", "memory/job/memory.limit_in_bytes"),
        ("0::/docker/a", "memory.max"),
    ],
)
def test_a_containers_limit_is_read(tmp_path, line, file):
    written = {"proc/self/cgroup": f"2:pids:/x\n{line}\n", f"sys/fs/cgroup/{file}": "4700000000\n"}
    for name, text in written.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(container_limits(tmp_path)) == [4_000_000_000]


def test_a_run_resumes_after_a_rank_is_killed(run, computed, tmp_path, monkeypatch):
    write = ChunkStore.write

    def die_in_the_second_chunk(store, name, outcome):
        if name == "pass-00002":
            # As a kill leaves it: the file is cut off, and nothing is tidied.
            store.path(name).write_bytes(b"PK")
            raise SystemExit(137)
        write(store, name, outcome)

    with monkeypatch.context() as launcher:
        launcher.setattr(ChunkStore, "write", die_in_the_second_chunk)
        launcher.setenv("WORLD_SIZE", "2")
        for rank, code in (("0", 137), ("1", 0)):
            launcher.setenv("RANK", rank)
            run("--limit", 12, code=code)
    assert not (tmp_path / "run" / "attention.nc").exists()
    computed.clear()
    run("--limit", 12)
    assert computed == {"attention": [8, 9, 10, 11]}
    assert sl.load_run(tmp_path / "run")["attention"].sizes["prompt"] == 12
