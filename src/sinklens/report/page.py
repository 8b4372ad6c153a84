"""One model's report: a single HTML file that works offline."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path

import xarray as xr

from sinklens.errors import SinklensError, SinklensWarning
from sinklens.report.blocks import Heads, LayerRanges, Options
from sinklens.report.caveats import mismatch, with_filler
from sinklens.report.rendering import render
from sinklens.report.sections import by_analysis, findings, sections_for
from sinklens.report.settings import controls_of, heading_name, settings_rows
from sinklens.report.verdicts import verdict_rows
from sinklens.results.files import write_atomically
from sinklens.results.verdicts import judge_claims

_FROM_WEIGHTS = {"census", "relations"}


def write_report(
    path: str | os.PathLike[str],
    *results: xr.Dataset,
    title: str | None = None,
    heads: Heads | None = None,
    skip_first_token: bool = False,
    layer_ranges: LayerRanges = 4,
    settings: Mapping[str, object] | None = None,
) -> Path:
    """Write the verdicts, findings, settings and figures of one model's results, in any order.

    It takes one result of each analysis, but any number from `patch_heads`, `patch_filler` and
    `patch_head_set`.

    `heads` are the (layer, head) pairs to draw one by one; by default, the most affected.
    `skip_first_token` leaves the first token, which often dwarfs the rest, out of the profiles.
    `layer_ranges` is the number of the census's bars, or their edges, such as [0, 2, 6, 12].
    `settings` are further rows for the settings table.
    """
    if not isinstance(path, str | os.PathLike):
        raise SinklensError('Give the file to write first: write_report("report.html", attention).')
    named = by_analysis(results)
    if warning := mismatch(named):
        warnings.warn(warning, SinklensWarning, stacklevel=2)
    options = Options(heads, skip_first_token, layer_ranges)
    sections = [
        (section.title, blocks)
        for section in sections_for(named)
        if (blocks := section.blocks(named, options))
    ]
    has_filler = not _FROM_WEIGHTS.issuperset(named)
    subject = "Meaningless tokens" if has_filler else "Attention heads"
    page = render(
        "report.html",
        title=title or f"{subject} in {heading_name(results[0].attrs['model'])}",
        warning=warning,
        verdicts=verdict_rows(judge_claims(*with_filler(named).values())),
        findings=findings(*results),
        settings=settings_rows(named, settings or {}),
        has_filler=has_filler,
        has_controls=any(map(controls_of, named.values())),
        has_arm=any("arm" in result.attrs for result in named.values()),
        sections=sections,
    )
    write_atomically(Path(path), page)
    return Path(path)
