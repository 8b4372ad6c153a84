"""All the findings of one model's results."""

import pkgutil
import re
from dataclasses import replace
from importlib import import_module

from sinklens.prompts.reasoning import REASONING
from sinklens.results import findings
from sinklens.results.findings.finding import Finding
from sinklens.results.lookup import Results


def findings_of(results: Results) -> list[Finding]:
    """Ask every file of this package that has a function `findings` for its own."""
    found: list[Finding] = []
    for file in pkgutil.iter_modules(findings.__path__):
        subject = import_module(f"{findings.__name__}.{file.name}")
        if callable(of_subject := getattr(subject, "findings", None)):
            found += of_subject(results)
    return list(map(_with_its_filler_named, found))


def _with_its_filler_named(finding: Finding) -> Finding:
    """Say "reasoning" where that is the filler, or a gain from it would read as one from dots."""
    if finding.experiment.filler != REASONING:
        return finding
    question, measure, note, remark = (
        re.sub(r"(?<!other )\bfiller\b", "reasoning", text)
        for text in (finding.question, finding.measure, finding.note, finding.remark)
    )
    return replace(finding, question=question, measure=measure, note=note, remark=remark)
