"""The topics of a report, in page order, and what opens it.

A topic with figures of its own is a file of `topics/`. Any other result is drawn from its
attributes alone.
"""

import pkgutil
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module

import xarray as xr

from sinklens.errors import SinklensError, unknown
from sinklens.prompts.reasoning import REASONING
from sinklens.report import topics
from sinklens.report.blocks import Chart, Options
from sinklens.report.privacy import shareable_result
from sinklens.report.rendering import slug
from sinklens.report.selections import with_dimensions
from sinklens.report.settings import Rows, grouped_rows, provenance_rows
from sinklens.report.topic import Topic
from sinklens.report.topics.described import check_showable, described_topic
from sinklens.results.findings.described import described_findings
from sinklens.results.findings.finding import Finding
from sinklens.results.findings.subjects import findings_of
from sinklens.results.lookup import Results, is_users
from sinklens.results.means import without_own_baseline
from sinklens.results.no_filler import without_filler
from sinklens.results.upgrade import as_current
from sinklens.results.variables import Question

# The census and the trace give headlines only to a run that has no others.
_ASIDES = ("head-types", "sinks-traced")


@cache
def written_topics() -> list[Topic]:
    """Return the topics that have a file, in page order."""
    found: list[Topic] = []
    for file in pkgutil.iter_modules(topics.__path__):
        module = import_module(f"{topics.__name__}.{file.name}")
        found += [
            value
            for value in vars(module).values()
            if isinstance(value, Topic) and value not in found
        ]
    return sorted(found, key=lambda topic: topic.order)


def _written_analyses() -> list[str]:
    return list(dict.fromkeys(name for topic in written_topics() for name in topic.analyses))


def _unwritten(results: Results) -> dict[str, list[str]]:
    """Return the names of the results that no file draws, by the title of their topic."""
    written, names = _written_analyses(), defaultdict(list)
    for name, result in results.items():
        if is_users(result):
            names[Question.YOUR_OWN.value].append(name)
        elif result.attrs["analysis"] not in written:
            names[result.attrs["topic"]].append(name)
    return names


def topics_for(results: Results) -> list[Topic]:
    """Return the topics that these results fill. A user's own analyses come first."""
    filled = [
        *(topic for topic in written_topics() if any(name in results for name in topic.analyses)),
        *(described_topic(title, *names) for title, names in _unwritten(results).items()),
    ]
    return sorted(filled, key=lambda topic: topic.title != Question.YOUR_OWN)


def findings_in(results: Results) -> list[Finding]:
    """Return every finding of the report on these results, apart from the claims."""
    found = findings_of(results)
    for title, names in _unwritten(results).items():
        for name in names:
            found += described_findings(results[name], slug(title))
    if any(finding.is_headline and finding.evidence not in _ASIDES for finding in found):
        found = [
            replace(finding, is_headline=False) if finding.evidence in _ASIDES else finding
            for finding in found
        ]
    if (
        "reasoning" in results
        and results.get("answers", results["reasoning"]).attrs.get("filler") == REASONING
    ):
        # Whether the filler helps is then the reasoning's first verdict over again.
        found = [
            replace(finding, is_headline=False) if finding.key == "helps" else finding
            for finding in found
        ]
    return in_topic_order(found)


def in_topic_order(found: Iterable[Finding]) -> list[Finding]:
    """Return the findings in the order of the topics that hold their evidence."""
    places = {slug(topic.title): at for at, topic in enumerate(written_topics())}
    return sorted(found, key=lambda finding: places.get(finding.evidence, len(places)))


def opening(results: Results, options: Options) -> list[Chart]:
    """Return the figures that topics put on the overview, or else the first topic's first."""
    shown = topics_for(results)
    if charts := [chart for topic in shown for chart in topic.opening(results, options)]:
        return charts
    blocks = (block for topic in shown for block in topic.blocks(results, options))
    return next(([block] for block in blocks if isinstance(block, Chart)), [])


def side_by_side(runs: Sequence[tuple[str, Results]]) -> list[Chart]:
    """Return the figures that show several runs at once. Each run comes with its label."""
    drawers = [topic.side_by_side for topic in written_topics() if topic.side_by_side]
    return [chart for draw in drawers for chart in draw(runs)]


def settings_rows(results: Results, extra: Mapping[str, object]) -> dict[str, Rows]:
    """Return the settings page's rows by heading: the model's, each experiment's, and `extra`."""
    describers = {name: topic.settings for topic in written_topics() for name in topic.analyses}
    rows = {}
    for name, result in results.items():
        describe = None if is_users(result) else describers.get(result.attrs["analysis"])
        rows[name] = (describe or provenance_rows)(result)
    return grouped_rows(results, rows, extra)


def by_analysis(results: Sequence[object]) -> Results:
    """Return the results by name, in page order, once checked to belong on one page."""
    if not results:
        raise SinklensError(
            'No results to report. Pass one or more: write_report("report.html", attention).'
        )
    checked = [without_filler(with_dimensions(_checked(result))) for result in results]
    built_in = [result.attrs["analysis"] for result in checked if not is_users(result)]
    reserved = [*_written_analyses(), *built_in]
    repeatable = {name for topic in written_topics() for name in topic.repeatable}
    groups: dict[str, list[xr.Dataset]] = {name: [] for name in reserved}
    for result in checked:
        name = result.attrs["analysis"]
        if is_users(result):
            check_showable(result)
        if is_users(result) and name in reserved:
            name = f"{name} (yours)"
        if groups.setdefault(name, []) and name not in repeatable:
            raise SinklensError(f"Got two {name} results. Write a report for each.")
        groups[name].append(without_own_baseline(result))
    for attribute in ("model", "revision"):
        values = sorted(
            {str(result.attrs[attribute]) for result in checked if attribute in result.attrs}
        )
        if len(values) > 1:
            raise SinklensError(
                f"The results come from different {attribute}s ({', '.join(values)}). Write a "
                "report for each."
            )
    return {
        f"{name} {at + 1}" if at else name: shareable_result(result)
        for name, group in groups.items()
        for at, result in enumerate(group)
    }


def _checked(result: object) -> xr.Dataset:
    if not isinstance(result, xr.Dataset) or "analysis" not in result.attrs:
        raise SinklensError(
            f"Got a {type(result).__name__} that is not the result of an analysis. Pass each "
            "Dataset as its own argument, with the attributes it was returned with."
        )
    result = as_current(result)
    if "question" not in result.attrs:
        raise unknown("analysis", result.attrs["analysis"], _written_analyses())
    if not result.data_vars:
        raise SinklensError(
            f"The {result.attrs['analysis']} result has no variables. Pass it as it was returned."
        )
    return result
