"""The sections of a report, in page order, and what opens it.

To add a topic, list its `Section` here. If its variables describe themselves, that can be
`described_section("Logit lens", "lens")`, with no file of its own.
"""

from collections.abc import Sequence

import xarray as xr

from sinklens.errors import SinklensError, check_choice
from sinklens.report.blocks import Chart, Options, Results, Section
from sinklens.report.caveats import caveats, with_filler
from sinklens.report.headline import headline
from sinklens.report.papers import paper_charts
from sinklens.report.selections import with_dimensions
from sinklens.report.topics import (
    attention,
    behaviour,
    census,
    choices,
    displacement,
    filler_patching,
    head_patching,
    head_scores,
    lens,
    mlp,
    relations,
    responses,
    sinks,
    sweep,
    trace,
)
from sinklens.report.topics.described import described, described_section
from sinklens.results.means import without_own_baseline

__all__ = ["SECTIONS", "by_analysis", "findings", "headline", "opening", "sections_for"]

SECTIONS = (
    attention.ATTENTION,
    displacement.DISPLACEMENT,
    sinks.SINKS,
    trace.TRACE,
    lens.LENS,
    mlp.MLP,
    behaviour.BEHAVIOUR,
    choices.CHOICES,
    sweep.SWEEP,
    head_scores.HEAD_SCORES,
    census.CENSUS,
    relations.RELATIONS,
    responses.RESPONSES,
    census.TYPES_AND_FILLER,
    filler_patching.FILLER_PATCHING,
    head_patching.HEAD_PATCHING,
)
_REPEATABLE = ("patching", "filler_patching", "head_set")


def opening(results: Results, options: Options) -> list[Chart]:
    """The papers' three figures, which no section repeats; or else the first section's first."""
    if charts := paper_charts(results, options):
        return charts
    blocks = (block for each in sections_for(results) for block in each.blocks(results, options))
    return next(([block] for block in blocks if isinstance(block, Chart)), [])


def findings(*results: xr.Dataset) -> list[str]:
    """The sentences that open the report on these results."""
    named = by_analysis(results)
    told = with_filler(named)
    sentences = [sentence for section in sections_for(told) for sentence in section.findings(told)]
    return caveats(named) + sentences


def sections_for(results: Results) -> list[Section]:
    """The sections that these results fill. A user's own analyses come first."""
    known = {name for section in SECTIONS for name in section.analyses}
    own = [name for name, result in results.items() if result.attrs["analysis"] not in known]
    sections = (described_section("Your analyses", *own), *SECTIONS)
    return [section for section in sections if any(name in results for name in section.analyses)]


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
