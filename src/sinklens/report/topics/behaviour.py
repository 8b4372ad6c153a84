"""What each condition does to the answers: generated and graded, or read from the logits."""

import plotly.graph_objects as go
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.report import style
from sinklens.report.blocks import Block, Chart, Options, Results, Section, Table
from sinklens.report.charts import Bars, draw, line_chart, lines_of, n_known
from sinklens.report.estimates import (
    condition_label,
    count,
    number,
    percent,
    quote,
    quote_others,
    signed,
    without_and_with,
)
from sinklens.report.selections import with_dimensions
from sinklens.report.topics.accuracy import change_sentence, changes_table
from sinklens.results.means import changes, estimate
from sinklens.results.statistics import pooled, share_interval

_ACCURACY = Bars(
    "condition",
    "accuracy",
    tickformat="~%",
    title="Accuracy",
    label="Accuracy",
    caption="The share of right answers, over all of a prompt's generations. Intervals are "
    "Wilson's, and can overlap even where the paired change is clear.",
)
_ACCURACY_CHANGE = Bars(
    "condition",
    "accuracy",
    change=True,
    scale=100,
    title="Change in accuracy",
    label="Change in accuracy (points)",
    caption="Above 0, the condition helps. Intervals are Bonett and Price's.",
)
_LOGPROB = Bars(
    "condition",
    "answer_logprob",
    change=True,
    title="Change in the gold answer's log-probability",
    label="Change in log-probability (nats)",
    caption="The answer is asked for at once, with no reasoning, so this moves even in a model "
    "that solves nothing. Above 0, it is likelier.",
)
_KL = Bars(
    "condition",
    "kl",
    title="Change in the next token",
    label="KL from the plain run (nats)",
    caption="KL(plain || condition) of the next token's distribution at the end of the prompt: how "
    "far the output moves, for better or worse.",
)


def accuracy(behaviour: xr.Dataset) -> go.Figure:
    """The share of right answers under each condition."""
    return _ACCURACY.figure(_graded(behaviour, "accuracy"))


def accuracy_change(behaviour: xr.Dataset) -> go.Figure:
    """Each condition's paired change in accuracy from the plain run, in percentage points."""
    return _ACCURACY_CHANGE.figure(_graded(behaviour, "accuracy"))


def answer_logprob_change(outputs: xr.Dataset) -> go.Figure:
    """Each condition's paired change in the gold answer's log-probability."""
    return _LOGPROB.figure(_graded(outputs, "answer_logprob"))


def output_kl(outputs: xr.Dataset) -> go.Figure:
    """Each condition's KL divergence from the plain run at the last prompt token."""
    return _KL.figure(with_dimensions(outputs).drop_sel(condition="plain"))


def pass_at_k(behaviour: xr.Dataset) -> go.Figure:
    """The chance that k samples hold a right answer, under each condition."""
    shares = pooled(_graded(behaviour, "pass_at_k"), "pass_at_k")
    ticks = style.ticks(shares["k"].values.tolist())
    lines = lines_of(shares.assign_coords(k=ticks["tickvals"]), "condition")
    figure = line_chart({"": lines}, "k", "pass@k", gap=0.05, title="Samples, k", **ticks)
    return figure.update_traces(mode="lines+markers").update_yaxes(tickformat="~%")


def _graded(result: xr.Dataset, variable: str) -> xr.Dataset:
    result = with_dimensions(result)
    if variable not in result or result[variable].isnull().all():
        raise SinklensError(
            f"This {result.attrs['analysis']} result has no {variable}. Accuracy and pass@k come "
            "from measure_behaviour, and log-probabilities from measure_outputs, on prompts with "
            "gold answers."
        )
    return result


def _findings(results: Results) -> list[str]:
    tellers = {"behaviour": _accuracy_finding, "outputs": _outputs_finding}
    return [tell(results[name]) for name, tell in tellers.items() if name in results]


