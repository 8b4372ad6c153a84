"""The report's section on whether the filler affects some kinds of head more than others."""

import xarray as xr

from sinklens.report.blocks import Chart, Options, Results, Section
from sinklens.report.census.contrasts import by_type, shuffle_test, within_layers
from sinklens.report.census.crossings import (
    displacement_by_type,
    in_common,
    overlaps,
    type_by_response,
)
from sinklens.report.displacement.decomposition import BASELINE_LABELS
from sinklens.report.estimates import (
    condition_label,
    number,
    percent,
    points,
    quote,
)
from sinklens.report.heads import list_numbers

_SIGNIFICANT = 0.05


def _crossed(results: Results, analysis: str) -> bool:
    return analysis in results and overlaps(results["census"], results[analysis])


def _findings(results: Results) -> list[str]:
    if not _crossed(results, "displacement"):
        return []
    types, displacement = in_common(results["census"], results["displacement"])
    norms = displacement["relative_norm"]
    test = shuffle_test(norms, types)
    if test is None:
        return [
            "Whether the filler moves some kinds of head more than others cannot be told from "
            "depth here: no measured layer holds heads of two types."
        ]
    name, chance = test
    means = by_type(norms, types).dropna("type", subset=["mean"]).sortby("mean")
    least, most = means.isel(type=0), means.isel(type=-1)
    answer = (
        "The filler moves some kinds of head more than others, even within a layer"
        if chance < _SIGNIFICANT
        else "Within a layer, there is no clear sign that the filler moves some kinds of head more "
        "than others"
    )
    # Or the narrow interval would seem to contradict the answer.
    caveat = "" if chance < _SIGNIFICANT else ", which chance could give,"
    p_value = "p < 0.001" if chance < 0.001 else f"p = {number(chance)}"
    return [
        f"{answer} ({p_value}, shuffling types within layers). Displacement runs from "
        f"{quote(least, percent)} in {_heads(least['type'].item())} to {quote(most, percent)} in "
        f"{_heads(most['type'].item())}; the clearest gap to other heads of the same layers"
        f"{caveat} is in {_heads(name)}, "
        f"{quote(within_layers(norms, types).sel(type=name), points)} percentage "
        f"points{_control_gaps(displacement, types, name)}."
    ]


def _heads(name: str) -> str:
    return "heads with no pattern" if name == "none" else f"{name} heads"


def _control_gaps(displacement: xr.Dataset, types: xr.DataArray, name: str) -> str:
    if "control_relative_norm" not in displacement:
        return ""
    gaps = within_layers(displacement["control_relative_norm"], types).sel(type=name)
    quoted = [
        f"{condition_label(control)} {quote(gaps.sel(control=control), points)}"
        for control in gaps["control"].values.tolist()
    ]
    return f" (controls: {'; '.join(quoted)})"


def _blocks(results: Results, options: Options) -> list[Chart]:
    census, charts = results["census"], []
    if _crossed(results, "responses"):
        caption = (
            "The number of heads with each pair of types, and their share of the row. Rows that "
            "look alike mean that what a head's weights do says little of how it treats the "
            "filler. Both types vary with depth, which is not adjusted for here. Response types "
            f"are sinklens's own. {_scope(census, results['responses'])}"
        )
        figure = type_by_response(census, results["responses"])
        charts.append(Chart("Function type by response type", caption, figure))
    if _crossed(results, "displacement"):
        displacement = results["displacement"]
        caption = (
            "Left: how far the filler moves the outputs of each type's heads, over their size in "
            f"{BASELINE_LABELS[displacement.attrs['baseline']]}. Type is confounded with depth, so "
            "right: the difference, in percentage points, between a type's heads and the other "
            "heads of the same layer, pooled over the layers that hold both. Bars are 95% "
            "intervals over prompts, where there are several: they hold for these very heads, and "
            "a type with few heads can differ by chance. The finding at the top allows for that "
            f"by shuffling types within layers. Types with no heads are left out. "
            f"{_scope(census, displacement)}"
        )
        figure = displacement_by_type(census, displacement)
        charts.append(Chart("Displacement by function type", caption, figure))
    return charts


def _scope(census: xr.Dataset, other: xr.Dataset) -> str:
    layers = in_common(census, other)[0]["layer"].values.tolist()
    return f"Labelled heads of layer{'s' if layers[1:] else ''} {list_numbers(layers)}."


TYPES_AND_FILLER = Section("Types and the filler", ("census",), _blocks, _findings)
