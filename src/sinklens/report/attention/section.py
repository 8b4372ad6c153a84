"""The report's section on attention."""

import xarray as xr

from sinklens.report.attention.profiles import READING_PROFILES, profile
from sinklens.report.blocks import Chart, Options, Results, Section
from sinklens.report.estimates import count, overall, percent, quote, quote_controls
from sinklens.report.heads import NUMBERING, has_examples, head_batches, ranked_heads
from sinklens.report.lines import READING_BANDS, by_layer
from sinklens.report.maps import head_map


def _findings(results: Results) -> list[str]:
    attention = results["attention"]
    first_token = overall(attention, "first_token_mass")
    return [
        "Averaged over heads, question tokens give the filler "
        f"{quote(overall(attention, 'filler_mass'), percent)} of their attention, where uniform "
        f"attention would give {percent(float(overall(attention, 'uniform_filler_mass')['mean']))}."
        # The position control hides the filler, so its mass is 0 by construction.
        f"{quote_controls(attention, 'filler_mass', percent, but='position')}",
        _strongest_head(attention),
        f"The first token gets {quote(first_token.sel(condition='plain'), percent)} of their "
        f"attention without the filler and {quote(first_token.sel(condition='filled'), percent)} "
        f"with it.{quote_controls(attention, 'first_token_mass', percent)}",
        "Among the tokens outside the filler, attention shifts by a Jensen-Shannon divergence of "
        f"{quote(overall(attention, 'js_divergence'))} bits."
        f"{quote_controls(attention, 'js_divergence')}",
    ]


def _strongest_head(attention: xr.Dataset) -> str:
    mass = attention["filler_mass"].mean("prompt")
    # The margin keeps rounding error from lifting a uniform head above uniform.
    n_above = int((mass > attention["uniform_filler_mass"].mean("prompt") + 1e-6).sum())
    layer, head = ranked_heads(attention, "filler_mass")[0]
    return (
        f"Of {count(int(mass.count()), 'head')} measured, {n_above or 'none'} "
        f"{'give' if n_above > 1 else 'gives'} the filler more than uniform attention would. "
        f"Layer {layer}, head {head} gives it the most: "
        f"{quote(overall(attention.sel(layer=layer, head=head), 'filler_mass'), percent)}."
    )


def _blocks(results: Results, options: Options) -> list[Chart]:
    attention = results["attention"]
    batches = head_batches(attention, "filler_mass", options.heads)
    which = f" {NUMBERING}" if options.heads else " These heads give the filler the most attention."
    profiles = [
        Chart(
            "Attention profiles",
            READING_PROFILES + which,
            profile(attention, heads, options.skip_first_token),
        )
        for heads in batches
        if has_examples(attention, "profile")
    ]
    controls = (
        " Each control takes the filler's place; the position shift hides it, so it gets none."
        if "control_filler_mass" in attention
        else ""
    )
    return [
        *profiles,
        Chart(
            "Filler mass by head",
            "The share of a question token's attention that lands on the filler, averaged over "
            "question tokens and prompts. Brighter heads attend more to the filler."
            + (" Click a cell to see its pattern." if "view_pattern" in attention else ""),
            head_map(attention, "filler_mass"),
            half_width=True,
        ),
        Chart(
            "Redistribution by head",
            "Jensen-Shannon divergence, in bits, between the plain pattern and the filled one "
            "renormalised outside the filler. 0 means that the other tokens keep their "
            "proportions, and 1 that the patterns do not overlap.",
            head_map(attention, "js_divergence"),
            half_width=True,
        ),
        Chart(
            "Filler mass by layer",
            "Below the grey line, the filler gets less attention than its length alone would earn "
            f"it.{controls} {READING_BANDS}",
            by_layer(attention, "filler_mass"),
            half_width=True,
        ),
        Chart(
            "Redistribution by layer",
            "The higher the line, the more attention is reordered among the tokens outside the "
            f"filler, rather than only scaled down. {READING_BANDS}",
            by_layer(attention, "js_divergence"),
            half_width=True,
        ),
        Chart(
            "Attention to the first token",
            "The share of a question token's attention that lands on the first token, the usual "
            "attention sink. A filler that took over that role would pull the red line far below "
            f"the blue. {READING_BANDS}",
            by_layer(attention, "first_token_mass"),
        ),
    ]


ATTENTION = Section("Attention", ("attention",), _blocks, _findings)
