"""The manual's code runs, and what it says of the settings is true."""

import re
import tomllib
from pathlib import Path

import nbclient
import nbformat
import pytest

import sinklens as sl
from sinklens.study.files import validate

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_code_writes_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(code_blocks("README.md", "python")), {})
    assert "Findings" in (tmp_path / "report.html").read_text()


def test_the_page_on_prompts_runs(capsys):
    exec("\n".join(code_blocks("docs/prompts.md", "python")), {})
    assert "⟦\\n ×64⟧Answer|:" in capsys.readouterr().out


def test_the_notebook_shows_results_figures_and_head_views_inline(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": str(tmp_path)}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output.get("data", {}) for output in outputs]
    assert sum("application/vnd.plotly.v1+json" in data for data in shown) == 4
    assert any("CircuitsVis" in data.get("text/html", "") for data in shown)
    assert any("xarray.Dataset" in data.get("text/html", "") for data in shown)
    assert not [output for output in outputs if "Deprecat" in output.get("text", "")]


def test_the_listed_settings_are_the_defaults():
    (block,) = code_blocks("docs/command-line.md", "toml")
    listed = tomllib.loads(block)
    assert validate(listed) == validate({"model": listed["model"]})
    assert validate(tomllib.loads(re.sub(r"^# (\w+ = )", r"\1", block, flags=re.M))).limit == 100


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in sl.__all__ if name not in reference] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
