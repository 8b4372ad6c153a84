"""One head's patterns, for a notebook."""

from dataclasses import dataclass, field

import xarray as xr
from markupsafe import Markup

from sinklens.report.heads import head_title
from sinklens.report.rendering import render
from sinklens.report.viewer.patterns import choose_patterns


@dataclass(frozen=True)
class HeadView:
    """Shows itself in a notebook. `html` is a whole page that needs no network."""

    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        # A frame keeps the ids and styles of several views apart from each other and the notebook.
        frame = Markup(
            '<iframe srcdoc="{}" style="width: 100%; height: 720px; border: 0"></iframe>'
        )
        return str(frame.format(self.html))


def head_view(attention: xr.Dataset, layer: int, head: int, prompt: int | None = None) -> HeadView:
    """circuitsvis views of one head, plain beside filled.

    Args:
        attention: What `measure_attention` gives.
        layer: Counted from 0.
        head: Counted from 0.
        prompt: The label of one of the result's example prompts. By default, its first prompt.
    """
    patterns = choose_patterns(attention, layer, head, prompt)
    page = render(
        "head_view.html",
        title=f"{head_title(layer, head)}, prompt {patterns.prompt}",
        runs=patterns.runs(),
        weights=patterns.steps(layer, head),
    )
    return HeadView(str(page))