def _accuracy_finding(behaviour: xr.Dataset) -> str:
    tokens = count(int(behaviour.attrs["max_new_tokens"]), "token")
    cut_off = without_and_with(_cut_off(behaviour)[["mean"]], of="generations")
    limit = f"The limit of {tokens} cut off {cut_off}."
    if not n_known(behaviour, "accuracy"):
        return f"No prompt has a gold answer, so the generations are not graded. {limit}"
    if "unreadable" in behaviour:
        unread = behaviour["unreadable"].mean("prompt").to_series()
        limit += (
            f" No answer could be read in {percent(unread['plain'])} and "
            f"{percent(unread['filled'])}, which count as wrong."
        )
    shares = without_and_with(estimate(behaviour, "accuracy")[["mean"]])
    return f"Accuracy is {shares}: {change_sentence(behaviour)} {limit}"


def _outputs_finding(outputs: xr.Dataset) -> str:
    kl = estimate(outputs, "kl")
    moved = (
        "The filler moves the next token's distribution by a KL divergence of "
        f"{quote(kl.sel(condition='filled'))} nats"
    )
    if not n_known(outputs, "answer_logprob"):
        return f"{moved}.{quote_others(kl, number)}"
    change = changes(outputs, "answer_logprob")
    return (
        f"{moved}. It changes the gold answer's log-probability by "
        f"{quote(change.sel(condition='filled'), signed)} nats.{quote_others(change, signed)}"
    )


def _blocks(results: Results, options: Options) -> list[Block]:
    blocks: list[Block] = []
    if (behaviour := results.get("behaviour")) is not None:
        blocks += draw(behaviour, _ACCURACY, _ACCURACY_CHANGE)
        if blocks and (n_samples := behaviour.sizes["sample"]) > 1:
            caption = (
                f"The chance that k of a prompt's {n_samples} samples hold a right answer, by the "
                "unbiased estimate. Bars are Wilson's 95% intervals over "
                f"{count(n_known(behaviour, 'accuracy'), 'prompt')}."
            )
            blocks.append(Chart("Pass at k", caption, pass_at_k(behaviour)))
        blocks.append(_table(behaviour))
        if n_known(behaviour, "accuracy"):
            blocks.append(changes_table(behaviour, "Changes in accuracy"))
    if (outputs := results.get("outputs")) is not None:
        blocks += draw(outputs, _LOGPROB) + draw(outputs.drop_sel(condition="plain"), _KL)
    return blocks


def _table(behaviour: xr.Dataset) -> Table:
    names = behaviour["condition"].values.tolist()
    cells = {"Condition": [condition_label(name) for name in names]}
    n_graded = n_known(behaviour, "accuracy")
    shares = {"Accuracy": pooled(behaviour, "accuracy")} if n_graded else {}
    shares["Cut off"] = _cut_off(behaviour)
    caption = (
        "Shares have Wilson's 95% intervals over prompts. 'Cut off' is the share of generations "
        f"that reached the limit of {count(int(behaviour.attrs['max_new_tokens']), 'token')}, "
        "perhaps before their answer."
    )
    if n_graded and "unreadable" in behaviour:
        shares["Unreadable"] = pooled(behaviour, "unreadable")
        caption += (
            " 'Unreadable' is the share with no answer to read, such as those cut off before an "
            "explicit one. They count as wrong."
        )
    for column, share in shares.items():
        cells[column] = [quote(share.sel(condition=name), percent) for name in names]
    rows = list(zip(*cells.values(), strict=True))
    return Table("Answers by condition", caption, list(cells), rows)


def _cut_off(behaviour: xr.Dataset) -> xr.Dataset:
    # From `finished`, which every stored run has.
    return share_interval((1 - behaviour["finished"]).mean("sample"))


BEHAVIOUR = Section("Behaviour", ("behaviour", "outputs"), _blocks, _findings)
