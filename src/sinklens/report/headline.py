"""The few plain sentences that open a report: what was run, what it did, and how sure that is."""

import xarray as xr

from sinklens.report.blocks import Results
from sinklens.report.caveats import caveats, with_filler
from sinklens.report.charts import n_known
from sinklens.report.estimates import (
    count,
    is_clear,
    listed,
    p_value,
    percent,
    points,
    quote,
    signed,
    without_and_with,
)
from sinklens.report.settings import heading_name
from sinklens.report.topics.attention import filler_share
from sinklens.report.topics.census import CENSUS
from sinklens.report.topics.choices import CHOICES, guessing
from sinklens.report.topics.described import described, finding_for
from sinklens.report.topics.displacement import average_move
from sinklens.report.topics.head_scores import HEAD_SCORES
from sinklens.report.topics.lens import LENS
from sinklens.report.topics.trace import TRACE, new_sinks
from sinklens.results.means import changes, estimate
from sinklens.results.verdicts import judge_claims

_PLACES = {
    "between": "just before the question",
    "before": "at the start of the prompt",
    "after": "after the question",
}
_VERDICTS = {
    "holds": ("holds", "hold"),
    "fails": ("fails", "fail"),
    "undecided": ("is undecided", "are undecided"),
    "does not apply": ("does not apply", "do not apply"),
}


def headline(results: Results, prompt_set: str = "") -> list[str]:
    """Sentences for a newcomer. `prompt_set` names the prompts, which results do not record."""
    told = with_filler(results)
    effects = [
        tell(told[analysis])
        for analysis, variable, tell in (
            ("attention", "filler_mass", filler_share),
            ("displacement", "relative_norm", average_move),
            ("trace", "n_sinks", new_sinks),
            ("outputs", "kl", _outputs),
            ("behaviour", "accuracy", _accuracy),
            ("choices", "correct", _choices),
        )
        if analysis in told and n_known(told[analysis], variable)
    ]
    topics = {each.analyses[0]: each for each in (TRACE, CHOICES, LENS, HEAD_SCORES, CENSUS)}
    if not effects:
        own = [
            (each, x) for key, each in told.items() if key not in topics for x in described(each)
        ]
        effects = [finding_for(*each) for each in own if n_known(*each)][:2]
    if not effects or [*told] == ["trace"]:
        effects = [x for name in topics if name in told for x in topics[name].findings(told)][:3]
    return [_what_was_run(results, prompt_set), *caveats(results), *effects, *_verdicts(told)]


def _what_was_run(results: Results, prompt_set: str) -> str:
    asked = {key: each for key, each in results.items() if "own_prompts" not in each.attrs}
    if not any("prompt" in each.dims for each in asked.values()):
        asked = dict(results)
        prompt_set = results.get("choices", xr.Dataset()).attrs.get("own_prompts", prompt_set)
    first = max(asked.values(), key=lambda result: result.sizes.get("prompt", 0))
    model = heading_name(first.attrs["model"])
    if "prompt" not in first.dims:
        return f"This report describes the attention heads of {model}."
    sizes = {each.sizes["prompt"] for each in asked.values() if "prompt" in each.dims}
    prompts = count(max(sizes), "prompt") + (f" ({prompt_set})" if prompt_set else "")
    place = _PLACES.get(first.attrs.get("place", ""))
    filler = first.attrs.get("filler") if first.attrs.get("filler_tokens") != 0 else None
    how = f", without and with a filler of {filler}{f' {place}' if place else ''}" if filler else ""
    fewer = " Slower analyses used fewer, as their captions say." if len(sizes) > 1 else ""
    return f"{model} was run on {prompts}{how}.{fewer}"


def _outputs(outputs: xr.Dataset) -> str:
    if not n_known(outputs, "answer_logprob"):
        kl = quote(estimate(outputs, "kl").sel(condition="filled"))
        return f"The filler moves the next token's distribution by a KL divergence of {kl} nats."
    change = changes(outputs, "answer_logprob")
    filled = change.sel(condition="filled")
    prose = ""
    if "prose" in change["condition"].values:
        prose = f" Prose in its place gives {quote(change.sel(condition='prose'), signed)}."
    return (
        f"The filler changes the gold answer's log-probability by {quote(filled, signed)} nats, "
        f"{_sureness(filled)}.{prose}"
    )


def _accuracy(behaviour: xr.Dataset) -> str:
    both = behaviour.sel(condition=["plain", "filled"])
    change = changes(both, "accuracy").sel(condition="filled")
    sentence = f"Accuracy changes by {quote(change, points)} points, {_sureness(change)}."
    if (share := 1 - float(both["finished"].mean())) <= 0.5:
        return sentence
    which = "every generation" if share == 1 else f"{percent(share)} of the generations"
    limit = f"limit of {count(int(behaviour.attrs['max_new_tokens']), 'token')} cut off {which}"
    if both["accuracy"].max() > 0:
        return f"{sentence} But the {limit}."
    return f"The {limit}, so accuracy tells nothing here."


def _choices(choices: xr.Dataset) -> str:
    shares = without_and_with(estimate(choices, "correct")[["mean"]], of="questions")
    change = changes(choices, "correct").sel(condition="filled")
    place = _PLACES.get(choices.attrs.get("place", ""))
    apart = f" (sinklens's questions, filler {place})" * bool(
        place and "own_prompts" in choices.attrs
    )
    return (
        f"In multiple choice{apart} it gets right {shares}, where guessing gets "
        f"{percent(guessing(choices))}: {quote(change, points)} points, {_sureness(change)}."
    )


def _sureness(change: xr.Dataset) -> str:
    test = p_value(float(change["p_value"]))
    prompts = f"{count(int(change['n_prompts']), 'prompt')} (sign test, {test})"
    if is_clear(change):
        return f"a clear {'rise' if change['mean'] > 0 else 'fall'} on {prompts}"
    return f"which is no clear change on {prompts}"


def _verdicts(results: Results) -> list[str]:
    claims = judge_claims(*results.values())
    judged = claims["verdict"][claims["mean"].notna() | (claims["verdict"] != "undecided")]
    counts = {verdict: int((judged == verdict).sum()) for verdict in _VERDICTS}
    said = [f"{n} {_VERDICTS[verdict][n > 1]}" for verdict, n in counts.items() if n]
    if not said:
        return []
    rest = f" The other {len(claims) - len(judged)} went unmeasured." * (len(judged) < len(claims))
    return [f"Of the {len(claims)} claims of Shi et al. 2025, {listed(said)}.{rest}"]
