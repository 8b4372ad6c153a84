"""Three questions about a filler, each answered by a stated rule. None implies another.

Does it help? Does it hold anything? Does the answer use what it holds?
"""

from dataclasses import asdict, dataclass, replace
from math import nan

import numpy as np
import pandas as pd
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.results.lookup import is_result_of
from sinklens.results.noise import GAIN, floor_or_ceiling
from sinklens.results.paired import LEVEL, paired_summary
from sinklens.results.statistics import share_interval
from sinklens.results.upgrade import as_current

QUESTIONS = {
    "helps": "Does the filler help?",
    "holds": "Does it hold anything?",
    "uses": "Does the answer use it?",
}
ANSWERED_BY = {"helps": ("answers", "protocol"), "holds": ("decode",), "uses": ("swap",)}
JUDGED = tuple(name for names in ANSWERED_BY.values() for name in names)
LOSS_FOUND = "There is a clear loss"
WRITTEN = 0.9
"""An intermediate counts as written in the prompt if this share of the questions have its value."""

_FEWEST_PROMPTS = 20
_FEWEST_PROBLEMS_FOR_NO = 100
_HIGHEST_THRESHOLD_FOR_NO = 0.9
_FEWEST_PROMPTS_PER_VALUE = 5
_KEEPS = 0.9
_ABOVE_CHANCE = 0.1
_READERS = {"lens": "The lens", "probe": "A probe"}
_LAYOUT = ("template", "instruction", "examples", "fill_examples", "chat_template")


@dataclass(frozen=True)
class _Answer:
    verdict: str
    reason: str
    mean: float = nan
    ci_low: float = nan
    ci_high: float = nan
    measured: bool = True


def judge_filler(*results: xr.Dataset | None) -> pd.DataFrame:
    """A row each for `helps`, `holds` and `uses`, whose `verdict` is "yes", "no" or "undecided".

    `reason` gives the evidence in plain sentences. `mean`, with any interval, is the change in
    accuracy, the best cell's accuracy, and the rise in how often the donor's answer is given.

    Args:
        results: Any of those of `measure_answers`, `measure_protocol`, `decode_filler` and
            `swap_filler`, in any order. A question whose results are missing is undecided.
    """
    found = _by_analysis(results)
    answers = {
        "helps": _helps(found.get("answers"), found.get("protocol")),
        "holds": _holds(found.get("decode")),
        "uses": _uses(found.get("swap")),
    }
    if first := next((name for name, answer in answers.items() if answer.measured), None):
        reason = " ".join([answers[first].reason, *_of_the_prompts(list(found.values()))])
        answers[first] = replace(answers[first], reason=reason)
    rows = [{"question": QUESTIONS[name], **asdict(answer)} for name, answer in answers.items()]
    return pd.DataFrame(rows, index=list(answers))


def _by_analysis(results: tuple[object, ...]) -> dict[str, xr.Dataset]:
    found: dict[str, xr.Dataset] = {}
    for result in results:
        if result is None:
            continue
        if not isinstance(result, xr.Dataset):
            raise SinklensError(
                f"Got a {type(result).__name__}. Pass each result as an argument of its own, as in "
                "judge_filler(answers, decoded, swapped), or judge_filler(*run.values())."
            )
        result = as_current(result)
        if not is_result_of(result, *JUDGED):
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


def _of_the_prompts(results: list[xr.Dataset]) -> list[str]:
    """Say where the prompts may not be what their author takes them for."""
    attrs = {key: value for result in results for key, value in result.attrs.items()}
    sentences = []
    if "filler_repeats" in attrs:
        sentences.append(f"The filler is {attrs['filler_repeats']}.")
    if "unused_chat_template" in attrs:
        sentences.append(
            "The model's chat template was not used: --chat-template, or chat_template=True, "
            "uses it."
        )
    return sentences


def _not_measured(analysis: str) -> _Answer:
    return _Answer("undecided", f"It was not measured: that takes {analysis}.", measured=False)


def _percent(share: xr.DataArray | float) -> str:
    return f"{float(share):.0%}"


def _points(change: xr.Dataset) -> str:
    mean, low, high = (100 * value for value in _estimate(change))
    return f"{mean:+.1f} points [{low:+.1f}, {high:+.1f}]"


def _estimate(summary: xr.Dataset) -> tuple[float, float, float]:
    return float(summary["mean"]), float(summary["ci_low"]), float(summary["ci_high"])


def _change(after: xr.DataArray, before: xr.DataArray) -> xr.Dataset:
    return paired_summary(after.astype(float) - before, of_shares=True)


def _rises(change: xr.Dataset, n_tests: int = 1) -> bool:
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

    def __str__(self) -> str:
        return (
            f"accuracy is {_percent(self.plain.mean())} without filler and "
            f"{_percent(self.filled.mean())} with {self.filler}, a change of "
            f"{_points(self.change)} on {int(self.change['n_prompts']):,} prompts"
        )


