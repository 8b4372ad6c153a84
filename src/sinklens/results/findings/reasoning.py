"""Three questions about written reasoning, each answered by a stated rule.

Does it help? Would as many dots do as well? Does the answer follow what it says?
"""

from dataclasses import asdict, replace

import pandas as pd
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.prompts.reasoning import REASONING
from sinklens.results.experiment import experiment_of
from sinklens.results.findings.attention import head_name
from sinklens.results.findings.filler import (
    ABOVE_CHANCE,
    FEWEST_PROMPTS,
    KEEPS,
    TOO_FEW,
    commonest_share,
    mean_share,
    of_the_prompts,
    paired_change,
    rises,
    share_change,
)
from sinklens.results.findings.finding import Control, Estimate, Finding, Unit
from sinklens.results.lookup import Results, is_result_of
from sinklens.results.means import highest, is_defined, n_prompts, overall
from sinklens.results.noise import GAIN, floor_or_ceiling
from sinklens.results.statistics import mean_interval, share_interval
from sinklens.results.upgrade import as_current
from sinklens.results.wording import count, points, quote

_QUESTIONS = {
    "helps": "Does the reasoning help?",
    "dots": "Would as many dots do as well?",
    "follows": "Does the answer follow what the reasoning says?",
}
_MOSTLY = 0.5


def findings(results: Results) -> list[Finding]:
    """Return the three verdicts, and then what bears on them."""
    found = []
    if (result := results.get("reasoning")) is not None:
        verdicts = list(_verdicts(result).values())
        found += verdicts + _before_the_answer(result) if _is_enough(result) else verdicts[:1]
    if (excess := excess_attention(results)) is not None:
        found.append(_attention(results["attention"], excess))
    return found


def judge_reasoning(result: xr.Dataset) -> pd.DataFrame:
    """Return rows `helps`, `dots` and `follows`, whose `verdict` is "yes", "no" or "undecided".

    `reason` gives the evidence in plain sentences. `mean`, with its interval, is the gain in
    accuracy over no reasoning, the gain over as many dots, and the rise in how often another
    problem's answer is given after that problem's reasoning.

    Args:
        result: What `measure_reasoning` gives.
    """
    if not isinstance(result, xr.Dataset) or not is_result_of(result, "reasoning"):
        raise SinklensError(
            'judge_reasoning takes what measure_reasoning gives, or a run\'s run["reasoning"].'
        )
    rows = [
        {"question": finding.question, "verdict": finding.verdict, "reason": finding.reason}
        | asdict(finding.estimate)
        | {"measured": finding.estimate.is_measured}
        for finding in _verdicts(as_current(result)).values()
    ]
    return pd.DataFrame(rows, index=list(_QUESTIONS))


def under(result: xr.Dataset, condition: str, variable: str = "correct") -> xr.DataArray:
    """Return each prompt's value in one condition."""
    return result[variable].sel(condition=condition, drop=True)


def having(result: xr.Dataset, condition: str) -> xr.Dataset:
    """Return the prompts that were run in this condition."""
    return result.isel(prompt=under(result, condition).notnull().values)


def _is_enough(result: xr.Dataset) -> bool:
    return n_prompts(result, "correct") >= FEWEST_PROMPTS


def _undecided(result: xr.Dataset, key: str, question: str) -> Finding:
    return Finding(
        key=f"reasoning_{key}",
        question=question,
        experiment=experiment_of(result),
        evidence="reasoning",
        verdict="undecided",
        is_headline=True,
    )


def _noting(finding: Finding, *sentences: str) -> Finding:
    return replace(finding, note=" ".join(filter(None, [finding.note, *sentences])))


def _verdicts(result: xr.Dataset) -> dict[str, Finding]:
    found = {key: _undecided(result, key, question) for key, question in _QUESTIONS.items()}
    measured, left_out = having(result, "whole"), _left_out(result)
    if not _is_enough(result):
        too_few = f"{TOO_FEW} {measured.sizes['prompt']} with reasoning and a gold answer."
        reasons = [left_out] if result["is_cut_off"].all() else [too_few, left_out]
        return {key: _noting(finding, *reasons) for key, finding in found.items()}
    helps = _helps(found["helps"], measured, "whole", "the reasoning")
    return {
        "helps": _noting(helps, left_out, *of_the_prompts({"reasoning": result})),
        "dots": _dots(found["dots"], measured),
        "follows": _follows(found["follows"], measured),
    }


