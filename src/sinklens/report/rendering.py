"""Templates, and the scripts and styles that are inlined into them."""

import json
import re
from functools import cache
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import plotly.graph_objects as go
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from sinklens.report import links
from sinklens.report.blocks import Chart, Note, Table
from sinklens.report.cells import csv_rows
from sinklens.report.charts import HEAD_MAP, least_width
from sinklens.report.settings import heading_name


def render(template: str, **context: Any) -> Markup:
    """Return a file of `templates/`, filled with `context`, which is escaped."""
    return Markup(_environment().get_template(template).render(context))


def figure_spec(figure: go.Figure) -> dict[str, Any]:
    """Return the figure as plain JSON values, for a template's `tojson`."""
    return json.loads(figure.to_json())


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sinklens.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(asset=_asset, plotly_js=_plotly_js, circuitsvis_js=_circuitsvis_js)
    environment.filters.update(
        figure_spec=figure_spec,
        least_width=least_width,
        heading_name=heading_name,
        slug=slug,
        prose=links.prose,
        cell=links.cell,
        csv_rows=csv_rows,
    )
    environment.tests["chart"] = lambda block: isinstance(block, Chart)
    environment.tests["note"] = lambda block: isinstance(block, Note)
    environment.tests["table"] = lambda block: isinstance(block, Table)
    environment.tests["head_map"] = _is_head_map
    return environment


def _is_head_map(block: object) -> bool:
    return isinstance(block, Chart) and any(trace.name == HEAD_MAP for trace in block.figure.data)


def slug(title: str) -> str:
    return re.sub(r"\W+", "-", title.lower()).strip("-")


def _asset(name: str) -> Markup:
    return _inline((files("sinklens.report") / "assets" / name).read_text(encoding="utf-8"))


def _plotly_js() -> Markup:
    return _inline(get_plotlyjs())


def _circuitsvis_js() -> Markup:
    # Found through the metadata, since importing circuitsvis loads torch.
    bundle = Path(str(distribution("circuitsvis").locate_file("circuitsvis/dist/cdn/iife.js")))
    return _inline(bundle.read_text(encoding="utf-8").split("//# sourceMappingURL=")[0])


def _inline(source: str) -> Markup:
    return Markup(source.replace("</script", r"<\/script"))
