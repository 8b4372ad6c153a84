"""The few plain sentences that open a report: what was run, what it did, and how sure that is."""

from collections.abc import Mapping

import xarray as xr

from sinklens.report.caveats import caveats
from sinklens.report.sections import topics_for
from sinklens.report.settings import heading_name
from sinklens.report.verdicts import unanswered
from sinklens.results.built import built_notice
from sinklens.results.findings.subjects import findings_of
from sinklens.results.lookup import Results
from sinklens.results.verdicts import judge_claims
from sinklens.results.wording import PLACES, count, listed

_VERDICTS = {
    "holds": ("holds", "hold"),
    "fails": ("fails", "fail"),
    "undecided": ("is undecided", "are undecided"),
    "does not apply": ("does not apply", "do not apply"),
}


def headline(
    results: Results, prompt_set: str = "", missing: Mapping[str, str] | None = None
) -> list[str]:
    """Sentences for a newcomer.

    Args:
        results: What was measured.
        prompt_set: Names the prompts, which results do not record.
        missing: For each analysis that failed or was undefined, the reason.
    """
    topics = sorted(topics_for(results), key=lambda topic: topic.order)
    ranked = [(topic.order, sentence) for topic in topics for sentence in topic.headline(results)]
    ranked += unanswered(results, missing or {})
    effects = [sentence for _, sentence in sorted(ranked, key=lambda item: item[0])]
    effects += [str(finding) for finding in findings_of(results) if finding.is_headline]
    if not effects:
        effects = [sentence for topic in topics for sentence in topic.findings(results)][:3]
    notice = built_notice(next(iter(results.values())).attrs["model"])
    what_was_run = f"{_what_was_run(results, prompt_set)} {notice}".strip()
    return [what_was_run, *caveats(results), *effects, *_verdicts(results)]


def _n_prompts(result: xr.Dataset) -> int:
    return result.sizes.get("prompt", result.attrs.get("n_prompts", 0))


def _what_was_run(results: Results, prompt_set: str) -> str:
    asked = [each for each in results.values() if "own_prompts" not in each.attrs]
    if not any(map(_n_prompts, asked)):
        asked = list(results.values())
        prompt_set = next((each.attrs["own_prompts"] for each in asked if _n_prompts(each)), "")
    first = max(asked, key=_n_prompts)
    model = heading_name(first.attrs["model"])
    if not _n_prompts(first):
        return f"This report describes the attention heads of {model}."
    sizes = set(map(_n_prompts, asked)) - {0}
    prompts = count(max(sizes), "prompt")
    if n_tokens := first.attrs.get("window_tokens"):
        prompts = f"{count(max(sizes), 'window')} of {n_tokens:,} tokens"
    prompts += f" ({prompt_set})" if prompt_set else ""
    place = PLACES.get(first.attrs.get("place", ""))
    filler = first.attrs.get("filler")
    how = f", without and with a filler of {filler}{f' {place}' if place else ''}" if filler else ""
    fewer = " Slower analyses used fewer, as their captions say." if len(sizes) > 1 else ""
    return f"{model} was run on {prompts}{how}.{fewer}"


def _verdicts(results: Results) -> list[str]:
    claims = judge_claims(*results.values())
    judged = claims["verdict"][claims["mean"].notna() | (claims["verdict"] != "undecided")]
    counts = {verdict: int((judged == verdict).sum()) for verdict in _VERDICTS}
    said = [f"{n} {_VERDICTS[verdict][n > 1]}" for verdict, n in counts.items() if n]
    if not said:
        return []
    rest = f" The other {len(claims) - len(judged)} went unmeasured." * (len(judged) < len(claims))
    return [f"Of the {len(claims)} claims of Shi et al. 2025, {listed(said)}.{rest}"]
