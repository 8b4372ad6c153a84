"""Several studies under one landing page, which is written again as each finishes."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import xarray as xr
from tqdm.auto import tqdm

from sinklens.analyses import DEFAULT_ANALYSES
from sinklens.errors import SinklensError, SinklensWarning, reason_for
from sinklens.models.built import is_built, needs_training
from sinklens.report.blocks import Chart
from sinklens.report.compare import write_comparison
from sinklens.report.figures import compare_profiles
from sinklens.report.index import Entry, write_index
from sinklens.report.page import SUBJECTS
from sinklens.report.topics.attention import READING_PROFILES
from sinklens.results.files import check_page_replaceable, is_page
from sinklens.results.lookup import is_users
from sinklens.results.runs import COMPARISON, INDEX, REPORT, load_run, read_manifest
from sinklens.study.computing import cost
from sinklens.study.planning.plan import Plan
from sinklens.study.preview import downloads, work_left
from sinklens.study.ranks import Share
from sinklens.study.settings.sections import read_sections
from sinklens.study.settings.study import Study
from sinklens.study.storage.folder import stored_manifest
from sinklens.study.workers import Assignment, plan_of, run_each

_TITLE = "What meaningless tokens do"
# In the units of `cost`, this is about half a minute of one core.
_COST_OF_TRAINING = 5e12
# The other prompts wait for the pass that they share with the slower analyses.
_N_FIRST_PROMPTS = 8


def run_suite(
    studies: Mapping[str, Study], out: Path, overwrite: bool, jobs: int = 1
) -> list[Entry]:
    """Run each study in `out / name`. One that fails is listed with its reason; the rest go on.

    Studies whose names share a first part, as in "three-models/qwen", are drawn side by side.
    """
    check_page_replaceable(out / INDEX, "index")
    _check_servers(studies)
    entries = {}
    assignments: list[Assignment] = []
    plans: list[Plan] = []
    for name, study in studies.items():
        entries[name] = Entry(
            study.title or name,
            study.model,
            pending=True,
            earlier_link=f"{name}/{REPORT}" if is_page(out / name / REPORT, "report") else None,
        )
        try:
            # Planning needs the checkpoint, and training it is work for whoever runs the study.
            if needs_training(study.model):
                assignments.append(
                    Assignment(name, study, out / name, overwrite, _COST_OF_TRAINING)
                )
            else:
                plans.append(plan_of(study))
                assignments += _assignments(name, study, plans[-1], out / name, overwrite)
        # Whatever one study raises, the others are still wanted.
        except Exception as error:
            entries[name] = replace(entries[name], pending=False, failure=reason_for(error))
    tqdm.write(downloads(plans))

    def write() -> None:
        finished = {name: study for name, study in studies.items() if entries[name].link}
        has_comparison = is_page(out / COMPARISON, "comparison")
        links = {"Comparison": COMPARISON} if has_comparison else {}
        comparisons = _comparisons(finished, entries)
        write_index(out / INDEX, list(entries.values()), _title(studies), comparisons, links)

    # Written now, so that each report finds an index to link to.
    write()
    n_first_looks = sum(assignment.is_first_look for assignment in assignments)
    for assignment, failure in run_each(assignments, jobs):
        outcome = {"failure": failure, "link": None} if failure else _outcome(assignment)
        outcome |= {"pending": False, "is_first_look": assignment.is_first_look and not failure}
        entries[assignment.name] = replace(entries[assignment.name], **outcome)
        write()
        n_first_looks -= assignment.is_first_look
        if assignment.is_first_look and not n_first_looks:
            tqdm.write(f"The first figures can be opened now, while the rest runs: {out / INDEX}")
            # A study may have begun to grow by now, which reading it would warn of.
            with warnings.catch_warnings(action="ignore", category=SinklensWarning):
                _compare_alike(studies, entries, out)
    if _compare_alike(studies, entries, out):
        write()
    return list(entries.values())


def _title(studies: Mapping[str, Study]) -> str:
    """Return the index's title, which speaks of a filler unless no analysis takes one."""
    analyses = {name for study in studies.values() for name in study.analyses}
    if analyses and analyses <= SUBJECTS.keys():
        return next(subject for name, subject in SUBJECTS.items() if name in analyses)
    return _TITLE


