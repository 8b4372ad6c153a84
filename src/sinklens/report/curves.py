"""What a comparison shows of runs whose labels are numbers, such as steps of training."""

from collections.abc import Mapping, Sequence

import plotly.graph_objects as go
import xarray as xr

from sinklens.report import style
from sinklens.report.blocks import Block, Chart, Table
from sinklens.report.charts import Line, layer_head_map, line_chart
from sinklens.results.compared_runs import ComparedRun
from sinklens.results.comparison import Measure
from sinklens.results.findings.audit import gu_sink_rate, median_at_peak, peak, sink_share
from sinklens.results.findings.finding import Estimate, Unit
from sinklens.results.findings.formation import Surveys, sink_layers
from sinklens.results.lookup import results_of
from sinklens.results.sink_audit import LEAST_SHARE, has_massive, has_sink
from sinklens.results.wording import number, percent, ranges

# Labels that span more than this factor, as Pythia's steps do, would crowd a linear axis.
_WIDEST_LINEAR_SPAN = 100


def surveys_of(runs: Sequence[ComparedRun]) -> Surveys:
    """Return the audit of each run that has one, by its number."""
    return {
        run.number: survey
        for run in sorted(runs, key=lambda run: run.number or 0)
        for survey in results_of(run.results, "audit")
        if run.number is not None
    }


def formation_blocks(surveys: Surveys, unit: str) -> list[Block]:
    """Return the curves of the sink and of the massive activation, and a row for each audit."""
    shares = {step: sink_share(survey) for step, survey in surveys.items()}
    peaks = {step: peak(survey) for step, survey in surveys.items()}
    medians = {step: Estimate(median_at_peak(survey)) for step, survey in surveys.items()}
    of_sink = _curves({"the main sink": shares}, unit, "Share of heads")
    of_sink.update_yaxes(tickformat="~%").add_hline(LEAST_SHARE, line_dash="dot", line_width=1)
    of_peak = _curves({"largest": peaks, "median": medians}, unit, "Size of an entry")
    of_peak.update_yaxes(type="log", tickformat=",~r", dtick="D2")
    rows = [
        [
            step,
            "yes" if has_sink(survey) else "no",
            shares[step].as_cell(Unit.SHARE),
            gu_sink_rate(survey).as_cell(Unit.SHARE) if "gu_sink_rate" in survey else None,
            ranges(sink_layers(survey)),
            "yes" if has_massive(survey) else "no",
            peaks[step].as_cell(Unit.NUMBER),
            number(medians[step].mean),
        ]
        for step, survey in surveys.items()
    ]
    columns = [
        *(unit.capitalize(), "Has a sink", "Heads on the main sink", "Gu et al.'s sink rate"),
        *("Layers with sinks", "Has a massive activation", "Largest activation", "Median"),
    ]
    bands = "Bands are 95% intervals over windows."
    return [
        Chart(
            f"The sink, by {unit}",
            "The share of heads that rest on the token that most of them rest on. From the dotted "
            f"line at {percent(LEAST_SHARE)} on, the model has a sink. {bands}",
            of_sink,
            half_width=True,
        ),
        Chart(
            f"The largest activation, by {unit}",
            "The mean of the windows' largest entries, in the block where that is largest, and the "
            "median size there. The last block's output is large at many tokens, so it counts only "
            "where it alone has a massive activation: one above 100, and above 1,000 times the "
            f"median. {bands}",
            of_peak,
            half_width=True,
        ),
        Table(f"The audits, by {unit}", "Brackets hold 95% intervals over windows.", columns, rows),
    ]


def measure_curve(measure: Measure, runs: Sequence[ComparedRun], unit: str) -> Chart:
    names = _names_by_number(measure, runs)
    means = {number: Estimate.of(measure.estimate(name)) for number, name in names.items()}
    caption = "Means over any layers and heads. Bands are 95% intervals over prompts or windows."
    figure = _curves({"mean": means}, unit, measure.title)
    return Chart(f"{measure.heading}, by {unit}", caption, figure, half_width=True)


def measure_maps(measure: Measure, runs: Sequence[ComparedRun], unit: str) -> list[Chart]:
    """Return a map of the measure by layer and by the runs' numbers, if it has layers."""
    if not all("layer" in values.dims for values in measure.values.values()):
        return []
    names = _names_by_number(measure, runs)
    by_run = [measure.estimate(name, ["layer"])["mean"] for name in names.values()]
    by_layer = xr.concat(by_run, unit, join="outer").assign_coords({unit: list(names)})
    figure = layer_head_map(by_layer, measure.title, ("layer", unit))
    title = f"{measure.heading}, by layer and {unit}"
    return [Chart(title, "Cells are means over any heads.", figure, half_width=True)]


def _names_by_number(measure: Measure, runs: Sequence[ComparedRun]) -> dict[float, str]:
    having = [run for run in runs if run.name in measure.values]
    return dict(sorted((run.number or 0, run.name) for run in having))


def _curves(estimates: Mapping[str, Mapping[float, Estimate]], unit: str, label: str) -> go.Figure:
    lines = []
    for name, by_number in estimates.items():
        columns = {
            part: (unit, [getattr(estimate, part) for estimate in by_number.values()])
            for part in ("mean", "ci_low", "ci_high")
        }
        lines.append(Line(name, xr.Dataset(columns, {unit: list(by_number)})))
    numbers = lines[0].estimate[unit].values
    figure = line_chart({"": lines}, unit, label, title=style.wrapped(unit), tickformat=",~r")
    if numbers.min() > 0 and numbers.max() > _WIDEST_LINEAR_SPAN * numbers.min():
        figure.update_xaxes(type="log")
    return figure
