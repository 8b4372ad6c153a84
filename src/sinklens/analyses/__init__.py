"""The analyses: a file or a folder each, beside `base`. A study finds one by that name."""

from pkgutil import iter_modules

NAMES = tuple(each.name for each in iter_modules(__path__) if each.name != "base")
