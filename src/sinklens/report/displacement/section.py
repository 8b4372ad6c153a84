"""The report's section on displacement."""

import xarray as xr

from sinklens.report.blocks import Chart, Options, Results, Section
from sinklens.report.displacement.decomposition import (
    BASELINE_LABELS,
    affine_error,
    errors_by_baseline,
    terms,
)
from sinklens.report.displacement.plane import displacement_plane
from sinklens.report.estimates import overall, percent, quote, quote_controls
from sinklens.report.heads import NUMBERING, has_examples, head_batches, ranked_heads
from sinklens.report.lines import READING_BANDS, by_layer
from sinklens.report.maps import head_map


def _findings(results: Results) -> list[str]:
    displacement = results["displacement"]
    layer, head = ranked_heads(displacement, "relative_norm")[0]
    largest = overall(displacement.sel(layer=layer, head=head), "relative_norm")
    average = overall(displacement, "relative_norm")
    return [
        f"The filler moves a head's output by {quote(average, percent)} "
        f"of its size in {BASELINE_LABELS[displacement.attrs['baseline']]} on average."
        f"{quote_controls(displacement, 'relative_norm', percent)} "
        f"It moves layer {layer}, head {head} the most: {quote(largest, percent)}.",
        _affine_finding(displacement),
    ]


def _affine_finding(displacement: xr.Dataset) -> str:
    first, *later = sorted(displacement["layer"].values.tolist())
    by_baseline = errors_by_baseline(displacement)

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
    displacement = results["displacement"]
    baseline, space = BASELINE_LABELS[displacement.attrs["baseline"]], displacement.attrs["space"]
    batches = head_batches(displacement, "relative_norm", options.heads)
    which = f" {NUMBERING}" if options.heads else " These are the most displaced heads."
    controls = hidden = ""
    if "control" in displacement.dims:
        controls = " A control near the red line moves them just as far; effects do not add."
    if "control" in displacement.dims and "position" in displacement["control"]:
        hidden = " A shift in position alone brings no scale or bias, so they explain none of it."
    planes = [
        Chart(
            "Displacement of head outputs",
            f"Each cross is the head's output ({space}) at one question token of an example "
            "prompt, on a PCA plane fitted to both runs. An arrow leads from a token in "
            f"{baseline} (blue) to the same token with the filler (red), and an outline encloses "
            "each set. Both axes have one scale, so arrows compare in length within a panel. "
            f"What lies outside the plane is not shown. Hover to read a token.{which}",
            displacement_plane(displacement, heads),
        )
        for heads in batches
        if has_examples(displacement, "plane")
    ]
    return [
        *planes,
        Chart(
            "Displacement by head",
            f"How far the filler moves the head's output, over that output's size in {baseline}, "
            "averaged over prompts. At 1 the change is as large as the output itself.",
            head_map(displacement, "relative_norm"),
            half_width=True,
        ),
        Chart(
            "Affine error by head",
            "What scaling the output and adding a bias leaves unexplained, over the size of the "
            f"displacement from {baseline}. The affine claim holds in heads near 0.",
            head_map(displacement, "affine_error"),
            half_width=True,
        ),
        Chart(
            "Displacement by layer",
            f"How far head outputs move, over their size in {baseline}.{controls} {READING_BANDS}",
            by_layer(displacement, "relative_norm"),
            half_width=True,
        ),
        Chart(
            "Affine error by layer",
            "0 means that scale and bias explain the whole displacement, and 1 that their error is "
            "as large as the displacement. The position control hides the filler but keeps its "
            f"positions; against it, layer 0 is affine by construction.{hidden} {READING_BANDS}",
            affine_error(displacement),
            half_width=True,
        ),
        Chart(
            "The four terms of the displacement",
            "Scale: the output shrinks as attention leaves for the filler. Bias: the filler's own "
            "values are added. Reweighting: attention shifts among the other tokens. Value: those "
            "tokens' values change. The affine claim keeps the first two. A share is the term's "
            f"projection on the displacement from {baseline}, at {space}: it can be negative, and "
            f"the four sum to 1. {READING_BANDS}",
            terms(displacement),
        ),
    ]


DISPLACEMENT = Section("Displacement", ("displacement",), _blocks, _findings)
