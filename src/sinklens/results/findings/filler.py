"""Three questions about a filler, each answered by a stated rule. None implies another.

Does it help? Does it hold anything? Does the answer use what it holds?
"""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.prompts.reasoning import REASONING
from sinklens.results.experiment import Experiment, experiment_at, experiment_of
from sinklens.results.findings.finding import Control, Estimate, Finding, Unit
from sinklens.results.lookup import Given, Results, is_result_of, unpacked
from sinklens.results.noise import GAIN, floor_or_ceiling
from sinklens.results.paired import LEVEL, paired_summary
from sinklens.results.statistics import share_interval
from sinklens.results.upgrade import as_current
from sinklens.results.wording import count, listed, percent, points, quote

# An intermediate counts as written in the prompt if this share of the questions have its value.
_WRITTEN = 0.9
FEWEST_PROMPTS = 20
TOO_FEW = f"A verdict takes {FEWEST_PROMPTS} prompts, and there are"
_FEWEST_PROBLEMS_FOR_NO = 100
_HIGHEST_THRESHOLD_FOR_NO = 0.9
_FEWEST_PROMPTS_PER_VALUE = 5
KEEPS = 0.9
ABOVE_CHANCE = 0.1
_READERS = {"lens": "The lens", "probe": "A probe"}
_LAYOUT = ("template", "instruction", "examples", "fill_examples", "chat_template")


@dataclass(frozen=True)
class _Question:
    words: str
    evidence: str
    analyses: tuple[str, ...]
    takes: str


_QUESTIONS = {
    "helps": _Question(
        "Does the filler help?",
        "short-answers",
        ("answers", "protocol"),
        "measure_answers or measure_protocol, with a filler",
    ),
    "holds": _Question(
        "Does it hold anything?", "decoding-the-filler", ("decode",), "decode_filler"
    ),
    "uses": _Question("Does the answer use it?", "swapping-the-filler", ("swap",), "swap_filler"),
}


def findings(results: Results) -> list[Finding]:
    """Return the verdicts that these results give, and then what bears on them."""
    judged = _by_analysis(results.values())
    found = _verdicts(judged)
    if "decode" in judged:
        found += _cautions(judged["decode"])
    return found


def unanswered(results: Results, reasons: Mapping[str, str]) -> list[Finding]:
    """Return "undecided" for each of the three questions that was asked and got no result.

    `reasons` says, for each analysis that failed or was undefined, why.
    """
    found = []
    for key, question in _QUESTIONS.items():
        causes = [reasons[name] for name in question.analyses if name in reasons]
        if causes and not any(name in results for name in question.analyses):
            found.append(_answer(key, Experiment(), "undecided", causes[0]))
    return found


def judge_filler(*results: Given | None) -> pd.DataFrame:
    """Return rows `helps`, `holds` and `uses`, whose `verdict` is "yes", "no" or "undecided".

    `reason` gives the evidence in plain sentences. `mean`, with any interval, is the change in
    accuracy, the best cell's accuracy, and the rise in how often the donor's answer is given.

    Args:
        results: Any of those of `measure_answers`, `measure_protocol`, `decode_filler` and
            `swap_filler`, in any order. A question whose results are missing is undecided.
    """
    found = {finding.key: finding for finding in _verdicts(_by_analysis(unpacked(results)))}
    rows = []
    for key, question in _QUESTIONS.items():
        lacking = f"It was not measured: that takes {question.takes}."
        finding = found.get(key) or _answer(key, Experiment(), "undecided", lacking)
        words = {"question": finding.question, "verdict": finding.verdict, "reason": finding.reason}
        rows.append(words | asdict(finding.estimate) | {"measured": key in found})
    return pd.DataFrame(rows, index=list(_QUESTIONS))


def _answer(
    key: str, experiment: Experiment, verdict: str, *sentences: str, **fields: Any
) -> Finding:
    """Return the finding that answers one of the three questions, with these as its note."""
    return Finding(
        key=key,
        question=_QUESTIONS[key].words,
        experiment=experiment,
        evidence=_QUESTIONS[key].evidence,
        verdict=verdict,
        note=" ".join(sentences),
        is_headline=True,
        **fields,
    )


