"""A patch in words, for its findings and its captions."""

import xarray as xr

from sinklens.results.effects import is_onward, sites_of
from sinklens.results.means import n_prompts
from sinklens.results.wording import count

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
    "transplant": "the other prompt's filled run",
    "position": "the position control, which hides the filler from every head",
}


def site_name(result: xr.Dataset) -> str:
    return ", ".join(SITES.get(site, site) for site in sites_of(result))


def replacement(result: xr.Dataset) -> str:
    donor = result.attrs["donor"]
    ablations = {"zero": "set to zero", "mean": "set to the mean over the filler"}
    return ablations.get(donor, f"swapped for those of {donor}")


def label(result: xr.Dataset) -> str:
    """Return what tells this result from others of its analysis."""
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
    parts.append(f"{donor} ablation" if attrs["source"] == "position" else f"donor {donor}")
    return ", ".join(parts)


def prompts(result: xr.Dataset, variable: str) -> str:
    """Say how many prompts stand behind `variable`, and why the others do not."""
    known, total = n_prompts(result, variable), result.sizes["prompt"]
    if known == total:
        return count(total, "prompt")
    reasons = {"answer_logprob": "the others have no answer", "metric": "it is NaN on the others"}
    reason = reasons.get(variable, "on the others, the two runs barely differ")
    return f"{known:,} of {count(total, 'prompt')} ({reason})"


def undefined(result: xr.Dataset) -> str:
    return (
        f"Recovery and projection are undefined for the patch ({label(result)}): its source and "
        "destination runs barely differ on any prompt, so there is no effect to recover."
    )
