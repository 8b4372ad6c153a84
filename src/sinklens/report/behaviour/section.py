"""The report's section on answers: generated and graded, or read from the logits."""

import xarray as xr

from sinklens.report.behaviour import plots
from sinklens.report.blocks import Block, Chart, Options, Results, Section, Table
from sinklens.report.conditions import changes, conditions_of, quote_others
from sinklens.report.estimates import (
    condition_label,
    count,
    estimate,
    number,
    percent,
    points,
    quote,
    signed,
)
from sinklens.results.statistics import pooled, share_interval

_WILSON = "Bars are Wilson's 95% intervals over prompts."
_PAIRED = "Changes from the plain run are paired by prompt, with 95% intervals"


def _findings(results: Results) -> list[str]:
    tellers = {"behaviour": _accuracy_finding, "outputs": _outputs_finding}
    return [tell(results[name]) for name, tell in tellers.items() if name in results]


def _accuracy_finding(behaviour: xr.Dataset) -> str:
    cut_off = _cut_off(behaviour)["mean"].to_series()
    limit = (
        f"The limit of {count(int(behaviour.attrs['max_new_tokens']), 'token')} cut off "
        f"{percent(cut_off['plain'])} of generations without the filler and "
        f"{percent(cut_off['filled'])} with it."
    )
    if not (n_graded := _n_known(behaviour, "accuracy")):
        return f"No prompt has a gold answer, so the generations are not graded. {limit}"
    if "unreadable" in behaviour:
        unread = behaviour["unreadable"].mean("prompt").to_series()
        limit += (
            f" No answer could be read in {percent(unread['plain'])} and "
            f"{percent(unread['filled'])}, which count as wrong."
        )
    shares = behaviour["accuracy"].mean("prompt").to_series()
    change = changes(behaviour, "accuracy").sel(condition="filled")
    power = (
        f"a change of {_detectable(change)} points or more would show"
        if change["detectable"] < 1
        else "no change could be shown reliably"
    )
    return (
        f"Accuracy is {percent(shares['plain'])} without the filler and "
        f"{percent(shares['filled'])} with it: a change of {quote(change, points)} points, exact "
        f"p = {number(float(change['p_value']))}. "
        f"With {count(n_graded, 'graded prompt')}, {power}. {limit}"
    )


def _outputs_finding(outputs: xr.Dataset) -> str:
    kl = estimate(outputs, "kl")
    moved = (
        "The filler moves the next token's distribution by a KL divergence of "
        f"{quote(kl.sel(condition='filled'))} nats"
    )
    if not _n_known(outputs, "answer_logprob"):
        return f"{moved}.{quote_others(kl, number)}"
    change = changes(outputs, "answer_logprob")
    return (
        f"{moved}. It changes the gold answer's log-probability by "
        f"{quote(change.sel(condition='filled'), signed)} nats.{quote_others(change, signed)}"
    )


def _blocks(results: Results, options: Options) -> list[Block]:
    from_logits = _output_charts(results["outputs"]) if "outputs" in results else []
    if (behaviour := results.get("behaviour")) is None:
        return [*from_logits]
    graded = _accuracy_charts(behaviour) if _n_known(behaviour, "accuracy") else []
    return [*graded, _table(behaviour), *from_logits]


def _accuracy_charts(behaviour: xr.Dataset) -> list[Chart]:
    prompts = count(_n_known(behaviour, "accuracy"), "prompt")
    n_samples = behaviour.sizes["sample"]
    charts = [
        Chart(
            "Accuracy",
            f"The share of right answers on {prompts}, with {count(n_samples, 'generation')} of "
            f"each. {_WILSON} They can overlap even where the paired change is clear.",
            plots.accuracy(behaviour),
            half_width=True,
        ),
        Chart(
            "Change in accuracy",
            f"Above 0, the condition helps. {_PAIRED} (Bonett and Price's) over {prompts}.",
            plots.accuracy_change(behaviour),
            half_width=True,
        ),
    ]
    if n_samples > 1:
        caption = (
            f"The chance that k of a prompt's {n_samples} samples hold a right answer, by the "
            f"unbiased estimate, on {prompts}. {_WILSON}"
        )
        charts.append(Chart("Pass at k", caption, plots.pass_at_k(behaviour)))
    return charts


def _table(behaviour: xr.Dataset) -> Table:
    names = conditions_of(behaviour)
    cells = {"Condition": [condition_label(name) for name in names]}
    n_graded = _n_known(behaviour, "accuracy")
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
    if n_graded:
        change = changes(behaviour, "accuracy")
        paired = {
            "Change (points)": lambda cell: quote(cell, points),
            "Exact p": lambda cell: number(float(cell["p_value"])),
            "Could show (points)": _detectable,
        }
        for column, form in paired.items():
            cells[column] = [
                "-" if name == "plain" else form(change.sel(condition=name)) for name in names
            ]
        caption += (
            f" {_PAIRED} over {count(n_graded, 'prompt')}. Exact p is the two-sided sign test's, "
            "not corrected for the number of conditions. 'Could show' is the smallest true change "
            "that this many prompts would detect 4 times in 5."
        )
    rows = list(zip(*cells.values(), strict=True))
    return Table("Answers by condition", caption, list(cells), rows)


def _detectable(change: xr.Dataset) -> str:
    size = float(change["detectable"])
    return number(100 * size) if size < 1 else "too few prompts"


def _output_charts(outputs: xr.Dataset) -> list[Chart]:
    kl = Chart(
        "Change in the next token",
        "KL(plain || condition) of the next token's distribution at the end of the prompt: how far "
        "the output moves, for better or worse. Bars are 95% intervals over "
        f"{count(outputs.sizes['prompt'], 'prompt')}.",
        plots.output_kl(outputs),
        half_width=True,
    )
    if not (n_graded := _n_known(outputs, "answer_logprob")):
        return [kl]
    logprob = Chart(
        "Change in the gold answer's log-probability",
        "The answer is asked for at once, with no reasoning, so this moves even in a model that "
        f"solves nothing. Above 0, it is likelier. {_PAIRED} over {count(n_graded, 'prompt')}.",
        plots.answer_logprob_change(outputs),
        half_width=True,
    )
    return [logprob, kl]


def _n_known(result: xr.Dataset, variable: str) -> int:
    return int(result[variable].sel(condition="plain").count())


def _cut_off(behaviour: xr.Dataset) -> xr.Dataset:
    # From `finished`, which every stored run has.
    return share_interval((1 - behaviour["finished"]).mean("sample"))


BEHAVIOUR = Section("Behaviour", ("behaviour", "outputs"), _blocks, _findings)