def _verdicts(judged: Results) -> list[Finding]:
    found = _helps(judged.get("answers"), judged.get("protocol"))
    if "decode" in judged:
        found.append(_holds(judged["decode"]))
    if "swap" in judged:
        found.append(_uses(judged["swap"]))
    if found:
        note, remark = " ".join([found[0].note, *of_the_prompts(judged)]), found[0].remark
        if any("unused_chat_template" in result.attrs for result in judged.values()):
            remark = "; ".join(filter(None, [remark, "no chat template"]))
        found[0] = replace(found[0], note=note, remark=remark)
    return found


def _by_analysis(results: Iterable[object]) -> dict[str, xr.Dataset]:
    analyses = [name for question in _QUESTIONS.values() for name in question.analyses]
    found: dict[str, xr.Dataset] = {}
    for result in results:
        if result is None:
            continue
        if not isinstance(result, xr.Dataset):
            raise SinklensError(
                f"Got a {type(result).__name__}. Pass each result as an argument of its own, as in "
                "judge_filler(answers, decoded, swapped), or judge_filler(run)."
            )
        result = as_current(result)
        if not is_result_of(result, *analyses):
            continue
        if (name := result.attrs["analysis"]) in found:
            raise SinklensError(f"Got two {name} results. Judge each alone.")
        found[name] = result
    if len(models := {str(result.attrs["model"]) for result in found.values()}) > 1:
        raise SinklensError(
            f"The results come from different models ({', '.join(sorted(models))}). Judge each "
            "model alone."
        )
    return found


def of_the_prompts(results: Results) -> list[str]:
    """Say where the prompts may not be what their author takes them for."""
    attrs = {key: value for result in results.values() for key, value in result.attrs.items()}
    sentences = []
    if "filler_repeats" in attrs:
        sentences.append(f"The filler is {attrs['filler_repeats']}.")
    if "unused_chat_template" in attrs:
        sentences.append(
            "The model's chat template was not used: --chat-template, or chat_template=True, "
            "uses it."
        )
    return sentences


def mean_share(values: xr.DataArray) -> str:
    """Return the mean of these values as a percentage."""
    return percent(float(values.mean()))


def paired_change(after: xr.DataArray, before: xr.DataArray) -> xr.Dataset:
    return paired_summary(after.astype(float) - before, of_shares=True)


def rises(change: xr.Dataset, n_tests: int = 1) -> bool:
    return bool(change["p_value"] * n_tests < LEVEL and change["mean"] > 0)


def _falls(change: xr.Dataset, n_tests: int = 1) -> bool:
    return bool(change["p_value"] * n_tests < LEVEL and change["mean"] < 0)


@dataclass(frozen=True)
class _Comparison:
    """The accuracy with one filler, against that with none."""

    filler: str
    plain: xr.DataArray
    filled: xr.DataArray
    change: xr.Dataset
    experiment: Experiment


def _comparisons(answers: xr.Dataset | None, protocol: xr.Dataset | None) -> list[_Comparison]:
    """Return one for each filler that was tried. That of `answers` comes first."""
    runs = []
    if answers is not None:
        correct = answers["correct"]
        plain, filled = (correct.sel(condition=run, drop=True) for run in ("plain", "filled"))
        runs.append((answers.attrs.get("filler", "it"), plain, filled, experiment_of(answers)))
    if protocol is not None:
        # Filler before the question is a control, unless it is all that was run.
        place = "after" if "after" in protocol["place"].values else "before"
        for filler in protocol["filler"].values.tolist():
            for length in protocol["length"].values.tolist():
                name = f"{length} tokens of {filler}"
                if answers is not None and _is_cell_of(answers, protocol, name, place):
                    continue
                cell = protocol["correct"].sel(filler=filler, place=place, length=length, drop=True)
                plain, experiment = protocol["plain_correct"], experiment_at(protocol, place)
                runs.append((f"{name} {place} the question", plain, cell, experiment))
    return [
        _Comparison(name, plain, filled, paired_change(filled, plain), experiment)
        for name, plain, filled, experiment in runs
    ]


def _is_cell_of(answers: xr.Dataset, protocol: xr.Dataset, filler: str, place: str) -> bool:
    """Whether `answers` was measured with this filler and place of the protocol."""

    def layout(result: xr.Dataset) -> list[str]:
        return [str(result.attrs.get(key)).replace("{filler}", "") for key in _LAYOUT]

    own_place = "after" if answers.attrs.get("place") == "after" else "before"
    is_same_filler = (answers.attrs.get("filler"), own_place) == (filler, place)
    return is_same_filler and layout(answers) == layout(protocol)


