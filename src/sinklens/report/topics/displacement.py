"""How the filler moves the outputs of heads, and what the paper's affine map leaves out."""

import plotly.graph_objects as go
import xarray as xr

from sinklens.report import style
from sinklens.report.blocks import Chart, Options, Results, Section
from sinklens.report.charts import Curve, Line, Map, draw, layer_lines, n_known
from sinklens.report.estimates import BASELINE_LABELS, percent, quote, quote_controls
from sinklens.report.heads import ranked_heads
from sinklens.results.means import estimate, overall, without_own_baseline

_SHARE = "Share of the displacement"
_AFFINE = Curve(
    "layer",
    "affine_error",
    title="Affine error by layer",
    label="Affine error / size of the displacement",
    caption="At 0, scale and bias explain the whole displacement; at 1 their error is as large as "
    "it. The position control hides the filler but keeps its positions: against it, layer 0 is "
    "affine by construction. A shift in position alone brings no scale or bias.",
)


def terms(displacement: xr.Dataset) -> go.Figure:
    """The signed shares of scale, bias, reweighting and value by layer. They sum to 1."""
    return Curve("layer", "share", label=_SHARE).figure(displacement)


def affine_error(displacement: xr.Dataset) -> go.Figure:
    """The affine map's error by layer, against each baseline and under each control measured."""
    lines = []
    for name, errors in _by_baseline(displacement).items():
        means = estimate(errors, "affine_error", over=("head",))
        lines.append(Line(f"filler vs {name}", means, style.RED if name == "plain" else style.INK))
    if "control_affine_error" in without_own_baseline(displacement):
        lines += Curve("layer", "control_affine_error").lines(displacement)
    return layer_lines(lines, _AFFINE.label)


def _by_baseline(displacement: xr.Dataset) -> dict[str, xr.Dataset]:
    """For each baseline measured, a Dataset with its `affine_error`."""
    if "affine_error_by_baseline" not in displacement:
        return {displacement.attrs.get("baseline", "plain"): displacement}
    errors = displacement["affine_error_by_baseline"]
    return {
        baseline: errors.sel(baseline=baseline, drop=True).to_dataset(name="affine_error")
        for baseline in errors["baseline"].values.tolist()
    }


def average_move(displacement: xr.Dataset) -> str:
    average = quote(overall(displacement, "relative_norm"), percent)
    return (
        f"The filler moves a head's output by {average} of its size in "
        f"{BASELINE_LABELS[displacement.attrs['baseline']]} on average."
    )


def _findings(results: Results) -> list[str]:
    shift = results["displacement"]
    if not n_known(shift, "relative_norm"):
        return ["No layer measured has a head whose output could move."]
    layer, head = ranked_heads(shift, "relative_norm")[0]
    largest = overall(shift.sel(layer=layer, head=head), "relative_norm")
    with_heads = shift["relative_norm"].notnull().any(["prompt", "head"])
    return [
        f"{average_move(shift)}{quote_controls(shift, 'relative_norm', percent)} "
        f"It moves layer {layer}, head {head} the most: {quote(largest, percent)}.",
        _affine_finding(shift.isel(layer=with_heads)),
    ]


def _affine_finding(displacement: xr.Dataset) -> str:
    first, *later = sorted(displacement["layer"].values.tolist())
    by_baseline = _by_baseline(displacement)

    def errors_in(layers: list[int], baselines: list[str]) -> str:
        return " and ".join(
            f"{quote(overall(by_baseline[name].sel(layer=layers), 'affine_error'), percent)} "
            f"against {BASELINE_LABELS[name]}"
            for name in baselines
        )

    sentences = [
        "If the filler only scaled each output and added a bias, as Shi et al. claim of the first "
        "layer, the affine error would be 0% of the displacement."
    ]
    if tested := [name for name in by_baseline if (first, name) != (0, "position")]:
        sentences.append(f"In layer {first} it is {errors_in([first], tested)}.")
    if len(tested) < len(by_baseline):
        sentences.append(
            "Against the position control, layer 0 is affine by construction, which is no test of "
            "the claim."
        )
    if later:
        sentences.append(f"Later layers average {errors_in(later, list(by_baseline))}.")
    return " ".join(sentences)


def _blocks(results: Results, options: Options) -> list[Chart]:
    shift = results["displacement"]
    baseline = BASELINE_LABELS[shift.attrs["baseline"]]
    moved = f"How far the filler moves a head's output, over that output's size in {baseline}."
    unexplained = (
        "What scaling the output and adding a bias leaves unexplained, over the size of the "
        f"displacement from {baseline}. The affine claim holds in heads near 0."
    )
    controls = " A control near the red line moves it just as far; effects do not add."
    shares = (
        "Scale: the output shrinks as attention leaves for the filler. Bias: the filler's own "
        "values are added. Reweighting: attention shifts among the other tokens. Value: those "
        "tokens' values change. The affine claim keeps the first two. A share is the term's "
        f"projection on the displacement from {baseline}, at {shift.attrs['space']}: it can be "
        "negative, and the four sum to 1."
    )
    by_layer = moved + controls * ("control" in shift.dims)
    four = "The four terms of the displacement"
    return [
        *draw(
            shift,
            Map("layer", "head", "relative_norm", title="Displacement by head", caption=moved),
            Map("layer", "head", "affine_error", title="Affine error by head", caption=unexplained),
            Curve("layer", "relative_norm", title="Displacement by layer", caption=by_layer),
        ),
        _AFFINE.chart(shift, affine_error(shift)),
        *draw(shift, Curve("layer", "share", title=four, caption=shares, label=_SHARE, wide=True)),
    ]


DISPLACEMENT = Section("Displacement", ("displacement",), _blocks, _findings)
