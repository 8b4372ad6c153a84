"""Where attention goes, with and without the filler."""

import xarray as xr

from sinklens.report.blocks import Chart, Options, Results, Section
from sinklens.report.charts import Curve, Map, draw, n_known
from sinklens.report.estimates import count, percent, quote, quote_controls, without_and_with
from sinklens.report.heads import ranked_heads
from sinklens.results.means import overall

_PLOTS = (
    Map(
        "layer",
        "head",
        "filler_mass",
        title="Filler mass by head",
        caption="The share of a question token's attention that lands on the filler.",
    ),
    Map(
        "layer",
        "head",
        "js_divergence",
        title="Redistribution by head",
        caption="Jensen-Shannon divergence, in bits, between the plain pattern and the filled one "
        "renormalised outside the filler. At 0 the other tokens keep their proportions; at 1 the "
        "patterns do not overlap.",
    ),
    Curve(
        "layer",
        "filler_mass",
        title="Filler mass by layer",
        caption="Below the grey line, the filler gets less attention than its length alone would "
        "earn it. Any control takes the filler's place; a position shift hides it, so gets none.",
    ),
    Curve(
        "layer",
        "js_divergence",
        title="Redistribution by layer",
        caption="How far attention outside the filler is reordered, rather than only scaled down.",
    ),
    Curve(
        "layer",
        "first_token_mass",
        title="Attention to the first token",
        caption="The share of a question token's attention that lands on the usual attention sink. "
        "A filler that took over that role would pull the red line far below the blue.",
        wide=True,
    ),
)


def filler_share(attention: xr.Dataset) -> str:
    uniform = percent(float(overall(attention, "uniform_filler_mass")["mean"]))
    return (
        "Averaged over heads, question tokens give the filler "
        f"{quote(overall(attention, 'filler_mass'), percent)} of their attention, where uniform "
        f"attention would give {uniform}."
    )


def _findings(results: Results) -> list[str]:
    attention = results["attention"]
    if not n_known(attention, "filler_mass"):
        return ["No layer measured has an attention pattern."]
    first_token = without_and_with(overall(attention, "first_token_mass"), of="their attention")
    return [
        # The position control hides the filler, so its mass is 0 by construction.
        filler_share(attention) + quote_controls(attention, "filler_mass", percent, but="position"),
        _strongest_head(attention),
        f"The first token gets {first_token}."
        + quote_controls(attention, "first_token_mass", percent),
        "Among the tokens outside the filler, attention shifts by a Jensen-Shannon divergence of "
        f"{quote(overall(attention, 'js_divergence'))} bits."
        + quote_controls(attention, "js_divergence"),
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
    caption = "What heads give their learned sink, a score with no token behind it."
    learned = Curve("layer", "learned_sink_mass", caption=caption)
    return draw(results["attention"], *_PLOTS, learned)


ATTENTION = Section("Attention", ("attention",), _blocks, _findings)