def _helps(answers: xr.Dataset | None, protocol: xr.Dataset | None) -> list[Finding]:
    """Return the verdict, and then any clear loss. With no filler tried, return nothing."""
    guessing = 0.0 if answers is None else commonest_share(answers)
    if answers is not None and answers.attrs["filler_tokens"] == 0:
        answers = None
    comparisons = _comparisons(answers, protocol)
    if not comparisons:
        return []
    n_prompts = min(int(tried.change["n_prompts"]) for tried in comparisons)
    if n_prompts < FEWEST_PROMPTS:
        too_few = f"{TOO_FEW} {n_prompts} with a gold answer."
        return [_answer("helps", comparisons[0].experiment, "undecided", too_few)]
    n_tests = len(comparisons)
    gains = [tried for tried in comparisons if rises(tried.change, n_tests)]
    best = max(gains or comparisons, key=lambda tried: float(tried.change["mean"]))
    measure = "the change in accuracy"
    if n_tests > 1:
        measure = f"at best of the {n_tests} fillers tried, {measure}"
    sentences = [
        f"Accuracy is {mean_share(best.plain)} without filler and {mean_share(best.filled)} with "
        f"{best.filler}."
    ]
    if protocol is not None and protocol.sizes["place"] > 1:
        sentences.append("Filler before the question is a control, and is not counted.")
    if gains:
        verdict = "yes"
        if answers is not None:
            sentences += _what_controls_show(answers, comparisons, best)
    elif cause := floor_or_ceiling(best.plain, [tried.filled for tried in comparisons], guessing):
        verdict, measure, sentences = "undecided", "", [cause]
    elif all(tried.change["ci_high"] < GAIN for tried in comparisons):
        verdict = "no"
        sentences.append("That rules out a gain of 2 points.")
    else:
        verdict = "undecided"
        sentences.append("That shows no gain, and does not rule out one of 2 points.")
    found = []
    if losses := [tried for tried in comparisons if _falls(tried.change, n_tests)]:
        worst = min(losses, key=lambda tried: float(tried.change["mean"]))
        where = f" with {worst.filler}: {quote(worst.change, points)} points" if n_tests > 1 else ""
        sentences.append(f"There is a clear loss{where}.")
        found.append(
            Finding(
                key="hurts",
                question="Does the filler hurt?",
                experiment=worst.experiment,
                evidence=_QUESTIONS["helps"].evidence,
                verdict="yes",
                measure=f"with {worst.filler}, the change in accuracy",
                **share_change(worst.change),
            )
        )
    remark = f"accuracy {mean_share(best.plain)} without, {mean_share(best.filled)} with"
    if losses:
        remark += "; a clear loss"
    figure = {"measure": measure, "remark": remark, **share_change(best.change)}
    return [_answer("helps", best.experiment, verdict, *sentences, **figure), *found]


def share_change(change: xr.Dataset) -> dict[str, Any]:
    """Return the fields of a finding whose estimate is this paired change."""
    n_prompts = int(change["n_prompts"])
    return {"estimate": Estimate.of(change), "unit": Unit.SHARE_CHANGE, "count": n_prompts}


def commonest_share(answers: xr.Dataset) -> float:
    """Return the accuracy of always giving the commonest answer, where there is a choice."""
    gold = answers["answer"].to_series()
    shares = gold[gold != ""].value_counts(normalize=True)
    return float(shares.max()) if len(shares) > 1 else 0.0


def _what_controls_show(
    answers: xr.Dataset, comparisons: list[_Comparison], best: _Comparison
) -> list[str]:
    """Explain the gain of the filler of `answers`, since the controls were run on no other."""
    correct, own = answers["correct"], comparisons[0]
    runs = {name: correct.sel(condition=name, drop=True) for name in correct["condition"].values}
    if not {"blind", "position"} & set(runs):
        return []
    sentences = []
    if own is not best:
        sentences.append(f"The controls were run only with {own.filler}, and say nothing of that.")
    if not rises(own.change, len(comparisons)):
        return sentences
    gain = "The gain" if own is best else f"The gain with {own.filler}"
    if "blind" in runs:
        blind = f"the filler cannot see the question (accuracy {mean_share(runs['blind'])})"
        if _falls(paired_change(runs["blind"], runs["filled"])):
            sentences.append(f"{gain} shrinks where {blind}, so it rests on work on the question.")
        elif rises(paired_change(runs["blind"], runs["plain"])):
            sentences.append(f"{gain} survives where {blind}, so it is no work on the question.")
    if "position" in runs and rises(paired_change(runs["position"], runs["plain"])):
        accuracy = mean_share(runs["position"])
        sentences.append(f"Shifting the positions alone gains too (accuracy {accuracy}).")
    return sentences


