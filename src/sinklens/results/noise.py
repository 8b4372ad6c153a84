"""How many answers flip for no reason, and how many prompts a real gain would need."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import norm

from sinklens.errors import SinklensError
from sinklens.prompts.reasoning import REASONING
from sinklens.results.lookup import is_result_of
from sinklens.results.paired import LEVEL, compare_conditions, sign_test
from sinklens.results.statistics import share_interval
from sinklens.results.upgrade import as_current

NOISE = "random_"
"""With a seed after it, the name of a condition of random filler."""
GAIN = 0.02
"""The smaller of the two gains that Shi et al. report for Qwen2.5-Math on MATH-500."""
_FEWEST_FLIPS = 3
_ROUNDING = 1e-6
_ONE_LETTER, _FEWEST_QUESTIONS = 0.9, 4
_ACCURACY = {"behaviour": "accuracy", "choices": "correct", "answers": "correct"}


def has_noise_floor(change: pd.Series) -> bool:
    """Whether, in a row of `compare_accuracy`, enough answers flip by chance to give a rate."""
    return bool(change.noise) and change.noise_flips * change.n_prompts >= _FEWEST_FLIPS


def flips_in_words(change: pd.Series) -> str:
    """Say how many answers flip in a row of `compare_accuracy`, beside any noise floor."""
    n_flips, words = change.flips * change.n_prompts, f"{100 * change.flips:.2g}% of the answers"
    if n_flips < _FEWEST_FLIPS or change.flips > 0.99:
        words = f"{round(n_flips, 2):g} of the {change.n_prompts:,.0f} answers"
    if has_noise_floor(change):
        return f"{words}, against {change.noise_flips:.0%} between {change.noise}"
    return f"{words}, and too few flip by chance to give a noise floor" if change.noise else words


def floor_or_ceiling(
    plain: xr.DataArray,
    others: Sequence[xr.DataArray],
    guessing: float = 0.0,
    added: str = "filler",
) -> str:
    """Say why these accuracies leave no room to show a gain, with what to do; or return "".

    A clear gain is its own proof of room, and a clear loss in every run shows that none helps.

    Args:
        plain: Each prompt's accuracy in the plain run.
        others: The same in each run that is compared with it.
        guessing: The accuracy that takes no skill.
        added: What the plain run lacks.
    """
    changes = [other - plain for other in others]
    clear = [float(change.mean()) for change in changes if sign_test(change) < LEVEL / len(others)]
    if max(clear, default=0) > 0:
        return ""
    runs = [share_interval(run) for run in (plain, *others)]
    best, without = max(float(run["mean"]) for run in runs), float(runs[0]["mean"])
    easier = "which is a floor. Try an easier task."
    if best == 0:
        return f"The model gets no answer right in any run, {easier}"
    if best <= GAIN + _ROUNDING:
        return f"The model gets at most {best:.1%} right in any run, {easier}"
    if all(run["ci_low"] <= guessing for run in runs):
        return f"No run does clearly better than guessing ({guessing:.0%}), {easier}"
    if without >= 1 - GAIN - _ROUNDING and len(clear) < len(others):
        share = "every answer" if without == 1 else f"{without:.1%}"
        return (
            f"The model gets {share} right without {added}, which is a ceiling. Try a harder task."
        )
    return ""


def one_letter_warning(result: xr.Dataset) -> str:
    """Return a sentence, led by a space, if a model gives nearly every question the same letter."""
    if "predicted" in result and "choice" in result.dims:
        runs = result["predicted"].isel(condition=result["condition"].isin(["plain", "filled"]))
        shares = runs.mean("prompt").max("condition").to_series()
    elif "letter" in result and is_result_of(result, "sweep"):
        letters = pd.Series(result["letter"].values.ravel())
        shares = letters[letters != ""].value_counts(normalize=True)
    else:
        return ""
    if result.sizes["prompt"] < _FEWEST_QUESTIONS or not shares.max() >= _ONE_LETTER:
        return ""
    return (
        f" The model answers {shares.idxmax()} to as many as {shares.max():.0%} of the questions, "
        "so its accuracy is no sign of skill."
    )


def compare_accuracy(result: xr.Dataset) -> pd.DataFrame:
    """Return each condition's paired change in accuracy, beside what noise does.

    To the columns of `compare_conditions` it adds `flips`, the share of answers that turn from
    wrong to right or back; `noise_flips`, the same between the two conditions that `noise` names;
    and `prompts_needed`, the number at which a gain of 2 points would show 4 times in 5.

    Args:
        result: What `measure_answers`, `measure_choices` or `measure_behaviour` gives.
    """
    result = as_current(result)
    if not is_result_of(result, *_ACCURACY):
        raise SinklensError(
            "compare_accuracy takes what measure_answers, measure_choices or measure_behaviour "
            "gives."
        )
    variable = _ACCURACY[result.attrs["analysis"]]
    if result[variable].isnull().all():
        raise SinklensError("None of these prompts has a gold answer, so there is no accuracy.")
    table = compare_conditions(result, variable)
    names = result["condition"].values.tolist()
    # Sample by sample, or order by order, since flips both ways cancel in a prompt's mean.
    answers = next(
        result[name] for name in ("correct_by_order", "correct", variable) if name in result
    )

    def flips(first: str, second: str) -> float:
        return float(abs(answers.sel(condition=first) - answers.sel(condition=second)).mean())

    seeds = [name for name in names if name.removeprefix(NOISE).isdigit() and NOISE in name]
    noise, couples = "random fillers of other seeds", list(combinations(seeds, 2))
    # Reasoning against dots is an effect, and no noise.
    if not couples and "other_filler" in names and result.attrs.get("filler") != REASONING:
        noise, couples = "the filler and the other filler", [("filled", "other_filler")]
    changes = result[variable] - result[variable].sel(condition="plain", drop=True)
    # A gain of 2 points needs that many answers to change, even where none did.
    variances = (changes**2).mean("prompt").clip(min=GAIN) - GAIN**2
    needed = np.ceil(norm.ppf([0.975, 0.8]).sum() ** 2 * variances / GAIN**2)
    return table.assign(
        flips=[flips("plain", name) for name in table["condition"]],
        noise_flips=np.mean([flips(*couple) for couple in couples]) if couples else np.nan,
        noise=noise if couples else "",
        prompts_needed=needed.sel(condition=table["condition"].tolist()).values,
    )