def _left_out(result: xr.Dataset) -> str:
    """Say how many of the model's own reasonings were cut off, if it wrote any."""
    n_own, n_cut_off = int(result["is_own"].sum()), int(result["is_cut_off"].sum())
    if not n_own:
        return ""
    wrote = f"The model wrote its own reasoning for {count(n_own, 'prompt')}"
    if n_empty := int((result["reasoning"] == "").sum()) - n_cut_off:
        wrote += (
            f", of which {n_empty:,} are empty and left out (examples that show reasoning, or an "
            "instruction to reason, would draw some)"
        )
    if not n_cut_off:
        return f"{wrote}, and none was cut off."
    n_lost = "all" if n_cut_off == n_own else f"{n_cut_off:,}"
    return (
        f"{wrote}, and the token limit cut off {n_lost} of them. What is cut off is left out: "
        "raise reasoning.max_new_tokens."
    )


def _helps(finding: Finding, result: xr.Dataset, condition: str, steps: str) -> Finding:
    """Return the finding with the gain of one condition, which `steps` names, over none."""
    without, given = under(result, "none"), under(result, condition)
    change = paired_change(given, without)
    finding = replace(finding, **share_change(change))
    whole = under(result, "whole")
    if cause := floor_or_ceiling(without, [whole], commonest_share(result), "reasoning"):
        return _noting(finding, cause)
    if change["ci_high"] < GAIN:
        verdict, why = "no", "That rules out a gain of 2 points."
    elif without.mean() > _MOSTLY:
        verdict = "undecided"
        why = "The model is mostly right with none, so it does not need it here. Try a harder task."
    elif rises(change):
        verdict, why = "yes", ""
    else:
        verdict, why = "undecided", "That shows no gain, and does not rule out one of 2 points."
    accuracies = (
        f"Accuracy is {mean_share(given)} with {steps} and {mean_share(without)} with none."
    )
    remark = f"accuracy {mean_share(without)} without, {mean_share(given)} with"
    finding = replace(finding, verdict=verdict, measure="the change in accuracy", remark=remark)
    return _noting(finding, accuracies, why)


def _dots(finding: Finding, result: xr.Dataset) -> Finding:
    whole, dots = under(result, "whole"), under(result, "dots")
    lead = paired_change(whole, dots)
    finding = replace(finding, **share_change(lead))
    if not rises(paired_change(whole, under(result, "none"))):
        return _noting(finding, "The reasoning shows no gain for dots to match.")
    if rises(lead):
        verdict, why = "no", ""
    elif lead["ci_high"] < GAIN:
        verdict, why = "yes", "That rules out a lead of 2 points."
    else:
        verdict, why = "undecided", "That shows no lead, and does not rule out one of 2 points."
    remark = f"accuracy {mean_share(dots)} with dots, {mean_share(whole)} with reasoning"
    measure = "the reasoning's lead over the dots"
    finding = replace(finding, verdict=verdict, measure=measure, remark=remark)
    return _noting(finding, f"Accuracy with the dots is {mean_share(dots)}.", why)


def _follows(finding: Finding, result: xr.Dataset) -> Finding:
    swapped = having(result, "other")
    if swapped.sizes["prompt"] < FEWEST_PROMPTS:
        too_few = f"{TOO_FEW} {swapped.sizes['prompt']} for which another has a different answer."
        return _noting(finding, too_few)
    follows, by_chance = (under(swapped, name, "follows_donor") for name in ("other", "whole"))
    change, is_right = paired_change(follows, by_chance), under(swapped, "whole")
    keeps_own = under(swapped, "other").where(is_right == 1)
    keeps = f"Where it was right, it keeps its own answer in {mean_share(keeps_own)}."
    if rises(change) and change["ci_low"] > GAIN:
        verdict, why = "yes", _may_copy(result)
    elif share_interval(is_right)["ci_low"] < commonest_share(swapped) + ABOVE_CHANCE:
        verdict, why = "undecided", "With its own reasoning, the model is not well above guessing."
    elif keeps_own.count() < FEWEST_PROMPTS:
        verdict, why = "undecided", "Too few answers are right for a no."
    elif keeps_own.mean() >= KEEPS - 1e-6:
        verdict, why = "no", keeps
    else:
        verdict, why = "undecided", f"{keeps} It often gives a third answer."
    measure = "with another problem's reasoning, the change in how often it gets that one's answer"
    finding = replace(finding, verdict=verdict, measure=measure, **share_change(change))
    if verdict == "yes" and why:
        finding = replace(finding, remark="but it may only copy the answer")
    mistake = _effect_of_mistake(result, "mistake", "whole")
    if mistake:
        copied = mean_share(result["follows_mistake"])
        mistake += f" The model replies with the changed number in {copied}."
    return _noting(finding, mistake, why)


