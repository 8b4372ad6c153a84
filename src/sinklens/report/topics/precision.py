"""The evidence for a plan for precision, and how to use the plan."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import xarray as xr
from markupsafe import Markup

from sinklens.report.blocks import Block, Chart, Html, Note, Options, Table
from sinklens.report.charts import layer_head_map
from sinklens.report.topic import Topic
from sinklens.report.viewer.tokens import visible
from sinklens.results.findings.precision import FLOAT16_LIMIT, costs_of, kv_schemes
from sinklens.results.lookup import Results
from sinklens.results.recipes import COMPRESSOR_LINES, RECIPE_FILES, why_no_recipe
from sinklens.results.schemes import OF_MODULES, SINK_SCHEME
from sinklens.results.sink_audit import MOST, first_tokens, worth_showing
from sinklens.results.wording import count, listed, number, percent, quote

_SCHEME_COLUMNS = (
    *("Scheme", "Cost as it is", "Modules to skip", "Cost then"),
    *("Cost with random ones", "Weights left exact"),
)
_COSTS = "Costs are rises in perplexity, with 95% intervals over windows of text."
_N_MODULES, _N_TENSORS, _N_DECADES = 15, 10, 4


def _scheme_rows(plan: xr.Dataset) -> list[list[object]]:
    costs, rows = costs_of(plan), list[list[object]]()
    for scheme in OF_MODULES:
        cost = costs.sel(scheme=scheme)
        n_skipped, share = int(cost["n_skipped"]), percent(float(cost["exact_share"]))
        rounded, planned, random = (
            quote(cost.sel(condition=name), percent) for name in ("rounded", "planned", "random")
        )
        rows.append([scheme, rounded, n_skipped, planned, random if n_skipped else None, share])
    return rows


def _scheme_table(plan: xr.Dataset) -> Table:
    caption = (
        f"{_COSTS} Each scheme rounds the weights and inputs of {plan.sizes['module']:,} linear "
        "modules, and not the unembedding. It skips the most sensitive, until it adds at most "
        f"{number(plan.attrs['tolerance'])} nats. The control skips as many at random. The best "
        "scheme leaves the fewest weights exact, and a tie goes to static scales, which are "
        "cheaper to serve."
    )
    return Table("Each scheme's cost and plan", caption, _SCHEME_COLUMNS, _scheme_rows(plan))


def _kv_table(plan: xr.Dataset) -> Table | Note:
    if why_no_kv := plan.attrs["why_no_kv"]:
        return Note(f"A rounded KV cache was not tried: {why_no_kv.rstrip('.')}.")
    costs, conditions = costs_of(plan), ("rounded", "first_exact")
    rows = [
        [scheme, *(quote(costs.sel(scheme=scheme, condition=name), percent) for name in conditions)]
        for scheme in kv_schemes(plan)
    ]
    columns = ["Scheme", "Cost as it is", f"With {first_tokens(plan.attrs['first_tokens'])} exact"]
    caption = f"{_COSTS} Only keys and values are rounded, with one scale per token and head."
    return Table("A rounded KV cache", caption, columns, rows)


def _log_map(plan: xr.Dataset, scheme: str, variable: str, label: str) -> go.Figure:
    """Draw a variable by module and layer, with a dot on each module that the scheme skips."""
    modules = plan[[variable, "skipped", "module_path", "module_layer"]].sel(scheme=scheme)
    cells = modules.to_dataframe().set_index(["module_path", "module_layer"])
    grid = cells.rename_axis(["module", "layer"])[[variable, "skipped"]].to_xarray()
    grid = grid.sel(module=cells.index.unique("module_path").tolist())
    logs = grid[variable].where(grid[variable] > 0).pipe(np.log10)
    top = float(np.nan_to_num(logs.max()))
    bottom = float(np.clip(np.nan_to_num(logs.min()), top - _N_DECADES, top - 1))
    figure = layer_head_map(
        logs,
        label,
        ("module", "layer"),
        colorscale="Viridis",
        zmin=bottom,
        zmax=top,
        text=np.where(grid["skipped"] == 1, "●", "").tolist(),
        texttemplate="%{text}",
        textfont={"size": 9},
        customdata=grid[variable].values,
        hovertemplate="%{y} in layer %{x}: %{customdata:,.3~r}<extra></extra>",
    )
    steps = [1] if top - bottom > 2 else [1, 3]
    sizes = np.outer(10 ** np.arange(np.floor(bottom), top), steps).ravel()
    ticks = {"tickvals": np.log10(sizes), "ticktext": [f"{size:,g}" for size in sizes]}
    return figure.update_traces(colorbar=ticks).update_layout(height=300, yaxis_title=None)


def _maps(plan: xr.Dataset) -> list[Chart]:
    scale = "Colour is on a log scale, and the CSV holds base-10 logarithms."
    windows = count(plan.attrs["calibration_windows"], "window")
    caption = f"The largest entry of each module's input, in the {windows} that set the scales."
    if plan["skipped"].sel(scheme=SINK_SCHEME).any():
        caption += f" A dot marks those that {SINK_SCHEME} skips."
    figure = _log_map(plan, SINK_SCHEME, "peak", "Largest input")
    charts = [Chart("Peaks by layer and module", f"{caption} {scale}", figure)]
    caption = (
        "An estimate from one backward pass, which ranks the modules and is no measured cost. "
        f"A dot marks those that the plan skips. {scale}"
    )
    for scheme in OF_MODULES:
        if plan["skipped"].sel(scheme=scheme).any():
            figure = _log_map(plan, scheme, "sensitivity", "Sensitivity (nats)")
            charts.append(Chart(f"Sensitivity under {scheme}", caption, figure))
    return charts


def _sink_neurons(plan: xr.Dataset) -> pd.DataFrame:
    """Return the neurons that make the sink, each with the module whose input channel it is."""
    if "sink_neuron" not in plan:
        return pd.DataFrame(columns=["layer", "neuron", "module"])
    # A layer's modules end with the MLP's last.
    last = dict(zip(plan["module_layer"].values, plan["module"].values.tolist(), strict=True))
    neurons = pd.DataFrame({"layer": plan["sink_neuron_layer"], "neuron": plan["sink_neuron"]})
    return neurons.assign(module=neurons["layer"].map(last)).dropna()


def _costly_table(plan: xr.Dataset, neurons_at: str) -> Table:
    static = plan.sel(scheme=SINK_SCHEME).isel(module=plan["skipped"].any("scheme"))
    neurons, rows = _sink_neurons(plan), []
    made_by = set(zip(neurons["module"], neurons["neuron"], strict=True))
    for name in static["sensitivity"].to_series().sort_values(ascending=False).index:
        module = static.sel(module=name)
        schemes = plan["scheme"].values[plan["skipped"].sel(module=name).values]
        channel = int(module["peak_channel"])
        is_cause = module["sensitivity_without_sinks"] < (1 - MOST) * module["sensitivity"]
        link = Markup('<a href="#{}">yes</a>').format(neurons_at)
        rows.append(
            [
                name,
                ", ".join(schemes),
                number(float(module["peak"])),
                *visible([module["peak_token"].item()]),
                int(module["peak_position"]),
                channel,
                "yes" if module["peak_is_sink"] else "no",
                number(float(module["peak_without_sinks"])),
                "yes" if is_cause else "no",
                link if (name, channel) in made_by else "no" if made_by else None,
            ]
        )
    columns = ["Module", "Skipped in", "Peak", "Token", "Position", "Channel"]
    columns += ["At a sink", "Peak elsewhere", "Sink is the cause", "Sink's neuron"]
    caption = (
        f"The modules that a plan skips, the most sensitive under {SINK_SCHEME} first, with the "
        "largest entry of each one's input."
    )
    if plan.attrs["n_sink_tokens"]:
        caption += (
            " The cause is an estimate: it is the sink if that sensitivity falls to under a "
            "quarter with the sinks' tokens exact and out of the scale. The last column says "
            "whether the channel is one of the neurons that make the first sink."
        )
    else:
        columns = columns[: columns.index("At a sink")]
    rows = [row[: len(columns)] for row in rows]
    return Table("The costly modules", caption, columns, rows, _N_MODULES)


def _neuron_table(neurons: pd.DataFrame) -> Table:
    rows = neurons.to_numpy().tolist()
    rows[0][-1] = Markup('<span id="sink-neurons">{}</span>').format(rows[0][-1])
    caption = "Each is a channel of that module's input. sinklens run audit says more of them."
    return Table("The neurons that make the sink", caption, ["Layer", "Neuron", "Module"], rows)


def _float16_table(plan: xr.Dataset) -> Table:
    peaks = plan["float16_peak"].to_series().sort_values(ascending=False)
    rows = [[name, number(peak), percent(peak / FLOAT16_LIMIT)] for name, peak in peaks.items()]
    caption = f"Float16 overflows above {FLOAT16_LIMIT:,}. Other text may reach larger values."
    columns = ["Tensor", "Largest value", "Share of the limit"]
    return Table("The largest tensors in float16", caption, columns, rows, _N_TENSORS)


def _recipes(plan: xr.Dataset) -> Html | Note:
    obstacles = {scheme: why_no_recipe(plan, scheme) for scheme in plan["scheme"].values.tolist()}
    files = [RECIPE_FILES[scheme] for scheme, why in obstacles.items() if not why]
    without = " ".join(
        "No recipe is written for "
        f"{listed(scheme for scheme in obstacles if obstacles[scheme] == why)}. {why}"
        for why in dict.fromkeys(obstacles.values())
        if why
    )
    if not files:
        return Note(without)
    caption = (
        f"The run's folder has {listed(files)}, with the skipped modules under ignore. From "
        "Python, sinklens.write_plan writes them. Supply model_name, the recipe's path, and "
        f"token_ids, with a list of ids for each text that is to set the scales. {without}"
    )
    lines = Markup("<pre>{}</pre>").format(COMPRESSOR_LINES)
    return Html("Applying the plan in llm-compressor", caption.strip(), lines)


def _blocks(results: Results, options: Options) -> list[Block]:
    plan = results["precision"]
    blocks: list[Block] = [_scheme_table(plan), *_maps(plan)]
    if plan["skipped"].any():
        has_audit = "sink_neurons" in worth_showing(results)
        blocks.append(_costly_table(plan, "sink-audit" if has_audit else "sink-neurons"))
        if not has_audit and len(neurons := _sink_neurons(plan)):
            blocks.append(_neuron_table(neurons))
    blocks.append(_kv_table(plan))
    if plan.sizes.get("tensor"):
        blocks.append(_float16_table(plan))
    return [*blocks, _recipes(plan)]


def _compared(runs: Sequence[tuple[str, Results]]) -> list[Block]:
    rows = [
        [label, *row]
        for label, results in runs
        if "precision" in results
        for row in _scheme_rows(results["precision"])
    ]
    caption = f"{_COSTS} Each run has its own text and tolerance."
    columns = ["Run", *_SCHEME_COLUMNS]
    return [Table("Each scheme's cost and plan", caption, columns, rows)] if rows else []


PRECISION = Topic("Precision", ("precision",), _blocks, order=27, compared=_compared)
