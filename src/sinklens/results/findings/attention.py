"""Where attention goes with the filler, and how far the filler moves the outputs of heads."""

from collections.abc import Iterator
from functools import partial

import xarray as xr

from sinklens.results.experiment import experiment_of
from sinklens.results.findings.finding import Control, Estimate, Finding, Unit, is_built_in
from sinklens.results.lookup import Results
from sinklens.results.means import estimate, highest, is_defined, n_prompts, overall
from sinklens.results.profile import Reading, edge_ratio, first_layer, spread_ratio
from sinklens.results.wording import BASELINE_LABELS, count, percent, points, quote

_CONTROLS = {"position": "the position shift", "other_filler": "the other filler", "prose": "prose"}


def findings(results: Results) -> list[Finding]:
    found: list[Finding] = []
    if "attention" in results:
        found += _attention(results["attention"])
        found += _profile_readings(results["attention"])
    if "displacement" in results:
        found += _displacement(results["displacement"])
    return found


def controls_in(means: xr.Dataset) -> tuple[Control, ...]:
    """Return the built-in controls that `means` has along `control`, the position shift first."""
    return tuple(
        Control(_CONTROLS.get(name, name), Estimate.of(means.sel(control=name)))
        for name in _built_in(means["control"].values.tolist())
    )


def _built_in(controls: list[str]) -> list[str]:
    return sorted(filter(is_built_in, controls), key=lambda name: name != "position")


def head_name(cell: xr.Dataset | xr.DataArray) -> str:
    """Return the head that a cell was selected from, such as "layer 2, head 3"."""
    return f"layer {cell['layer'].item()}, head {cell['head'].item()}"


def _controls(result: xr.Dataset, variable: str) -> tuple[Control, ...]:
    name = f"control_{variable}"
    return controls_in(overall(result, name)) if is_defined(result, name) else ()


def _attention(attention: xr.Dataset) -> Iterator[Finding]:
    finding = partial(
        Finding,
        experiment=experiment_of(attention),
        evidence="attention",
        count=n_prompts(attention, "filler_mass"),
        unit=Unit.SHARE,
    )
    question = "How much attention does the filler get?"
    if not is_defined(attention, "filler_mass"):
        note = "No layer measured has an attention pattern."
        yield finding(key="filler_mass", question=question, note=note)
        return
    uniform_mass = float(overall(attention, "uniform_filler_mass")["mean"])
    uniform = Control("uniform attention", Estimate(uniform_mass))
    # The position control hides the filler, so its mass is 0 by construction.
    visible = attention
    if "control" in attention.dims:
        visible = attention.drop_sel(control="position", errors="ignore")
    note = remark = ""
    if (first := _first_of_several_layers(attention)) is not None:
        layer, mass = first["layer"].item(), overall(first, "filler_mass")
        even = percent(float(overall(first, "uniform_filler_mass")["mean"]))
        remark = f"{percent(float(mass['mean']))} in layer {layer} alone"
        note = (
            f"In layer {layer} alone it is {quote(mass, percent)}, against {even} for uniform "
            "attention."
        )
    yield finding(
        key="filler_mass",
        question=question,
        measure="its share of the question tokens' attention, averaged over layers and heads,",
        estimate=Estimate.of(overall(attention, "filler_mass")),
        controls=(uniform, *_controls(visible, "filler_mass")),
        note=note,
        remark=remark,
        is_headline=True,
    )
    by_head = estimate(attention, "filler_mass")
    strongest = highest(by_head)
    # The margin keeps rounding error from lifting a uniform head above uniform.
    n_above = int((by_head["mean"] > attention["uniform_filler_mass"].mean("prompt") + 1e-6).sum())
    yield finding(
        key="highest_filler_mass",
        question="Does any head dwell on the filler?",
        measure="the highest share that a head gives it",
        estimate=Estimate.of(strongest),
        note=f"That is {head_name(strongest)}. Of {count(int(by_head['mean'].count()), 'head')} "
        f"measured, {n_above or 'none'} {'give' if n_above > 1 else 'gives'} the filler more than "
        "uniform attention would.",
    )
    first_token = overall(attention, "first_token_mass")
    plain = Control("the plain run", Estimate.of(first_token.sel(condition="plain")))
    yield finding(
        key="first_token_mass",
        question="Does the filler draw attention from the first token?",
        measure="the first token's share of attention with the filler",
        estimate=Estimate.of(first_token.sel(condition="filled")),
        controls=(plain, *_controls(attention, "first_token_mass")),
    )
    yield finding(
        key="js_divergence",
        question="How far does attention shift among the tokens outside the filler?",
        measure="the Jensen-Shannon divergence from the plain run",
        estimate=Estimate.of(overall(attention, "js_divergence")),
        unit=Unit.BITS,
        controls=_controls(attention, "js_divergence"),
    )


def _first_of_several_layers(attention: xr.Dataset) -> xr.Dataset | None:
    layer = first_layer(attention)
    return None if layer is None or attention.sizes["layer"] == 1 else attention.sel(layer=[layer])


