"""The report's section on sinks."""

import xarray as xr

from sinklens.report.blocks import Block, Chart, Note, Options, Results, Section, Table
from sinklens.report.conditions import conditions_of
from sinklens.report.estimates import condition_label, count, number, overall, percent, quote
from sinklens.report.lines import READING_BANDS, READING_INTERVALS
from sinklens.report.sinks.plots import highest_peak, peak_activation, peak_site, sinks_by_layer
from sinklens.results.new_sinks import list_new_sinks

_ROWS = 20
_DRAIN = "Far below 1, attention that lands there adds little to a head's output."
_WEIGHTED = (
    "Attention from question tokens, with each weight scaled by the size of what the token would "
    "write, |v W_O|, and then renormalised."
)
_PER_HEAD = {
    "first_token_value_drain": (
        "Value drain of the first token",
        f"The first token's value norm over the mean of the other tokens'. {_DRAIN}",
    ),
    "filler_value_drain": (
        "Value drain of the filler",
        f"The mean value norm of the inserted tokens over that of the others. {_DRAIN}",
    ),
    "first_token_weighted_mass": (
        "Norm-weighted attention to the first token",
        f"{_WEIGHTED} A drained sink gets far less of this than of raw attention.",
    ),
    "filler_weighted_mass": (
        "Norm-weighted attention to the filler",
        f"{_WEIGHTED} This is the share that comes from the inserted tokens.",
    ),
}


def _findings(results: Results) -> list[str]:
    sinks = results["sinks"]
    rate = overall(sinks, "sink_rate")
    layer, size = highest_peak(sinks, "plain")
    return [
        f"The first token is a sink for {quote(rate.sel(condition='plain'), percent)} of heads "
        f"without the filler and {quote(rate.sel(condition='filled'), percent)} with it. Without "
        f"it, the largest activation is {number(size)}, after layer {layer} "
        f"({peak_site(sinks, 'plain', layer)}).",
        _new_sink_counts(sinks),
    ]


def _new_sink_counts(sinks: xr.Dataset) -> str:
    having = (sinks["n_new_sinks"] > 0).sum("prompt").to_series()
    others = "; ".join(
        f"{condition_label(str(name))} {n:,}"
        for name, n in having.drop(["plain", "filled"]).items()
    )
    return (
        f"The filler turns a question token into a new sink in {having['filled']:,} of "
        f"{count(sinks.sizes['prompt'], 'prompt')}.{f' Controls: {others}.' if others else ''}"
    )


def _blocks(results: Results, options: Options) -> list[Block]:
    sinks = results["sinks"]
    return [
        Chart(
            "Sink rate",
            "The share of heads that give the first token more than "
            f"{sinks.attrs['sink_threshold']:g} of their attention, on average over each run's "
            "first 64 tokens. A long filler takes up most of those, so the runs are not compared "
            f"on the same tokens. {READING_INTERVALS}",
            sinks_by_layer(sinks),
            half_width=True,
        ),
        Chart(
            "Peak activation",
            "The size of the largest entry of each block's output, on a log axis. The label gives "
            "the commonest dimension and position of the highest; hover for the others. Positions "
            "are each run's own. The lines coincide where the peak comes before the filler. "
            f"{READING_INTERVALS}",
            peak_activation(sinks),
            half_width=True,
        ),
        *(
            Chart(
                title,
                f"{caption} {READING_BANDS}",
                sinks_by_layer(sinks, variable),
                half_width=True,
            )
            for variable, (title, caption) in _PER_HEAD.items()
            if sinks[variable].notnull().any()
        ),
        _new_sinks(sinks),
    ]


def _new_sinks(sinks: xr.Dataset) -> Table | Note:
    meaning = (
        "A new sink is a question token whose residual norm, after some block, is "
        f"{sinks.attrs['new_sink_norm_ratio']:g} times the question's median or more, but not in "
        "the plain run."
    )
    found = list_new_sinks(sinks)
    if found.empty:
        return Note(f"No new sinks were found. {meaning}")
    found["order"] = found["condition"].map(conditions_of(sinks).index)
    shown = found.sort_values(["order", "norm"], ascending=[True, False]).head(_ROWS)
    rows = [
        [
            row["prompt"],
            condition_label(row["condition"]),
            repr(row["token"]),
            row["index"],
            row["layer"],
            f"{number(row['plain_norm'])} → {number(row['norm'])}",
            f"{percent(row['plain_attention'])} → {percent(row['attention'])}",
        ]
        for row in shown.to_dict("records")
    ]
    total = int(sinks["n_new_sinks"].sum())
    capped = (
        f" This shows {len(rows)} of {total:,}, the filler's first and then by norm: "
        "sinklens.list_new_sinks lists up to 8 for each prompt and condition."
    )
    caption = (
        f"{meaning} Arrows lead from the plain run. The layer is where the norm stands out most; "
        "attention is from later tokens, averaged over heads, in its strongest layer."
        + (capped if total > len(rows) else "")
    )
    columns = ["Prompt", "Condition", "Token", "Index in question", "Layer", "Norm", "Attention"]
    return Table("New sinks", caption, columns, rows)


SINKS = Section("Sinks", ("sinks",), _blocks, _findings)
