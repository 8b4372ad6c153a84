"""Template filters that escape text, and link it to the pages of heads and prompts."""

import re
from urllib.parse import quote

from markupsafe import Markup, escape

from sinklens.report.cells import HeadsCell, PromptCell, text_of

_INTERVAL = re.compile(r"\[[-+\d][^\[\]]*, [^\[\]]*\]")
_NAMED_HEAD = re.compile(r"\b[Ll]ayer (\d+), head (\d+)\b")


def prose(sentence: str, report: str = "") -> Markup:
    """Return the sentence with its intervals set back, and its heads linked to `report`."""
    text = _INTERVAL.sub(r'<span class="interval">\g<0></span>', str(escape(sentence)))
    link = rf'<a href="{quote(report)}#layer=\1&amp;head=\2">\g<0></a>'
    return Markup(_NAMED_HEAD.sub(link, text))


def cell(value: object) -> Markup:
    """Return a table's cell as HTML, with a link where its type says so."""
    if isinstance(value, PromptCell):
        return Markup('<a href="#prompt={0}">{0}</a>').format(value)
    if isinstance(value, HeadsCell):
        link = Markup('<a href="#layer={}&amp;head={}">{}</a>')
        named = zip(value.heads, value.names(), strict=False)
        links = escape(value.separator).join(link.format(*head, name) for head, name in named)
        return links + value.rest
    return value if isinstance(value, Markup) else escape(text_of(value))
