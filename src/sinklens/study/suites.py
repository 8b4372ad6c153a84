"""Several studies, one after another, under one landing page."""

from collections.abc import Sequence
from pathlib import Path

from tqdm.auto import tqdm

from sinklens.errors import SinklensError
from sinklens.prompts.reading import read_prompts
from sinklens.report.index import Entry, findings, write_index
from sinklens.results.runs import load_run
from sinklens.study.files import read_study
from sinklens.study.running import run_study


def run_suite(paths: Sequence[Path], out: Path, overwrite: bool) -> list[Entry]:
    """A study that fails is listed on the page with its reason, and the others go on."""
    studies = {path.stem: read_study(path, {}) for path in paths}
    entries = []
    for name, study in studies.items():
        title = study.title or name
        tqdm.write(f"{title}: {study.model}")
        try:
            prompts = read_prompts(study.prompts, **study.reading)[: study.limit]
            report = run_study(study, prompts, out / name, overwrite)
            link = report.relative_to(out).as_posix()
            entries.append(
                Entry(title, study.model, link, findings(*load_run(out / name).values()))
            )
        except SinklensError as error:
            entries.append(Entry(title, study.model, failure=str(error)))
    write_index(out / "index.html", entries, "What meaningless tokens do")
    return entries
