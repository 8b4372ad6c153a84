"""What released programs and stored runs rely on."""

import inspect
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer

import sinklens as sl
from sinklens.cli import app
from sinklens.study.settings.sections import setting_names

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
MADE_BY_SINKLENS = ("Pair", "View", "SinklensError", "SinklensWarning")
"""The manual shows what these have, and never a call that makes one."""


def public_surface():
    """A line per name, parameter, flag and setting, so that adding one changes no other line."""
    names = {name: getattr(sl, name) for name in sl.__all__}
    names |= {f"figures.{name}": getattr(sl.figures, name) for name in sl.figures.__all__}
    for name, value in names.items():
        yield name
        if callable(value) and name not in MADE_BY_SINKLENS:
            for place, each in enumerate(inspect.signature(value).parameters.values()):
                position = "keyword" if each.kind is each.KEYWORD_ONLY else place
                default = "" if each.default is each.empty else f" = {each.default!r}"
                yield f"{name} {position} {each.name}{default}"
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"sinklens {name} {each.opts[0]}" for each in command.params)
    yield from (f"setting {name}" for name in setting_names())


def test_the_public_surface_is_the_pinned_one():
    assert set(public_surface()) == set((DATA / "public-surface.txt").read_text().splitlines())


@pytest.mark.parametrize(
    ("fixture", "n_results"),
    [
        ("format-1", 16),
        ("version-0.2/run", 21),
        ("version-0.3/audit", 3),
        ("version-0.3/filler", 4),
    ],
)
def test_a_stored_run_opens_whole(cli, tmp_path, fixture, n_results):
    """The fixture is of a tiny random checkpoint, so its numbers say nothing about any model."""
    folder = shutil.copytree(DATA / fixture, tmp_path / "run")
    results = sl.load_run(folder)
    assert set(results) == {path.stem for path in folder.glob("*.nc")}
    assert len(results) == n_results
    # Those releases left the head scores out of the summary.
    summary = sl.summarize(*results.values()).query("analysis != 'head_scores'")
    # The protocol's trends are fitted again, which the tests of upgrading check.
    stored, written = (
        table.loc[~table["variable"].str.endswith("_trend"), "mean"].astype(float)
        for table in (summary, pd.read_csv(folder / "summary.csv"))
    )
    np.testing.assert_allclose(stored, written, rtol=1e-6, atol=1e-12)
    assert cli("report", folder).exit_code == 0


def test_a_newer_format_is_refused(cli, tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 2}))
    result = cli("report", tmp_path)
    assert result.exit_code == 1 and "Upgrade sinklens" in result.output


def test_importing_and_help_load_nothing_heavy():
    script = (
        "import sys; from sinklens.cli import app; app(['--help'], standalone_mode=False); "
        "assert not {'torch', 'pandas', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_the_wheel_ships_the_data_and_the_studies(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = set(wheel.namelist())
    files = [path for path in (ROOT / "src").rglob("*.*") if "__pycache__" not in path.parts]
    expected = {path.relative_to(ROOT / "src").as_posix() for path in files}
    expected |= {
        f"sinklens/study/{p.relative_to(ROOT).as_posix()}" for p in ROOT.glob("analyses/*/*")
    }
    assert "sinklens/py.typed" in expected and expected <= shipped
