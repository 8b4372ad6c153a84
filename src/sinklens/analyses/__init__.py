"""The analyses: a file or a folder each, beside `base`. A study finds one by that name."""

from pkgutil import iter_modules

NAMES = tuple(module.name for module in iter_modules(__path__) if module.name != "base")
DEFAULT_ANALYSES = ("attention", "census", "displacement")
ON_TEXT = ("audit", "cache", "precision")
"""These are measured on windows of a text, and never on prompts."""
