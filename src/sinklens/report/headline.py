"""The few plain sentences that open a report: what was run, what it did, and how sure that is."""

import xarray as xr

from sinklens.report.blocks import Results
from sinklens.report.estimates import count, overall, percent
from sinklens.report.settings import heading_name


def headline(results: Results, prompt_set: str = "") -> list[str]:
    """Sentences for a newcomer. `prompt_set` names the prompts, which results do not record."""
    first: xr.Dataset = next(iter(results.values()))
    n_prompts = max(result.sizes.get("prompt", 0) for result in results.values())
    source = f" ({prompt_set})" if prompt_set else ""
    sentences = [
        f"{heading_name(first.attrs['model'])} was run on {count(n_prompts, 'prompt')}{source}."
    ]
    if "attention" in results:
        mass = percent(float(overall(results["attention"], "filler_mass")["mean"]))
        sentences.append(f"The question's tokens gave the filler {mass} of their attention.")
    return sentences