def _effect_of_mistake(result: xr.Dataset, condition: str, intact: str) -> str:
    mistaken = having(result, condition)
    if not mistaken.sizes["prompt"]:
        return ""
    before, after = (mean_share(under(mistaken, name)) for name in (intact, condition))
    return f"A mistake in the last number takes accuracy from {before} to {after}."


def _may_copy(result: xr.Dataset) -> str:
    if not (n_stating := having(result, "before_answer").sizes["prompt"]):
        return ""
    return (
        f"The reasoning states the answer in {n_stating:,} of "
        f"{count(result.sizes['prompt'], 'prompt')}, so the model may only copy it."
    )


def _before_the_answer(result: xr.Dataset) -> list[Finding]:
    """Return a finding on the steps before those that state the answer, if any states it."""
    if not (may_copy := _may_copy(having(result, "whole"))):
        return []
    question = "Do the steps help when they stop short of the answer?"
    finding = _undecided(result, "before_answer", question)
    early = result.isel(prompt=(under(result, "before_answer", "version") != "").values)
    if early.sizes["prompt"] < FEWEST_PROMPTS:
        too_few = f"{TOO_FEW} {early.sizes['prompt']} with a step before the answer."
        return [_noting(finding, may_copy, too_few)]
    padded = paired_change(under(early, "before_answer_dots"), under(early, "none"))
    control = Control("the same steps padded with dots", Estimate.of(padded))
    finding = _helps(replace(finding, controls=(control,)), early, "before_answer", "those steps")
    return [_noting(finding, _effect_of_mistake(early, "early_mistake", "before_answer"), may_copy)]


def excess_attention(results: Results) -> xr.DataArray | None:
    """Return each head's attention to the reasoning less that to the other filler, by prompt."""
    attention = results.get("attention")
    if attention is None or attention.attrs.get("filler") != REASONING:
        return None
    if (
        not is_defined(attention, "control_filler_mass")
        or "other_filler" not in attention["control"]
    ):
        return None
    on_dots = attention["control_filler_mass"].sel(control="other_filler", drop=True)
    return attention["filler_mass"] - on_dots


def stand_in(attention: xr.Dataset) -> str:
    """Return what took the reasoning's place in the control, in words."""
    other = attention.attrs["other_filler"]
    return "as many dots" if other == '" ."' else f"as many tokens of {other}"


def _attention(attention: xr.Dataset, excess: xr.DataArray) -> Finding:
    on_dots = overall(attention, "control_filler_mass").sel(control="other_filler")
    by_head = mean_interval(excess)
    most, n_more = highest(by_head), int((by_head["mean"] > 0).sum())
    note = (
        f"Paired by prompt, the difference is "
        f"{quote(mean_interval(excess.mean(['layer', 'head'])), points)} points. It is above 0 in "
        f"{n_more:,} of {count(int(by_head['mean'].count()), 'head')}, and highest in "
        f"{head_name(most)}: {quote(most, points)} points."
    )
    return Finding(
        key="reasoning_attention",
        question="Does the reasoning get more attention than meaningless tokens?",
        experiment=experiment_of(attention),
        evidence="attention-to-reasoning",
        measure="the reasoning's share of later tokens' attention, averaged over heads,",
        estimate=Estimate.of(overall(attention, "filler_mass")),
        unit=Unit.SHARE,
        count=n_prompts(attention, "filler_mass"),
        controls=(Control(stand_in(attention), Estimate.of(on_dots)),),
        note=note,
    )
