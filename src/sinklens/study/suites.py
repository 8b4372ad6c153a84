"""Several studies, one after another, under one landing page."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from tqdm.auto import tqdm

from sinklens.errors import SinklensError
from sinklens.progress import showing, steps
from sinklens.report.figures import compare_profiles
from sinklens.report.index import READING_PROFILES, Chart, Entry, findings, write_index
from sinklens.results.runs import load_run
from sinklens.results.verdicts import judge_claims
from sinklens.study.downloads import announce_downloads
from sinklens.study.plan import Plan, make_plan
from sinklens.study.ranks import Share
from sinklens.study.running import run_study, work_left
from sinklens.study.settings import Study

INDEX = "index.html"


def run_suite(studies: Mapping[str, Study], out: Path, overwrite: bool) -> list[Entry]:
    """Run each study in `out / name`. One that fails is listed with its reason; the rest go on.

    Studies whose names share a first part, as in "three-models/qwen", are drawn side by side.
    """
    plans: dict[str, Plan] = {}
    failures: dict[str, str] = {}
    for name, study in studies.items():
        try:
            plans[name] = make_plan(study, study.read_prompts())
        except SinklensError as error:
            failures[name] = str(error)
    announce_downloads(list(plans.values()))

    entries = {}
    with showing("Studies", 0, wanted=True):
        for name in steps(plans, [work_left(plan, out / name) for name, plan in plans.items()]):
            study = studies[name]
            tqdm.write(f"{name}: {study.model}")
            try:
                run_study(plans[name], out / name, Share(), overwrite)
                results, link = load_run(out / name).values(), f"{name}/report.html"
                told, verdicts = findings(*results), judge_claims(*results)
                entries[name] = Entry(
                    study.title or name, study.model, link, told, verdicts=verdicts
                )
            except SinklensError as error:
                failures[name] = str(error)
    entries = {
        name: entries.get(name) or Entry(study.title or name, study.model, failure=failures[name])
        for name, study in studies.items()
    }

    finished = {name: study for name, study in studies.items() if name not in failures}
    comparisons = _comparisons(finished, out)
    write_index(out / INDEX, list(entries.values()), "What meaningless tokens do", comparisons)
    return list(entries.values())


def _comparisons(studies: Mapping[str, Study], out: Path) -> list[Chart]:
    groups: dict[str, dict[str, Study]] = defaultdict(dict)
    for name, study in studies.items():
        if "/" in name and "attention" in study.analyses:
            groups[name.partition("/")[0]][name] = study
    charts = []
    for members in groups.values():
        figure = compare_profiles(
            [load_run(out / name)["attention"] for name in members],
            [study.heads[0] if study.heads else None for study in members.values()],
            [study.skip_first_token for study in members.values()],
        )
        charts.append(Chart("Models side by side", READING_PROFILES, figure))
    return charts