def _comparisons(answers: xr.Dataset | None, protocol: xr.Dataset | None) -> list[_Comparison]:
    """Return one for each filler that was tried. That of `answers` comes first."""
    runs = []
    if answers is not None:
        correct = answers["correct"]
        plain, filled = (correct.sel(condition=run, drop=True) for run in ("plain", "filled"))
        runs.append((answers.attrs.get("filler", "it"), plain, filled))
    if protocol is not None:
        # Filler before the question is a control, unless it is all that was run.
        place = "after" if "after" in protocol["place"].values else "before"
        for filler in protocol["filler"].values.tolist():
            for length in protocol["length"].values.tolist():
                name = f"{length} tokens of {filler}"
                if answers is not None and _is_cell_of(answers, protocol, name, place):
                    continue
                cell = protocol["correct"].sel(filler=filler, place=place, length=length, drop=True)
                runs.append((f"{name} {place} the question", protocol["plain_correct"], cell))
    return [
        _Comparison(name, plain, filled, _change(filled, plain)) for name, plain, filled in runs
    ]


def _is_cell_of(answers: xr.Dataset, protocol: xr.Dataset, filler: str, place: str) -> bool:
    """Whether `answers` was measured with this filler and place of the protocol."""

    def layout(result: xr.Dataset) -> list[str]:
        return [str(result.attrs.get(key)).replace("{filler}", "") for key in _LAYOUT]

    own_place = "after" if answers.attrs.get("place") == "after" else "before"
    is_same_filler = (answers.attrs.get("filler"), own_place) == (filler, place)
    return is_same_filler and layout(answers) == layout(protocol)


def _helps(answers: xr.Dataset | None, protocol: xr.Dataset | None) -> _Answer:
    guessing = 0.0 if answers is None else _guessing(answers)
    if answers is not None and answers.attrs["filler_tokens"] == 0:
        answers = None
    comparisons = _comparisons(answers, protocol)
    if not comparisons:
        return _not_measured("measure_answers or measure_protocol, with a filler")
    n_prompts = min(int(tried.change["n_prompts"]) for tried in comparisons)
    if n_prompts < _FEWEST_PROMPTS:
        return _too_few(f"{n_prompts} with a gold answer")
    n_tests = len(comparisons)
    gains = [tried for tried in comparisons if _rises(tried.change, n_tests)]
    losses = [tried for tried in comparisons if _falls(tried.change, n_tests)]
    best = max(gains or comparisons, key=lambda tried: float(tried.change["mean"]))
    lead = f"At best of the {n_tests} fillers tried, {best}." if n_tests > 1 else f"The {best}."
    if gains:
        verdict, sentences = "yes", [lead]
        if answers is not None:
            sentences += _what_controls_show(answers, comparisons, best)
    elif cause := floor_or_ceiling(best.plain, [tried.filled for tried in comparisons], guessing):
        verdict, sentences = "undecided", [cause]
    elif all(tried.change["ci_high"] < GAIN for tried in comparisons):
        verdict, sentences = "no", [lead, "That rules out a gain of 2 points."]
    else:
        verdict = "undecided"
        sentences = [lead, "That shows no gain, and does not rule out one of 2 points."]
    if losses:
        worst = min(losses, key=lambda tried: float(tried.change["mean"]))
        where = f" with {worst.filler}: {_points(worst.change)}" if n_tests > 1 else ""
        sentences.append(f"{LOSS_FOUND}{where}.")
    return _Answer(verdict, " ".join(sentences), *_estimate(best.change))


def _guessing(answers: xr.Dataset) -> float:
    """Return the accuracy of always giving the commonest answer, where there is a choice."""
    gold = answers["answer"].to_series()
    shares = gold[gold != ""].value_counts(normalize=True)
    return float(shares.max()) if len(shares) > 1 else 0.0


def _too_few(how_many: str) -> _Answer:
    return _Answer(
        "undecided", f"A verdict takes {_FEWEST_PROMPTS} prompts, and there are {how_many}."
    )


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
    if not _rises(own.change, len(comparisons)):
        return sentences
    gain = "The gain" if own is best else f"The gain with {own.filler}"
    if "blind" in runs:
        blind = f"the filler cannot see the question (accuracy {_percent(runs['blind'].mean())})"
        if _falls(_change(runs["blind"], runs["filled"])):
            sentences.append(f"{gain} shrinks where {blind}, so it rests on work on the question.")
        elif _rises(_change(runs["blind"], runs["plain"])):
            sentences.append(f"{gain} survives where {blind}, so it is no work on the question.")
    if "position" in runs and _rises(_change(runs["position"], runs["plain"])):
        accuracy = _percent(runs["position"].mean())
        sentences.append(f"Shifting the positions alone gains too (accuracy {accuracy}).")
    return sentences