def _assignments(
    name: str, study: Study, plan: Plan, folder: Path, overwrite: bool
) -> list[Assignment]:
    """Return the study's work. In a new folder, a quick look at a few prompts comes first."""
    left = work_left(plan, folder, Share(), overwrite)
    whole = Assignment(name, study, folder, overwrite, cost(plan, left))
    quick = tuple(analysis for analysis in DEFAULT_ANALYSES if analysis in plan.parts.analyses)
    # A first look must not take the place of a stored run.
    is_new = stored_manifest(folder) is None
    if not (is_new and 0 < len(quick) < len(plan.parts.analyses)) or study.options:
        return [whole]
    limit = min(len(plan.pairs), _N_FIRST_PROMPTS)
    quick_study = study.model_copy(update={"analyses": quick, "limit": limit})
    quick_plan = plan_of(quick_study)
    quick_cost = cost(quick_plan, work_left(quick_plan, folder, Share(), overwrite))
    return [
        Assignment(name, quick_study, folder, overwrite, quick_cost, is_first_look=True),
        replace(whole, overwrite=False, cost=max(whole.cost - quick_cost, 1)),
    ]


def _compare_alike(studies: Mapping[str, Study], entries: Mapping[str, Entry], out: Path) -> bool:
    """Compare the most finished studies that share their analyses, and say whether any were."""
    finished = {
        name: frozenset(study.analyses)
        for name, study in studies.items()
        if entries[name].link and not is_built(study.model)
    }
    # A study may have further analyses, as where only one model is good enough for them.
    commonest = Counter(finished.values()).most_common(1)
    folders = [out / name for name, own in finished.items() if own >= commonest[0][0]]
    is_free = not (out / COMPARISON).exists() or is_page(out / COMPARISON, "comparison")
    if len(folders) < 2 or not is_free:
        return False
    write_comparison(out / COMPARISON, *folders)
    return True


def _outcome(assignment: Assignment) -> dict[str, Any]:
    """Return the fields of the entry of a study that has been run."""
    results, manifest = list(load_run(assignment.folder).values()), read_manifest(assignment.folder)
    return {
        "link": f"{assignment.name}/{REPORT}",
        "failure": None,
        "results": results,
        "failures": manifest["failures"],
        "undefined": manifest["undefined"],
    }


def _check_servers(studies: Mapping[str, Study]) -> None:
    """Refuse to store one served model's answers under several models or revisions."""
    first_askers: dict[tuple[str, str], str] = {}
    for name, study in studies.items():
        for section in read_sections(study).values():
            if not (server := section.remote()):
                continue
            served = server.model or study.model
            first = first_askers.setdefault((server.url, served), name)
            if (studies[first].model, studies[first].revision) != (study.model, study.revision):
                raise SinklensError(
                    f"The studies {first} and {name} are of different models or revisions, but "
                    f"both ask the server for {served}. Give each its own behaviour.server_model."
                )


def _comparisons(studies: Mapping[str, Study], entries: Mapping[str, Entry]) -> list[Chart]:
    groups: dict[str, list[tuple[Study, xr.Dataset]]] = defaultdict(list)
    for name, study in studies.items():
        for result in entries[name].datasets:
            if "/" in name and result.attrs["analysis"] == "attention" and not is_users(result):
                groups[name.partition("/")[0]].append((study, result))
    charts = []
    for members in groups.values():
        figure = compare_profiles(
            [attention for _, attention in members],
            [study.heads[0] if study.heads else None for study, _ in members],
            [study.skip_first_token for study, _ in members],
        )
        charts.append(Chart("Models side by side", READING_PROFILES, figure))
    return charts