def _profile_readings(attention: xr.Dataset) -> Iterator[Finding]:
    """Yield the readings of the profile that these prompts have the tokens for."""

    def finding(reading: Reading, key: str, question: str, measure: str, note: str) -> Finding:
        if (first := _first_of_several_layers(attention)) is not None:
            alone = f"In layer {first['layer'].item()} alone it is {quote(reading(first, None))}."
            note = f"{alone} {note}"
        ratio = reading(attention, None)
        names = attention["control"].values.tolist() if "control" in attention.dims else []
        return Finding(
            key=key,
            question=question,
            experiment=experiment_of(attention),
            evidence="attention",
            measure=measure,
            estimate=Estimate.of(ratio),
            count=int(ratio["n_prompts"]),
            controls=tuple(
                Control(_CONTROLS.get(name, name), Estimate.of(reading(attention, name)))
                for name in _built_in(names)
            ),
            note=note,
        )

    if is_defined(attention, "edge_change"):
        plain = float(attention["edge_mass"].sel(condition="plain").mean())
        note = f"Over all layers, those tokens get {percent(plain)} of attention in the plain run."
        if is_defined(attention, "edge_change_before"):
            # Where that token is not counted, it adds nothing to the change.
            change = attention["edge_change"]
            before = float(attention["edge_change_before"].fillna(0 * change).mean())
            note += (
                f" The change is {points(before)} points on the one before the filler, and "
                f"{points(float(change.mean()) - before)} on those after it."
            )
        yield finding(
            edge_ratio,
            "edge_ratio",
            "Does attention gather at the filler's edges?",
            "the attention on the tokens beside it, filled over plain,",
            note,
        )
    if is_defined(attention, "spread_log_ratio"):
        yield finding(
            spread_ratio,
            "spread_ratio",
            "Does the filler flatten the profile?",
            "the profile's spread over the question, filled over plain,",
            "Below 1 is flatter.",
        )


def _displacement(displacement: xr.Dataset) -> Iterator[Finding]:
    finding = partial(
        Finding,
        experiment=experiment_of(displacement),
        evidence="displacement",
        count=n_prompts(displacement, "relative_norm"),
        unit=Unit.SHARE,
    )
    question = "How far does the filler move a head's output?"
    if not is_defined(displacement, "relative_norm"):
        note = "No layer measured has a head whose output could move."
        yield finding(key="displacement", question=question, note=note)
        return
    size = f"as a share of the output's size in {BASELINE_LABELS[displacement.attrs['baseline']]}"
    controls, caution = _controls(displacement, "relative_norm"), ""
    has_shift = any(control.name == _CONTROLS["position"] for control in controls)
    if displacement.attrs["baseline"] == "plain" and not has_shift:
        caution = "That includes the shift in position, whose control was not run."
    yield finding(
        key="displacement",
        question=question,
        measure=f"the average move, {size},",
        estimate=Estimate.of(overall(displacement, "relative_norm")),
        controls=controls,
        note=caution,
        remark=caution,
        is_headline=True,
    )
    largest = highest(estimate(displacement, "relative_norm"))
    most_moved = displacement.sel(layer=largest["layer"].item(), head=largest["head"].item())
    yield finding(
        key="highest_displacement",
        question="Which head does the filler move most?",
        measure="the largest move",
        estimate=Estimate.of(largest),
        controls=_controls(most_moved, "relative_norm"),
        note=f"That is {head_name(largest)}.",
    )
    has_heads = displacement["relative_norm"].notnull().any(["prompt", "head"])
    first, *later = sorted(displacement["layer"].values[has_heads.values].tolist())
    for baseline, errors in affine_errors(displacement).items():
        measure = f"the affine error against {BASELINE_LABELS[baseline]}, over the displacement,"
        aside = "" if baseline == "plain" else ", apart from the shift in position"
        if (first, baseline) == (0, "position"):
            error = Estimate()
            note = "Against the position control, it is affine by construction, which is no test."
        else:
            error = Estimate.of(overall(errors.sel(layer=first), "affine_error"))
            note = "Shi et al.'s claim of the first layer would make it 0%."
        yield finding(
            key=f"first_affine_error_{baseline}",
            question=f"Does the filler only scale layer {first}'s outputs and add a bias{aside}?",
            measure=measure,
            estimate=error,
            note=note,
        )
        if later:
            yield finding(
                key=f"later_affine_error_{baseline}",
                question=f"Is the filler's change affine in later layers{aside}?",
                measure=measure,
                estimate=Estimate.of(overall(errors.sel(layer=later), "affine_error")),
            )


def affine_errors(displacement: xr.Dataset) -> dict[str, xr.Dataset]:
    """Return, for each baseline measured, a Dataset with the `affine_error` against it."""
    if "affine_error_by_baseline" not in displacement:
        return {displacement.attrs.get("baseline", "plain"): displacement}
    errors = displacement["affine_error_by_baseline"]
    return {
        baseline: errors.sel(baseline=baseline, drop=True).to_dataset(name="affine_error")
        for baseline in errors["baseline"].values.tolist()
    }
