"""The head viewer: the report's section, and one head for a notebook."""

from dataclasses import dataclass, field
from typing import Any

import xarray as xr
from markupsafe import Markup

from sinklens.report import style
from sinklens.report.blocks import Html, Options, Results, Section, results_of
from sinklens.report.heads import choose_heads, has_examples, ranked_heads, require_examples
from sinklens.report.patching.effects import top_heads
from sinklens.report.rendering import figure_spec, render
from sinklens.report.viewer.patterns import STEPS, attention_pattern, pack_heads, view_tokens

# Plotly and circuitsvis take 6 MB of a page's 20, and the other sections need room too.
BYTE_BUDGET = 7_000_000

_CAPTION = (
    "One head's attention on the first example prompt. A row is a query (destination) token and a "
    "column a key (source) token; each row sums to 1, and hovering reads a cell. The filler, and "
    "the middle of a very long prompt, are folded into a few cells: their columns are summed and "
    "their rows averaged. Labels number the cells, and show a space as · and a new line as ↵. "
    f"Weights are rounded to {1 / STEPS}, and those that round to 0 are blank. A click on a "
    "layer-by-head map of the filler's effects opens that head here."
)


@dataclass(frozen=True)
class HeadView:
    """Shows itself in a notebook. `html` is a whole page that needs no network."""

    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        # A frame keeps the ids and styles of several views apart from each other and the notebook.
        frame = Markup(
            '<iframe srcdoc="{}" style="width: 100%; height: 680px; border: 0"></iframe>'
        )
        return str(frame.format(self.html))


def head_view(attention: xr.Dataset, layer: int, head: int) -> HeadView:
    """circuitsvis views of one head on the first example prompt, plain beside filled."""
    require_examples(attention, "view_pattern", "attention")
    heads = choose_heads(attention, "filler_mass", [(layer, head)])
    viewer = _viewer(attention, pack_heads(attention, heads, BYTE_BUDGET))
    return HeadView(str(render("head_view.html", viewer=viewer)))


def _blocks(results: Results, options: Options) -> list[Html]:
    attention = results["attention"]
    if not has_examples(attention, "view_pattern"):
        return []
    heads = _by_priority(results, options)
    packed = pack_heads(attention, heads, BYTE_BUDGET)
    reach = "Every measured head is included."
    if len(packed) < len(heads):
        reach = (
            f"To keep this file small, patterns are capped at {BYTE_BUDGET / 1e6:g} MB, which "
            f"holds {len(packed):,} of the {len(heads):,} measured heads: those in the figures "
            "and tables, then those that give the filler most attention. In a notebook, "
            "sinklens.figures.head_view shows any head."
        )
    # The SVG export fills this figure with whichever head is open.
    export = attention_pattern(attention, *heads[0]).update_traces(z=None)
    viewer = _viewer(attention, packed, figure_spec(export))
    return [Html("Attention patterns", f"{_CAPTION} {reach}", viewer)]


def _by_priority(results: Results, options: Options) -> list[tuple[int, int]]:
    attention = results["attention"]
    ranked = ranked_heads(attention, "filler_mass")
    drawn = choose_heads(attention, "filler_mass", options.heads)
    if "displacement" in results:
        drawn += choose_heads(results["displacement"], "relative_norm", options.heads)
    drawn += [head for patching in results_of(results, "patching") for head in top_heads(patching)]
    return list(dict.fromkeys([head for head in drawn if head in ranked] + ranked))


def _viewer(
    attention: xr.Dataset, packed: dict[tuple[int, int], str], export: dict[str, Any] | None = None
) -> Markup:
    runs = [
        {"label": style.CONDITION_LABELS[condition], "tokens": tokens}
        for condition, tokens in view_tokens(attention).items()
    ]
    data = {
        "runs": runs,
        "colour": style.BLUE,  # one for both runs, so that equal weights look equal
        "steps": STEPS,
        "first": next(iter(packed)),
        "patterns": {f"{layer}.{head}": text for (layer, head), text in packed.items()},
        "export": export,
    }
    layers, heads = (sorted(set(numbers)) for numbers in zip(*packed, strict=True))
    return render("viewer.html", data=data, layers=layers, heads=heads)


VIEWER = Section("Head viewer", ("attention",), _blocks)
