"""The few plain sentences that open a page: what was run, what it did, and how sure that is."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from sinklens.report.caveats import caveats
from sinklens.report.sections import findings_in, in_topic_order
from sinklens.report.settings import heading_name
from sinklens.results.built import built_notice
from sinklens.results.experiment import Experiment, experiment_of
from sinklens.results.findings.claims import claims_of
from sinklens.results.findings.filler import unanswered
from sinklens.results.findings.finding import Finding, by_experiment
from sinklens.results.lookup import Results
from sinklens.results.wording import count, listed, span

_MOST_QUESTIONS = 3
_VERDICTS = {
    "holds": ("holds", "hold"),
    "fails": ("fails", "fail"),
    "undecided": ("is undecided", "are undecided"),
    "does not apply": ("does not apply", "do not apply"),
}


@dataclass(frozen=True)
class Passage:
    """A sentence that says what was run, and what that showed."""

    opening: str
    caveats: Sequence[str] = ()
    findings: Sequence[Finding] = ()


def headline(results: Results, missing: Mapping[str, str] | None = None) -> list[str]:
    """Return the `overview` as plain sentences, for a terminal."""
    claims = claims_of(results.values())
    return [
        str(line)
        for passage in overview(results, findings_in(results), claims, missing or {})
        for line in (passage.opening, *passage.caveats, *passage.findings)
    ]


def overview(
    results: Results,
    findings: Sequence[Finding],
    claims: Sequence[Finding],
    missing: Mapping[str, str],
) -> list[Passage]:
    """Return a passage for each experiment with its main findings, and one on the claims.

    Args:
        results: What was measured.
        findings: All of their findings.
        claims: The claims of Shi et al., as they judge them.
        missing: For each analysis that failed or was undefined, the reason.
    """
    main = [finding for finding in findings if finding.is_headline] or findings[:_MOST_QUESTIONS]
    groups = by_experiment(main)
    for result in results.values():
        if not groups or caveats({"": result}):
            groups.setdefault(experiment_of(result), [])
    model = next(iter(results.values())).attrs["model"]
    passages: list[Passage] = []
    for experiment, found in groups.items():
        own = {
            name: result for name, result in results.items() if experiment_of(result) == experiment
        }
        given = _given(experiment, own)
        if passages:
            opening = f"It was also measured on {given}."
        else:
            opening = (
                f"{heading_name(model)} was measured on {given}. {built_notice(model)}".strip()
            )
        passages.append(Passage(opening, caveats(own), found))
    if undecided := unanswered(results, missing):
        passages.append(Passage("These were asked, and got no result.", findings=undecided))
    if any(claim.verdict for claim in claims):
        passages.append(Passage(_tally(claims)))
    return passages


def _given(experiment: Experiment, results: Results) -> str:
    """Return the experiment in a phrase, with the number of its prompts or windows."""
    sizes = {
        result.sizes.get("prompt", result.attrs.get("n_prompts", 0)) for result in results.values()
    } - {0}
    if not sizes:
        return experiment.describe()
    if experiment == Experiment():
        return count(max(sizes), experiment.sample)
    fewer = ", and fewer in slower analyses" if len(sizes) > 1 else ""
    return f"{experiment.describe()} ({count(max(sizes), experiment.sample)}{fewer})"


def _tally(claims: Sequence[Finding]) -> str:
    counts = Counter(claim.verdict for claim in claims)
    said = [f"{n} {verbs[n > 1]}" for word, verbs in _VERDICTS.items() if (n := counts[word])]
    rest = f" The other {counts['']} went unmeasured." if counts[""] else ""
    return f"Of the {len(claims)} claims of Shi et al. 2025, {listed(said)}.{rest}"


def by_key(runs: Iterable[tuple[str, Sequence[Finding]]]) -> list[list[tuple[str, Finding]]]:
    """Return, for each main question in turn, the label and finding of each run that asked it."""
    asked: dict[str, list[tuple[str, Finding]]] = {}
    for label, findings in runs:
        for finding in findings:
            if finding.is_headline and (finding.verdict or finding.estimate.is_measured):
                asked.setdefault(finding.key, []).append((label, finding))
    firsts = in_topic_order(answers[0][1] for answers in asked.values())
    return [asked[finding.key] for finding in firsts]


def across(runs: Iterable[tuple[str, Sequence[Finding]]]) -> list[tuple[str, str]]:
    """Return the first few main questions, each with what these runs together say of it."""
    summary = []
    # What only one run asked says nothing across runs, so it comes last.
    for answers in sorted(by_key(runs), key=lambda answers: len(answers) == 1):
        found = [finding for _, finding in answers]
        if said := list(filter(None, [_verdicts_across(found), _estimates_across(found)])):
            summary.append((found[0].question, " ".join(said)))
    return summary[:_MOST_QUESTIONS]


def _studies(n: int) -> str:
    return "1 study" if n == 1 else f"{n} studies"


def _verdicts_across(findings: Sequence[Finding]) -> str:
    verdicts = Counter(finding.verdict for finding in findings if finding.verdict)
    if not verdicts:
        return ""
    # A verdict of several clauses would run into the next.
    shown = {verdict: f"“{verdict}”" if "," in verdict else verdict for verdict in verdicts}
    tally = listed(f"{shown[verdict]} in {n}" for verdict, n in verdicts.most_common())
    return f"Of {_studies(verdicts.total())}, it is {tally}."


def _estimates_across(findings: Sequence[Finding]) -> str:
    """Return the range of the estimates and of their first control, if they are of one measure."""
    found = [finding for finding in findings if finding.measure and finding.estimate.is_measured]
    if len({(finding.measure, finding.unit) for finding in found}) != 1:
        return ""
    unit = found[0].unit
    means = unit.after(span([finding.estimate.mean for finding in found], unit.form))
    sentence = f"In {_studies(len(found))}, {found[0].measure} is {means}"
    controls = [
        control
        for finding in found
        for control in finding.controls[:1]
        if control.estimate.is_measured
    ]
    if len(controls) == len(found) and len({control.name for control in controls}) == 1:
        means = unit.after(span([control.estimate.mean for control in controls], unit.form))
        sentence += f", against {means} for {controls[0].name}"
    return f"{sentence}."
