"""A report's figures as files for a paper, and its tables as LaTeX."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from sinklens.errors import SinklensError, check_choice, warn
from sinklens.report import style
from sinklens.report.blocks import Chart, Heads, LayerRanges, Options, Table
from sinklens.report.cells import one_line
from sinklens.report.finding_tables import claims_table, findings_table
from sinklens.report.latex import as_latex
from sinklens.report.sections import by_analysis, findings_in, opening, topics_for
from sinklens.report.settings import short_name
from sinklens.results.files import check_replaceable, write_atomically
from sinklens.results.findings.claims import claims_of
from sinklens.results.lookup import Given, Results, unpacked

FORMATS = ("pdf", "svg", "png")
# One column and both columns of a two-column paper. At this density, labels come out at 7 points.
_COLUMN_INCHES, _PAGE_INCHES, _PIXELS_PER_INCH = 3.3, 6.75, 125
_PRINTED_PIXELS_PER_INCH = {"pdf": 96, "svg": 96, "png": 400}
_LEAST_INCHES, _MOST_INCHES = 2, 20
# In less, the titles and ticks of panels that stand side by side run into each other.
_INCHES_FOR_PANELS = 5.5
_HASHES, _CAPTIONS = ".sinklens-figures", "captions.txt"


def write_figures(
    folder: str | os.PathLike[str],
    *results: Given | go.Figure | Mapping[str, go.Figure],
    format: str = "pdf",
    width: float | None = None,
    heads: Heads | None = None,
    skip_first_token: bool = False,
    layer_ranges: LayerRanges = 4,
) -> list[Path]:
    """Write every figure of the report on these results, and every table as `.tex`.

    `captions.txt` says what each shows. It needs the extra `sinklens[figures]` and Chromium or
    Chrome.

    Args:
        folder: Where to write them. Each file is named after the model and its title. A file that
            is there already is replaced only if sinklens wrote it and it has not been edited.
        results: Results of one model, and any Plotly figures of your own or that you have edited.
            A figure is named after its title, or after its key in a dict.
        width: Every figure's width in inches. By default 3.3, or 6.75 if it fills a report's row.
        heads, skip_first_token, layer_ranges: As for `write_report`.
        format: "pdf", "svg" or "png". In the first two, maps are vector drawings too.
    """
    check_choice("format", format, FORMATS)
    if not (find_spec("kaleido") and find_spec("pylatexenc")):
        raise SinklensError('Writing figures needs an extra: pip install "sinklens[figures]".')
    if width is not None and not _LEAST_INCHES <= width <= _MOST_INCHES:
        raise SinklensError(f"Give the width in inches, from {_LEAST_INCHES} to {_MOST_INCHES}.")
    own = [chart for given in results for chart in _own_charts(given)]
    measured = unpacked(given for given in results if not _own_charts(given))
    blocks: list[Chart | Table] = [*own]
    if measured or not own:
        blocks += _report_blocks(
            by_analysis(measured), Options(heads, skip_first_token, layer_ranges)
        )
    files: dict[str, Chart | Table] = {}
    for block in blocks:
        files[_name(block, "tex" if isinstance(block, Table) else format, files)] = block
    unedited = _unedited_files(Path(folder))
    check_replaceable(
        [Path(folder, name) for name in (*files, _CAPTIONS)],
        lambda path: path.name in unedited,
        "an unedited file that sinklens wrote",
    )
    with _renderer() as kaleido:
        contents = {
            name: as_latex(block).encode()
            if isinstance(block, Table)
            else _image(kaleido, block, format, width)
            for name, block in files.items()
        }
    contents[_CAPTIONS] = "\n".join(
        f"{name}\n{one_line(block.title)}. {one_line(block.caption)}\n"
        for name, block in files.items()
    ).encode()
    # First, and with the old hashes, so that an export that is stopped can be run again.
    hashes = {*unedited.values(), *(_hashed(name, content) for name, content in contents.items())}
    write_atomically(Path(folder, _HASHES), "\n".join(sorted(hashes)) + "\n")
    for name, content in contents.items():
        write_atomically(Path(folder, name), content)
    return [Path(folder, name) for name in files]


def _own_charts(given: object) -> list[Chart]:
    if isinstance(given, go.Figure):
        given = {given.layout.title.text or "figure": given}
    if isinstance(given, xr.Dataset) or not isinstance(given, Mapping):
        return []
    figures = {name: figure for name, figure in given.items() if isinstance(figure, go.Figure)}
    return [Chart(str(name), "", figure, half_width=True) for name, figure in figures.items()]


def _report_blocks(results: Results, options: Options) -> list[Chart | Table]:
    """Return the report's figures and tables, each with the model's name in front of its title."""
    blocks = [block for topic in topics_for(results) for block in topic.blocks(results, options)]
    titles = {block.title for block in blocks if isinstance(block, Chart)}
    first = [chart for chart in opening(results, options) if chart.title not in titles]
    model = short_name(next(iter(results.values())).attrs["model"])
    claims = claims_of(results.values())
    tables = [*findings_table([*findings_in(results), *claims]), *claims_table({model: claims})]
    return [
        replace(block, title=f"{model}: {block.title}")
        for block in (*first, *blocks, *tables)
        if isinstance(block, Chart | Table)
    ]


def _hashed(name: str, content: bytes) -> str:
    return f"{sha256(content).hexdigest()}  {name}"


def _unedited_files(folder: Path) -> dict[str, str]:
    """Map each file that is still as sinklens wrote it to its line in the list of hashes."""

    def read(name: str) -> bytes:
        path = folder / name
        return path.read_bytes() if path.is_file() and os.access(path, os.R_OK) else b""

    listed = read(_HASHES).decode(errors="replace").splitlines()
    return {line[66:]: line for line in listed if line == _hashed(line[66:], read(line[66:]))}


def _name(block: Chart | Table, ending: str, taken: dict[str, Any]) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", block.title.lower()).strip("-")[:110] or "figure"
    name, n_alike = f"{stem}.{ending}", 1
    while name in taken:
        n_alike += 1
        name = f"{stem}-{n_alike}.{ending}"
    return name


@contextmanager
def _renderer() -> Iterator[Any]:
    import kaleido

    names = (os.environ.get("SINKLENS_CHROMIUM"), "chromium", "chromium-browser", "google-chrome")
    browser = next(filter(None, (shutil.which(name) for name in names if name)), None)
    options = {"path": browser, "mathjax": False}
    try:
        kaleido.Kaleido(**options)
    except kaleido.errors.ChromeNotFoundError as error:
        raise SinklensError(
            "Writing figures needs Chromium or Chrome. Install one, or set SINKLENS_CHROMIUM."
        ) from error
    kaleido.start_sync_server(silence_warnings=True, **options)
    try:
        yield kaleido
    finally:
        kaleido.stop_sync_server(silence_warnings=True)


def _image(kaleido: Any, chart: Chart, format: str, inches: float | None) -> bytes:
    figure = with_vector_maps(chart.figure)
    n_columns = len({tuple(axis.domain or ()) for axis in figure.select_xaxes()})
    if inches is None:
        inches = _PAGE_INCHES if n_columns > 1 or not chart.half_width else _COLUMN_INCHES
    drawn_inches = max(inches, _INCHES_FOR_PANELS) if n_columns > 1 else inches
    if drawn_inches > inches:
        warn(
            f"Figures of several panels are drawn {drawn_inches} inches wide and shrunk to "
            f"{inches:g}, so their labels are smaller than the others'."
        )
    width = round(drawn_inches * _PIXELS_PER_INCH)
    _make_room_for_legend(figure, width)
    options = {
        "format": format,
        "width": width,
        "height": figure.layout.height or 360,
        "scale": _PRINTED_PIXELS_PER_INCH[format] / _PIXELS_PER_INCH * inches / drawn_inches,
    }
    return kaleido.calc_fig_sync(figure, opts=options)


def _make_room_for_legend(figure: go.Figure, width: int) -> None:
    """Give a legend above the plot as many rows as it needs. Plotly would make it scroll."""
    names = [
        str(trace.name) for trace in figure.data if trace.name and trace.showlegend is not False
    ]
    template = figure.layout.template.layout.legend
    is_above = (figure.layout.legend.orientation or template.orientation) == "h"
    if not names or figure.layout.showlegend is False or not is_above:
        return
    # An entry is a sample of its line and about 6 pixels a letter. Wrapped, all are the widest.
    sizes = [46 + 6 * len(name) for name in names]
    per_row = len(names) if sum(sizes) <= width else max(width // max(sizes), 1)
    n_rows = -(-len(names) // per_row)
    has_titles = figure.layout.legend.yref == "container"
    top = (figure.layout.margin.t or 16) + 20 * (n_rows - has_titles)
    height = (figure.layout.height or 360) + 20 * (n_rows - 1)
    legend = {"xref": "container", "x": 0.01, "xanchor": "left", "font": {"size": 11}}
    legend |= style.LEGEND_ABOVE_TITLES | {"maxheight": height}
    figure.update_layout(legend=legend, margin={"t": top}, height=height)


def with_vector_maps(figure: go.Figure) -> go.Figure:
    """Return a copy whose heat maps are a rectangle per cell. Plotly would export bitmaps."""
    copy = go.Figure(layout=figure.layout)
    for trace in figure.data:
        copy.add_trace(_cells(trace, copy) if trace.type == "heatmap" else trace)
    return copy


def _cells(heatmap: go.Heatmap, figure: go.Figure) -> go.Bar:
    values = np.array(heatmap.z, float)
    places = []
    for name, size in zip("yx", values.shape, strict=True):
        axis = figure.layout[f"{name}axis{(heatmap[f'{name}axis'] or name)[1:]}"]
        labels = np.arange(size) if heatmap[name] is None else np.array(heatmap[name])
        if labels.dtype.kind not in "iuf" or axis.type == "category":
            ticks = np.arange(0, size, axis.dtick or 1)
            axis.update(type="linear", tickvals=ticks, ticktext=labels[ticks].tolist())
            labels = np.arange(size)
        ends = [labels.min() - 0.5, labels.max() + 0.5]
        is_reversed = axis.autorange == "reversed" or (axis.range and axis.range[0] > axis.range[1])
        axis.update(autorange=False, range=ends[::-1] if is_reversed else ends, showgrid=False)
        places.append(labels)
    rows, columns = np.nonzero(~np.isnan(values))
    shown = heatmap.texttemplate and heatmap.text is not None
    figure.update_layout(barmode="overlay", bargap=0)
    scale = {
        "colorscale": heatmap.colorscale,
        "cmin": heatmap.zmin,
        "cmax": heatmap.zmax,
        "colorbar": heatmap.colorbar.to_plotly_json(),
        "showscale": heatmap.showscale is not False,
    }
    return go.Bar(
        x=places[1][columns],
        base=places[0][rows] - 0.5,
        y=np.ones(len(rows)),
        width=1,
        xaxis=heatmap.xaxis,
        yaxis=heatmap.yaxis,
        text=np.array(heatmap.text, object)[rows, columns] if shown else None,
        textposition="inside",
        insidetextanchor="middle",
        textangle=0,
        textfont={"size": heatmap.textfont.size},
        constraintext="none",
        showlegend=False,
        marker={
            "color": values[rows, columns],
            "line": {"width": (heatmap.xgap or 0) / 2, "color": "white"},
            **({"coloraxis": heatmap.coloraxis} if heatmap.coloraxis else scale),
        },
    )