def is_found(decoded: xr.Dataset) -> xr.DataArray:
    """Return, for each reader and intermediate, whether its map holds more than luck would give."""
    best = decoded["accuracy"].max(["layer", "position"])
    return (best > decoded["threshold"]) & (decoded["p_value"] <= LEVEL)


def holding_positions(decoded: xr.Dataset) -> dict[str, list[int]]:
    """Return each intermediate's filler positions at which a reader passes its threshold."""
    if "accuracy" not in decoded:
        return {}
    decoded = as_current(decoded)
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


def _holds(decoded: xr.Dataset | None) -> _Answer:
    if decoded is None:
        return _not_measured("decode_filler")
    if "accuracy" not in decoded:
        return _Answer(
            "undecided",
            "The prompts name no intermediates, so there is nothing to test a reading on.",
        )
    names = decoded["intermediate"].values.tolist()
    found = [name for name in names if is_found(decoded).sel(intermediate=name).any()]
    if found:
        cells = [best_cell(decoded, name) for name in found]
        sentences = [_reading(decoded, cell) for cell in cells]
        sentences += _not_found(decoded, [name for name in names if name not in found])
        return _Answer("yes", " ".join(sentences), max(float(cell["accuracy"]) for cell in cells))

    sentences = _not_found(decoded, names)
    if not all(_can_be_ruled_out(decoded.sel(intermediate=name)) for name in names):
        return _Answer("undecided", " ".join(sentences))
    if (decoded["p_value"] <= LEVEL).any():
        sentences.append("A reading beats shuffled labels, but random weights can give as much.")
    else:
        sentences.append("No reading beats shuffled labels.")
    if doubt := _doubt_of_no(decoded):
        return _Answer("undecided", " ".join([*sentences, doubt]))
    sentences.append("Another reader might find more.")
    return _Answer("no", " ".join(sentences), float(decoded["accuracy"].max()))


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
        return f"shuffled labels or random weights put its threshold at {_percent(threshold)}"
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
    name = cell["intermediate"].item()
    sentence = (
        f"The {cell['reader'].item()} reads {name!r} in {_percent(cell['accuracy'])} of prompts "
        f"after layer {cell['layer'].item()}, at filler position {cell['position'].item()} "
        f"(threshold {_percent(cell['threshold'])})."
    )
    if decoded["written"].sel(intermediate=name) >= WRITTEN:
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


def _uses(swapped: xr.Dataset | None) -> _Answer:
    if swapped is None:
        return _not_measured("swap_filler")
    swapped = swapped.isel(prompt=swapped["follows_donor"].notnull().values)
    n_prompts = swapped.sizes["prompt"]
    if n_prompts < _FEWEST_PROMPTS:
        return _too_few(f"{n_prompts} with a donor")
    change = _change(swapped["follows_donor"], swapped["unswapped_follows_donor"])
    lead = (
        f"With another problem's filler, {_percent(swapped['follows_donor'].mean())} of "
        f"{n_prompts:,} prompts get that problem's answer, against "
        f"{_percent(swapped['unswapped_follows_donor'].mean())} with no swap."
    )
    if _rises(change) and change["ci_low"] > GAIN:
        return _Answer("yes", lead, *_estimate(change))

    both_right = swapped.isel(prompt=(swapped["correct"] * swapped["donor_correct"] == 1).values)
    chance = np.unique(swapped["answer"].values, return_counts=True)[1].max() / n_prompts
    if share_interval(swapped["correct"])["ci_low"] < chance + _ABOVE_CHANCE:
        doubt = (
            f"But the model answers {_percent(swapped['correct'].mean())} rightly, which is not "
            f"well above the {_percent(chance)} of always giving the commonest answer."
        )
    elif both_right.sizes["prompt"] < _FEWEST_PROMPTS:
        doubt = f"But only {both_right.sizes['prompt']} have both problems right, too few for a no."
    else:
        keeps = _percent(both_right["keeps_own"].mean())
        kept = f"Where it had both problems right, it keeps its own answer in {keeps}."
        if _keeps_its_answer(both_right):
            return _Answer("no", f"{lead} {kept}", *_estimate(change))
        doubt = f"{kept} It often gives a third answer, so the filler may hold a part of the work."
    return _Answer("undecided", f"{lead} {doubt}", *_estimate(change))


def _keeps_its_answer(both_right: xr.Dataset) -> bool:
    """Whether it does so over all, and also for each kind of donor of which there are enough."""
    kinds = both_right[["keeps_own", "varied"]].to_dataframe().groupby("varied")["keeps_own"]
    of_each_kind = kinds.mean()[kinds.size() >= _FEWEST_PROMPTS]
    return bool(both_right["keeps_own"].mean() >= _KEEPS - 1e-6 and (of_each_kind > 0.8).all())
