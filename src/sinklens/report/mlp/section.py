"""The report's section on the MLPs' activations."""

from sinklens.report.blocks import Chart, Options, Results, Section
from sinklens.report.conditions import changes
from sinklens.report.estimates import count, quote, signed
from sinklens.report.lines import READING_INTERVALS
from sinklens.report.mlp.plots import FALSE_DISCOVERY_RATE, STATISTICS, mlp_change, mlp_histogram

_READING = {
    "near_zero": "The share of activations below the plain run's median size, 0.5 in that run. "
    "The paper claims a fall in the first layer.",
    "l1": "The activations' mean size (L1). The paper claims a rise in the first layer.",
    "l2": "The activations' root mean square (L2). The paper claims a rise in the first layer.",
    "gini": "The Gini coefficient of the activations' sizes. A fall is the smoother spread that "
    "the paper claims in the first layer.",
}
_SCOPES = {
    "question": "on question tokens",
    "all": "on all tokens, the filler's own among them",
}


def _findings(results: Results) -> list[str]:
    mlp = results["mlp"]
    first = int(mlp["layer"].min())
    filled = {name: changes(mlp, name).sel(condition="filled") for name in STATISTICS}
    quoted = [
        f"the {STATISTICS[name]} by {quote(change.sel(layer=first), signed)}"
        for name, change in filled.items()
    ]
    n_significant = int((filled["near_zero"]["q_value"] < FALSE_DISCOVERY_RATE).sum())
    return [
        f"In the MLP of layer {first}, {_SCOPES[mlp.attrs['token_scope']]}, the filler changes "
        f"{', '.join(quoted[:-1])} and {quoted[-1]}. The near-zero share changes significantly in "
        f"{n_significant} of {count(mlp.sizes['layer'], 'layer')}, at a false discovery rate of "
        f"{FALSE_DISCOVERY_RATE:.0%}."
    ]


def _blocks(results: Results, options: Options) -> list[Chart]:
    mlp = results["mlp"]
    scope = _SCOPES[mlp.attrs["token_scope"]]
    method = (
        f"Changes from the plain run are paired by prompt, {scope}. {READING_INTERVALS} Squares "
        "in the top strip mark layers where a sign test is significant at a false discovery rate "
        f"of {FALSE_DISCOVERY_RATE:.0%} over layers."
    )
    # The sign test's smallest p-value, against the threshold for a single discovery.
    if 2.0 ** (1 - mlp.sizes["prompt"]) >= FALSE_DISCOVERY_RATE / mlp.sizes["layer"]:
        method += " With so few prompts, a change in one layer alone cannot earn a square."
    return [
        *(
            Chart(
                f"Change in {label}",
                f"{_READING[name]} {method}",
                mlp_change(mlp, name),
                half_width=True,
            )
            for name, label in STATISTICS.items()
        ),
        Chart(
            f"Activation sizes in layer {int(mlp['layer'].min())}",
            f"Sizes after the MLP's non-linearity (act(gate) in a gated MLP), {scope}, averaged "
            "over prompts. Bins are even on the log axis, and the outermost also hold what lies "
            "beyond them. Fewer near-zero activations would move weight from left to right.",
            mlp_histogram(mlp),
        ),
    ]


MLP = Section("MLP activations", ("mlp",), _blocks, _findings)
