"""All the findings of one model's results."""

import pkgutil
from importlib import import_module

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
    return found
