"""How each head treats the filler. This taxonomy is sinklens's own, and no paper's."""

import numpy as np
import xarray as xr
from jaxtyping import Float, Int

from sinklens.errors import SinklensError, Undefined
from sinklens.results.lookup import is_result_of
from sinklens.results.no_filler import has_no_filler
from sinklens.results.statistics import resampled_means
from sinklens.results.variables import Question, Variable

RESPONSE_TYPES = ("absorb", "redistribute", "avoid", "neutral")
_UNDEFINED = len(RESPONSE_TYPES)
_SUBJECT = {
    "analysis": "responses",
    "question": Question.KINDS.value,
    "topic": "Response types",
    "method_version": 1,
}


def classify_responses(
    attention: xr.Dataset,
    *,
    absorb_ratio: float = 0.2,
    redistribute_js: float = 0.03,
    avoid_ratio: float = 0.03,
    seed: int = 0,
) -> xr.Dataset:
    """Label each head from what `measure_attention` gave. The first rule that holds decides.

    With r = filler mass / uniform filler mass: absorb if r >= `absorb_ratio`, redistribute if the
    JS divergence >= `redistribute_js`, avoid if r <= `avoid_ratio`, else neutral. The defaults are
    empirical, for 55 filler tokens. `stability` is the share of bootstrap resamples of the prompts
    that keep the label. If the prose control was run, `prose_*` hold the same under it.
    """
    if not is_result_of(attention, "attention") or "prompt" not in attention.dims:
        raise SinklensError("classify_responses takes what measure_attention gives, per prompt.")
    if has_no_filler(attention):
        raise Undefined("A head's response needs a filler. Give it one token or more.")
    thresholds = {
        "absorb_ratio": absorb_ratio,
        "redistribute_js": redistribute_js,
        "avoid_ratio": avoid_ratio,
    }
    runs = {"": (attention["filler_mass"], attention["js_divergence"])}
    if "control" in attention.dims and "prose" in attention["control"]:
        prose = attention.sel(control="prose", drop=True)
        runs["prose_"] = (prose["control_filler_mass"], prose["control_js_divergence"])

    result = xr.Dataset(attrs=attention.attrs | thresholds | _SUBJECT)
    for prefix, (mass, divergence) in runs.items():
        variables = _classify(mass, attention["uniform_filler_mass"], divergence, thresholds, seed)
        result = result.assign({prefix + name: values for name, values in variables.items()})
    return result


def _classify(
    mass: xr.DataArray,
    uniform: xr.DataArray,
    divergence: xr.DataArray,
    thresholds: dict[str, float],
    seed: int,
) -> dict[str, xr.DataArray]:
    mass = mass.transpose("prompt", ...)
    tables = [
        each.broadcast_like(mass).transpose(*mass.dims).values.reshape(len(mass), -1).astype(float)
        for each in (mass, uniform, divergence)
    ]
    # Row 0 is the sample itself, and the rest are its resamples.
    masses, uniforms, divergences = (
        np.vstack([table.mean(0), resampled_means(table, seed=seed)]) for table in tables
    )
    ratios = masses / np.where(uniforms > 0, uniforms, np.nan)
    types = _first_rule(ratios, divergences, thresholds)
    can_resample = (types[0] != _UNDEFINED) & (len(mass) > 1)
    stability = np.where(can_resample, (types[1:] == types[0]).mean(0), np.nan)

    cell = mass.isel(prompt=0, drop=True)
    columns = {
        "response_type": (np.array([*RESPONSE_TYPES, ""], object)[types[0]], "response to filler"),
        "stability": (stability, "share of resamples that keep the label"),
        "mass_ratio": (ratios[0], "filler mass over uniform filler mass"),
        "js_divergence": (divergences[0], divergence.attrs.get("long_name", "")),
    }
    dims, variables = " ".join(map(str, cell.dims)), {}
    for name, (values, title) in columns.items():
        attrs = Variable(name, dims, title, summary=name == "response_type").attrs
        variables[name] = xr.DataArray(
            values.reshape(cell.shape), cell.coords, cell.dims, attrs=attrs
        )
    return variables


def _first_rule(
    ratio: Float[np.ndarray, "sample head"],
    divergence: Float[np.ndarray, "sample head"],
    thresholds: dict[str, float],
) -> Int[np.ndarray, "sample head"]:
    rules = [
        ratio >= thresholds["absorb_ratio"],
        divergence >= thresholds["redistribute_js"],
        ratio <= thresholds["avoid_ratio"],
        np.ones_like(ratio, bool),
    ]
    return np.where(np.isnan(ratio + divergence), _UNDEFINED, np.argmax(rules, axis=0))
