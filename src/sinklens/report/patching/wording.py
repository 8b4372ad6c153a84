"""What a patching result did, in words, from its attributes."""

import xarray as xr

from sinklens.report.blocks import Note
from sinklens.report.estimates import count
from sinklens.report.patching.effects import is_defined, is_estimate

SITES = {
    "resid": "residual",
    "k": "keys",
    "v": "values",
    "kv": "keys and values",
    "z": "z",
    "mlp": "MLP output",
    "pattern": "pattern",
}
RUNS = {
    "plain": "the plain run",
    "filled": "the filled run",
    "donor": "the run with the donor",
    "position": "the position control, which hides the filler from every head",
}
DEFINITIONS = Note(
    "A patch moves activations from a source run into a destination run. Recovery is the share of "
    "KL(source || destination) that it removes: 0 is no change, 1 gives the source's output, and "
    "below 0 ends further from it. Projection is how far the logits move towards the source's: 0 "
    "is not at all, 1 is all the way, and, unlike recovery, it shows an overshoot, above 1. Both "
    "are pooled over prompts as a ratio of sums."
)
READING = {
    "recovery": "At 1 the output is the source's.",
    "projection": "At 1 the logits move as far as the source's.",
    "answer_logprob": "Above 0, the patch makes the gold answer more likely.",
    "metric": "Above 0, the patch raises the user's metric.",
}
_NAMES = {
    "answer_logprob": "Change in answer log-probability",
    "metric": "Change in the user's metric",
    "kl": "KL(source || patched)",
    "kl_from_destination": "KL(destination || patched)",
}


def measure_name(result: xr.Dataset, variable: str) -> str:
    name = _NAMES.get(variable, variable.replace("_", " ").capitalize())
    estimated = is_estimate(result) and not variable.startswith("exact_")
    return f"{name} (estimate)" if estimated else name


def site_name(result: xr.Dataset) -> str:
    """The result's sites, or the one selected from it."""
    sites = result["site"].values.ravel().tolist() if "site" in result.coords else None
    return ", ".join(SITES.get(site, site) for site in sites or [result.attrs["site"]])


def segment_name(segment: int) -> str:
    return f"segment {segment}" + (" (first tokens)" if segment == 0 else "")


def replacement(result: xr.Dataset) -> str:
    donor = result.attrs["donor"]
    ablations = {"zero": "set to zero", "mean": "set to the mean over the filler"}
    return ablations.get(donor, f"swapped for those of {donor}")


def label(result: xr.Dataset) -> str:
    """What tells this result from others of its analysis."""
    attrs = result.attrs
    if attrs["analysis"] == "hiding":
        return "filler hidden"
    if attrs["analysis"] != "filler_patching":
        return f"{site_name(result)}, {attrs['source']} into {attrs['destination']}"
    parts = ["by site" if result.sizes.get("site", 1) > 1 else site_name(result)]
    if "segment" in result.coords:
        whole = "segment" in result.dims
        parts.append("by segment" if whole else f"segment {result['segment'].item()}")
    if is_onward(result):
        parts.append("from each layer on")
    donor = attrs["donor"]
    parts.append(f"donor {donor}" if attrs["source"] == "donor" else f"{donor} ablation")
    return ", ".join(parts)


def is_onward(result: xr.Dataset) -> bool:
    return result.attrs.get("layers_patched") == "this and all later"


def runs(result: xr.Dataset) -> str:
    attrs = result.attrs
    return f"Source: {RUNS[attrs['source']]}. Destination: {RUNS[attrs['destination']]}."


def prompts(result: xr.Dataset, variable: str) -> str:
    """How many prompts stand behind `variable`, and why the others do not."""
    values, total = result[variable], result.sizes["prompt"]
    known = int(values.notnull().any([name for name in values.dims if name != "prompt"]).sum())
    if known == total:
        return count(total, "prompt")
    reasons = {"answer_logprob": "the others have no answer", "metric": "it is NaN on the others"}
    reason = reasons.get(variable, "on the others, the two runs barely differ")
    return f"{known:,} of {count(total, 'prompt')} ({reason})"


def scope(result: xr.Dataset, variable: str) -> str:
    estimates = " These are attribution estimates, from gradients." if is_estimate(result) else ""
    return f"Filler: {result.attrs['filler']}; {prompts(result, variable)}.{estimates}"


def undefined(result: xr.Dataset) -> str:
    return (
        f"Recovery and projection are undefined for the patch ({label(result)}): its source and "
        "destination runs barely differ on any prompt, so there is no effect to recover."
    )


def undefined_notes(result: xr.Dataset) -> list[Note]:
    return [] if is_defined(result, "recovery") else [Note(undefined(result))]
