"""What the filler does to generated answers, to the next token, to multiple choice, and by dose."""

from dataclasses import replace
from typing import Any

import xarray as xr

from sinklens.results.experiment import PLACES_IN_WORDS, experiment_at, experiment_of
from sinklens.results.findings.finding import Control, Estimate, Finding, Unit, is_built_in
from sinklens.results.lookup import Results, results_of
from sinklens.results.means import changes, estimate, is_defined
from sinklens.results.noise import (
    compare_accuracy,
    floor_or_ceiling,
    has_noise_floor,
    one_letter_warning,
)
from sinklens.results.paired import LEVEL
from sinklens.results.statistics import share_interval
from sinklens.results.wording import (
    condition_label,
    count,
    is_clear,
    number,
    p_value,
    percent,
    without_and_with,
)

# The first of these that a sweep has is its headline.
_SWEPT = {
    "accuracy_change": ("accuracy", "the change", Unit.SHARE_CHANGE),
    "correct_change": ("multiple-choice accuracy", "the change", Unit.SHARE_CHANGE),
    "answer_logprob_change": ("the gold answer's log-probability", "the change", Unit.NATS_CHANGE),
    "kl": ("the next token", "the KL divergence", Unit.NATS),
}


def findings(results: Results) -> list[Finding]:
    """Return the findings of the behaviour, outputs, choices and sweep results."""
    readers = {"behaviour": _behaviour, "outputs": _outputs, "choices": _choices}
    found = []
    for analysis, read in readers.items():
        for result in results_of(results, analysis):
            found += read(result)
    for sweep in results_of(results, "sweep"):
        questions = [result.attrs.get("question") for result in results.values()]
        found += _sweep(sweep, is_only_answer=questions.count(sweep.attrs["question"]) == 1)
    return found


def of_the_filler(result: xr.Dataset, means: xr.Dataset, **fields: Any) -> Finding:
    """Return the filled run's finding, with the other built-in conditions of `means` as controls.

    Prose comes first, since it differs from the filler in nothing but its meaning.
    """
    filled = means.sel(condition="filled")
    others = [name for name in means["condition"].values.tolist() if name != "filled"]
    controls = tuple(
        Control(
            "the plain run" if name == "plain" else condition_label(name),
            Estimate.of(means.sel(condition=name)),
        )
        for name in sorted(others, key=lambda name: name != "prose")
        if is_built_in(name)
    )
    return Finding(
        experiment=experiment_of(result),
        estimate=Estimate.of(filled),
        count=int(filled["n_prompts"]),
        controls=controls,
        **fields,
    )


def guessing(choices: xr.Dataset) -> float:
    """Return the accuracy of a letter that is picked at random."""
    return float((1 / choices["choice_logprob"].count("choice")).mean())


def cut_off(behaviour: xr.Dataset) -> xr.Dataset:
    """Return the share of generations that reached the token limit, under each condition."""
    return share_interval((1 - behaviour["finished"]).mean("sample"))


def _judged(change: xr.Dataset) -> tuple[str, str]:
    """Return the verdict on whether a paired change is a rise, and a sentence with its test."""
    test = f"(sign test, {p_value(float(change['p_value']))})"
    if is_clear(change) and change["mean"] > 0:
        return "yes", f"That is a clear rise {test}."
    if is_clear(change):
        return "no", f"That is a clear fall {test}."
    if change["ci_low"] > 0 or change["ci_high"] < 0:
        doubt = ": the interval leaves out 0, but too few prompts move the same way"
    elif change["p_value"] < LEVEL:
        doubt = ": most prompts move one way, but the interval does not leave out 0"
    else:
        doubt = ""
    return "undecided", f"That is no clear change {test}{doubt}."


def _accuracy(
    result: xr.Dataset, variable: str, *, key: str, name: str, evidence: str, chance: float = 0.0
) -> list[Finding]:
    """Return the change in accuracy, and then how many answers flip beside the noise floor."""
    change = changes(result, variable)
    verdict, test = _judged(change.sel(condition="filled"))
    shares = without_and_with(estimate(result, variable)[["mean"]])
    by_chance = f", where guessing gets {percent(chance)}" if chance else ""
    note = f"{test} Accuracy is {shares}{by_chance}."
    plain, filled = (result[variable].sel(condition=run, drop=True) for run in ("plain", "filled"))
    if cause := floor_or_ceiling(plain, [filled], chance):
        verdict, note = "undecided", f"{note} {cause}"
    raised = of_the_filler(
        result,
        change,
        key=f"{key}_change",
        question=f"Does the filler raise {name}?",
        evidence=evidence,
        verdict=verdict,
        measure="the change in accuracy",
        unit=Unit.SHARE_CHANGE,
        note=note + one_letter_warning(result),
        remark=one_letter_warning(result).strip() or f"accuracy {shares}",
        is_headline=True,
    )
    # The table of changes has the other controls.
    return [replace(raised, controls=raised.controls[:1]), _flips(result, key, evidence)]


def _flips(result: xr.Dataset, key: str, evidence: str) -> Finding:
    change = compare_accuracy(result).set_index("condition").loc["filled"]
    power = "no change in accuracy could be shown reliably"
    if change.detectable < 1:
        power = f"a change in accuracy of {number(100 * change.detectable)} points would show"
    note = f"With this many, {power}; a gain of 2 points would need {change.prompts_needed:,.0f}."
    controls: tuple[Control, ...] = ()
    if has_noise_floor(change):
        controls = (Control(f"noise (between {change.noise})", Estimate(change.noise_flips)),)
    elif change.noise:
        note += " Too few answers flip by chance to give a noise floor."
    return Finding(
        key=f"{key}_flips",
        question="How many answers does the filler flip?",
        experiment=experiment_of(result),
        evidence=evidence,
        measure="the share that turn right or wrong",
        estimate=Estimate(change.flips),
        unit=Unit.SHARE,
        count=int(change.n_prompts),
        controls=controls,
        note=note,
    )


