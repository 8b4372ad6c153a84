"""The sections of a report, in page order. To add a topic, list its `Section` here."""

from collections.abc import Sequence

import xarray as xr

from sinklens.errors import SinklensError, check_choice
from sinklens.report.attention.section import ATTENTION
from sinklens.report.behaviour.section import BEHAVIOUR
from sinklens.report.blocks import Chart, Options, Results, Section
from sinklens.report.caveats import caveats, with_filler
from sinklens.report.census.filler_section import TYPES_AND_FILLER
from sinklens.report.census.relations import RELATIONS
from sinklens.report.census.responses import RESPONSES
from sinklens.report.census.section import CENSUS
from sinklens.report.described import DESCRIBED, described
from sinklens.report.displacement.section import DISPLACEMENT
from sinklens.report.estimates import without_own_baseline
from sinklens.report.headline import headline
from sinklens.report.mlp.section import MLP
from sinklens.report.patching.filler_section import FILLER_PATCHING
from sinklens.report.patching.head_section import HEAD_PATCHING
from sinklens.report.selections import with_dimensions
from sinklens.report.sinks.section import SINKS
from sinklens.report.sweep.section import SWEEP

__all__ = ["SECTIONS", "by_analysis", "findings", "headline", "opening", "sections_for"]

SECTIONS = (
    DESCRIBED,
    ATTENTION,
    DISPLACEMENT,
    SINKS,
    MLP,
    BEHAVIOUR,
    SWEEP,
    CENSUS,
    RELATIONS,
    RESPONSES,
    TYPES_AND_FILLER,
    FILLER_PATCHING,
    HEAD_PATCHING,
)
_REPEATABLE = ("patching", "filler_patching", "head_set")


def opening(results: Results, options: Options) -> list[Chart]:
    """The papers' three figures, where the results allow, or else the most telling chart.

    The sections do not repeat the papers' figures.
    """
    charts = [
        block
        for section in sections_for(results)
        for block in section.blocks(results, options)
        if isinstance(block, Chart)
    ]
    papers = ("Attention profiles", "Displacement of head outputs", "Head types by layer range")
    return [chart for chart in charts if chart.title in papers] or charts[:1]


def findings(*results: xr.Dataset) -> list[str]:
    """The sentences that open the report on these results."""
    named = by_analysis(results)
    told = with_filler(named)
    sentences = [sentence for section in sections_for(told) for sentence in section.findings(told)]
    return caveats(named) + sentences


def sections_for(results: Results) -> list[Section]:
    return [
        section
        for section in SECTIONS
        if not section.analyses or any(name in results for name in section.analyses)
    ]


def by_analysis(results: Sequence[object]) -> Results:
    """The results by name, in page order, once checked to belong on one page."""
    if not results:
        raise SinklensError(
            'No results to report. Pass one or more: write_report("report.html", attention).'
        )
    known = list(dict.fromkeys(name for section in SECTIONS for name in section.analyses))
    given: dict[str, list[xr.Dataset]] = {name: [] for name in known}
    for result in results:
        if not isinstance(result, xr.Dataset) or "analysis" not in result.attrs:
            raise SinklensError(
                f"Got a {type(result).__name__} that is not the result of an analysis. Pass each "
                "Dataset as its own argument, with the attributes it was returned with."
            )
        name = result.attrs["analysis"]
        if described(result):
            given.setdefault(name, [])
        check_choice("analysis", name, given)
        if given[name] and name not in _REPEATABLE:
            raise SinklensError(f"Got two {name} results. Write a report for each.")
        given[name].append(without_own_baseline(with_dimensions(result)))
    named = {
        f"{name} {at + 1}" if at else name: result
        for name, group in given.items()
        for at, result in enumerate(group)
    }
    for attribute in ("model", "revision"):
        values = sorted({str(r.attrs[attribute]) for r in named.values() if attribute in r.attrs})
        if len(values) > 1:
            raise SinklensError(
                f"The results come from different {attribute}s ({', '.join(values)}). Write a "
                "report for each."
            )
    return named