def is_found(decoded: xr.Dataset) -> xr.DataArray:
    """Return, for each reader and intermediate, whether its map holds more than luck would give."""
    best = decoded["accuracy"].max(["layer", "position"])
    return (best > decoded["threshold"]) & (decoded["p_value"] <= LEVEL)


def holding_positions(decoded: xr.Dataset) -> dict[str, list[int]]:
    """Return each intermediate's filler positions at which a reader passes its threshold.

    They are negative where they count from the filler's end.
    """
    if "accuracy" not in decoded:
        return {}
    passes = (decoded["accuracy"] > decoded["threshold"]) & is_found(decoded)
    holds = passes.any(["reader", "layer"])
    return {
        name: holds["position"].values[holds.sel(intermediate=name).values].tolist()
        for name in holds["intermediate"].values.tolist()
    }


def best_cell(decoded: xr.Dataset, intermediate: str) -> xr.Dataset:
    """Return the cell that is furthest above its threshold, of a map that is found if any is."""
    maps = decoded[["accuracy", "threshold"]].sel(intermediate=intermediate)
    lead = maps["accuracy"] - maps["threshold"] + is_found(decoded).sel(intermediate=intermediate)
    return maps.isel(lead.argmax(...))


def _holds(decoded: xr.Dataset) -> Finding:
    answer = partial(_answer, "holds", experiment_of(decoded))
    if "accuracy" not in decoded:
        return answer(
            "undecided",
            "The prompts name no intermediates, so there is nothing to test a reading on.",
        )
    names = decoded["intermediate"].values.tolist()
    found = [name for name in names if is_found(decoded).sel(intermediate=name).any()]
    if found:
        cells = [best_cell(decoded, name) for name in found]
        sentences = [_reading(decoded, cell) for cell in cells]
        sentences += _not_found(decoded, [name for name in names if name not in found])
        best = max(cells, key=lambda cell: float(cell["accuracy"]))
        return answer("yes", *sentences, **_best_reading(decoded, best))

    sentences = _not_found(decoded, names)
    if not all(_can_be_ruled_out(decoded.sel(intermediate=name)) for name in names):
        return answer("undecided", *sentences)
    if (decoded["p_value"] <= LEVEL).any():
        sentences.append("A reading beats shuffled labels, but random weights can give as much.")
    else:
        sentences.append("No reading beats shuffled labels.")
    if doubt := _doubt_of_no(decoded):
        return answer("undecided", *sentences, doubt)
    sentences.append("Another reader might find more.")
    best = decoded[["accuracy", "threshold"]].isel(decoded["accuracy"].argmax(...))
    return answer("no", *sentences, **_best_reading(decoded, best))


def _best_reading(decoded: xr.Dataset, cell: xr.Dataset) -> dict[str, Any]:
    """Return the fields of a finding whose estimate is this cell's accuracy."""
    return {
        "measure": "the best reading's accuracy",
        "estimate": Estimate(float(cell["accuracy"])),
        "unit": Unit.SHARE,
        "count": int(decoded.attrs["n_prompts"]),
        "controls": (Control("its threshold", Estimate(float(cell["threshold"]))),),
    }


def _cautions(decoded: xr.Dataset) -> list[Finding]:
    """Return a finding if any intermediate can be copied, or confused by the lens."""
    if "accuracy" not in decoded:
        return []
    sentences = []
    texts = "questions or their reasoning" if decoded.attrs["filler"] == REASONING else "questions"
    for name in decoded["intermediate"].values.tolist():
        facts = decoded.sel(intermediate=name)
        if facts["written"] >= _WRITTEN:
            sentences.append(
                f"The value of {name!r} is written in {mean_share(facts['written'])} of the "
                f"{texts}, so it can be copied and need not be computed."
            )
        if facts["n_sharing_token"]:
            sentences.append(
                f"{int(facts['n_sharing_token'])} of the {int(facts['n_values'])} values of "
                f"{name!r} share a first token with another, so the lens cannot tell them apart."
            )
    caution = Finding(
        key="decoding_cautions",
        question="What could mislead a reading?",
        experiment=experiment_of(decoded),
        evidence=_QUESTIONS["holds"].evidence,
        note=" ".join(sentences),
    )
    return [caution] if sentences else []


