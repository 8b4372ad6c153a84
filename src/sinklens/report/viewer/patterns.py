"""The folded attention patterns of the first example prompt, as a figure or packed for a page."""

import base64
import zlib

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from jaxtyping import Float
from plotly.subplots import make_subplots

from sinklens.report import style
from sinklens.report.heads import choose_heads, head_title, require_examples

STEPS = 1000  # weights are packed in thousandths
_MAX_TICKS = 40


def attention_pattern(attention: xr.Dataset, layer: int, head: int) -> go.Figure:
    """What `head_view` shows, as a Plotly figure."""
    require_examples(attention, "view_pattern", "attention")
    choose_heads(attention, "filler_mass", [(layer, head)])
    titles = [f"{head_title(layer, head)}, {label}" for label in style.CONDITION_LABELS.values()]
    figure = make_subplots(cols=2, subplot_titles=titles, horizontal_spacing=0.14)
    for column, (condition, tokens) in enumerate(view_tokens(attention).items(), start=1):
        pattern = _pattern(attention, condition, layer, head, len(tokens))
        heatmap = go.Heatmap(
            z=np.where(np.tri(len(tokens), dtype=bool), pattern, np.nan),
            coloraxis="coloraxis",
            hoverongaps=False,
            hovertemplate="Query %{y}, key %{x}: %{z:.3f}<extra></extra>",
        )
        figure.add_trace(heatmap, row=1, col=column)
        # Integer axes, since Plotly would merge the rows of equal tokens.
        ticks = list(range(0, len(tokens), -(-len(tokens) // _MAX_TICKS)))
        axis = {
            "tickvals": ticks,
            "ticktext": [f"{style.token_text(tokens[at])} ({at})" for at in ticks],
            "tickfont": {"size": 9},
            "showgrid": False,
        }
        figure.update_xaxes(axis, title="Key", tickangle=-90, col=column)
        figure.update_yaxes(axis, title="Query", autorange="reversed", col=column)
    colours = {
        "colorscale": ["white", style.BLUE],
        "cmin": 0,
        "cmax": 1,
        "colorbar": {"title": {"text": "Attention weight", "side": "right"}, "thickness": 12},
    }
    figure.update_annotations(font_size=13)
    return style.styled(figure, height=600, margin={"t": 36}, coloraxis=colours)


def view_tokens(attention: xr.Dataset) -> dict[str, list[str]]:
    """Each condition's cell labels, without the padding."""
    # Padding is told by the pattern, since a real token can decode to "".
    first_key = attention["view_pattern"].isel(view_key=0).notnull().any(["layer", "head"])
    return {
        condition: attention["view_token"]
        .sel(condition=condition)
        .values[: int(first_key.sel(condition=condition).sum())]
        .tolist()
        for condition in style.CONDITION_LABELS
    }


def pack_heads(
    attention: xr.Dataset, heads: list[tuple[int, int]], budget: int
) -> dict[tuple[int, int], str]:
    """As many of `heads` as fit in `budget` bytes, in order, and always the first.

    A head is the lower triangles of its plain and filled patterns, row by row, as 16-bit counts of
    1 / STEPS: all the low bytes, then all the high ones, deflated, in base64.
    """
    sizes = {condition: len(tokens) for condition, tokens in view_tokens(attention).items()}
    packed: dict[tuple[int, int], str] = {}
    for layer, head in heads:
        triangles = [
            _pattern(attention, condition, layer, head, size)[np.tril_indices(size)]
            for condition, size in sizes.items()
        ]
        steps = np.rint(np.nan_to_num(np.concatenate(triangles)) * STEPS).astype("<u2")
        # The high bytes are nearly all zero, and deflate best side by side.
        text = base64.b64encode(zlib.compress(steps.view("u1").reshape(-1, 2).T.tobytes())).decode()
        budget -= len(text)
        if budget < 0 and packed:
            break
        packed[layer, head] = text
    return packed


def _pattern(
    attention: xr.Dataset, condition: str, layer: int, head: int, size: int
) -> Float[np.ndarray, "query key"]:
    pattern = attention["view_pattern"].sel(condition=condition, layer=layer, head=head)
    return pattern.transpose("view_query", "view_key").values[:size, :size].astype(float)
