"""One model's report: a single HTML file that works offline."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from sinklens.errors import SinklensError, SinklensWarning
from sinklens.prompts.reasoning import REASONING
from sinklens.report.answers import Cell, Column, answers_of, column_of
from sinklens.report.blocks import Heads, LayerRanges, Options
from sinklens.report.caveats import caveats, mismatch
from sinklens.report.finding_tables import findings_table
from sinklens.report.head.page import head_pages
from sinklens.report.privacy import shareable, shareable_reasons
from sinklens.report.prompt.page import has_prompt_pages, prompt_pages
from sinklens.report.rendering import render, slug
from sinklens.report.sections import by_analysis, findings_in, opening, settings_rows, topics_for
from sinklens.report.settings import StudyFile, controls_of, heading_name, short_name
from sinklens.results.experiment import experiment_of
from sinklens.results.files import check_page_replaceable, write_atomically
from sinklens.results.findings.claims import claims_of
from sinklens.results.findings.finding import Finding, by_experiment
from sinklens.results.lookup import Given, Results, unpacked
from sinklens.results.notes import notes_of
from sinklens.results.variables import Question

MAX_BYTES = 20_000_000
_SCRIPT_BYTES = 1_500_000  # circuitsvis, and the scripts and markup of the heads and prompts
SUBJECTS = {"audit": "Attention sinks", "cache": "The KV cache", "precision": "Low precision"}
_DETAILS = Markup("<!-- heads and prompts -->")


def write_report(
    path: str | os.PathLike[str],
    *results: Given,
    title: str | None = None,
    heads: Heads | None = None,
    skip_first_token: bool = False,
    layer_ranges: LayerRanges = 4,
    settings: Mapping[str, object] | None = None,
    prompts: Sequence[Mapping[str, Any]] | None = None,
    notes: Sequence[str] = (),
    failures: Mapping[str, str] | None = None,
    undefined: Mapping[str, str] | None = None,
    links: Mapping[str, str] | None = None,
    own_prompts: Mapping[str, Sequence[Mapping[str, Any]]] | None = None,
    study_file: StudyFile | None = None,
) -> Path:
    """Write the verdicts, findings, settings and figures of one model's results, in any order.

    It takes one result of each analysis, but any number from `patch_heads`, `patch_filler` and
    `patch_head_set`.

    `heads` are the (layer, head) pairs to draw one by one; by default, the most affected.
    `skip_first_token` leaves the first token, which often dwarfs the rest, out of the profiles.
    `layer_ranges` is the number of the census's bars, or their edges, such as [0, 2, 6, 12].
    `settings` are further rows for the settings table.
    `prompts` gives the text that the results lack: a row per prompt label, with its "question"
    and any "answer" and "choices".
    `notes` are warnings, such as of what was left out or changed.
    `failures` maps each part of the study that failed to the reason, and `undefined` each part
    that has no value on this model and these prompts. The first screen names them.
    `links` maps the labels of other pages to their paths, relative to this one.
    A run also gives `own_prompts`, the rows of each result that was measured on other prompts, and
    the `study_file` that repeats it.

    The file replaces an earlier report, and nothing else. It gives only the last name of any path,
    and no server's address.
    """
    if not isinstance(path, str | os.PathLike):
        raise SinklensError('Give the file to write first: write_report("report.html", attention).')
    check_page_replaceable(Path(path), "report")
    datasets = unpacked(results)
    named = by_analysis(datasets)
    if warning := mismatch(named):
        warnings.warn(warning, SinklensWarning, stacklevel=2)
    shown_settings = shareable(settings or {})
    options = Options(heads, skip_first_token, layer_ranges)
    has_filler = any("filler" in (*result.attrs, *result.dims) for result in named.values())
    subject = next((SUBJECTS[name] for name in SUBJECTS if name in named), "Attention heads")
    has_reasoning = any(result.attrs.get("filler") == REASONING for result in named.values())
    if has_filler:
        subject = "Filler against reasoning" if has_reasoning else "Meaningless tokens"
    has_heads = any({"layer", "head"} <= set(result.dims) for result in named.values())
    findings, claims = findings_in(named), claims_of(named.values())
    questions = _questions(named, findings, options)
    if not questions:
        notes = [*notes, _why_empty(named)]
    failures, undefined = shareable_reasons(failures or {}), shareable_reasons(undefined or {})
    model = short_name(datasets[0].attrs["model"])
    frame = render(
        "report.html",
        title=title or f"{subject} in {heading_name(datasets[0].attrs['model'])}",
        kind="report",
        warning=warning,
        failures=failures,
        undefined=undefined,
        notes=list(dict.fromkeys(shareable([*notes, *notes_of(datasets)]))),
        answers=answers_of([column_of(model, named, "", {**failures, **undefined}, findings)]),
        opening=opening(named, options),
        claims=claims,
        findings=findings,
        findings_table=findings_table([*findings, *claims]),
        by_experiment=by_experiment,
        caveats=caveats(named),
        questions=questions,
        model=model,
        links=links or {},
        settings=settings_rows(named, shown_settings),
        study_file=study_file,
        has_filler=has_filler,
        has_reasoning=has_reasoning,
        sampled=_sampled(named),
        has_controls=has_filler and any(map(controls_of, named.values())),
        has_arm=has_filler and any("arm" in result.attrs for result in named.values()),
        has_heads=has_heads or "cache" in named,
        has_prompts=has_prompt_pages(named),
        details=_DETAILS,
    )
    # The pages of prompts and heads share the room that the rest leaves.
    room = MAX_BYTES - _SCRIPT_BYTES - len(frame.encode())
    of_prompts = prompt_pages(named, prompts, room * 2 // 5, own_prompts)
    of_heads = head_pages(named, options, room - len(of_prompts.encode()))
    write_atomically(Path(path), frame.replace(_DETAILS, of_heads + of_prompts))
    return Path(path)


def _why_empty(results: Results) -> str:
    """A run keeps its report, for the failures and the settings, even with nothing to draw."""
    if all("tokens_added" in result.attrs for result in results.values()):
        return (
            "There is nothing to show: these analyses measure what a filler changes, and none was "
            "added. Give a filler of one token or more."
        )
    return (
        "There is nothing to show: no variable that a report draws has a value. Pass each result "
        "as it was returned, or select prompts, layers or heads that were measured."
    )


def _sampled(results: Results) -> str:
    """Say what the intervals are taken over, if there are any."""
    per_prompt = [result for result in results.values() if "prompt" in result.dims]
    kinds = {f"{experiment_of(result).sample}s" for result in per_prompt}
    return " or ".join(sorted(kinds))


def _questions(
    results: Results, findings: Sequence[Finding], options: Options
) -> list[dict[str, Any]]:
    """Return the menu's questions, each with its answer and the topics that have anything to show.

    Topics of one title share a section.
    """
    sections: dict[str, dict[str, dict[str, Any]]] = {question.value: {} for question in Question}
    for topic in topics_for(results):
        result = next(results[name] for name in topic.analyses if name in results)
        own = [finding for finding in findings if finding.evidence == slug(topic.title)]
        empty = {"title": topic.title, "findings": own, "blocks": []}
        section = sections.setdefault(result.attrs["question"], {}).setdefault(topic.title, empty)
        section["blocks"] += topic.blocks(results, options)
    questions = []
    for question, by_title in sections.items():
        if topics := [topic for topic in by_title.values() if topic["blocks"] or topic["findings"]]:
            found = [finding for topic in topics for finding in topic["findings"]]
            main = [finding for finding in found if finding.is_headline] or found[:1]
            answer = answers_of([Column("Answer", [Cell(finding) for finding in main])])
            questions.append({"title": question, "answer": answer, "topics": topics})
    return questions