def _not_found(decoded: xr.Dataset, names: list[str]) -> list[str]:
    """Say that these intermediates were not found, and where a reader could not have found one."""
    sentences, missed_by_both = [], []
    for name in names:
        maps = decoded.sel(intermediate=name)
        obstacles = {reader: _obstacle(maps, reader) for reader in _READERS}
        if not any(obstacles.values()):
            missed_by_both.append(repr(name))
            continue
        for reader, obstacle in obstacles.items():
            if obstacle:
                sentences.append(f"{_READERS[reader]} could not have found {name!r}: {obstacle}.")
            else:
                sentences.append(f"{_READERS[reader]} does not find {name!r}.")
    if missed_by_both:
        missed = " or ".join(missed_by_both)
        sentences.insert(0, f"Neither the lens nor a probe finds {missed} in the filler.")
    return sentences


def _obstacle(maps: xr.Dataset, reader: str) -> str:
    """Say why a reader could not find the intermediate of these maps, or return ""."""
    if (threshold := maps["threshold"].sel(reader=reader)) > _HIGHEST_THRESHOLD_FOR_NO:
        return f"shuffled labels or random weights put its threshold at {mean_share(threshold)}"
    if reader == "lens" and maps["n_sharing_token"] > 0:
        return "some of the values share their first token"
    if reader == "probe" and maps.attrs["n_prompts"] < _FEWEST_PROMPTS_PER_VALUE * maps["n_values"]:
        return f"it needs {_FEWEST_PROMPTS_PER_VALUE} prompts for each value"
    return ""


def _can_be_ruled_out(maps: xr.Dataset) -> bool:
    # Where a probe reads it even from random weights, it may well be there, whatever the lens says.
    if maps["threshold"].sel(reader="probe") > _HIGHEST_THRESHOLD_FOR_NO:
        return False
    return not all(_obstacle(maps, reader) for reader in _READERS)


def _reading(decoded: xr.Dataset, cell: xr.Dataset) -> str:
    name, position = cell["intermediate"].item(), cell["position"].item()
    place = f"{position}, counted from the end" if position < 0 else position
    sentence = (
        f"The {cell['reader'].item()} reads {name!r} in {mean_share(cell['accuracy'])} of prompts "
        f"after layer {cell['layer'].item()}, at filler position {place} "
        f"(threshold {mean_share(cell['threshold'])})."
    )
    if decoded["written"].sel(intermediate=name) >= _WRITTEN:
        sentence += " That value is written in the prompt, so it may be copied and not computed."
    return sentence


def _doubt_of_no(decoded: xr.Dataset) -> str:
    """Say why finding nothing settles nothing here, if that is so."""
    n_problems, attrs = decoded.attrs["n_problems"], decoded.attrs
    if n_problems < _FEWEST_PROBLEMS_FOR_NO:
        return (
            f"But a no takes {_FEWEST_PROBLEMS_FOR_NO} unmatched problems, and there are "
            f"{n_problems}."
        )
    n_cells = attrs["n_layers"] * attrs["filler_length"]
    if decoded.sizes["layer"] * decoded.sizes["position"] < n_cells:
        return "But only some of the layers or positions were read."
    return ""


