"""The study file and the command of a report repeat its run, and its pages hold every prompt."""

import html
import json
import re
import shlex
import shutil
import tomllib
from urllib.parse import unquote

import pytest
import xarray as xr

import sinklens as sl
from sinklens.prompts.problems import examples_and_problems
from sinklens.results.runs import read_manifest
from sinklens.study.repeating import study_file
from sinklens.study.settings.bundled import find_studies
from sinklens.study.settings.files import read_studies, validate
from sinklens.study.storage.growth import fresh_run
from sinklens.study.workers import plan_of
from tests.report.test_privacy import HOME, PRIVATE, URL
from tests.test_compatibility import DATA

HOSTILE = "Say \"\"\" ''' \\n </script>\x1b\x7f\r\n[x] é."


def planned(path, overrides=None):
    (study,) = read_studies([path] if path else [], overrides or {}).values()
    return fresh_run(plan_of(study)).manifest


def saved(manifest, folder, *beside):
    """Do as the page says: save the study file, and put these beside it."""
    offer = study_file(manifest)
    folder.mkdir()
    (folder / offer.name).write_text(offer.text, "utf-8")
    for path in beside:
        assert path.name in offer.notes[0] and str(path.parent) not in repr(offer)
        (folder / path.name).symlink_to(path)
    return folder / offer.name


def test_the_command_on_a_page_repeats_a_run_of_three_experiments(
    cli, llama, tmp_path, monkeypatch
):
    first, there = tmp_path / "first", tmp_path / "there"
    sizes = ["audit.limit=2", "audit.window=8", "window_tokens=48", "protocol.lengths=[2]"]
    command = ["run", "--model", llama.folder, "--analyses", "lens,protocol,audit", "--limit", 2]
    command += ["--controls", "position", "--filler-tokens", 3, "--instruction", HOSTILE]
    assert cli(*command, *(f"--set={size}" for size in sizes), "--out", first).exit_code == 0
    page = (first / "report.html").read_text("utf-8")
    assert str(llama.folder.parent) not in unquote(page)

    text, name = re.search(r'"data:application/toml[^,]*,(.*?)" download="(.*?)"', page).groups()
    there.mkdir()
    (there / name).write_bytes(unquote(text).encode())
    (there / llama.folder.name).symlink_to(llama.folder)
    monkeypatch.chdir(there)
    monkeypatch.setattr("sinklens.study.storage.merging.write_run_report", lambda *_: there)
    words = shlex.split(html.unescape(re.search('"command">(.*?)<', page)[1]))
    assert cli(*words[1:]).exit_code == 0
    assert read_manifest(there / "repeat")["identity"] == read_manifest(first)["identity"]
    run, repeat = sl.load_run(first), sl.load_run("repeat")
    for result in run:
        xr.testing.assert_equal(run[result], repeat[result])

    data = r'<table data-name="([\w-]*prompts)">.*?application/json">(.*?)</script>'
    tables = {name: json.loads(rows) for name, rows in re.findall(data, page, re.DOTALL)}
    asked = {name: sorted(row[:3] for row in rows[1:]) for name, rows in tables.items()}
    _, additions = examples_and_problems("addition", 2, 2, 0)
    for name, prompts in {"prompts": sl.read_prompts()[:2], "problem-prompts": additions}.items():
        assert asked[name] == [[at, p.question, p.answer] for at, p in enumerate(prompts)]
    header, *rows = tables["problem-prompts"]
    assert header[-1] == "Right with no filler (%)"
    right = run["protocol"]["plain_correct"].values
    assert [row[-1] for row in sorted(rows)] == (100 * right).tolist()
    windows = [window.prompt.question for window in sl.make_windows(llama.model, None, 48)[:2]]
    assert [row[1] for row in asked["window-prompts"]] == windows
    pages = dict(re.findall('<template data-prompt="(.*?)">(.*?)</template>', page, re.DOTALL))
    assert "#logit-lens" in pages["1"] and "#logit-lens" not in pages["problem-1"]
    assert additions[1].question in pages["problem-1"] and "window-1" in pages


