"""What audits at several steps of training say together: when the sink forms, and what is first.

Only the audited steps are known, so an onset is given as lying between two of them.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import xarray as xr

from sinklens.results.experiment import experiment_of
from sinklens.results.findings.audit import median_at_peak, peak, sink_share
from sinklens.results.findings.finding import Control, Estimate, Finding, Unit
from sinklens.results.sink_audit import (
    LEAST_SHARE,
    has_massive,
    has_sink,
)
from sinklens.results.wording import listed, percent, ranges

EVIDENCE = "curves"
_THRESHOLD = f"A token counts as the sink from {percent(LEAST_SHARE)} of the heads on."
_LAST_BLOCK = "The last block counts only where it alone has one."
Surveys = Mapping[float, xr.Dataset]
"""Each step's audit, by rising step."""


def formation_findings(surveys: Surveys, unit: str = "step") -> list[Finding]:
    """Return when the sink appears, in which layers, and whether a massive activation is first."""
    sink_step = _onset(surveys, has_sink)
    massive_step = _onset(surveys, has_massive)
    last = surveys[max(surveys)]
    finding = partial(
        Finding,
        experiment=experiment_of(last),
        evidence=EVIDENCE,
        is_headline=True,
    )
    shown = max(surveys) if sink_step is None else sink_step
    found = [
        finding(
            key="sink_onset",
            question="When does the sink appear?",
            verdict=_when(surveys, sink_step, unit),
            measure=f"the share of heads that rest on one token at {unit} {shown:,}",
            estimate=sink_share(surveys[shown]),
            unit=Unit.SHARE,
            count=surveys[shown].sizes["prompt"],
            controls=_share_before(surveys, shown, unit),
            note=f"{_THRESHOLD} {_lapses(surveys, has_sink, unit)}".strip(),
            remark=_lapses(surveys, has_sink, unit),
        )
    ]
    if sink_step is not None:
        layers = ranges(sink_layers(surveys[sink_step]))
        note = f"There {percent(LEAST_SHARE)} of the heads or more have a sink."
        if sink_step != max(surveys):
            at_last = ranges(sink_layers(last)) or "none"
            note += f" At {unit} {max(surveys):,} those layers are: {at_last}."
        verdict = f"first in layer{'' if layers.isdigit() else 's'} {layers}"
        found.append(
            finding(key="sink_layers", question="In which layers?", verdict=verdict, note=note)
        )
    elif massive_step is None:
        # With neither, there is no order to tell.
        neither = "No activation is massive either."
        return [replace(found[0], note=f"{found[0].note} {neither}", remark=neither)]
    verdict, note = _which_is_first(surveys, sink_step, massive_step, unit)
    shown = max(surveys) if massive_step is None else massive_step
    found.append(
        finding(
            key="massive_first",
            question="Does a massive activation come before the sink?",
            verdict=verdict,
            measure=f"the largest activation at {unit} {shown:,}",
            estimate=peak(surveys[shown]),
            count=surveys[shown].sizes["prompt"],
            controls=(Control("a median one", Estimate(median_at_peak(surveys[shown]))),),
            note=" ".join(filter(None, [note, _lapses(surveys, has_massive, unit), _LAST_BLOCK])),
            remark=note,
        )
    )
    return found


def sink_layers(survey: xr.Dataset) -> list[int]:
    rates = survey["sink_rate"].mean("prompt")
    # The rates are stored in single precision.
    return rates["layer"].values[rates.values >= LEAST_SHARE - 1e-6].tolist()


def _onset(surveys: Surveys, has_it: Callable[[xr.Dataset], bool]) -> float | None:
    return next((step for step, survey in surveys.items() if has_it(survey)), None)


def _when(surveys: Surveys, onset: float | None, unit: str) -> str:
    if onset is None:
        return f"not by {unit} {max(surveys):,}"
    if onset == min(surveys):
        return f"by {unit} {onset:,}, the first that was audited"
    return f"between {unit} {_before(surveys, onset):,} and {onset:,}"


def _before(surveys: Surveys, step: float) -> float:
    return max(earlier for earlier in surveys if earlier < step)


def _share_before(surveys: Surveys, step: float, unit: str) -> tuple[Control, ...]:
    if step == min(surveys):
        return ()
    earlier = _before(surveys, step)
    return (Control(f"{unit} {earlier:,}", sink_share(surveys[earlier])),)


def _lapses(surveys: Surveys, has_it: Callable[[xr.Dataset], bool], unit: str) -> str:
    """Name the steps at which something is gone again, after it has appeared."""
    if (onset := _onset(surveys, has_it)) is None:
        return ""
    gone = [f"{step:,}" for step, survey in surveys.items() if step > onset and not has_it(survey)]
    return f"It is gone again at {unit} {listed(gone)}." if gone else ""


def _which_is_first(
    surveys: Surveys, sink_step: float | None, massive_step: float | None, unit: str
) -> tuple[str, str]:
    """Return the verdict on whether the massive activation comes first, and its reason."""
    if massive_step is None:
        return "no", f"None is massive by {unit} {max(surveys):,}."
    appears = f"A massive one appears {_when(surveys, massive_step, unit)}"
    if sink_step is None:
        return "undecided", f"{appears}, and no sink has followed."
    if massive_step == sink_step:
        return "undecided", f"{appears}, as the sink does. Audit more checkpoints before that."
    return "yes" if massive_step < sink_step else "no", f"{appears}."
