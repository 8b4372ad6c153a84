"""The manual's code runs, and what it says of the settings is true."""

import re
import shutil
import subprocess
import tomllib
from contextlib import nullcontext
from pathlib import Path

import nbclient
import nbformat
import pandas as pd
import pytest
from datasets import Dataset

import sinklens as sl
from sinklens.models.checkpoints.source import Source
from sinklens.prompts.reading.prompts import DEFAULT_CHOICES, DEFAULT_PROBLEMS
from sinklens.results.kvpress_lines import KVPRESS_LINES
from sinklens.results.recipes import COMPRESSOR_LINES
from sinklens.study.settings.files import validate
from sinklens.study.settings.reading import ReadingSettings
from sinklens.study.settings.sections import read_sections, setting_names
from sinklens.study.settings.study import Study
from tests.test_compatibility import DATA
from tests.tiny import save_tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_CODE = [page for page in PAGES if "```" in page.read_text()]
OTHER_PROGRAMS = ("make ", "pip ", "torchrun ", "accelerate ", "vllm ", "llama-server ", "#")


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def words(text):
    return set(re.findall(r"\w+", text))


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    save_tiny("llama", folder, num_hidden_layers=4, max_position_embeddings=2048)
    return folder


@pytest.fixture
def desk(stand_in, tmp_path, monkeypatch, no_report):
    """A folder with the files that the examples name, where every model is a tiny random one."""
    monkeypatch.chdir(tmp_path)
    resolve, read = Source.resolve, Study.read_prompts
    monkeypatch.setattr(Source, "resolve", lambda *_: resolve(stand_in))
    # A filler cannot be decoded from fewer than 40 matched problems.
    monkeypatch.setattr(Study, "read_prompts", lambda x: read(x)[: 40 if x.task else 2])
    # Drawing has tests of its own.
    monkeypatch.setattr("sinklens.report.export._image", lambda *_: b"")
    monkeypatch.setattr("sinklens.report.export._renderer", nullcontext)
    monkeypatch.setattr(
        "datasets.load_dataset", lambda *_, **__: Dataset.from_dict({"question": ["Why?"]})
    )
    for name in ("quiz.jsonl", "arc-challenge-test.jsonl"):
        Path(name).write_text("".join(DEFAULT_CHOICES.read_text().splitlines(True)[:2]))
    for name in ("questions.jsonl", "gsm8k-test.jsonl"):
        shutil.copy(DEFAULT_PROBLEMS, name)
    Path("questions.csv").write_text("Frage,Antwort\nWas ist 2 + 3?,5\n")
    sums = [(x.question, x.answer, *x.intermediates.values()) for x in sl.make_problems("addition")]
    pd.DataFrame(sums, columns=["question", "answer", "ones", "tens"]).to_csv(
        "sums.csv", index=False
    )
    shutil.copy(DEFAULT_PROBLEMS.with_name("prose.txt"), "wikitext-2-test.txt")
    shutil.copy(DEFAULT_PROBLEMS.with_name("prose.txt"), "book.txt")
    Path("study.toml").write_text("model = 'any'\nanalyses = ['outputs']")
    for step in (100, 200):
        Path(f"trainer-output/checkpoint-{step}").mkdir(parents=True)
    for name in ("slashes", "dots"):
        shutil.copytree(DATA / "version-0.1" / "run", name)


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_every_example_runs(cli, desk, page):
    """But for lines that start another program, and those for other tools, tested apart."""
    names, not_run, n_run = {"sl": sl}, [], 0
    if page.name == "files.md":
        cli("run", "--model", "any", "--analyses", "census", "--layers", 0, "--out", "DIR")
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "toml":
            Path("quiz.toml").write_text(code)
            read_sections(validate({"model": "any"} | tomllib.loads(code)))
            n_run += 1
        elif language == "python":
            if saved := re.match(r"# (\w+\.py)", code):
                Path(saved[1]).write_text(code)
            exec(code, names)
            n_run += 1
        elif language != "sh" and code not in (KVPRESS_LINES, COMPRESSOR_LINES):
            not_run.append(code)
        for line in code.replace("\\\n", "").splitlines() if language == "sh" else []:
            if not line.startswith("sinklens "):
                not_run.append(line)
                continue
            script = f"SLURM_ARRAY_TASK_ID=0; printf '%s\\0' {line}"
            words = subprocess.check_output(["bash", "-c", script], text=True).split("\0")[1:-1]
            # These need a server, or are long.
            if (
                re.search("behaviour.server|--revisions|--checkpoints", line)
                or page.name == "findings.md"
            ):
                words.append("--dry-run")
            if "--labels" in words:
                pd.read_csv("sheet.csv").assign(type="none").to_csv("sheet.csv", index=False)
            result = cli(*words)
            assert result.exit_code == 0, f"{line}\n{result.output}"
            n_run += 1
    assert n_run, "None of this page's examples was run."
    assert [line for line in not_run if not line.startswith(OTHER_PROGRAMS)] == []
    assert len(re.findall(r"```\w+\n", page.read_text())) == page.read_text().count("```") // 2


def test_the_readmes_command_for_each_reader_is_planned(cli, desk):
    commands = re.findall(r"\| `sinklens (run [^`]+)` \|", (ROOT / "README.md").read_text())
    assert len(commands) == 4
    for command in commands:
        result = cli(*command.split(), "--out", "DIR", "--dry-run")
        assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_is_written_where_it_would_not_be_run(page):
    """Only blocks between backticks are run, so none may be indented or between tildes."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    assert (
        re.findall(r"^ *~~~|\n\n {4,}(?:sinklens |import |.*\bsl\.).*", prose, re.MULTILINE) == []
    )


@pytest.mark.slow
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
    written, default = validate(listed), validate({"model": listed["model"]})
    keys = set(Study.model_fields)
    assert written.model_dump(include=keys) == default.model_dump(include=keys)
    assert read_sections(written) == read_sections(default)
    assert {name for name in setting_names() if name.rpartition(".")[2] not in words(block)} <= (
        {*ReadingSettings.model_fields, "options"}
    )
    uncommented = tomllib.loads(re.sub(r"^# (\w+ = )", r"\1", block, flags=re.M))
    assert uncommented.pop("text"), "It stands in place of the prompts."
    assert validate(uncommented).limit == 100


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "python.md").read_text()
    prose = re.sub(r"```.*?```", "", reference, flags=re.DOTALL)
    # Names such as `arm` and `measure` are also words and arguments, which do not count.
    called = re.findall(r"`(?:with )?(?:sl\.)?(\w+)\(", prose)
    qualified = re.findall(r"`(?:sl\.|@)(\w+)`", prose)
    unmistakable = re.findall(r"`([A-Z]\w+|\w+_\w+)`", prose)
    assert set(sl.__all__) - {*called, *qualified, *unmistakable} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