@pytest.mark.parametrize(
    ("bundled", "overrides"),
    [
        (None, {}),
        (None, {"analyses": ["all", "lens"], "window_tokens": 200}),
        (None, {"analyses": ["answers", "audit"], "bos": True, "window_tokens": 48}),
        (None, {"analyses": ["answers"], "controls": ["position", "other_filler", "prose"]}),
        ("audit", {"window_tokens": 48}),
        ("filler", {"protocol.lengths": [2], "limit": 44}),
        ("reasoning", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Skipping")
def test_a_study_file_plans_the_same_chunks(llama, tmp_path, bundled, overrides):
    overrides = {"model": str(llama.folder), "limit": 4} | overrides
    run = planned(bundled and find_studies(bundled)[0], overrides)
    repeat = planned(saved(run, tmp_path / "there", llama.folder))
    assert (repeat["identity"], repeat["contents"]) == (run["identity"], run["contents"])
    for task in plan_of(validate(run["study"])).tasks if not bundled else ():
        rows = run["own_prompts"].get(task.results[0])
        assert not rows or all(rows[p.index]["question"] == p.prompt.question for p in task.pairs)
    assert repeat["study"].get("analyses") == run["study"].get("analyses")


def test_files_of_one_name_stay_apart(llama, tmp_path):
    for folder in ("asked", "solved"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "q.csv").write_text(f"question,answer\nWhat is {folder}?,1\n")
    files = {"prompts": tmp_path / "asked" / "q.csv", "examples": tmp_path / "solved" / "q.csv"}
    given = {key: str(path) for key, path in (files | {"model": llama.folder}).items()}
    run = planned(None, given | {"filler.n_tokens": 2, "place": "after", "arm.enabled": False})
    path = saved(run, tmp_path / "there", llama.folder, files["prompts"])
    assert "3/q.csv (the solved examples)" in study_file(run).notes[0]
    shutil.copytree(tmp_path / "solved", path.parent / "3")
    assert planned(path)["contents"] == run["contents"]


def test_a_hub_model_is_pinned_and_what_is_private_is_asked_for():
    commit, manifest = "a1" * 20, read_manifest(DATA / "version-0.3" / "audit")
    study = {"model": "lab/tuned", "revision": "main", "device": "cuda:3", "prompts": "lab/sums"}
    study |= {"analyses": ["behaviour", f"{HOME}/mine.py:gap"], "instruction": "List /usr/bin/x."}
    study |= {"behaviour": {"server": URL, "server_model": "tuned", "stop": ["/a/b"]}}
    study |= {"options": {"gap": {"api_key": "sk-123", "table": f"{HOME}/t.csv", "k": 2}}}
    version = f"main ({commit}), on lab/base at {'b2' * 20}"
    offer = study_file(manifest | {"study": study, "model": "lab/tuned", "revision": version})
    assert not [word for word in PRIVATE if word in repr(offer)]
    assert tomllib.loads(offer.text) == {
        **{"model": "lab/tuned", "revision": commit, "prompts": "lab/sums"},
        **{"analyses": ["behaviour", "./mine.py:gap"], "instruction": "List /usr/bin/x."},
        "behaviour": {"server_model": "tuned", "stop": ["/a/b"]},
        "options": {"gap": {"k": 2}},
    }
    asked_for = re.findall(r"--set (\S+)=", offer.command)
    assert asked_for == ["behaviour.server", "options.gap.api_key", "options.gap.table"]
    assert study["behaviour"]["server"] == URL


@pytest.mark.parametrize("run", ["version-0.2/run", "version-0.3/filler", "version-0.3/audit"])
def test_an_older_runs_file_has_its_settings(tmp_path, run):
    manifest = read_manifest(DATA / run)
    (study,) = read_studies([saved(manifest, tmp_path / "there")], {}).values()
    for identity in manifest["identity"]["results"].values():
        shared = identity.keys() & study.deciding().keys()
        assert shared and all(identity[key] == study.deciding()[key] for key in shared)
    assert not {"controls", "arm"} & study.model_fields_set