def _behaviour(behaviour: xr.Dataset) -> list[Finding]:
    both = behaviour.sel(condition=["plain", "filled"])
    limit = f"limit of {count(int(behaviour.attrs['max_new_tokens']), 'token')}"
    unfinished = of_the_filler(
        behaviour,
        cut_off(both),
        key="cut_off",
        question="Do the generations finish?",
        evidence="behaviour",
        measure=f"with the filler, the share cut off by the {limit}",
        unit=Unit.SHARE,
    )
    if not is_defined(behaviour, "accuracy"):
        note = "No prompt has a gold answer, so the generations are not graded."
        return [replace(unfinished, note=note)]
    if "unreadable" in behaviour:
        unread = without_and_with(estimate(both, "unreadable")[["mean"]], of="generations")
        note = f"No answer could be read in {unread}. Those count as wrong."
        unfinished = replace(unfinished, note=note)

    raised, flips = _accuracy(
        behaviour, "accuracy", key="accuracy", name="accuracy", evidence="behaviour"
    )
    if (share := 1 - float(both["finished"].mean())) > 0.5:
        which = "every generation" if share == 1 else f"{percent(share)} of the generations"
        if both["accuracy"].max() > 0:
            note = f"{raised.note} But the {limit} cut off {which}."
        else:
            note = f"The {limit} cut off {which}, so accuracy tells nothing here."
            raised = replace(raised, estimate=Estimate(), controls=())
        raised = replace(raised, verdict="undecided", note=note)
    return [raised, flips, unfinished]


def _outputs(outputs: xr.Dataset) -> list[Finding]:
    has_answers = is_defined(outputs, "answer_logprob")
    moved = of_the_filler(
        outputs,
        estimate(outputs, "kl").drop_sel(condition="plain"),
        key="kl",
        question="How far does the filler move the output?",
        evidence="behaviour",
        measure="the next token's KL divergence from the plain run",
        unit=Unit.NATS,
        is_headline=not has_answers,
    )
    if not has_answers:
        return [moved] if is_defined(outputs, "kl") else []
    change = changes(outputs, "answer_logprob")
    verdict, test = _judged(change.sel(condition="filled"))
    likelier = of_the_filler(
        outputs,
        change,
        key="answer_logprob_change",
        question="Does the filler make the gold answer likelier?",
        evidence="behaviour",
        verdict=verdict,
        measure="the change in its log-probability",
        unit=Unit.NATS_CHANGE,
        note=test,
        is_headline=True,
    )
    gains = change["mean"].to_series()
    if verdict == "yes" and gains.get("prose", 0) >= gains["filled"]:
        likelier = replace(likelier, remark="so prose does as well")
    return [likelier, moved]


def _choices(choices: xr.Dataset) -> list[Finding]:
    both = choices.sel(condition=["plain", "filled"])
    plain, filled = (
        f"{shares.idxmax().item()} ({percent(float(shares.max()))})"
        for shares in estimate(both, "predicted")["mean"].transpose("condition", ...)
    )
    letters = of_the_filler(
        choices,
        estimate(both, "choice_mass"),
        key="choice_mass",
        question="Does the model answer with a letter?",
        evidence="multiple-choice",
        measure="with the filler, the letters' total probability",
        unit=Unit.SHARE,
        note=f"The commonest prediction is {plain} without the filler and {filled} with it.",
    )
    if not is_defined(choices, "correct"):
        return [letters]
    accuracy = _accuracy(
        choices,
        "correct",
        key="choice_accuracy",
        name="multiple-choice accuracy",
        evidence="multiple-choice",
        chance=guessing(choices),
    )
    return [*accuracy, letters]


def _sweep(sweep: xr.Dataset, is_only_answer: bool) -> list[Finding]:
    """Return what the longest filler does in each place, beside the shortest."""
    lengths = sorted(length for length in sweep["length"].values.tolist() if length)
    if not lengths:
        return []
    revision = ""
    if "revision" in sweep.dims:
        sweep = sweep.isel(revision=-1)
        revision = f"The revision is {sweep['revision'].item()}."
    from_shortest = f"{lengths[0]:,} to " if len(lengths) > 1 else ""
    # The first filler, not the strongest: picking by the result would flatter it.
    sweep = sweep.isel(filler=0)
    filler = f"{count(lengths[-1], 'token')} of {sweep['filler'].item()}"
    variables = [name for name in _SWEPT if is_defined(sweep, name)]
    found = []
    for place in sweep["place"].values.tolist():
        series, where = sweep.sel(place=place), PLACES_IN_WORDS[place]
        experiment = replace(experiment_at(sweep, place), filler=from_shortest + filler)
        for variable in variables:
            subject, measure, unit = _SWEPT[variable]
            means = estimate(series, variable)
            longest, shortest = means.sel(length=lengths[-1]), means.sel(length=lengths[0])
            control = Control(count(lengths[0], "token"), Estimate.of(shortest))
            warning = one_letter_warning(series) if variable == "correct_change" else ""
            found.append(
                Finding(
                    key=f"sweep_{variable}_{place}",
                    question=f"What does a longer filler {where} do to {subject}?",
                    experiment=experiment,
                    evidence="sweep",
                    measure=f"with {filler}, {measure}",
                    estimate=Estimate.of(longest),
                    unit=unit,
                    count=int(longest["n_prompts"]),
                    controls=(control,) if len(lengths) > 1 else (),
                    note=f"{revision}{warning}".strip(),
                    remark=warning.strip(),
                    is_headline=is_only_answer and variable == variables[0],
                )
            )
    return found