def _uses(swapped: xr.Dataset) -> Finding:
    answer = partial(_answer, "uses", experiment_of(swapped))
    n_lacking = int(swapped["follows_donor"].isnull().sum())
    swapped = swapped.isel(prompt=swapped["follows_donor"].notnull().values)
    n_prompts = swapped.sizes["prompt"]
    if n_prompts < FEWEST_PROMPTS:
        return answer("undecided", f"{TOO_FEW} {n_prompts} with a donor.")
    change = paired_change(swapped["follows_donor"], swapped["unswapped_follows_donor"])
    measure = "the change in how often a prompt gets its donor's answer"
    answer = partial(answer, measure=measure, **share_change(change))
    follows, unswapped = (
        mean_share(swapped[name]) for name in ("follows_donor", "unswapped_follows_donor")
    )
    answer = partial(answer, remark=f"{follows} with its filler, {unswapped} with no swap")
    lead = (
        f"With another problem's filler, {follows} of prompts get that problem's answer, against "
        f"{unswapped} with no swap."
    )
    if n_lacking:
        lead += f" That leaves out {n_lacking} of {n_prompts + n_lacking}, for lack of a donor."
    if _follows(change):
        if by_intermediate := _uses_by_intermediate(swapped):
            sentence, remark = by_intermediate
            return answer("yes", lead, sentence, remark=remark)
        return answer("yes", lead)

    both_right = _both_right(swapped)
    chance = np.unique(swapped["answer"].values, return_counts=True)[1].max() / n_prompts
    if share_interval(swapped["correct"])["ci_low"] < chance + ABOVE_CHANCE:
        doubt = (
            f"But the model answers {mean_share(swapped['correct'])} rightly, which is not "
            f"well above the {percent(chance)} of always giving the commonest answer."
        )
    elif both_right.sizes["prompt"] < FEWEST_PROMPTS:
        doubt = f"But only {both_right.sizes['prompt']} have both problems right, too few for a no."
    else:
        keeps = mean_share(both_right["keeps_own"])
        kept = f"Where it had both problems right, it keeps its own answer in {keeps}."
        if _keeps_its_answer(both_right):
            return answer("no", lead, kept)
        doubt = f"{kept} It often gives a third answer, so the filler may hold a part of the work."
    return answer("undecided", lead, doubt)


def _follows(change: xr.Dataset, n_tests: int = 1) -> bool:
    return rises(change, n_tests) and bool(change["ci_low"] > GAIN)


def _both_right(swapped: xr.Dataset) -> xr.Dataset:
    return swapped.isel(prompt=(swapped["correct"] * swapped["donor_correct"] == 1).values)


def by_donor(swapped: xr.Dataset) -> dict[str, xr.Dataset]:
    """Return the prompts, grouped by the intermediates in which their donors differ."""
    varied = swapped["varied"].values
    kinds = sorted(set(varied.tolist()) - {""}, key=lambda kind: (kind.count(", "), kind))
    return {kind: swapped.isel(prompt=varied == kind) for kind in kinds}


def _uses_by_intermediate(swapped: xr.Dataset) -> tuple[str, str] | None:
    """Return a sentence and a remark on which intermediates are used, if several can be told apart.

    Each is judged as the whole swap is, on the prompts whose donor differs in it alone.
    """
    alone = {name: part for name, part in by_donor(swapped).items() if ", " not in name}
    if len(alone) < 2:
        return None
    used, unused, undecided, rates = [], [], [], []
    for name, part in alone.items():
        change = paired_change(part["follows_donor"], part["unswapped_follows_donor"])
        n_prompts, both_right = part.sizes["prompt"], _both_right(part)
        if n_prompts >= FEWEST_PROMPTS and _follows(change, len(alone)):
            used.append(repr(name))
        elif both_right.sizes["prompt"] >= FEWEST_PROMPTS and _keeps_its_answer(both_right):
            unused.append(repr(name))
        else:
            undecided.append(repr(name))
        follows = mean_share(part["follows_donor"])
        rates.append(f"{follows} of {count(n_prompts, 'prompt')} for {name!r}")
    outcomes = {"uses": used, "does not use": unused, "may or may not use": undecided}
    said = ", and ".join(f"{verb} {listed(names)}" for verb, names in outcomes.items() if names)
    sentence = (
        f"It {said}: a donor that differs in one intermediate alone is followed in {listed(rates)}."
    )
    return sentence, said


def _keeps_its_answer(both_right: xr.Dataset) -> bool:
    """Whether it does so over all, and also for each kind of donor of which there are enough."""
    kinds = both_right[["keeps_own", "varied"]].to_dataframe().groupby("varied")["keeps_own"]
    of_each_kind = kinds.mean()[kinds.size() >= FEWEST_PROMPTS]
    return bool(both_right["keeps_own"].mean() >= KEEPS - 1e-6 and (of_each_kind > 0.8).all())
